"""Ways to grow a fleet one worker at a time, each in the order that the estimates favour."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from pdrouter.config.simulated import MAX_WORKERS
from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.estimate import Estimator
from pdrouter.planner.inventory import AcceleratorGroup
from pdrouter.planner.shortlist import group_of
from pdrouter.routing.types import Mode, Role

UNITS_A_ROLE = 4  # The best value. The cheapest is tried too, as a small load may not fill those.
MOST_TIMES_THE_PEAK = 16  # A fleet that is estimated at more, and still misses, always will.
FEWEST_RUNGS = 16

Ladder = list[Arrangement]


def ladders(
    inventory: Sequence[AcceleratorGroup], estimator: Estimator, peak: float, split: Mode
) -> list[Ladder]:
    """One for each kind of worker that serves whole, and each pair, whose mode is `split`."""
    units = {role: _units(inventory, role, estimator) for role in Role}
    first = {role: _worth_trying(units[role]) for role in Role}
    starts = [Arrangement((unit,), Mode.WHOLE) for unit in first[Role.BOTH]]
    pairs = (Arrangement(pair, split) for pair in product(first[Role.PREFILL], first[Role.DECODE]))
    starts += [pair for pair in pairs if pair.is_in_stock and pair.can_hand_over]
    return [list(_rungs(start, units, estimator, peak)) for start in starts]


def _units(
    inventory: Sequence[AcceleratorGroup], role: Role, estimator: Estimator
) -> list[WorkerGroup]:
    """The single workers that can meet the limits in that role, the best value first."""
    workers = (
        group_of(hardware, role, width, 1, estimator)
        for hardware in inventory
        for width in hardware.profiles
    )
    suited = filter(estimator.suits, workers)
    return sorted(suited, key=lambda unit: unit.dollars_per_hour / estimator.own_rate(unit))


def _worth_trying(units: list[WorkerGroup]) -> list[WorkerGroup]:
    cheapest = sorted(units, key=lambda unit: unit.dollars_per_hour)[:1]
    return list(dict.fromkeys(units[:UNITS_A_ROLE] + cheapest))


def _rungs(
    start: Arrangement, units: dict[Role, list[WorkerGroup]], estimator: Estimator, peak: float
) -> Iterator[Arrangement]:
    rung: Arrangement | None = start
    while rung is not None:
        yield rung
        is_plenty = estimator.rate(rung.groups) > MOST_TIMES_THE_PEAK * peak
        if (is_plenty and rung.workers > FEWEST_RUNGS) or rung.workers >= MAX_WORKERS:
            return
        rung = next(_grown(rung, units, estimator), None)


def _grown(
    fleet: Arrangement, units: dict[Role, list[WorkerGroup]], estimator: Estimator
) -> Iterator[Arrangement]:
    """With a worker more, on its weaker side if it can be. Other kinds follow as one runs out."""
    rates = dict.fromkeys((group.role for group in fleet.groups), 0.0)
    for group in fleet.groups:
        rates[group.role] += estimator.own_rate(group)
    pools = {group.name for group in fleet.groups}
    for role in sorted(rates, key=rates.__getitem__):
        own = (fleet.resized(group, +1) for group in fleet.groups if group.role is role)
        yield from (each for each in own if each.is_in_stock)
        for unit in units[role]:
            more = replace(fleet, groups=(*fleet.groups, unit))
            pairs = more.placement is Mode.WHOLE or more.can_hand_over
            if unit.name not in pools and more.is_in_stock and pairs:
                yield more
