"""The tenants' traffic, and what is judged of it. The live and simulated runs share these."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from msgspec import structs

from pdrouter.config.settings import Targets
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request, Timing

TARGETS = Targets(ttft_seconds=2.0, tpot_seconds=0.08)
LENGTH_RATIO = 0.5  # Lengths are drawn evenly from this share of the longest up to it.


@dataclass(frozen=True)
class Load:
    tenant: str
    input_tokens: int
    output_tokens: int

    def requests(self, rate: float, seconds: float) -> list[Request]:
        seed, lengths = self.input_tokens, (self.input_tokens, self.output_tokens)
        drawn = generate("fixed", int(rate * seconds), rate, seed, *lengths, LENGTH_RATIO)
        return [structs.replace(request, tenant=self.tenant, blocks=()) for request in drawn]

    def capacity(self, setup: Setup, users: int) -> float:
        """The simulated requests a second that the fleet serves to so many users, with no target."""
        timings = simulate(replace(setup, targets=Targets()), self.requests(1, 4 * users), users)
        ends = sorted(timing.ended for timing in timings)
        return 2 * users / (ends[3 * users] - ends[users])


def merged(*loads: Sequence[Request]) -> list[Request]:
    return sorted((request for load in loads for request in load), key=attrgetter("at"))


def of(tenant: str, requests: Sequence[Request], timings: Sequence[Timing]) -> list[Timing]:
    return [t for request, t in zip(requests, timings, strict=True) if request.tenant == tenant]


def in_target(timings: Sequence[Timing]) -> float:
    def meets(timing: Timing) -> bool:
        if timing.error or timing.ttft is None:
            return False
        return timing.ttft <= TARGETS.ttft_seconds and (timing.tpot or 0) <= TARGETS.tpot_seconds

    return sum(map(meets, timings)) / len(timings)


def served(timings: Sequence[Timing], start: float, end: float) -> float:
    """Requests a second."""
    return sum(start <= t.ended < end for t in timings if not t.error) / (end - start)
