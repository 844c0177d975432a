"""The tenants' traffic, and what is judged of it. The live and simulated runs share these."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from msgspec import structs

from pdrouter.config.settings import Targets
from pdrouter.hardware.files import load_profile
from pdrouter.measure.results.stats import meets
from pdrouter.measure.scenarios.simulation import limits_of
from pdrouter.routing.types import Role, TenantSpec
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request, Timing

TARGETS = Targets(ttft_seconds=2.0, tpot_seconds=0.08)
LENGTH_RATIO = 0.5  # Lengths are drawn evenly from this share of the longest up to it.


@dataclass(frozen=True)
class Load:
    tenant: str
    input_tokens: int
    output_tokens: int
    users: int  # For each worker, that fill it.

    def requests(self, rate: float, seconds: float, start: float = 0.0) -> list[Request]:
        seed, lengths = self.input_tokens, (self.input_tokens, self.output_tokens)
        drawn = generate("fixed", int(1.5 * rate * seconds), rate, seed, *lengths, LENGTH_RATIO)
        return [
            structs.replace(request, at=start + request.at, tenant=self.tenant, blocks=())
            for request in drawn
            if request.at < seconds
        ]

    def capacity(self, setup: Setup) -> float:
        """The requests a second that the simulated fleet serves to it alone, with no target."""
        users = self.users * len(setup.machines)
        alone = replace(setup, targets=Targets(), tenants=())
        ends = sorted(each.ended for each in simulate(alone, self.requests(1, 9 * users), users))
        return 5 * users / (ends[7 * users] - ends[2 * users])


BULK = Load("bulk", 16_000, 128, users=24)
CHAT = Load("chat", 1_000, 256, users=192)


def fleet(profile: str, workers: int, prefill: int = 0, bulk_weight: float = 1.0) -> Setup:
    """The first `prefill` workers prefill, and the rest decode. With none, they have no roles."""
    roles = [Role.PREFILL] * prefill + [Role.DECODE if prefill else Role.BOTH] * (workers - prefill)
    machines = [Machine(f"w{n}", load_profile(profile), role) for n, role in enumerate(roles)]
    tenants = TenantSpec(BULK.tenant, bulk_weight), TenantSpec(CHAT.tenant)
    return Setup(machines, targets=TARGETS, tenants=tenants)


def merged(*loads: Sequence[Request]) -> list[Request]:
    return sorted((request for load in loads for request in load), key=attrgetter("at"))


def in_target(timings: Sequence[Timing]) -> float:
    return sum(meets(timing, limits_of(TARGETS)) for timing in timings) / len(timings)


def served(timings: Sequence[Timing], start: float, end: float) -> float:
    """Requests a second."""
    return sum(start <= t.ended < end for t in timings if not t.error) / (end - start)
