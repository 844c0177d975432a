"""Cisco's mixed-vendor experiment in the simulator: 8 H200 prefill, 8 MI350X decode, gpt-oss-120b.

Nothing is fitted to Cisco's figures from MLPerf Inference v6.1. They are only printed beside ours.
"""

import argparse
import json
from dataclasses import replace
from statistics import fmean, median

from bench.harness.command import progress, table
from pdrouter.cli.arguments import positive_int
from pdrouter.config.settings import PoolSettings, Settings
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
LIMITS = LatencyLimits(ttft_ms=3000, tpot_ms=80)
MLPERF_SECONDS = 600.0
GPUS = 8
KINDS = ("h200", "mi350x")
POLICY = "least-loaded"  # Assumed: their driver's rule is not published.


def split(prefill: tuple[str, int], decode: tuple[str, int]) -> Setup:
    """Each side is so many workers of one GPU."""
    pools = [
        PoolSettings(role.value, role=role, simulated=Hardware(f"{kind}:{MODEL}:1", count))
        for role, (kind, count) in ((Role.PREFILL, prefill), (Role.DECODE, decode))
    ]
    return build_fleet(Settings(pools=pools, policy=POLICY, placement=Mode.SPLIT)).setup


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


def row(name: str, setup: Setup, point: Point, settings: RunSettings, runs: int) -> dict:
    """LoadGen's figure hangs on the length of the last answer, so it is a median."""
    if not point.valid:
        raise SystemExit(f"{name}: no rate is inside the limits")
    timed = replace(settings, seconds=MLPERF_SECONDS, until_steady=False)
    counts = [
        attempt(Simulated(setup), replace(timed, seed=seed), point.rate).point.mlperf_tokens_per_s
        for seed in range(settings.seed, settings.seed + runs)
    ]
    progress(f"{name}: {point.rate:g} a second, {point.tokens_per_s:,.0f}, {median(counts):,.0f}")
    return {
        "layout": name,
        "requests_per_s": point.rate,
        "steady": point.tokens_per_s,
        "loadgen": median(counts),
    }


def measure(settings: RunSettings, runs: int) -> list[dict]:
    """The two systems alone come first."""
    rows = []
    for kind in KINDS:
        count, setup, point = best_split(kind, settings)
        name = f"{kind} alone, {count} prefill + {GPUS - count} decode"
        rows.append(row(name, setup, point, settings, runs))
    for prefill, decode in (KINDS, KINDS[::-1]):
        setup = split((prefill, GPUS), (decode, GPUS))
        point = goodput(setup, settings).point
        rows.append(row(f"{prefill} prefill + {decode} decode", setup, point, settings, runs))
    return rows


def render(rows: list[dict]) -> list[str]:
    cells = [["layout", "requests/s", "steady tokens/s", "of the sum", "LoadGen's", "of the sum"]]
    for each in rows:
        cells.append([each["layout"], each["requests_per_s"]])
        for count in ("steady", "loadgen"):
            cells[-1] += [each[count], f"{each[count] / (rows[0][count] + rows[1][count]):.1%}"]
    return table(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", type=positive_int, default=3, help="of 600 s, for LoadGen's figure (default: 3)")
    add("--seed", type=int, default=0)
    add("--json", action="store_true")
    args = parser.parse_args()
    requests = generate(MODEL, SAMPLES, seed=args.seed)
    settings = RunSettings(
        Scenario.SERVER, requests, LIMITS, seed=args.seed, precision=0.02, until_steady=True
    )
    rows = measure(settings, args.runs)
    if args.json:
        print(json.dumps({"basis": "simulated", "rows": rows}, indent=2))
        return
    prompt = fmean(request.input_tokens for request in requests)
    answer = fmean(request.output_tokens for request in requests)
    print(f"Simulated, with a mean of {prompt:,.0f} tokens in and {answer:,.0f} out.")
    print(*render(rows), sep="\n")
    print(
        f"Cisco measured {PUBLISHED_SUM:,.0f} for the sum and {PUBLISHED_TOGETHER:,.0f} together "
        f"({PUBLISHED_TOGETHER / PUBLISHED_SUM:.1%}), by LoadGen's count."
    )


if __name__ == "__main__":
    main()
