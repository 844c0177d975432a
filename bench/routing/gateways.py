"""Simulated: several gateways against one, on each trace, on the two-vendor fleet."""

import argparse
import gc
from dataclasses import replace
from pathlib import Path

from bench.routing.attainment import WARM_UP_SHARE
from bench.routing.baselines import KEPT
from bench.routing.cases import MODELS, Case, Given, cases
from bench.routing.compare import first_guess, goodput
from bench.routing.ledger import Ledger
from bench.routing.output import print_table
from bench.routing.trials import Trials
from pdrouter.cli.arguments import bounded
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup


def served(case: Case, setup: Setup, rate: float) -> str:
    """The share of requests in the limits, and of prompt tokens found in a cache."""
    timings, meets = simulate(setup, case.requests(rate)), case.meets()
    counted = timings[int(len(timings) * WARM_UP_SHARE) :]
    done = [timing for timing in counted if not timing.error]
    hits = sum(t.cached_tokens for t in done) / sum(t.input_tokens for t in done)
    return f"{sum(map(meets, done)) / len(counted):.1%}, {hits:.1%}"


def row(case: Case, args: argparse.Namespace) -> list[str]:
    known = Ledger(KEPT).read() | (Ledger(args.ledger).read() if args.ledger else {})
    one = case.ours(args.set_up)
    several = replace(one, gateways=args.gateways)
    trials = Trials[int](case, lambda gateways: replace(one, gateways=gateways))
    alone = goodput(trials, 1, case.limits, *first_guess(case, args.set_up, known))
    if not alone:
        return [case.trace, "0"]
    shared = goodput(trials, args.gateways, case.limits, alone, 1)
    setups = [one, several]
    if args.handover:
        setups.append(replace(several, handover_at=len(case.requests(alone)) / alone / 2))
    shares = [served(case, setup, alone) for setup in setups]
    return [case.trace, f"{alone:.1f}", f"{shared:.1f}", f"{shared / alone:.0%}", *shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, required=True, metavar="DIR", help="holds the five public traces")
    add("--ledger", type=Path, metavar="FILE", help="of bench.routing.compare, for first guesses")
    add("--model", choices=MODELS, default="llama-3.1-70b", help="default: %(default)s")
    add("--only", nargs="+", default=[], metavar="WORD", help="traces whose names hold them all")
    add("--set-up", type=Given, choices=list(Given), default=Given.TARGETS, help="default: targets")
    add("--gateways", type=bounded(int, 2, 64), default=4, help="default: %(default)s")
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
        f"Simulated: {args.model}, the server limits and the set-up `{args.set_up}`. The columns "
        "after the share are at the goodput of one gateway.",
        [*titles, several, *["With a handover"] * args.handover],
        [row(case, args) for case in cases(args.traces, ["tuning", args.model, *args.only])],
    )


if __name__ == "__main__":
    main()
