"""What the experiment runs on: workers that it starts, the simulator, or a live fleet."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from string import ascii_lowercase

from msgspec import structs

from pdrouter.config import fleet_file
from pdrouter.config.settings import PoolSettings, Settings, Targets
from pdrouter.config.simulated import Simulated
from pdrouter.config.workers import members_of
from pdrouter.errors import UsageError
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile
from pdrouter.measure.client.endpoint import checked_url
from pdrouter.measure.results.profiles import record_of
from pdrouter.measure.results.schema import Basis, Cost, ProfileRecord
from pdrouter.measure.vs_sum import arms
from pdrouter.measure.vs_sum.arms import TOGETHER, Arm
from pdrouter.measure.vs_sum.local_pools import LocalPools
from pdrouter.routing.types import Mode
from pdrouter.simulate.fleet import SimulatedFleet, build_fleet
from pdrouter.simulate.setup import Setup
from pdrouter.worker.settings import DEFAULT_MODEL

MAX_LOCAL_WORKERS = 64
LOCAL_BATCH = 8  # A short run fills this, so that a pool is as full together as it is alone.
ARM_NAME = re.compile(r"([\w.+-]{1,64})/([\w.+-]{1,64})")

Pairs = Sequence[Sequence[str]]  # An arm's name or pattern, and a value for it.


@dataclass
class PoolsUnderTest:
    basis: Basis
    target: str
    arms: Sequence[Arm]
    workers: int = 0  # Where known.
    facts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    local: LocalPools | None = None
    simulated: Sequence[SimulatedFleet] = ()
    emulated: dict[str, Profile] = field(default_factory=dict)  # By pool.
    targets: Targets = field(default_factory=Targets)  # The fleet file's.

    @property
    def identity(self) -> object:
        """What must be the same to resume. Local workers have new ports and keys each time."""
        return (self.facts, self.emulated) if self.local else [arm.target for arm in self.arms]

    @property
    def profiles(self) -> list[ProfileRecord]:
        simulated = {
            arm.pool: arm.target.machines[0].profile
            for arm in self.arms
            if isinstance(arm.target, Setup) and arm.pool != TOGETHER
        }
        return [record_of(*each) for each in (self.emulated | simulated).items()]

    @property
    def simulated_model(self) -> str:
        machines = (machine for each in self.simulated for machine in each.setup.machines)
        return ", ".join(sorted({m.profile.model.name for m in machines if m.profile.model}))

    def add_commands(self, set_up: Pairs, take_down: Pairs) -> None:
        for pattern, _ in (*set_up, *take_down):
            if not any(fnmatchcase(arm.name, pattern) for arm in self.arms):
                names = ", ".join(arm.name for arm in self.arms)
                raise UsageError(f"no arm matches {pattern!r}. The arms are {names}.")
        self.arms = [
            replace(arm, set_up=_for(arm, set_up), take_down=_for(arm, take_down))
            for arm in self.arms
        ]


def _for(arm: Arm, commands: Pairs) -> list[str]:
    return [command for pattern, command in commands if fnmatchcase(arm.name, pattern)]


def live(config: Path, prefill_shares: Sequence[float]) -> PoolsUnderTest:
    settings = fleet_file.load(config)
    members, facts = list(members_of(settings)), {"policy": settings.policy}
    for pool in settings.pools:
        entries = [entry for owner, entry in members if owner is pool]
        labels = sorted({f"{k}={v}" for entry in entries for k, v in entry.topology.items()})
        engine = f"{len(entries)} x {pool.engine} with {pool.connector}"
        facts[f"pool {pool.name}"] = ", ".join([engine, *labels])
    derived = arms.of_settings(settings, prefill_shares)
    return PoolsUnderTest(
        Basis.LIVE, config.name, derived, len(members), facts, targets=settings.targets
    )


def local(
    profiles: Sequence[str],
    pools: int,
    size: int,
    model: str | None,
    worker_flags: Sequence[str],
    prefill_shares: Sequence[float],
) -> PoolsUnderTest:
    """An emulated pool for each profile, or else so many `pools` that run the model."""
    loaded = {name: load_profile(profile) for name, profile in _by_pool(profiles).items()}
    common = [f"--model={model or DEFAULT_MODEL}"] if model or not profiles else []
    if profiles:
        flags = {name: [f"--emulate={profile}"] for name, profile in _by_pool(profiles).items()}
    else:
        on_cpu = ["--device=cpu", f"--max-num-seqs={LOCAL_BATCH}"]
        flags = dict.fromkeys(ascii_lowercase[:pools], on_cpu)
    if size * len(flags) > MAX_LOCAL_WORKERS:
        raise UsageError(f"at most {MAX_LOCAL_WORKERS} workers run here. Lower --workers.")
    flags = {name: [*common, *own, *worker_flags] for name, own in flags.items()}
    here = LocalPools(flags, size, pinned=not profiles)
    notes = ["The gateway and the load generator run on the same machine, and are not pinned."]
    if here.second_processes:
        notes.append("A pool of one worker splits alone with a second process on the same cores.")
    if here.shares_cores:
        notes.append("The pools have no cores of their own here, so they slow each other down.")
    return PoolsUnderTest(
        Basis.EMULATED if profiles else Basis.LOCAL,
        f"{len(flags)} pools on this machine",
        arms.of_settings(here.settings, prefill_shares, here.second_processes),
        size * len(flags),
        here.facts,
        notes,
        here,
        emulated=loaded,
    )


def simulated(
    source: Path | Sequence[str], size: int, model: str | None, prefill_shares: Sequence[float]
) -> PoolsUnderTest:
    """From a fleet file, or with a pool of `size` workers for each profile."""
    if isinstance(source, Path):
        settings, folder, target = fleet_file.load(source), source.parent, source.name
    else:
        pools = [
            PoolSettings(name, simulated=Simulated(profile, size))
            for name, profile in _by_pool(source).items()
        ]
        settings, folder, target = Settings(pools=pools), Path(), " and ".join(source)
    fleet = build_fleet(settings, model=model, folder=folder)
    return PoolsUnderTest(
        Basis.SIMULATED,
        target,
        arms.of_simulation(fleet, arms.kinds_of(settings), prefill_shares),
        len(fleet.setup.machines),
        {
            f"pool {pool.name}": f"{len(pool.machines)} x {pool.machines[0].profile.name}"
            for pool in fleet.pools
        },
        list(fleet.assumed),
        simulated=[fleet],
        targets=settings.targets,
    )


def _by_pool(profiles: Sequence[str]) -> dict[str, str]:
    names = [re.sub(r"[^\w.+-]", "-", Path(text.partition(":")[0]).stem)[:60] for text in profiles]
    return {
        name if names.count(name) == 1 else f"{name}-{letter}": profile
        for name, letter, profile in zip(names, ascii_lowercase, profiles, strict=False)
    }


def named(given: Pairs, simulates: bool, model: str | None) -> PoolsUnderTest:
    """From each arm's name, and its URL or fleet file."""
    found: dict[str, Arm] = {}
    fleets = []
    for name, where in given:
        if not (match := ARM_NAME.fullmatch(name)):
            raise UsageError(f"{name!r} is not POOL/PLACEMENT, such as h200/whole.")
        pool = TOGETHER if match[1].lower() == TOGETHER else match[1]
        arm = _arm(pool, match[2].lower(), where)
        if arm.name in found:
            raise UsageError(f"two arms are named {arm.name}.")
        if simulates:
            if not isinstance(arm.target, Settings):
                raise UsageError(f"{arm.name}: a URL cannot be simulated. Give a fleet file.")
            fleet = build_fleet(arm.target, model=model, folder=Path(where).parent)
            arm = replace(arm, target=fleet.setup, cost=Cost(fleet.watts, fleet.dollars_per_hour))
            fleets.append(fleet)
        found[arm.name] = arm
    pools = {arm.pool for arm in found.values()}
    if TOGETHER not in pools or len(pools) < 3:
        raise UsageError(f"name an arm for each of two pools or more, and one {TOGETHER}/... arm.")
    return PoolsUnderTest(
        Basis.SIMULATED if fleets else Basis.LIVE,
        f"{len(found)} named arms",
        list(found.values()),
        max((len(fleet.setup.machines) for fleet in fleets), default=0),
        notes=list(dict.fromkeys(note for fleet in fleets for note in fleet.assumed)),
        simulated=fleets,
    )


def _arm(pool: str, placement: str, where: str) -> Arm:
    if re.search(r"://|^[^/]*:\d+(/|$)", where):
        url = checked_url(where)
        return Arm(pool, placement, url, url)
    settings = fleet_file.load(Path(where))
    if placement in list(Mode):  # So that one file serves several arms.
        settings = structs.replace(settings, placement=Mode(placement))
    return Arm(pool, placement, settings, Path(where).name)
