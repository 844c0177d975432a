"""One run of a scenario, judged, and the search for the highest valid rate."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from pdrouter.measure.client.sender import Options, Outcome
from pdrouter.measure.results.schema import Cost, LatencyLimits, Point
from pdrouter.measure.results.stats import TOO_MANY_FAILED, meets, summarize
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.simulate.goodput import highest_rate
from pdrouter.workloads import shaping
from pdrouter.workloads.percentiles import percentile
from pdrouter.workloads.request import MAX_REQUESTS, UNFINISHED, Request, Stop, Timing

ALLOWED_SHARE = 0.01
FEWEST_REQUESTS = 10  # In a search. Fewer would pass or fail by luck.
GUESS_CONCURRENCY = 32
SETTLED_SHARE = 0.85
TAIL_SHARE = 0.25
FULL_SHARE = 0.85
EARLY_STOPPING_QUERIES = 459  # The fewest from which LoadGen accepts a 99th percentile.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSettings:
    """What is the same in every run of a command."""

    scenario: Scenario
    requests: Sequence[Request]
    limits: LatencyLimits = field(default_factory=LatencyLimits)
    seconds: float | None = None  # Of sending. A replay without it sends all of its requests.
    seed: int = 0
    strict: bool = False  # Whether LoadGen too must call a run valid.
    precision: float = 0.05
    options: Options = field(default_factory=Options)
    cost: Cost = field(default_factory=Cost)

    @property
    def fewest_queries(self) -> int:
        return EARLY_STOPPING_QUERIES if self.strict else 1

    def replayed(self, rate: float | None) -> Sequence[Request]:
        requests = self.requests
        if rate is not None:
            requests = shaping.at_rate(requests, rate, self.seconds or 0.0)
        return requests if self.seconds is None else _begun_by(requests, self.seconds)


class Driver(Protocol):
    """Puts load on a fleet, real or simulated. `step` names the run."""

    def scenario(
        self, settings: RunSettings, rate: float | None, step: str, stop: Stop | None
    ) -> Outcome: ...

    def users(
        self, settings: RunSettings, concurrency: int, seconds: float | None, step: str
    ) -> Outcome: ...


class Trial(Struct, frozen=True):
    point: Point
    warnings: list[str]
    emulated: bool


def attempt(
    driver: Driver, settings: RunSettings, rate: float | None, step: str, gives_up: bool = False
) -> Trial:
    """With `gives_up`, the run ends once too many requests have missed for it to be valid."""
    stop = _hopeless(settings, rate) if gives_up and rate is not None else None
    outcome = driver.scenario(settings, rate, step, stop)
    timings = [timing for timing in outcome.timings if timing.error != UNFINISHED]
    point = summarize(timings, rate=rate, limits=settings.limits, cost=settings.cost)
    reasons, warnings = list(point.reasons), list(outcome.warnings)
    if not reasons and point.failed > ALLOWED_SHARE * point.requests:
        reasons.append(TOO_MANY_FAILED)
    if len(timings) < len(outcome.timings):
        reasons.append("it was ended early, since it could no longer be valid")
    if not reasons and outcome.verdict not in (None, "VALID"):
        if settings.strict:
            reasons.append(f"LoadGen calls it {outcome.verdict}")
        else:
            warnings.append(
                "LoadGen does not call this run valid: its early-stopping rule wants more "
                f"requests, {EARLY_STOPPING_QUERIES} at the least. Lengthen --duration."
            )
    if settings.scenario is Scenario.OFFLINE and _has_long_tail(timings, point.seconds):
        warnings.append(
            "The last tenth of the answers took over a quarter of the run, so tokens/s is low. "
            "Raise --requests, unless one worker was given too much."
        )
    point = replace(
        point,
        valid=not reasons,
        reasons=reasons,
        loadgen_verdict=outcome.verdict,
        generator_bound=outcome.generator_bound,
    )
    verdict = f"not valid: {reasons[0]}" if reasons else "valid"
    log.info("%s: %.1f tokens/s, %s", step, point.tokens_per_s, verdict)
    return Trial(point, warnings, outcome.emulated)


def at_concurrency(driver: Driver, settings: RunSettings, users: int, step: str) -> Trial:
    outcome = driver.users(settings, users, settings.seconds, step)
    point = summarize(outcome.timings, concurrency=users, cost=settings.cost)
    waited = sum(timing.ended - timing.due for timing in outcome.timings)
    if not point.failed and waited < FULL_SHARE * users * point.seconds:
        outcome.warnings.append(
            "Many users were idle while the last answers ended, so tokens/s is low. "
            f"Raise {'--duration' if settings.seconds else '--requests'}."
        )
    if point.failed > ALLOWED_SHARE * point.requests:
        point = replace(point, valid=False, reasons=[TOO_MANY_FAILED])
    log.info("%s: %.1f tokens/s, %d failed", step, point.tokens_per_s, point.failed)
    point = replace(point, generator_bound=outcome.generator_bound)
    return Trial(point, outcome.warnings, outcome.emulated)


def _has_long_tail(timings: Sequence[Timing], seconds: float) -> bool:
    ends = sorted(timing.ended for timing in timings)
    return bool(ends) and ends[-1] - percentile(ends, 0.9) > TAIL_SHARE * seconds


def guess_rate(driver: Driver, settings: RunSettings, step: str) -> float:
    """Where a search starts: the rate of a few dozen users."""
    some = RunSettings(
        settings.scenario, settings.requests[: 2 * GUESS_CONCURRENCY], options=settings.options
    )
    outcome = driver.users(some, GUESS_CONCURRENCY, None, step)
    return summarize(outcome.timings).requests_per_s or 1.0


def search(
    run: Callable[[float], Trial], settings: RunSettings, guess: float
) -> tuple[Trial, list[Point]]:
    """The valid trial with the highest rate, or else the gentlest. Then all that were run."""
    trials: dict[float, Trial] = {}
    lowest = FEWEST_REQUESTS / settings.seconds if settings.seconds else guess / 64
    highest = MAX_REQUESTS / (settings.seconds or 1.0) / 2

    def passes(wanted: float) -> bool:
        rate = float(f"{min(highest, max(lowest, wanted)):.4g}")
        if rate not in trials:
            trials[rate] = run(rate)
        return bool(trials[rate].point.valid)

    highest_rate(passes, min(highest, max(lowest, guess)), settings.precision)
    valid = [rate for rate, trial in trials.items() if trial.point.valid]
    best = trials[max(valid) if valid else min(trials)]
    warnings = list(best.warnings)
    failed = [trial.point for rate, trial in sorted(trials.items()) if rate not in valid]
    if not valid:
        warnings.append(f"No rate was valid, down to {min(trials):g} requests a second.")
    elif not failed:
        warnings.append(f"No rate failed, up to {max(trials):g} requests a second.")
    elif failed[0].generator_bound:
        warnings.append("The load generator was itself a limit at the lowest rate that failed.")
    sending = settings.seconds or best.point.requests / max(valid, default=math.inf)
    if valid and sending < SETTLED_SHARE * best.point.seconds:
        warnings.append(
            "Answers went on long after the last send, so load was still building and the rate "
            "may be too high. Lengthen --duration."
        )
    return replace(best, warnings=warnings), [trial.point for trial in trials.values()]


def merged_warnings(by_step: Mapping[str, Iterable[str]]) -> list[str]:
    """Each once, after the steps that it is about, unless it is about all."""
    about: dict[str, dict[str, None]] = {}
    for step, warnings in by_step.items():
        for warning in warnings:
            about.setdefault(warning, {})[step] = None
    return [
        text if len(steps) == len(by_step) else f"{', '.join(steps)}: {text}"
        for text, steps in about.items()
    ]


def _hopeless(settings: RunSettings, rate: float) -> Stop:
    if settings.scenario is Scenario.REPLAY:
        most = float(len(settings.replayed(rate)))
    else:
        expected = max(rate * (settings.seconds or 0.0), settings.fewest_queries)
        most = expected + 5 * math.sqrt(expected)  # The number of Poisson arrivals varies.
    misses = 0

    def stop(index: int, timing: Timing) -> bool:
        nonlocal misses
        misses += not meets(timing, settings.limits)
        return misses > ALLOWED_SHARE * most

    return stop


def _begun_by(requests: Sequence[Request], seconds: float) -> list[Request]:
    """The sessions that begin by then, each with all of its turns."""
    kept: list[Request] = []
    places: dict[int | None, int] = {}
    for index, request in enumerate(requests):
        if request.follows in places or (request.follows is None and request.at < seconds):
            places[index] = len(kept)
            kept.append(replace(request, follows=places.get(request.follows)))
    return kept
