"""The nouns of routing."""

from collections.abc import Mapping
from enum import StrEnum
from math import inf
from typing import Final

from msgspec import Struct

from kvtransfer.format import KvClaim
from pdrouter.routing.prefix.approximate import PrefixHash

TICK_SECONDS: Final = 0.25
# The terms of a worker's learned times: prefill, step, then each link. None if not timed.
Speeds = tuple[tuple[float, float, float] | None, ...]


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    BOTH = "both"


class Phase(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    WHOLE = "whole"


# Naming a member through its class takes 0.1 µs, many times in each request.
PREFILL: Final = Phase.PREFILL
DECODE: Final = Phase.DECODE


class Mode(StrEnum):
    """Which placements the operator prefers."""

    AUTO = "auto"
    SPLIT = "split"
    WHOLE = "whole"


class Intent(StrEnum):
    """What the operator wants of a worker. Running legs finish whatever it is."""

    SERVE = "serve"
    DRAIN = "drain"
    LEAVE = "leave"  # Drain, then be forgotten.


class Why(StrEnum):
    """Why a placement is split or whole."""

    PAIR_AVAILABLE = "pair_available"
    WHOLE_PREFERRED = "whole_preferred"  # By `--placement whole`, or by the role `both`.
    UNSPLITTABLE = "unsplittable"
    HANDOFF_FAILED = "handoff_failed"  # In an earlier attempt.
    NO_PARTNER = "no_partner"  # The other role is down or doubted, or its KV does not fit.
    UNPROVEN = "unproven_pair"  # A partner fits, but the pair has not passed its probe.
    SOONER_WHOLE = "sooner_whole"  # A handoff would cost more time than it saves.


class Fault(StrEnum):
    """Why a leg ended badly."""

    REJECTED = "rejected"  # A 4xx: the request is at fault, and would be anywhere.
    DECLINED = "declined"  # A 4xx that is this worker's own: it lacks a route, model or response.
    TOO_LONG = "too_long"  # For this worker's context.
    BUSY = "busy"  # The worker is well, and asks us to try another.
    UNREACHABLE = "unreachable"  # No connection, so the worker never saw the request.
    ERROR = "error"
    LOST = "lost"  # The connection ended before the answer did.
    TIMEOUT = "timeout"
    NO_HANDOFF = "no_handoff"  # The prefill answered without a usable KV handle.
    STALE = "stale"  # A lease or an idle connection ran out; nobody is at fault.


class Refusal(StrEnum):
    UNKNOWN_MODEL = "unknown_model"
    NO_WORKER = "no_worker"
    KV_MISMATCH = "kv_mismatch"  # Workers are up, but no pair is proven and none serves whole.
    QUEUE_FULL = "queue_full"
    QUEUE_TIMEOUT = "queue_timeout"
    LATE = "late"  # It could not have met the targets.
    DISPLACED = "displaced"  # A more urgent request took its place in a full queue.
    RATE_LIMITED = "rate_limited"  # By its tenant's limits.
    CRASHES_WORKERS = "crashes_workers"
    FAILED = "failed"  # The last leg's failure stands.


class Slo(Struct, frozen=True):
    """The operator's latency targets, in seconds."""

    ttft: float | None = None
    ttft_per_token: float = 0.0  # Added for each token of the prompt.
    tpot: float | None = None
    refuse_late: bool = False

    def ttft_for(self, prompt_tokens: float) -> float:
        """Infinite if there is no target."""
        return (self.ttft or inf) + self.ttft_per_token * prompt_tokens


class TenantSpec(Struct, frozen=True):
    name: str
    weight: float = 1.0
    slo: Slo | None = None  # In place of the fleet's.
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None


class Allowance(Struct, frozen=True):
    """One limit for each minute, as it stands."""

    limit: int
    remaining: int
    reset_seconds: float  # Until all of it is back.


class Quota(Struct, frozen=True):
    """A tenant's limits, when one of them has refused a request."""

    exceeded: str  # The name of that limit in `TenantSpec`.
    retry_seconds: float
    requests: Allowance | None = None
    tokens: Allowance | None = None


class Share(StrEnum):
    """Of a job's tenant, among those that want the same workers."""

    UNCONTESTED = "uncontested"  # None is over its share.
    WITHIN = "within"
    OVER = "over"


class WorkerSpec(Struct, frozen=True):
    name: str
    role: Role
    dialect: str
    serves_whole: bool = True
    takes_legs: bool = True
    legs_together: bool = False
    lease_seconds: float = 30.0
    can_release: bool = True
    max_inflight: int = 16_384
    kv: KvClaim | None = None  # As the operator declared it.
    topology: Mapping[str, str] = {}
    takes_adapter_suffix: bool = False  # Whether it serves `MODEL:ADAPTER`, which it does not list.
    first_rank: str = ""  # Of its server, if that has several.
    gpus: float = 1.0

    @property
    def server(self) -> str:
        """One name for all the ranks of a server, which die together."""
        return self.first_rank or self.name


class Job(Struct, frozen=True, omit_defaults=True):
    """What routing knows of a request."""

    id: int
    model: str | None
    tokens: int  # The prompt's length, estimated.
    prefix_hashes: tuple[PrefixHash, ...] = ()
    split_by: frozenset[str] = frozenset()  # The dialects that can split it.
    runs_model: bool = True  # Tokenizing does not, so any worker can do it.
    session: str = ""
    streamed: bool = True  # Otherwise nothing is heard of its answer until the end.
    priority: int = 0  # Lower is more urgent.
    flex: bool = False  # Background work: it has no target, and runs only on slack.
    # Prompt tokens in each worker's cache, for the workers whose KV events tell.
    held: Mapping[str, int] | None = None
    fingerprint: int = 0  # A hash of the request's path and body.
    stored: int = 0  # A hash of the id of the stored response that it needs, if any.
    process: int = 0  # Which of the gateway's processes relays it.
    tenant: str = ""  # Without one, it is not billed.
    sequences: int = 1
    is_further: bool = False  # Whether it is a request's sequence after the first.
    is_one_context: bool = True  # Not so the inputs to embed or score, which come and go in turn.
    # The dispatcher sets these two, from its tenant.
    slo: Slo | None = None
    share: Share = Share.UNCONTESTED

    @property
    def context_tokens(self) -> int:
        """Those that a worker is known to hold at once."""
        return self.tokens if self.is_one_context else 0

    @property
    def is_spare(self) -> bool:
        """Whether it runs only on what other work leaves. Then nothing guards its answer's pace."""
        return self.flex or self.share is Share.OVER


class Placement(Struct, frozen=True):
    prefill: str | None  # None when one worker serves the request whole.
    decode: str
    why: Why


class Obstacle(StrEnum):
    """Why a candidate was passed over whatever its time, or why a job waited."""

    BUSY = "busy"  # It has prompts enough, or is at `max_inflight`.
    STALLS_OTHERS = "stalls_others"  # Answers under way there would miss their pace.
    KV_FULL = "kv_full"
    EVICTS_SESSIONS = "evicts_sessions"  # It has room only at the cost of others' caches.
    SATURATED = "clogged"  # Answers that were handed to it are waiting to begin.
    SLOW_TOKENS = "slow_tokens"  # One more answer would make its steps too long.


class Factor(StrEnum):
    """What decided which worker computes a prompt."""

    ONLY_ONE = "only_candidate"
    OBSTACLES = "obstacles"  # Each of the others had one.
    ANSWER = "answer"  # Another was better for the prompt, but not with the answer's cost.
    QUEUE = "queue"
    SPEED = "speed"
    CACHE = "cache"
    STALLS = "stalls"
    EVICTION = "eviction"
    FAILURES = "failures"
    TURN = "turn"  # Nothing told them apart.


class Option(Struct, frozen=True, gc=False):
    """One worker, as it was weighed for one phase."""

    worker: str
    phase: Phase
    seconds: float  # For a prefill, until its end. For a decode, between two tokens.
    cached_tokens: int
    obstacle: Obstacle | None = None


class Forecast(Struct, frozen=True, gc=False):
    """What a policy expects of a placement. A time is None until its workers have been timed."""

    ttft: float | None  # From the start of the attempt.
    tpot: float | None
    options: tuple[Option, ...]
    factor: Factor | None = None


class Choice(Struct, frozen=True, gc=False):
    placement: Placement
    forecast: Forecast | None = None


class Leg(Struct, frozen=True, gc=False, cache_hash=True):
    """One call to one worker."""

    job: int
    attempt: int
    phase: Phase
    worker: str
