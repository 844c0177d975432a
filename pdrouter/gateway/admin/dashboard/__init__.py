"""The dashboard: a static page, and the status that it polls."""

from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Request, Response

from pdrouter.gateway.admin.explain import fresh_json
from pdrouter.gateway.admin.overview import Recent, overview, own_recent
from pdrouter.gateway.fleet.membership import Membership
from pdrouter.gateway.kv_events.locator import Locator
from pdrouter.gateway.protocol.admin import ReplicaStatus, Status
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.replicas.calls import Calls
from pdrouter.gateway.tenants.auth import Access

MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# The last rule makes the browser refuse to parse any string as markup.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
PAGE_HEADERS = {
    "content-security-policy": CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def dashboard_routes(
    context: Context,
    locator: Locator,
    membership: Membership,
    access: Access,
    calls: Calls,
    pair_verdicts: Callable[[], Sequence[Json]],
    replicas: Callable[[], list[ReplicaStatus]],
) -> APIRouter:
    routes = APIRouter()
    started = context.loop.time()
    assets = {
        file.name: (file.read_bytes(), media_type)
        for file in (files(__name__) / "static").iterdir()
        if (media_type := MEDIA_TYPES.get(PurePath(file.name).suffix))
    }

    async def own(_: None) -> Recent:
        return own_recent(context, started)

    async def whole(_: None) -> Status:
        recents = await recent.gather(None)
        status = overview(context, locator, membership.settings, pair_verdicts(), recents)
        status.replicas = replicas()
        return status

    recent = calls.offer("recent", own, (None, Recent))
    fleet_status = calls.offer("status", whole, (None, Status))

    def respond(asset: tuple[bytes, str] | None) -> Response:
        if asset is None:
            raise HTTPException(404)
        return Response(asset[0], headers=PAGE_HEADERS, media_type=asset[1])

    @routes.get("/admin/status")
    async def status(request: Request) -> Response:
        access.check_viewer(dict(request.headers.raw))
        return fresh_json(await fleet_status.at_leader(None))

    # These files say nothing about the fleet, so they need no key.
    index = assets.pop("index.html")

    @routes.get("/dashboard", include_in_schema=False)
    async def page() -> Response:
        return respond(index)

    @routes.get("/dashboard/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        return respond(assets.get(name))

    return routes
