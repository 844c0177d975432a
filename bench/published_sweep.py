"""Predicts a published sweep that nothing was fitted to.

The sweep is Krai's in MLPerf Endpoints (mlcommons/endpoints_results): Llama 3.1 8B on 8 MI300X,
as 8 vLLM servers behind nginx. The engine settings below are those of its run_metadata.json.
"""

import argparse
import json
import sys
from statistics import fmean
from typing import NamedTuple

from bench.harness.command import percentile, table
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile
from pdrouter.routing.types import Mode
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import generate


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
TARGET = 0.20
# The weights are W4A8. MI300X has no FP4, so vLLM widens MXFP4 to BF16 before it multiplies.
PROFILE = "mi300x:llama-3.1-8b:1:bf16"
SERVERS = 8
ENGINE_FLAGS = {"max_running": 2048, "prefill_budget": 65_536}
WAVES = 8
LEAST_REQUESTS = 1500


def predict(profile: Profile, concurrency: int, args: argparse.Namespace) -> Point:
    machines = [Machine(f"server-{n}", profile, **ENGINE_FLAGS) for n in range(SERVERS)]
    requests = generate("llama-3.1-8b", max(LEAST_REQUESTS, WAVES * concurrency), seed=args.seed)
    setup = Setup(machines, args.policy, placement=Mode.WHOLE, seed=args.seed)
    # The published runs are far longer, so neither the first wave nor the last weighs in them.
    steady = simulate(setup, requests, concurrency)[concurrency:-concurrency]
    latency = fmean(timing.ended - timing.due for timing in steady)
    return Point(
        concurrency * fmean(timing.output_tokens for timing in steady) / latency,
        1000 * fmean(timing.tpot for timing in steady),
        1000 * percentile([timing.ttft for timing in steady], 0.9),
    )


def measure(name: str, args: argparse.Namespace) -> dict:
    profile, points = load_profile(name), []
    for users, published in PUBLISHED.items():
        ours = predict(profile, users, args)
        error = Point(*(a / b - 1 for a, b in zip(ours, published, strict=True)))
        figures = {"published": published, "simulated": ours, "error": error}
        points.append({"concurrency": users} | {k: point._asdict() for k, point in figures.items()})
    passed = all(abs(point["error"]["tokens_per_s"]) <= TARGET for point in points)
    return {"basis": "simulated", "profile": name, "points": points, "passed": passed}


def render(report: dict) -> list[str]:
    rows = [("concurrency", "tokens/s", "error", "TPOT ms", "error", "P90 TTFT ms", "error")]
    for point in report["points"]:
        row = [point["concurrency"]]
        for name in Point._fields:
            row += [point["simulated"][name], f"{point['error'][name]:+.1%}"]
        rows.append(row)
    return [f"Simulated on {report['profile']}, against Krai's published sweep.", *table(rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--profile", default=PROFILE, help="of a server (default: %(default)s)")
    add("--policy", default="least-loaded", help="stands for nginx (default: %(default)s)")
    add("--seed", type=int, default=0)
    add("--json", action="store_true")
    args = parser.parse_args()
    report = measure(args.profile, args)
    print(json.dumps(report, indent=2) if args.json else "\n".join(render(report)))
    sys.exit(0 if report["passed"] else 1)


if __name__ == "__main__":
    main()
