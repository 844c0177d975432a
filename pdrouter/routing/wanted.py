"""How many workers each pool needs for its recent load, by the speeds that were learned.

Busy time would not do: a worker that decodes is busy at any load. What grows with load is the
batch, so a pool is as large as it takes for batches to keep their pace and to fit in memory.
"""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import exp, inf, sqrt
from statistics import fmean
from typing import Final, NamedTuple

from pdrouter.routing import tuning
from pdrouter.routing.latency.decode import SEQ_TOKENS
from pdrouter.routing.types import Slo
from pdrouter.routing.worker import Worker

FULLNESS: Final = 0.8  # Of the most that a worker can do. The rest is for bursts and growth.
SAMPLE_SECONDS: Final = 2.0
WINDOW_SECONDS: Final = 45.0
DRAIN_SECONDS: Final = 300.0  # To work off a backlog.
MOST_PACKING: Final = 2.0  # A step's time is not trusted for a batch more times as large than seen.
# Of 100 prompts, 99 wait under so many of their own times, over the number of spare workers.
TAIL_WAITS: Final = 4.6
TAIL_DEVIATIONS: Final = 2.33
LONG_WAIT_SECONDS: Final = 1.0
SATURATED_SHARE: Final = 0.8  # Of the window, with such waits.
RELEARN_SECONDS: Final = 3600.0
SEARCH_STEPS: Final = 1 << 16


class Load(NamedTuple):
    """Of a pool. The first six are for each second, and the rest at a moment."""

    legs: float = 0.0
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
    saturated: float = 0.0


@dataclass
class Pool:
    sums: Load = field(default_factory=Load)
    weight: float = 0.0
    queued: float = 0.0
    shortfall: float = 1.0  # How many times more workers it has proved to need than was worked out.
    wanted: float = 0.0


class Sizer:
    def __init__(self, now: float) -> None:
        self._pools: dict[str, Pool] = {}
        self._totals: dict[Worker, tuple[float, ...]] = {}
        self._sampled = now

    @property
    def wanted(self) -> dict[str, float]:
        return {name: pool.wanted for name, pool in self._pools.items()}

    def sample(
        self,
        pools: Mapping[str, Sequence[Worker]],
        backlog: Mapping[str, float],
        slo: Slo,
        now: float,
    ) -> None:
        """Due every `SAMPLE_SECONDS`. A pool with no worker up keeps its figure."""
        seconds, self._sampled = now - self._sampled, now
        if seconds <= 0:
            return
        before = self._totals
        self._totals = {w: _totals(w, now) for workers in pools.values() for w in workers}
        self._pools = {name: self._pools.get(name) or Pool() for name in pools}
        for name, workers in pools.items():
            if up := [worker for worker in workers if worker.takes_work]:
                loads = [_load(w, before.get(w), self._totals[w], seconds) for w in workers]
                queued = sum([backlog.get(w.name, 0.0) + _waiting(w) for w in workers])
                load = Load(*map(sum, zip(*loads, strict=True)))
                _update(self._pools[name], up, load, queued, slo, seconds)


def _totals(worker: Worker, now: float) -> tuple[float, ...]:
    intake, worked = worker.intake, worker.latency.prompts.worked(now)
    return intake.legs, intake.seconds, intake.squares, intake.lengths, worked


def _foreground(worker: Worker) -> float:
    return 1 - len(worker.intake.flex) / len(worker.legs) if worker.legs else 1.0


def _waiting(worker: Worker) -> float:
    return (worker.report.waiting or 0) * _foreground(worker) if worker.takes_work else 0.0


def _load(
    worker: Worker, before: Sequence[float] | None, totals: Sequence[float], seconds: float
) -> Load:
    rates = [(new - old) / seconds for old, new in zip(before or totals, totals, strict=True)]
    legs, prefill, squares, lengths, worked = rates
    batch, share = worker.latency.batch, _foreground(worker)
    answers = batch.running * share
    # By the share of its legs that answer, so that a prefill worker's prompts count for nothing.
    used = worker.kv_usage * (worker.report.kv_tokens or 0) * answers / (worker.depth or 1)
    return Load(
        legs,
        prefill,
        squares,
        lengths,
        tokens=answers * max(0.0, 1 - worked) / batch.step,
        answers=answers,
        answers_squared=answers * batch.running,
        context=batch.running_load * share,
        memory=used,
        resting=worker.prefixes.recent.tokens * share,
    )


