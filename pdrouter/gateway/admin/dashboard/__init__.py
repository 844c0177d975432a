"""The dashboard: a static page, and the status that it polls."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Request, Response

from pdrouter.gateway.admin.overview import Overview
from pdrouter.gateway.admin.requests import fresh_json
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


def dashboard_routes(overview: Overview, access: Access) -> APIRouter:
    routes = APIRouter()
    assets = {
        file.name: (file.read_bytes(), media_type)
        for file in (files(__name__) / "static").iterdir()
        if (media_type := MEDIA_TYPES.get(PurePath(file.name).suffix))
    }

    def respond(asset: tuple[bytes, str] | None) -> Response:
        if asset is None:
            raise HTTPException(404)
        return Response(asset[0], headers=PAGE_HEADERS, media_type=asset[1])

    @routes.get("/admin/status")
    async def status(request: Request) -> Response:
        viewer = access.check_viewer(dict(request.headers.raw))
        found = await overview.status.at_leader(viewer)
        found.models = access.models_shown(viewer, found.models)
        return fresh_json(found)

    # These files say nothing about the fleet, so they need no key.
    index = assets.pop("index.html")

    @routes.get("/dashboard", include_in_schema=False)
    async def page() -> Response:
        return respond(index)

    @routes.get("/dashboard/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        return respond(assets.get(name))

    return routes
