"""From timings to a point, and from repeats to a ratio."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, variance

from msgspec.structs import replace

from pdrouter.errors import UsageError
from pdrouter.measure.results.mlperf_rules import LATE_SHARE
from pdrouter.measure.results.schema import (
    ArmResult,
    Cost,
    LatencyLimits,
    Point,
    Ratio,
    Result,
    Run,
    SimulationResult,
    Sweep,
)
from pdrouter.measure.results.window import Window, delivered, whole
from pdrouter.workloads.percentiles import in_milliseconds, percentile
from pdrouter.workloads.request import Timing

CONFIDENCE = 0.95
MAX_ERROR_KINDS = 10
TOO_MANY_FAILED = "more than 1% of the requests failed"


def summarize(
    timings: Sequence[Timing],
    window: Window | None = None,
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    limits: LatencyLimits | None = None,
    cost: Cost | None = None,
) -> Point:
    """The figures of a run, and its verdict. Without a window, all of it counts."""
    limits, cost = limits or LatencyLimits(), cost or Cost()
    all_of_it = whole(timings)
    part = window or all_of_it
    counted, seconds = foreground(part.timed(timings)), part.end - part.start
    done = [timing for timing in timings if not timing.error]
    timed = [timing for timing in counted if not timing.error]
    answers, tokens = delivered(done, part, paced=concurrency is not None)
    tpot_ms = in_milliseconds(timing.tpot for timing in timed)
    errors = Counter(timing.error for timing in timings if timing.error)
    splits = [bool(t.prefill) and t.prefill != t.decode for t in done if t.decode]
    limited = limits != LatencyLimits()
    reasons = _broken_limits(counted, limits) if limited else []
    if not reasons and errors.total() > LATE_SHARE * len(timings):
        reasons.append(TOO_MANY_FAILED)
    if concurrency is None and part.overloaded and not (limited and part.load_rose):
        growth = max(part.waiting.growth, part.latency.growth)
        reasons.append(f"its queue was still growing: latency rose by {60 * growth:.1f} s a minute")
    within = sum(meets(timing, limits) for timing in timed) / max(1, len(counted))
    point = Point(
        concurrency=concurrency,
        rate=rate,
        seconds=all_of_it.sending,
        requests=len(timings),
        failed=errors.total(),
        errors=dict(errors.most_common(MAX_ERROR_KINDS)),
        input_tokens=sum(timing.input_tokens for timing in done),
        output_tokens=sum(timing.output_tokens for timing in done),
        cached_tokens=sum(timing.cached_tokens for timing in done),
        requests_per_s=answers / seconds if seconds else 0.0,
        tokens_per_s=tokens / seconds if seconds else 0.0,
        tokens_per_s_per_user=1000 / tpot_ms.mean if tpot_ms.mean else None,
        ttft_ms=in_milliseconds(timing.ttft for timing in timed),
        tpot_ms=tpot_ms,
        latency_ms=in_milliseconds(timing.ended - timing.due for timing in timed),
        within_limits=within if limited else None,
        valid=not reasons if limited or reasons else None,
        reasons=reasons,
        split_share=sum(splits) / len(splits) if splits else None,
        steady=window.steady if window else None,
        window_seconds=seconds,
        counted=len(counted),
    )
    return _priced(point, cost)


def _priced(point: Point, cost: Cost) -> Point:
    if cost.watts:
        point = replace(point, tokens_per_joule=point.tokens_per_s / cost.watts)
    if cost.dollars_per_hour:
        point = replace(point, tokens_per_dollar=point.tokens_per_s * 3600 / cost.dollars_per_hour)
    return point


def restated(result: Result, cost: Cost, fleet_facts: Mapping[str, str]) -> Result:
    """With what was learned of the fleet after the run. Raises UsageError."""
    result = replace(
        result, setup=replace(result.setup, fleet={**result.setup.fleet, **fleet_facts})
    )
    if isinstance(result, Run):
        trials = [_priced(trial, cost) for trial in result.trials]
        return replace(result, point=_priced(result.point, cost), trials=trials)
    if isinstance(result, Sweep):
        return replace(result, points=[_priced(point, cost) for point in result.points])
    if isinstance(result, SimulationResult):
        return replace(result, runs=[replace(r, point=_priced(r.point, cost)) for r in result.runs])
    if cost != Cost():
        raise UsageError("the arms of vs-sum differ in hardware, so no one power or price fits.")
    return result


def foreground(timings: Sequence[Timing]) -> Sequence[Timing]:
    """Those whose latencies count. Background work's do only where there is nothing else."""
    return [timing for timing in timings if not timing.flex] or timings


