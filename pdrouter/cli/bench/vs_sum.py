"""`pdrouter bench vs-sum`: each pool alone, then all together."""

import argparse
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from pdrouter.cli import workload_flags
from pdrouter.cli.arguments import bounded
from pdrouter.cli.bench import arm_flags, endpoint_flags, question, report, scenario_flags, session
from pdrouter.cli.bench.planned_arms import with_planned
from pdrouter.cli.workload_flags import Workload
from pdrouter.measure.client import mlperf
from pdrouter.measure.results.schema import Basis, Cost, VsSum
from pdrouter.measure.results.setup import now, record_setup
from pdrouter.measure.scenarios.goodput import SIMULATED_PRECISION
from pdrouter.measure.scenarios.presets import PRESETS, Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.simulation import limits_of
from pdrouter.measure.vs_sum.arm_run import RunContext
from pdrouter.measure.vs_sum.arms import TOGETHER, Arm
from pdrouter.measure.vs_sum.experiment import Experiment, Method, ratios
from pdrouter.measure.vs_sum.fleets import LOCAL_BATCH, PoolsUnderTest
from pdrouter.planner.trials import GENERATED_REQUESTS
from pdrouter.worker.checkpoint import fetch
from pdrouter.worker.settings import DEFAULT_MODEL
from pdrouter.workloads import shaping

SAME_WIDTHS = (
    "Each worker kept its number of GPUs in every arm. `pdrouter plan` tries others too, so it may "
    "find that a pool serves more alone."
)
LOCAL_INPUT_TOKENS = 64
LOCAL_OUTPUT_TOKENS = 32
REQUESTS_A_WORKER = {
    Basis.LOCAL: LOCAL_BATCH,
    Basis.EMULATED: 32,
    Basis.SIMULATED: 500,
    Basis.LIVE: 500,
}

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arm_flags.add_arguments(parser)
    add = parser.add_argument_group("method").add_argument
    add(
        "--repeats",
        type=bounded(int, 1, 100),
        default=3,
        metavar="N",
        help="of each arm (default: 3)",
    )
    add(
        "--accuracy-prompts",
        type=session.count,
        default=8,
        metavar="N",
        help="that every arm answers; 0 for no check (default: %(default)s)",
    )
    add(
        "--min-agreement",
        type=bounded(float, 0, 1, above=True),
        default=0.6,
        metavar="SHARE",
        help="an arm whose answers agree less does not count (default: %(default)s)",
    )
    scenario_flags.add_arguments(parser)
    workload_flags.add_arguments(parser)
    endpoint_flags.add_call_arguments(parser)
    session.add_arguments(parser)
    report.add_result_arguments(parser)


def run(args: argparse.Namespace) -> int:
    fleet = arm_flags.fleet_from(args)
    workload = _workload(args, fleet)
    allowance = _default_limits(args, fleet, workload)
    if fleet.simulated:
        args.precision = args.precision or SIMULATED_PRECISION
    settings = scenario_flags.settings_from(args, workload, Cost(), searches=False)
    settings = replace(
        settings, limits=structs.replace(settings.limits, ttft_ms_per_1k_tokens=allowance)
    )
    if settings.scenario is not Scenario.OFFLINE:
        scenario_flags.require_limits(
            settings.limits, "outside offline, each arm's search for a rate"
        )
        settings = replace(settings, until_steady=not args.duration)  # As in any search.
    is_simulated = fleet.basis is Basis.SIMULATED
    if not is_simulated and settings.scenario is not Scenario.REPLAY:
        mlperf.require()
    started = now()
    setup = record_setup(fleet.facts | report.facts_from(args), host=not is_simulated)
    with (
        session.opened(args, workload, fleet.identity) as (runner, journal, logs, out),
        contextlib.ExitStack() as running,
    ):
        arms = _arms(args, fleet, settings)
        log.info("%d arms, %d runs of each; %s", len(arms), args.repeats, fleet.basis.label)
        if (local := fleet.local) is not None:
            journal.check_same("this machine", {"processor": setup.host["processor"]})
            if fleet.basis is Basis.LOCAL:
                fetch(args.model or DEFAULT_MODEL)  # Once, and not by every worker at once.
            running.callback(lambda: runner.run(local.stop()))
            runner.run(local.start())
        method = Method(args.repeats, args.rate, args.accuracy_prompts, args.min_agreement)
        experiment = Experiment(arms, settings, method, journal)
        endpoint = endpoint_flags.endpoint_from(args, url="")
        if local is not None:
            endpoint = replace(endpoint, model=None)
        experiment.run(RunContext(runner, endpoint, logs, args.command_timeout, args.warm_up))
        measured = experiment.arms()
        result = VsSum(
            basis=Basis.EMULATED if experiment.emulated else fleet.basis,
            started=started,
            target=fleet.target,
            model=", ".join(experiment.models) or fleet.simulated_model,
            workload=workload.name,
            scenario=settings.scenario,
            seed=args.seed,
            limits=settings.limits,
            warnings=experiment.warnings(),
            notes=[*workload.assumed, *fleet.notes, *experiment.notes(), *journal.notes],
            setup=setup,
            arms=measured,
            ratios=ratios(measured),
            accuracy=experiment.accuracy(),
            profiles=fleet.profiles,
            precision=None if settings.scenario is Scenario.OFFLINE else settings.precision,
        )
        report.deliver(result, args, out)
    sound = all(check.passed for check in result.accuracy) and not experiment.misplaced
    return 0 if result.ratios[0].value and sound else 1


