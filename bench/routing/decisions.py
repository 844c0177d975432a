"""Measured: the CPU time of a decision on a busy simulated fleet, here and in another checkout.

Each run is a fresh process that imports one checkout, and the checkouts take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from pdrouter.config.settings import Targets
from pdrouter.engines.base import Api
from pdrouter.gateway.protocol import request
from pdrouter.hardware.files import load_profile
from pdrouter.output.columns import table
from pdrouter.routing.dispatcher import Dispatcher
from pdrouter.routing.placement import Placer
from pdrouter.routing.types import Choice
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.percentiles import percentile

# Requests a second for each worker, which keep the fleet about two thirds busy.
RATES = {"chat": 20.0, "long-context": 1.0}
TARGETS = {"targets": Targets(2, 0.08, 0.1, True), "none": Targets()}
REQUESTS = {16: 3000, 1000: 9000}
PROMPT_TOKENS = 100_000
FIGURES = ["a placement", "its p99", "deciding, a request", "all events, a request"]

Timed = list[tuple[float, bool]]  # Each call's seconds, and whether it placed a job.


def decision_times(workers: int, workload: str, targets: str, scale: float) -> list[float]:
    """A job that waits is weighed more than once, so the last two figures are for a request."""
    profiles = [load_profile(f"{name}:gpt-oss-120b") for name in ("h200", "mi350x")]
    machines = [Machine(f"w{number}", profiles[number % 2]) for number in range(workers)]
    requests = generate(workload, int(scale * REQUESTS[workers]), RATES[workload] * workers)
    decisions: Timed = []
    events: Timed = []
    with (
        patch.object(Placer, "place", _timed(Placer.place, decisions)),
        patch.object(Dispatcher, "handle", _timed(Dispatcher.handle, events)),
    ):
        simulate(Setup(machines, targets=TARGETS[targets]), requests)
    placed = [seconds for seconds, has_placed in decisions if has_placed]
    warm = sorted(placed[len(placed) // 3 :])
    totals = (sum(seconds for seconds, _ in calls) / len(requests) for calls in (decisions, events))
    return [fmean(warm), percentile(warm, 0.99), *totals]


def hashing_times() -> list[float]:
    """All that the gateway does to read a request, with no chance for a stream to run."""
    calls: Timed = []
    parse = _timed(request.parse, calls)
    for _ in range(200):
        content = os.urandom(2 * PROMPT_TOKENS).hex()
        body = json.dumps({"messages": [{"role": "user", "content": content}]}).encode()
        parse(Api.CHAT, request.read_envelope({}, vetted=False), body, 128)
    return sorted(seconds for seconds, _ in calls)


def _timed(function: Callable[..., object], calls: Timed) -> Callable[..., object]:
    def timed(*arguments: object, **named: object) -> object:
        began = time.thread_time()
        result = function(*arguments, **named)
        calls.append((time.thread_time() - began, isinstance(result, Choice)))
        return result

    return timed


def run_in(checkout: Path, *case: object) -> list[float]:
    command = [sys.executable, "-P", __file__, "--child", json.dumps(case)]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--against", type=Path, metavar="CHECKOUT", help="another one to time")
    add("--workers", nargs="+", type=int, choices=REQUESTS, default=list(REQUESTS))
    add("--workloads", nargs="+", choices=RATES, default=["long-context"])
    add("--targets", nargs="+", choices=TARGETS, default=["targets"])
    add("--runs", type=int, default=2, help="of each, of which the quickest counts; default: 2")
    add("--scale", type=float, default=1.0, help="of a run's length; default: 1")
    add("--child", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(decision_times(*args.child)))
        return
    if args.against and not (args.against / "pdrouter").is_dir():
        parser.error(f"{args.against} is not a checkout of pdrouter.")
    checkouts = [Path(__file__).parents[2], *([args.against] if args.against else [])]
    rows = []
    for case in product(args.workers, args.workloads, args.targets):
        rounds = [[run_in(it, *case, args.scale) for it in checkouts] for _ in range(args.runs)]
        here, *there = (min(runs) for runs in zip(*rounds, strict=True))
        name = "{} workers, {}, {}".format(*case)
        rows.append([name, *(f"{seconds * 1e6:.0f}" for seconds in here)])
        for other in there:
            rows.append(["  the other checkout", *(f"{seconds * 1e6:.0f}" for seconds in other)])
            rows.append(["  ratio", *(f"{a / b:.2f}" for a, b in zip(here, other, strict=True))])
    print(*table(["Measured, in µs of CPU", *FIGURES], rows, 1), sep="\n")
    hashing = hashing_times()
    print(
        f"Reading and hashing {PROMPT_TOKENS:,} tokens: {fmean(hashing) * 1e6:.0f} µs, "
        f"and {percentile(hashing, 0.99) * 1e6:.0f} at p99."
    )


if __name__ == "__main__":
    main()