def share_within(timings: Sequence[Timing], limits: LatencyLimits) -> float | None:
    if not timings or limits == LatencyLimits():
        return None
    return fmean(meets(timing, limits) for timing in foreground(timings))


def meets(timing: Timing, limits: LatencyLimits) -> bool:
    return not any(misses(timing, limits))


def misses(timing: Timing, limits: LatencyLimits) -> tuple[bool, bool]:
    """The limit on TTFT, and that on TPOT. A failure misses both."""
    if timing.error or timing.flex:
        return bool(timing.error), bool(timing.error)
    return (
        _charged_ttft(timing, limits) * 1000 > (limits.ttft_ms or math.inf),
        (timing.tpot or 0.0) * 1000 > (limits.tpot_ms or math.inf),
    )


def _charged_ttft(timing: Timing, limits: LatencyLimits) -> float:
    return (timing.ttft or 0.0) - limits.ttft_ms_per_1k_tokens * timing.input_tokens / 1e6


def _broken_limits(timings: Sequence[Timing], limits: LatencyLimits) -> list[str]:
    """A request that failed counts as one that took for ever."""
    if not timings:
        return ["no request was sent"]
    if timings[0].flex:
        return []
    ttfts = sorted(math.inf if t.error else _charged_ttft(t, limits) for t in timings)
    tpots = sorted(math.inf if t.error else t.tpot or 0.0 for t in timings)
    if percentile(ttfts, 0.99) == math.inf:
        return [TOO_MANY_FAILED]
    ttft = "TTFT less its allowance" if limits.ttft_ms_per_1k_tokens else "TTFT"
    return [
        f"p99 {name} is {p99:,.1f} ms, over the limit of {limit:,g}"
        for name, times, limit in ((ttft, ttfts, limits.ttft_ms), ("TPOT", tpots, limits.tpot_ms))
        if limit is not None and (p99 := percentile(times, 0.99) * 1000) > limit
    ]


def ratio_of(name: str, together: ArmResult, alone: Sequence[ArmResult]) -> Ratio:
    """The mean of one arm over the sum of the others' means.

    The interval takes the runs as independent: the delta method, with Welch's degrees of freedom.
    """
    total = sum(arm.mean for arm in alone)
    value = together.mean / total if total else None
    low = high = None
    if value is not None and all(len(arm.runs) > 1 for arm in (together, *alone)):
        weights = [(together, 1 / total), *((arm, value / total) for arm in alone)]
        parts = [(w * w * variance(a.scores) / len(a.runs), len(a.runs) - 1) for a, w in weights]
        spread = sum(part for part, _ in parts)
        margin = 0.0
        if spread > 1e-24:
            freedom = spread**2 / sum(part**2 / degrees for part, degrees in parts)
            margin = student_t(freedom) * math.sqrt(spread)
        low, high = max(0.0, value - margin), value + margin
    return Ratio(
        name=name,
        together=together.name,
        alone=[arm.name for arm in alone],
        value=value,
        low=low,
        high=high,
        confidence=CONFIDENCE,
    )


def student_t(freedom: float, steps: int = 2000) -> float:
    """The two-sided critical value. Over the angle atan(t / sqrt(freedom)), the range is finite."""
    step = math.pi / 2 / steps
    densities = (math.cos((index + 0.5) * step) ** (freedom - 1) for index in range(steps))
    below = list(itertools.accumulate(densities))
    wanted = CONFIDENCE * below[-1]
    index = bisect.bisect(below, wanted)
    angle = (index + (wanted - below[index - 1]) / (below[index] - below[index - 1])) * step
    return math.sqrt(freedom) * math.tan(angle)
