"""A replay's timeline, as a table, as charts and in a sentence."""

from collections.abc import Callable, Sequence
from itertools import groupby

from pdrouter.measure.reports.tables import TIMES, titled
from pdrouter.measure.results.mlperf_rules import LATE_SHARE
from pdrouter.measure.results.schema import Interval
from pdrouter.output.document import LineChart, Series, Table, listed, number, percent

MOST_NAMED = 3  # Stretches, in a sentence.
UNITS = (("Hours", 3600), ("Minutes", 60), ("Seconds", 1))
COLUMNS = ("From", "Requests/s", "Failed", "In limits", "Cached")

Reading = Callable[[Interval], float | None]


def table(timeline: Sequence[Interval], of: str = "") -> Table:
    rows = [
        (
            clock(it.start),
            number(_rate(it)),
            number(it.failed),
            percent(it.within_limits),
            percent(it.cached_tokens / it.input_tokens if it.input_tokens else None),
            *map(number, (it.ttft_p50_ms, it.ttft_p99_ms, it.tpot_p50_ms, it.tpot_p99_ms)),
        )
        for it in timeline
    ]
    return Table(titled("Timeline, with times in ms", of), (*COLUMNS, *TIMES), rows)


def charts(timeline: Sequence[Interval], of: str = "") -> list[LineChart]:
    """The load, and then how it was served."""
    if len(timeline) < 2:
        return []
    unit, size = next((each for each in UNITS if timeline[-1].start >= 3 * each[1]), UNITS[-1])

    def chart(title: str, y_label: str, **readings: Reading) -> LineChart:
        series = []
        for name, read in readings.items():
            pairs = (((it.start + it.seconds / 2) / size, read(it)) for it in timeline)
            points = [(x, y) for x, y in pairs if y is not None]
            series.append(Series(name if len(readings) > 1 else "", points))
        return LineChart(titled(title, of), unit, y_label, series)

    return [
        chart("Load", "Requests/s", rate=_rate),
        chart(
            "Inside the limits", "%", share=lambda it: it.within_limits and 100 * it.within_limits
        ),
        chart(
            "First token", "TTFT, ms", P50=lambda it: it.ttft_p50_ms, P99=lambda it: it.ttft_p99_ms
        ),
        chart(
            "Later tokens", "TPOT, ms", P50=lambda it: it.tpot_p50_ms, P99=lambda it: it.tpot_p99_ms
        ),
    ]


def misses(timeline: Sequence[Interval]) -> list[str]:
    """A sentence on when too many requests were late, if they were."""

    def is_late(it: Interval) -> bool:
        return it.within_limits is not None and it.within_limits < 1 - LATE_SHARE

    stretches = [list(run) for late, run in groupby(timeline, is_late) if late]
    if not stretches:
        return []
    worst = sorted(stretches, key=lambda run: -sum(map(_late, run)))[:MOST_NAMED]
    words = [
        f"from {clock(run[0].start)} to {clock(run[-1].start + run[-1].seconds)}"
        for run in stretches
        if run in worst
    ]
    if more := len(stretches) - len(worst):
        words.append(f"in {more} more stretches" if more > 1 else "once more")
    return [f"Over {LATE_SHARE:.0%} of requests missed the limits {listed(words)}."]


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _rate(it: Interval) -> float | None:
    return it.requests / it.seconds if it.seconds > 0 else None


def _late(it: Interval) -> float:
    return it.requests * (1 - (it.within_limits or 0.0))
