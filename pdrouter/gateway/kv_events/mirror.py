"""Keeps one worker's part of the index true to its numbered batches of events. No I/O."""

from typing import NamedTuple

import xxhash

from pdrouter.engines.kv_events import Cleared, Reader, Removed, Stored, Unreadable
from pdrouter.gateway.kv_events.facts import StreamFacts, Sync
from pdrouter.gateway.pacer import Steps
from pdrouter.routing.prefix.exact import Holdings, root_key


class Batch(NamedTuple):
    number: int
    payload: bytes


class Mirror:
    def __init__(self, holdings: Holdings) -> None:
        self.holdings = holdings
        self.facts = StreamFacts()
        self.expected = 0  # The next batch's number.
        self._last_digest = 0
        self._reader = Reader()
        self._doubt: Sync | None = Sync.DOWN
        holdings.complete = False

    def set_heard(self, is_heard: bool) -> None:
        """Whether every batch so far has been taken, or given up on."""
        self._doubt = None if is_heard else Sync.DOWN
        self._show()

    def set_lagging(self) -> None:
        """Until `set_heard`."""
        self._doubt = self.facts.state = Sync.LAGGING

    def confirm_start(self) -> None:
        """The worker says that it has published nothing yet."""
        self.holdings.complete = True

    def was_last(self, batch: Batch) -> bool:
        """A payload has a timestamp, so a restarted worker cannot repeat one."""
        digest = xxhash.xxh3_64_intdigest(batch.payload)
        return (batch.number + 1, digest) == (self.expected, self._last_digest)

    def start_over(self) -> Steps[None]:
        yield from self._forget()
        self.expected, self._reader = 0, Reader()

    def take(self, batch: Batch) -> Steps[None]:
        if batch.number < self.expected:
            return
        if batch.number > self.expected:
            yield from self._forget()
        elif batch.number == 0:
            self.holdings.complete = True
        self.expected = batch.number + 1
        self._last_digest = xxhash.xxh3_64_intdigest(batch.payload)
        self.facts.batches += 1
        try:
            yield from self._apply(batch.payload)
        except Unreadable:
            self.facts.unreadable += 1
            yield from self._forget()
        self._show()

    def _apply(self, payload: bytes) -> Steps[None]:
        holdings = self.holdings
        for event in self._reader.read(payload):
            if isinstance(event, Stored):
                root = root_key(event.adapter, event.salt) if event.parent is None else 0
                holdings.store(
                    event.ids, event.parent, event.tokens, event.tier, root, event.opaque
                )
            elif isinstance(event, Removed):
                holdings.remove(event.ids, event.tier)
            elif isinstance(event, Cleared):
                yield from holdings.clear()
            yield
        if self._reader.is_blind:
            holdings.complete = False

    def _forget(self) -> Steps[None]:
        """Any block may have been removed in what was missed, and would stay here for good."""
        self.facts.resets += self.expected > 0
        self.facts.state = self._doubt or Sync.DOWN
        yield from self.holdings.clear()
        self.holdings.complete = False
        self._show()

    def _show(self) -> None:
        known = Sync.SYNCED if self.holdings.complete else Sync.PARTIAL
        self.facts.state = self._doubt or known
        self.facts.blocks = self.holdings.blocks
