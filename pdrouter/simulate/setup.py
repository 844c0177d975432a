"""What a simulation is run on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Protocol

from kvtransfer.format import KvClaim
from pdrouter.config.settings import Limits, PoolSettings, Targets
from pdrouter.hardware.capacity import MAX_RUNNING, PREFILL_BUDGET, WindowKv
from pdrouter.hardware.profile import Profile
from pdrouter.routing.events import Action, Event
from pdrouter.routing.policies.simple import DEFAULT_POLICY
from pdrouter.routing.types import Leg, Mode, Role, TenantSpec
from pdrouter.workloads.request import Request


class Router(Protocol):
    """What a simulation needs of a dispatcher."""

    @property
    def watched(self) -> Sequence[Leg]: ...

    def handle(self, event: Event, now: float) -> list[Action]: ...


@dataclass(frozen=True)
class Machine:
    """A simulated worker's hardware and engine flags."""

    name: str
    profile: Profile
    role: Role = Role.BOTH
    link_gbit_per_s: float = 320.0  # Usable, each way, and shared by its transfers.
    topology: Mapping[str, str] = field(default_factory=dict)
    kv: KvClaim | None = None  # Workers pair only if their formats fit.
    max_running: int = MAX_RUNNING
    prefill_budget: int = PREFILL_BUDGET
    max_inflight: int = PoolSettings("").max_inflight
    # vLLM samples in a prompt's last step. The built-in worker takes one more step.
    samples_with_prefill: bool = True
    slows_at: float | None = None  # From this time on, its steps take `slowdown` times as long.
    slowdown: float = 1.0
    # From these times on it passes its probes, but ends each new leg at once.
    fails_at: float = inf  # With an error.
    empties_at: float = inf  # With no output, and no KV handle.
    recovers_at: float = inf  # From all three.

    @property
    def longest_tokens(self) -> int:
        """Of a prompt and answer that its memory holds."""
        return WindowKv.of(self.profile).longest(self.profile.kv_tokens)


@dataclass(frozen=True)
class Setup:
    machines: Sequence[Machine]
    policy: str = DEFAULT_POLICY
    prefill_policy: str | None = None
    decode_policy: str | None = None
    placement: Mode = Mode.AUTO
    targets: Targets = field(default_factory=Targets)  # What the gateways are told.
    limits: Limits = field(default_factory=Limits)
    tenants: Sequence[TenantSpec] = ()  # A request's tenant that is not listed has a weight of 1.
    gateways: int = 1  # They share one dispatcher, and each request goes to one at random.
    link_seconds: float = 0.0005  # From a follower to the leader, and again back.
    handover_at: float | None = None  # When the leader's dispatcher is lost, if there are several.
    # Caps on one transfer between workers whose labels differ, such as {"zone": 25.0}.
    crossing_gbit_per_s: Mapping[str, float] = field(default_factory=dict)
    noise: float = 0.05  # The standard deviation of a step's time, as a share of it.
    metrics_age_seconds: float = 1.0
    # With KV events a gateway knows each cache and each prompt's length. Without, it guesses
    # the first from what it sent, and misjudges the second by up to `token_error`.
    kv_events: bool = False
    token_error: float = 0.1
    seed: int = 0
    users_pause: bool = False  # Whether a closed loop keeps the pauses between a session's turns.
    # Makes another router, to run in the dispatcher's place. It is given the run's requests.
    router: Callable[[Sequence[Request]], Router] | None = None
