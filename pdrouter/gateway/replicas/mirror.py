"""What the leader knows of the workers, written by it and taken up by each follower.

So a follower answers `/ready`, `/v1/models` and `/metrics` itself, and can lead at any moment.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import inf

import msgspec
from msgspec.structs import replace

from pdrouter.engines.models import Card
from pdrouter.gateway.fleet.endpoint import Server, Stall, WorkerEndpoint
from pdrouter.gateway.replicas.parts import Parts
from pdrouter.gateway.replicas.wire import ServerState, State, WorkerState
from pdrouter.routing.events import PairsChanged, Probe, WorkerReport
from pdrouter.routing.pairs import NOTHING_PROVEN, Groups, Pairs
from pdrouter.routing.worker import Health, Worker


def state_of(
    server: Server, workers: Mapping[str, Worker], reached: bool, with_cards: bool
) -> ServerState | None:
    """None once any of its ranks has left."""
    if any(endpoint.name not in workers for endpoint in server.endpoints):
        return None
    config = server.config
    return ServerState(
        config.url,
        config.name,
        config.dialect.name,
        [_worker_state(workers[endpoint.name], endpoint) for endpoint in server.endpoints],
        reached,
        server.losses,
        server.problem,
        server.started,
        msgspec.json.encode(server.model_cards) if with_cards else None,
        server.stall.cause if server.stall else None,
        server.caches_prefixes,
    )


def _worker_state(worker: Worker, endpoint: WorkerEndpoint) -> WorkerState:
    longest = None if worker.context_tokens == inf else int(worker.context_tokens)
    report = replace(worker.report, models=worker.models, context_tokens=longest)
    return WorkerState(
        worker.name,
        worker.health,
        worker.has_reported,
        worker.breaker.tripped,
        replace(report, kv=worker.kv, requests=worker.depth),
        endpoint.cache_hit_rate.value,
        endpoint.transfer_seconds.value,
        dict(endpoint.peer.discovered),
        worker.latency.snapshot(),
    )


class Mirror:
    def __init__(self, parts: Parts) -> None:
        self.unreachable: set[str] = set()  # URLs, from this process.
        self._parts = parts
        self._theirs: dict[str, ServerState] = {}
        self._cards: dict[str, list[Card]] = {}
        self._pairs = NOTHING_PROVEN
        self._ours: dict[str, list[Server]] = {}  # One may be leaving a URL as another comes.

    def take(self, state: State) -> None:
        if state.whole:
            self._theirs, self._cards = {}, {}
        for server in state.servers:
            if (before := self._theirs.get(server.url)) and server.losses > before.losses:
                self._parts.tasks.spawn(self._drop_dead_connections(server.url))
            self._theirs[server.url] = server
            if server.cards is not None:
                self._cards[server.url] = msgspec.json.decode(server.cards)
        self._pairs = state.pairs or self._pairs
        if state.whole:
            self._parts.membership.usual_names = {it.url: it.name for it in state.servers}
            self.refresh()
            return
        self._copy(server.url for server in state.servers)
        if state.pairs is not None:
            self._copy_pairs()

    def refresh(self) -> None:
        """Due when this process's servers change, or which of them it can reach."""
        self._ours = defaultdict(list)
        for server in self._parts.registry.servers.values():
            self._ours[server.config.url].append(server)
        self._copy(self._ours)
        self._copy_pairs()

    def is_reached_there(self, server: Server) -> bool:
        theirs = self._counterpart(server)
        return theirs is not None and theirs.reached

    async def _drop_dead_connections(self, url: str) -> None:
        """The network has lost the leader's, so those that stay silent here are lost too."""
        pools = [(server.pool, server.pool.progress()) for server in self._ours.get(url, ())]
        await asyncio.sleep(self._parts.membership.settings.limits.probe_timeout_seconds / 2)
        for pool, before in pools:
            pool.drop_silent(before)

    def _counterpart(self, server: Server) -> ServerState | None:
        theirs, shape = self._theirs.get(server.config.url), len(server.endpoints)
        alike = theirs and (theirs.dialect, len(theirs.workers)) == (server.dialect.name, shape)
        return theirs if alike else None

    def _copy(self, urls: Iterable[str]) -> None:
        tell = self._parts.dispatch.tell
        for server in (server for url in urls for server in self._ours.get(url, ())):
            if (theirs := self._counterpart(server)) is not None:
                self._copy_server(server, theirs)
                continue
            server.problem = "is not in the leader's fleet"
            for endpoint in server.endpoints:
                tell(WorkerReport(endpoint.name, Probe.REFUSED))
            server.probed.set()

    def _copy_server(self, server: Server, theirs: ServerState) -> None:
        dispatch, url = self._parts.dispatch, server.config.url
        server.problem, server.started = theirs.problem, theirs.started
        since = server.stall.since if server.stall else asyncio.get_running_loop().time()
        server.stall = Stall(theirs.stall, since) if theirs.stall else None
        server.caches_prefixes = theirs.caches_prefixes
        server.model_cards = self._cards.get(url, [])
        server.note_discovery({rank: it.discovered for rank, it in enumerate(theirs.workers)})
        for endpoint, state in zip(server.endpoints, theirs.workers, strict=True):
            if (worker := dispatch.workers.get(endpoint.name)) is None or not state.has_reported:
                continue
            endpoint.cache_hit_rate.value = state.cache_hit_rate
            endpoint.transfer_seconds.value = state.transfer_seconds
            usable = state.health is Health.HEALTHY and url not in self.unreachable
            # One that is down still says which models exist.
            if usable or (worker.health is Health.STARTING and state.health is not Health.STARTING):
                dispatch.tell(replace(state.report, worker=worker.name))
            if not usable:
                dispatch.tell(WorkerReport(worker.name, Probe.REFUSED))
            worker.breaker.tripped = state.breaker_open
            worker.latency.restore(state.speeds, asyncio.get_running_loop().time())
            server.probed.set()

    def _copy_pairs(self) -> None:
        names: dict[str, list[str]] = defaultdict(list)
        for server in self._parts.registry.servers.values():
            if (theirs := self._counterpart(server)) is not None:
                for endpoint, state in zip(server.endpoints, theirs.workers, strict=True):
                    names[state.name].append(endpoint.name)
        self._parts.dispatch.tell(PairsChanged(_renamed(self._pairs, names)))


def _renamed(pairs: Pairs, names: Mapping[str, list[str]]) -> Pairs:
    def groups(theirs: Mapping[str, Groups] | None) -> dict[str, Groups] | None:
        if theirs is None:
            return None
        return {ours: each for name, each in theirs.items() for ours in names.get(name, ())}

    return replace(
        pairs,
        ejected=frozenset(
            (ours, other)
            for prefill, decode in pairs.ejected
            for ours in names.get(prefill, ())
            for other in names.get(decode, ())
        ),
        resting=frozenset(),  # They stay ejected, until a probe passes them.
        prefill_groups=groups(pairs.prefill_groups),
        decode_groups=groups(pairs.decode_groups),
    )
