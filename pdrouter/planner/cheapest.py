"""The cheapest fleet that holds a load. Each verdict is that of `simulate` on the whole of it."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from pdrouter.measure.results.schema import Cost, Point
from pdrouter.measure.scenarios.drivers import Simulated
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.trial import attempt
from pdrouter.planner.arrangement import Arrangement
from pdrouter.planner.estimate import Estimator
from pdrouter.planner.inventory import AcceleratorGroup
from pdrouter.planner.ladders import Ladder, exchanges, is_possible, ladders, units_of, without
from pdrouter.planner.peaks import peak_rate
from pdrouter.planner.search import Rated
from pdrouter.planner.trials import PlanInput
from pdrouter.routing.types import Mode
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.shaping import rate_of

WORTH_A_RUN = 0.6  # Of the peak, or of the estimate for a fleet that is known to hold it.

log = logging.getLogger(__name__)


class Cheapest(NamedTuple):
    holding: list[Rated]  # The cheapest first, then the others that were found. None may hold.
    smaller: list[Rated]  # The first of those, with one worker fewer in each pool in turn.
    peak: float  # Requests a second.


def cheapest(inventory: Sequence[AcceleratorGroup], inputs: PlanInput) -> Cheapest:
    return _Search(inventory, inputs).run()


class _Search:
    def __init__(self, inventory: Sequence[AcceleratorGroup], inputs: PlanInput) -> None:
        self._inputs = inputs
        self._estimator = Estimator(inputs.requests, inputs.targets)
        self._units = units_of(inventory, self._estimator)
        self._mean = rate_of(inputs.requests) or float(len(inputs.requests))
        self._peak = peak_rate([r for r in inputs.requests if r.follows is None], self._mean)
        self._points: dict[Arrangement, Point] = {}

    def run(self) -> Cheapest:
        found: list[Arrangement] = []  # Each is cheaper than the one before.
        for ladder in self._shortlist():
            rungs = self._under(found[-1], ladder) if found else ladder
            if not rungs or (found and not self._holds(rungs[-1])):
                continue
            if lowest := self._lowest(rungs, self._estimated(rungs)):
                found.append(self._descended(lowest))
        holding = [self._rated(each, self._points[each]) for each in reversed(found)]
        smaller = [
            self._rated(each, self._play(each)) for last in found[-1:] for each in _less(last)
        ]
        return Cheapest(holding, smaller, self._peak)

    def _shortlist(self) -> list[Ladder]:
        """So many that serve whole and so many that split, by what the peak is likely to cost."""

        def promise(ladder: Ladder) -> tuple[float, float, float]:
            rung = ladder[self._estimated(ladder)]
            rate = self._rate(rung)
            return max(0.0, self._peak - rate), rung.dollars_per_hour, -rate

        split = Mode.SPLIT if self._inputs.roles_are_fixed else Mode.AUTO
        ranked = sorted(ladders(self._units, self._estimator, self._peak, split), key=promise)
        chosen: list[Ladder] = []
        for ladder in ranked:
            alike = sum(each[0].placement is ladder[0].placement for each in chosen)
            chosen += [ladder] if alike < self._inputs.candidates else []
        return chosen

    def _estimated(self, ladder: Ladder) -> int:
        """The first rung that is estimated to hold the peak, or else the last."""
        index = bisect_left(ladder, self._peak, key=self._rate)
        return min(index, len(ladder) - 1)

    def _under(self, best: Arrangement, ladder: Ladder) -> Ladder:
        """Its rungs that are cheaper, unless even the last of them is far behind."""
        rungs = [rung for rung in ladder if rung.dollars_per_hour < best.dollars_per_hour]
        return rungs if rungs and self._is_worth_a_run(rungs[-1], best) else []

    def _is_worth_a_run(self, fleet: Arrangement, holding: Arrangement) -> bool:
        return self._rate(fleet) >= WORTH_A_RUN * min(self._peak, self._rate(holding))

    def _rate(self, fleet: Arrangement) -> float:
        return self._estimator.rate(fleet.groups)

    def _descended(self, fleet: Arrangement) -> Arrangement:
        """Until no worker can go, and none can take the place of dearer ones."""
        while True:
            before = fleet
            for group in sorted(fleet.groups, key=lambda g: -g.dollars_per_hour / g.workers):
                if group in fleet.groups:
                    sizes = [without(fleet, group, n) for n in range(group.workers, -1, -1)]
                    fleet = self._lowest(sizes, group.workers) or fleet
            cheaper = sorted(exchanges(fleet, self._units), key=self._rate, reverse=True)
            likely = [each for each in cheaper if self._is_worth_a_run(each, fleet)]
            fleet = next(filter(self._holds, likely[: self._inputs.candidates]), fleet)
            if fleet == before:
                return fleet

    def _lowest(self, fleets: Sequence[Arrangement], start: int) -> Arrangement | None:
        """The first of these, in rising order, that holds. It looks near `start` first."""
        low, high, step = 0, len(fleets), 1
        while low <= start < high:
            if self._holds(fleets[start]):
                high, start = start, start - step
            else:
                low, start = start + 1, start + step
            step *= 2
        index = bisect_left(fleets, True, low, high, key=self._holds)
        return fleets[index] if index < len(fleets) else None

    def _holds(self, fleet: Arrangement) -> bool:
        if not is_possible(fleet):
            return False
        if fleet not in self._points:
            point = self._points[fleet] = self._play(fleet, gives_up=True)
            verdict = "holds" if point.valid else "does not hold"
            log.info("$%.2f an hour: %s %s", fleet.dollars_per_hour, fleet, verdict)
        return bool(self._points[fleet].valid)

    def _play(self, fleet: Arrangement, gives_up: bool = False) -> Point:
        inputs = self._inputs
        setup = Setup(
            fleet.machines(), inputs.policy, placement=fleet.placement, targets=inputs.targets
        )
        cost = Cost(fleet.watts, fleet.dollars_per_hour)
        once = RunSettings(
            Scenario.REPLAY, inputs.requests, inputs.limits, seed=inputs.seed, cost=cost
        )
        return attempt(Simulated(setup), once, None, gives_up=gives_up).point

    def _rated(self, fleet: Arrangement, point: Point) -> Rated:
        return Rated(fleet, self._mean, point.tokens_per_s, point)


def _less(fleet: Arrangement) -> list[Arrangement]:
    fleets = dict.fromkeys(without(fleet, group, 1) for group in fleet.groups)
    return list(filter(is_possible, fleets))
