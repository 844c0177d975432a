"""The best that a group of rules can do in a case, over rules and arrangements.

Short runs rank the entrants, and the leaders get full ones. An entrant is searched only if it
passes near the best rate so far, and a run that fails ends early, so most cost little.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from bench.routing.attainment import attains
from bench.routing.cases import SESSIONS, Arrangement, Case
from pdrouter.measure.scenarios.goodput import highest_rate

# The first of each group is tried in every arrangement, and the rest near its best ones.
GROUPS = {
    "default": ("dynamo", "llm-d", "vllm-router", "sglang-gateway"),
    "strong": ("conductor", "lmetric", "smg"),
}
PREFILL_COUNTS = (11, 12, 10, 13, 9, 14, 8, 15, 7, 6, 5, 4, 3, 2, 1)
SHORT_SECONDS = 30.0
FINALISTS = 4
NEAR = 0.94
PRECISION = 0.02


@dataclass(frozen=True)
class Entrant:
    rule: str
    arrangement: Arrangement


Passes = Callable[[Entrant, float], bool]


def best_of(case: Case, group: str, guess: float) -> tuple[Entrant, float]:
    rules = GROUPS[group]
    short, full = partial(_passes, case, True), partial(_passes, case, False)
    rates: dict[Entrant, float] = {}
    arrangements = [Arrangement()]
    counts = [count for count in PREFILL_COUNTS if count < len(case.workers())]
    for fastest in (True,) if case.fleet == "uniform" else (True, False):
        end = [Entrant(rules[0], Arrangement(count, fastest)) for count in counts]
        found = _race(end, short, guess, 1 + PRECISION, {})
        rates |= found
        count = max(found, key=found.__getitem__).arrangement.prefill
        guess = max(rates.values()) or guess
        near = [n for n in (count, count + 1, count - 1) if n in counts]
        arrangements += [Arrangement(n, fastest) for n in near]
    entrants = [Entrant(rule, arrangement) for arrangement in arrangements for rule in rules]
    rates = _race(entrants, short, guess, NEAR, rates)
    finalists = sorted(rates, key=rates.__getitem__, reverse=True)[:FINALISTS]
    rates = _race(finalists, full, rates[finalists[0]] or guess, 1 + PRECISION, {})
    winner = max(rates, key=rates.__getitem__)
    return winner, rates[winner]


def _race(
    entrants: Iterable[Entrant],
    passes: Passes,
    guess: float,
    bar: float,
    known: dict[Entrant, float],
) -> dict[Entrant, float]:
    """The rates of the entrants that pass at `bar` times the best before them."""
    rates = dict(known)
    for entrant in entrants:
        if entrant in rates:
            continue
        best = max(rates.values(), default=0.0)
        if not best:
            rates[entrant] = highest_rate(partial(passes, entrant), guess, PRECISION)
        elif passes(entrant, floor := best * bar):
            above = partial(_passes_or_below, partial(passes, entrant), floor)
            rates[entrant] = highest_rate(above, floor, PRECISION)
    return rates


def _passes_or_below(passes: Callable[[float], bool], floor: float, rate: float) -> bool:
    return rate <= floor or passes(rate)


def _passes(case: Case, short: bool, entrant: Entrant, rate: float) -> bool:
    if short:  # Enough of each trace to hold its bursts.
        count = max(9000 if "azure" in case.trace else 4000, int(rate * SHORT_SECONDS))
        requests = case.requests(rate, SHORT_SECONDS)
        requests = requests if case.trace == SESSIONS else requests[:count]
    else:
        requests = case.requests(rate)
    return attains(case.baseline(entrant.rule, entrant.arrangement), requests, case.meets())
