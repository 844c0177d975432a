"""The best arrangement of an inventory, and how it compares with its kinds alone.

Estimates order the arrangements, short runs find a leader, and full runs give its figure.
"""

import logging
import multiprocessing
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pdrouter.measure.results.schema import Point
from pdrouter.measure.scenarios.goodput import highest_rate
from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.estimate import Estimator
from pdrouter.planner.inventory import AcceleratorGroup
from pdrouter.planner.shortlist import shortlist
from pdrouter.planner.trials import PlanInput, Trials
from pdrouter.routing.types import Mode, Role

ESTIMATE_SPREAD = 0.08  # The share by which an estimate is likely to be off.
SHORT_RUN_SPREAD = 0.04
WORTH_A_RUN = 0.82  # Of the best rate so far, by an estimate that its family's leader corrects.
TOO_CLOSE_TO_CALL = 0.92  # Of the leader's rate, in short runs.
TRACE_PRECISION = 0.04  # Each further step would play the whole trace again.
LINK_PRECISION = 0.25
USUAL_LINK = 3  # Times the speed that the KV alone needs: it comes in bursts.
SLOWEST_LINK = 1 / 4  # Of the speed that the KV alone needs. Only serving whole gets by on less.

log = logging.getLogger(__name__)


class Rated(NamedTuple):
    arrangement: Arrangement
    rate: float  # Offered, in requests a second.
    tokens_per_s: float
    point: Point | None = None  # None where it is scaled from short runs.


@dataclass(frozen=True)
class SearchResult:
    ranking: list[Rated]  # The best first. Empty if nothing meets the limits.
    alone: list[Rated]  # Each kind's best. Empty if there is only one kind.
    # For each GPU. None if splitting does not pay, or pays on any link.
    break_even_gbit_per_s: float | None
    precision: float  # Of the full searches.

    @property
    def ratio_to_sum(self) -> float | None:
        total = sum(each.tokens_per_s for each in self.alone)
        return self.ranking[0].tokens_per_s / total if total else None


def plan(inventory: Sequence[AcceleratorGroup], inputs: PlanInput, jobs: int = 1) -> SearchResult:
    if inputs.is_trace:
        inputs = replace(inputs, precision=max(inputs.precision, TRACE_PRECISION))
    estimator = Estimator(inputs.requests, inputs.targets)
    singly = [[hardware] for hardware in inventory] if len(inventory) > 1 else []
    searches = [Search(inventory, inputs, estimator, compares=True)]
    searches += [Search(each, inputs, estimator, compares=False) for each in singly]
    together, *alone = _run_all(searches, min(jobs, len(searches)))
    nothing = (Rated(Arrangement(_narrow(each), Mode.WHOLE), 0.0, 0.0) for each in singly)
    best = [next(iter(it.ranking), none) for it, none in zip(alone, nothing, strict=True)]
    return replace(together, alone=best)


