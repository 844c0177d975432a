"""A plan: the schema of its JSON, and what its report says."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from pdrouter.measure.results.schema import Basis
from pdrouter.output.document import NOTHING, Bar, BarChart, Document, Table, number
from pdrouter.planner.search import Rated, SearchResult
from pdrouter.planner.trials import MAX_SIMULATED_WORKERS, PlanInput
from pdrouter.routing.types import Mode


class Pool(Struct, frozen=True):
    name: str
    role: str
    workers: int
    gpus_per_worker: int
    profile: str
    basis: str


class Option(Struct, frozen=True):
    layout: str
    placement: Mode
    pools: list[Pool]
    requests_per_s: float
    tokens_per_s: float
    tokens_per_joule: float | None  # At the accelerators' rated power.


class Report(Struct, frozen=True, kw_only=True):
    version: int = 1
    basis: str = "simulated"
    workload: str
    ttft_ms: float
    tpot_ms: float
    policy: str
    run_seconds: float  # Of simulated time, at each rate tried.
    best: Option
    runners_up: list[Option]
    alone: list[Option]
    ratio_to_sum: float | None
    splitting_gain: float | None  # The best that may split, over the best that serves whole.
    break_even_gbit_per_s: float | None
    notes: list[str]
    fleet_file: str
    launch: dict[str, list[str]]  # By host.


def report_of(
    plan: SearchResult,
    inputs: PlanInput,
    workload: str,
    notes: Sequence[str],
    fleet_file: str,
    launch: dict[str, list[str]],
) -> Report:
    best, *runners_up = (_option(rated, plan.output_tokens) for rated in plan.ranking)
    whole, split = (
        max((rate for a, rate in plan.ranking if (a.placement is Mode.WHOLE) is kind), default=0)
        for kind in (True, False)
    )
    return Report(
        workload=workload,
        ttft_ms=inputs.ttft_seconds * 1000,
        tpot_ms=inputs.tpot_seconds * 1000,
        policy=inputs.policy,
        run_seconds=plan.run_seconds,
        best=best,
        runners_up=runners_up,
        alone=[_option(rated, plan.output_tokens) for rated in plan.alone],
        ratio_to_sum=plan.ratio_to_sum,
        splitting_gain=split / whole if split and whole else None,
        break_even_gbit_per_s=plan.break_even_gbit_per_s,
        notes=[*notes, *_caveats(plan)],
        fleet_file=fleet_file,
        launch=launch,
    )


def _option(rated: Rated, output_tokens: float) -> Option:
    arrangement, tokens_per_s = rated.arrangement, rated.rate * output_tokens
    pools = [
        Pool(
            group.name,
            group.role,
            group.workers,
            group.width,
            group.hardware.references[group.width],
            group.hardware.profiles[group.width].basis,
        )
        for group in arrangement.groups
    ]
    layout = " + ".join(map(str, arrangement.groups))
    per_joule = tokens_per_s / arrangement.watts if arrangement.watts else None
    return Option(layout, arrangement.placement, pools, rated.rate, tokens_per_s, per_joule)


def _caveats(plan: SearchResult) -> Iterator[str]:
    best = plan.ranking[0].arrangement
    inventory = list(dict.fromkeys(group.hardware for group in best.groups))
    if unfitted := [s.name for s in inventory if s.sample.basis not in ("fitted", "measured")]:
        yield (
            f"The speed of {', '.join(unfitted)} was not measured. "
            "For your own, see `pdrouter bench fit`."
        )
    if (plan.ratio_to_sum or 1) < 1:
        yield "They may serve more apart: plan each kind alone, behind a gateway of its own."
    if best.workers > MAX_SIMULATED_WORKERS:
        yield f"Each rate is scaled up from a simulation of about {MAX_SIMULATED_WORKERS} workers."
    for hardware in inventory:
        used = sum(g.width * g.workers for g in best.groups if g.hardware is hardware)
        if used < hardware.gpus:
            yield f"{hardware.gpus - used} of {hardware.name} stay idle."
    if not all(hardware.hosts for hardware in inventory):
        yield "Names that end in -host-N stand for your hosts. An inventory file can list them."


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
