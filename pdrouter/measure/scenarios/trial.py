"""One run of a scenario, judged."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from pdrouter.measure.client.sender import Outcome
from pdrouter.measure.results import mlperf_rules
from pdrouter.measure.results.schema import Point, TenantFigures
from pdrouter.measure.results.stats import TOO_MANY_FAILED, misses, summarize
from pdrouter.measure.results.tenants import by_tenant
from pdrouter.measure.results.timeline import timeline_of
from pdrouter.measure.results.window import Window, under_backlog, under_load
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.watch import Lengths, Watch
from pdrouter.workloads.request import UNFINISHED, Timing

ENDED_EARLY = "it was ended early, since it could no longer be valid"

log = logging.getLogger(__name__)


class Driver(Protocol):
    """Puts load on a fleet, real or simulated. `step` names the run."""

    @property
    def lengths(self) -> Lengths: ...

    def scenario(
        self, settings: RunSettings, rate: float | None, step: str, watch: Watch
    ) -> Outcome: ...

    def users(self, settings: RunSettings, users: int, step: str, watch: Watch) -> Outcome: ...

    def guess_rate(self, settings: RunSettings, step: str) -> float:
        """Where a search starts."""


class Trial(Struct, frozen=True):
    point: Point
    warnings: list[str]
    emulated: bool
    prefills: dict[str, int] = {}  # Of complete answers, by worker.
    decodes: dict[str, int] = {}
    tenants: list[TenantFigures] = []


def attempt(
    driver: Driver,
    settings: RunSettings,
    rate: float | None,
    step: str = "",
    gives_up: bool = False,
) -> Trial:
    """With `gives_up`, the run ends once too many requests have missed for it to be valid."""
    watch = Watch(settings, driver.lengths, rate, gives_up)
    outcome = driver.scenario(settings, rate, step, watch)
    timings = [timing for timing in outcome.timings if timing.error != UNFINISHED]
    if watch.gave_up:
        window = under_load(timings)._replace(times_all=True)
    elif settings.scenario is Scenario.OFFLINE:
        window = under_backlog(timings)
    else:
        window = under_load(outcome.timings, outcome.sent, once=watch.seconds is None)
    counted = None if settings.count_all else window
    point = summarize(timings, counted, rate=rate, limits=settings.limits, cost=settings.cost)
    if settings.scenario is Scenario.REPLAY:
        point = replace(point, timeline=timeline_of(timings, settings.limits))
    reasons, warnings = list(point.reasons), list(outcome.warnings)
    if watch.gave_up:
        reasons.append(ENDED_EARLY)
        point = replace(point, steady=False)
    else:
        point = _beside_mlperf(point, timings, settings)
        warnings += _unsteady(point, window, settings)
    if not reasons and point.mlperf_valid is False:
        needs = (
            f"early-stopping rule needs {point.mlperf_requests_needed:,} requests, "
            f"and it had {point.requests:,}"
        )
        if settings.strict:
            reasons.append(f"MLPerf's {needs}")
        elif outcome.verdict:  # A simulation at its goodput seldom would, and its point says so.
            warnings.append(
                f"MLPerf would not call this run valid: its {needs}. "
                "Lengthen --duration, or lower the rate if some were late."
            )
    point = replace(point, valid=not reasons, reasons=reasons, loadgen_verdict=outcome.verdict)
    tenants = by_tenant(timings, settings.limits, settings.tenant_limits)
    return replace(_trial(point, warnings, outcome, step), tenants=tenants)


def at_concurrency(driver: Driver, settings: RunSettings, users: int, step: str = "") -> Trial:
    outcome = driver.users(settings, users, step, Watch(settings, driver.lengths, None, False))
    window = under_load(outcome.timings)
    point = summarize(
        outcome.timings,
        None if settings.count_all else window,
        concurrency=users,
        limits=settings.limits,
        cost=settings.cost,
    )
    return _trial(point, outcome.warnings + _unsteady(point, window, settings), outcome, step)


def _trial(point: Point, warnings: list[str], outcome: Outcome, step: str) -> Trial:
    if step:
        verdict = f"not valid: {point.reasons[0]}" if point.reasons else "valid"
        log.info("%s: %.1f tokens/s, %s", step, point.tokens_per_s, verdict)
    point = replace(point, generator_bound=outcome.generator_bound)
    done = [timing for timing in outcome.timings if not timing.error]
    prefills, decodes = Counter(t.prefill for t in done), Counter(t.decode for t in done)
    return Trial(point, warnings, outcome.emulated, dict(prefills), dict(decodes))


def _beside_mlperf(point: Point, timings: Sequence[Timing], settings: RunSettings) -> Point:
    if settings.scenario is Scenario.REPLAY or not point.seconds:
        return point
    if settings.scenario is Scenario.OFFLINE:
        return replace(point, mlperf_tokens_per_s=point.output_tokens / point.seconds)
    late = max(map(sum, zip(*(misses(t, settings.limits) for t in timings), strict=True)))
    needed = mlperf_rules.queries_needed(late)
    return replace(
        point,
        mlperf_tokens_per_s=mlperf_rules.server_tokens_per_s(timings),
        mlperf_valid=len(timings) >= needed,
        mlperf_requests_needed=needed,
    )


def _unsteady(point: Point, window: Window, settings: RunSettings) -> list[str]:
    if point.steady is not False or TOO_MANY_FAILED in point.reasons:  # No length mends that.
        return []
    if window.load_rose and point.valid:  # The workload itself is not steady.
        return []
    if window.is_whole:
        cause = "it was too short to leave out its ramp and its drain, so tokens/s is low"
    elif window.overloaded and point.concurrency is None:
        return ["The run was not steady: more load came than was served. Lower the rate."]
    else:
        cause = "its load was still building, so a longer run may give other figures"
    by_count = settings.scenario is Scenario.OFFLINE or not (settings.seconds or point.rate)
    advice = "Give more --requests" if by_count else "Give a longer --duration"
    return [f"The run was not steady: {cause}. {advice}."]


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
