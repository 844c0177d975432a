"""`pdrouter simulate`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pdrouter.cli import target_flags, workload_flags
from pdrouter.cli.arguments import bounded, positive_float
from pdrouter.cli.bench import report, scenario_flags
from pdrouter.config import fleet_file
from pdrouter.config.routing import check_routing
from pdrouter.config.settings import BadSetting, Settings
from pdrouter.config.tenants import DEFAULT_TENANT, targets_of
from pdrouter.errors import UsageError
from pdrouter.measure.results import setup
from pdrouter.measure.results.schema import (
    Basis,
    Cost,
    LatencyLimits,
    Result,
    SimulationResult,
    Sweep,
)
from pdrouter.measure.scenarios import simulation
from pdrouter.measure.scenarios.drivers import REQUESTS_A_USER, Simulated
from pdrouter.measure.scenarios.goodput import SIMULATED_PRECISION
from pdrouter.measure.scenarios.presets import Scenario, scenario_for
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.trial import Trial, at_concurrency, attempt, merged_warnings
from pdrouter.routing.build import policy_name
from pdrouter.routing.types import Mode
from pdrouter.simulate.fleet import SimulatedFleet, build_fleet
from pdrouter.simulate.run import MAX_SECONDS
from pdrouter.simulate.setup import Setup
from pdrouter.workloads import shaping
from pdrouter.workloads.columns import listed
from pdrouter.workloads.request import Request

MAX_CONCURRENCY = 65_536
PUBLISHED_LENGTH_RATIO = 0.8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the fleet").add_argument
    add("--config", type=Path, required=True, metavar="FILE", help="a YAML fleet file")
    add("--profile", metavar="P", help="the hardware of a pool that names none, such as h200")
    add("--model", metavar="M", help="built-in, or a config.json, folder or hub name")
    add(
        "--crossing",
        type=_crossing,
        action="append",
        default=[],
        metavar="LABEL=GBIT",
        help="cap a transfer between workers that differ in a topology label, such as zone=25",
    )
    add = parser.add_argument_group("routing").add_argument
    several: dict[str, Any] = {"action": "extend", "default": []}
    add("--policy", type=_words, **several, metavar="P[,P...]", help="default: the fleet file's")
    add("--placement", type=_modes, **several, metavar="M[,M...]", help="auto, split or whole")
    add("--gateways", type=bounded(int, 1, 64), default=1, metavar="N", help="replicas; default: 1")
    add(
        "--link-ms",
        type=bounded(float, 0, 1000),
        default=1000 * Setup.link_seconds,
        metavar="MS",
        help="from a replica to the leader, each way; default: %(default)s",
    )
    add("--handover-at", type=positive_float, metavar="S", help="lose the leader at this time")
    target_flags.add_arguments(parser)
    workload_flags.add_arguments(parser)
    add = parser.add_argument_group("the run").add_argument
    add("--goodput", action="store_true", help="search for the highest rate inside the targets")
    add("--concurrency", type=_counts, metavar="N[,N...]", help="sweep these, in a closed loop")
    add(
        "--duration",
        type=positive_float,
        metavar="S",
        help="repeat the workload for this long; default: a file or --requests once, "
        "and else until the run is steady",
    )
    add(
        "--count-all",
        action="store_true",
        help="count the ramp and the drain too; with --concurrency N, send 10 x N or --requests",
    )
    report.add_result_arguments(parser, cost=False)


def run(args: argparse.Namespace) -> int:
    out = report.folder_from(args)
    config = fleet_file.load(args.config)
    config = replace(config, targets=target_flags.laid_over(config.targets, args))
    fleets = _fleets(config, args)
    fleet = fleets[0]
    limits = simulation.limits_of(fleet.setup.targets)
    _check(args, len(fleets), limits)
    users = max(args.concurrency or [0]) if args.count_all else 0
    count = max(workload_flags.DEFAULT_REQUESTS, REQUESTS_A_USER * users)
    is_sized = (args.input_tokens or args.output_tokens) and not args.workload
    varies = users and is_sized and args.length_ratio is None and not (args.trace or args.prompts)
    if varies:
        args.length_ratio = PUBLISHED_LENGTH_RATIO
    workload = workload_flags.build(args, default_workload="chat", default_requests=count)
    requests = shaping.cut_to_context(workload.requests, fleet.context_tokens)
    notes = [*fleet.assumed, *fleet.bases, *workload.assumed]
    if varies:
        notes.append(
            f"As in published runs, each length is {PUBLISHED_LENGTH_RATIO:.0%} to 100% of the one "
            "given. For equal lengths, pass --length-ratio 1."
        )
    if cut := sum(new is not old for new, old in zip(requests, workload.requests, strict=True)):
        notes.append(f"{cut:,} prompts were cut to fit a context of {fleet.context_tokens:,}.")
    requests = _of_tenants(requests, config, notes)
    models = (machine.profile.model for machine in fleet.setup.machines)
    facts = simulation.fleet_facts(fleet) | report.facts_from(args)
    if args.concurrency:
        facts["routing"] = _name(fleet)
    header: dict[str, Any] = {
        "basis": Basis.SIMULATED,
        "target": args.config.name,
        "model": next((model.name for model in models if model), ""),
        "workload": workload.name,
        "seed": args.seed,
        "limits": limits,
        "notes": notes,
        "setup": setup.record_setup(facts, host=False),
    }
    scenario = scenario_for(requests, bool(args.trace))
    cost = Cost(fleet.watts, fleet.dollars_per_hour)
    settings = RunSettings(scenario, requests, limits, args.duration, args.seed, cost=cost)
    own = {it.name: simulation.limits_of(targets_of(it, config.targets)) for it in config.tenants}
    settings = dataclasses.replace(
        settings, precision=SIMULATED_PRECISION, count_all=args.count_all, tenant_limits=own
    )
    result: Result
    if args.concurrency:
        trials = {
            f"concurrency {users}": _point(fleet, settings, users, args.requests)
            for users in args.concurrency
        }
        warnings = merged_warnings({step: trial.warnings for step, trial in trials.items()})
        result = Sweep(**header, points=[t.point for t in trials.values()], warnings=warnings)
    else:
        trials = {_name(each): _run_one(each, settings, args) for each in fleets}
        result = SimulationResult(
            **header,
            scenario="goodput search" if args.goodput else "replay",
            runs=[simulation.policy_run(f, trials[_name(f)], args.goodput) for f in fleets],
            warnings=merged_warnings({step: trial.warnings for step, trial in trials.items()}),
        )
    report.deliver(result, args, out)
    return 0


def _of_tenants(requests: list[Request], config: Settings, notes: list[str]) -> list[Request]:
    """A request that names no tenant is the default one's, as it would be at a gateway."""
    named = {request.tenant for request in requests}
    known = {"", DEFAULT_TENANT, *(tenant.name for tenant in config.tenants)}
    if unknown := sorted(named - known):
        notes.append(f"Tenants that the fleet file lacks have a weight of 1: {listed(unknown)}.")
    if "" not in named or (len(named) == 1 and not config.tenants):
        return requests
    return [
        request if request.tenant else replace(request, tenant=DEFAULT_TENANT)
        for request in requests
    ]


