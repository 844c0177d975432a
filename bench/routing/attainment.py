"""Whether enough requests meet limits that are any function of a request, as papers state them."""

from collections.abc import Callable, Sequence

from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import Request, Timing

WARM_UP_SHARE = 0.1
REQUIRED_SHARE = 0.99

Meets = Callable[[Timing], bool]


class MissCounter:
    """Its `note` can end a run, as soon as the requests that are left cannot change the verdict."""

    def __init__(self, requests: int, meets: Meets, share: float = REQUIRED_SHARE) -> None:
        self._first = int(requests * WARM_UP_SHARE)
        self._left = requests - self._first
        self._spare = self._left * (1 - share) + 1e-9
        self._meets = meets

    @property
    def too_many(self) -> bool:
        return self._spare < 0

    def note(self, index: int, timing: Timing) -> bool:
        if index >= self._first:
            self._left -= 1
            if timing.error or not self._meets(timing):
                self._spare -= 1
        return not 0 <= self._spare < self._left


def attains(
    setup: Setup, requests: Sequence[Request], meets: Meets, share: float = REQUIRED_SHARE
) -> bool:
    """Whether `share` of the requests meet their limits. The run ends once that is known."""
    misses = MissCounter(len(requests), meets, share)
    simulate(setup, requests, stop=misses.note)
    return not misses.too_many
