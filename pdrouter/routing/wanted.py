"""How many workers each pool needs for its recent load, by the speeds that were learned.

Busy time would not do: a worker that decodes is busy at any load. What grows with load is the
batch, so a pool is as large as it takes for batches to keep their pace and to fit in memory.
"""

from bisect import bisect
from collections.abc import Mapping, Sequence
from math import exp, inf, sqrt
from statistics import fmean
from typing import Final, NamedTuple

from pdrouter.routing import tuning
from pdrouter.routing.latency.decode import SEQ_TOKENS
from pdrouter.routing.latency.model import FEWEST_RUNNING
from pdrouter.routing.types import Slo
from pdrouter.routing.worker import Worker

SAMPLE_SECONDS: Final = 2.0
WINDOW_SECONDS: Final = 45.0
FULLNESS: Final = 0.8  # Of the most that a worker can do. The rest is for bursts and growth.
DRAIN_SECONDS: Final = 300.0  # To work off a backlog.
MOST_PACKING: Final = 2.0  # A step's time is not trusted for batches larger by more than this.
# Of 100 prompts, 99 wait under so many of their own times, over the number of spare workers.
TAIL_WAITS: Final = 4.6
TAIL_DEVIATIONS: Final = 2.33
CAPPED_SECONDS: Final = 10.0  # For which engines hold requests back, before that is taken as a cap.
RELEARN_SECONDS: Final = 86_400.0  # In which that cap is taken to double.
SEARCH_STEPS: Final = 1 << 16


class Load(NamedTuple):
    """Of a worker, or a pool. The first six are for each second, and the rest at a moment."""

    legs: float = 0.0  # That began.
    prefill: float = 0.0  # This and the next two are as in `Intake`.
    squares: float = 0.0
    lengths: float = 0.0
    tokens: float = 0.0  # Of answers.
    queue_growth: float = 0.0
    answers: float = 0.0
    answers_squared: float = 0.0  # On each worker.
    context: float = 0.0  # The tokens that its steps read.
    memory: float = 0.0  # In use by the answers.
    resting: float = 0.0  # In memory, of sessions that are expected back.


class Totals(NamedTuple):
    legs: float
    prefill: float
    squares: float
    lengths: float
    worked: float  # On prompts, background work included.
    waiting: float  # In its engine.
    queued: float  # There, or for it in the gateway.


class Sizer:
    def __init__(self, now: float) -> None:
        self._pools: dict[str, Pool] = {}
        self._totals: dict[Worker, Totals] = {}
        self._sampled = now

    @property
    def wanted(self) -> dict[str, float]:
        return {name: pool.wanted for name, pool in self._pools.items() if pool.wanted is not None}

    def sample(
        self,
        pools: Mapping[str, Sequence[Worker]],
        backlog: Mapping[str, float],
        slo: Slo,
        now: float,
    ) -> None:
        """Due every `SAMPLE_SECONDS`. A pool with no worker up keeps its figure."""
        seconds, self._sampled = now - self._sampled, now
        everyone = (worker for workers in pools.values() for worker in workers)
        totals = {worker: _totals(worker, backlog, now) for worker in everyone}
        before, self._totals = self._totals, totals
        self._pools = {name: self._pools.get(name) or Pool() for name in pools}
        for name, workers in pools.items():
            if up := [worker for worker in workers if worker.takes_work]:
                loads = [_load(w, before.get(w, totals[w]), totals[w], seconds) for w in workers]
                queued = sum([totals[worker].queued for worker in workers])
                load = Load(*map(sum, zip(*loads, strict=True)))
                self._pools[name].update(up, load, queued, slo, seconds)


def _foreground(worker: Worker) -> float:
    return 1 - len(worker.intake.flex) / len(worker.legs) if worker.legs else 1.0


def _totals(worker: Worker, backlog: Mapping[str, float], now: float) -> Totals:
    intake, worked = worker.intake, worker.latency.prompts.worked(now)
    waiting = min(worker.report.waiting or 0, len(worker.legs)) * _foreground(worker)
    queued = waiting + backlog.get(worker.name, 0.0)
    return Totals(
        intake.legs, intake.seconds, intake.squares, intake.lengths, worked, waiting, queued
    )


def _load(worker: Worker, before: Totals, totals: Totals, seconds: float) -> Load:
    rates = Totals(*[(new - old) / seconds for old, new in zip(before, totals, strict=True)])
    batch, share = worker.latency.batch, _foreground(worker)
    answers = batch.running * share
    # By the share of its legs that answer, so that a prefill worker's prompts count for nothing.
    used = worker.kv_usage * (worker.report.kv_tokens or 0) * answers / (worker.depth or 1)
    return Load(
        rates.legs - rates.waiting,
        rates.prefill,
        rates.squares,
        rates.lengths,
        tokens=answers * max(0.0, 1 - rates.worked) / batch.step,
        queue_growth=rates.queued,
        answers=answers,
        answers_squared=answers * batch.running,
        context=batch.running_load * share,
        memory=used,
        resting=worker.prefixes.recent.tokens * share,
    )


