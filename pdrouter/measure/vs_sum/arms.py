"""The arms of the experiment, and those that follow from a fleet."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from kvtransfer.format import Fit, KvClaim, negotiate
from pdrouter.config.settings import Settings
from pdrouter.config.workers import check, members_of
from pdrouter.errors import UsageError
from pdrouter.measure.results.schema import Cost
from pdrouter.routing.types import Mode, Role
from pdrouter.simulate.fleet import SimulatedFleet
from pdrouter.simulate.setup import Machine, Setup

TOGETHER = "together"

# A URL, a fleet to put a gateway in front of, or a fleet to simulate.
Target = str | Settings | Setup
Roles = Mapping[int, Role]  # By a member's place in the fleet. The others take no part.


@dataclass(frozen=True)
class Arm:
    pool: str  # Or TOGETHER.
    placement: str
    target: Target = field(repr=False)  # Settings hold keys.
    layout: str = ""
    cost: Cost = field(default_factory=Cost)
    set_up: Sequence[str] = ()
    take_down: Sequence[str] = ()
    rate: float | None = None  # Where the planner has found its goodput.

    @property
    def name(self) -> str:
        return f"{self.pool}/{self.placement}"


class Member(NamedTuple):
    pool: str
    role: Role
    # A second process on a lone worker's cores, which lets that pool split by itself.
    is_second_process: bool = False
    width: str = ""  # Such as TP2.


def kinds_of(settings: Settings) -> dict[str, str]:
    """By pool. `h200-prefill` and `h200-decode`, as `plan` names them, are one kind, `h200`."""
    kinds = {pool.name: pool.name.removesuffix(f"-{pool.role}") for pool in settings.pools}
    return kinds if len(set(kinds.values())) > 1 else {name: name for name in kinds}


def derive(
    members: Sequence[Member],
    target: Callable[[Roles, Mode], Target],
    prefill_shares: Sequence[float],
    placement: Mode = Mode.SPLIT,
) -> list[Arm]:
    """Each pool alone, whole, split and auto, then all together. `placement` is the fleet's own."""
    pools = list(dict.fromkeys(member.pool for member in members))
    if len(pools) < 2:
        raise UsageError("vs-sum needs two pools or more, each with a worker.")
    if TOGETHER in pools:
        raise UsageError(f"vs-sum keeps the name {TOGETHER!r} for itself. Rename that pool.")
    plans = [(pool, *plan) for pool in pools for plan in _alone(members, pool, prefill_shares)]
    plans += [(TOGETHER, *plan) for plan in _together(members, pools, placement)]
    return [
        Arm(
            pool,
            label,
            target(roles, mode),
            layout_of(members[p]._replace(role=role) for p, role in roles.items()),
        )
        for pool, label, mode, roles in plans
    ]


def _alone(
    members: Sequence[Member], pool: str, prefill_shares: Sequence[float]
) -> Iterator[tuple[str, Mode, Roles]]:
    places = [place for place, member in enumerate(members) if member.pool == pool]
    own = {place: members[place].role for place in places}
    anyone = {place: Role.BOTH for place in places if not members[place].is_second_process}
    yield Mode.WHOLE, Mode.WHOLE, anyone
    if has_roles := {Role.PREFILL, Role.DECODE} <= set(own.values()):
        yield Mode.SPLIT, Mode.SPLIT, own
    if (size := len(places)) > 1:
        counts = sorted({min(size - 1, max(1, round(size * share))) for share in prefill_shares})
        for count in counts:
            sides = [Role.PREFILL] * count + [Role.DECODE] * (size - count)
            if Counter(sides) != Counter(own.values()):
                several = has_roles or len(counts) > 1
                label = f"split-{count}p{size - count}d" if several else Mode.SPLIT
                yield label, Mode.SPLIT, dict(zip(places, sides, strict=True))
    if len(anyone) > 1:
        yield Mode.AUTO, Mode.AUTO, anyone


