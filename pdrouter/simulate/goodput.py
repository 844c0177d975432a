"""The highest rate at which enough requests meet their limits."""

from collections.abc import Callable, Sequence
from math import sqrt

from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import Request, Timing

WARM_UP_SHARE = 0.1
REQUIRED_SHARE = 0.99
SESSION_SECONDS = 900.0  # Sessions overlap for minutes before their load is steady.
WIDEST_SEARCH = 4096.0  # Times the guess, either way.

Meets = Callable[[Timing], bool]


class MissCounter:
    """Its `note` can end a run, as soon as too few requests can meet their limits."""

    def __init__(self, requests: int, meets: Meets, share: float = REQUIRED_SHARE) -> None:
        self._first = int(requests * WARM_UP_SHARE)
        self._spare = (requests - self._first) * (1 - share) + 1e-9
        self._meets = meets

    @property
    def too_many(self) -> bool:
        return self._spare < 0

    def note(self, index: int, timing: Timing) -> bool:
        if index >= self._first and (timing.error or not self._meets(timing)):
            self._spare -= 1
        return self._spare < 0


def attains(
    setup: Setup, requests: Sequence[Request], meets: Meets, share: float = REQUIRED_SHARE
) -> bool:
    """Whether `share` of the requests meet their limits. The run ends as soon as they cannot."""
    misses = MissCounter(len(requests), meets, share)
    simulate(setup, requests, stop=misses.note)
    return not misses.too_many


def highest_rate(passes: Callable[[float], bool], guess: float, precision: float = 0.02) -> float:
    """A rate that passes, within `precision` of one that fails. 0 if none is found to pass."""
    low, high, factor = 0.0, 0.0, 1 + 4 * precision
    rate = guess
    while not (low and high):
        if not 1 / WIDEST_SEARCH <= rate / guess <= WIDEST_SEARCH:
            return low
        if passes(rate):
            low, rate = rate, rate * factor
        else:
            high, rate = rate, rate / factor
        factor = min(2.0, factor * factor)
    while high > low * (1 + precision):
        middle = sqrt(low * high)
        if passes(middle):
            low = middle
        else:
            high = middle
    return low
