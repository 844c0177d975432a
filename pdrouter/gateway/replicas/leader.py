"""A process's time as the leader: it polls, probes and decides for all who follow it."""

import asyncio
import logging
from collections.abc import Set
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf

from pdrouter.engines.models import Card
from pdrouter.gateway.dispatch.hub import Seat, Told
from pdrouter.gateway.fleet.endpoint import Server
from pdrouter.gateway.replicas import patience, wire
from pdrouter.gateway.replicas.link import Link
from pdrouter.gateway.replicas.mirror import state_of
from pdrouter.gateway.replicas.parts import Parts
from pdrouter.gateway.replicas.peers import Absence
from pdrouter.routing.events import Probe, WorkerReport
from pdrouter.routing.pairs import Pairs

# Limits are shared for so long after a replica falls away, or after any sign of its requests.
SHARE_SECONDS = 10.0

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Member:
    seat: Seat
    listed: wire.Listed
    joined: bool = False  # Whether all its jobs have been heard of.


class Leader:
    def __init__(self, parts: Parts, expected: Set[str], seconds: float) -> None:
        """It places nothing until the `expected` have told of their jobs, or for `seconds`."""
        self.followers: dict[Link, Member] = {}
        self._parts = parts
        self._loop = asyncio.get_running_loop()
        self._expected = set(expected)
        self._seat_numbers = count(1)
        self._servers: dict[str, Server] = {}  # By URL. Of two, the one that is not leaving.
        self._reported: set[str] = set()  # Since followers were last told.
        self._reached: dict[str, bool] = {}
        self._sent_cards: dict[str, list[Card]] = {}
        self._sent_pairs: Pairs | None = None
        self._apart, self._share_until = 0, -inf
        parts.membership.leads, parts.calls.followers = True, self.followers
        parts.dispatch.hub.hold()
        parts.pairs.start(parts.tasks)
        parts.registry.set_polling(True)
        parts.dispatch.lead()
        self.note_change()
        self._settling = parts.tasks.spawn(self._settle_after(seconds))
        if not expected:
            self._settle()

    @property
    def members(self) -> dict[str, str]:
        others = {link.standing.node: link.standing.replica for link in self.followers}
        return {self._parts.calls.node: self._parts.peers.place.replica} | others

    def close(self) -> None:
        parts, seats = self._parts, [member.seat for member in self.followers.values()]
        self._settling.cancel()
        while self.followers:
            self.followers.popitem()[0].close()
        parts.calls.settled.clear()
        parts.dispatch.detach(*seats)
        parts.dispatch.hub.resume()
        parts.membership.leads = False
        parts.pairs.stop()
        parts.registry.set_polling(False)
        parts.registry.set_share(1.0)

    def admit(self, link: Link, listed: wire.Listed) -> None:
        seat = Seat(next(self._seat_numbers), link.send, lambda job: link.send(wire.Declined(job)))
        member = self.followers[link] = Member(seat, listed)
        link.on_frame, link.on_close = partial(self._take, link, member), partial(self._drop, link)
        self._match(member)
        link.send(self._whole_state())
        link.send(wire.Edited(self._parts.membership.edits))
        self._tell_all(wire.State(members=self.members))

    def note_change(self) -> None:
        """In this process's servers or settings."""
        self._servers = {it.config.url: it for it in self._parts.registry.servers.values()}
        for member in list(self.followers.values()):
            self._match(member)
        if self.followers:
            self._tell_all(self._whole_state())
        self._sent_cards = {}
        self._reported.intersection_update(self._servers)
        self._reached = {url: self._reached.get(url, True) for url in self._servers}

    def note_edits(self) -> None:
        self._tell_all(wire.Edited(self._parts.membership.edits))

    def note_report(self, report: WorkerReport) -> None:
        url = self._parts.registry.endpoints[report.worker].server.config.url
        self._reported.add(url)
        self._reached[url] = report.probe not in (Probe.REFUSED, Probe.SILENT)

    def beat(self) -> None:
        for link in self.followers:
            link.quiet_seconds += self._parts.beat_seconds
            if link.quiet_seconds > self._parts.link_seconds:
                link.close()
        if self.followers:
            self._tell_news()
        if self._parts.calls.settled.is_set():
            self._share_limits()

    def _take(self, link: Link, member: Member, frame: wire.Frame) -> None:
        parts = self._parts
        if isinstance(frame, Told):
            parts.dispatch.hub.tell(member.seat, frame)
        elif isinstance(frame, wire.Beat):
            link.send(wire.Ack())
            parts.registry.models_in_doubt |= frame.models_in_doubt
            for server in filter(None, map(self._servers.get, frame.heard)):
                server.pool.heard = True  # It is busy, then, and not dead.
        elif isinstance(frame, wire.Listed):
            member.listed = frame
            self._match(member)
        elif isinstance(frame, wire.Edited):
            parts.membership.merge(frame.edits)
        elif isinstance(frame, wire.Ask):
            parts.calls.answer(link, frame, as_leader=True)
        elif isinstance(frame, wire.Joined):
            member.joined = True
            self._expected.discard(link.standing.node)
            if not self._expected:
                self._settle()

    def _drop(self, link: Link) -> None:
        if (member := self.followers.pop(link, None)) is not None:
            self._parts.peers.note(link.standing)
            self._share_limits()  # First: its legs may still be running.
            self._parts.dispatch.hub.leave(member.seat)
            self._tell_all(wire.State(members=self.members))

    async def _settle_after(self, seconds: float) -> None:
        await patience.wait(seconds)
        self._settle()

    def _settle(self) -> None:
        if not self._parts.calls.settled.is_set():
            self._parts.calls.settled.set()
            self._share_limits()
            self._parts.dispatch.hub.resume()

    def _match(self, member: Member) -> None:
        """Workers are matched by URL and rank, since `pool-0` can differ by replica."""
        listings = {(it.url, it.dialect, len(it.workers)): it for it in member.listed.servers}
        theirs: dict[str, str] = {}
        ours: dict[str, str] = {}
        usable: set[str] = set()
        for server in self._parts.registry.servers.values():
            names = [endpoint.name for endpoint in server.endpoints]
            if listing := listings.get((server.config.url, server.dialect.name, len(names))):
                theirs.update(zip(names, listing.workers, strict=True))
                ours.update(zip(listing.workers, names, strict=True))
                usable.update(() if listing.draining or listing.unreachable else names)
        every = self._parts.dispatch.workers.keys()
        own = [name for listing in member.listed.servers for name in listing.workers]
        same = all(theirs.get(name) == name for name in (*every, *own))
        member.seat.names = None if same else (ours, theirs)
        self._parts.dispatch.hub.bar(member.seat, every - usable)

    def _whole_state(self) -> wire.State:
        self._parts.pairs.catch_up()
        dispatch = self._parts.dispatch
        servers = (self._state_of(url, with_cards=True) for url in self._servers)
        return wire.State(tuple(filter(None, servers)), True, dispatch.pairs, self.members)

    def _tell_news(self) -> None:
        self._parts.pairs.catch_up()
        dispatch, servers = self._parts.dispatch, []
        for url in self._reported.intersection(self._servers):
            server = self._servers[url]
            new_cards = self._sent_cards.get(url) != server.model_cards
            self._sent_cards[url] = server.model_cards
            servers.append(self._state_of(url, new_cards))
        pairs = None if dispatch.pairs is self._sent_pairs else dispatch.pairs
        self._reported, self._sent_pairs = set(), dispatch.pairs
        if servers or pairs:
            self._tell_all(wire.State(tuple(filter(None, servers)), pairs=pairs))

    def _state_of(self, url: str, with_cards: bool) -> wire.ServerState | None:
        reached = self._reached.get(url, True)
        return state_of(self._servers[url], self._parts.dispatch.workers, reached, with_cards)

    def _tell_all(self, frame: wire.Frame) -> None:
        for link in self.followers:
            link.send(frame)

    def _share_limits(self) -> None:
        """A replica that cannot be heard may be serving, or dead. The workers' load tells which."""
        parts, now = self._parts, self._loop.time()
        joined = {link.standing.replica for link, it in self.followers.items() if it.joined}
        joined.add(parts.peers.place.replica)
        apart = sum(is_apart(parts.peers.seen.get(it), joined) for it in parts.peers.listed)
        workers = parts.dispatch.workers.values()
        if apart > self._apart or (apart and any(worker.foreign_requests for worker in workers)):
            self._share_until = now + SHARE_SECONDS
        self._apart = apart
        sharing = now < self._share_until
        parts.registry.set_share(len(joined) / (len(joined) + apart) if sharing else 1.0)


def is_apart(seen: wire.Standing | Absence | None, joined: Set[str]) -> bool:
    if isinstance(seen, wire.Standing):
        return seen.replica not in joined and not (seen.starting or seen.stopping)
    return seen is Absence.SILENT
