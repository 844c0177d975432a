"""Simulated: several gateways against one, on each trace, on the two-vendor fleet."""

import argparse
import gc
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

from bench.routing.attainment import WARM_UP_SHARE
from bench.routing.baselines import KEPT
from bench.routing.cases import MODELS, Case, Given, cases
from bench.routing.compare import first_guess, goodput
from bench.routing.ledger import Ledger
from bench.routing.output import print_table
from bench.routing.trials import Trials
from pdrouter.cli.arguments import bounded, positive_int
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup


def served(case: Case, setup: Setup, rate: float) -> tuple[float, float]:
    """The share of requests in the limits, and of prompt tokens found in a cache."""
    timings, meets = simulate(setup, case.requests(rate)), case.meets()
    counted = timings[int(len(timings) * WARM_UP_SHARE) :]
    done = [timing for timing in counted if not timing.error]
    hits = sum(t.cached_tokens for t in done) / sum(t.input_tokens for t in done)
    return sum(map(meets, done)) / len(counted), hits


def row(case: Case, args: argparse.Namespace) -> list[str]:
    """Means over the seeds, since on a bursty trace one seed can differ from the next by 10%."""
    known = Ledger(KEPT).read() | (Ledger(args.ledger).read() if args.ledger else {})
    ours, seeds = case.ours(args.set_up), range(args.seeds)
    trials = Trials[tuple[int, int]](case, lambda it: replace(ours, gateways=it[0], seed=it[1]))
    guess, stride = first_guess(case, args.set_up, known)
    rates: dict[int, list[float]] = {1: [], args.gateways: []}
    for seed, gateways in product(seeds, rates):
        rates[gateways].append(goodput(trials, (gateways, seed), case.limits, guess, stride))
        guess, stride = rates[gateways][-1] or guess, 2
    alone, shared = map(fmean, rates.values())
    if not alone:
        return [case.trace, "0"]
    setups = [ours, replace(ours, gateways=args.gateways)]
    if args.handover:
        setups.append(replace(setups[1], handover_at=len(case.requests(alone)) / alone / 2))
    cells = [f"{fmean(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in rates.values()]
    cells.append(f"{shared / alone:.0%}")
    for setup in setups:
        runs = [served(case, replace(setup, seed=seed), alone) for seed in seeds]
        cells.append(", ".join(f"{fmean(shares):.1%}" for shares in zip(*runs, strict=True)))
    return [case.trace, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, required=True, metavar="DIR", help="holds the five public traces")
    add("--ledger", type=Path, metavar="FILE", help="of bench.routing.compare, for first guesses")
    add("--model", choices=MODELS, default="llama-3.1-70b", help="default: %(default)s")
    add("--only", nargs="+", default=[], metavar="WORD", help="traces whose names hold them all")
    add("--set-up", type=Given, choices=list(Given), default=Given.TARGETS, help="default: targets")
    add("--gateways", type=bounded(int, 2, 64), default=4, help="default: %(default)s")
    add("--seeds", type=positive_int, default=3, help="to average over; default: %(default)s")
    add("--handover", action="store_true", help="also a run that loses its leader halfway")
    args = parser.parse_args()
    gc.set_threshold(200_000, 20, 100)
    several = f"{args.gateways} gateways"
    titles = [
        "Trace",
        "Goodput, 1 gateway",
        several,
        "Share",
        "In limits and cache hits, 1 gateway",
    ]
    print_table(
        f"Simulated: {args.model}, the server limits and the set-up `{args.set_up}`, over "
        f"{args.seeds} seeds. The columns after the share are at the goodput of one gateway.",
        [*titles, several, *["With a handover"] * args.handover],
        [row(case, args) for case in cases(args.traces, ["tuning", args.model, *args.only])],
    )


if __name__ == "__main__":
    main()
