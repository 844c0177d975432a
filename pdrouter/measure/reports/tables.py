"""The tables that every kind of result has."""

from collections.abc import Sequence

from msgspec.structs import astuple

from pdrouter.measure.results.schema import Basis, Point, Result, Run, Sweep, TenantFigures, VsSum
from pdrouter.output.document import NOTHING, Table, number, percent

STATISTICS = ("min", "mean", "P50", "P90", "P95", "P99", "P99.9", "max")
LATENCIES = {"TTFT": "ttft_ms", "TPOT": "tpot_ms", "Latency": "latency_ms"}
TIMES = ("TTFT P50", "TTFT P99", "TPOT P50", "TPOT P99")
VERDICTS = {True: "yes", False: "no", None: NOTHING}

Labelled = Sequence[tuple[str, Point]]


def labelled_points(result: Result) -> tuple[str, Labelled]:
    """What tells one point of a result from the next, and each point under that name."""
    if isinstance(result, Run):
        return "Run", [(result.scenario or "result", result.point)]
    if isinstance(result, Sweep):
        return "Concurrency", [(str(point.concurrency), point) for point in result.points]
    if isinstance(result, VsSum):
        runs = [(arm, n, run) for arm in result.arms for n, run in enumerate(arm.runs, 1)]
        return "Arm and repeat", [(f"{arm.name} #{n}", run) for arm, n, run in runs]
    return "Policy", [(f"{run.policy}, {run.placement}", run.point) for run in result.runs]


def counts(point: Point) -> bool:
    """Whether a report may quote its speed."""
    return point.valid is not False


def _quoted(point: Point, *figures: float | None) -> list[str]:
    return [number(figure) if counts(point) else NOTHING for figure in figures]


def throughput(title: str, key: str, points: Labelled, detail: bool = False) -> Table:
    ours = ("Tokens/s", "Per user", "In limits", "Valid", "Steady")
    columns = (key, "Offered/s", "Requests", "Failed", *ours, "MLPerf tokens/s", "MLPerf valid")
    rows = [
        (
            label,
            *map(number, (p.rate, p.requests, p.failed)),
            *_quoted(p, p.tokens_per_s, p.tokens_per_s_per_user),
            percent(p.within_limits),
            VERDICTS[p.valid],
            VERDICTS[p.steady],
            *_quoted(p, p.mlperf_tokens_per_s),
            VERDICTS[p.mlperf_valid],
        )
        for label, p in points
    ]
    return Table(title, columns, rows, detail=detail)


def efficiency(key: str, points: Labelled, detail: bool = False) -> Table:
    rows = [
        (
            label,
            percent(p.split_share),
            percent(p.cached_tokens / p.input_tokens if p.input_tokens else None),
            *_quoted(p, p.tokens_per_joule, p.tokens_per_dollar),
        )
        for label, p in points
        if p.split_share is not None or p.cached_tokens or p.tokens_per_joule or p.tokens_per_dollar
    ]
    columns = (key, "Split", "Prompt cached", "Tokens/joule", "Tokens/dollar")
    return Table("Placement and efficiency", columns, rows, detail=detail)


def latencies(key: str, points: Labelled, detail: bool = False) -> list[Table]:
    if len(points) == 1:
        rows = [(name, *_figures(points[0][1], field)) for name, field in LATENCIES.items()]
        return [Table("Times, ms", ("", *STATISTICS), rows, detail=detail)]
    return [
        Table(
            f"{name}, ms",
            (key, *STATISTICS),
            [(label, *_figures(point, field)) for label, point in points],
            detail=detail,
        )
        for name, field in LATENCIES.items()
    ]


def _figures(point: Point, field: str) -> list[str]:
    return list(map(number, astuple(getattr(point, field))))


def failures(key: str, points: Labelled) -> Table:
    rows = [(label, error, number(n)) for label, p in points for error, n in p.errors.items()]
    return Table("Failures", (key, "Cause", "Requests"), rows, text_columns=2)


def tenants(figures: Sequence[TenantFigures], of: str = "") -> Table:
    rows = [
        (
            it.name,
            *map(number, (it.requests, it.failed)),
            percent(it.within_limits),
            *map(number, (it.ttft_ms.p50, it.ttft_ms.p99, it.tpot_ms.p50, it.tpot_ms.p99)),
            number(it.gpu_seconds),
            percent(it.gpu_share),
        )
        for it in figures
    ]
    columns = ("Tenant", "Requests", "Failed", "In its limits", *TIMES, "GPU s", "Share")
    return Table(titled("Tenants, with times in ms", of), columns, rows)


def titled(title: str, of: str) -> str:
    return f"{title}: {of}" if of else title


def setup(result: Result) -> list[Table]:
    record = result.setup
    host = {
        Basis.LIVE: "The load generator's host, which need not be the fleet's",
        Basis.SIMULATED: "The simulator's host",
    }.get(result.basis, "The load generator's host")
    unstated = {"not stated": "give each fact with --fleet-fact NAME=VALUE"}
    sections = {"The fleet": record.fleet or unstated, host: record.host}
    sections["Versions on that host" if record.host else "Versions"] = record.versions
    return [
        Table(
            title, ("", ""), list(facts.items()), text_columns=2, detail=facts is not record.fleet
        )
        for title, facts in sections.items()
    ]