def _fleets(settings: Settings, args: argparse.Namespace) -> list[SimulatedFleet]:
    """The same machines, under each policy and placement that is asked for."""
    try:
        for policy in args.policy or [settings.policy]:
            check_routing(Settings(policy=policy, targets=settings.targets))
    except BadSetting as error:
        raise UsageError(f"{error}.") from None
    fleet = build_fleet(settings, args.profile, args.model, args.config.parent)
    setup = dataclasses.replace(
        fleet.setup,
        gateways=args.gateways,
        link_seconds=args.link_ms / 1000,
        handover_at=args.handover_at,
        seed=args.seed,
        crossing_gbit_per_s=dict(args.crossing),
    )
    for label in setup.crossing_gbit_per_s:
        if not any(label in machine.topology for machine in setup.machines):
            raise UsageError(f"--crossing names {label!r}, which no worker's `topology` has.")
    by_policy = [
        dataclasses.replace(setup, policy=name, prefill_policy=None, decode_policy=None)
        for name in dict.fromkeys(args.policy)
    ]
    return [
        dataclasses.replace(fleet, setup=dataclasses.replace(each, placement=mode))
        for each in by_policy or [setup]
        for mode in dict.fromkeys(args.placement or [setup.placement])
    ]


def _check(args: argparse.Namespace, arrangements: int, limits: LatencyLimits) -> None:
    if args.goodput and limits == LatencyLimits():
        raise UsageError("--goodput needs --ttft-seconds, --tpot-seconds or the file's `targets`.")
    if args.handover_at and args.gateways < 2:
        raise UsageError("--handover-at needs --gateways 2 or more.")
    if args.goodput and args.rate:
        raise UsageError("--goodput searches for the rate. Leave out --rate.")
    if args.concurrency and (args.goodput or args.rate or args.duration):
        raise UsageError("--concurrency sets the pace. Leave out --goodput, --rate and --duration.")
    if args.concurrency and arrangements > 1:
        raise UsageError(
            "--concurrency takes one policy and one placement. "
            "Run each with --out, and use `pdrouter bench compare`."
        )


