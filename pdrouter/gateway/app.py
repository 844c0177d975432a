"""The FastAPI application: every route that workers do not answer."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from pdrouter.engines.base import Api
from pdrouter.gateway.admin.conditions import Conditions
from pdrouter.gateway.admin.dashboard import dashboard_routes
from pdrouter.gateway.admin.overview import Overview
from pdrouter.gateway.admin.requests import Requests, request_routes
from pdrouter.gateway.admin.targets import Targets
from pdrouter.gateway.admin.usage import usage_routes
from pdrouter.gateway.admin.workers import admin_routes
from pdrouter.gateway.fleet.membership import Membership
from pdrouter.gateway.frontend.handler import Frontend
from pdrouter.gateway.model_routes import model_routes
from pdrouter.gateway.openapi import inference_paths
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.replicas.calls import Calls
from pdrouter.gateway.replicas.report import GroupReport


def build_app(
    frontend: Frontend,
    membership: Membership,
    is_draining: Callable[[], bool],
    reload_fleet: Callable[[], Awaitable[list[str]]],
    conditions: Conditions,
    calls: Calls,
    report: GroupReport,
) -> ASGIApp:
    context, access = frontend.context, frontend.access
    # The interactive docs pages load scripts from other hosts.
    app = FastAPI(
        title="pdrouter",
        version=version("pdrouter"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.include_router(model_routes(context, access))
    app.include_router(_status_routes(context, is_draining, report))
    app.include_router(
        admin_routes(context, frontend.locator, membership, access, calls, reload_fleet)
    )
    app.include_router(usage_routes(context.telemetry.ledger, access, calls))
    requests = Requests(frontend.proxy, Targets(membership), calls)
    overview = Overview(
        context, frontend.locator, membership, conditions, requests, calls, report.replicas
    )
    app.include_router(request_routes(requests, access))
    app.include_router(dashboard_routes(overview, access))
    app.add_exception_handler(ApiError, _error_response)
    app.add_exception_handler(HTTPException, _error_response)
    own_document = app.openapi

    def document() -> Json:
        own = own_document()
        return own | {"paths": inference_paths() | own["paths"]}

    app.openapi = document  # type: ignore[method-assign]
    return app


def _status_routes(
    context: Context, is_draining: Callable[[], bool], report: GroupReport
) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @routes.get("/ready")
    async def ready() -> Json:
        if is_draining():
            raise ApiError(503, "shutting_down", "The gateway is shutting down.")
        if not context.registry.can_serve():
            raise ApiError(503, "no_worker", "No placement can serve. See GET /admin/status.")
        return {"status": "ready"}

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(await report.metrics(), media_type=CONTENT_TYPE_LATEST)

    return routes


async def _error_response(request: Request, error: Exception) -> Response:
    extra: dict[str, str] = {}
    if isinstance(error, HTTPException):
        extra.update(error.headers or {})
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        error = ApiError(error.status_code, error.detail.lower().replace(" ", "_"), message)
    assert isinstance(error, ApiError)
    headers = {name.decode(): value.decode() for name, value in error.headers()}
    api = Api.MESSAGES if "anthropic-version" in request.headers else None
    return Response(error.body(api), error.status, headers | extra)
