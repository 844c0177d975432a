"""What the report of each kind of result says."""

from collections.abc import Callable, Mapping, Sequence

from pdrouter.measure.reports import tables, timeline, vs_sum
from pdrouter.measure.results.schema import (
    LatencyLimits,
    Point,
    Result,
    Run,
    SimulationResult,
    Sweep,
    VsSum,
)
from pdrouter.output.document import (
    Bar,
    BarChart,
    Brief,
    Chart,
    Document,
    LineChart,
    Series,
    Table,
    number,
    percent,
)

Body = tuple[str, list[str], list[Chart], list[Table]]  # A title, findings, charts and tables.
Axis = tuple[str, Callable[[Point], float | None]]

CONCURRENCY: Axis = ("Concurrency", lambda point: point.concurrency)
RATE: Axis = ("Offered requests/s", lambda point: point.rate)
TOKENS: Axis = ("Tokens/s", lambda point: point.tokens_per_s)
PER_USER: Axis = ("Tokens/s per user", lambda point: point.tokens_per_s_per_user)
P90_TTFT: Axis = ("P90 TTFT, ms", lambda point: point.ttft_ms.p90)
P99_TTFT: Axis = ("P99 TTFT, ms", lambda point: point.ttft_ms.p99)
P99_TPOT: Axis = ("P99 TPOT, ms", lambda point: point.tpot_ms.p99)


def describe(result: Result) -> Document | Brief:
    key, points = tables.labelled_points(result)
    detail = isinstance(result, VsSum)
    common = [
        tables.throughput("Throughput", key, points, detail),
        tables.efficiency(key, points, detail),
        *tables.latencies(key, points, detail),
        tables.failures(key, points),
        *tables.setup(result),
    ]
    warnings = [] if result.complete else ["It was interrupted, so a part of it is missing."]
    if bound := [label for label, point in points if point.generator_bound]:
        warnings.append(f"The load generator was itself the limit in: {', '.join(bound)}.")
    facts = [(name, value) for name, value in facts_of(result).items() if value]
    warnings += filter(None, [result.counting_note, *result.warnings])
    if isinstance(result, VsSum):
        return vs_sum.describe(result, facts, common, warnings)
    if isinstance(result, Run):
        title, findings, charts, own = _run(result)
    elif isinstance(result, Sweep):
        title, findings, charts, own = _sweep(result)
    else:
        title, findings, charts, own = _simulation(result)
    basis = result.basis.label
    return Document(title, basis, findings, facts, charts, own + common, warnings, result.notes)


def facts_of(result: Result) -> dict[str, str]:
    return {
        "Target": result.target,
        "Model": result.model,
        "Workload": result.workload,
        "Scenario": result.scenario,
        "Limits": _limits(result.limits),
        "Seed": str(result.seed),
        "Started": result.started,
    }


def _limits(limits: LatencyLimits) -> str:
    parts = []
    if limits.ttft_ms is not None:
        extra = limits.ttft_ms_per_1k_tokens
        allowance = f" plus {extra:,g} for each 1,000 prompt tokens" if extra else ""
        parts.append(f"p99 TTFT {limits.ttft_ms:,g} ms{allowance}")
    if limits.tpot_ms is not None:
        parts.append(f"p99 TPOT {limits.tpot_ms:,g} ms")
    return ", ".join(parts)


def sweep_charts(sweeps: Mapping[str, Sequence[Point]]) -> list[Chart]:
    """The four of MLPerf Endpoints, with the valid points."""
    ordered = {
        name: sorted(filter(tables.counts, points), key=lambda point: point.concurrency or 0)
        for name, points in sweeps.items()
    }
    return [
        _lines("Throughput against interactivity", PER_USER, TOKENS, ordered),
        _lines("Throughput", CONCURRENCY, TOKENS, ordered),
        _lines("Time to first token", CONCURRENCY, P90_TTFT, ordered),
        _lines("Interactivity", CONCURRENCY, PER_USER, ordered),
    ]


def _lines(title: str, x: Axis, y: Axis, named: Mapping[str, Sequence[Point]]) -> LineChart:
    series = []
    for name, points in named.items():
        pairs = ((x[1](point), y[1](point)) for point in points)
        series.append(Series(name, [(a, b) for a, b in pairs if a is not None and b is not None]))
    return LineChart(title, x[0], y[0], series, doubling_x=x is CONCURRENCY)


