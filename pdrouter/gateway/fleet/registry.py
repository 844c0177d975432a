"""The servers that the gateway calls. It probes each, and announces those that come and go."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from pdrouter.config.settings import Limits
from pdrouter.config.workers import ServerConfig
from pdrouter.engines.base import Dialect
from pdrouter.engines.models import Card
from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.fleet.aliases import Aliases
from pdrouter.gateway.fleet.endpoint import Server, WorkerEndpoint
from pdrouter.gateway.fleet.health import Monitor
from pdrouter.gateway.fleet.stall import Work, work_of
from pdrouter.gateway.tasks import Tasks
from pdrouter.http.client import IDLE_SECONDS
from pdrouter.routing.events import IntentChanged, Probe, WorkerListed, WorkerReport
from pdrouter.routing.types import Intent, Job, WorkerSpec
from pdrouter.routing.worker import Health


class Registry:
    def __init__(self, dispatch: Dispatch, tasks: Tasks, limits: Limits) -> None:
        self.servers: dict[str, Server] = {}
        self.endpoints: dict[str, WorkerEndpoint] = {}
        self.dialects: dict[str, Dialect] = {}
        self.on_put: list[Callable[[Server], None]] = []  # A new server, or a changed one.
        self.on_removed: list[Callable[[Server], None]] = []
        # A worker is up, or has been replaced in place. Routing has not heard yet.
        self.on_coming_up: list[Callable[[str], None]] = []
        self.on_reported: list[Callable[[WorkerReport], None]] = []
        self.on_intent: list[Callable[[], None]] = []
        self.models_in_doubt = False  # If so, every server is asked for its list again.
        self.aliases = Aliases(self.is_listed, self.can_serve)
        self._dispatch = dispatch
        self._tasks = tasks
        self._limits = limits
        self._monitors: dict[str, asyncio.Task[None]] = {}
        self._polls = True
        self._share = 1.0

    @property
    def model_cards(self) -> dict[str, Card]:
        return {card["id"]: card for server in self.servers.values() for card in server.model_cards}

    async def wait_probed(self) -> None:
        await asyncio.gather(*(server.probed.wait() for server in self.servers.values()))

    def put_server(self, config: ServerConfig) -> None:
        """Add a server, or change the one of that name."""
        if server := self.servers.get(config.name):
            server.reconfigure(config)
        else:
            server = self.servers[config.name] = Server(config, self._limits.connect_seconds)
            self.dialects[config.dialect.name] = config.dialect
            self.endpoints.update((endpoint.name, endpoint) for endpoint in server.endpoints)
            if self._polls:
                self._poll(server)
        for spec in config.specs():
            self._dispatch.tell(WorkerListed(self._shared(spec)))
        for listener in self.on_put:
            listener(server)

    def set_intent(self, server: str, intent: Intent) -> None:
        for endpoint in self.servers[server].endpoints:
            self._dispatch.tell(IntentChanged(endpoint.name, intent))
        for listener in self.on_intent:
            listener()

    def set_polling(self, polls: bool) -> None:
        """Only a leader polls."""
        self._polls = polls
        while self._monitors:
            self._monitors.popitem()[1].cancel()
        for server in self.servers.values() if polls else ():
            self._poll(server)

    def set_share(self, share: float) -> None:
        """Of each worker's `max_inflight`, while another dispatcher has the rest."""
        if share != self._share:
            self._share = share
            specs = (spec for server in self.servers.values() for spec in server.config.specs())
            for spec in specs:
                if spec.name in self._dispatch.workers:  # Or a rank that has left would return.
                    self._dispatch.tell(WorkerListed(self._shared(spec)))

    def can_serve(self, model: str | None = None) -> bool:
        return self._dispatch.can_place(Job(0, model, 0, split_by=frozenset(self.dialects)))

    def is_listed(self, model: str) -> bool:
        return any(it.models and it.serves(model) for it in self._dispatch.workers.values())

    def tick(self) -> None:
        in_doubt = self._polls and self.models_in_doubt  # A follower passes it on.
        self.models_in_doubt ^= in_doubt
        workers = self._dispatch.workers
        for name, server in list(self.servers.items()):
            server.models_in_doubt |= in_doubt
            server.pool.close_idle(IDLE_SECONDS)
            if not any(endpoint.name in workers for endpoint in server.endpoints):
                self._remove(name)

    def close_idle(self) -> None:
        for server in self.servers.values():
            server.pool.close_idle(0)

    def _work_on(self, server: Server) -> Work:
        workers, pool = self._dispatch.workers, server.config.pool.name
        ranks = [workers[each.name] for each in server.endpoints if each.name in workers]
        peers = (it for name, it in workers.items() if self.endpoints[name].pool_name == pool)
        return work_of(ranks, peers)

    def _report(self, report: WorkerReport) -> None:
        worker = self._dispatch.workers.get(report.worker)
        if worker and report.probe is Probe.HEALTHY:
            is_new = worker.health is not Health.HEALTHY or worker.is_replaced_in(report)
            for listener in self.on_coming_up if is_new else ():
                listener(worker.name)
        self._dispatch.tell(report)
        for hearer in self.on_reported:
            hearer(report)

    def _poll(self, server: Server) -> None:
        monitor = Monitor(server, self._limits, self._report, self._work_on)
        self._monitors[server.config.name] = self._tasks.supervise(monitor.run)

    def _shared(self, spec: WorkerSpec) -> WorkerSpec:
        return replace(spec, max_inflight=max(1, int(spec.max_inflight * self._share)))

    def _remove(self, name: str) -> None:
        server = self.servers.pop(name)
        if monitor := self._monitors.pop(name, None):
            monitor.cancel()
        server.pool.close_idle(0)
        for endpoint in server.endpoints:
            del self.endpoints[endpoint.name]
        for listener in self.on_removed:
            listener(server)