def _narrow(inventory: Sequence[AcceleratorGroup]) -> tuple[WorkerGroup, ...]:
    """What an operator would run with no plan."""
    widths = ((hardware, min(hardware.profiles)) for hardware in inventory)
    return tuple(WorkerGroup(kind, Role.BOTH, width, kind.gpus // width) for kind, width in widths)


def _run_all(searches: Sequence["Search"], jobs: int) -> list[SearchResult]:
    if jobs == 1:
        return [search.run() for search in searches]
    # Ctrl-C reaches the parent alone, which ends them. It takes the longest search, and logs it.
    deaf = (signal.SIGINT, signal.SIG_IGN)
    with multiprocessing.get_context("spawn").Pool(jobs - 1, signal.signal, deaf) as pool:
        others = pool.map_async(Search.run, searches[1:], chunksize=1)
        return [searches[0].run(), *others.get()]


class Search:
    def __init__(
        self,
        inventory: Sequence[AcceleratorGroup],
        inputs: PlanInput,
        estimator: Estimator,
        compares: bool,
    ) -> None:
        """If it `compares`, the best that splits and the best that does not are both found."""
        self._inventory, self._inputs, self._estimator = inventory, inputs, estimator
        self._compares = compares
        self._full = Trials(inputs, estimator)
        self._rates: dict[Arrangement, float] = {}  # In short runs.

    def run(self) -> SearchResult:
        inputs = self._inputs
        mixes = not inputs.roles_are_fixed
        listed = shortlist(self._inventory, self._estimator, inputs.candidates, mixes)
        if not listed:
            return SearchResult([], [], None, inputs.precision)
        short = self._full.shortened_for(listed[0])
        for arrangement in listed:
            if (rival := self._rival(arrangement)) is not None:
                self._race(short, arrangement, rival)
        for arrangement in self._without_roles() if mixes else ():
            if arrangement not in listed:
                self._race(short, arrangement, max(self._rates.values(), default=0.0))
        ranking = self._ranking()
        link = self._break_even(short, ranking[0].arrangement) if ranking else None
        return SearchResult(ranking, [], link, inputs.precision)

    def _leader(self, whole: bool) -> Arrangement | None:
        family = (each for each in self._rates if (each.placement is Mode.WHOLE) is whole)
        return max(family, key=self._rates.__getitem__, default=None)

    def _rival(self, arrangement: Arrangement) -> float | None:
        """The rate that it has to beat. None if it is too far behind to be worth a run."""
        best = max(self._rates.values(), default=0.0)
        leader = self._leader(arrangement.placement is Mode.WHOLE)
        if leader is None:
            return 0.0 if self._compares else best
        share = self._estimator.rate(arrangement.groups) / self._estimator.rate(leader.groups)
        if share * self._rates[leader] < WORTH_A_RUN * best:
            return None
        return self._rates[leader] if self._compares else best

    def _race(self, short: Trials, arrangement: Arrangement, rival: float) -> None:
        """One run, which ends early, is enough to drop it."""
        guess, spread = self._estimator.rate(arrangement.groups) / short.pace, ESTIMATE_SPREAD
        if rival:
            guess, spread = rival * (1 + short.precision), short.precision
        point = None
        if not rival or short.passes(arrangement, guess):
            point = short.goodput(arrangement, guess, spread)
        if point and point.rate:
            self._rates[arrangement] = point.rate
        log.info("short runs: %s from %s", _figure(point), arrangement)

    def _without_roles(self) -> Iterator[Arrangement]:
        """The leaders and the narrowest workers, with each request's placement left to routing."""
        leaders = [each.groups for each in map(self._leader, (True, False)) if each]
        for groups in dict.fromkeys([*leaders, _narrow(self._inventory)]):
            arrangement = Arrangement(groups, Mode.AUTO)
            can_split = arrangement.workers > 1 and arrangement.can_hand_over
            if can_split and self._estimator.can_meet(groups):
                yield arrangement

    def _edge(self, arrangement: Arrangement) -> float:
        """A gain that the search cannot tell from none is not worth a KV link."""
        return 1 + self._inputs.precision if arrangement.placement is Mode.WHOLE else 1.0

    def _ranking(self) -> list[Rated]:
        """Full runs for the leader, and for the other family's if short runs cannot tell."""
        rates, full = self._rates, self._full
        ranking: list[Rated] = []
        for arrangement in sorted(rates, key=lambda each: -rates[each] * self._edge(each)):
            guess, best = rates[arrangement], ranking[0] if ranking else None
            if best:
                edge = self._edge(best.arrangement) / self._edge(arrangement)
                share = rates[arrangement] / rates[best.arrangement]
                is_rival = edge != 1 and arrangement in map(self._leader, (True, False))
                guess = best.rate * edge
                if not (
                    is_rival and share >= TOO_CLOSE_TO_CALL and full.passes(arrangement, guess)
                ):
                    share = min(share, 1.0)
                    ranking.append(Rated(arrangement, share * best.rate, share * best.tokens_per_s))
                    continue
            point = full.goodput(arrangement, guess, SHORT_RUN_SPREAD)
            log.info("full runs: %s from %s", _figure(point), arrangement)
            if point and point.rate:
                ranking.insert(0, Rated(arrangement, point.rate, point.tokens_per_s, point))
        return ranking[:1] + sorted(ranking[1:], key=lambda each: -each.tokens_per_s)

    def _break_even(self, short: Trials, best: Arrangement) -> float | None:
        """The slowest link at which the best arrangement still beats serving whole."""
        whole = self._leader(whole=True)
        if not (self._compares and whole) or best.placement is Mode.WHOLE:
            return None
        to_beat = min(self._rates[whole] * self._edge(whole), self._rates[best])
        needed = self._estimator.link_gbit_per_s(best.groups, to_beat * short.pace)
        fastest = max(group.hardware.link_gbit_per_s for group in best.groups)
        if not needed:
            return None
        log.info("slowing the links of %s", best)
        floor = min(needed, fastest) * SLOWEST_LINK

        def passes(slowness: float) -> bool:
            link = 1 / slowness
            return link >= fastest or (link >= floor and short.passes(best, to_beat, link))

        link = 1 / highest_rate(passes, 1 / (USUAL_LINK * needed), LINK_PRECISION, LINK_PRECISION)
        return min(link, fastest) if link > floor * (1 + LINK_PRECISION) else None


def _figure(point: Point | None) -> str:
    return f"{point.rate:.4g} requests/s" if point else "no better"
