"""From a search's result to the plan's data."""

from collections.abc import Iterator, Sequence

from pdrouter.planner.schema import FORMAT_VERSION, Option, Pool, Report
from pdrouter.planner.search import Rated, SearchResult
from pdrouter.planner.trials import MAX_SIMULATED_WORKERS, PlanInput
from pdrouter.routing.types import Mode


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
        version=FORMAT_VERSION,
        basis="simulated",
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
