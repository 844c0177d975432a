"""Has `plan` find the cheapest fleet for a trace with a peak, and checks it with `simulate`.

The trace is an hour of chat, with five minutes in the middle at a higher rate. The plan's own
fleet file is replayed, and then that file with one worker fewer in each pool in turn.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from bench.harness.command import table
from pdrouter.workloads.generators import generate

STAGES = ((1650, False), (300, True), (1650, False))  # Seconds, and whether it is the peak.
FLAGS = "--prices h200=3.5,mi350x=3 --model llama-3.1-70b --ttft-ms 2000 --tpot-ms 40"


def write_trace(path: Path, usual: float, peak: float) -> None:
    lines, start = ["time,input_tokens,output_tokens"], 0
    for seed, (seconds, is_peak) in enumerate(STAGES):
        rate = peak if is_peak else usual
        requests = generate("chat", round(1.2 * rate * seconds), rate, seed)
        kept = (request for request in requests if request.at < seconds)
        lines += [f"{start + r.at:.3f},{r.input_tokens},{r.output_tokens}" for r in kept]
        start += seconds
    path.write_text("\n".join(lines))


def pdrouter(*words: object) -> Any:
    command = [sys.executable, "-m", "pdrouter", *map(str, words), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    return json.loads(done.stdout) if done.stdout else sys.exit(done.returncode)


def check(args: argparse.Namespace, out: Path) -> bool:
    write_trace(trace := out / "trace.csv", args.rate, args.peak)
    plan = pdrouter("plan", *shlex.split(args.flags), "--trace", trace, "--out", out, "--overwrite")
    fleet = yaml.safe_load(plan["fleet_file"])
    rows: list[tuple[object, ...]] = [("Fleet", "$ an hour", "Holds", "In limits", "Worst stretch")]
    verdicts = []
    for short in (None, *fleet["pools"]):
        pools = [p | {"workers": p["workers"][p is short :]} for p in fleet["pools"]]
        if not (pools := [pool for pool in pools if pool["workers"]]):
            continue
        (config := out / "tried.yaml").write_text(yaml.safe_dump(fleet | {"pools": pools}))
        point = pdrouter("simulate", "--config", config, "--trace", trace)["runs"][0]["point"]
        name = f"One fewer in {short['name']}" if short else plan["best"]["layout"]
        price = sum(len(p["workers"]) * p["simulated"]["dollars_per_hour"] for p in pools)
        shares = point["within_limits"], min(it["within_limits"] for it in point["timeline"])
        verdicts.append(point["valid"])
        rows.append((name, price, "yes" if point["valid"] else "no", *(f"{s:.1%}" for s in shares)))
    print("Simulated.", *table(rows), sep="\n")
    return verdicts[0] and not any(verdicts[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--flags", default=FLAGS, help="for plan; default: %(default)s")
    add("--rate", type=float, default=1.0, help="requests a second; default: %(default)s")
    add("--peak", type=float, default=24.0, help="default: %(default)s")
    add("--out", type=Path, metavar="DIR", help="keep the trace and the plan in this folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (out := args.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        sys.exit(0 if check(args, out) else 1)


if __name__ == "__main__":
    main()