def _point(fleet: SimulatedFleet, settings: RunSettings, users: int, count: int | None) -> Trial:
    if settings.count_all:
        count = count or REQUESTS_A_USER * users
        requests = shaping.at_rate(settings.requests, 1.0, count + len(settings.requests))[:count]
        settings = dataclasses.replace(settings, requests=requests)
    settings = dataclasses.replace(settings, until_steady=not settings.count_all)
    return at_concurrency(Simulated(fleet.setup), settings, users)


def _run_one(fleet: SimulatedFleet, settings: RunSettings, args: argparse.Namespace) -> Trial:
    if args.goodput:
        settings = dataclasses.replace(settings, until_steady=not args.duration)
        return simulation.goodput(fleet.setup, settings, step=_name(fleet))
    if not args.duration and max(request.at for request in settings.requests) > MAX_SECONDS:
        raise UsageError("the workload lasts over a week. Raise --rate, or lower --requests.")
    own = shaping.rate_of(settings.requests)
    if args.duration or not (args.trace or args.prompts or args.requests or args.count_all):
        rate = args.rate or own
        if rate is None:
            raise UsageError("these requests all start at once, so --duration needs a --rate.")
        scenario_flags.check_size(rate, args.duration)
        settings = dataclasses.replace(settings, until_steady=not args.duration)
        return attempt(Simulated(fleet.setup), settings, rate)
    once = dataclasses.replace(settings, scenario=Scenario.REPLAY)
    trial = attempt(Simulated(fleet.setup), once, None)
    return replace(trial, point=replace(trial.point, rate=own))


def _name(fleet: SimulatedFleet) -> str:
    return f"{fleet.setup.policy}, {fleet.setup.placement}"


def _words(text: str) -> list[str]:
    return [policy_name(word) for word in text.split(",")]


def _modes(text: str) -> list[Mode]:
    try:
        return list(map(Mode, _words(text)))
    except ValueError:
        raise argparse.ArgumentTypeError(f"choose from: {', '.join(Mode)}") from None


def _counts(text: str) -> list[int]:
    return sorted(set(map(bounded(int, 1, MAX_CONCURRENCY), _words(text))))


def _crossing(text: str) -> tuple[str, float]:
    label, equals, speed = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write LABEL=GBIT, such as zone=25")
    return label.strip().lower(), positive_float(speed)
