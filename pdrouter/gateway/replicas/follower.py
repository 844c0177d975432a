"""A process's time under one leader."""

import asyncio
import contextlib
import logging
from enum import StrEnum
from math import inf

from pdrouter.gateway.fleet.endpoint import Server
from pdrouter.gateway.fleet.health import MAX_HEALTH_BYTES
from pdrouter.gateway.replicas import wire
from pdrouter.gateway.replicas.link import Link
from pdrouter.gateway.replicas.mirror import Mirror
from pdrouter.gateway.replicas.parts import Parts
from pdrouter.http.errors import FetchFailed
from pdrouter.routing.types import Intent

log = logging.getLogger(__name__)


class Parting(StrEnum):
    CLOSED = "it closed the link"
    SILENT = "it did not answer in time"
    BLIND = "it does not reach the workers that this replica needs"


class Follower:
    def __init__(self, parts: Parts, link: Link) -> None:
        self.link = link
        self.members: dict[str, str] = {}
        self.missed: frozenset[str] = frozenset()  # The URLs that answer here, and not there.
        self._parts = parts
        self._mirror = Mirror(parts)
        self._welcomed = False
        self._unanswered = 0
        self._parting = Parting.CLOSED
        self._over = asyncio.Event()

    async def run(self) -> Parting:
        parts, link = self._parts, self.link
        link.on_frame, link.on_close = self._take, self._over.set
        parts.calls.leader, parts.dispatch.on_unreachable = link, self._note_unreachable
        self.note_change()
        self.note_edits()
        parts.dispatch.follow(link.send)
        link.send(wire.Joined())
        checking = parts.tasks.supervise(self._check_workers)
        try:
            while link.is_open:
                self._beat()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(parts.beat_seconds):
                        await self._over.wait()
            return self._parting
        finally:
            checking.cancel()
            link.close()
            parts.calls.leader = None
            parts.calls.settled.clear()
            parts.dispatch.detach()

    def note_change(self) -> None:
        """In this process's servers or settings."""
        servers = list(map(self._listing, self._parts.registry.servers.values()))
        self.link.send(wire.Listed(servers, self._parts.leaders_settings()))
        if self._welcomed:
            self._mirror.refresh()

    def note_edits(self) -> None:
        self.link.send(wire.Edited(self._parts.membership.edits))

    def _listing(self, server: Server) -> wire.Listing:
        workers, url = self._parts.dispatch.workers, server.config.url
        names = [endpoint.name for endpoint in server.endpoints]
        serves = all(name in workers and workers[name].intent is Intent.SERVE for name in names)
        unreachable = url in self._mirror.unreachable
        return wire.Listing(url, server.dialect.name, names, not serves, unreachable)

    def _take(self, frame: wire.Frame) -> None:
        parts = self._parts
        if isinstance(frame, list):
            parts.dispatch.perform(frame)
        elif isinstance(frame, wire.Ack):
            self._unanswered -= 1
        elif isinstance(frame, wire.State):
            self.members = frame.members or self.members
            self._mirror.take(frame)
            self._welcomed = True
            parts.calls.settled.set()
        elif isinstance(frame, wire.Edited):
            parts.membership.merge(frame.edits)
        elif isinstance(frame, wire.Declined):
            parts.dispatch.keep(frame.job)
        elif isinstance(frame, wire.Ask):
            parts.calls.answer(self.link, frame)

    def _beat(self) -> None:
        """Beats are counted and not timed, so that this process's own pauses blame no leader.

        A leader that has fallen behind answers late, and so is left like one that has died.
        """
        if self._unanswered + 1 >= round(self._parts.link_seconds / self._parts.beat_seconds):
            self._leave(Parting.SILENT)
            return
        registry, heard = self._parts.registry, []
        for server in registry.servers.values():
            if server.pool.heard:
                server.pool.heard = False
                heard.append(server.config.url)
        self.link.send(wire.Beat(tuple(heard), registry.models_in_doubt))
        registry.models_in_doubt = False
        self._unanswered += 1

    def _leave(self, why: Parting) -> None:
        self._parting = why
        self.link.close()

    def _note_unreachable(self, worker: str) -> None:
        config = self._parts.registry.endpoints[worker].server.config
        if config.url not in self._mirror.unreachable:
            log.warning("worker %r at %s cannot be reached from here", config.name, config.url)
            self._mirror.unreachable.add(config.url)
            self.note_change()

    async def _check_workers(self) -> None:
        """It polls only where it may see otherwise than the leader, and that matters."""
        parts, mirror, loop = self._parts, self._mirror, asyncio.get_running_loop()
        interval = parts.membership.settings.limits.probe_interval_seconds
        leave_at = inf
        while True:
            await asyncio.sleep(interval)
            stuck = self._welcomed and not parts.registry.can_serve()
            doubted = [it for it in parts.registry.servers.values() if self._doubts(it, stuck)]
            answers = await asyncio.gather(*map(self._answers, doubted))
            well = [server for server, answer in zip(doubted, answers, strict=True) if answer]
            if back := mirror.unreachable.intersection(server.config.url for server in well):
                mirror.unreachable -= back
                self.note_change()
            self.missed = frozenset(it.config.url for it in well if not mirror.is_reached_there(it))
            # The leader's own next poll may yet find them.
            patience = interval + 2 * parts.link_seconds
            leave_at = min(leave_at, loop.time() + patience) if self.missed else inf
            if loop.time() >= leave_at:
                self._leave(Parting.BLIND)

    def _doubts(self, server: Server, stuck: bool) -> bool:
        if self._mirror.is_reached_there(server):
            return server.config.url in self._mirror.unreachable
        worker = self._parts.dispatch.workers.get(server.endpoints[0].name)
        return stuck and worker is not None and worker.intent is Intent.SERVE

    async def _answers(self, server: Server) -> bool:
        path, key = server.dialect.health_path, server.authorization
        seconds = self._parts.membership.settings.limits.probe_timeout_seconds
        try:
            return (
                await server.pool.fetch(path, key, None, seconds, MAX_HEALTH_BYTES)
            ).status == 200
        except FetchFailed:
            return False
