"""The fleets that are worth trying for a load: ways to grow one, and to make one cheaper."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import ceil, floor

from pdrouter.config.simulated import MAX_WORKERS
from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.estimate import Estimator
from pdrouter.planner.inventory import AcceleratorGroup
from pdrouter.planner.shortlist import group_of
from pdrouter.routing.types import Mode, Role

UNITS_A_ROLE = 4  # The best value. The cheapest is tried too, as a small load may not fill those.
MOST_TIMES_THE_PEAK = 16  # A fleet that is estimated at more, and still misses, always will.
FEWEST_RUNGS = 16

Ladder = list[Arrangement]  # Each has one worker more than the one before.
Units = Mapping[Role, list[WorkerGroup]]


def units_of(inventory: Sequence[AcceleratorGroup], estimator: Estimator) -> Units:
    """The single workers that can meet the limits in each role, the best value first."""
    workers = (
        group_of(hardware, role, width, 1, estimator)
        for hardware, role in product(inventory, Role)
        for width in hardware.profiles
    )
    suited = list(filter(estimator.suits, workers))
    suited.sort(key=lambda unit: unit.dollars_per_hour / estimator.own_rate(unit))
    return {role: [unit for unit in suited if unit.role is role] for role in Role}


def ladders(units: Units, estimator: Estimator, peak: float, split: Mode) -> list[Ladder]:
    """One for each kind of worker that serves whole, and each pair, whose mode is `split`."""
    first = {role: _worth_trying(units[role]) for role in Role}
    starts = [Arrangement((unit,), Mode.WHOLE) for unit in first[Role.BOTH]]
    starts += [
        Arrangement(pair, split) for pair in product(first[Role.PREFILL], first[Role.DECODE])
    ]
    return [list(_rungs(each, units, estimator, peak)) for each in starts if is_possible(each)]


def exchanges(fleet: Arrangement, units: Units) -> Iterator[Arrangement]:
    """A few of its workers for as many others as cost less than those did."""
    roles = dict.fromkeys(group.role for group in fleet.groups)
    for group, unit in product(fleet.groups, (unit for role in roles for unit in units[role])):
        price = group.dollars_per_hour / group.workers / unit.dollars_per_hour
        fewer = floor(round(1 / price, 6)) + 1
        if fewer <= group.workers and replace(group, workers=1) != unit:
            less, counts = fleet.with_more(group, -fewer), range(1, ceil(round(fewer * price, 6)))
            tried = (less.with_more(unit, count) for count in reversed(counts[:MAX_WORKERS]))
            if found := next(filter(is_possible, tried), None):
                yield found


def without(fleet: Arrangement, group: WorkerGroup, workers: int) -> Arrangement:
    """If one side of a split goes, the other serves whole."""
    less = fleet.with_more(group, -workers)
    if len({each.role for each in less.groups}) > 1:
        return less
    return Arrangement(tuple(replace(each, role=Role.BOTH) for each in less.groups), Mode.WHOLE)


def is_possible(fleet: Arrangement) -> bool:
    """Each kind and role is one pool, so it has workers of one width."""
    roles = {group.role for group in fleet.groups}
    pairs = roles == {Role.PREFILL, Role.DECODE} and fleet.can_hand_over
    is_distinct = len({group.name for group in fleet.groups}) == len(fleet.groups)
    return (pairs or roles == {Role.BOTH}) and is_distinct and fleet.is_in_stock


def _worth_trying(units: list[WorkerGroup]) -> list[WorkerGroup]:
    cheapest = sorted(units, key=lambda unit: unit.dollars_per_hour)[:1]
    return list(dict.fromkeys(units[:UNITS_A_ROLE] + cheapest))


def _rungs(
    start: Arrangement, units: Units, estimator: Estimator, peak: float
) -> Iterator[Arrangement]:
    rung: Arrangement | None = start
    while rung is not None:
        yield rung
        is_plenty = estimator.rate(rung.groups) > MOST_TIMES_THE_PEAK * peak
        if (is_plenty and rung.workers > FEWEST_RUNGS) or rung.workers >= MAX_WORKERS:
            return
        rung = next(filter(is_possible, _grown(rung, units, estimator)), None)


def _grown(fleet: Arrangement, units: Units, estimator: Estimator) -> Iterator[Arrangement]:
    """With a worker more, on its weaker side if it can be. Other kinds follow as one runs out."""
    rates = dict.fromkeys((group.role for group in fleet.groups), 0.0)
    for group in fleet.groups:
        rates[group.role] += estimator.own_rate(group)
    for role in sorted(rates, key=rates.__getitem__):
        own = [group for group in fleet.groups if group.role is role]
        yield from (fleet.with_more(unit, 1) for unit in (*own, *units[role]))
