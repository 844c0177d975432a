"""Simulated: what each term of the default policy earns, as the goodput without it."""

import argparse
import gc
import statistics
from math import inf
from pathlib import Path
from unittest.mock import patch

from bench.routing.cases import SESSIONS, Case, Given, cases
from bench.routing.compare import NAMES, QUICK, goodput
from bench.routing.ledger import Ledger
from bench.routing.output import print_table
from bench.routing.trials import Trials
from pdrouter.routing import tuning

# The numbers that switch a term off, and the set-up in which it should matter most.
WITHOUT = {
    "Late binding": ({"LOOKAHEAD_SECONDS": 5.0}, Given.URLS),
    "Short prompts first": ({"ORDER_SLOWDOWN": 0.0}, Given.URLS),
    "A pace that rises with waits": ({"WAIT_GAIN": 0.0}, Given.URLS),
    "A pace that rises with load": ({"BUSY_GAIN": 0.0}, Given.REFUSAL),
    "The cost of a miss": ({"MISS_SECONDS": 0.0}, Given.REFUSAL),
    "The cost of a missed cache": ({"RECOMPUTE_WEIGHT": 0.0}, Given.REFUSAL),
    "The margin on targets": ({"MARGIN": 0.999}, Given.REFUSAL),
    "Taking turns": ({"TURN_SHARE": 0.0}, Given.REFUSAL),
    "The switch to throughput": ({"BATCH_SLOWDOWN": inf}, Given.URLS),
}


def ratio(case: Case, given: Given, usual: float, numbers: dict[str, float]) -> float:
    with patch.multiple(tuning, **numbers):
        return goodput(Trials(case, case.ours), given, case.limits, usual, 1, every=2) / usual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, required=True, metavar="DIR", help="holds the public traces")
    add("--ledger", type=Path, required=True, metavar="FILE", help="of `compare --quick --coarse`")
    args = parser.parse_args()
    gc.set_threshold(200_000, 20, 100)
    chosen = [case for case in cases(args.traces, QUICK) if case.trace != SESSIONS]
    known, rows = Ledger(args.ledger).read(), []
    for term, (numbers, given) in WITHOUT.items():
        ratios = [ratio(case, given, known[case.name, given].rate, numbers) for case in chosen]
        mean = statistics.geometric_mean(ratios) if all(ratios) else 0.0
        rows.append([term, NAMES[given], *(f"{each:.2f}" for each in (*ratios, mean))])
    titles = ["Without", "Set-up", *(case.trace for case in chosen), "Mean"]
    print_table("Simulated goodput, to 4%, over that of the whole policy.", titles, rows)


if __name__ == "__main__":
    main()