def _arms(args: argparse.Namespace, fleet: PoolsUnderTest, settings: RunSettings) -> Sequence[Arm]:
    arms = fleet.arms
    if not args.arm:
        plans = fleet.simulated and settings.scenario is not Scenario.OFFLINE
        if planned := plans and with_planned(arms, settings, bool(args.trace)):
            arms = planned
        elif fleet.basis is not Basis.LOCAL:
            fleet.notes.append(SAME_WIDTHS)
    if (cost := report.cost_from(args)) != Cost():
        return [replace(arm, cost=cost) if arm.pool == TOGETHER else arm for arm in arms]
    return arms


def _default_limits(args: argparse.Namespace, fleet: PoolsUnderTest, workload: Workload) -> float:
    """Fills in the fleet file's limits, or those that `plan` takes for a simulated model.

    Returns the TTFT allowance for each 1,000 prompt tokens, which has no flag.
    """
    if args.preset or args.scenario == Scenario.OFFLINE:
        return 0.0
    own = limits_of(fleet.targets)
    if (own.ttft_ms or own.tpot_ms) and args.scenario != Scenario.INTERACTIVE:
        allowance = 0.0 if args.ttft_ms else own.ttft_ms_per_1k_tokens
        args.ttft_ms, args.tpot_ms = args.ttft_ms or own.ttft_ms, args.tpot_ms or own.tpot_ms
        return allowance
    if fleet.simulated and not (args.ttft_ms or args.tpot_ms):
        name = args.workload if args.workload in PRESETS else fleet.simulated_model
        scenario = Scenario(args.scenario or Scenario.SERVER)
        args.ttft_ms, args.tpot_ms = usual = question.default_limits(name, scenario)
        return question.default_allowance(usual, workload.requests)
    return 0.0


def _workload(args: argparse.Namespace, fleet: PoolsUnderTest) -> Workload:
    scenario_flags.apply_preset(args)
    if fleet.basis is Basis.LOCAL and not (args.trace or args.prompts or args.workload):
        args.input_tokens = args.input_tokens or LOCAL_INPUT_TOKENS
        args.output_tokens = args.output_tokens or LOCAL_OUTPUT_TOKENS
    count = fleet.workers * REQUESTS_A_WORKER[fleet.basis] or workload_flags.DEFAULT_REQUESTS
    name = question.default_workload(fleet.simulated_model) if fleet.simulated else "fixed"
    if fleet.simulated and args.scenario != Scenario.OFFLINE:
        count = GENERATED_REQUESTS
    workload = workload_flags.build(
        args, default_workload=name, default_requests=min(count, 100_000)
    )
    if fleet.simulated:
        room = min(each.context_tokens for each in fleet.simulated)
        fitted = shaping.cut_to_context(workload.requests, room)
        if fitted != list(workload.requests):
            fleet.notes.append(f"Long prompts were cut to the context of {room:,} tokens.")
        workload = replace(workload, requests=fitted)
    return workload
