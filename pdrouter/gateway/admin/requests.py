"""Lists and finds the requests of the whole fleet. Each process has the records of its own."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from heapq import nsmallest
from itertools import chain

import msgspec
from fastapi import APIRouter, Request, Response

from pdrouter.gateway.admin.explain import decision, explanation
from pdrouter.gateway.admin.targets import Targets
from pdrouter.gateway.admin.watch import running
from pdrouter.gateway.protocol import admin as s
from pdrouter.gateway.protocol.errors import ApiError, Outcome
from pdrouter.gateway.proxy.service import ProxyService
from pdrouter.gateway.replicas.calls import Calls
from pdrouter.gateway.telemetry.record import Record
from pdrouter.gateway.tenants.auth import Access

RECORDS_AT_A_TIME = 256  # Between two turns of the loop that relays tokens.
UNANSWERED = (Outcome.FAILED, Outcome.REFUSED, Outcome.REJECTED)


class Query(msgspec.Struct, frozen=True):
    kind: s.Kind = s.Kind.ENDED
    limit: int = s.LISTED_REQUESTS
    worker: str | None = None
    tenant: str | None = None


class Requests:
    def __init__(self, proxy: ProxyService, targets: Targets, calls: Calls) -> None:
        self.targets = targets
        self._proxy, self._context = proxy, proxy.context
        listing, finding = (Query, s.Listing), (tuple[str, str | None], s.Explanation | None)
        self._own_listing = calls.offer("own_requests", self._list_own, listing)
        self._own = calls.offer("own_request", self._explain_own, finding)
        self.listing = calls.offer("requests", self._list, listing)
        self.explain = calls.offer("request", self._explain, finding)

    async def own(self, kind: s.Kind, tenant: str | None) -> AsyncIterator[Record]:
        """Those that run, and then the ended ones, newest first. None stands for every tenant."""
        ended = [] if kind is s.Kind.RUNNING else list(reversed(self._context.telemetry.recent))
        exchanges = () if kind is s.Kind.ENDED else self._proxy.exchanges.values()
        for count, record in enumerate(chain(running(exchanges), ended), 1):
            if tenant is None or record.tenant == tenant:
                yield record
            if count % RECORDS_AT_A_TIME == 0:
                await asyncio.sleep(0)

    async def first(self, records: Sequence[Record], limit: int) -> list[s.Decision]:
        now = self._context.loop.time()

        def place(record: Record) -> tuple[bool, float, float]:
            if record.ended:
                return True, -record.ended, 0.0
            return False, -_urgent_wait(record.wait(now), record.flex), record.arrived

        best: list[Record] = []
        for start in range(0, len(records), s.MAX_LISTED_REQUESTS):
            if start:
                await asyncio.sleep(0)
                now = self._context.loop.time()
            best += records[start : start + s.MAX_LISTED_REQUESTS]
            best = nsmallest(limit, best, key=place)
        return [decision(it, now, self.targets) for it in best]

    async def _list(self, query: Query) -> s.Listing:
        parts = await self._own_listing.gather(query)
        rows = merged((part.requests for part in parts), query.limit)
        return s.Listing(rows, sum(part.total for part in parts))

    async def _list_own(self, query: Query) -> s.Listing:
        found = [it async for it in self.own(query.kind, query.tenant) if self._fits(it, query)]
        return s.Listing(await self.first(found, query.limit), len(found))

    def _fits(self, record: Record, query: Query) -> bool:
        if query.worker is not None and not _was_on(record, query.worker):
            return False
        if query.kind is s.Kind.SLOW:
            return self.targets.is_slow(record, self._context.loop.time())
        if query.kind is s.Kind.FAILED:
            return bool(record.faults) or record.outcome in UNANSWERED
        return True

    async def _explain(self, wanted: tuple[str, str | None]) -> s.Explanation | None:
        found = filter(None, await self._own.gather(wanted))
        return min(found, key=lambda it: (it.outcome != s.RUNNING, it.seconds_ago), default=None)

    async def _explain_own(self, wanted: tuple[str, str | None]) -> s.Explanation | None:
        request_id, tenant = wanted
        found = [it async for it in self.own(s.Kind.ALL, tenant) if it.request_id == request_id]
        if not found:
            return None
        newest = max(found, key=lambda it: (not it.ended, it.ended or it.arrived))
        return explanation(newest, self._context.loop.time(), self.targets)


def merged(lists: Iterable[list[s.Decision]], limit: int) -> list[s.Decision]:
    """In the order of `Requests.first`: the longest waits, and then the latest to end."""

    def place(it: s.Decision) -> tuple[bool, float, float]:
        if it.outcome != s.RUNNING:
            return True, it.seconds_ago, 0.0
        return False, -_urgent_wait(it.waited_ms, it.flex), -it.duration_ms

    return sorted(chain.from_iterable(lists), key=place)[:limit]


def _urgent_wait(wait: float | None, flex: bool) -> float:
    return -1.0 if wait is None or flex else wait


def _was_on(record: Record, name: str) -> bool:
    """A server's name stands for all its ranks."""
    placements = (attempt.choice.placement for attempt in record.attempts)
    workers = (worker for it in placements for worker in (it.prefill, it.decode) if worker)
    return any(name in (worker, worker.partition("/")[0]) for worker in workers)


def request_routes(requests: Requests, access: Access) -> APIRouter:
    routes = APIRouter(prefix="/admin/requests")

    @routes.get("")
    async def list_requests(
        request: Request,
        only: str = s.Kind.ENDED,
        worker: str = "",
        tenant: str = "",
        limit: str = str(s.LISTED_REQUESTS),
    ) -> Response:
        viewer = access.check_viewer(dict(request.headers.raw))
        if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= s.MAX_LISTED_REQUESTS):
            message = f"`limit` must be a number from 1 to {s.MAX_LISTED_REQUESTS}."
            raise ApiError(400, "invalid_limit", message, "limit")
        if only not in tuple(s.Kind):
            message = f"`only` must be one of {', '.join(s.Kind)}."
            raise ApiError(400, "invalid_filter", message, "only")
        if viewer is not None and tenant not in ("", viewer):
            message = "An API key shows its own tenant's requests. The admin key shows all."
            raise ApiError(403, "other_tenant", message, "tenant")
        query = Query(s.Kind(only), int(limit), worker or None, tenant or viewer)
        return fresh_json(await requests.listing.at_leader(query))

    @routes.get("/{request_id}")
    async def explain_request(request_id: str, request: Request) -> Response:
        viewer = access.check_viewer(dict(request.headers.raw))
        if found := await requests.explain.at_leader((request_id, viewer)):
            return fresh_json(found)
        whose = "" if viewer is None else " of this key's tenant"
        message = (
            f"No request{whose} with that id is running, or among the last {s.RECENT_REQUESTS:,} "
            "of any process."
        )
        raise ApiError(404, "unknown_request", message)

    return routes


def fresh_json(value: object) -> Response:
    headers = {"cache-control": "no-store"}
    return Response(msgspec.json.encode(value), headers=headers, media_type="application/json")
