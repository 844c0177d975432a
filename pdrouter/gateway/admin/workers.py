"""Shows the fleet, and changes it for the holder of the admin key."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import msgspec
from fastapi import APIRouter, Request

from pdrouter.config.settings import Section, WorkerEntry
from pdrouter.errors import UsageError
from pdrouter.gateway.fleet.membership import Membership
from pdrouter.gateway.kv_events.locator import Locator
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.tenants.auth import Access
from pdrouter.routing.types import Role


class NewWorker(WorkerEntry, frozen=True, kw_only=True):
    pool: str


class WorkerChange(Section, frozen=True):
    role: Role | None = None
    draining: bool | None = None


def admin_routes(
    context: Context,
    locator: Locator,
    membership: Membership,
    access: Access,
    reload_fleet: Callable[[], Awaitable[list[str]]],
) -> APIRouter:
    routes = APIRouter(prefix="/admin")

    def fleet() -> Json:
        return {"workers": describe_workers(context, locator), "queued": context.dispatch.queued}

    async def admin_body(request: Request) -> bytes:
        access.check_admin(dict(request.headers.raw))
        return await request.body()

    @routes.get("/workers")
    async def list_workers(request: Request) -> Json:
        access.check_viewer(dict(request.headers.raw))
        return fleet()

    @routes.post("/workers", status_code=201)
    async def add_worker(request: Request) -> Json:
        with _refusals():
            new = msgspec.json.decode(await admin_body(request), type=NewWorker)
            name = membership.add(new.pool, new)
        await context.registry.servers[name].probed.wait()
        return fleet()

    @routes.patch("/workers/{name}")
    async def change_worker(name: str, request: Request) -> Json:
        with _refusals():
            change = msgspec.json.decode(await admin_body(request), type=WorkerChange)
            if change.role is not None:
                membership.set_role(name, change.role)
            if change.draining is not None:
                membership.set_draining(name, change.draining)
        return fleet()

    @routes.delete("/workers/{name}", status_code=202)
    async def remove_worker(name: str, request: Request) -> Json:
        with _refusals():
            await admin_body(request)
            membership.remove(name)
        return fleet()

    @routes.post("/reload")
    async def reload(request: Request) -> Json:
        with _refusals():
            await admin_body(request)
            needs_restart = await reload_fleet()
        return fleet() | {"needs_restart": needs_restart}

    return routes


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        message = f"No worker is named {error.args[0][:128]!r}. See GET /admin/workers."
        raise ApiError(404, "unknown_worker", message) from None
    except (ValueError, RecursionError, UsageError) as error:
        raise ApiError(400, "invalid_change", f"The fleet is unchanged: {error}") from None


def describe_workers(context: Context, locator: Locator) -> list[Json]:
    workers, streams = [], locator.streams
    for name, worker in context.dispatch.workers.items():
        endpoint = context.registry.endpoints[name]
        workers.append(
            {
                "name": name,
                "url": endpoint.server.config.url,
                "pool": endpoint.pool_name,
                "role": worker.spec.role,
                "dialect": worker.spec.dialect,
                "topology": endpoint.server.config.topology,
                "state": worker.state,
                "problem": endpoint.server.problem,
                "breaker_open": worker.breaker.tripped,
                "inflight": len(worker.legs),
                "other_requests": worker.foreign_requests,
                "kv_usage": worker.kv_usage,
                "cache_hit_rate": endpoint.cache_hit_rate.value,
                "kv_format": msgspec.to_builtins(worker.kv),
                "learned": worker.learned(),
                "kv_events": msgspec.to_builtins(streams.get(name)),
                "models": sorted(worker.models or ()),
            }
        )
    return workers
