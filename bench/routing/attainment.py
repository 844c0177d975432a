"""Whether enough requests meet limits that are any function of a request, as papers state them."""

from collections.abc import Callable, Sequence

from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import Request, Timing

WARM_UP_SHARE = 0.1
REQUIRED_SHARE = 0.99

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
