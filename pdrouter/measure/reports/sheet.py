"""A result as CSV: one row for each point."""

import csv
import io

import msgspec

from pdrouter.measure.reports.tables import labelled_points
from pdrouter.measure.results.schema import Point, Result, Run, SimulationResult, VsSum
from pdrouter.output.columns import printable
from pdrouter.workloads.percentiles import Percentiles

LEADING = ("basis", "model", "workload", "scenario", "name")
OF_KIND = {VsSum: ("ratio", "ratio_low", "ratio_high"), SimulationResult: ("goodput_per_s",)}


def render(result: Result) -> str:
    points = list(labelled_points(result)[1])
    if isinstance(result, Run):
        points += [(f"trial {n}", trial) for n, trial in enumerate(result.trials, 1)]
    rows = [{"name": label} | _flat(point) for label, point in points]
    if isinstance(result, SimulationResult):
        for row, run in zip(rows, result.runs, strict=True):
            row["goodput_per_s"] = run.goodput_per_s
    if isinstance(result, VsSum):
        rows += [
            {"name": r.name, "ratio": r.value, "ratio_low": r.low, "ratio_high": r.high}
            for r in result.ratios
        ]
    shared = {name: str(getattr(result, name)) for name in LEADING[:-1]}
    shared["notes"] = " | ".join(filter(None, [result.counting_note, *result.notes]))
    out = io.StringIO()
    names = [*LEADING, *_point_columns(), *OF_KIND.get(type(result), ()), "notes"]
    writer = csv.DictWriter(out, names, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({k: _cell(v) for k, v in (shared | row).items()} for row in rows)
    return out.getvalue()


def _point_columns() -> list[str]:
    ranks = Percentiles.__struct_encode_fields__
    return [
        column
        for field in msgspec.structs.fields(Point)
        if field.name != "timeline"
        for column in (
            [f"{field.name}_{rank}" for rank in ranks]
            if field.type is Percentiles
            else [field.name]
        )
    ]


def _flat(point: Point) -> dict[str, object]:
    row: dict[str, object] = {}
    for name, value in msgspec.structs.asdict(point).items():
        if isinstance(value, Percentiles):
            row |= {f"{name}_{rank}": ms for rank, ms in msgspec.to_builtins(value).items()}
        elif isinstance(value, dict):
            row[name] = " | ".join(f"{cause}: {count}" for cause, count in value.items())
        elif name != "timeline":
            row[name] = " | ".join(value) if isinstance(value, list) else value
    return row


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that starts so, and some split cells at a semicolon.
    parts = printable(value).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "')[:1] in ("=", "+", "-", "@") else p for p in parts)
