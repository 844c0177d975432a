"""`GET /admin/usage`. Each process counts its own requests, and the leader adds them up."""

import time
from collections import defaultdict

from fastapi import APIRouter, Request, Response
from msgspec import Struct
from msgspec.structs import asdict

from pdrouter.gateway.admin.requests import fresh_json
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.replicas.calls import GATHER_SECONDS, Calls
from pdrouter.gateway.telemetry.record import gpu_fields
from pdrouter.gateway.telemetry.usage import Ledger, Totals
from pdrouter.gateway.tenants.auth import Access

USAGE_VERSION = 1


class _Part(Struct):
    seconds: float  # For how long its process has counted.
    rows: list[tuple[str, str, Totals]]


def usage_routes(ledger: Ledger, access: Access, calls: Calls) -> APIRouter:
    routes = APIRouter()
    started = time.monotonic()

    async def own(viewer: str | None) -> _Part:
        rows = [(*key, row) for key, row in ledger.rows.items() if viewer in (None, key[0])]
        return _Part(time.monotonic() - started, rows)

    async def whole(viewer: str | None) -> Json:
        replies = await each.at_each(viewer, GATHER_SECONDS)
        parts = [reply for reply in replies if not isinstance(reply, ApiError)]
        return {
            "version": USAGE_VERSION,
            "processes": len(parts),
            "silent_processes": len(replies) - len(parts),
            "seconds": round(min(part.seconds for part in parts), 1),
            "tenants": _by_tenant(ledger.tenants if viewer is None else [viewer], parts),
        }

    each = calls.offer("own_usage", own, (str | None, _Part))
    fleet = calls.offer("usage", whole, (str | None, Json))

    @routes.get("/admin/usage")
    async def usage(request: Request) -> Response:
        return fresh_json(await fleet.at_leader(access.check_viewer(dict(request.headers.raw))))

    return routes


def _by_tenant(listed: list[str], parts: list[_Part]) -> list[Json]:
    totals = defaultdict(Totals, {name: Totals() for name in listed})
    models: dict[str, dict[str, Totals]] = defaultdict(lambda: defaultdict(Totals))
    for tenant, model, row in (row for part in parts for row in part.rows):
        totals[tenant].add(row)
        models[tenant][model].add(row)
    return [
        _shown(name, total) | {"models": [_shown(*it) for it in sorted(models[name].items())]}
        for name, total in totals.items()
    ]


def _shown(name: str, totals: Totals) -> Json:
    return {"name": name, **asdict(totals), **gpu_fields(totals.gpu_seconds_by_pool)}
