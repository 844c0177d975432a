"""Simulated: the default policy against least-loaded and cache-aware, on drawn cases.

Every third case has a target out of reach, and is judged by the other limit.
"""

import argparse
import gc
import statistics
import sys
from dataclasses import dataclass, replace

from bench.routing.attainment import WARM_UP_SHARE
from bench.routing.draws import Drawn, draw, mean_latency, meets
from bench.routing.output import print_table
from pdrouter.cli.arguments import positive_int
from pdrouter.routing.policies.simple import DEFAULT_POLICY
from pdrouter.simulate.run import simulate

RIVALS = ("least-loaded", "cache-aware")
MOST_POINTS_BEHIND = 3.0
MOST_LATENCY_RATIO = 1.5
WORST_SHOWN = 5


@dataclass(frozen=True)
class Score:
    in_time: float  # In percent, as are the next two.
    in_targets: float  # As the gateway was told them, however far out of reach.
    failed: float
    latency: float


@dataclass(frozen=True)
class Outcome:
    number: int
    words: str
    scores: dict[str, Score]

    @property
    def points_ahead(self) -> float:
        ours, rivals = self.scores[DEFAULT_POLICY], [self.scores[name] for name in RIVALS]
        return min(min(ours.in_time - r.in_time, ours.in_targets - r.in_targets) for r in rivals)

    @property
    def latency_ratio(self) -> float:
        return self.scores[DEFAULT_POLICY].latency / min(self.scores[n].latency for n in RIVALS)

    @property
    def lost(self) -> bool:
        return self.points_ahead <= -MOST_POINTS_BEHIND or self.latency_ratio >= MOST_LATENCY_RATIO


def score(case: Drawn, policy: str) -> Score:
    timings = simulate(replace(case.setup, policy=policy), case.requests)
    counted = timings[int(len(timings) * WARM_UP_SHARE) :]
    shares = (
        100 * statistics.fmean(map(judge, counted))
        for judge in (case.in_time, lambda t: meets(t, case.setup.targets), lambda t: t.error != "")
    )
    return Score(*shares, mean_latency(counted))


def play(seed: int, number: int) -> Outcome:
    case = draw((seed, number), out_of_reach=number % 3 == 2)
    scores = {policy: score(case, policy) for policy in (DEFAULT_POLICY, *RIVALS)}
    return Outcome(number, case.words, scores)


def report(outcomes: list[Outcome], seed: int) -> None:
    ahead = sorted(outcomes, key=lambda outcome: outcome.points_ahead)
    slower = sorted(outcomes, key=lambda outcome: -outcome.latency_ratio)
    points, ratios = [o.points_ahead for o in ahead], [o.latency_ratio for o in slower]
    behind = sum(each <= -MOST_POINTS_BEHIND for each in points)
    slow = sum(each >= MOST_LATENCY_RATIO for each in ratios)
    print_table(
        f"Simulated: {len(outcomes)} cases of seed {seed}, against the better of "
        f"{' and '.join(RIVALS)} in each.",
        ["Measure", "Mean", "Median", "Worst", "Cases lost"],
        [
            [name, *(f"{figure:{form}}" for figure in figures), lost]
            for name, form, figures, lost in (
                (
                    "Requests in time, points ahead",
                    "+.1f",
                    (statistics.fmean(points), statistics.median(points), points[0]),
                    f"{behind} by {MOST_POINTS_BEHIND:g} or more",
                ),
                (
                    "Mean latency, as a ratio",
                    ".2f",
                    (statistics.geometric_mean(ratios), statistics.median(ratios), ratios[0]),
                    f"{slow} at {MOST_LATENCY_RATIO:g} or more",
                ),
            )
        ],
    )
    shown = [*ahead[:WORST_SHOWN], *slower[:WORST_SHOWN], *(o for o in outcomes if o.lost)]
    print_table(
        f"The worst. `--seed {seed} --only N` plays one again.",
        [
            "N",
            "Points",
            "Ratio",
            *(f"{n}: in time, failed, latency" for n in shown[0].scores),
            "Case",
        ],
        [
            [
                outcome.number,
                f"{outcome.points_ahead:+.1f}",
                f"{outcome.latency_ratio:.2f}",
                *(
                    f"{s.in_time:.1f}%, {s.failed:.1f}%, {s.latency:.2f} s"
                    for s in outcome.scores.values()
                ),
                outcome.words,
            ]
            for outcome in {each.number: each for each in shown}.values()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="another gives other cases")
    add("--cases", type=positive_int, default=200, help="default: %(default)s")
    add("--only", type=int, nargs="+", metavar="N", help="these cases of the seed")
    args = parser.parse_args()
    gc.set_threshold(200_000, 20, 100)
    outcomes = [play(args.seed, number) for number in args.only or range(args.cases)]
    report(outcomes, args.seed)
    sys.exit(any(outcome.lost for outcome in outcomes))


if __name__ == "__main__":
    main()
