"""The flags that say what vs-sum runs on."""

import argparse
from pathlib import Path

from pdrouter.cli.arguments import bounded, positive_int
from pdrouter.cli.bench import session
from pdrouter.errors import UsageError
from pdrouter.measure.vs_sum import fleets
from pdrouter.measure.vs_sum.arms import TOGETHER
from pdrouter.measure.vs_sum.fleets import PoolsUnderTest

MAX_POOLS = 8


def shares(text: str) -> list[float]:
    return list(map(bounded(float, 0.001, 0.999), text.replace(",", " ").split() or [text]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the pools", "With none of these, built-in workers run here.")
    source = group.add_mutually_exclusive_group()
    source.add_argument("--config", type=Path, metavar="FILE", help="a fleet, with all its pools")
    source.add_argument(
        "--arm",
        nargs=2,
        action="append",
        metavar=("POOL/PLACEMENT", "URL_OR_FILE"),
        help=f"one arm of a live fleet, such as h200/whole or {TOGETHER}/split; repeat it",
    )
    source.add_argument("--emulate", nargs="+", metavar="PROFILE", help="one for each pool")
    add = group.add_argument
    add(
        "--simulate", nargs="*", metavar="PROFILE", help="one for each pool; none with a fleet file"
    )
    add("--pools", type=positive_int, metavar="N", help="of built-in workers (default: 2)")
    add("--workers", type=positive_int, metavar="N", help="in each pool that this command makes")
    add("--model", help="to load, to simulate, or to ask a live fleet for")
    add(
        "--worker-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="for built-in workers, as in --worker-flag=--kv-dtype=bf16",
    )
    add(
        "--alone-prefill",
        type=shares,
        metavar="SHARE,...",
        help="how much of a pool prefills when it splits alone (default: 0.5; simulated, three)",
    )
    for flag, when in (("--set-up", "before"), ("--take-down", "after")):
        text = f"a shell command to run {when} the arms that match, such as 'h200/*'"
        add(flag, nargs=2, action="append", default=[], metavar=("ARM", "COMMAND"), help=text)
    add(
        "--command-timeout",
        type=session.seconds,
        default=1800.0,
        metavar="S",
        help="for each command, and for an arm to come up after one (default: %(default)g)",
    )


def fleet_from(args: argparse.Namespace) -> PoolsUnderTest:
    _check(args)
    alone = args.alone_prefill or [0.5]
    if args.arm:
        fleet = fleets.named(args.arm, args.simulate is not None, args.model)
    elif args.simulate is not None:
        alone = args.alone_prefill or [0.25, 0.5, 0.75]
        fleet = fleets.simulated(args.config or args.simulate, args.workers or 4, args.model, alone)
    elif args.config:
        fleet = fleets.live(args.config, alone)
    else:
        profiles, size = args.emulate or (), args.workers or (2 if args.emulate else 1)
        fleet = fleets.local(profiles, args.pools or 2, size, args.model, args.worker_flag, alone)
    fleet.add_commands(args.set_up, args.take_down)
    return fleet


def _check(args: argparse.Namespace) -> None:
    has_file, simulates = args.config or args.arm, args.simulate is not None
    for wrong, message in (
        (simulates and args.emulate, "choose one of --simulate and --emulate"),
        (args.simulate and has_file, "with a fleet file, --simulate takes no profiles"),
        (args.simulate == [] and not has_file, "--simulate needs profiles, --config or --arm"),
        (simulates and (args.set_up or args.take_down), "a simulation runs no commands"),
        (has_file and args.workers, "--workers is for pools that this command makes"),
        ((has_file or simulates or args.emulate) and args.pools, "--pools is for a real model"),
        ((has_file or simulates) and args.worker_flag, "--worker-flag is for built-in workers"),
        (
            (args.pools or len(args.simulate or args.emulate or ())) > MAX_POOLS,
            f"this command makes at most {MAX_POOLS} pools",
        ),
    ):
        if wrong:
            raise UsageError(f"{message}.")
