"""The search for the highest valid rate, which every command uses."""

import math
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from pdrouter.measure.results.schema import Point
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.trial import Trial
from pdrouter.workloads.request import MAX_REQUESTS

WIDEST_SEARCH = 4096.0  # Times the guess, either way.
LOWEST_SHARE_OF_GUESS = 1 / 64  # A fleet that misses its limits there does so when idle.
FEWEST_REQUESTS = 10  # Fewer would pass or fail by luck.
USUAL_SPREAD = 0.16
SIMULATED_PRECISION = 0.02


def search(
    run: Callable[[float], Trial], settings: RunSettings, guess: float, spread: float | None = None
) -> tuple[Trial, list[Point]]:
    """The valid trial with the highest rate, or else the gentlest. Then all that were run.

    `spread` is the share by which the guess is likely to be off.
    """
    trials: dict[float, Trial] = {}
    lowest, highest = guess * LOWEST_SHARE_OF_GUESS, math.inf
    if settings.seconds:
        lowest, highest = FEWEST_REQUESTS / settings.seconds, MAX_REQUESTS / settings.seconds / 2

    def passes(wanted: float) -> bool:
        rate = float(f"{min(highest, max(lowest, wanted)):.4g}")
        if rate not in trials:
            trials[rate] = run(rate)
        return bool(trials[rate].point.valid)

    start = min(highest, max(lowest, guess))
    highest_rate(passes, start, settings.precision, spread or USUAL_SPREAD)
    valid = [rate for rate, trial in trials.items() if trial.point.valid]
    best = best_of(trials.values())
    warnings: list[str] = []
    failed = [trial.point for rate, trial in sorted(trials.items()) if rate not in valid]
    if not valid:
        warnings.append(f"No rate was valid, down to {min(trials):g} requests a second.")
    elif not failed:
        warnings.append(f"No rate failed, up to {max(trials):g} requests a second.")
    elif failed[0].generator_bound:
        warnings.append("The load generator was itself a limit at the lowest rate that failed.")
    return replace(best, warnings=warnings + best.warnings), [
        trial.point for trial in trials.values()
    ]


def best_of(trials: Iterable[Trial]) -> Trial:
    by_rate = sorted(trials, key=lambda trial: trial.point.rate or 0.0)
    return next((trial for trial in reversed(by_rate) if trial.point.valid), by_rate[0])


def highest_rate(
    passes: Callable[[float], bool], guess: float, precision: float = 0.02, spread: float = 0.08
) -> float:
    """A rate that passes, within `precision` of one that fails. 0 if none is found to pass."""
    low, high, factor = 0.0, 0.0, 1 + max(spread, precision)
    rate = guess
    while not (low and high):
        if not 1 / WIDEST_SEARCH <= rate / guess <= WIDEST_SEARCH:
            return low
        if passes(rate):
            low, rate = rate, rate * factor
        else:
            high, rate = rate, rate / factor
        factor = min(2.0, factor * factor)
    while high / low > 1 + precision + 1e-9:
        middle = math.sqrt(low * high)
        if passes(middle):
            low = middle
        else:
            high = middle
    return low
