"""The cheapest placement of one job in one subset.

Its cost is in seconds: those that the request takes, and those that it takes from others.
"""

from collections.abc import Sequence, Set
from math import inf
from typing import Final

from pdrouter.routing.latency.decode import SEQ_LOAD
from pdrouter.routing.latency.fleet_stats import FleetStats
from pdrouter.routing.policies.least_time.subsets import Candidate, Subset
from pdrouter.routing.types import (
    DECODE,
    PREFILL,
    Choice,
    Forecast,
    Job,
    Obstacle,
    Option,
    Phase,
    Placement,
    Why,
)
from pdrouter.routing.worker import Worker

LOOKAHEAD_SHARE: Final = 0.1  # Of the TTFT target. So much queued work keeps an engine fed.
SAFE_SHARE: Final = 0.7  # Of the time left, that may go on waiting for a cache.
CAUTION: Final = 1.1  # On a predicted time that must not overrun.
HARMLESS_STALL: Final = 0.05  # What a stall inside the target counts for, when workers are scarce.
CACHE_AFFINITY: Final = 0.75  # The most that a hit takes off the cost of the prompt's rest.
HOT_PREFIX_PROMPTS: Final = 8  # With more in one line, a prefix is worth a copy elsewhere.
FULL_KV_SHARE: Final = 0.92
BAND_WIDTH: Final = 0.25
PACKING_SECONDS: Final = 1e6  # For each place in the packing order, so that it decides.
# Added to the cost of the worker that was picked last. Differences within the noise then take
# turns, which spreads prefixes over the fleet's caches and keeps every worker timed.
TURN_SHARE: Final = 0.15
TRUSTED_LENGTH: Final = 4.0  # Times the longest prompt timed. Beyond it, try and see.


def turn_of(worker: Worker, among: int, stats: FleetStats) -> float:
    return 1 + TURN_SHARE * among / (among + stats.picks - worker.last_pick)


def prompt_cost(
    worker: Worker,
    job: Job,
    cached: int,
    wait: float,
    seconds: float,
    stalls: float,
    stats: FleetStats,
) -> float:
    """For a prompt that takes `seconds`. `stalls` counts the answers that it holds up."""
    own = seconds * (stats.price + stalls)
    if cached and stats.ttft == inf:
        # Taking turns, or a speed judged from a few prompts, must not cost a prompt its cache.
        own *= 1 - CACHE_AFFINITY * cached / job.tokens
    prompts = worker.latency.prompts
    if cached and len(prompts.line) > HOT_PREFIX_PROMPTS:
        sharing = prompts.sharing.get(worker.prefixes.longest_held(job.prefix_hashes), 0)
        wait += max(0, sharing - HOT_PREFIX_PROMPTS) * prompts.seconds(cached, 0)
    return wait + own


def answer_cost(worker: Worker, job: Job, stats: FleetStats) -> float:
    """A typical answer's steps, and what it adds to those of the others there."""
    batch, size = worker.latency.batch, job.tokens + SEQ_LOAD
    others = batch.count + worker.foreign_requests
    step = batch.base + batch.slope * (batch.load + size * (1 + others))
    return stats.output_tokens * step / (1.05 - worker.latency.busy_share)


def cheapest(
    workers: Sequence[Worker], job: Job, phase: Phase, stats: FleetStats, now: float
) -> Worker:
    """For one phase, whoever takes the other."""

    def cost(worker: Worker) -> float:
        total = 0.0 if phase is PREFILL else answer_cost(worker, job, stats)
        if phase is not DECODE:
            prompts, cached = worker.latency.prompts, worker.cached_tokens(job)
            wait = prompts.backlog(now) + prompts.unseen_wait
            stalls = (worker.latency.batch.count + worker.foreign_requests) * stats.stall_weight
            seconds = prompts.seconds(job.tokens, cached)
            total += prompt_cost(worker, job, cached, wait, seconds, stalls, stats)
        return total * turn_of(worker, len(workers), stats)

    return min(workers, key=cost)