def _update(
    pool: Pool, up: Sequence[Worker], latest: Load, queued: float, slo: Slo, seconds: float
) -> None:
    legs = pool.sums.legs / pool.weight if pool.weight else latest.legs
    latest = latest._replace(
        queue_growth=(queued - pool.queued) / seconds,
        saturated=queued > max(len(up), legs * LONG_WAIT_SECONDS),
    )
    kept = exp(-seconds / WINDOW_SECONDS)
    pairs = zip(pool.sums, latest, strict=True)
    pool.sums = Load(*[old * kept + new * (1 - kept) for old, new in pairs])
    pool.weight, pool.queued = pool.weight * kept + 1 - kept, queued
    load = Load(*[each / pool.weight for each in pool.sums])
    needed = _workers_for(load, up, slo)
    # Not every limit is a learned speed: engines cap their batches, and links fill.
    if pool.sums.saturated > SATURATED_SHARE and needed:
        pool.shortfall = max(1.0, len(up) / FULLNESS / needed)
    else:
        pool.shortfall **= exp(-seconds / RELEARN_SECONDS)
    served = max(load.legs, 1 / WINDOW_SECONDS)
    offered = max(0.0, served + load.queue_growth) + queued / DRAIN_SECONDS
    pool.wanted = needed * pool.shortfall * offered / served


def _workers_for(load: Load, up: Sequence[Worker], slo: Slo) -> float:
    """For the load that was served."""
    memory = fmean([worker.kv_tokens for worker in up]) * tuning.KV_SHARE
    fewest = max(load.prefill / FULLNESS, load.resting / memory / FULLNESS)
    if slo.ttft and load.prefill:
        fewest = max(fewest, load.prefill + _spare_for_prompts(load, slo.ttft, slo.ttft_per_token))
    if not load.tokens:
        return fewest
    speeds = [worker.latency.batch.speed for worker in up]
    terms = [speed.terms for speed in speeds if speed.timed] or [speeds[0].terms]
    a, b, c = map(fmean, zip(*terms, strict=True))
    context = max(SEQ_TOKENS, load.context / load.answers)
    largest = min(
        MOST_PACKING * load.answers_squared / load.answers,
        fmean([worker.spec.max_inflight for worker in up]),
    )

    def step(batch: float) -> float:
        return a + b * sqrt(batch) + c * context * batch

    pace = step(1) * tuning.ORDER_SLOWDOWN
    if slo.tpot:  # No number of workers reaches a target that is under an idle step.
        pace = max(slo.tpot * tuning.MARGIN, step(1) * (1 + tuning.NOISE))

    def is_enough(workers: float) -> bool:
        """Whether its share of the answers, at the pace that it can keep, fits in a worker."""
        workers *= FULLNESS
        free = 1 - load.prefill / workers  # Of its time, for steps.
        room = memory - load.resting / workers
        if free <= 0 or room <= 0:
            return False
        seats = room * load.answers / load.memory if load.memory else inf
        batch = min(largest, seats, pace * load.tokens / workers)
        return workers * free * batch / step(batch) >= load.tokens

    most = 2 * (fewest + load.answers + len(up)) / FULLNESS
    unit = most / SEARCH_STEPS
    found = 1 + bisect(range(1, SEARCH_STEPS), False, key=lambda units: is_enough(units * unit))
    return max(fewest, found * unit)


def _spare_for_prompts(load: Load, ttft: float, ttft_per_token: float) -> float:
    """Prompts come at random. These workers keep the line for them within the TTFT target."""
    usual = load.squares / load.prefill  # Of the prompt that is under way at a random moment.
    slack = (ttft + ttft_per_token * load.lengths / load.prefill) * tuning.MARGIN - usual
    nobody_waits = TAIL_DEVIATIONS * sqrt(load.prefill)
    return min(nobody_waits, TAIL_WAITS * usual / slack) if slack > 0 else nobody_waits
