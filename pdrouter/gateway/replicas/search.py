"""Looks for a leader among the other processes. It only asks: each answers for itself."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Set
from math import inf

from msgspec.structs import replace

from pdrouter.gateway.replicas import patience
from pdrouter.gateway.replicas.link import Link
from pdrouter.gateway.replicas.peers import Address, Peers
from pdrouter.gateway.replicas.wire import UNLISTED, Standing

# These two are in units of `link_seconds`.
DIAL_TIME = 0.4
HANDOVER_TIME = 0.6
START_SECONDS = 5.0  # For each thing that a starting process waits for.
START_POLL_SECONDS = 0.05
REDIAL_SECONDS = 1.0
LONGEST_BACKOFF_SECONDS = 30.0

Found = tuple[Address, Link]


class Search:
    def __init__(self, peers: Peers, link_seconds: float, own: Callable[[], Standing]) -> None:
        self.missed: Set[str] = set()  # The URLs for whose sake it last left a leader.
        self.has_newcomer = asyncio.Event()  # Only a dial tells which address is a follower's.
        self._peers = peers
        self._link_seconds = link_seconds
        self._own = own
        self._loop = asyncio.get_running_loop()
        self._shunned: tuple[Address | None, float] = (None, -inf)  # And until when.
        self._backoff = 0.0

    def shun(self, address: Address, followed_seconds: float) -> None:
        """A leader that fell silent, and for longer each time that one soon does again."""
        doubled = 2 * self._backoff if followed_seconds < LONGEST_BACKOFF_SECONDS else 0.0
        self._backoff = min(max(self._link_seconds, doubled), LONGEST_BACKOFF_SECONDS)
        self._shunned = address, self._loop.time() + self._backoff
        self._peers.note_silent(address)

    async def wait_for_first_process(self) -> None:
        """So that a replica's processes, which start together, do not each begin to lead."""
        peers, until = self._peers, self._loop.time() + START_SECONDS
        while peers.place.process and self._loop.time() < until:
            if link := await peers.dial(peers.place.socket_of(0), START_SECONDS):
                link.close()
                return
            await asyncio.sleep(START_POLL_SECONDS)

    async def any_leader(self, on_position: Callable[[], None]) -> Found | None:
        """None if this process is to lead: all ahead of it are gone, or follow one that is."""
        unit, starting = self._link_seconds, self._own().starting
        answers: list[Found] = []
        changed, best = asyncio.Event(), None

        async def visit(address: Address) -> None:
            if link := await self._peers.dial(address, unit * (2 if starting else DIAL_TIME)):
                link.on_frame, link.on_close = lambda frame: changed.set(), changed.set
                answers.append((address, link))
            elif self._peers.is_own(address):
                on_position()

        visits = [asyncio.create_task(visit(it)) for it in self._peers.others if self._may_ask(it)]
        seconds = START_SECONDS if starting else HANDOVER_TIME * unit
        waiting = asyncio.create_task(patience.wait(seconds))
        for task in (*visits, waiting):
            task.add_done_callback(lambda task: changed.set())
        try:
            while (best := _best(each for each in answers if each[1].standing.leads)) is None:
                dialling = not all(task.done() for task in visits)
                ahead = any(map(self._is_ahead, answers))
                if not dialling and (not ahead or waiting.done()):
                    break
                changed.clear()
                await changed.wait()
            return best
        finally:
            for task in (*visits, waiting):
                task.cancel()
            _close(answers, but=best)

    async def better_leader(self, followers: Callable[[], Set[str]]) -> Found:
        """For a leader: another, which outranks it and reaches the workers that it needs."""
        peers = self._peers
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REDIAL_SECONDS):
                    await self.has_newcomer.wait()
            self.has_newcomer.clear()
            joined = followers()
            answers = await self._dial(it for it in peers.others if peers.node_at(it) not in joined)
            best = _best(filter(self._is_better, answers))
            _close(answers, but=best)
            if best is not None:
                return best

    async def own_position(self) -> None:
        """For a follower: it dials the listed addresses until its own replica answers."""
        peers = self._peers
        while True:
            if peers.position == UNLISTED:
                _close(await self._dial(it for it in peers.listed if peers.node_at(it) is None))
            await asyncio.sleep(REDIAL_SECONDS)

    def _is_ahead(self, found: Found) -> bool:
        address, link = found
        own, other = self._own(), link.standing
        if address not in self._peers.listed:  # It is of this replica.
            other = replace(other, position=own.position)
        elif other.position == UNLISTED:  # It has yet to find itself.
            other = replace(other, position=self._peers.listed.index(address))
        return link.is_open and other.rank < own.rank

    def _is_better(self, found: Found) -> bool:
        own, other = self._own(), found[1].standing
        needed = (own.healthy & self.missed) or own.healthy
        suits = not needed.isdisjoint(other.healthy) or not (needed or other.healthy)
        return bool(other.leads) and other.rank < own.rank and suits and self._may_ask(found[0])

    def _may_ask(self, address: Address) -> bool:
        return address != self._shunned[0] or self._loop.time() >= self._shunned[1]

    async def _dial(self, addresses: Iterable[Address]) -> list[Found]:
        answers: list[Found] = []

        async def dial(address: Address) -> None:
            if link := await self._peers.dial(address, self._link_seconds):
                answers.append((address, link))

        try:
            await asyncio.gather(*map(dial, addresses))
        except BaseException:
            _close(answers)
            raise
        return answers


def _best(answers: Iterable[Found]) -> Found | None:
    still_there = (each for each in answers if each[1].is_open)
    return min(still_there, key=lambda each: each[1].standing.rank, default=None)


def _close(answers: list[Found], but: Found | None = None) -> None:
    for each in answers:
        if each is not but:
            each[1].close()
