"""Simulated goodput of `least-time` over each case's best baselines, and where it comes from."""

import argparse
import gc
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bench.routing import baselines
from bench.routing.attainment import attains
from bench.routing.cases import Case, Given, cases
from bench.routing.ledger import Found, Ledger
from pdrouter.measure.scenarios.goodput import highest_rate
from pdrouter.output.columns import table
from pdrouter.simulate.setup import Setup

OURS = Given.REFUSAL
FIRST_GUESS = 30.0
Known = Mapping[tuple[str, str], Found]


VARIANTS = tuple(Given)


def search(case: Case, variants: Sequence[str], ledger: Ledger) -> None:
    guess = FIRST_GUESS
    for group in baselines.GROUPS:
        if (case.name, group) not in ledger.read():
            entrant, rate = baselines.best_of(case, group, guess)
            ledger.add(Found(case.name, group, rate, f"{entrant.rule}, {entrant.arrangement}"))
        guess = ledger.read()[case.name, group].rate or guess
    best = max((ledger.read()[case.name, group] for group in baselines.GROUPS), key=_rate_of)
    for variant in variants:
        known = ledger.read()
        if (case.name, variant) not in known:
            guess = known[case.name, OURS].rate if (case.name, OURS) in known else 1.25 * best.rate
            setup = case.ours(Given(variant))
            ledger.add(Found(case.name, variant, _goodput(case, setup, guess or FIRST_GUESS)))


def _goodput(case: Case, setup: Setup, guess: float) -> float:
    return highest_rate(lambda rate: attains(setup, case.requests(rate), case.meets()), guess)


def _rate_of(found: Found) -> float:
    return found.rate


def _baseline(known: Known, case: Case, group: str) -> Found:
    """No baseline reads the TPOT limit, so what one reaches under the tighter it reaches under
    the looser too, whatever the search there found."""
    tighter = known.get((replace(case, limits="interactive").name, group))
    return max(filter(None, (known[case.name, group], tighter)), key=_rate_of)


def report(chosen: Sequence[Case], variants: Sequence[str], known: Known) -> Iterator[str]:
    def ratio(case: Case, variant: str, *groups: str) -> float:
        best = max(_baseline(known, case, group).rate for group in groups)
        return known[case.name, variant].rate / best

    def mean(some: Sequence[Case], variant: str, *groups: str) -> str:
        ratios = [ratio(case, variant, *groups) for case in some]
        return f"{statistics.geometric_mean(ratios):.2f}" if all(ratios) else "0"

    yield "Simulated. Goodput in requests a second, and least-time's over it."
    groups, rows = tuple(baselines.GROUPS), []
    for case in chosen:
        row = [case.name, f"{known[case.name, OURS].rate:.1f}"]
        for group in groups:
            found = _baseline(known, case, group)
            row += [f"{found.rate:.1f}", found.detail, f"{ratio(case, OURS, group):.2f}"]
        rows.append(row)
    yield from table(["case", OURS, *(t for g in groups for t in (g, "by", "ratio"))], rows)
    rows = []
    for kind in dict.fromkeys(case.kind for case in chosen):
        some = [case for case in chosen if case.kind == kind]
        for variant in variants:
            worst = min(ratio(case, variant, *groups) for case in some)
            means = [mean(some, variant, *over) for over in (groups[:1], groups[1:], groups)]
            rows.append([kind, variant, str(len(some)), *means, f"{worst:.2f}"])
    yield "\nGeometric means."
    yield from table(["fleets", "variant", "cases", *groups, "best", "worst case"], rows, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, required=True, metavar="DIR", help="holds the four public traces")
    add("--ledger", type=Path, required=True, metavar="FILE", help="results so far; it resumes")
    add("--only", nargs="+", default=[], metavar="WORD", help="cases whose names hold them all")
    add("--variants", nargs="+", default=[], choices=VARIANTS, help="to run beside the default")
    add("--backwards", action="store_true", help="for a second process on the same ledger")
    args = parser.parse_args()
    gc.set_threshold(50_000, 20, 100)  # A run makes many objects, and few cycles.
    chosen, ledger = list(cases(args.traces, args.only)), Ledger(args.ledger)
    variants = list(dict.fromkeys([OURS, *args.variants]))
    for case in chosen[:: -1 if args.backwards else 1]:
        search(case, variants, ledger)
    print(*report(chosen, variants, ledger.read()), sep="\n")


if __name__ == "__main__":
    main()
