"""Fits a profile to three points of a published sweep, and predicts the other five.

The sweep is Krai's in MLPerf Endpoints (mlcommons/endpoints_results): Llama 3.1 8B on 8 MI300X,
as 8 vLLM servers behind nginx. The engine settings below are those of its run_metadata.json.
"""

import argparse
import json
import math
import sys
from random import Random
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from bench.harness.command import progress, table
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile
from pdrouter.measure.fit.profile import OUTSIDE, adjusted, scales_of
from pdrouter.measure.fit.solver import Values, solve
from pdrouter.routing.types import Mode
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.percentiles import percentile


class Point(NamedTuple):
    tokens_per_s: float
    tpot_ms: float  # The mean.
    ttft_p90_ms: float


PUBLISHED = {
    32: Point(4401.9, 6.68, 140.1),
    40: Point(5078.1, 7.28, 147.1),
    64: Point(7106.6, 8.31, 192.0),
    128: Point(11442.0, 9.04, 468.0),
    256: Point(16362.3, 10.9, 898.8),
    512: Point(21290.2, 14.6, 1732.6),
    1024: Point(25082.6, 23.4, 3209.4),
    2048: Point(27268.5, 45.2, 6167.1),
}
FITTED_ON = (32, 256, 2048)  # The ends, and the middle on a scale of logarithms.
WEIGHTS = Point(1.0, 1.0, 0.3)
TARGET = 0.10
SERVERS = 8
MAX_NUM_SEQS = 2048
MAX_NUM_BATCHED_TOKENS = 65_536
W4_BYTES = 0.5
LEAST_REQUESTS = 1500
BUDGET = "prefill_budget"


def predict(base: Profile, fitted: Values, concurrency: int, args: argparse.Namespace) -> Point:
    scales = dict(fitted)
    budget = round(scales.pop(BUDGET, MAX_NUM_BATCHED_TOKENS))
    outside, profile = scales.get(OUTSIDE, 0.0) / 1000, adjusted(base, scales)
    machines = [
        Machine(f"mi300x-{n}", profile, max_running=MAX_NUM_SEQS, prefill_budget=budget)
        for n in range(SERVERS)
    ]
    rng, count = Random(args.seed), max(LEAST_REQUESTS, args.waves * concurrency)
    # Each user's next request reaches an engine a random while after the last one's end.
    requests = [
        replace(
            r,
            at=outside * rng.expovariate(1),
            follows=n - concurrency if n >= concurrency else None,
        )
        for n, r in enumerate(generate("llama-3.1-8b", count, seed=args.seed))
    ]
    timings = simulate(Setup(machines, args.policy, placement=Mode.WHOLE, seed=args.seed), requests)
    # The published runs are far longer, so neither the first wave nor the last weighs in them.
    steady = timings[concurrency:-concurrency]
    latency = outside + fmean(timing.ended - timing.due for timing in steady)
    return Point(
        concurrency * fmean(timing.output_tokens for timing in steady) / latency,
        1000 * fmean(timing.tpot for timing in steady),
        1000 * (outside + percentile(sorted(timing.ttft for timing in steady), 0.9)),
    )


def measure(args: argparse.Namespace) -> dict:
    base = load_profile("mi300x:llama-3.1-8b")
    base = replace(base, model=replace(base.model, bytes_per_weight=W4_BYTES))

    def errors(values: Values) -> list[float]:
        return [
            weight * math.log(ours / theirs)
            for users in FITTED_ON
            for weight, ours, theirs in zip(
                WEIGHTS, predict(base, values, users, args), PUBLISHED[users], strict=True
            )
        ]

    # Equal answers make the users move in waves, and how well those hold together decides how
    # much of the prefill shows in TPOT. These two numbers set that.
    waves = {} if args.profile_only else {BUDGET: MAX_NUM_BATCHED_TOKENS, OUTSIDE: 20.0}
    progress("Fitting, which takes about a minute.")
    values = solve(errors, scales_of(base) | waves)
    points = []
    for users, published in PUBLISHED.items():
        ours = predict(base, values, users, args)
        error = Point(*(a / b - 1 for a, b in zip(ours, published, strict=True)))
        figures = {"published": published, "simulated": ours, "error": error}
        named = {key: point._asdict() for key, point in figures.items()}
        points.append({"concurrency": users, "fitted_on": users in FITTED_ON, **named})
    held_out = [point["error"] for point in points if not point["fitted_on"]]
    worst = {name: max(abs(error[name]) for error in held_out) for name in Point._fields}
    passed = max(worst["tokens_per_s"], worst["tpot_ms"]) <= TARGET
    return {"basis": "simulated", "fit": values, "points": points, "worst": worst, "passed": passed}


def render(report: dict) -> list[str]:
    rows = [("concurrency", "tokens/s", "error", "TPOT ms", "error", "P90 TTFT ms", "error")]
    for point in report["points"]:
        row = [f"{point['concurrency']}{' (fitted)' * point['fitted_on']}"]
        for name in Point._fields:
            row += [point["simulated"][name], f"{point['error'][name]:+.1%}"]
        rows.append(row)
    return [
        "Simulated, against Krai's published sweep.",
        "Fitted: " + ", ".join(f"{name} {value:.3g}" for name, value in report["fit"].items()),
        *table(rows),
        "Worst of the other five: "
        + ", ".join(f"{name} {error:.1%}" for name, error in report["worst"].items()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--policy", default="least-loaded", help="stands for nginx (default: %(default)s)")
    add("--profile-only", action="store_true", help="fit neither the step size nor the delay")
    add("--waves", type=int, default=8, help="requests for each user (default: %(default)s)")
    add("--seed", type=int, default=0)
    add("--json", action="store_true")
    args = parser.parse_args()
    report = measure(args)
    print(json.dumps(report, indent=2) if args.json else "\n".join(render(report)))
    sys.exit(0 if report["passed"] else 1)


if __name__ == "__main__":
    main()
