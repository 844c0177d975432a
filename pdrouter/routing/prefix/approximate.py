"""An approximate record of the prompt prefixes that a worker holds. It needs no tokenizer."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate, islice
from operator import indexOf

import xxhash

BYTES_PER_TOKEN = 4
MIN_STEP_BYTES = 256
GROWTH = 2
USUAL_STEP_BYTES = 2048
MAX_HASHES = 256
CAPACITY_HASHES = 32_768
NO_LIMIT = 1 << 60

# A prefix's hash, and its estimated length in tokens.
PrefixHash = tuple[int, int]


def hash_prefixes(scope: bytes, pieces: Sequence[bytes | memoryview]) -> tuple[PrefixHash, ...]:
    """Hash a prompt at the end of each piece (a message), and at widening steps inside it.

    The steps grow with the prefix, so a prompt costs few hashes. A match is short by a third at
    most, and by about 512 tokens at most in the first 64,000. `scope` keeps apart prompts that
    share no KV, such as two adapters'.
    """
    cuts: list[int] = []
    at = 0
    for end in accumulate(map(len, pieces)):
        while at < end:
            step = at // GROWTH
            if step > USUAL_STEP_BYTES:
                step = 2 * at // MAX_HASHES
                step = step if step > USUAL_STEP_BYTES else USUAL_STEP_BYTES
            at += step if step > MIN_STEP_BYTES else MIN_STEP_BYTES
            cuts.append(at if at < end else end)
        at = end
    # The start is shared with other conversations, and the end with this one's next turn.
    del cuts[MAX_HASHES // 2 : -MAX_HASHES // 2]
    hasher = xxhash.xxh3_64(seed=xxhash.xxh3_64_intdigest(scope))
    prefix_hashes: list[PrefixHash] = []
    text, done = memoryview(b"".join(pieces)), 0
    for cut in cuts:
        hasher.update(text[done:cut])
        prefix_hashes.append((hasher.intdigest(), cut // BYTES_PER_TOKEN))
        done = cut
    return tuple(prefix_hashes)


class Span:
    """Hashes that follow one another and have the same users. Positions are in tokens."""

    def __init__(self, parent: "Span | None") -> None:
        self.parent = parent
        self.hashes: dict[int, int] = {}
        self.start: int = parent.end if parent else 0
        self.end: int = self.start
        self.kept = self.start  # What follows it has been evicted.
        self.users = 0  # Legs that end in it, and spans in use that follow it.
        self.forks = False
        self.idle_since = 0.0
        self.lru: Lru | None = None


class Lru:
    """Spans that no leg uses, oldest first."""

    def __init__(self) -> None:
        self.spans: OrderedDict[Span, None] = OrderedDict()
        self.tokens = 0

    def add(self, span: Span) -> None:
        self.spans[span], span.lru = None, self
        self.tokens += span.kept - span.start

    def remove(self, span: Span) -> None:
        del self.spans[span]
        self.tokens -= span.kept - span.start
        span.lru = None


class PrefixIndex:
    """A tree of prefixes that evicts as an engine does: least recently used first, tails first.

    It remembers what was evicted, so a cache that thrashes can be told from one of no use.
    """

    def __init__(self, capacity: int = CAPACITY_HASHES) -> None:
        self._capacity = capacity
        self.clear()

    def __len__(self) -> int:
        return len(self.spans)

    def clear(self) -> None:
        self.spans: dict[int, Span] = {}  # By each of their hashes.
        self.pinned = 0  # Tokens in use, each counted once.
        self.recent, self._old, self._evicted = Lru(), Lru(), Lru()
        self._taken = self._reused = 0.0

    @property
    def reuse(self) -> float:
        """Of the tokens that legs took up lately, the share that a prompt had come back for."""
        return self._reused / self._taken if self._taken else 0.0

    def held_tokens(self, prefix_hashes: Sequence[PrefixHash]) -> int:
        hits = self._hits(prefix_hashes)
        if not hits:
            return 0
        digest, tokens = prefix_hashes[hits - 1]
        span: Span | None = self.spans[digest]
        if span is not None and span.kept == span.end:
            return tokens
        while span is not None and span.kept == span.start:
            span = span.parent
        return min(tokens, span.kept) if span else 0

    def in_use(self, prefix_hashes: Sequence[PrefixHash]) -> tuple[int, int]:
        """How many of its tokens some leg uses now, and how many users its longest match has."""
        hits = self._hits(prefix_hashes)
        if not hits:
            return 0, 0
        digest, tokens = prefix_hashes[hits - 1]
        span: Span | None = self.spans[digest]
        users = span.users if span else 0
        while span is not None and not span.users:
            span = span.parent
        return min(tokens, span.end) if span else 0, users

    def add(self, prefix_hashes: Sequence[PrefixHash], now: float = 0.0) -> None:
        if span := self.acquire(prefix_hashes, False, NO_LIMIT):
            self.release(span, now)

    def acquire(
        self, prefix_hashes: Sequence[PrefixHash], computes: bool, room: int
    ) -> Span | None:
        """For a leg, until it is released. `room` is the worker's memory for prompts."""
        hits, pinned = self._hits(prefix_hashes), self.pinned
        span = self._ending_at(prefix_hashes[hits - 1][0]) if hits else None
        self._pin(span)
        reused = self.pinned - pinned
        if hits < len(prefix_hashes):
            if span is None or span.users > 1 or span.forks:
                if span is not None:
                    span.forks = True
                span = Span(span)
                span.users = 1
            added = dict(prefix_hashes[hits:])
            span.hashes.update(added)
            self.spans.update(dict.fromkeys(added, span))
            grown = max(0, prefix_hashes[-1][1] - span.end)
            span.kept = span.end = span.end + grown
            self.pinned += grown
        kept = room / (room + self.pinned - pinned + 1)
        self._taken = self._taken * kept + self.pinned - pinned
        self._reused = self._reused * kept + reused * computes
        self.evict(room)
        return span

    def release(self, end: Span, now: float) -> None:
        span: Span | None = end
        while span is not None:
            span.users -= 1
            if span.users:
                return
            self.pinned -= span.end - span.start
            span.idle_since = now
            self.recent.add(span)
            span = span.parent

    def age(self, before: float) -> None:
        """What has been idle since then is no longer `recent`."""
        while self.recent.spans and (span := next(iter(self.recent.spans))).idle_since < before:
            self.recent.remove(span)
            self._old.add(span)

    def give_up(self, prefix_hashes: Sequence[PrefixHash]) -> None:
        """That prefix is not expected back soon, however lately it was used."""
        hits = self._hits(prefix_hashes)
        span = self.spans[prefix_hashes[hits - 1][0]] if hits else None
        while span is not None and span.lru is self.recent:
            self.recent.remove(span)
            self._old.add(span)
            span = span.parent

    def evict(self, room: int) -> None:
        while (excess := self.pinned + self.recent.tokens + self._old.tokens - room) > 0:
            lru = self._old if self._old.spans else self.recent
            if not lru.spans:
                break
            span = next(iter(lru.spans))
            lost = min(excess, span.kept - span.start)
            span.kept -= lost
            lru.tokens -= lost
            if span.kept == span.start:
                lru.remove(span)
                self._evicted.add(span)
        for lru in (self._evicted, self._old, self.recent):
            while len(self.spans) > self._capacity and lru.spans:
                span = next(iter(lru.spans))
                lru.remove(span)
                span.kept = span.start
                for digest in span.hashes:
                    self.spans.pop(digest, None)

    def _hits(self, prefix_hashes: Sequence[PrefixHash]) -> int:
        # A known prefix's shorter prefixes are known too, so the hashes are hits and then misses.
        spans, hits, limit = self.spans, 0, len(prefix_hashes)
        while hits < limit:
            # From the start, since most workers hold little or nothing.
            probe = 2 * hits if 3 * hits < limit else (hits + limit) // 2
            if prefix_hashes[probe][0] in spans:
                hits = probe + 1
            else:
                limit = probe
        return hits

    def _pin(self, span: Span | None) -> None:
        while span is not None:
            span.users += 1
            if span.users > 1:
                return
            if span.lru is not None:
                span.lru.remove(span)
            span.kept = span.end
            self.pinned += span.end - span.start
            span = span.parent

    def _ending_at(self, digest: int) -> Span:
        """If the hash is within a span, the part up to it becomes that span's parent."""
        tail = self.spans[digest]
        if digest == next(reversed(tail.hashes)):
            return tail
        head = Span(tail.parent)
        head.start, head.forks, head.users = tail.start, True, min(1, tail.users)
        head.kept = head.end = min(tail.end, max(tail.start, tail.hashes[digest]))
        for each in list(islice(tail.hashes, indexOf(tail.hashes, digest) + 1)):
            head.hashes[each] = tail.hashes.pop(each)
            self.spans[each] = head
        if tail.lru is not None:
            tail.lru.tokens -= min(tail.kept, head.end) - tail.start
        tail.parent, tail.start, tail.kept = head, head.end, max(tail.kept, head.end)
        return head
