"""Simulated goodput of the default policy, in each set-up, over each case's kept baselines."""

import argparse
import ast
import gc
import hashlib
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path

import pdrouter
from bench.harness.command import progress
from bench.routing.baselines import BEST, KEPT, WHOLE, simulator_key
from bench.routing.cases import FLEETS, SESSIONS, Case, Given, cases
from bench.routing.ledger import Found, Known, Ledger
from bench.routing.output import print_table
from bench.routing.rates import highest_step, rate_at, step_of
from bench.routing.trials import C, Trials
from pdrouter.errors import UsageError

QUICK = ("tuning", "llama")  # And not the sessions, which would take as long as the rest together.
NAMES = {Given.URLS: "URLs alone", Given.TARGETS: "Targets", Given.REFUSAL: "Refusal"}
RIVALS = {BEST: "the best-arranged baseline", WHOLE: "the best default rule, with URLs alone"}
FIRST_GUESSES = {Given.URLS: 1.1, Given.TARGETS: 1.3, Given.REFUSAL: 1.4}  # Over the baseline.
GUESS_WITH_NO_BASELINE = 4.0


def goodput(
    trials: Trials[C], contender: C, limits: str, guess: float, stride: int, every: int = 1
) -> float:
    """Only one rate in `every` is tried, so the true figure may be that many steps higher."""

    def passes(step: int) -> bool:
        return trials.passes(contender, limits, step * every)

    return round(rate_at(every * highest_step(passes, step_of(guess) // every, stride)), 3)


@lru_cache(maxsize=len(Given))
def trials_of(case: Case) -> Trials[Given]:
    return Trials(case, case.ours)


def first_guess(case: Case, given: Given, known: Known) -> tuple[float, int]:
    """A rate, and the steps by which it may be off. An earlier version's result is the best."""
    if (earlier := known.get((case.name, given))) and earlier.rate:
        return earlier.rate, 1
    baseline = known.get((case.name, BEST))
    looser = replace(case, limits="server").name
    if baseline and baseline.rate and (ours := known.get((looser, given))) and ours.rate:
        return ours.rate * baseline.rate / known.get((looser, BEST), baseline).rate, 2
    return FIRST_GUESSES[given] * ((baseline and baseline.rate) or GUESS_WITH_NO_BASELINE), 4


def policy_key(simulator: str) -> str:
    """A digest of all the code that a result of ours depends on, without its comments."""
    package, digest = Path(pdrouter.__file__).parent, hashlib.sha256(simulator.encode())
    for path in sorted([*package.glob("routing/**/*.py"), *package.glob("simulate/*.py")]):
        digest.update(ast.unparse(ast.parse(path.read_text())).encode())
    return digest.hexdigest()[:12]


def summary(chosen: Sequence[Case], set_ups: Sequence[Given], known: Known) -> None:
    rivals = [(given, BEST) for given in set_ups]
    rivals += [(Given.URLS, WHOLE)] * (Given.URLS in set_ups)
    for kind in dict.fromkeys(case.kind for case in reversed(chosen)):
        of_kind = [case for case in chosen if case.kind == kind]
        groups = {
            "tuning": [case for case in of_kind if case.tuning],
            "untouched": [case for case in of_kind if not case.tuning],
        }
        groups |= {"all": of_kind} if all(groups.values()) else {}
        rows = []
        for (given, rival), (group, some) in product(rivals, groups.items()):
            ratios = {
                case.name: known[case.name, given].rate / theirs
                for case in some
                if (theirs := known[case.name, rival].rate)
            }
            if ratios:
                cells = NAMES[given], RIVALS[rival], f"{len(ratios)} {group}"
                rows.append([*cells, *_statistics(ratios)])
        titles = ["Set-up", "Over", "Cases", "Geometric mean", "Median", "Worst", "Worst case"]
        print_table(f"Simulated goodput on {kind} fleets, as a ratio.", titles, rows)
    for rival, words in RIVALS.items():
        if names := [case.name for case in chosen if not known[case.name, rival].rate]:
            print(f"Left out, since {words} has no goodput: {', '.join(names)}.\n")


def _statistics(ratios: dict[str, float]) -> Iterator[str]:
    worst = min(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values()) if ratios[worst] else 0.0
    for figure in (mean, statistics.median(ratios.values()), ratios[worst]):
        yield f"{figure:.2f}"
    yield worst


def every_case(chosen: Sequence[Case], set_ups: Sequence[Given], known: Known) -> None:
    def row(case: Case) -> Iterator[str]:
        yield f"{case.model}, {case.trace}, {case.limits}"
        best, whole = known[case.name, BEST], known[case.name, WHOLE]
        yield f"{best.rate:.1f} ({best.detail})" if best.rate else "0"
        yield f"{whole.rate:.1f} ({whole.detail.partition(',')[0]})" if whole.rate else "0"
        for given in set_ups:
            rate = known[case.name, given].rate
            yield f"{rate:.1f} ({rate / best.rate:.2f})" if best.rate else f"{rate:.1f}"

    titles = ["Case", "Best-arranged baseline", "Best default rule, whole"]
    for fleet, counts in FLEETS.items():
        workers = ", ".join(f"{count} {name.upper()}" for name, count in counts.items())
        print_table(
            f"{workers}: requests a second, and the ratio over the best-arranged baseline.",
            [*titles, *map(NAMES.__getitem__, set_ups)],
            [list(row(case)) for case in chosen if case.fleet == fleet],
        )


def compare(args: argparse.Namespace) -> int:
    simulator = simulator_key()
    baselines, key = Ledger(args.baselines).read(simulator), policy_key(simulator)
    wanted = list(cases(args.traces, [*args.only, *(QUICK if args.quick else ())]))
    wanted = [case for case in wanted if not (args.quick and case.trace == SESSIONS)]
    if not wanted:
        raise UsageError("no case's name holds all those words.")
    chosen = [case for case in wanted if {(case.name, BEST), (case.name, WHOLE)} <= set(baselines)]
    ledger = Ledger(args.ledger)
    for case, given in product(chosen[:: -1 if args.backwards else 1], args.set_ups):
        if (case.name, given) not in ledger.read(key):
            guess, stride = first_guess(case, given, ledger.read() | baselines)
            # With URLs alone no limit is told, so the trials under one serve the other too.
            trials = trials_of(replace(case, limits="server") if given is Given.URLS else case)
            rate = goodput(trials, given, case.limits, guess, stride, 1 + args.coarse)
            ledger.add(Found(case.name, given, rate, "", key))
            progress(f"{case.name}, {given}: {rate} against {baselines[case.name, BEST].rate}")
    known = baselines | ledger.read(key)
    summary(chosen, args.set_ups, known)
    every_case(chosen, args.set_ups, known)
    if missing := len(wanted) - len(chosen):
        progress(
            f"{missing} cases have no baselines for this version of the simulator, and are left "
            "out. Run `python -m bench.routing.baselines`."
        )
    return 1 if missing else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, required=True, metavar="DIR", help="holds the five public traces")
    add("--ledger", type=Path, required=True, metavar="FILE", help="results so far; it resumes")
    add("--baselines", type=Path, default=KEPT, metavar="FILE", help="default: the kept ones")
    add("--only", nargs="+", default=[], metavar="WORD", help="such as tuning, or gpt azure-code")
    add("--quick", action="store_true", help="four of the tuning cases")
    add("--set-ups", nargs="+", type=Given, choices=list(Given), default=list(Given))
    add("--coarse", action="store_true", help="to 4%%, rounded down, in fewer trials")
    add("--backwards", action="store_true", help="for a second process on the same ledger")
    gc.set_threshold(200_000, 20, 100)  # A run makes many objects, and few cycles.
    try:
        sys.exit(compare(parser.parse_args()))
    except UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
