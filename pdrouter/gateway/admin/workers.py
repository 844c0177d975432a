"""Shows the fleet, and changes it for the holder of the admin key."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec
from fastapi import APIRouter, Request

from pdrouter.config.settings import Section
from pdrouter.errors import UsageError
from pdrouter.gateway.fleet.edits import NewWorker
from pdrouter.gateway.fleet.membership import Membership
from pdrouter.gateway.kv_events.locator import Locator
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.replicas.calls import Calls
from pdrouter.gateway.tenants.auth import Access
from pdrouter.routing.types import Role

RELOAD_SECONDS = 20.0


class WorkerChange(Section, frozen=True):
    role: Role | None = None
    draining: bool | None = None


def admin_routes(
    context: Context,
    locator: Locator,
    membership: Membership,
    access: Access,
    calls: Calls,
    reload_fleet: Callable[[], Awaitable[list[str]]],
) -> APIRouter:
    routes = APIRouter(prefix="/admin")
    fleet = _Fleet(context, locator, membership)
    describe = calls.offer("workers", fleet.describe, (None, Json))
    add = calls.offer("add", fleet.add, (NewWorker, Json), repeatable=False)
    change = calls.offer("change", fleet.change, (tuple[str, WorkerChange], Json))
    remove = calls.offer("remove", fleet.remove, (str, Json), repeatable=False)
    reloads = _Reloads(calls, reload_fleet)

    async def admin_body(request: Request) -> bytes:
        access.check_admin(dict(request.headers.raw))
        return await request.body()

    @routes.get("/workers")
    async def list_workers(request: Request) -> Json:
        viewer = access.check_viewer(dict(request.headers.raw))
        described = await describe.at_leader(None)
        for worker in described["workers"]:
            worker["models"] = access.models_shown(viewer, worker["models"])
        return described

    @routes.post("/workers", status_code=201)
    async def add_worker(request: Request) -> Json:
        with _refusals():
            new = msgspec.json.decode(await admin_body(request), type=NewWorker)
        return await add.at_leader(new)

    @routes.patch("/workers/{name}")
    async def change_worker(name: str, request: Request) -> Json:
        with _refusals():
            wanted = msgspec.json.decode(await admin_body(request), type=WorkerChange)
        return await change.at_leader((name, wanted))

    @routes.delete("/workers/{name}", status_code=202)
    async def remove_worker(name: str, request: Request) -> Json:
        await admin_body(request)
        return await remove.at_leader(name)

    @routes.post("/reload")
    async def reload(request: Request) -> Json:
        await admin_body(request)
        needs_restart = await reloads.everywhere()
        return await describe.at_leader(None) | {"needs_restart": needs_restart}

    return routes


@dataclass
class _Fleet:
    """These run in the process that leads."""

    context: Context
    locator: Locator
    membership: Membership

    async def describe(self, _: None = None) -> Json:
        queued = self.context.dispatch.dispatcher.queued
        return {"workers": describe_workers(self.context, self.locator), "queued": queued}

    async def add(self, new: NewWorker) -> Json:
        with _refusals():
            name = self.membership.add(new)
        await self.context.registry.servers[name].probed.wait()
        return await self.describe()

    async def change(self, wanted: tuple[str, WorkerChange]) -> Json:
        name, change = wanted
        with _refusals():
            if change.role is not None:
                self.membership.set_role(name, change.role)
            if change.draining is not None:
                self.membership.set_draining(name, change.draining)
        return await self.describe()

    async def remove(self, name: str) -> Json:
        with _refusals():
            self.membership.remove(name)
        return await self.describe()


class _Reloads:
    """Each process reads its own file. The one that was asked goes first, to find a bad one."""

    def __init__(self, calls: Calls, reload_fleet: Callable[[], Awaitable[list[str]]]) -> None:
        self._node = calls.node
        self._reload_fleet = reload_fleet
        self._one = calls.offer("reload", self._unless_done, (str, None))
        self._all = calls.offer("reload_all", self._in_each, (str, list[str]))

    async def everywhere(self) -> list[str]:
        """The changes that need a restart."""
        with _refusals():
            needs_restart = await self._reload_fleet()
        if refusals := await self._all.at_leader(self._node):
            message = f"This process has reloaded, but {len(refusals)} have not. {refusals[0]}"
            raise ApiError(502, "reload_incomplete", message)
        return needs_restart

    async def _unless_done(self, first: str) -> None:
        if first != self._node:
            with _refusals():
                await self._reload_fleet()

    async def _in_each(self, first: str) -> list[str]:
        results = await self._one.at_each(first, RELOAD_SECONDS)
        return [result.message for result in results if result is not None]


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
    workers, streams, handles = [], locator.streams, Counter(context.dispatch.dispatcher.holders)
    for name, worker in context.dispatch.workers.items():
        endpoint = context.registry.endpoints[name]
        workers.append(
            {
                "name": name,
                "url": endpoint.server.config.url,
                "pool": endpoint.pool_name,
                "role": worker.spec.role,
                "dialect": worker.spec.dialect,
                "revision": worker.report.revision or None,
                "topology": endpoint.server.config.topology,
                "state": worker.state,
                "problem": endpoint.server.problem,
                "breaker_open": worker.breaker.tripped,
                "inflight": len(worker.legs),
                "kv_handles": handles[name],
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
