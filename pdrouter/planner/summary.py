"""From a search's result to the plan's data."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec.structs import replace

from pdrouter.measure.results.profiles import record_of
from pdrouter.planner.arrangement import Arrangement
from pdrouter.planner.cheapest import Cheapest
from pdrouter.planner.fleet_text import fleet_text
from pdrouter.planner.gateways import gateways_for
from pdrouter.planner.helm_values import helm_values
from pdrouter.planner.launch import launch_lines
from pdrouter.planner.parsers import NONE
from pdrouter.planner.peaks import peak_rate
from pdrouter.planner.schema import FORMAT_VERSION, Option, Pool, Report, Sizing, TracePace
from pdrouter.planner.search import Rated, SearchResult
from pdrouter.planner.serving import UNNAMED_CHECKPOINT, Serving
from pdrouter.planner.trials import MAX_SIMULATED_WORKERS, PlanInput
from pdrouter.routing.types import Mode


def report_of(
    plan: SearchResult, inputs: PlanInput, serving: Serving, workload: str, notes: Sequence[str]
) -> Report:
    best = plan.ranking[0]
    whole, split = (
        max(
            (
                it.tokens_per_s
                for it in plan.ranking
                if (it.arrangement.placement is Mode.WHOLE) is kind
            ),
            default=0,
        )
        for kind in (True, False)
    )
    trace = _pace(inputs, best.rate)
    peak = trace.multiple * trace.peak_requests_per_s if trace else best.rate
    report = _report(plan.ranking, peak, inputs, serving, workload, notes)
    return replace(
        report,
        alone=list(map(_option, plan.alone)),
        ratio_to_sum=plan.ratio_to_sum,
        splitting_gain=split / whole if split and whole else None,
        break_even_gbit_per_s=plan.break_even_gbit_per_s,
        precision=plan.precision,
        trace=trace,
        notes=[*report.notes, *_search_caveats(best.arrangement)],
    )


def report_of_cheapest(
    found: Cheapest, inputs: PlanInput, serving: Serving, workload: str, notes: Sequence[str]
) -> Report:
    seconds = len(inputs.requests) / found.holding[0].rate
    report = _report(found.holding, found.peak, inputs, serving, workload, notes)
    return replace(report, sizing=Sizing(seconds, found.peak, list(map(_option, found.smaller))))


def _report(
    ranking: Sequence[Rated],
    peak: float,
    inputs: PlanInput,
    serving: Serving,
    workload: str,
    notes: Sequence[str],
) -> Report:
    best, limits = ranking[0], inputs.limits
    assert best.point is not None
    gateways = gateways_for(
        peak,
        fmean(request.input_tokens for request in inputs.requests),
        fmean(request.output_tokens for request in inputs.requests),
        best.arrangement.workers,
    )
    kinds = {group.hardware.name: group.profile for group in best.arrangement.groups}
    return Report(
        version=FORMAT_VERSION,
        basis="simulated",
        model=next((profile.model.name for profile in kinds.values() if profile.model), ""),
        workload=workload,
        ttft_ms=limits.ttft_ms or 0.0,
        tpot_ms=limits.tpot_ms or 0.0,
        ttft_ms_per_1k_tokens=limits.ttft_ms_per_1k_tokens,
        policy=inputs.policy,
        run_seconds=best.point.seconds,
        best=_option(best),
        runners_up=list(map(_option, ranking[1:])),
        alone=[],
        ratio_to_sum=None,
        splitting_gain=None,
        break_even_gbit_per_s=None,
        profiles=[record_of(*each) for each in kinds.items()],
        gateways=gateways,
        notes=[*notes, *_caveats(serving)],
        fleet_file=fleet_text(serving, inputs),
        helm_values=helm_values(serving, inputs, gateways),
        launch=launch_lines(serving),
    )


def _pace(inputs: PlanInput, rate: float) -> TracePace | None:
    if not (own := inputs.own_rate):
        return None
    return TracePace(len(inputs.requests) / own, own, peak_rate(inputs.requests, own), rate / own)


def _option(rated: Rated) -> Option:
    arrangement, tokens_per_s = rated.arrangement, rated.tokens_per_s
    pools = [
        Pool(
            group.name,
            group.role,
            group.workers,
            group.width,
            group.reference,
            group.profile.basis,
            kind=group.hardware.name,
            expert_parallel=group.profile.expert_parallel,
        )
        for group in arrangement.groups
    ]
    layout = " + ".join(map(str, arrangement.groups))
    per_joule = tokens_per_s / arrangement.watts if arrangement.watts else None
    figures = rated.rate, tokens_per_s, per_joule, rated.point, arrangement.dollars_per_hour or None
    return Option(layout, arrangement.placement, pools, *figures)


def _caveats(serving: Serving) -> Iterator[str]:
    best = serving.arrangement
    if serving.checkpoint == UNNAMED_CHECKPOINT:
        yield f"{UNNAMED_CHECKPOINT} stands for what the engines load. Name it with --checkpoint."
    if serving.parsers.tools == NONE:
        yield "With no tool parser, vLLM refuses most requests with tools. --tool-parser names one."
    if serving.context_tokens:
        yield f"The context is limited to {serving.context_tokens:,} tokens, to fit in KV memory."
    if backend := serving.attention.fallback:
        yield (
            f"These accelerators can exchange KV only with {backend} on both sides. The figures "
            "assume each one's own attention kernels, which are faster on long contexts."
        )
    if serving.converts:
        yield (
            "Install pdrouter in vLLM's environment, for its connector. The figures leave out its "
            "two copies of each prompt's KV, and its wire pool, which holds a whole context."
        )
    if any(group.profile.speculation for group in best.groups):
        yield "The figures assume speculative decoding. Add your draft model to the engines' flags."
    if not all(group.hardware.hosts for group in best.groups):
        yield "Names that end in -host-N stand for your hosts. An inventory file can list them."


def _search_caveats(best: Arrangement) -> Iterator[str]:
    if best.workers > MAX_SIMULATED_WORKERS:
        yield f"Each rate is scaled up from a simulation of about {MAX_SIMULATED_WORKERS} workers."
    for hardware in dict.fromkeys(group.hardware for group in best.groups):
        used = sum(group.gpus for group in best.groups if group.hardware is hardware)
        if used < hardware.gpus:
            yield f"{hardware.gpus - used} of {hardware.name} stay idle."
