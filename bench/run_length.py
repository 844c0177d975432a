"""Whether a default simulated vs-sum gives the ratio of one that is ten times as long.

    python bench/run_length.py [--long-repeats N] -- --simulate h200 mi350x --model gpt-oss-120b

The long run of each of the headline's arms lasts ten times as long as that arm's default runs did,
or in Offline has ten times their requests. It has seeds of its own.
"""

import argparse
import contextlib
import io
from dataclasses import replace
from statistics import fmean
from unittest.mock import patch

import msgspec

from pdrouter.cli.main import build_parser
from pdrouter.measure.results.schema import ArmResult, VsSum
from pdrouter.measure.results.window import RAMP_SHARE
from pdrouter.measure.scenarios.drivers import Simulated
from pdrouter.measure.scenarios.goodput import search
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.trial import attempt
from pdrouter.measure.vs_sum import experiment

TIMES = 10
FIRST_SEED = 100


def default_run(flags: list[str]) -> tuple[VsSum, dict[str, tuple[Simulated, RunSettings]]]:
    """The command's own result, and what it ran each arm with."""
    args = build_parser("bench").parse_args(["bench", "vs-sum", *flags, "--json"])
    with (
        patch.object(experiment, "attempt", wraps=attempt) as calls,
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        args.run(args)
    arms = {call.args[3].partition(",")[0]: call.args[:2] for call in calls.call_args_list}
    return msgspec.json.decode(out.getvalue(), type=VsSum), arms


def long_run(arm: ArmResult, driver: Simulated, settings: RunSettings, seed: int) -> float:
    settings = replace(settings, seed=seed, until_steady=False)
    if settings.scenario is Scenario.OFFLINE:
        count = round(TIMES * fmean(run.requests for run in arm.runs))
        queries = settings.queries(iter([0.0] * count))
        settings = replace(settings, requests=[next(queries) for _ in range(count)])
        return attempt(driver, settings, None).point.tokens_per_s
    sending = fmean(run.window_seconds or 0.0 for run in arm.runs) / (1 - RAMP_SHARE)
    settings = replace(settings, seconds=TIMES * sending)
    guess = fmean(run.rate or 0.0 for run in arm.runs)
    best, _ = search(
        lambda rate: attempt(driver, settings, rate, "", True), settings, guess, settings.precision
    )
    return best.point.tokens_per_s if best.point.valid else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long-repeats", type=int, default=1, metavar="N")
    parser.add_argument("flags", nargs="+", help="of `pdrouter bench vs-sum`, after --")
    args = parser.parse_args()
    result, ran_with = default_run(args.flags)
    headline, arms = result.ratios[0], {arm.name: arm for arm in result.arms}
    print(f"Simulated: {result.target}, {result.scenario}, {result.workload}")
    long = {}
    for name in (*headline.alone, headline.together):
        arm, seeds = arms[name], range(FIRST_SEED, FIRST_SEED + args.long_repeats)
        long[name] = fmean(long_run(arm, *ran_with[name], seed) for seed in seeds)
        runs = [(round(run.tokens_per_s), run.requests, run.steady) for run in arm.runs]
        print(f"{name}: (tokens/s, requests, steady) {runs}, then {long[name]:.0f}", flush=True)
    ratio = long[headline.together] / sum(long[name] for name in headline.alone)
    print(f"Default {headline.value or 0:.1%}, {TIMES} times as long {ratio:.1%}")


if __name__ == "__main__":
    main()
