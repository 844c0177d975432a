"""Keeps the pair probe up with the fleet, and tells the dispatcher which pairs KV may cross."""

import asyncio
import contextlib
import logging
from math import inf

from msgspec.structs import replace

from pdrouter.config.settings import PairProbe, Settings
from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.fleet.registry import Registry
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.tasks import Tasks
from pdrouter.pair_probe.findings import Finding, Verdict
from pdrouter.pair_probe.pairs import ProbedWorker
from pdrouter.pair_probe.prober import Prober
from pdrouter.pair_probe.verdicts import Names, Tally
from pdrouter.routing.events import PairsChanged
from pdrouter.routing.pairs import NOTHING_PROVEN, Pairs
from pdrouter.routing.worker import Health

POLL_SECONDS = 0.1
CALL_SECONDS = 60.0
# An update goes through the whole fleet, so a larger one lets more results gather first.
GATHER_SECONDS_PER_WORKER = 1e-4

log = logging.getLogger(__name__)


class PairWatcher:
    def __init__(self, registry: Registry, dispatch: Dispatch, settings: Settings) -> None:
        self._registry = registry
        self._dispatch = dispatch
        self._enabled = settings.pair_probe is PairProbe.ON
        self._loop = asyncio.get_running_loop()
        self._mode = settings.placement
        self._prober = self._new_prober()
        self._task: asyncio.Task[None] | None = None
        self._identities: dict[str, object] = {}  # What each worker was when it was probed.
        self._down: set[str] = set()
        self._unreported = 0
        self._tallies: list[Tally] = []
        self._update_at = inf
        self._wake = asyncio.Event()
        registry.on_put.append(lambda server: self._wake.set())
        registry.on_coming_up.append(self._expect_probe)

    def start(self, tasks: Tasks) -> None:
        """Call it before the first request can arrive. The last leader's verdicts stand."""
        if not self._enabled:
            self._tell(Pairs())
            return
        self._prober, self._identities, self._down = self._new_prober(), {}, set()
        if not (inherited := self._dispatch.pairs).are_probed:
            inherited = NOTHING_PROVEN
        else:  # Now, while the workers are still known as they were when it was given.
            self._follow_fleet()
            self._prober.inherit(inherited)
        self._tell(replace(inherited, pending=True))
        self._task = tasks.supervise(self._run)

    def stop(self) -> None:
        if self._task is not None:
            self._prober.set_workers(())
            self._task.cancel()
            self._task = None

    def catch_up(self) -> None:
        """Afterwards no verdict is about a worker's earlier process."""
        if self._task is not None:
            self._update()

    def _new_prober(self) -> Prober:
        return Prober(self._mode, CALL_SECONDS, self._loop.time, self._note_result, _log_finding)

    def verdicts(self) -> list[Json]:
        """Each row names one pair, and counts in `pairs` those that share its verdict.

        They are what routing was last told, so no pair is shown as passed before it is used.
        """
        return [
            {
                "prefill": names[0],
                "decode": names[1],
                "verdict": finding.verdict.value,
                "detail": finding.detail,
                "remedy": finding.remedy,
                "pairs": pairs,
            }
            for names, finding, pairs in self._tallies
        ]

    async def _run(self) -> None:
        prober, self._update_at = self._prober, -inf
        try:
            while True:
                self._wake.clear()
                self._update()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(
                        min(self._loop.time() + POLL_SECONDS, self._update_at)
                    ):
                        await self._wake.wait()
        except Exception:
            self._identities = dict.fromkeys(self._identities)  # A restart might go unseen.
            self._tallies = []
            self._tell(NOTHING_PROVEN)
            raise
        finally:
            await prober.close()

    def _expect_probe(self, name: str) -> None:
        """It may be another process, so no KV crosses until the next update. A request that needs
        it waits, and is not refused meanwhile."""
        if self._task is not None:
            self._down.add(name)
            self._tell(replace(self._dispatch.pairs.without(name), pending=True))
            self._note_result()

    def _note_result(self) -> None:
        if self._update_at == inf:
            seconds = len(self._identities) * GATHER_SECONDS_PER_WORKER
            self._update_at = self._loop.time() + seconds
            self._wake.set()

    def _update(self) -> None:
        changed, resting = self._follow_fleet(), self._dispatch.pairs.resting
        for names in resting:
            self._prober.doubt(names)
        if changed or resting or self._loop.time() >= min(self._update_at, self._prober.retry_at):
            self._update_at = inf
            self._prober.start_probes()
            pairs, self._tallies = self._prober.snapshot(without=self._down)
            # A new worker's probe will start just after its first report.
            self._tell(replace(pairs, pending=pairs.pending or self._unreported > 0))

    def _follow_fleet(self) -> bool:
        """Whether it has changed."""
        workers = self._dispatch.workers
        identities = {name: self._identity(name) for name in workers}
        down = {name for name, worker in workers.items() if worker.health is not Health.HEALTHY}
        working = [name for name, worker in workers.items() if worker.takes_work]
        unreported = sum(not worker.has_reported for worker in workers.values())
        before = (self._identities, self._down, [*self._prober.workers], self._unreported)
        if (identities, down, working, unreported) == before:
            return False
        changed = {name for name, old in self._identities.items() if identities.get(name) != old}
        # One that comes back without its start time may be another process.
        changed |= {n for n in self._down - down - changed if workers[n].report.started is None}
        self._identities, self._down, self._unreported = identities, down, unreported
        self._prober.forget(changed)
        self._prober.set_workers([self._probed_worker(name) for name in working])
        return True

    def _identity(self, name: str) -> object:
        """Changes whenever the worker is seen to be another process, or its settings do."""
        worker, endpoint = self._dispatch.workers[name], self._registry.endpoints[name]
        server, config = endpoint.server, endpoint.server.config
        pool = config.pool
        settings = (config.role, endpoint.peer, pool.name, pool.weights, pool.api_key)
        process = (server.started, worker.restarts, worker.report.revision)
        return server, process, worker.kv, server.base_model, settings

    def _probed_worker(self, name: str) -> ProbedWorker:
        worker, endpoint = self._dispatch.workers[name], self._registry.endpoints[name]
        server, revision = endpoint.server, worker.report.revision
        return ProbedWorker(
            server.config, worker.spec, endpoint.peer, server.model_cards, worker.kv, revision
        )

    def _tell(self, pairs: Pairs) -> None:
        if pairs != self._dispatch.pairs:
            self._dispatch.tell(PairsChanged(pairs))


def _log_finding(names: Names, finding: Finding) -> None:
    levels = {Verdict.OK: logging.INFO, Verdict.WRONG: logging.ERROR}
    fields = {"prefill": names[0], "decode": names[1], "verdict": finding.verdict}
    log.log(
        levels.get(finding.verdict, logging.WARNING),
        "probe of %r to %r: %s: %s",
        *names,
        finding.verdict.value,
        str(finding),
        extra={"fields": fields},
    )
