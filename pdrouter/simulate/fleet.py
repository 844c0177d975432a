"""From a fleet file's settings to the machines of a simulation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

from pdrouter.config.settings import PoolSettings, Settings, WorkerEntry
from pdrouter.config.simulated import MAX_WORKERS, Simulated
from pdrouter.config.tenants import specs_of
from pdrouter.config.workers import members_of
from pdrouter.errors import UsageError
from pdrouter.hardware import files
from pdrouter.hardware.profile import Profile
from pdrouter.simulate.setup import Machine, Setup

DEFAULT_ACCELERATOR = "h200"
LINK_EFFICIENCY = 0.8  # The share of a link's rated speed that carries KV.
BASES = {
    "assumed": "assumed",
    "datasheet": "made from a datasheet",
    "derived": "derived from a sibling's fit",
    "fitted": "fitted to measured runs",
    "measured": "measured",
}


@dataclass(frozen=True)
class SimulatedPool:
    name: str
    machines: Sequence[Machine]
    watts: float | None  # These two are for the whole pool, where known.
    dollars_per_hour: float | None


@dataclass(frozen=True)
class SimulatedFleet:
    setup: Setup
    pools: Sequence[SimulatedPool]
    assumed: Sequence[str]  # What the settings left open, as sentences.

    @property
    def context_tokens(self) -> int:
        """The longest prompt and answer that every worker can hold."""
        return min(min(m.profile.context_tokens, m.longest_tokens) for m in self.setup.machines)

    @property
    def bases(self) -> list[str]:
        """What each profile rests on, and how far off it may be, as sentences."""
        return list(dict.fromkeys(_basis(pool.machines[0].profile) for pool in self.pools))

    @property
    def watts(self) -> float | None:
        return _total([pool.watts for pool in self.pools])

    @property
    def dollars_per_hour(self) -> float | None:
        return _total([pool.dollars_per_hour for pool in self.pools])


def build_fleet(
    settings: Settings, profile: str | None = None, model: str | None = None, folder: Path = Path()
) -> SimulatedFleet:
    """`profile` is for pools that name none, and `model` for a profile that is an accelerator.

    A profile file is looked for in `folder` first. Raises UsageError.
    """
    if not settings.pools:
        raise UsageError("the fleet has no pools to simulate. List some under `pools`.")
    pools, assumed = [], []
    members = list(members_of(settings))
    for pool in settings.pools:
        named = pool.simulated.profile if pool.simulated else None
        guess, why = _guess_profile(pool.name, profile)
        try:
            loaded = _load(named or guess, model, folder, pool.engine)
        except UsageError as error:
            raise UsageError(f"pool {pool.name!r}: {error}") from None
        if not named:
            assumed.append(f"Pool {pool.name} names no profile, so it runs {loaded.name} ({why}).")
        if model and loaded.model != files.load_model(model):
            assumed.append(f"Pool {pool.name} keeps the model of its profile, {loaded.name}.")
        entries = [entry for owner, entry in members if owner is pool]
        pools.append(_pool(pool, entries, loaded))
        if sum(len(each.machines) for each in pools) > MAX_WORKERS:
            raise UsageError(f"a simulation takes at most {MAX_WORKERS:,} workers.")
    machines = [machine for pool in pools for machine in pool.machines]
    if len({machine.name for machine in machines}) < len(machines):
        raise UsageError("two simulated workers have the same name. Rename a pool or a worker.")
    if len(models := {m.profile.model.name for m in machines if m.profile.model}) > 1:
        listed = " and ".join(sorted(models))
        raise UsageError(f"a simulated fleet serves one model, and its profiles name {listed}.")
    setup = Setup(
        machines,
        policy=settings.policy,
        prefill_policy=settings.prefill_policy,
        decode_policy=settings.decode_policy,
        placement=settings.placement,
        targets=settings.targets,
        limits=settings.limits,
        tenants=specs_of(settings),
        kv_events=all(pool.kv_events for pool in settings.pools),
    )
    return SimulatedFleet(setup, pools, assumed)


def _basis(profile: Profile) -> str:
    error = "Its error is not known."
    if profile.error:
        error = (
            f"On published runs left out of the fit, such profiles' TPOT was off by "
            f"{profile.error.median:.0%} at the median and {profile.error.p95:.0%} at the 95th "
            "percentile."
        )
    return f"The profile {profile.name} is {BASES[profile.basis]}. {error}"


def _guess_profile(pool_name: str, given: str | None) -> tuple[str, str]:
    if given:
        return given, "from --profile"
    for name in files.built_in_names(files.ACCELERATORS):
        # A name may leave off the last letter, as in mi350, or the part number, as in xeon.
        stem = name.partition("-")[0].removesuffix("x")
        if re.search(rf"(?<![a-z]){re.escape(stem)}(?!\d)", pool_name.lower()):
            return name, "from the pool's name"
    return DEFAULT_ACCELERATOR, "the default; set `simulated.profile` or --profile"


def _load(name: str, model: str | None, folder: Path, engine: str) -> Profile:
    if name.lower() in files.built_in_names(files.ACCELERATORS):
        return _narrowest(name, model or files.DEFAULT_MODEL, engine)
    try:
        beside = (folder / name).is_file()
    except OSError:
        beside = False
    return files.load_profile(str(folder / name) if beside else name, engine)


def _narrowest(accelerator: str, model: str, engine: str) -> Profile:
    """On the fewest accelerators that hold the model and one full context."""
    chip, shape = files.load_accelerator(accelerator), files.load_model(model)
    for gpus in (1, 2, 4, 8, 16):
        try:
            profile = files.compose(chip, shape, gpus, engine)
        except ValueError:
            continue
        if Machine("", profile).longest_tokens >= profile.context_tokens:
            return profile
    raise UsageError(f"{shape.name} does not fit on 16 of {chip.name}.")


def _pool(pool: PoolSettings, entries: Sequence[WorkerEntry], profile: Profile) -> SimulatedPool:
    stated = pool.simulated or Simulated()
    ranks = max(1, pool.data_parallel_size // profile.data_parallel)  # A profile may cover several.
    count = stated.workers or len(entries) * ranks
    if not count:
        raise UsageError(
            f"pool {pool.name!r} has no workers. List some, or set `simulated.workers`."
        )
    covered = pool.data_parallel_size // ranks
    usual = Machine("", profile, max_inflight=pool.max_inflight * covered)
    if pool.kv:
        usual = replace(usual, kv=pool.kv.claim)
    chip = profile.accelerator
    rated = chip.network_gbit_per_s * profile.gpus * LINK_EFFICIENCY if chip else None
    usual = replace(
        usual,
        link_gbit_per_s=stated.link_gbit_per_s or rated or usual.link_gbit_per_s,
        max_running=stated.max_running or usual.max_running,
        prefill_budget=stated.prefill_budget or usual.prefill_budget,
        samples_with_prefill=stated.samples_with_prefill,
    )
    # Workers beyond those listed take their roles and labels in turn.
    listed = [entry for entry in entries or [WorkerEntry("")] for _ in range(ranks)]
    named = ranks == 1 and count == len(entries)
    machines = [
        replace(
            usual,
            name=(named and entry.name) or f"{pool.name}-{index}",
            role=entry.role or pool.role,
            topology=stated.topology | entry.topology,
        )
        for index, entry in enumerate(islice(cycle(listed), min(count, MAX_WORKERS + 1)))
    ]
    watts, price = stated.watts or profile.watts, stated.dollars_per_hour
    return SimulatedPool(pool.name, machines, watts and watts * count, price and price * count)


def _total(amounts: Sequence[float | None]) -> float | None:
    return None if None in amounts else sum(amount or 0.0 for amount in amounts)
