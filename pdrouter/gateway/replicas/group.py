"""Which process leads. There is no vote: a process follows whoever leads, and if nobody does, the
first in the list that answers takes over. Two leaders are safe, and merge when they meet.
"""

import asyncio
import contextlib
import logging
from collections.abc import Set
from functools import partial

from msgspec.structs import replace

from pdrouter.config.settings import Kubernetes
from pdrouter.gateway.fleet.kubernetes.peers import ReplicaWatch
from pdrouter.gateway.replicas import wire
from pdrouter.gateway.replicas.follower import Follower, Parting
from pdrouter.gateway.replicas.leader import Leader
from pdrouter.gateway.replicas.link import Link
from pdrouter.gateway.replicas.parts import Parts
from pdrouter.gateway.replicas.peers import Address, describe
from pdrouter.gateway.replicas.search import HANDOVER_TIME, START_SECONDS, Found, Search
from pdrouter.routing.events import WorkerReport

LEAST_WAIT_FOR_JOBS = 0.2  # In units of `link_seconds`.
VISIT_SECONDS = 30.0
MAX_BRIEF_LINKS = 3  # In a row.

log = logging.getLogger(__name__)


class Group:
    def __init__(self, parts: Parts) -> None:
        """Raises UsageError if Kubernetes is to list the replicas, and cannot be asked."""
        self.role: Leader | Follower | None = None
        self.handovers = 0
        self.parts = parts
        self._loop = asyncio.get_running_loop()
        self._starting, self._stopping = True, False
        self._visitors: set[Link] = set()  # They have dialled this process, and not joined it.
        self._search = Search(parts.peers, parts.link_seconds, lambda: self.standing)
        self._brief_links = 0
        self._change_is_due = False
        self._listed = asyncio.Event()
        settings = parts.membership.settings
        self._watch = None
        if settings.replicas and (selector := settings.replicas.selector):
            cluster = replace(settings.kubernetes or Kubernetes(selector), selector=selector)
            self._watch = ReplicaWatch(cluster, self._set_listed)
        registry = parts.registry
        registry.set_polling(False)
        registry.on_put.append(self.note_change)
        registry.on_removed.append(self.note_change)
        registry.on_intent.append(self.note_change)
        registry.on_reported.append(self._note_report)
        parts.membership.leads, parts.membership.on_edited = False, self._note_edits
        parts.calls.settled.clear()

    @property
    def standing(self) -> wire.Standing:
        parts, role = self.parts, self.role
        place = parts.peers.place
        return wire.Standing(
            wire.PROTOCOL,
            parts.calls.node,
            place.replica,
            place.process,
            parts.peers.position,
            self._starting,
            self._stopping,
            len(role.members) if isinstance(role, Leader) else 0,
            parts.healthy_urls() if isinstance(role, Leader) else frozenset(),
        )

    async def start(self) -> None:
        """It returns once this process leads or follows."""
        parts = self.parts
        await parts.peers.listen(self._greet)
        if self._watch is not None:
            parts.tasks.spawn(self._watch.run())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._listed.wait(), START_SECONDS)
        await self._search.wait_for_first_process()
        parts.tasks.supervise(self._run)
        await parts.calls.settled.wait()

    def note_serving(self) -> None:
        self._starting = False
        self._announce()

    def note_stopping(self) -> None:
        """If it leads, it gives way to any that is not stopping."""
        self._stopping = True
        self._announce()

    def note_change(self, *_: object) -> None:
        """In this process's servers or settings. Many at once count as one."""
        if not self._change_is_due:
            self._change_is_due = True
            self._loop.call_soon(self._tell_change)

    def close(self) -> None:
        self.parts.peers.close()
        for link in self._visitors:
            link.close()

    def _tell_change(self) -> None:
        self._change_is_due = False
        if self.role is not None:
            self.role.note_change()

    def _note_edits(self) -> None:
        if self.role is not None:
            self.role.note_edits()

    def _note_report(self, report: WorkerReport) -> None:
        if isinstance(self.role, Leader):
            self.role.note_report(report)

    def _set_listed(self, addresses: list[str]) -> None:
        self.parts.peers.set_listed(addresses)
        self._listed.set()

    # Being dialled.

    def _greet(self, link: Link) -> None:
        self._visitors.add(link)
        link.on_frame = partial(self._hear, link)
        link.on_close = partial(self._visitors.discard, link)
        link.send(self.standing)
        self._loop.call_later(VISIT_SECONDS, self._end_visit, link)

    def _end_visit(self, link: Link) -> None:
        if link in self._visitors:
            link.close()

    def _hear(self, link: Link, frame: wire.Frame) -> None:
        if isinstance(frame, wire.Ask):
            self.parts.calls.answer(link, frame)
        elif isinstance(frame, wire.Listed) and isinstance(self.role, Leader):
            self._visitors.remove(link)
            self.role.admit(link, frame)
            self._search.has_newcomer.set()
        elif not isinstance(frame, wire.Standing):
            link.close()

    def _announce(self) -> None:
        standing, leader = self.standing, self.parts.calls.leader
        for link in (*self._visitors, leader) if leader else self._visitors:
            link.send(standing)

    # Leading and following.

    async def _run(self) -> None:
        members: Set[str] = set()  # Those that will have jobs to tell the next leader of.
        found: Found | None = None
        alone = False
        while True:
            began = self._loop.time()
            if found is None and not alone:
                before = self.parts.peers.nodes()
                found = await self._search.any_leader(self._announce)
                members = members - (before - self.parts.peers.nodes())
            if found is None:
                spent = (self._loop.time() - began) / self.parts.link_seconds
                wait = max(LEAST_WAIT_FOR_JOBS, HANDOVER_TIME - spent) * self.parts.link_seconds
                found, members = await self._lead(members - {self.parts.calls.node}, wait)
                alone = False
            else:
                parting, members = await self._follow(*found)
                found, alone = None, parting is Parting.BLIND
            self.handovers += 1

    async def _follow(self, address: Address, link: Link) -> tuple[Parting, Set[str]]:
        """Why it ended, and who else will be looking for a leader."""
        log.info("following %s", describe(address))
        follower = self.role = Follower(self.parts, link)
        link.send(self.standing)
        began = self._loop.time()
        finding = self.parts.tasks.supervise(self._search.own_position)
        try:
            parting = await follower.run()
        finally:
            finding.cancel()
            self.role = None
        level = logging.INFO if parting is Parting.CLOSED else logging.WARNING
        log.log(level, "no longer following %s: %s", describe(address), parting)
        self._search.missed, seconds = follower.missed, self._loop.time() - began
        # A leader that cannot read this process's frames would close every link at once.
        self._brief_links = self._brief_links + 1 if seconds < self.parts.link_seconds else 0
        if parting is Parting.SILENT or self._brief_links >= MAX_BRIEF_LINKS:
            self._search.shun(address, seconds)
            return parting, follower.members.keys() - {link.standing.node}
        return parting, set() if parting is Parting.BLIND else follower.members.keys()

    async def _lead(self, expected: Set[str], seconds: float) -> tuple[Found | None, Set[str]]:
        """The leader to follow next, if it knows of one, and who followed this one."""
        log.info("leading")
        leader = self.role = Leader(self.parts, expected, seconds)
        self._announce()
        better = asyncio.create_task(self._search.better_leader(lambda: leader.members.keys()))
        try:
            while not better.done() and not self._has_fitter_follower(leader):
                await asyncio.wait([better], timeout=self.parts.beat_seconds)
                leader.beat()
            log.info("handing the lead over")
            return better.result() if better.done() else None, set(leader.members)
        finally:
            better.cancel()
            self.role = None
            leader.close()
            self._announce()

    def _has_fitter_follower(self, leader: Leader) -> bool:
        own = wire.Standing(process=self.parts.peers.place.process, stopping=self._stopping)
        others = (link.standing for link in leader.followers)
        return any(not other.starting and other.fitness < own.fitness for other in others)
