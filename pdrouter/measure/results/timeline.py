"""A replay, stretch by stretch, so that its peak is not lost in its mean."""

from collections import defaultdict
from collections.abc import Sequence

from pdrouter.measure.results.schema import Interval, LatencyLimits
from pdrouter.measure.results.stats import foreground, share_within
from pdrouter.workloads.percentiles import in_milliseconds
from pdrouter.workloads.request import Timing

MOST_INTERVALS = 36
REQUESTS_AN_INTERVAL = 10  # At least, on average.
MINUTE, HOUR, DAY = 60, 3600, 86_400
LENGTHS = (
    *(unit * count for unit in (1, MINUTE) for count in (1, 2, 5, 10, 20, 30)),
    *(HOUR * count for count in (1, 2, 3, 6, 12)),
    *(DAY * count for count in (1, 2, 7, 30)),
)


def timeline_of(timings: Sequence[Timing], limits: LatencyLimits) -> list[Interval]:
    """Each request counts where it arrived."""
    if not timings:
        return []
    span = max(timing.due for timing in timings)
    most = min(MOST_INTERVALS, max(2, len(timings) // REQUESTS_AN_INTERVAL))
    length = next((each for each in LENGTHS if span < most * each), LENGTHS[-1])
    # What is left at the end joins the last, if its rate would rest on too short a time.
    count = max(1, round(span / length))
    groups: dict[int, list[Timing]] = defaultdict(list)
    for timing in timings:
        groups[min(count - 1, int(timing.due // length))].append(timing)
    ends = [*range(length, count * length, length), max(span, length / 2)]
    return [
        _interval(groups[place], place * length, end - place * length, limits)
        for place, end in enumerate(ends)
    ]


def _interval(
    timings: Sequence[Timing], start: float, seconds: float, limits: LatencyLimits
) -> Interval:
    done = [timing for timing in timings if not timing.error]
    ttft = in_milliseconds(timing.ttft for timing in foreground(done))
    tpot = in_milliseconds(timing.tpot for timing in foreground(done))
    return Interval(
        start=start,
        seconds=round(seconds, 3),
        requests=len(timings),
        failed=len(timings) - len(done),
        input_tokens=sum(timing.input_tokens for timing in done),
        output_tokens=sum(timing.output_tokens for timing in done),
        cached_tokens=sum(timing.cached_tokens for timing in done),
        within_limits=share_within(timings, limits),
        ttft_p50_ms=ttft.p50,
        ttft_p99_ms=ttft.p99,
        tpot_p50_ms=tpot.p50,
        tpot_p99_ms=tpot.p99,
    )
