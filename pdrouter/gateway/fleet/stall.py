"""Finds an engine that is asleep or hung. Its health route answers 200 in both states."""

import asyncio
from collections.abc import Collection

from pdrouter.config.settings import Limits
from pdrouter.engines.base import Load
from pdrouter.gateway.fleet.endpoint import Server
from pdrouter.http.client import Fetched

STILL_PROBES = 3  # With work and no progress, before the engine is asked.
MAX_REPLY_BYTES = 64 * 1024
# Of `between_tokens_seconds`. One step can be long, as while a kernel is compiled.
PATIENCE = 0.5


class StallWatch:
    def __init__(self, server: Server, limits: Limits) -> None:
        self._server = server
        self._seconds = limits.between_tokens_seconds * PATIENCE
        self._progress: object = None
        self._still_probes = 0
        self._asked: asyncio.Future[Fetched] | None = None
        self._asked_until = 0.0
        self._is_hung = False

    def check(self, loads: Collection[Load], has_work: bool) -> str | None:
        """Due at each probe that it passes. Says why it runs nothing, if so, and never waits."""
        if any(load.asleep for load in loads):
            return "is asleep"
        progress = [(x.started, x.output_tokens, x.computed_tokens, x.kv_usage) for x in loads]
        before, self._progress = self._progress, progress
        if progress != before:
            self._is_hung = False
        if progress != before or not (has_work or self._is_hung):
            self.cancel()
        elif self._asked is not None:
            self._hear(self._asked)
        elif (still := self._still_probes + 1) < STILL_PROBES:
            self._still_probes = still
        else:
            self._ask()
        return "has an engine that takes no step" if self._is_hung else None

    def cancel(self) -> None:
        if self._asked is not None:
            self._asked.cancel()
        self._asked, self._still_probes = None, 0

    def _ask(self) -> None:
        server = self._server
        path = server.dialect.progress_path.format(seconds=self._seconds)
        self._asked = server.pool.ask(path, server.authorization, None, MAX_REPLY_BYTES)
        self._asked_until = server.pool.loop.time() + 2 * self._seconds

    def _hear(self, asked: asyncio.Future[Fetched]) -> None:
        if asked.done() and asked.exception() is None:
            self._is_hung = asked.result().status == 503
        if asked.done() or self._server.pool.loop.time() > self._asked_until:
            self.cancel()
