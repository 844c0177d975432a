"""The best that the peers' rules can do on one fleet, model and trace, under each TPOT limit.

Every trial has the full length, but ends once its verdict is known. An entrant is tried above
the best rate so far, so most fail early, and how far each got says which to try next.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from bench.peer_rules.peer_rules import prefill_seconds
from bench.routing.cases import ALL_WHOLE, SESSIONS, THUNDERAGENT, Arrangement, Case, profile_of
from bench.routing.peers import RULES
from bench.routing.rates import DEEPEST_STEPS, highest_step, rate_at, step_of
from bench.routing.trials import Trials
from pdrouter.workloads.reuse import reusable_tokens

DEFAULT_RULES = ("llm-d", "dynamo", "vllm-router", "sglang-gateway")
CHEAPEST_FIRST = sorted(RULES, key=lambda rule: rule == "conductor")
SCANNED_COUNTS = (12, 13, 11, 14, 10, 15, 8, 6, 3)
FINALISTS = 3
LEAP = 12  # Steps, past an entrant that passes in the scan.
# The rules that take turns in the scan over the counts: those that tend to win on such traffic.
SCOUTS = {"mooncake": ("conductor", "dynamo"), "azure": ("smg", "dynamo"), "weka": ("llm-d",)}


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


class Race:
    def __init__(self, trials: Trials[Entrant], limits: str, guess: float) -> None:
        self.winner: Entrant | None = None
        self._trials = trials
        self._limits = limits
        self._bar = step_of(guess)  # What an entrant must pass to lead.

    @property
    def rate(self) -> float:
        return 0.0 if self.winner is None else rate_at(self._bar - 1)

    def _lead_with(self, entrant: Entrant, stride: int) -> None:
        step = highest_step(partial(self._trials.passes, entrant, self._limits), self._bar, stride)
        if step is None:
            self._bar -= DEEPEST_STEPS
        else:
            self.winner, self._bar = entrant, step + 1

    def scan(self, entrants: Iterable[Entrant]) -> list[Entrant]:
        """Ranks them by where they fail, and finds the rate of the first alone."""
        failures = {}
        for entrant in entrants:
            while (reach := self._reach(entrant)) == inf:
                self._bar += LEAP
            failures[entrant] = self._bar, reach
        ranking = sorted(failures, key=failures.__getitem__, reverse=True)
        self._lead_with(ranking[0], 3)
        return ranking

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
        reach = self._reach(entrant)
        if reach == inf:
            self._lead_with(entrant, 1 if self.winner else 4)
        return reach

    def _reach(self, entrant: Entrant) -> float:
        known = self._trials.failed_below(entrant, self._limits, self._bar)
        return known or self._trials.reach(entrant, self._limits, self._bar)


def best_arranged(trials: Trials[Entrant], limits: str, guess: float, hint: Entrant | None) -> Race:
    """A guess that is a little too high is the cheapest, since then the whole scan fails."""
    case, race = trials.case, Race(trials, limits, guess)
    ends = (True,) if case.fleet == "uniform" else (True, False)
    scouts = SCOUTS[case.trace.partition("-")[0]]
    scan = [
        Entrant(scouts[place % len(scouts)], Arrangement(count, fastest))
        for fastest in ends
        for place, count in enumerate(SCANNED_COUNTS)
    ]
    ranking = race.scan([*([hint] if hint else []), *scan])
    for fastest in sorted(ends, key=lambda end: end != ranking[0].arrangement.fastest):
        splits = [e for e in ranking if e.arrangement.prefill and e.arrangement.fastest == fastest]
        arrangement = race.climb(race.best_of(splits[:FINALISTS])[0]).arrangement
        ranked = race.best_of(Entrant(rule, arrangement) for rule in CHEAPEST_FIRST)
        for entrant in ranked[: 1 if case.trace == SESSIONS else FINALISTS]:
            race.climb(entrant)
    race.best_of(Entrant(rule) for rule in (*CHEAPEST_FIRST, THUNDERAGENT))
    return race


def best_whole(trials: Trials[Entrant], limits: str, guess: float, rules: Sequence[str]) -> Race:
    race, entrants = Race(trials, limits, guess), [Entrant(rule) for rule in rules]
    race.best_of(race.scan(entrants))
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