def _together(
    members: Sequence[Member], pools: Sequence[str], placement: Mode
) -> Iterator[tuple[str, Mode, Roles]]:
    own = {
        place: member.role for place, member in enumerate(members) if not member.is_second_process
    }
    directions = {
        pool: {p: Role.PREFILL if members[p].pool == pool else Role.DECODE for p in own}
        for pool in pools
    }
    has_roles = len(set(own.values())) > 1
    first = own if has_roles else directions[pools[0]]
    yield Mode.SPLIT, Mode.SPLIT, first
    for pool, roles in directions.items():
        if roles != first:
            yield f"split-{pool}-prefills", Mode.SPLIT, roles
    for mode in (Mode.WHOLE, Mode.AUTO):
        yield mode, mode, dict.fromkeys(own, Role.BOTH)
    if has_roles and placement is Mode.AUTO:
        yield "auto-with-roles", Mode.AUTO, own


def layout_of(members: Iterable[Member]) -> str:
    counts = Counter((m.pool, m.width, "" if m.role is Role.BOTH else m.role) for m in members)
    return " + ".join(" ".join(filter(None, (str(n), *words))) for words, n in counts.items())


def member_of(pool: str, machine: Machine) -> Member:
    profile = machine.profile
    width = f"{'EP' if profile.expert_parallel else 'TP'}{profile.gpus}" if profile.gpus > 1 else ""
    return Member(pool, machine.role, width=width)


def of_settings(
    settings: Settings,
    prefill_shares: Sequence[float],
    second_processes: frozenset[str] = frozenset(),
) -> list[Arm]:
    """For running workers, which each arm gives other roles. `second_processes` are URLs."""
    for server in check(settings):
        if not server.dialect.abilities.whole_in_any_role:
            raise UsageError(
                f"the workers of pool {server.pool.name!r} cannot change roles while they run. "
                "Name each arm with --arm, and restart them in its --set-up."
            )
    entries = list(members_of(settings))

    def target(roles: Roles, mode: Mode) -> Settings:
        pools = []
        for pool in settings.pools:
            places = [place for place in roles if entries[place][0] is pool]
            if workers := [replace(entries[place][1], role=roles[place]) for place in places]:
                pools.append(replace(pool, workers=list(workers)))
        return replace(settings, pools=pools, placement=mode, kubernetes=None)

    kinds = kinds_of(settings)
    members = [
        Member(kinds[pool.name], entry.role or pool.role, entry.url in second_processes)
        for pool, entry in entries
    ]
    return derive(members, target, prefill_shares, settings.placement)


def of_simulation(
    fleet: SimulatedFleet, kinds: Mapping[str, str], prefill_shares: Sequence[float]
) -> list[Arm]:
    machines = [(kinds[pool.name], machine) for pool in fleet.pools for machine in pool.machines]

    def target(roles: Roles, mode: Mode) -> Setup:
        cast = [dataclasses.replace(machines[place][1], role=role) for place, role in roles.items()]
        return dataclasses.replace(fleet.setup, machines=cast, placement=mode)

    def cost(kind: str) -> Cost:
        pools = [pool for pool in fleet.pools if kind in (TOGETHER, kinds[pool.name])]
        part = dataclasses.replace(fleet, pools=pools)
        return Cost(part.watts, part.dollars_per_hour)

    members = [member_of(*each) for each in machines]
    arms = derive(members, target, prefill_shares, fleet.setup.placement)
    return [dataclasses.replace(arm, cost=cost(arm.pool)) for arm in arms if _can_run(arm.target)]


def _can_run(target: Target) -> bool:
    """A simulated fleet cannot split if no two of its workers agree on the format of their KV."""
    if not isinstance(target, Setup) or target.placement is not Mode.SPLIT:
        return True
    sources, sinks = (
        {each.kv or KvClaim() for each in target.machines if each.role is not other}
        for other in (Role.DECODE, Role.PREFILL)
    )
    return any(
        negotiate(source, sink).fit is not Fit.INCOMPATIBLE for source in sources for sink in sinks
    )
