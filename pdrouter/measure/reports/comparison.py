"""Two results of one kind, figure by figure."""

from statistics import fmean

from msgspec import Struct

from pdrouter.errors import UsageError
from pdrouter.measure.reports import content, tables, vs_sum
from pdrouter.measure.results.schema import (
    FORMAT_VERSION,
    Point,
    Result,
    Run,
    SimulationResult,
    Sweep,
    VsSum,
)
from pdrouter.measure.scenarios.trial import merged_warnings
from pdrouter.output.document import NOTHING, Chart, Document, Table, number

Figures = dict[str, float | None]
# Results that differ in these did not do the same work.
CONDITIONS = ("Basis", "Counting", "Model", "Workload", "Scenario", "Limits")


class Change(Struct, frozen=True):
    point: str
    figure: str
    a: float | None
    b: float | None
    change: float | None  # B over A, less 1.


class Difference(Struct, frozen=True):
    fact: str
    a: str | None
    b: str | None


class Comparison(Struct, frozen=True, kw_only=True, tag_field="kind", tag="comparison"):
    format: int = FORMAT_VERSION
    basis_a: str
    basis_b: str
    changes: list[Change]
    differences: list[Difference]
    warnings: list[str]
    notes: list[str]


def compare(a: Result, b: Result) -> Comparison:
    if type(a) is not type(b):
        kinds = " and a ".join(str(result.__struct_config__.tag) for result in (a, b))
        raise UsageError(f"these are a {kinds}. Compare two results of one kind.")
    ours, theirs = _figures(a), _figures(b)
    if isinstance(a, Run | SimulationResult) and len(ours) == len(theirs) == 1:
        label = " against ".join(ours | theirs)
        ours, theirs = {label: ours.popitem()[1]}, {label: theirs.popitem()[1]}
    changes = []
    for point in ours | theirs:
        old, new = ours.get(point, {}), theirs.get(point, {})
        for figure in old | new:
            x, y = old.get(figure), new.get(figure)
            if x is not None or y is not None:
                change = y / x - 1 if x and y is not None else None
                changes.append(Change(point, figure, x, y, change))
    left, right = _facts(a), _facts(b)
    differences = [
        Difference(fact, left.get(fact), right.get(fact))
        for fact in left | right
        if left.get(fact) != right.get(fact)
    ]
    warnings = [*_caveats("A", a), *_caveats("B", b)]
    if unlike := [each.fact.lower() for each in differences if each.fact in CONDITIONS]:
        warnings.append(f"They differ in {', '.join(unlike)}, so they are not like for like.")
    if not ours.keys() & theirs.keys():
        warnings.append("They have no point in common.")
    return Comparison(
        basis_a=a.basis,
        basis_b=b.basis,
        changes=changes,
        differences=differences,
        warnings=warnings,
        notes=merged_warnings({"A": a.notes, "B": b.notes}),
    )


def describe(a: Result, b: Result, names: tuple[str, str]) -> Document:
    comparison = compare(a, b)
    changes = [
        (
            *(c.point, c.figure, number(c.a), number(c.b)),
            NOTHING if c.change is None else f"{c.change:+.1%}",
        )
        for c in comparison.changes
    ]
    differences = [(d.fact, d.a or NOTHING, d.b or NOTHING) for d in comparison.differences]
    charts: list[Chart] = []
    findings = []
    if isinstance(a, Sweep) and isinstance(b, Sweep):
        charts = content.sweep_charts({"A": a.points, "B": b.points})
    if isinstance(a, VsSum) and isinstance(b, VsSum):
        headlines = [(side, r) for side, one in (("A", a), ("B", b)) for r in one.ratios[:1]]
        findings = [f"{side}: {vs_sum.ratio_text(ratio)}." for side, ratio in headlines]
    same = a.basis is b.basis
    return Document(
        "Comparison",
        a.basis.label if same else f"A is {a.basis.label}; B is {b.basis.label}",
        findings,
        [("A", names[0]), ("B", names[1])],
        charts,
        [
            Table("Figures", ("Point", "Figure", "A", "B", "Change"), changes, 2),
            Table("What differs in the set-up", ("Fact", "A", "B"), differences, 3),
        ],
        comparison.warnings,
        comparison.notes,
    )


def _figures(result: Result) -> dict[str, Figures]:
    if isinstance(result, VsSum):
        found: dict[str, Figures] = {
            ratio.name: {"percent": 100 * ratio.value if ratio.value else None}
            for ratio in result.ratios
        }
        arms = (arm for arm in result.arms if arm.runs)
        return found | {a.name: _means(a.runs) | {"tokens_per_s": a.mean or None} for a in arms}
    found = {label: _of_point(point) for label, point in tables.labelled_points(result)[1]}
    if isinstance(result, SimulationResult):
        for (label, _), run in zip(tables.labelled_points(result)[1], result.runs, strict=True):
            found[label]["goodput_per_s"] = run.goodput_per_s
    return found


def _of_point(point: Point) -> Figures:
    if not tables.counts(point):
        return {"failed": point.failed}
    return {
        "tokens_per_s": point.tokens_per_s,
        "rate": point.rate,
        "ttft_ms_p50": point.ttft_ms.p50,
        "ttft_ms_p99": point.ttft_ms.p99,
        "tpot_ms_p50": point.tpot_ms.p50,
        "tpot_ms_p99": point.tpot_ms.p99,
        "failed": point.failed,
        "tokens_per_joule": point.tokens_per_joule,
        "tokens_per_dollar": point.tokens_per_dollar,
    }


def _means(runs: list[Point]) -> Figures:
    each = [_of_point(run) for run in runs]
    names = dict.fromkeys(name for one in each for name in one)
    known = {name: [v for one in each if (v := one.get(name)) is not None] for name in names}
    return {name: fmean(values) if values else None for name, values in known.items()}


def _facts(result: Result) -> dict[str, str]:
    facts = {"Basis": result.basis.value} | content.facts_of(result)
    del facts["Started"]
    facts["Counting"] = f"format {result.format}"
    record = result.setup
    parts = {"Fleet": record.fleet, "Host": record.host, "Version": record.versions}
    for part, named in parts.items():
        facts |= {f"{part}: {name}": value for name, value in named.items()}
    return facts


def _caveats(side: str, result: Result) -> list[str]:
    points = [point for _, point in tables.labelled_points(result)[1]]
    caveats = {
        "is of format 1, so it was counted the old way": bool(result.counting_note),
        "has a run that was not steady": any(point.steady is False for point in points),
        "was interrupted": not result.complete,
        "has a run that is not valid": any(point.valid is False for point in points),
        "was limited by its load generator": any(point.generator_bound for point in points),
    }
    return [f"{side} {caveat}." for caveat, holds in caveats.items() if holds]
