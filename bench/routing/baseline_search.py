"""The best that the peers' rules can do on one fleet, model and trace, under each TPOT limit.

Every trial has the full length, but ends once its verdict is known. An entrant is tried one step
above the best rate so far, so most fail early, and how far each got says which to try next.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf

from bench.peer_rules.peer_rules import prefill_seconds
from bench.routing.attainment import REQUIRED_SHARE, MissCounter
from bench.routing.cases import ALL_WHOLE, THUNDERAGENT, TPOT_SECONDS, Arrangement, Case, profile_of
from bench.routing.peers import RULES
from bench.routing.rates import DEEPEST_STEPS, highest_step, rate_at, step_of
from pdrouter.simulate.run import simulate
from pdrouter.workloads.request import Timing
from pdrouter.workloads.reuse import reusable_tokens

DEFAULT_RULES = ("dynamo", "llm-d", "vllm-router", "sglang-gateway")
SCOUTS = ("conductor", "dynamo")  # They take turns in the scan over the counts.
SCANNED_COUNTS = (13, 14, 15, 12, 11, 10, 8, 6, 4, 2)
CLIMBERS = 3  # So many of the rules also try the counts beside the best.
# A trace that is played twice or more fails once its first play has this many times the misses.
HOPELESS = 2


@dataclass(frozen=True)
class Entrant:
    rule: str
    arrangement: Arrangement = ALL_WHOLE

    @classmethod
    def parse(cls, text: str) -> "Entrant":
        rule, _, arrangement = text.partition(", ")
        return cls(rule, Arrangement.parse(arrangement))

    def __str__(self) -> str:
        return f"{self.rule}, {self.arrangement}"


WHOLE_SCOUTS = (Entrant("llm-d"), Entrant("lmetric"))


class Trials:
    """No baseline reads the TPOT limit, so one run is judged under both."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.played = 0
        self._reach: dict[tuple[Entrant, str], dict[int, float]] = {}

    def reach(self, entrant: Entrant, limits: str, step: int) -> float:
        """The share of the requests that had ended when it failed, or infinity if it passed."""
        known = self._reach.setdefault((entrant, limits), {})
        if step not in known:
            self._run(entrant, limits, step)
        return known[step]

    def failed_below(self, entrant: Entrant, limits: str, step: int) -> float | None:
        """Its reach at the nearest step, up to this one, at which it is known to fail."""
        known = self._reach.get((entrant, limits), {})
        nearest = max((each for each in known if each <= step), default=None)
        return None if nearest is None or known[nearest] == inf else known[nearest]

    def _run(self, entrant: Entrant, wanted: str, step: int) -> None:
        requests, once = self.case.requests(rate_at(step)), len(self.case.workload())
        repeats, ended = len(requests) >= 2 * once, 0
        judges = {}
        for limits in TPOT_SECONDS:
            meets = replace(self.case, limits=limits).meets()
            first_play = MissCounter(once, meets, 1 - HOPELESS * (1 - REQUIRED_SHARE))
            judges[limits] = MissCounter(len(requests), meets), first_play

        def stop(index: int, timing: Timing) -> bool:
            nonlocal ended, judges
            ended += 1
            for limits, (whole, first_play) in judges.items():
                hopeless = (
                    repeats
                    and index < once
                    and first_play.note(index, timing)
                    and first_play.too_many
                )
                if hopeless or whole.note(index, timing):
                    reach = ended / len(requests) if hopeless or whole.too_many else inf
                    self._reach.setdefault((entrant, limits), {})[step] = reach
                    judges = {name: each for name, each in judges.items() if name != limits}
            return wanted not in judges

        simulate(self.case.baseline(entrant.rule, entrant.arrangement), requests, stop=stop)
        self.played += ended


class Race:
    def __init__(self, trials: Trials, limits: str, guess: float) -> None:
        self.winner: Entrant | None = None
        self._trials = trials
        self._limits = limits
        self._bar = step_of(guess)  # What an entrant must pass to lead.

    @property
    def rate(self) -> float:
        return 0.0 if self.winner is None else rate_at(self._bar - 1)

    def start_with(self, entrant: Entrant, stride: int) -> None:
        step = self._highest(entrant, stride)
        if step is None:
            self._bar -= DEEPEST_STEPS
        else:
            self.winner, self._bar = entrant, step + 1

    def best_of(self, entrants: Iterable[Entrant]) -> list[Entrant]:
        """Tries them all, and ranks them."""
        reached = {entrant: self._try(entrant) for entrant in entrants}
        return sorted(reached, key=lambda e: (e == self.winner, reached[e]), reverse=True)

    def climb(self, start: Entrant) -> Entrant:
        """Moves one worker between the roles for as long as that helps."""
        count, workers = start.arrangement.prefill, len(self._trials.case.workers())
        near = [_with_count(start, n) for n in (count, count + 1, count - 1) if 0 < n < workers]
        best = self.best_of(near)[0]
        return start if best == start else self.climb(best)

    def _try(self, entrant: Entrant) -> float:
        reach = self._trials.failed_below(entrant, self._limits, self._bar)
        if reach is None:
            reach = self._trials.reach(entrant, self._limits, self._bar)
        if reach == inf:
            self.start_with(entrant, 1 if self.winner else 4)
        return reach

    def _highest(self, entrant: Entrant, stride: int) -> int | None:
        def passes(step: int) -> bool:
            return self._trials.reach(entrant, self._limits, step) == inf

        return highest_step(passes, self._bar, stride)


def best_arranged(trials: Trials, limits: str, guess: float, hint: Entrant | None) -> Race:
    race = Race(trials, limits, guess)
    ends = (True,) if trials.case.fleet == "uniform" else (True, False)
    scans = [
        [
            Entrant(SCOUTS[place % len(SCOUTS)], Arrangement(count, fastest))
            for place, count in enumerate(SCANNED_COUNTS)
        ]
        for fastest in ends
    ]
    first = race.best_of([*([hint] if hint else []), *scans[0], *WHOLE_SCOUTS])[0]
    if race.winner is None:
        race.start_with(first, 3)
    for scan in scans:
        lead = race.winner
        on_this_end = lead and lead.arrangement.fastest == scan[0].arrangement.fastest
        entrants = [lead, *scan] if lead and lead.arrangement.prefill and on_this_end else scan
        arrangement = race.climb(race.best_of(entrants)[0]).arrangement
        ranked = race.best_of(Entrant(rule, arrangement) for rule in RULES)
        for entrant in ranked[:CLIMBERS]:
            race.climb(entrant)
    race.best_of(Entrant(rule) for rule in (*RULES, THUNDERAGENT))
    return race


def best_whole(trials: Trials, limits: str, guess: float, rules: Sequence[str]) -> Race:
    race, entrants = Race(trials, limits, guess), [Entrant(rule) for rule in rules]
    first = race.best_of(entrants)[0]
    if race.winner is None:
        race.start_with(first, 8)
        race.best_of(entrants)
    return race


def prefill_capacity(case: Case) -> float:
    """Requests a second if all the workers only prefilled, with endless caches. A first guess."""
    requests = case.workload()
    fresh = 1 - reusable_tokens(requests) / sum(request.input_tokens for request in requests)
    sample = [request.input_tokens for request in requests[:: len(requests) // 100]]
    timers = [profile_of(profile).timer() for _, profile in case.workers()]
    return sum(
        len(sample) / sum(prefill_seconds(timer, n, int(n * (1 - fresh))) for n in sample)
        for timer in timers
    )


def _with_count(entrant: Entrant, count: int) -> Entrant:
    return replace(entrant, arrangement=replace(entrant.arrangement, prefill=count))
