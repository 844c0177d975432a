"""Refits the worker model's constants to published runs, and reports its errors on runs left out.

A layout is an accelerator, a model and a width. Each is predicted by a fit that saw none of its
runs, under any engine. docs/calibration.md has the method.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from math import inf
from pathlib import Path
from random import Random

import msgspec

from bench.calibration import mlperf, simulated
from bench.calibration.fitting import can_fit, fit, profile_of, quick_times, runs_here
from bench.calibration.runs import CREDITS, Run, read
from bench.harness.command import percentile, progress, table
from pdrouter.hardware.calibration import FITTED, Calibration
from pdrouter.hardware.constants import Error

TARGETS = (0.07, 0.20, 0.20)  # TPOT's median and 95th percentile, and TTFT's median.
MOST_USERS = 1024  # Of a sampled run. Larger ones take minutes each.

Errors = tuple[float, float]  # Of TPOT and TTFT, as shares of the published times.


def errors_of(run: Run, times: tuple[float, float]) -> Errors:
    return abs(times[0] / run.tpot_ms - 1), abs(times[1] / run.ttft_ms - 1)


def quickly(run: Run, calibration: Calibration) -> Errors:
    return errors_of(run, quick_times(profile_of(run.worker, calibration), run))


def by_simulator(run: Run, calibration: Calibration) -> Errors:
    workers = [worker for worker in (run.worker, run.prefill) if worker]
    if not all(map(runs_here, workers)):
        return inf, inf
    return errors_of(run, simulated.times_ms(run, *(profile_of(w, calibration) for w in workers)))


def figures(errors: Iterable[Errors]) -> tuple[float, float, float]:
    tpot, ttft = zip(*errors, strict=True)
    return percentile(tpot, 0.5), percentile(tpot, 0.95), percentile(ttft, 0.5)


def grouped(runs: Iterable[Run], key: Callable[[Run], object]) -> dict:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(sorted(groups.items()))


def fits_without(runs: Sequence[Run], key: Callable[[Run], object]) -> dict[object, Calibration]:
    progress(f"Fitting {len(groups := grouped(runs, key))} times.")
    return {left: fit([run for run in runs if key(run) != left]) for left in groups}


def with_errors(whole: Calibration, runs: Sequence[Run], held: dict) -> Calibration:
    """Each error is that of fits which were denied what such a profile lacks."""

    def error(among: Sequence[Run], fits: dict, key: Callable[[Run], object]) -> Error:
        sound = [run for run in among if run.is_sound] or among
        median, p95, _ = figures(quickly(run, fits[key(run)]) for run in sound)
        return Error(round(median, 3), round(p95, 3))

    def denied(key: Callable[[Run], object], among: Sequence[Run] = runs) -> Error:
        return error(among, fits_without(runs, key), key)

    pairs = grouped(runs, lambda run: run.pair)
    entries = [
        msgspec.structs.replace(
            entry, error=error(pairs[entry.accelerator, entry.engine], held, lambda r: r.layout)
        )
        for entry in whole.entries
    ]
    shared = [run for run in runs if sum(chip == run.pair[0] for chip, _ in pairs) > 1]
    return msgspec.structs.replace(
        whole,
        credits=[*CREDITS, mlperf.CREDIT],
        entries=entries,
        usual=msgspec.structs.replace(whole.usual, error=denied(lambda run: run.architecture)),
        other_engine=denied(lambda run: run.pair[1], shared),
        other_accelerator=denied(lambda run: run.pair[0]),
    )


def kind_of(run: Run) -> str:
    if run.prefill:
        return "split, with worker counts" if run.counts else "split, with no worker counts"
    if not run.is_one_worker:
        return "whole by its label, on a rack"
    return f"whole, {run.worker.engine}, {'DeepSeek' if run.is_deepseek else 'other models'}"


def line(title: str, count: int, errors: Sequence[Errors]) -> list[object]:
    shares = (f"{share:.1%}" if share < inf else "cannot run" for share in figures(errors))
    return [title, count, len(errors), *shares]


def held_out(runs: Sequence[Run], fit_for: Callable[[Run], Calibration], size: int) -> list[tuple]:
    """Each group's title, its number of runs, and the errors of those that were simulated."""

    @cache
    def errors(run: Run) -> Errors:
        return by_simulator(replace(run, counts=run.counts or (1, 1)), fit_for(run))

    def sample(among: Sequence[Run]) -> list[Run]:
        small = [run for run in among if run.load.concurrency <= MOST_USERS]
        return Random(0).sample(small, min(size, len(small)))

    judged = [run for run in runs if run.is_judged]
    vendors = grouped(judged, lambda run: run.vendor)
    sound = {f"{name}, sound runs": [r for r in of if r.is_sound] for name, of in vendors.items()}
    layouts = grouped(judged, lambda run: ":".join(map(str, run.layout)))
    groups = [(title, of, of) for title, of in (vendors | sound | layouts).items()]
    for name, of in vendors.items():
        equal = [replace(run, load=replace(run.load, shortest=1.0)) for run in sample(of)]
        groups.append((f"{name}, if all lengths are equal", of, equal))
    others = grouped((run for run in runs if not run.is_judged), kind_of)
    groups += [(title, of, sample(of)) for title, of in others.items()]
    progress("Simulating.")
    return [(title, len(of), list(map(errors, tried))) for title, of, tried in groups]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--measured", type=Path, default=Path("../shared/measured"), metavar="DIR")
    add("--sample", type=int, default=30, help="runs simulated of each other kind (default: 30)")
    add("--check", action="store_true", help=f"leave {FITTED.name} as it is")
    args = parser.parse_args()
    try:
        runs, offline = read(args.measured), mlperf.read(args.measured)
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}. Pass --measured.")
    fitted = [run for run in runs if can_fit(run)]
    whole = mlperf.with_scales(fit(fitted), offline)
    held = fits_without(fitted, lambda run: run.layout)
    if not args.check:
        text = msgspec.json.format(msgspec.json.encode(with_errors(whole, fitted, held)), indent=1)
        FITTED.write_bytes(text + b"\n")
    groups = held_out(runs, lambda run: held.get(run.layout, whole), args.sample)
    rows = [("Simulated, left out", "Runs", "Tried", "TPOT median", "TPOT p95", "TTFT median")]
    rows += [line(*group) for group in groups]
    rates = [("MLPerf Offline, tokens/s a GPU", "Published", "Estimated", "Share")]
    for key, published in offline.items():
        ours = mlperf.offline_rate(*key, whole)
        rates.append((" ".join(key), published, ours, f"{ours / published:.0%}"))
    print(*table(rows), "", *table(rates), sep="\n")
    reached = [figures(errors) for title, _, errors in groups if title in ("amd", "nvidia")]
    sys.exit(any(a > b for each in reached for a, b in zip(each, TARGETS, strict=True)))


if __name__ == "__main__":
    main()
