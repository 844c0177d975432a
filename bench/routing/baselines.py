"""Finds the baselines that are not yet kept for this version of the simulator."""

import argparse
import gc
import hashlib
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from bench.harness.command import progress
from bench.routing import attainment, baseline_search, cases, rates
from bench.routing.baseline_search import DEFAULT_RULES, Entrant, Race
from bench.routing.cases import Arrangement, Case
from bench.routing.ledger import Found, Known, Ledger
from bench.routing.peers import RULES
from bench.routing.trials import Trials
from pdrouter.simulate.run import simulate
from pdrouter.workloads.generators import generate
from pdrouter.workloads.shaping import at_rate

KEPT = Path(__file__).with_name("baselines.jsonl")
BEST = "best-arranged"
WHOLE = "default-whole"
FIRST_SHARE_OF_CAPACITY = 0.7
AMPLE = 1.1
SHRUNK_KV_TOKENS = 200_000


def simulator_key() -> str:
    """A digest of what the baselines do in short runs, and of the cases' constants.

    So it follows the simulator, the profiles and the peers' rules, but not how they are written.
    """
    return hashlib.sha256(repr(list(_behaviour())).encode()).hexdigest()[:12]


def _behaviour() -> Iterator[object]:
    yield cases.FLEETS, cases.TPOT_SECONDS, cases.TTFT_SECONDS, cases.TTFT_PREFILLS, rates.STEP
    yield cases.MIN_SECONDS, cases.MIN_SECONDS_OF_SESSIONS
    yield attainment.WARM_UP_SHARE, attainment.REQUIRED_SHARE
    sessions = cases.started_at_random(generate("agentic", 30))
    documents = generate("long-context", 30)
    entrants = [Entrant(rule, Arrangement(prefill)) for rule in RULES for prefill in (0, 8)]
    for fleet, model in product(("two-vendor", "three-generations"), cases.MODELS):
        case = Case(fleet, model, "", "server", Path())
        for place, entrant in enumerate([Entrant(cases.THUNDERAGENT), *entrants]):
            setup = case.baseline(entrant.rule, entrant.arrangement)
            yield [machine.profile.kv_tokens for machine in setup.machines]
            machines = [  # With little memory, so that they evict and preempt.
                replace(each, profile=cases.with_memory(each.profile, SHRUNK_KV_TOKENS))
                for each in setup.machines[::4]
            ]
            requests = at_rate(documents if place % 3 else sessions, 4.0, 10.0)
            timings = simulate(replace(setup, machines=machines), requests)
            yield [(round(t.ttft or 0, 4), round(t.ended, 4), t.cached_tokens) for t in timings]


def search(case: Case, known: Known, key: str) -> list[Found]:
    """For the case's fleet, model and trace under both limits. `known` gives the first guess."""
    trials = Trials[Entrant](case, lambda entrant: case.baseline(entrant.rule, entrant.arrangement))
    capacity = baseline_search.prefill_capacity(case)
    guess, hint = FIRST_SHARE_OF_CAPACITY * capacity, None
    for fleet in dict.fromkeys([case.fleet, "two-vendor", *cases.FLEETS]):
        other = replace(case, fleet=fleet)
        if (found := known.get((other.name, BEST))) and found.rate:
            if fleet == case.fleet:
                guess, hint = found.rate, Entrant.parse(found.detail)
            else:
                guess = AMPLE * found.rate * capacity / baseline_search.prefill_capacity(other)
            break
    races: dict[tuple[str, str], Race] = {}
    best = whole_guess = None
    for limits in cases.TPOT_SECONDS:  # The looser first.
        # None can pass the tighter limit at a rate at which all fail the looser.
        if not (best and hint and trials.passes(hint, limits, rates.step_of(guess))):
            best = baseline_search.best_arranged(trials, limits, guess, hint)
        races[limits, BEST] = best
        guess, hint = best.rate or guess, best.winner
        whole_guess = whole_guess or rates.STEP * guess  # Where all have failed already.
        whole = baseline_search.best_whole(trials, limits, whole_guess, DEFAULT_RULES)
        races[limits, WHOLE], whole_guess = whole, whole.rate
    progress(f"{case.name}: {trials.played:,} requests played")
    results = []
    for limits, group in races:
        # What one reaches under the tighter limit, or in the narrower group, it reaches here too.
        within = dict.fromkeys(product((limits, "interactive"), (group, WHOLE)))
        race = max((races[each] for each in within), key=lambda race: race.rate)
        name = replace(case, limits=limits).name
        results.append(Found(name, group, round(race.rate, 3), str(race.winner or ""), key))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, required=True, metavar="DIR", help="holds the five public traces")
    add("--ledger", type=Path, default=KEPT, metavar="FILE", help="default: the kept baselines")
    add("--only", nargs="+", default=[], metavar="WORD", help="cases whose names hold them all")
    args = parser.parse_args()
    gc.set_threshold(200_000, 20, 100)  # A run makes many objects, and few cycles.
    ledger, key = Ledger(args.ledger), simulator_key()
    for case in cases.cases(args.traces, args.only):
        if (case.name, BEST) not in ledger.read(key):
            began = time.process_time()
            for found in search(replace(case, limits="server"), ledger.read(), key):
                ledger.add(found)
                print(f"{found.case}, {found.contender}: {found.rate} ({found.detail})", flush=True)
            progress(f"{time.process_time() - began:.0f} s of CPU")


if __name__ == "__main__":
    main()