class Constraints:
    """How strictly a job is to be placed."""

    def __init__(
        self, time_left: float, may_wait: bool, saturated: bool, band: float, skip: Set[str]
    ) -> None:
        self.time_left = time_left
        self.may_wait = may_wait
        self.saturated = saturated
        self.band = band  # Negative if any will do.
        self.skip = skip
        self.minds_obstacles = True


class CostSearch:
    def __init__(
        self, job: Job, subset: Subset, stats: FleetStats, constraints: Constraints, now: float
    ) -> None:
        self.cost = inf
        self.quickest = inf  # The prompt's own time, on the best worker for it.
        self.misfit = False  # Whether a free worker was passed over for this job alone.
        self.could_start = False  # Whether some worker could compute the prompt now.
        self.wait = 0.0
        self._job = job
        self._subset = subset
        self._stats = stats
        self._constraints = constraints
        self._now = now
        self._prefiller: Candidate | None = None
        self._decoder: Candidate | None = None
        self._ttft = 0.0
        self._step = 0.0
        self._options: list[Option] = []
        if starters := self._cost_prefill():
            self.misfit, self.could_start = False, True
            self._cost_decode(
                sorted([candidate for candidate in starters if candidate.prefills], key=_cost_of)
            )

    def choice(self) -> Choice:
        prefiller, decoder = self._prefiller, self._decoder
        assert decoder is not None
        if prefiller is None and decoder.partners and self._stats.timed:
            placement = Placement(None, decoder.worker.name, Why.SOONER_WHOLE)
        elif prefiller is None:
            placement = self._subset.candidates.whole_on(decoder.worker)
        else:
            placement = Placement(prefiller.worker.name, decoder.worker.name, Why.PAIR_AVAILABLE)
        ttft = self._ttft if (prefiller or decoder).latency.prompts.timed else None
        tpot = self._step if decoder.latency.batch.timed else None
        return Choice(placement, Forecast(ttft, tpot, tuple(self._options)))

    def _cost_prefill(self) -> list[Candidate]:
        """The candidates that could compute it now."""
        job, constraints, now = self._job, self._constraints, self._now
        tokens, looks_up = job.tokens, bool(job.prefix_hashes or job.held)
        guards = constraints.minds_obstacles and self._stats.tpot < inf
        stall_weight = (
            HARMLESS_STALL if constraints.saturated and guards else self._stats.stall_weight
        )
        stats, size, skip = self._stats, len(self._subset.members), constraints.skip
        starters = []
        for candidate in self._subset.members:
            worker, prompts = candidate.worker, candidate.latency.prompts
            candidate.cost = inf
            candidate.turn = turn_of(worker, size, stats)
            candidate.backlog = backlog = prompts.backlog(now) if prompts.line else 0.0
            candidate.cached = cached = worker.cached_tokens(job) if looks_up else 0
            if not (candidate.prefills or candidate.serves_whole) or not worker.has_room:
                continue
            if worker.name in skip:
                continue
            seconds = prompts.seconds(tokens, cached)
            candidate.ready = ready = backlog + prompts.unseen_wait + seconds
            if seconds < self.quickest:
                self.quickest = seconds
            if guards and (
                candidate.kept_clear or ready * CAUTION > candidate.latency.allowance(now)
            ):
                option = Option(worker.name, PREFILL, ready, cached, Obstacle.STALLS_OTHERS)
                self._options.append(option)
                continue
            self._options.append(Option(worker.name, PREFILL, ready, cached))
            if not constraints.may_wait or self._is_worth_starting(candidate):
                others = (
                    candidate.latency.batch.count
                    + worker.foreign_requests
                    + candidate.meant_to_decode
                )
                wait, stalls = ready - seconds, others * stall_weight
                cost = prompt_cost(worker, job, cached, wait, seconds, stalls, stats)
                candidate.cost = cost * candidate.turn
                if cached and candidate.serves_whole and stats.ttft == inf:
                    candidate.turn -= 2 * TURN_SHARE * cached / tokens  # It keeps the answer too.
                starters.append(candidate)
        return starters

    def _is_worth_starting(self, candidate: Candidate) -> bool:
        """A job that waits here can still go anywhere, so only a cache is worth a worker's line."""
        job, constraints, stats = self._job, self._constraints, self._stats
        lookahead = stats.ttft * LOOKAHEAD_SHARE
        free = candidate.backlog <= lookahead
        if not free:
            saved = candidate.cached * candidate.latency.prompts.unit_seconds
            if (
                candidate.backlog > lookahead + saved * stats.price
                or candidate.ready > constraints.time_left * SAFE_SHARE
            ):
                return False
        late = candidate.ready * CAUTION > constraints.time_left
        astray = constraints.band >= 0 and abs(constraints.band - candidate.band) > BAND_WIDTH
        if (late and job.tokens < TRUSTED_LENGTH * stats.longest_timed) or (
            astray and candidate.prefills and candidate.cached < job.tokens / 2
        ):
            self.misfit = self.misfit or free
            return False
        return True

    def _cost_decode(self, prefillers: list[Candidate]) -> None:
        job, constraints, stats = self._job, self._constraints, self._stats
        size = job.tokens + SEQ_LOAD
        packs = constraints.saturated and constraints.minds_obstacles
        least = prefillers[0].cost if prefillers else inf
        for place, candidate in enumerate(self._subset.decoders):
            worker, batch = candidate.worker, candidate.latency.batch
            if worker.name in constraints.skip:
                continue
            others = batch.count + worker.foreign_requests
            step = batch.base + batch.slope * (batch.load + size)
            if packs:
                cost = place * PACKING_SECONDS
            else:
                cost = answer_cost(worker, job, stats) * candidate.turn
            obstacle = None
            if (
                cost + (candidate.cost if candidate.cost < least else least) < self.cost
                and worker.has_room
            ):
                obstacle = (
                    self._obstacle(candidate, step)
                    if others and constraints.minds_obstacles
                    else None
                )
                if obstacle is None:
                    self._offer(candidate, cost, step, prefillers)
            self._options.append(Option(worker.name, DECODE, step, candidate.cached, obstacle))

    def _obstacle(self, candidate: Candidate, step: float) -> Obstacle | None:
        if candidate.worker.kv_share(self._job.tokens) > FULL_KV_SHARE:
            return Obstacle.KV_FULL
        if candidate.latency.is_saturated(self._now):
            return Obstacle.SATURATED
        slow = self._stats.timed_a_step and step > self._stats.step_ceiling
        return Obstacle.SLOW_TOKENS if slow else None

    def _offer(
        self, candidate: Candidate, cost: float, step: float, prefillers: list[Candidate]
    ) -> None:
        worker, latency, timed = candidate.worker, candidate.latency, self._stats.timed
        if candidate.serves_whole and (timed or not candidate.meant_to_decode):
            self._keep_if_best(cost + candidate.cost, None, candidate, candidate.ready, step)
            if not timed:
                return
        for prefiller in prefillers:
            if cost + prefiller.cost >= self.cost:
                return
            stall = (
                candidate.backlog - prefiller.ready if candidate.backlog > prefiller.ready else 0.0
            )
            if prefiller.worker not in candidate.partners or (
                stall and self._constraints.minds_obstacles and stall > latency.grace()
            ):
                continue
            distance = worker.distance_to(prefiller.worker)
            handoff = stall + latency.handoff_seconds(self._job.tokens - candidate.cached, distance)
            total = cost + prefiller.cost + handoff
            self._keep_if_best(total, prefiller, candidate, prefiller.ready + handoff, step)
            if not self._subset.labelled:
                return

    def _keep_if_best(
        self, cost: float, prefiller: Candidate | None, decoder: Candidate, ttft: float, step: float
    ) -> None:
        if cost < self.cost:
            self.cost, self._prefiller, self._decoder = cost, prefiller, decoder
            self._ttft, self._step = ttft, step
            self.wait = (prefiller or decoder).backlog


def _cost_of(candidate: Candidate) -> float:
    return candidate.cost
