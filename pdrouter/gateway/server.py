"""Runs a gateway on a socket until it is told to stop, and lets running answers finish."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
from collections.abc import Callable, Iterator
from functools import partial

import uvicorn

from pdrouter import net
from pdrouter.config.settings import PairProbe, Settings
from pdrouter.config.tls import server_context
from pdrouter.errors import UsageError
from pdrouter.gateway.app import build_app
from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.fleet.kubernetes.discovery import Discovery
from pdrouter.gateway.fleet.membership import Membership
from pdrouter.gateway.fleet.pair_probe import PairWatcher
from pdrouter.gateway.fleet.registry import Registry
from pdrouter.gateway.frontend.connection import KEEP_ALIVE_SECONDS, ClientConnection
from pdrouter.gateway.frontend.handler import Frontend
from pdrouter.gateway.kv_events.locator import Locator
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.proxy.service import CHECKS_PER_LIMIT, ProxyService
from pdrouter.gateway.tasks import Tasks
from pdrouter.gateway.telemetry.kv_metrics import KvEventMetrics
from pdrouter.gateway.telemetry.log import Telemetry
from pdrouter.gateway.telemetry.metrics import Metrics
from pdrouter.gateway.tenants.auth import Access
from pdrouter.pair_probe.pairs import splits_at_will
from pdrouter.routing.dispatcher import TICK_SECONDS

BACKLOG = 16_384
MAX_OPEN_FILES = 1 << 20
LAST_WRITE_SECONDS = 1.0

log = logging.getLogger(__name__)


class _HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, client_seconds: float) -> None:
        super().__init__(config)
        self.listening = asyncio.Event()
        self._client_seconds = client_seconds

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `Gateway` handles them.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.listening.set()

    @property
    def clients(self) -> list[ClientConnection]:
        return [c for c in self.server_state.connections if isinstance(c, ClientConnection)]

    async def watch_clients(self) -> None:
        shortest = min(self._client_seconds, KEEP_ALIVE_SECONDS)
        while True:
            await asyncio.sleep(max(TICK_SECONDS, shortest / CHECKS_PER_LIMIT))
            now = asyncio.get_running_loop().time()
            for client in self.clients:
                client.enforce_limits(now, self._client_seconds)


class Gateway:
    """Create it on the event loop that will run it."""

    def __init__(self, settings: Settings, reread: Callable[[], Settings] | None = None) -> None:
        self._settings = settings
        self._reread = reread
        self._tasks = tasks = Tasks()
        self._dispatch = dispatch = Dispatch(settings)
        self._registry = registry = Registry(dispatch, tasks, settings.limits)
        self._locator = locator = Locator()
        metrics = Metrics(dispatch, registry.endpoints)
        metrics.registry.register(KvEventMetrics(locator))
        telemetry = Telemetry(metrics, dispatch, settings.placement)
        context = Context(settings.limits, dispatch, registry, telemetry, tasks)
        self._proxy = proxy = ProxyService(context)
        dispatch.on_actions = proxy.perform
        self._keep_time = partial(
            dispatch.keep_time, [proxy.tick], [metrics.sort_samples, registry.tick]
        )
        registry.on_put.append(locator.follow)
        registry.on_removed += (locator.forget, metrics.forget)
        self._membership = Membership(registry, settings)
        self._pairs = PairWatcher(registry, dispatch, settings.placement, splits_at_will(settings))
        cluster = settings.kubernetes
        self._discovery = Discovery(cluster, self._membership) if cluster else None
        self._stopping = asyncio.Event()
        self._hurry = asyncio.Event()
        frontend = Frontend(proxy, locator, Access(settings.api_keys, settings.admin_key))
        config = uvicorn.Config(
            build_app(
                frontend, self._membership, self._stopping.is_set, self.reload, self._pairs.verdicts
            ),
            http=partial(ClientConnection, frontend),  # type: ignore[arg-type]
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            log_level=logging.WARNING,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        config.load()
        config.ssl = server_context(settings.tls)
        self._http = _HttpServer(config, settings.limits.client_seconds)

    @property
    def models(self) -> list[str]:
        return list(self._registry.model_cards)

    def drain(self) -> None:
        """Fail readiness, and stop once running answers end. Asked twice, stop at once."""
        if self._stopping.is_set():
            self._hurry.set()
        self._stopping.set()

    def stop(self) -> None:
        self._stopping.set()
        self._hurry.set()

    def reload(self) -> None:
        """Read the fleet file again. A bad one raises UsageError and changes nothing."""
        if self._reread is None:
            raise UsageError("this gateway was started without --config.")
        self._membership.load(self._reread())
        log.info("reloaded the fleet file")

    def _reload_or_log(self) -> None:
        try:
            self.reload()
        except UsageError as error:
            log.error("the fleet is unchanged: %s", error)

    def obey_signals(self) -> None:
        hang_up = self._reload_or_log if self._reread else self.stop
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, hang_up)
        loop.add_signal_handler(signal.SIGTERM, self.drain)
        loop.add_signal_handler(signal.SIGINT, self.stop)

    async def serve(self, listener: socket.socket, on_listening: Callable[[], None]) -> None:
        _allow_many_sockets()
        tasks, http = self._tasks, self._http
        try:
            self._membership.load(self._settings)
            if self._discovery is not None:
                tasks.spawn(self._discovery.run())
            tasks.spawn(self._keep_time())
            await self._registry.wait_probed()  # So that the first request sees the whole fleet.
            if self._settings.pair_probe is PairProbe.ON:
                tasks.spawn(self._pairs.run())
            net.listen(listener)
            tasks.spawn(http.watch_clients())
            async with asyncio.TaskGroup() as group:
                serving = group.create_task(http.serve([listener]))
                await http.listening.wait()
                on_listening()
                await self._stopping.wait()
                await self._wind_down(serving)
        finally:
            await tasks.close()
            await self._locator.close()
            self._registry.close_idle()

    async def _wind_down(self, serving: asyncio.Task[None]) -> None:
        limits = self._settings.limits
        hurry = self._tasks.spawn(self._wait_for_hurry())
        log.info("shutting down with %d requests running", self._dispatch.active)
        # Load balancers need a moment to see that readiness fails.
        await asyncio.wait([hurry], timeout=limits.drain_delay_seconds)
        self._http.should_exit = True
        await asyncio.wait(
            [serving, hurry], timeout=limits.drain_seconds, return_when=asyncio.FIRST_COMPLETED
        )
        for exchange in list(self._proxy.exchanges.values()):
            exchange.give_up(ApiError(503, "shutting_down", "The gateway shut down."))
        await asyncio.wait([serving], timeout=LAST_WRITE_SECONDS)
        for client in self._http.clients:
            client.transport.abort()

    async def _wait_for_hurry(self) -> None:
        await self._hurry.wait()


def _allow_many_sockets() -> None:
    """A stream takes two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
