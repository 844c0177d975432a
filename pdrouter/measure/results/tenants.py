"""A run's figures for each tenant."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from pdrouter.measure.results.schema import LatencyLimits, TenantFigures
from pdrouter.measure.results.stats import MAX_ERROR_KINDS, share_within
from pdrouter.workloads.percentiles import in_milliseconds
from pdrouter.workloads.request import Timing

MAX_TENANTS = 1000


def by_tenant(
    timings: Sequence[Timing], limits: LatencyLimits, own: Mapping[str, LatencyLimits]
) -> list[TenantFigures]:
    """Those with most requests, by their GPU time. Empty unless there are several."""
    groups: dict[str, list[Timing]] = defaultdict(list)
    for timing in timings:
        groups[timing.tenant].append(timing)
    names = sorted(groups, key=lambda name: -len(groups[name]))[:MAX_TENANTS]
    total = sum(timing.gpu_seconds for timing in timings)
    figures = [_figures(name, groups[name], own.get(name, limits), total) for name in names]
    return sorted(figures, key=lambda each: -each.gpu_seconds) if len(groups) > 1 else []


def _figures(
    name: str, timings: Sequence[Timing], limits: LatencyLimits, all_gpu_seconds: float
) -> TenantFigures:
    done = [timing for timing in timings if not timing.error]
    errors = Counter(timing.error for timing in timings if timing.error)
    gpu_seconds = sum(timing.gpu_seconds for timing in timings)
    return TenantFigures(
        name=name,
        limits=limits,
        requests=len(timings),
        failed=errors.total(),
        errors=dict(errors.most_common(MAX_ERROR_KINDS)),
        within_limits=share_within(timings, limits),
        ttft_ms=in_milliseconds(timing.ttft for timing in done),
        tpot_ms=in_milliseconds(timing.tpot for timing in done),
        gpu_seconds=gpu_seconds,
        gpu_share=gpu_seconds / all_gpu_seconds if all_gpu_seconds else None,
    )
