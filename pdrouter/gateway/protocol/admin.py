"""The shapes of the admin reads. They are apart from the server so that a client loads quickly."""

from enum import StrEnum

from msgspec import Struct

from pdrouter.gateway.protocol.usage import Usage

STATUS_VERSION = 1
RECENT_REQUESTS = 4096
LEARNED = ("prefill_tokens_per_s", "step_seconds", "link_tokens_per_s")
REQUEST_ID_PATTERN = r"[A-Za-z0-9._:-]{1,128}"
LISTED_REQUESTS = 100
MAX_LISTED_REQUESTS = 1000
RUNNING = "running"  # In place of an outcome.


class Condition(StrEnum):
    """Of a worker, the worst first. Replies hold these as text, so that more can be added."""

    STALLED = "stalled"
    FAILING = "failing"
    DOWN = "down"
    STARTING = "starting"
    SUSPECT = "suspect"  # Its last request or probe went wrong.
    DRAINING = "draining"
    HEALTHY = "healthy"


SEVERITY = {condition.value: place for place, condition in enumerate(Condition)}
UP = (Condition.HEALTHY, Condition.SUSPECT)
SOUND = (Condition.HEALTHY, Condition.DRAINING)


class Kind(StrEnum):
    """Which requests are listed."""

    ALL = "all"
    RUNNING = "running"
    ENDED = "ended"
    SLOW = "slow"
    FAILED = "failed"  # Or it had a failed attempt.


class WorkerStatus(Struct):
    name: str
    url: str
    pool: str
    role: str
    state: str
    problem: str | None
    breaker_open: bool
    inflight: int
    other_requests: int
    queued_tokens: int
    kv_usage: float
    cache_hit_rate: float
    learned: dict[str, float | None] = {}
    revision: str | None = None
    condition: str = ""
    cause: str | None = None
    since_seconds: float | None = None  # For which it has been in that condition.


class PoolStatus(Struct):
    name: str
    roles: list[str]
    dialect: str
    kv_dtypes: list[str]
    workers_up: int
    requests: int
    kv_usage: float
    workers: list[WorkerStatus]  # The worst come first.
    down_seconds: float | None = None  # For which it has had no worker up.


class Problem(Struct):
    about: str  # `pool`, `worker`, `requests`, `pairs` or `replica`.
    name: str
    condition: str
    cause: str
    since_seconds: float | None = None


class Flow(Struct):
    prefill_pool: str | None  # None for requests that were served whole.
    decode_pool: str
    requests: int


class Traffic(Struct):
    """The requests that ended in the last `seconds`."""

    seconds: float
    requests_per_s: float
    outcomes: dict[str, int]
    flows: list[Flow]


class Latency(Struct):
    samples: int
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None
    target_ms: float | None
    within_target: float | None  # A share of the samples.
    out_of_reach: bool = False  # If so, routing serves as if the target were not set.
    target_ms_per_1k_tokens: float = 0.0


class FlaggedPair(Struct):
    prefill: str
    decode: str
    verdict: str  # The probe's, with `barred` for `wrong`.
    detail: str
    remedy: str | None = None
    pairs: int = 1  # How many it stands for, itself included.


class Pairs(Struct):
    verdicts: dict[str, int]
    barred_count: int
    flagged_count: int
    flagged: list[FlaggedPair]  # The worst come first.


class Decision(Struct):
    request_id: str
    route: str
    seconds_ago: float
    status: int | None
    outcome: str
    placement: str
    prefill: str | None
    decode: str | None
    reason: str
    ttft_ms: float | None
    duration_ms: float
    attempts: int = 0
    tenant: str = ""
    flex: bool = False
    slow: bool = False
    # While it runs: what it waits for, on which worker, and how long it has had no output.
    step: str | None = None
    worker: str | None = None
    waited_ms: float | None = None


class Listing(Struct):
    requests: list[Decision]
    total: int  # That fit, listed or not.
    version: int = STATUS_VERSION


class TenantStatus(Struct):
    """Its requests now, and those of `Traffic`."""

    name: str
    running: int = 0
    queued: int = 0
    ended: int = 0
    unanswered: int = 0  # Failed or refused.
    gpu_seconds: float = 0.0
    ttft_within_target: float | None = None
    tpot_within_target: float | None = None


class ReplicaStatus(Struct):
    address: str | None  # None if it is not in the leader's list.
    state: str  # `leader`, `follower`, `apart` if it may be serving by itself, or `absent`.
    processes: int
    differences: list[str]  # Between its fleet and the leader's.


class Status(Struct):
    version: int
    ready: bool
    placement: str
    prefill_policy: str
    decode_policy: str
    models: list[str]
    running: int
    queued: int
    queue_limit: int
    pools: list[PoolStatus]
    traffic: Traffic
    ttft: Latency
    tpot: Latency
    ttft_stages_ms: dict[str, float]  # Means, so they sum to the mean time to first token.
    pairs: Pairs
    decisions: list[Decision]
    replicas: list[ReplicaStatus] = []  # Empty for a lone process.
    problems: list[Problem] = []
    unlisted_problems: int = 0
    longest_waits: list[Decision] = []  # Of running requests.
    tenants: list[TenantStatus] = []  # The busiest.
    viewer: str | None = None  # The tenant whose requests alone are shown.


class Candidate(Struct):
    worker: str
    phase: str
    predicted_ms: float | None  # For a prefill, until its end; for a decode, between two tokens.
    cached_tokens: int
    obstacle: str | None
    chosen: bool


class FailedLeg(Struct):
    attempt: int
    phase: str
    worker: str
    fault: str
    after_ms: float  # From the request's arrival.


class Span(Struct):
    step: str
    worker: str | None
    start_ms: float  # From the request's arrival.
    duration_ms: float
    fault: str | None


class Attempt(Struct):
    number: int | None  # None for a last wait that led to no attempt.
    prefill: str | None
    decode: str | None
    reason: str | None
    spans: list[Span]


class Explanation(Decision, kw_only=True):
    """The choice, its candidates and its predictions are those of the last attempt."""

    version: int
    why: str | None
    error: str | None
    priority: int
    prompt_tokens: int
    cached_tokens: int | None
    failed_legs: list[FailedLeg]
    candidates: list[Candidate]
    predicted_ttft_ms: float | None  # From the request's arrival, as `ttft_ms` is.
    predicted_tpot_ms: float | None
    tpot_ms: float | None
    ttft_stages_ms: dict[str, float]
    decided_by: str | None = None
    waited_for: str | None = None
    model: str | None = None
    usage: Usage | None = None
    gpu_seconds_by_pool: dict[str, float] | None = None
    timeline: list[Attempt] = []
