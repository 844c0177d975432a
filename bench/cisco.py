"""Cisco's mixed-vendor experiment in the simulator: 8 H200 prefill, 8 MI350X decode, gpt-oss-120b.

Nothing is fitted to Cisco's figures from MLPerf Inference v6.1. They are only printed beside ours.
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median

from bench.harness.command import progress, table
from pdrouter.cli.arguments import positive_float, positive_int
from pdrouter.config.settings import PoolSettings, Settings, Targets
from pdrouter.config.simulated import Simulated as Hardware
from pdrouter.measure.results.schema import LatencyLimits
from pdrouter.measure.scenarios.drivers import Simulated
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.simulation import goodput
from pdrouter.measure.scenarios.trial import Trial, attempt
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
TARGETS = Targets(LIMITS.ttft_ms / 1000, LIMITS.tpot_ms / 1000)
GPUS = 8
KINDS = ("h200", "mi350x")
PARTS = ("cisco", "fixed", "auto")
POLICY = "least-loaded"  # Assumed: their driver's rule is not published.


def fleet(pools: Sequence[tuple[str, Role, int]], **routing: object) -> Setup:
    """Each pool is so many workers of one GPU, and is named for its accelerator."""
    listed = [
        PoolSettings(f"{kind}-{role}", role=role, simulated=Hardware(f"{kind}:{MODEL}:1", count))
        for kind, role, count in pools
        if count
    ]
    return build_fleet(Settings(pools=listed, **routing)).setup


def split(kinds: Sequence[str], prefill: int) -> Setup:
    """So many workers prefill, taken from the systems in this order. The rest decode."""
    pools = []
    for place, kind in enumerate(kinds):
        count = min(GPUS, max(0, prefill - place * GPUS))
        pools += [(kind, Role.PREFILL, count), (kind, Role.DECODE, GPUS - count)]
    return fleet(pools, policy=POLICY, placement=Mode.SPLIT)


def best_split(kinds: Sequence[str], settings: RunSettings) -> tuple[str, Setup, Trial]:
    """The number of prefill workers that serves most. Goodput rises with it, and then falls."""
    workers = GPUS * len(kinds)
    setups = {count: split(kinds, count) for count in range(1, workers)}
    best = workers // 2
    trial = goodput(setups[best], settings)
    for direction in (1, -1):
        while (setup := setups.get(best + direction)) is not None:
            higher = trial.point.rate * (1 + settings.precision)
            if not attempt(Simulated(setup), settings, higher, gives_up=True).point.valid:
                break
            best, trial = best + direction, goodput(setup, settings, higher)
    return f"{best} prefill + {workers - best} decode", setups[best], trial


def row(name: str, setup: Setup, trial: Trial, settings: RunSettings, runs: int) -> dict:
    """LoadGen's figure hangs on the length of the last answer, so it is a median."""
    point = trial.point
    if not point.valid:
        raise SystemExit(f"{name}: no rate is inside the limits")
    timed = replace(settings, seconds=settings.seconds or MLPERF_SECONDS, until_steady=False)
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
        "split": point.split_share,
        "h200_prefills": _share_of("h200", trial.prefills),
        "h200_decodes": _share_of("h200", trial.decodes),
    }


def _share_of(kind: str, legs: Mapping[str, int]) -> float:
    return sum(count for name, count in legs.items() if name.startswith(kind)) / sum(legs.values())


def layouts(settings: RunSettings, parts: Sequence[str]) -> Iterator[tuple[str, Setup, Trial]]:
    """The two systems alone come first."""
    for kind in KINDS:
        name, setup, trial = best_split([kind], settings)
        yield f"{kind} alone, {name}", setup, trial
    for first, second in (KINDS, KINDS[::-1]) if "cisco" in parts else ():
        setup = split([first, second], GPUS)
        yield f"{first} prefill + {second} decode", setup, goodput(setup, settings)
    for kinds in (KINDS, KINDS[::-1]) if "fixed" in parts else ():
        name, setup, trial = best_split(kinds, settings)
        yield f"both, {name}, {kinds[0]} first to prefill", setup, trial
    for kinds in (KINDS[:1], KINDS[1:], KINDS) if "auto" in parts else ():
        setup = fleet([(kind, Role.BOTH, GPUS) for kind in kinds], targets=TARGETS)
        yield f"{' + '.join(kinds)}, no roles, {setup.policy}", setup, goodput(setup, settings)


def render(rows: list[dict]) -> list[str]:
    cells = [["layout", "requests/s", "steady tokens/s", "of the sum", "LoadGen's", "of the sum"]]
    cells[0] += ["split", "prefills on H200", "decodes on H200"]
    for each in rows:
        cells.append([each["layout"], each["requests_per_s"]])
        for count in ("steady", "loadgen"):
            cells[-1] += [each[count], f"{each[count] / (rows[0][count] + rows[1][count]):.1%}"]
        cells[-1] += [f"{each[key]:.0%}" for key in ("split", "h200_prefills", "h200_decodes")]
    return table(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", type=positive_int, default=3, help="of 600 s, for LoadGen's figure (default: 3)")
    add("--parts", nargs="*", choices=PARTS, default=list(PARTS), help="beside the systems alone")
    add("--seconds", type=positive_float, help="of every run; default: until it is steady")
    add("--seed", type=int, default=0)
    add("--json", action="store_true")
    args = parser.parse_args()
    requests = generate(MODEL, SAMPLES, seed=args.seed)
    settings = RunSettings(
        Scenario.SERVER,
        requests,
        LIMITS,
        args.seconds,
        args.seed,
        precision=0.02,
        until_steady=not args.seconds,
    )
    rows = [row(*found, settings, args.runs) for found in layouts(settings, args.parts)]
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
