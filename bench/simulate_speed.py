"""The CPU time that the simulator takes, in this checkout and in another, by alternating runs.

Each run is a fresh process that imports one checkout. Only `simulate` is timed, not the reading
of the trace. A digest of every request's times shows whether two checkouts agree exactly.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

CASES = ("trace", "trace-no-targets", "gpt-oss")


def play(case: str, shared: Path) -> dict:
    from pdrouter.config.settings import Targets
    from pdrouter.hardware.files import load_profile
    from pdrouter.simulate.run import simulate
    from pdrouter.simulate.setup import Machine, Setup
    from pdrouter.workloads.generators import generate
    from pdrouter.workloads.request import Request

    if case == "gpt-oss":
        model, each = "gpt-oss-120b", 8
        requests = generate(model, 6000, 40.0)
    else:
        model, each = "llama-3.1-8b", 4
        with (shared / "traces" / "mooncake_conversation.jsonl").open() as file:
            rows = map(json.loads, file)
            requests = [
                Request(r["timestamp"] / 1e3, r["input_length"], r["output_length"], ids)
                for r in rows
                if (ids := tuple(r["hash_ids"]))
            ]
    machines = [
        Machine(f"{chip}-{index}", load_profile(f"{chip}:{model}"))
        for chip in ("h200", "mi350x")
        for index in range(each)
    ]
    targets = Targets(ttft_seconds=3.0, tpot_seconds=0.08)
    setup = Setup(machines, targets=Targets() if case == "trace-no-targets" else targets)
    began = time.process_time()
    timings = simulate(setup, requests)
    seconds = time.process_time() - began
    times = repr([(timing.first_token, timing.ended, timing.error) for timing in timings])
    digest = hashlib.sha256(times.encode()).hexdigest()[:8]
    return {"seconds": seconds, "requests": len(requests), "digest": digest}


def run_in(checkout: Path, case: str, shared: Path) -> dict:
    command = [sys.executable, __file__, "--child", "--shared", str(shared), "--cases", case]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--against", type=Path, metavar="CHECKOUT", help="exit with 1 if this one is slower")
    add("--shared", type=Path, default=Path("../shared"), help="default: %(default)s")
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--runs", type=int, default=3, help="of each case in each checkout (default: 3)")
    add("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(play(args.cases[0], args.shared)))
        return
    checkouts = [Path(__file__).parent.parent, *([args.against] if args.against else [])]
    slower = False
    for case in args.cases:
        rounds = [[run_in(it, case, args.shared) for it in checkouts] for _ in range(args.runs)]
        medians = []
        for name, runs in zip(("here", "against"), zip(*rounds, strict=True), strict=False):
            seconds = [run["seconds"] for run in runs]
            medians.append(statistics.median(seconds))
            print(
                f"{case:17} {name:8} {medians[-1]:5.2f} s of CPU ({min(seconds):.2f} to "
                f"{max(seconds):.2f}), {runs[0]['requests']:,} requests, digest {runs[0]['digest']}"
            )
        slower = slower or medians[0] > medians[-1]
    sys.exit(slower)


if __name__ == "__main__":
    main()
