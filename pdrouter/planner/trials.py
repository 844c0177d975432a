"""Puts arrangements through the simulator: in short runs to compare them, or in full ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import structs

from pdrouter.config.settings import Targets
from pdrouter.measure.results.mlperf_rules import LATE_SHARE
from pdrouter.measure.results.schema import LatencyLimits, Point
from pdrouter.measure.results.window import RAMP_SHARE
from pdrouter.measure.scenarios import goodput
from pdrouter.measure.scenarios.drivers import Simulated
from pdrouter.measure.scenarios.presets import Scenario, scenario_for
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.simulation import limits_of
from pdrouter.measure.scenarios.trial import Trial, attempt
from pdrouter.planner.arrangement import Arrangement
from pdrouter.planner.estimate import Estimator
from pdrouter.planner.peaks import busiest
from pdrouter.routing.policies.simple import DEFAULT_POLICY
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import Request
from pdrouter.workloads.shaping import rate_of

MAX_SIMULATED_WORKERS = 24
GENERATED_REQUESTS = 20_000
MOST_PLAYED = 50_000  # Requests of a trace, or of sessions. Every full run plays them all.
MOST_PLAYED_BLOCKS = 1_500_000  # Of their prompts, which take the simulator as long.
FIXED_RUN_REQUESTS = (goodput.FEWEST_REQUESTS, 200_000)  # Least and most, at any --duration.
SHORT_RUN_REQUESTS = (1200, 12_000)
SHORT_RUN_LIFETIMES = 1.5  # Of a mean session, after the ramp, so that batches fill up.
SHORT_RUN_PRECISION = 0.04
LOWEST_SHARE_OF_GUESS = 1 / 32  # Below it, the limits are taken to be out of reach.


@dataclass(frozen=True)
class PlanInput:
    requests: Sequence[Request]
    targets: Targets
    is_trace: bool = False
    policy: str = DEFAULT_POLICY
    roles_are_fixed: bool = False  # As in SGLang.
    seconds: float | None = None  # Of each full run. Unless given, it goes on until it is steady.
    precision: float = 0.02
    candidates: int = 4
    seed: int = 0

    @property
    def limits(self) -> LatencyLimits:
        return limits_of(self.targets)

    @cached_property
    def own_rate(self) -> float | None:
        """Of a trace whose every request has a time."""
        timed = self.is_trace and all(request.follows is None for request in self.requests)
        return rate_of(self.requests) if timed else None

    def bounded(self) -> "PlanInput":
        """With no more to replay than a search can afford. Sessions with no times have no peak."""
        requests = self.requests
        blocks = sum(map(_blocks_played, requests))
        count = max(1, min(MOST_PLAYED, len(requests) * MOST_PLAYED_BLOCKS // max(1, blocks)))
        if count >= len(requests) or scenario_for(requests, self.is_trace) is not Scenario.REPLAY:
            return self
        return replace(
            self, requests=busiest(requests, count) if self.own_rate else requests[:count]
        )


class Trials:
    """Runs of one length. Each rate is the whole workload's mean, on the whole arrangement."""

    def __init__(self, inputs: PlanInput, estimator: Estimator, count: int | None = None) -> None:
        """With `count`, runs are short: about so many requests, from a trace's busiest part."""
        self._inputs, self._estimator, self._count = inputs, estimator, count
        self._cold = Estimator(inputs.requests, inputs.targets, count) if count else estimator
        self.pace = 1.0  # The rate of the requests that are played, over the workload's.
        requests = inputs.requests
        if count and inputs.own_rate:
            requests = busiest(requests, count)
            self.pace = (rate_of(requests) or inputs.own_rate) / inputs.own_rate
        elif count:
            requests = requests[:count]
        self.precision = max(inputs.precision, SHORT_RUN_PRECISION) if count else inputs.precision
        self._settings = RunSettings(
            scenario_for(inputs.requests, inputs.is_trace),
            requests,
            inputs.limits,
            seed=inputs.seed,
            precision=self.precision,
        )
        self._done: dict[tuple[Arrangement, float, float | None], Trial] = {}

    def shortened_for(self, arrangement: Arrangement) -> "Trials":
        """One length for all that are compared with it, since a shorter run flatters a fleet."""
        estimator, groups = self._estimator, arrangement.shrunk_to(MAX_SIMULATED_WORKERS).groups
        least, most = SHORT_RUN_REQUESTS
        wanted = SHORT_RUN_LIFETIMES * estimator.lifetime(groups) * estimator.rate(groups)
        return Trials(self._inputs, estimator, round(min(max(least, wanted), most)))

    def goodput(self, arrangement: Arrangement, guess: float, spread: float) -> Point | None:
        """The run at the highest valid rate, if there is one."""

        def run(rate: float) -> Trial:
            return self._run(arrangement, max(rate, guess * LOWEST_SHARE_OF_GUESS))

        point = goodput.search(run, self._settings, guess, spread)[0].point
        return point if point.valid else None

    def passes(self, arrangement: Arrangement, rate: float, link: float | None = None) -> bool:
        return bool(self._run(arrangement, rate, link).point.valid)

    def _run(self, arrangement: Arrangement, wanted: float, link: float | None = None) -> Trial:
        rate = float(f"{wanted:.4g}")  # As the search rounds them.
        if (arrangement, rate, link) not in self._done:
            self._done[arrangement, rate, link] = self._simulate(arrangement, rate, link)
        return self._done[arrangement, rate, link]

    def _simulate(self, arrangement: Arrangement, rate: float, link: float | None) -> Trial:
        inputs, simulated = self._inputs, arrangement.shrunk_to(MAX_SIMULATED_WORKERS)
        scale = self._estimator.rate(arrangement.groups) / self._estimator.rate(simulated.groups)
        setup = Setup(
            simulated.machines(link),
            inputs.policy,
            placement=arrangement.placement,
            targets=inputs.targets,
        )
        # A short run finds less in the caches, so it gets that much less load.
        coldness = self._cold.rate(simulated.groups) / self._estimator.rate(simulated.groups)
        played = rate * self.pace * coldness / scale
        seconds = self._seconds(played)
        settings = replace(self._settings, seconds=seconds, until_steady=seconds is None)
        trial = attempt(Simulated(setup), settings, played, gives_up=True)
        point = trial.point
        point = structs.replace(
            point,
            valid=point.valid or bool(self._count and _has_no_queue(point, inputs.limits)),
            rate=rate,
            requests_per_s=point.requests_per_s * scale,
            tokens_per_s=point.tokens_per_s * scale,
            mlperf_tokens_per_s=point.mlperf_tokens_per_s and point.mlperf_tokens_per_s * scale,
        )
        return structs.replace(trial, point=point)

    def _seconds(self, rate: float) -> float | None:
        short = self._count and self._count / (1 - RAMP_SHARE) / rate
        fewest, most = (count / rate for count in FIXED_RUN_REQUESTS)
        given = self._inputs.seconds and min(max(fewest, self._inputs.seconds), most)
        seconds = min(filter(None, (short, given)), default=None)
        if seconds and self._inputs.own_rate:  # A whole lap counts, wherever its peak is.
            return max(seconds, len(self._settings.requests) / (1 - RAMP_SHARE) / rate)
        return seconds


def _blocks_played(request: Request) -> int:
    """Most of a block's cost is the dispatcher's, which sees only a recorded prompt's cuts."""
    return len(request.cuts) + len(request.blocks) // 8 if request.cuts else len(request.blocks)


def _has_no_queue(point: Point, limits: LatencyLimits) -> bool:
    """In a short run, latency also grows while batches fill, and as a peak begins."""
    in_limits = (point.within_limits or 0.0) >= 1 - LATE_SHARE
    return in_limits and (point.ttft_ms.p99 or 0.0) <= (limits.ttft_ms or 0.0) / 2
