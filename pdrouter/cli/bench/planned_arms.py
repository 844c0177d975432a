"""The layouts that `plan` finds for a simulated fleet's hardware, as arms of vs-sum.

Without them, a pool alone would keep widths that were chosen for another job, which flatters the
pools together.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from pdrouter.errors import UsageError
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.vs_sum.arm_run import targets_of
from pdrouter.measure.vs_sum.arms import TOGETHER, Arm, layout_of, member_of
from pdrouter.planner.inventory import AcceleratorGroup, Entry, of_accelerator
from pdrouter.planner.search import Rated, plan
from pdrouter.planner.trials import PlanInput
from pdrouter.routing.types import Mode
from pdrouter.simulate.fleet import LINK_EFFICIENCY
from pdrouter.simulate.setup import Machine, Setup

log = logging.getLogger(__name__)


def with_planned(arms: Sequence[Arm], settings: RunSettings, is_trace: bool) -> list[Arm] | None:
    """`arms` are derived from one simulated fleet. None if its workers cannot change width."""
    whole = {arm.pool: arm for arm in arms if arm.placement == Mode.WHOLE}
    machines = {pool: _setup(arm).machines for pool, arm in whole.items() if pool != TOGETHER}
    inventory = [group for each in machines.items() if (group := _hardware(*each))]
    if len(inventory) < len(machines):
        return None
    log.info("planning each pool alone, and all together")
    inputs = PlanInput(
        settings.requests,
        targets_of(settings.limits),
        is_trace,
        _setup(whole[TOGETHER]).policy,
        seconds=settings.seconds,
        precision=settings.precision,
        seed=settings.seed,
    )
    longest = max(request.input_tokens + request.output_tokens for request in settings.requests)
    found = plan([hardware.holding(longest) for hardware in inventory], inputs)
    layouts = dict(zip([*machines, TOGETHER], [*found.alone, *found.ranking[:1]], strict=False))
    planned = [_arm(whole[pool], it, machines) for pool, it in layouts.items() if it.rate]
    rates = {_shape(arm): arm.rate for arm in planned}
    known = [replace(arm, rate=rates.pop(_shape(arm), None)) for arm in arms]
    new = [arm for arm in planned if _shape(arm) in rates]
    # The planned arm of a pool runs first, since the others are measured against it.
    return sorted([*new, *known], key=lambda arm: (list(whole).index(arm.pool), not arm.rate))


def _setup(arm: Arm) -> Setup:
    assert isinstance(arm.target, Setup)
    return arm.target


def _hardware(pool: str, machines: Sequence[Machine]) -> AcceleratorGroup | None:
    """None for a profile with figures of its own, since they hold at one width only."""
    first = machines[0].profile
    if not (first.accelerator and first.model):
        return None
    gpus = sum(machine.profile.gpus for machine in machines)
    link = machines[0].link_gbit_per_s / first.gpus / LINK_EFFICIENCY
    try:
        group = of_accelerator(
            Entry(gpus, pool, None, link), first.accelerator, first.model, first.engine
        )
    except UsageError:
        return None
    plain = [*group.profiles.values(), *group.expert_profiles.values()]
    known = [structs.replace(profile, name="") for profile in plain]
    alike = all(structs.replace(machine.profile, name="") in known for machine in machines)
    return replace(group, name=pool) if alike else None


def _arm(whole: Arm, rated: Rated, machines: Mapping[str, Sequence[Machine]]) -> Arm:
    """Each worker keeps its pool's settings, such as the largest batch."""
    cast, members = [], []
    for group in rated.arrangement.groups:
        pool = group.hardware.name
        machine = replace(
            machines[pool][0],
            profile=group.profile,
            role=group.role,
            link_gbit_per_s=group.link_gbit_per_s,
        )
        cast += [replace(machine, name=f"{group.name}-{n}") for n in range(group.workers)]
        members += [member_of(pool, machine)] * group.workers
    mode = rated.arrangement.placement
    setup = replace(_setup(whole), machines=cast, placement=mode)
    return replace(
        whole, placement=f"{mode}-planned", target=setup, layout=layout_of(members), rate=rated.rate
    )


def _shape(arm: Arm) -> tuple[str, Mode, frozenset[str]]:
    return arm.pool, _setup(arm).placement, frozenset(arm.layout.split(" + "))
