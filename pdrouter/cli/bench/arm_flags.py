"""The flags that say what vs-sum runs on, and the arms that they make."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from string import ascii_lowercase

from msgspec import structs

from pdrouter.cli.arguments import positive_float, positive_int
from pdrouter.cli.bench import session
from pdrouter.config import fleet_file
from pdrouter.config.settings import PoolSettings, Settings
from pdrouter.config.simulated import Simulated
from pdrouter.config.workers import members_of
from pdrouter.errors import UsageError
from pdrouter.hardware.files import load_profile
from pdrouter.measure.client.endpoint import checked_url
from pdrouter.measure.results.schema import Basis, Cost
from pdrouter.measure.vs_sum import arms
from pdrouter.measure.vs_sum.arms import TOGETHER, Arm
from pdrouter.measure.vs_sum.local_pools import LocalPools
from pdrouter.routing.types import Mode
from pdrouter.simulate.fleet import SimulatedFleet, build_fleet
from pdrouter.worker.settings import DEFAULT_MODEL

MAX_POOLS = 8
MAX_LOCAL_WORKERS = 64
LOCAL_BATCH = 8  # A short run fills this, so that a pool is as full together as it is alone.
ARM_NAME = re.compile(r"([\w.+-]{1,64})/([\w.+-]{1,64})")


@dataclass
class Fleet:
    basis: Basis
    target: str
    arms: Sequence[Arm]
    workers: int = 0  # Where known.
    facts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    local: LocalPools | None = None
    simulated: Sequence[SimulatedFleet] = ()


def shares(text: str) -> list[float]:
    values = [positive_float(word) for word in text.replace(",", " ").split()]
    if not values or max(values) >= 1:
        raise argparse.ArgumentTypeError("give shares between 0 and 1, such as 0.25,0.5")
    return values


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


def fleet_from(args: argparse.Namespace) -> Fleet:
    _check(args)
    if args.arm:
        fleet = _named(args)
    elif args.simulate is not None:
        fleet = _simulated(args)
    elif args.config:
        settings = fleet_file.load(args.config)
        derived = arms.of_settings(settings, args.alone_prefill or [0.5])
        workers = len(list(members_of(settings)))
        fleet = Fleet(Basis.LIVE, args.config.name, derived, workers, _facts(settings))
    else:
        fleet = _local(args)
    for pattern, _ in (*args.set_up, *args.take_down):
        if not any(fnmatchcase(arm.name, pattern) for arm in fleet.arms):
            names = ", ".join(arm.name for arm in fleet.arms)
            raise UsageError(f"no arm matches {pattern!r}. The arms are {names}.")
    fleet.arms = [
        replace(arm, set_up=_for(arm, args.set_up), take_down=_for(arm, args.take_down))
        for arm in fleet.arms
    ]
    return fleet


def _facts(settings: Settings) -> dict[str, str]:
    facts = {"policy": settings.policy}
    for pool in settings.pools:
        entries = [entry for owner, entry in members_of(settings) if owner is pool]
        labels = sorted({f"{k}={v}" for entry in entries for k, v in entry.topology.items()})
        engine = f"{len(entries)} x {pool.engine} with {pool.connector}"
        facts[f"pool {pool.name}"] = ", ".join([engine, *labels])
    return facts


def _for(arm: Arm, commands: Sequence[Sequence[str]]) -> list[str]:
    return [command for pattern, command in commands if fnmatchcase(arm.name, pattern)]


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


def _pool_names(profiles: Sequence[str]) -> list[str]:
    names = [re.sub(r"[^\w.+-]", "-", Path(text.partition(":")[0]).stem)[:60] for text in profiles]
    return [
        name if names.count(name) == 1 else f"{name}-{letter}"
        for name, letter in zip(names, ascii_lowercase, strict=False)
    ]


def _local(args: argparse.Namespace) -> Fleet:
    size = args.workers or (2 if args.emulate else 1)
    common = [f"--model={args.model or DEFAULT_MODEL}"]
    if args.emulate:
        for profile in args.emulate:
            load_profile(profile)  # A wrong name is refused before anything starts.
        named = zip(_pool_names(args.emulate), args.emulate, strict=True)
        flags = {name: [f"--emulate={profile}"] for name, profile in named}
        common = common if args.model else []
    else:
        names = ascii_lowercase[: args.pools or 2]
        flags = {name: ["--device=cpu", f"--max-num-seqs={LOCAL_BATCH}"] for name in names}
    if size * len(flags) > MAX_LOCAL_WORKERS:
        raise UsageError(f"at most {MAX_LOCAL_WORKERS} workers run here. Lower --workers.")
    flags = {name: [*common, *own, *args.worker_flag] for name, own in flags.items()}
    local = LocalPools(flags, size, pinned=not args.emulate)
    notes = ["The gateway and the load generator run on the same machine, and are not pinned."]
    if local.second_processes:
        notes.append("A pool of one worker splits alone with a second process on the same cores.")
    if local.shares_cores:
        notes.append("The pools have no cores of their own here, so they slow each other down.")
    return Fleet(
        Basis.EMULATED if args.emulate else Basis.LOCAL,
        f"{len(flags)} pools on this machine",
        arms.of_settings(local.settings, args.alone_prefill or [0.5], local.second_processes),
        size * len(flags),
        local.facts,
        notes,
        local,
    )


def _simulated(args: argparse.Namespace) -> Fleet:
    if args.config:
        settings, folder = fleet_file.load(args.config), args.config.parent
    else:
        named = zip(_pool_names(args.simulate), args.simulate, strict=True)
        pools = [
            PoolSettings(name, simulated=Simulated(profile, args.workers or 4))
            for name, profile in named
        ]
        settings, folder = Settings(pools=pools), Path()
    fleet = build_fleet(settings, model=args.model, folder=folder)
    return Fleet(
        Basis.SIMULATED,
        args.config.name if args.config else " and ".join(args.simulate),
        arms.of_simulation(fleet, args.alone_prefill or [0.25, 0.5, 0.75]),
        len(fleet.setup.machines),
        {
            f"pool {pool.name}": f"{len(pool.machines)} x {pool.machines[0].profile.name}"
            for pool in fleet.pools
        },
        list(fleet.assumed),
        simulated=[fleet],
    )


def _named(args: argparse.Namespace) -> Fleet:
    found: dict[str, Arm] = {}
    simulated = []
    for name, where in args.arm:
        if not (match := ARM_NAME.fullmatch(name)):
            raise UsageError(f"{name!r} is not POOL/PLACEMENT, such as h200/whole.")
        pool = TOGETHER if match[1].lower() == TOGETHER else match[1]
        arm = _arm(pool, match[2].lower(), where)
        if arm.name in found:
            raise UsageError(f"two arms are named {arm.name}.")
        if args.simulate is not None:
            if not isinstance(arm.target, Settings):
                raise UsageError(f"{arm.name}: a URL cannot be simulated. Give a fleet file.")
            fleet = build_fleet(arm.target, model=args.model, folder=Path(where).parent)
            arm = replace(arm, target=fleet.setup, cost=Cost(fleet.watts, fleet.dollars_per_hour))
            simulated.append(fleet)
        found[arm.name] = arm
    pools = {arm.pool for arm in found.values()}
    if TOGETHER not in pools or len(pools) < 3:
        raise UsageError(f"name an arm for each of two pools or more, and one {TOGETHER}/... arm.")
    return Fleet(
        Basis.SIMULATED if simulated else Basis.LIVE,
        f"{len(found)} named arms",
        list(found.values()),
        max((len(fleet.setup.machines) for fleet in simulated), default=0),
        notes=list(dict.fromkeys(note for fleet in simulated for note in fleet.assumed)),
        simulated=simulated,
    )


def _arm(pool: str, placement: str, where: str) -> Arm:
    if re.search(r"://|^[^/]*:\d+(/|$)", where):
        url = checked_url(where)
        return Arm(pool, placement, url, url)
    settings = fleet_file.load(Path(where))
    if placement in list(Mode):  # So that one file serves several arms.
        settings = structs.replace(settings, placement=Mode(placement))
    return Arm(pool, placement, settings, Path(where).name)
