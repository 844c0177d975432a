"""What a plan's report says."""

from collections.abc import Sequence

from pdrouter.measure.results.schema import Basis
from pdrouter.output.document import NOTHING, Bar, BarChart, Document, Table, number
from pdrouter.planner.schema import Option, Report
from pdrouter.routing.types import Mode


def describe(report: Report) -> Document:
    options = [("Best", report.best), *(("Runner-up", option) for option in report.runners_up)]
    options += [("Alone", option) for option in report.alone]
    columns = ("", "Workers", "Placement", "Tokens/s", "Requests/s", "Tokens/joule")
    table = Table("Arrangements", columns, [_row(*each) for each in options], 3)
    bars = [
        Bar(
            f"{title}: {o.layout}",
            o.tokens_per_s,
            number(o.tokens_per_s),
            tone=int(o is report.best),
        )
        for title, o in options
    ]
    findings = [_splitting(report)]
    if (ratio := report.ratio_to_sum) is not None:
        findings.insert(0, f"Together they serve {ratio:.1%} of the sum of each kind alone.")
    limits = f"99% of requests within {report.ttft_ms:g} ms TTFT and {report.tpot_ms:g} ms TPOT"
    facts = [
        ("Workload", report.workload),
        ("Limits", limits),
        ("Policy", report.policy),
        ("Each run", f"{report.run_seconds:g} s"),
    ]
    chart = BarChart("Throughput at the highest rate inside the limits", "Tokens/s", bars)
    basis = Basis.SIMULATED.label
    return Document("Plan", basis, findings, facts, [chart], [table], notes=report.notes)


def _row(title: str, option: Option) -> Sequence[str]:
    per_joule = NOTHING if option.tokens_per_joule is None else f"{option.tokens_per_joule:.2f}"
    rates = f"{option.tokens_per_s:,.0f}", f"{option.requests_per_s:,.2f}"
    return title, option.layout, option.placement, *rates, per_joule


def _splitting(report: Report) -> str:
    gain, link = report.splitting_gain, report.break_even_gbit_per_s
    if gain is None:
        if report.best.placement is Mode.WHOLE:
            return "No arrangement that splits requests is possible within the limits."
        return "Only splitting meets the limits."
    figure = f"At best, splitting serves {gain:.1%} of what whole placement does."
    if link is not None:
        return (
            f"{figure} It stops paying on links under about {float(f'{link:.2g}'):g} Gbit/s a GPU."
        )
    if report.best.placement is Mode.WHOLE:
        return f"{figure} It does not pay, even on these links."
    return f"{figure} That does not depend on the links' speed."
