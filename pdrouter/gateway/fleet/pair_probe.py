"""Probes new pairs of workers in the background, and bars those that answer wrongly."""

import asyncio
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random

from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.fleet.registry import Registry
from pdrouter.pair_probe.findings import Finding, Verdict
from pdrouter.pair_probe.judge import judge
from pdrouter.pair_probe.pairs import Endpoint, Pair, pairs_by_pools, spare_pairs
from pdrouter.pair_probe.probe import has_connector
from pdrouter.pair_probe.prompts import recall_prompt
from pdrouter.pair_probe.verdicts import Ledger, Names
from pdrouter.routing.events import PairsChanged
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.types import Mode
from pdrouter.routing.worker import Health

POLL_SECONDS = 0.25
CALL_SECONDS = 60.0
RETRY_DELAYS_SECONDS = (5.0, 30.0, 180.0, 900.0)

log = logging.getLogger(__name__)


@dataclass
class _Pools:
    """A prefill pool and a decode pool."""

    ledger: Ledger = field(default_factory=Ledger)
    fitting: dict[Names, Pair] = field(default_factory=dict)  # Of the workers that take work.
    unfit: dict[Names, str] = field(default_factory=dict)  # With the reason.
    retries: int = 0
    retry_at: float = math.inf


class PairWatcher:
    def __init__(
        self,
        registry: Registry,
        dispatch: Dispatch,
        placement: Mode = Mode.AUTO,
        at_will: bool = False,
    ) -> None:
        """`at_will` is whether routing may split over `both` workers that it does not have to."""
        self._registry = registry
        self._dispatch = dispatch
        self._placement = placement
        self._at_will = at_will
        self._connectors: dict[str, bool] = {}  # Whether each `both` worker has one, once known.
        self._rng = Random()
        self._identities: dict[str, object] = {}  # What was probed; None once it is in doubt.
        self._fleet: dict[str, Endpoint] = {}
        self._pools: dict[tuple[str, str], _Pools] = {}
        self._ejected: dict[Names, Finding] = {}
        self._probing: Pair | None = None
        self._news = asyncio.Event()

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_probing())
            if self._at_will:
                tasks.create_task(self._find_connectors())
            while True:
                self._follow_fleet()
                self._reopen_due_doubts()
                await asyncio.sleep(POLL_SECONDS)

    def verdicts(self) -> list[dict[str, str]]:
        """One for each pair of working workers that routing might split a request across."""
        return [
            {
                "prefill": prefill,
                "decode": decode,
                "prefill_pool": prefill_pool,
                "decode_pool": decode_pool,
                "verdict": finding.verdict.value,
                "detail": finding.detail,
            }
            for (prefill_pool, decode_pool), pools in self._pools.items()
            for (prefill, decode), finding in self._findings(pools)
        ]

    def _findings(self, pools: _Pools) -> Iterator[tuple[Names, Finding]]:
        for names, finding in pools.ledger.findings(pools.fitting).items():
            yield names, self._ejected.get(names, finding)
        for names, reason in pools.unfit.items():
            yield names, Finding(Verdict.INCOMPATIBLE, reason)

    def _follow_fleet(self) -> None:
        workers = self._dispatch.workers
        identities = {name: self._identity(name) for name in workers}
        working = [name for name, worker in workers.items() if worker.takes_work]
        changed = [name for name, old in self._identities.items() if identities.get(name) != old]
        if identities == self._identities and working == [*self._fleet]:
            return
        self._identities = identities
        for name in changed:
            self._forget(name)
        self._fleet = {name: self._endpoint(name) for name in working}
        self._list_pairs()
        self._update_ejected()
        self._news.set()

    def _identity(self, name: str) -> object:
        """Changes whenever the worker may have become another process, or its settings did."""
        worker, server = self._dispatch.workers[name], self._registry.endpoints[name].server
        if server.started is None and worker.health is not Health.HEALTHY:
            return None
        model = server.model_cards[0]["id"] if server.model_cards else None
        config = server.config
        pool = config.pool
        settings = (config.role, config.options, pool.name, pool.weights, pool.api_key)
        return server, server.started, worker.kv, model, settings

    def _endpoint(self, name: str) -> Endpoint:
        worker, endpoint = self._dispatch.workers[name], self._registry.endpoints[name]
        models = tuple(card["id"] for card in endpoint.server.model_cards)
        return Endpoint(endpoint.server.config, worker.spec, endpoint.peer, models, worker.kv)

    def _forget(self, name: str) -> None:
        self._connectors.pop(name, None)
        for pools in self._pools.values():
            pools.ledger.forget(name)
        if self._probing and name in self._probing.names:
            self._probing = None

    def _list_pairs(self) -> None:
        willing = {name for name, has_one in self._connectors.items() if has_one}
        current = pairs_by_pools([*self._fleet.values()], self._placement, willing)
        listed = {endpoint.pool_name for endpoint in self._registry.endpoints.values()}
        self._pools = {key: pools for key, pools in self._pools.items() if listed.issuperset(key)}
        for key in (*self._pools, *current):
            pools = self._pools.setdefault(key, _Pools())
            known, pools.fitting, pools.unfit = pools.fitting, {}, {}
            for pair in current.get(key, ()):
                if conflict := pair.conflict():
                    pools.unfit[pair.names] = conflict
                else:
                    pools.fitting[pair.names] = pair
            if pools.fitting.keys() - known.keys():
                pools.retries = 0

    def _reopen_due_doubts(self) -> None:
        for pools in self._pools.values():
            if asyncio.get_running_loop().time() >= pools.retry_at:
                pools.retries += 1
                pools.retry_at = math.inf
                pools.ledger.reopen_doubts()
                self._news.set()

    async def _find_connectors(self) -> None:
        """One prefill for each `both` worker, so that plain replicas get no other probe."""
        asked: dict[str, Endpoint] | None = None  # The fleet that was last gone through.
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if asked is self._fleet:
                continue
            asked = self._fleet
            for pair in spare_pairs([*asked.values()]):
                if pair.prefill.name not in self._connectors and not await self._ask(pair):
                    asked = None
            if asked is None:
                await asyncio.sleep(RETRY_DELAYS_SECONDS[0])

    async def _ask(self, pair: Pair) -> bool:
        """False if that settled nothing."""
        name = pair.prefill.name
        identity = self._identities.get(name)
        has_one = await has_connector(pair, recall_prompt(self._rng), CALL_SECONDS)
        self._follow_fleet()
        if has_one is None or identity is None or self._identities.get(name) != identity:
            return False
        self._connectors[name] = has_one
        if has_one:
            self._list_pairs()
            self._news.set()
        return True

    async def _keep_probing(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            for pools in list(self._pools.values()):  # In turn, so that no pools wait for others.
                if names := pools.ledger.next_probe(pools.fitting):
                    await self._probe(pools, pools.fitting[names])
                    self._news.set()
                elif pools.ledger.has_doubts and pools.retries < len(RETRY_DELAYS_SECONDS):
                    due = asyncio.get_running_loop().time() + RETRY_DELAYS_SECONDS[pools.retries]
                    pools.retry_at = min(pools.retry_at, due)

    async def _probe(self, pools: _Pools, pair: Pair) -> None:
        self._probing = pair
        try:
            finding = await judge(pair, [*self._fleet.values()], self._rng, CALL_SECONDS)
        except Exception:
            log.exception("the probe of %r to %r broke", *pair.names)
            finding = Finding(Verdict.UNJUDGED, "the probe broke", "See the gateway's log")
        self._follow_fleet()
        if self._probing is pair:  # Neither worker restarted meanwhile.
            _log_finding(pair.names, finding)
            pools.ledger.record(pair.names, finding)
            self._update_ejected()

    def _update_ejected(self) -> None:
        """Only a pass lifts a bar, so a restarted worker stays ejected until it has one."""
        listed = self._identities
        ejected = {k: v for k, v in self._ejected.items() if k[0] in listed and k[1] in listed}
        for pools in self._pools.values():
            if not (ejected or pools.ledger.has_wrongs):
                continue
            for names, finding in pools.ledger.findings(pools.fitting).items():
                if finding.verdict is Verdict.WRONG:
                    ejected[names] = finding
                elif finding.verdict is Verdict.OK:
                    ejected.pop(names, None)
        before, self._ejected = self._ejected, ejected
        if ejected.keys() != before.keys():
            log.info("pairs of workers now kept apart: %d", len(ejected))
            self._dispatch.tell(PairsChanged(Pairs(frozenset(ejected))))


def _log_finding(names: Names, finding: Finding) -> None:
    levels = {Verdict.OK: logging.INFO, Verdict.WRONG: logging.ERROR}
    fields = {"prefill": names[0], "decode": names[1], "verdict": finding.verdict}
    log.log(
        levels.get(finding.verdict, logging.WARNING),
        "probe of %r to %r: %s: %s",
        *names,
        finding.verdict.value,
        ". ".join(filter(None, (finding.detail, finding.remedy))),
        extra={"fields": fields},
    )
