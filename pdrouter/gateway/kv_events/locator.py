"""The gateway's one door to the exact index. Until a pool has `kv_events`, nothing is behind it."""

import logging
from time import perf_counter
from typing import TYPE_CHECKING

from pdrouter.gateway.fleet.endpoint import Server
from pdrouter.gateway.kv_events.facts import Located, Lookup, StreamFacts
from pdrouter.gateway.protocol.request import ClientRequest

if TYPE_CHECKING:
    from pdrouter.gateway.kv_events.tracker import Tracker

log = logging.getLogger(__name__)


class Locator:
    def __init__(self) -> None:
        self.lookups = dict.fromkeys(Lookup, 0)
        self.lookup_seconds = 0.0
        self.streams: dict[str, StreamFacts] = {}  # By worker, for those that are followed.
        self.needed = False  # Whether any worker is followed.
        self._tracker: Tracker | None = None

    def follow(self, server: Server) -> None:
        """Due for each new server, and after each change to one."""
        if (settings := server.config.pool.kv_events) is None:
            self.forget(server)
            return
        if self._tracker is None:
            from pdrouter.gateway.kv_events.tracker import Tracker

            self._tracker = Tracker(self.streams)
        self._tracker.follow(server, settings)
        self.needed = True

    def forget(self, server: Server) -> None:
        if self._tracker is not None:
            self._tracker.forget(server)
            self.needed = bool(self.streams)

    def covers(self, request: ClientRequest) -> bool:
        """Whether `locate` is worth a call: a worker that may serve the request is followed."""
        tracker = self._tracker
        return tracker is not None and request.api.generates and tracker.covers(request.model)

    async def locate(self, request: ClientRequest) -> Located | None:
        """None if the approximate index must do. It keeps its own time limit, and never raises."""
        if self._tracker is None or not request.api.generates:
            return None
        started = perf_counter()
        try:
            found = await self._tracker.locate(request)
        except Exception:
            log.exception("looking request %s up broke", request.envelope.request_id)
            found = Lookup.FAILED
        self.lookup_seconds += perf_counter() - started
        self.lookups[found if isinstance(found, Lookup) else Lookup.EXACT] += 1
        return None if isinstance(found, Lookup) else found

    async def close(self) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker is not None:
            await tracker.close()
