"""Cisco's mixed-vendor experiment in the simulator: 8 H200 prefill, 8 MI350X decode, gpt-oss-120b.

Nothing is fitted to Cisco's figures from MLPerf Inference v6.1. They are only printed beside ours.
"""

import argparse
import json
from dataclasses import replace
from statistics import fmean, median

from bench.harness.command import progress, table
from pdrouter.config.settings import PoolSettings, Settings, Targets
from pdrouter.config.simulated import Simulated as Hardware
from pdrouter.measure.results.schema import LatencyLimits, Point
from pdrouter.measure.scenarios.drivers import Simulated
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.simulation import goodput
from pdrouter.measure.scenarios.trial import attempt
from pdrouter.routing.types import Mode, Role
from pdrouter.simulate.fleet import build_fleet
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.generators import generate

PUBLISHED_SUM = 70_085.48  # Tokens a second, by LoadGen's count.
PUBLISHED_TOGETHER = 73_357.62
MODEL = "gpt-oss-120b"
SAMPLES = 6396
TTFT_SECONDS, TPOT_SECONDS = 3.0, 0.08
MLPERF_SECONDS = 600.0
GPUS = 8
KINDS = ("h200", "mi350x")
THEIR_POLICY = "least-loaded"  # Assumed: their driver's rule is not published.
OUR_POLICY = "least-time"


def fleet(policy: str, placement: Mode, *groups: tuple[str, Role, int]) -> Setup:
    """Each group is so many workers of one GPU."""
    pools = [
        PoolSettings(f"{kind}-{role}", role=role, simulated=Hardware(f"{kind}:{MODEL}:1", count))
        for kind, role, count in groups
    ]
    targets = Targets(ttft_seconds=TTFT_SECONDS, tpot_seconds=TPOT_SECONDS)
    settings = Settings(pools=pools, policy=policy, placement=placement, targets=targets)
    return build_fleet(settings).setup


def split(prefill: tuple[str, int], decode: tuple[str, int]) -> Setup:
    groups = (prefill[0], Role.PREFILL, prefill[1]), (decode[0], Role.DECODE, decode[1])
    return fleet(THEIR_POLICY, Mode.SPLIT, *groups)


def without_roles(*kinds: str) -> Setup:
    return fleet(OUR_POLICY, Mode.AUTO, *((kind, Role.BOTH, GPUS) for kind in kinds))


def best_split(kind: str, settings: RunSettings) -> tuple[int, Setup, Point]:
    """The number of prefill workers that serves most. Goodput rises with it, and then falls."""
    setups = {count: split((kind, count), (kind, GPUS - count)) for count in range(1, GPUS)}
    best = GPUS // 2
    point = goodput(setups[best], settings).point
    for direction in (1, -1):
        while (setup := setups.get(best + direction)) is not None:
            higher = point.rate * (1 + settings.precision)
            if not attempt(Simulated(setup), settings, higher, gives_up=True).point.valid:
                break
            best, point = best + direction, goodput(setup, settings, higher).point
    return best, setups[best], point


def row(name: str, setup: Setup, settings: RunSettings, runs: int, found: Point | None = None):
    """LoadGen's figure hangs on the length of the last answer, so it is a median."""
    point = found or goodput(setup, settings).point
    if not point.valid:
        raise SystemExit(f"{name}: no rate is inside the limits")
    timed = replace(settings, seconds=MLPERF_SECONDS, until_steady=False)
    counts = [
        attempt(Simulated(setup), replace(timed, seed=seed), point.rate).point.mlperf_tokens_per_s
        for seed in range(settings.seed, settings.seed + runs)
    ]
    progress(f"{name}: {point.tokens_per_s:,.0f} tokens/s")
    return {
        "layout": name,
        "requests_per_s": point.rate,
        "steady": point.tokens_per_s,
        "loadgen": median(counts) if counts else None,
    }


def measure(settings: RunSettings, runs: int) -> dict[str, list[dict]]:
    """In each list, two systems alone come first."""
    theirs = []
    for kind in KINDS:
        count, setup, point = best_split(kind, settings)
        name = f"{kind} alone, {count} prefill + {GPUS - count} decode"
        theirs.append(row(name, setup, settings, runs, point))
    for prefill, decode in (KINDS, KINDS[::-1]):
        setup = split((prefill, GPUS), (decode, GPUS))
        theirs.append(row(f"{prefill} prefill + {decode} decode", setup, settings, runs))
    fleets = [(f"{kind} alone", without_roles(kind)) for kind in KINDS]
    fleets.append(("together", without_roles(*KINDS)))
    ours = [row(name, setup, settings, 0) for name, setup in fleets]
    return {f"split, {THEIR_POLICY}": theirs, f"no roles, {OUR_POLICY}": ours}


def render(title: str, rows: list[dict]) -> list[str]:
    cells = [[title, "requests/s", "steady tokens/s", "of the sum", "LoadGen's", "of the sum"]]
    for each in rows:
        cells.append([each["layout"], each["requests_per_s"]])
        for count in ("steady", "loadgen"):
            share = each[count] and f"{each[count] / (rows[0][count] + rows[1][count]):.1%}"
            cells[-1] += [each[count], share]
    return [*table(cells), ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", type=int, default=3, help="of 600 s, for LoadGen's figure (default: 3)")
    add("--seed", type=int, default=0)
    add("--json", action="store_true")
    args = parser.parse_args()
    requests = generate(MODEL, SAMPLES, seed=args.seed)
    limits = LatencyLimits(ttft_ms=1000 * TTFT_SECONDS, tpot_ms=1000 * TPOT_SECONDS)
    settings = RunSettings(
        Scenario.SERVER, requests, limits, seed=args.seed, precision=0.02, until_steady=True
    )
    results = measure(settings, args.runs)
    if args.json:
        print(json.dumps({"basis": "simulated", **results}, indent=2))
        return
    prompt = fmean(request.input_tokens for request in requests)
    answer = fmean(request.output_tokens for request in requests)
    print(f"Simulated, with a mean of {prompt:,.0f} tokens in and {answer:,.0f} out.\n")
    for title, rows in results.items():
        print(*render(title, rows), sep="\n")
    print(
        f"Cisco measured {PUBLISHED_SUM:,.0f} for the sum and {PUBLISHED_TOGETHER:,.0f} together "
        f"({PUBLISHED_TOGETHER / PUBLISHED_SUM:.1%}), by LoadGen's count."
    )


if __name__ == "__main__":
    main()
