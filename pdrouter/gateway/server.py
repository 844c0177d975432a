"""Runs a gateway on a socket until it is told to stop, and lets running answers finish."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from functools import partial
from math import inf

from msgspec.structs import asdict, replace

from pdrouter import net
from pdrouter.config.recording import prepare
from pdrouter.config.routing import slo_of
from pdrouter.config.settings import Settings
from pdrouter.config.tenants import specs_of, tenants_of
from pdrouter.config.tls import server_context
from pdrouter.errors import UsageError
from pdrouter.gateway.admin.conditions import Conditions
from pdrouter.gateway.admin.watch import Watch
from pdrouter.gateway.app import build_app
from pdrouter.gateway.dispatch.linked import LinkedDispatch
from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.fleet.kubernetes.discovery import Discovery
from pdrouter.gateway.fleet.membership import Membership
from pdrouter.gateway.fleet.pair_probe import PairWatcher
from pdrouter.gateway.fleet.registry import Registry
from pdrouter.gateway.fleet.saved_drains import SavedDrains
from pdrouter.gateway.frontend.handler import Frontend
from pdrouter.gateway.frontend.listener import Listener
from pdrouter.gateway.kv_events.locator import Locator
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.proxy.service import ProxyService
from pdrouter.gateway.replicas.calls import Calls
from pdrouter.gateway.replicas.group import Group
from pdrouter.gateway.replicas.parts import Parts
from pdrouter.gateway.replicas.peers import Peers, Place
from pdrouter.gateway.replicas.report import GroupReport
from pdrouter.gateway.tasks import Tasks
from pdrouter.gateway.telemetry.kv_metrics import KvEventMetrics
from pdrouter.gateway.telemetry.log import Telemetry
from pdrouter.gateway.telemetry.metrics import Metrics
from pdrouter.gateway.telemetry.recorder import Recorder
from pdrouter.gateway.telemetry.sizing import Sizing
from pdrouter.gateway.telemetry.tracing import start_tracing
from pdrouter.gateway.tenants.auth import Access
from pdrouter.gateway.tenants.browsers import BrowserPolicy
from pdrouter.http.budget import ByteBudget
from pdrouter.routing.events import SloChanged, TenantsChanged

LAST_WRITE_SECONDS = 1.0
DRAIN_POLL_SECONDS = 0.05
RELOADED = (
    *("pools", "aliases", "drain", "targets"),
    *("api_keys", "tenants", "admin_key", "cors_origins", "allowed_hosts"),
)

log = logging.getLogger(__name__)


def reloaded(running: Settings, wanted: Settings) -> Settings:
    """What a reload makes of the settings. Raises UsageError."""
    if tenants_of(running) and not tenants_of(wanted):
        raise UsageError(
            "the file has no `api_keys` or `tenants` now. Only a restart opens a gateway to all."
        )
    return replace(running, **{key: getattr(wanted, key) for key in RELOADED})


class Gateway:
    """Create it on the event loop that will run it."""

    def __init__(
        self,
        settings: Settings,
        reread: Callable[[], Settings] | None = None,
        place: Place | None = None,
        saved_drains: SavedDrains | None = None,
    ) -> None:
        """It has a `place` if it is one of several processes."""
        self.on_reloaded: Callable[[], None] = lambda: None
        self._settings = settings
        self._reread = reread
        self._tasks = tasks = Tasks()
        self._dispatch = dispatch = (LinkedDispatch if place or settings.replicas else Dispatch)(
            settings
        )
        self._registry = registry = Registry(dispatch, tasks, settings.limits)
        registry.aliases.configure(settings.aliases)
        self._locator = locator = Locator()
        metrics = Metrics(dispatch, registry.endpoints)
        metrics.registry.register(KvEventMetrics(locator))
        self._telemetry = telemetry = Telemetry(metrics, dispatch, settings.placement)
        self._sizing = Sizing(dispatch, registry.endpoints, lambda: slo_of(self._settings.targets))
        metrics.registry.register(self._sizing)
        if recording := prepare(settings):
            telemetry.recorder = Recorder(*recording, settings.record.max_bytes, metrics)
            metrics.registry.register(telemetry.recorder)
            tasks.spawn(telemetry.recorder.keep_flushing())
        replies = ByteBudget(settings.limits.total_reply_bytes)
        self._tracer = tracer = start_tracing()
        context = Context(settings.limits, dispatch, registry, telemetry, tasks, replies, tracer)
        self._proxy = proxy = ProxyService(context)
        dispatch.on_actions = proxy.perform
        registry.on_put.append(locator.follow)
        registry.on_removed += (locator.forget, metrics.forget)
        self._membership = Membership(registry, settings, saved_drains)
        self._pairs = PairWatcher(registry, dispatch, settings)
        cluster = settings.kubernetes
        self._discovery = Discovery(cluster, self._membership) if cluster else None
        calls, self._group = Calls(tasks), None
        if isinstance(dispatch, LinkedDispatch):
            peers = Peers(settings, place or Place())
            parts = Parts(dispatch, registry, self._membership, self._pairs, peers, calls, tasks)
            self._group = Group(parts)
        self._stopping = asyncio.Event()
        self._hurry = asyncio.Event()
        self._reloading = asyncio.Lock()
        self._frontend = Frontend(proxy, locator, Access(settings), BrowserPolicy(settings))
        conditions = Conditions(context, self._membership, self._pairs.verdicts)
        metrics.registry.register(watch := Watch(proxy, conditions))
        app = build_app(
            self._frontend,
            self._membership,
            self._stopping.is_set,
            self.reload,
            conditions,
            calls,
            GroupReport(metrics.registry, self._group),
        )
        self._listener = Listener(self._frontend, app)
        self._tls = server_context(settings.tls)
        after_tick = [metrics.sort_samples, registry.tick, self._listener.tick, telemetry.tick]
        after_tick.append(watch.tick)
        self._keep_time = partial(dispatch.keep_time, [proxy.tick], after_tick)

    @property
    def models(self) -> list[str]:
        return list(self._registry.model_cards)

    def drain(self) -> None:
        """Fail readiness, and stop once running answers end. Asked twice, stop at once."""
        if self._stopping.is_set():
            self._hurry.set()
        self.begin_drain()

    def begin_drain(self) -> None:
        self._stopping.set()
        self._listener.retire()
        if self._group is not None:
            self._group.note_stopping()

    def stop(self) -> None:
        self._stopping.set()
        self._hurry.set()

    async def reload(self) -> list[str]:
        """Read the fleet file again, and name the changes that need a restart. A bad file raises
        UsageError and changes nothing."""
        if self._reread is None:
            raise UsageError("this gateway was started without --config.")
        async with self._reloading:  # In turn, so that the newest file is the last applied.
            return self._apply(await asyncio.to_thread(self._reread))

    def _apply(self, wanted: Settings) -> list[str]:
        settings = reloaded(self._settings, wanted)
        self._dispatch.tell(SloChanged(slo_of(settings.targets)))  # A plug-in may refuse them.
        self._settings = settings
        self._tell_tenants()
        self._frontend.access.configure(settings)
        self._frontend.browsers.configure(settings)
        self._registry.aliases.configure(settings.aliases)
        self._membership.reload(settings)
        if self._group is not None:
            self._group.note_change()
        self.on_reloaded()
        log.info("reloaded the fleet file")
        unmet = [key for key, value in asdict(wanted).items() if value != getattr(settings, key)]
        if unmet:
            log.warning("these changes need a restart: %s", ", ".join(unmet))
        return unmet

    def _tell_tenants(self) -> None:
        specs = specs_of(self._settings)
        self._dispatch.tell(TenantsChanged(specs))
        self._telemetry.ledger.configure(spec.name for spec in specs)

    async def _reload_or_log(self) -> None:
        try:
            await self.reload()
        except UsageError as error:
            log.error("the fleet is unchanged: %s", error)

    def obey_signals(self) -> None:
        def reload() -> None:
            self._tasks.spawn(self._reload_or_log())

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, reload if self._reread else self.stop)
        loop.add_signal_handler(signal.SIGTERM, self.drain)
        loop.add_signal_handler(signal.SIGINT, self.stop)

    async def serve(self, listener: socket.socket, on_listening: Callable[[], None]) -> None:
        tasks, group = self._tasks, self._group
        try:
            self._tell_tenants()
            if group is not None:  # First, so that workers get the leader's names.
                await group.start()
            self._membership.load(self._settings)
            if self._discovery is not None:
                tasks.spawn(self._discovery.run())
            tasks.spawn(self._keep_time())
            tasks.supervise(self._sizing.keep_sampling)
            await self._registry.wait_probed()  # So that the first request sees the whole fleet.
            if group is None:
                self._pairs.start(tasks)
            else:
                group.note_serving()
            net.listen(listener)
            await self._listener.start(listener, self._tls)
            on_listening()
            await self._stopping.wait()
            await self._wind_down()
        finally:
            self._listener.abort()
            self._telemetry.forgo_bills(inf)
            if group is not None:
                group.close()
            await tasks.close()
            await self._locator.close()
            self._registry.close_idle()
            if self._tracer is not None:
                await self._tracer.close()

    async def _wind_down(self) -> None:
        limits = self._settings.limits
        log.info("shutting down with %d requests running", self._dispatch.active)
        hurry = self._tasks.spawn(self._wait_for_hurry())
        # Load balancers need a moment to see that readiness fails.
        await asyncio.wait([hurry], timeout=limits.drain_delay_seconds)
        self._listener.close()
        drained = self._tasks.spawn(self._wait_for_clients())
        await asyncio.wait(
            [drained, hurry], timeout=limits.drain_seconds, return_when=asyncio.FIRST_COMPLETED
        )
        for exchange in list(self._proxy.exchanges.values()):
            exchange.give_up(ApiError(503, "shutting_down", "The gateway shut down."))
        await asyncio.wait([drained], timeout=LAST_WRITE_SECONDS)

    async def _wait_for_hurry(self) -> None:
        await self._hurry.wait()

    async def _wait_for_clients(self) -> None:
        while self._listener.connections or self._telemetry.unbilled:  # noqa: ASYNC110
            await asyncio.sleep(DRAIN_POLL_SECONDS)
