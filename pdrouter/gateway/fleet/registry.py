"""The servers that the gateway calls. It probes each, and announces those that come and go."""

import asyncio
from collections.abc import Callable

from pdrouter.config.settings import Limits
from pdrouter.config.workers import ServerConfig
from pdrouter.engines.base import Dialect
from pdrouter.engines.models import Card
from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.fleet.endpoint import Server, WorkerEndpoint
from pdrouter.gateway.fleet.health import Monitor
from pdrouter.gateway.tasks import Tasks
from pdrouter.http.client import IDLE_SECONDS
from pdrouter.routing.events import IntentChanged, Probe, WorkerListed, WorkerReport
from pdrouter.routing.types import Intent, Job
from pdrouter.routing.worker import Health


class Registry:
    def __init__(self, dispatch: Dispatch, tasks: Tasks, limits: Limits) -> None:
        self.servers: dict[str, Server] = {}
        self.endpoints: dict[str, WorkerEndpoint] = {}
        self.dialects: dict[str, Dialect] = {}
        self.on_put: list[Callable[[Server], None]] = []  # A new server, or a changed one.
        self.on_removed: list[Callable[[Server], None]] = []
        self.on_coming_up: list[Callable[[], None]] = []  # Before routing hears of that worker.
        self.models_in_doubt = False  # If so, every server is asked for its list again.
        self._dispatch = dispatch
        self._tasks = tasks
        self._limits = limits
        self._monitors: dict[str, asyncio.Task[None]] = {}

    @property
    def model_cards(self) -> dict[str, Card]:
        return {card["id"]: card for server in self.servers.values() for card in server.model_cards}

    async def wait_probed(self) -> None:
        await asyncio.gather(*(server.probed.wait() for server in self.servers.values()))

    def put_server(self, config: ServerConfig) -> None:
        """Add a server, or change the one of that name."""
        tell = self._dispatch.tell
        if server := self.servers.get(config.name):
            server.reconfigure(config)
        else:
            server = self.servers[config.name] = Server(config, self._limits.connect_seconds)
            self.dialects[config.dialect.name] = config.dialect
            self.endpoints.update((endpoint.name, endpoint) for endpoint in server.endpoints)
            monitor = Monitor(server, self._limits, self._report, self._has_work)
            self._monitors[config.name] = self._tasks.supervise(monitor.run)
        for spec in config.specs():
            tell(WorkerListed(spec))
        for listener in self.on_put:
            listener(server)

    def set_intent(self, server: str, intent: Intent) -> None:
        for endpoint in self.servers[server].endpoints:
            self._dispatch.tell(IntentChanged(endpoint.name, intent))

    def can_serve_anything(self) -> bool:
        return self._dispatch.can_place(Job(0, None, 0, split_by=frozenset(self.dialects)))

    def tick(self) -> None:
        in_doubt, self.models_in_doubt = self.models_in_doubt, False
        workers = self._dispatch.workers
        for name, server in list(self.servers.items()):
            server.models_in_doubt |= in_doubt
            server.pool.close_idle(IDLE_SECONDS)
            if not any(endpoint.name in workers for endpoint in server.endpoints):
                self._remove(name)

    def close_idle(self) -> None:
        for server in self.servers.values():
            server.pool.close_idle(0)

    def _has_work(self, server: Server) -> bool:
        workers = self._dispatch.workers
        return any(workers[each.name].legs for each in server.endpoints if each.name in workers)

    def _report(self, report: WorkerReport) -> None:
        worker = self._dispatch.workers.get(report.worker)
        if worker and worker.health is not Health.HEALTHY and report.probe is Probe.HEALTHY:
            for listener in self.on_coming_up:
                listener()
        self._dispatch.tell(report)

    def _remove(self, name: str) -> None:
        server = self.servers.pop(name)
        self._monitors.pop(name).cancel()
        server.pool.close_idle(0)
        for endpoint in server.endpoints:
            del self.endpoints[endpoint.name]
        for listener in self.on_removed:
            listener(server)
