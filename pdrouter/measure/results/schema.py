"""What `bench` and `simulate` find. These types are also the schema of a result file."""

from enum import StrEnum
from statistics import fmean

from msgspec import Struct, field

from pdrouter.workloads.percentiles import Percentiles

FORMAT_VERSION = 2
OLD_COUNTING = (
    "This result is of format 1, so it was counted the old way: `bench` then included the ramp "
    "and the drain in tokens/s, and no run had to be steady. Do not set it beside a newer one."
)


class Basis(StrEnum):
    LIVE = "live"
    LOCAL = "local"
    EMULATED = "emulated"
    SIMULATED = "simulated"

    @property
    def label(self) -> str:
        return {
            Basis.LIVE: "measured on a live fleet",
            Basis.LOCAL: "measured on local built-in workers",
            Basis.EMULATED: "emulated: workers paced by a profile, with no model",
            Basis.SIMULATED: "simulated: a prediction, not a measurement",
        }[self]


class LatencyLimits(Struct, frozen=True):
    """At the 99th percentile."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    ttft_ms_per_1k_tokens: float = 0.0  # Added to `ttft_ms`, by the prompt's length.


class Cost(Struct, frozen=True):
    """Of all the hardware that served."""

    watts: float | None = None
    dollars_per_hour: float | None = None


class Interval(Struct, frozen=True, kw_only=True):
    """The requests of a replay that arrived in one stretch of it."""

    start: float  # Seconds into the run.
    seconds: float
    requests: int
    failed: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    within_limits: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_p50_ms: float | None
    tpot_p99_ms: float | None


class Point(Struct, frozen=True, kw_only=True):
    """One run at one load. Tokens and latencies are those of complete answers.

    Counts are of the whole run. Rates and latencies leave out its ramp and its drain.
    """

    concurrency: int | None = None
    rate: float | None = None  # Offered, in requests a second.
    seconds: float
    requests: int
    failed: int
    errors: dict[str, int] = {}
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    requests_per_s: float
    tokens_per_s: float  # Output tokens.
    tokens_per_s_per_user: float | None = None
    ttft_ms: Percentiles
    tpot_ms: Percentiles
    latency_ms: Percentiles
    within_limits: float | None = None  # The share of those counted that met both limits.
    valid: bool | None = None  # None where nothing judged it.
    reasons: list[str] = []  # Why it is not valid.
    loadgen_verdict: str | None = None  # MLCommons LoadGen's own, where it gave the send times.
    generator_bound: bool = False  # The load generator could not keep up.
    split_share: float | None = None  # Where a gateway named the workers.
    tokens_per_joule: float | None = None
    tokens_per_dollar: float | None = None
    steady: bool | None = None  # None where the whole run was counted on purpose, or in format 1.
    window_seconds: float | None = None  # What the rates are over.
    counted: int | None = None  # The requests that the latencies are of.
    mlperf_tokens_per_s: float | None = None  # By LoadGen's formula, in its scenarios.
    mlperf_valid: bool | None = None  # By its early-stopping rule.
    mlperf_requests_needed: int | None = None  # By that rule, with so many late ones.
    timeline: list[Interval] = []  # Of a replay.


class SetupRecord(Struct, frozen=True):
    """Facts by name, as text."""

    versions: dict[str, str] = {}
    host: dict[str, str] = {}  # Read from the machine that ran the command.
    fleet: dict[str, str] = {}  # Stated by the user, or known from a fleet that the command built.


class ProfileRecord(Struct, frozen=True):
    """What stood in for a pool's hardware."""

    pool: str
    name: str
    basis: str
    # The share by which its time per token misses measured runs. None if that is not known.
    median_error: float | None = None
    p95_error: float | None = None


class ArmResult(Struct, frozen=True, kw_only=True):
    """One arrangement in a vs-sum experiment."""

    name: str
    pools: list[str]  # One for a pool alone, and all of them for the pools together.
    placement: str = ""
    layout: str = ""  # Such as "1 prefill + 3 decode".
    runs: list[Point]  # One for each repeat.

    @property
    def scores(self) -> list[float]:
        """Tokens a second. As in MLPerf, a run that is not valid counts for nothing."""
        return [0.0 if run.valid is False else run.tokens_per_s for run in self.runs]

    @property
    def mean(self) -> float:
        return fmean(self.scores) if self.runs else 0.0


class Ratio(Struct, frozen=True, kw_only=True):
    name: str
    together: str  # An arm's name.
    alone: list[str]  # The arms that are added up.
    value: float | None  # None where they served nothing.
    low: float | None = None  # An interval needs two repeats.
    high: float | None = None
    confidence: float = 0.95


class Accuracy(Struct, frozen=True):
    """One arm's answers beside another's, to the same prompts."""

    arm: str
    reference: str
    compared: int
    agreement: float  # A share.
    passed: bool
    note: str = ""


class ResultHeader(Struct, frozen=True, kw_only=True, tag_field="kind"):
    format: int = FORMAT_VERSION
    basis: Basis
    started: str = ""  # ISO 8601, in UTC.
    target: str = ""  # A URL, or a few words on the fleet.
    model: str = ""
    workload: str = ""
    scenario: str = ""
    seed: int = 0
    limits: LatencyLimits = field(default_factory=LatencyLimits)
    complete: bool = True  # False if it was interrupted.
    warnings: list[str] = []
    notes: list[str] = []  # Such as what a simulation assumed.
    setup: SetupRecord = field(default_factory=SetupRecord)

    @property
    def counting_note(self) -> str:
        return OLD_COUNTING if self.format == 1 else ""


class Run(ResultHeader, frozen=True, kw_only=True, tag="run"):
    point: Point  # After a search, the highest valid one.
    trials: list[Point] = []  # Every rate that a search tried, in order.


class Sweep(ResultHeader, frozen=True, kw_only=True, tag="sweep"):
    points: list[Point]


class VsSum(ResultHeader, frozen=True, kw_only=True, tag="vs-sum"):
    arms: list[ArmResult]
    ratios: list[Ratio]  # The first is the headline.
    accuracy: list[Accuracy] = []
    profiles: list[ProfileRecord] = []
    precision: float | None = None  # Of each search. Offline has none.


class PoolShare(Struct, frozen=True):
    """The shares of the answered requests whose prefill, and whose decode, a pool did."""

    name: str
    prefill: float
    decode: float


class TenantFigures(Struct, frozen=True, kw_only=True):
    """Of all of a tenant's requests in a run."""

    name: str
    limits: LatencyLimits  # Its own.
    requests: int
    failed: int
    errors: dict[str, int]
    within_limits: float | None
    ttft_ms: Percentiles
    tpot_ms: Percentiles
    gpu_seconds: float
    gpu_share: float | None


class PolicyRun(Struct, frozen=True, kw_only=True):
    policy: str
    placement: str
    point: Point
    goodput_per_s: float | None = None  # After a search, the rate of `point`. 0 if none passed.
    pools: list[PoolShare] = []
    tenants: list[TenantFigures] = []  # Where the workload has several.


class SimulationResult(ResultHeader, frozen=True, kw_only=True, tag="simulation"):
    runs: list[PolicyRun]


Result = Run | Sweep | VsSum | SimulationResult