class Pool:
    def __init__(self) -> None:
        self.wanted: float | None = None
        self._sums, self._weight = Load(), 0.0
        self._seats = inf  # The largest batch that its engines run.
        self._capped_seconds = 0.0

    def update(
        self, up: Sequence[Worker], latest: Load, queued: float, slo: Slo, seconds: float
    ) -> None:
        kept = exp(-seconds / WINDOW_SECONDS)
        pairs = zip(self._sums, latest, strict=True)
        self._sums = Load(*[old * kept + new * (1 - kept) for old, new in pairs])
        self._weight = self._weight * kept + 1 - kept
        load = Load(*[each / self._weight for each in self._sums])
        self._learn_seats(up, latest, slo, seconds)
        served = max(load.legs, 1 / WINDOW_SECONDS)
        offered = max(0.0, served + load.queue_growth) + queued / DRAIN_SECONDS
        answering = load.answers**2 / load.answers_squared if load.answers_squared else 0.0
        needed = _workers_for(load, up, self._seats, slo) * offered / served
        self.wanted = max(needed, answering / MOST_PACKING)

    def _learn_seats(self, up: Sequence[Worker], latest: Load, slo: Slo, seconds: float) -> None:
        """Engines cap their batches, and do not say so. Requests then wait with room to spare."""
        reports = [worker.report for worker in up]
        most = max([(report.requests or 0) - (report.waiting or 0) for report in reports])
        is_capped = (
            most >= FEWEST_RUNNING
            and 2 * sum([bool(report.waiting) for report in reports]) > len(up)
            and 0 < _workers_for(latest, up, inf, slo) < len(up)
            and not any(worker.intake.flex for worker in up)
        )
        self._capped_seconds = self._capped_seconds + seconds if is_capped else 0.0
        relaxed = max(self._seats * 2 ** min(1.0, seconds / RELEARN_SECONDS), most)
        self._seats = most if self._capped_seconds >= CAPPED_SECONDS else relaxed


def _workers_for(load: Load, up: Sequence[Worker], seats: float, slo: Slo) -> float:
    """For the load that was served."""
    memory = fmean([worker.kv_tokens for worker in up]) * tuning.KV_SHARE
    fewest = max(load.prefill, load.resting / memory) / FULLNESS
    if slo.ttft and load.prefill:
        fewest = max(fewest, load.prefill + _spare_for_prompts(load, slo))
    if not (load.tokens and load.answers):
        return fewest
    speeds = [worker.latency.batch.speed for worker in up]
    terms = [speed.terms for speed in speeds if speed.timed] or [speeds[0].terms]
    a, b, c = map(fmean, zip(*terms, strict=True))
    context = max(SEQ_TOKENS, load.context / load.answers)
    seats = min(seats, fmean([worker.spec.max_inflight for worker in up]))
    # Few answers come and go by a larger share of their number than many do.
    tokens = load.tokens * max(1 / FULLNESS, 1 + TAIL_DEVIATIONS / sqrt(load.answers))

    def step(batch: float) -> float:
        return a + b * sqrt(batch) + c * context * batch

    pace = step(1) * tuning.ORDER_SLOWDOWN
    if slo.tpot:  # No number of workers reaches a target that is under an idle step.
        pace = max(slo.tpot * tuning.MARGIN, step(1) * (1 + tuning.NOISE))

    def is_enough(workers: float) -> bool:
        """Whether each gives its share of the tokens, in a batch that fits and keeps the pace."""
        free = 1 - load.prefill / FULLNESS / workers  # Of its time, for steps.
        room = memory - load.resting / FULLNESS / workers
        if free <= 0 or room <= 0:
            return False
        fitting = room * load.answers / load.memory if load.memory else inf
        batch = min(seats, fitting, pace * tokens / workers)
        return workers * free * batch / step(batch) >= tokens

    unit = 2 * (fewest + load.answers + len(up)) / SEARCH_STEPS
    found = 1 + bisect(range(1, SEARCH_STEPS), False, key=lambda units: is_enough(units * unit))
    return max(fewest, found * unit)


def _spare_for_prompts(load: Load, slo: Slo) -> float:
    """Prompts come at random. These workers keep the line for them within the TTFT target."""
    usual = load.squares / load.prefill  # Of the prompt that is under way at a random moment.
    slack = slo.ttft_for(load.lengths / load.prefill) * tuning.MARGIN - usual
    nobody_waits = TAIL_DEVIATIONS * sqrt(load.prefill)
    return min(nobody_waits, TAIL_WAITS * usual / slack) if slack > 0 else nobody_waits
