"""`pdrouter simulate`."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pdrouter.cli import target_flags, workload_flags
from pdrouter.cli.arguments import bounded, positive_float
from pdrouter.cli.bench import report
from pdrouter.config import fleet_file
from pdrouter.config.routing import check_routing
from pdrouter.config.settings import BadSetting, Settings
from pdrouter.errors import UsageError
from pdrouter.measure.results import setup
from pdrouter.measure.results.schema import (
    Basis,
    LatencyLimits,
    PolicyRun,
    Result,
    SimulationResult,
    Sweep,
)
from pdrouter.measure.scenarios import simulation
from pdrouter.routing.build import policy_name
from pdrouter.routing.types import Mode
from pdrouter.simulate.fleet import SimulatedFleet, build_fleet
from pdrouter.simulate.goodput import SESSION_SECONDS
from pdrouter.workloads import shaping
from pdrouter.workloads.request import Request

SEARCH_SECONDS = 120.0
MAX_CONCURRENCY = 65_536
UNSETTLED = (
    "The load was still building when the run ended, so goodput is too high. Raise --duration."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the fleet").add_argument
    add("--config", type=Path, required=True, metavar="FILE", help="a YAML fleet file")
    add("--profile", metavar="P", help="the hardware of a pool that names none, such as h200")
    add("--model", metavar="M", help="for a profile that names only an accelerator")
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
    target_flags.add_arguments(parser)
    workload_flags.add_arguments(parser)
    add = parser.add_argument_group("the run").add_argument
    add("--goodput", action="store_true", help="search for the highest rate inside the targets")
    add("--concurrency", type=_counts, metavar="N[,N...]", help="sweep these, in a closed loop")
    add(
        "--duration",
        type=positive_float,
        metavar="S",
        help=f"repeat the workload up to this long; for --goodput, {SEARCH_SECONDS:g}, "
        f"or {SESSION_SECONDS:g} with sessions",
    )
    add(
        "--count-all",
        action="store_true",
        help="count the ramp and the drain too; with --concurrency N, send 10 x N or --requests",
    )
    report.add_result_arguments(parser, cost=False)


def run(args: argparse.Namespace) -> int:
    out = report.folder_from(args)
    fleets = _fleets(args)
    fleet = fleets[0]
    limits = simulation.limits_of(fleet.setup.targets)
    _check(args, len(fleets), limits)
    workload = workload_flags.build(args, default_workload="chat")
    requests = shaping.cut_to_context(workload.requests, fleet.context_tokens)
    notes = [*fleet.assumed, *workload.assumed]
    if cut := sum(new is not old for new, old in zip(requests, workload.requests, strict=True)):
        notes.append(f"{cut:,} prompts were cut to fit a context of {fleet.context_tokens:,}.")
    models = (machine.profile.model for machine in fleet.setup.machines)
    facts = simulation.fleet_facts(fleet) | report.facts_from(args)
    if args.concurrency:
        facts["routing"] = f"{fleet.setup.policy}, {fleet.setup.placement}"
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
    result: Result
    if args.concurrency:
        points = [
            simulation.counting_all(fleet, requests, users, args.requests)
            if args.count_all
            else simulation.at_concurrency(fleet, requests, users)
            for users in args.concurrency
        ]
        result = Sweep(**header, points=points)
    else:
        runs = [_run_one(each, requests, args) for each in fleets]
        scenario = "goodput search" if args.goodput else "replay"
        unsettled = any(r.goodput_per_s and not simulation.is_settled(r.point) for r in runs)
        warnings = [UNSETTLED] if unsettled else []
        result = SimulationResult(**header, scenario=scenario, runs=runs, warnings=warnings)
    report.deliver(result, args, out)
    return 0


def _fleets(args: argparse.Namespace) -> list[SimulatedFleet]:
    """The same machines, under each policy and placement that is asked for."""
    settings = fleet_file.load(args.config)
    settings = replace(settings, targets=target_flags.laid_over(settings.targets, args))
    try:
        for policy in args.policy or [settings.policy]:
            check_routing(Settings(policy=policy, targets=settings.targets))
    except BadSetting as error:
        raise UsageError(f"{error}.") from None
    fleet = build_fleet(settings, args.profile, args.model, args.config.parent)
    setup = dataclasses.replace(
        fleet.setup, gateways=args.gateways, seed=args.seed, crossing_gbit_per_s=dict(args.crossing)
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
    if args.goodput and args.rate:
        raise UsageError("--goodput searches for the rate. Leave out --rate.")
    if args.concurrency and (args.goodput or args.rate or args.duration):
        raise UsageError("--concurrency sets the pace. Leave out --goodput, --rate and --duration.")
    if args.concurrency and arrangements > 1:
        raise UsageError(
            "--concurrency takes one policy and one placement. "
            "Run each with --out, and use `pdrouter bench compare`."
        )


def _run_one(
    fleet: SimulatedFleet, requests: Sequence[Request], args: argparse.Namespace
) -> PolicyRun:
    def show(rate: float) -> None:
        name = f"{fleet.setup.policy}, {fleet.setup.placement}"
        print(f"{name}: trying {rate:,.2f} requests/s", file=sys.stderr)

    if args.goodput:
        has_sessions = any(request.follows is not None for request in requests)
        usual = SESSION_SECONDS if has_sessions else SEARCH_SECONDS
        return simulation.search(fleet, requests, args.duration or usual, show)
    if args.duration:
        rate = args.rate or shaping.rate_of(requests)
        if rate is None:
            raise UsageError("these requests all start at once, so --duration needs a --rate.")
        requests = shaping.at_rate(requests, rate, args.duration)
    return simulation.replay(fleet, requests)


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
