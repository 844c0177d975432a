"""Full-length runs of a case's fleet, model and trace. Each is judged under both TPOT limits."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from math import inf
from typing import Generic, TypeVar

from bench.routing.attainment import REQUIRED_SHARE, MissCounter
from bench.routing.cases import TPOT_SECONDS, Case
from bench.routing.rates import rate_at
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import Timing

# A trace that is played twice or more fails once its first play has this many times the misses.
HOPELESS = 2

C = TypeVar("C", bound=Hashable)


class Trials(Generic[C]):
    def __init__(self, case: Case, setup_of: Callable[[C], Setup]) -> None:
        self.case = case
        self.played = 0
        self._setup_of = setup_of
        self._reach: dict[tuple[C, str], dict[int, float]] = {}

    def passes(self, contender: C, limits: str, step: int) -> bool:
        return self.reach(contender, limits, step) == inf

    def reach(self, contender: C, limits: str, step: int) -> float:
        """The share of the requests that had ended when it failed, or infinity if it passed."""
        known = self._reach.setdefault((contender, limits), {})
        if step not in known:
            self._run(contender, limits, step)
        return known[step]

    def failed_below(self, contender: C, limits: str, step: int) -> float | None:
        """Its reach at the nearest step up to this one, if it failed there."""
        known = self._reach.get((contender, limits), {})
        nearest = max((each for each in known if each <= step), default=None)
        return None if nearest is None or known[nearest] == inf else known[nearest]

    def _run(self, contender: C, wanted: str, step: int) -> None:
        requests, once = self.case.requests(rate_at(step)), len(self.case.workload())
        setup = self._setup_of(contender)
        # A peer's rule learns nothing, so its first play is as good as any.
        repeats, ended = setup.router is not None and len(requests) >= 2 * once, 0
        judges = {}
        for limits in TPOT_SECONDS:
            meets = replace(self.case, limits=limits).meets()
            first_play = MissCounter(once, meets, 1 - HOPELESS * (1 - REQUIRED_SHARE))
            judges[limits] = MissCounter(len(requests), meets), first_play
        failed = set()

        def stop(index: int, timing: Timing) -> bool:
            nonlocal ended, judges
            ended += 1
            for limits, (whole, first_play) in judges.items():
                settled = whole.note(index, timing)
                if repeats and index < once:
                    first_play.note(index, timing)
                if whole.too_many or first_play.too_many:
                    failed.add(limits)
                elif not settled:
                    continue
                reach = ended / len(requests) if limits in failed else inf
                self._reach.setdefault((contender, limits), {})[step] = reach
                judges = {name: each for name, each in judges.items() if name != limits}
            return wanted in failed or not judges

        simulate(setup, requests, stop=stop)
        self.played += ended