def _sweep(result: Sweep) -> Body:
    findings = ["No point is valid."]
    if valid := list(filter(tables.counts, result.points)):
        best = max(valid, key=lambda point: point.tokens_per_s)
        findings = [
            f"Up to {number(best.tokens_per_s)} tokens/s, at a concurrency of {best.concurrency}."
        ]
    findings += [
        f"Not valid at {point.concurrency}: {_why(point)}."
        for point in result.points
        if not tables.counts(point)
    ]
    failed, sent = (sum(getattr(p, n) for p in result.points) for n in ("failed", "requests"))
    findings.append(f"{failed:,} of {sent:,} requests failed.")
    return "Concurrency sweep", findings, sweep_charts({"": result.points}), []


def _why(point: Point) -> str:
    return "; ".join(point.reasons) or "a limit was not met"


def _run(result: Run) -> Body:
    point = result.point
    findings = [
        f"{number(point.tokens_per_s)} tokens/s and {number(point.requests_per_s)} requests/s, "
        f"over {number(point.window_seconds or point.seconds)} s."
    ]
    if point.valid is False:
        findings = [f"Not valid: {_why(point)}."]
    elif point.valid and result.trials:
        findings.append(f"The highest valid rate found is {number(point.rate)} requests/s.")
    elif point.valid:
        findings.append("Valid.")
    if point.loadgen_verdict:
        findings.append(f"MLCommons LoadGen's verdict: {point.loadgen_verdict}")
    findings += timeline.misses(point.timeline)
    charts: list[Chart] = [*timeline.charts(point.timeline)]
    for name, times in (("TTFT", point.ttft_ms), ("TPOT", point.tpot_ms)):
        ranks = {"P50": times.p50, "P90": times.p90, "P99": times.p99, "max": times.max}
        bars = [Bar(rank, ms, number(ms)) for rank, ms in ranks.items() if ms is not None]
        charts.append(BarChart(name, "ms", bars))
    by_rate = {"": sorted(result.trials, key=lambda trial: trial.rate or 0.0)}
    if result.trials:
        charts.append(_lines("The search: first token", RATE, P99_TTFT, by_rate))
        charts.append(_lines("The search: each later token", RATE, P99_TPOT, by_rate))
    trials = [(str(n), trial) for n, trial in enumerate(result.trials, 1)]
    own = [tables.throughput("The search", "Trial", trials), timeline.table(point.timeline)]
    return "Benchmark run", findings, charts, own


def _simulation(result: SimulationResult) -> Body:
    findings, goodputs, shares, timelines, over_time = [], [], [], [], []
    _, points = tables.labelled_points(result)
    for (label, point), run in zip(points, result.runs, strict=True):
        valid = tables.counts(point)
        text = f"{number(point.tokens_per_s)} tokens/s" if valid else f"not valid ({_why(point)})"
        if run.goodput_per_s and valid:
            goodputs.append(Bar(label, run.goodput_per_s, number(run.goodput_per_s), tone=1))
            text = f"a goodput of {number(run.goodput_per_s)} requests/s, or {text}"
        if run.goodput_per_s == 0:
            text = "no rate was found that meets the limits"
        elif point.within_limits is not None:
            text += f", with {percent(point.within_limits)} of requests inside the limits"
        findings.append(" ".join([f"{label}: {text}.", *timeline.misses(point.timeline)]))
        whose = label if len(points) > 1 else ""
        timelines.append(timeline.table(point.timeline, whose))
        timelines.append(tables.tenants(run.tenants, whose))
        over_time += timeline.charts(point.timeline, whose)
        shares += [(label, p.name, percent(p.prefill), percent(p.decode)) for p in run.pools]
    charts: list[Chart] = [BarChart("Goodput", "Requests/s", goodputs)]
    for title, (unit, read) in (
        ("Throughput", TOKENS),
        ("Time to first token", P99_TTFT),
        ("Time per output token", P99_TPOT),
    ):
        values = [
            (label, read(p)) for label, p in points if tables.counts(p) or read is not TOKENS[1]
        ]
        bars = [Bar(label, value, number(value)) for label, value in values if value is not None]
        charts.append(BarChart(title, unit, bars))
    pools = Table("Who did the work", ("Policy", "Pool", "Prefills", "Decodes"), shares, 2)
    if over_time and len(points) == 1:  # A lone bar compares nothing.
        charts.clear()
    return "Simulation", findings, [*charts, *over_time], [*timelines, pools]
