"""The gateway's settings. These types are also the fleet file's schema."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, field

from kvtransfer.format import KvClaim, KvDtype, KvLayout
from pdrouter.config.kv_events import KvEvents
from pdrouter.config.simulated import Simulated
from pdrouter.files.yaml_file import NEVER_BLANK
from pdrouter.routing.policies.simple import DEFAULT_POLICY
from pdrouter.routing.types import Mode, Role

FORMAT_VERSION = 1
MIB = 1024 * 1024
MAX_SECONDS = 1e6
MAX_RANKS = 1024
MAX_MODEL_CHARS = 1024
MAX_PRIORITY = 1_000_000
MAX_WEIGHT = 1e6
MAX_QUOTA = 10**15

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
Name = Annotated[str, Meta(min_length=1, max_length=128)]
ModelName = Annotated[str, Meta(min_length=1, max_length=MAX_MODEL_CHARS)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Ranks = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Quota = Annotated[int, Meta(ge=1, le=MAX_QUOTA)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Limits(Section, frozen=True):
    body_bytes: Positive = 32 * MIB
    total_body_bytes: Positive = 2048 * MIB
    total_reply_bytes: Positive = 256 * MIB
    json_depth: Annotated[int, Meta(ge=4, le=256)] = 128
    queue_length: Count = 32_768
    queue_seconds: Seconds = 3600.0
    retries: Count = 4
    connect_seconds: Seconds = 5.0
    first_token_seconds: Seconds = 300.0
    between_tokens_seconds: Seconds = 60.0
    unstreamed_seconds: Seconds = 1800.0
    keep_alive_seconds: Seconds = 15.0
    client_seconds: Seconds = 60.0
    failover_bytes: Count = MIB
    probe_interval_seconds: Seconds = 1.0
    probe_timeout_seconds: Seconds = 3.0
    stall_seconds: Seconds = 5.0
    link_seconds: Annotated[float, Meta(ge=0.1, le=60)] = 1.0
    drain_delay_seconds: Annotated[float, Meta(ge=0, le=MAX_SECONDS)] = 2.0
    drain_seconds: Seconds = 300.0


class Tls(Section, frozen=True):
    cert_file: str | None = None
    key_file: str | None = None
    ca_file: str | None = None


class DeclaredKv(Section, frozen=True):
    dtype: KvDtype | None = None
    block_size: Positive | None = None
    layout: KvLayout | None = None
    scales: Name | None = None  # Any label; pools pair only if theirs are equal.

    @property
    def claim(self) -> KvClaim:
        return KvClaim(
            dtype=self.dtype,
            block_size=self.block_size,
            layout=self.layout,
            scales_digest=self.scales,
        )


class WorkerEntry(Section, frozen=True):
    url: str
    name: Name | None = None
    role: Role | None = None  # The pool's, unless given.
    topology: dict[str, str] = {}  # Such as node, leaf and zone.
    options: dict[str, str | int] = {}
    revision: Name | None = None  # The pool's, unless given.


class PoolSettings(Section, frozen=True):
    name: Name
    workers: list[str | WorkerEntry] = []
    role: Role = Role.BOTH
    engine: str = "vllm"
    connector: str = "nixl"
    options: dict[str, str | int] = {}
    data_parallel_size: Ranks = 1
    gpus: Annotated[float, Meta(gt=0, le=MAX_RANKS)] = 1.0  # Of each worker, or of each rank.
    max_inflight: Positive = 16_384
    lease_seconds: Seconds | None = None
    kv: DeclaredKv | None = None
    kv_events: KvEvents | None = None
    simulated: Simulated | None = None
    weights: Name | None = None  # Any label, such as a quantization; see the pair probe.
    revision: Name | None = None  # Any label. The engine's version, unless given.
    api_key: str | None = None
    tls: Annotated[Tls, NEVER_BLANK] = field(default_factory=Tls)

    @property
    def scheme(self) -> str:
        """For a worker that names none."""
        return "http" if self.tls == Tls() else "https"


class Kubernetes(Section, frozen=True):
    selector: str
    namespace: str | None = None  # The gateway's own, unless given.
    port: Port = 8000  # For a pod that names no port `http`.
    kubeconfig: str | None = None  # For a gateway outside the cluster.


class Replicas(Section, frozen=True):
    """The gateways that route as one: a list of them, or the label selector of their pods."""

    tls: Annotated[Tls, NEVER_BLANK]
    addresses: list[str] = []
    selector: str | None = None
    host: str | None = None  # Where this one listens for the others; the gateway's, unless given.
    port: Port = 8700  # The same, and that of each address that names none.


class Targets(Section, frozen=True):
    """The latency that routing aims for, and the dashboard compares with."""

    ttft_seconds: Seconds | None = None
    tpot_seconds: Seconds | None = None
    ttft_seconds_per_1k_tokens: Annotated[float, Meta(ge=0, le=MAX_SECONDS)] = (
        0.0  # Added, by the prompt.
    )
    refuse_late: bool = False  # Whether a request that would miss them gets a 429.


class TenantTargets(Section, frozen=True):
    """Each that is left out is the fleet's."""

    ttft_seconds: Seconds | None = None
    tpot_seconds: Seconds | None = None
    ttft_seconds_per_1k_tokens: Annotated[float, Meta(ge=0, le=MAX_SECONDS)] | None = None
    refuse_late: bool | None = None


class TenantLimits(Section, frozen=True):
    requests_per_minute: Quota | None = None
    tokens_per_minute: Quota | None = None
    concurrency: Quota | None = None


class TenantSettings(Section, frozen=True):
    name: Name
    keys: Annotated[list[str], NEVER_BLANK]
    weight: Annotated[float, Meta(ge=1 / MAX_WEIGHT, le=MAX_WEIGHT)] = 1.0
    models: Annotated[list[str], NEVER_BLANK] = []  # All, unless given. `*` stands for any text.
    priority: Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0  # Its most urgent.
    targets: TenantTargets = field(default_factory=TenantTargets)
    limits: Annotated[TenantLimits, NEVER_BLANK] = field(default_factory=TenantLimits)
    shared_cache: bool = False  # With every other tenant that says so.


class AliasModel(Section, frozen=True):
    name: ModelName
    weight: Annotated[float, Meta(ge=0, le=1e6)]


class Alias(Section, frozen=True):
    name: ModelName  # Or a pattern, in which `*` is any text.
    models: list[ModelName | AliasModel]


class Recording(Section, frozen=True):
    dir: Annotated[str, Meta(min_length=1)] | None = None  # Without it, nothing is recorded.
    key: str | None = None
    max_bytes: Annotated[int, Meta(ge=MIB)] = 1024 * MIB  # Of the folder's files together.


class PairProbe(StrEnum):
    ON = "on"
    OFF = "off"


class Settings(Section, frozen=True):
    version: int = FORMAT_VERSION
    pools: list[PoolSettings] = []
    kubernetes: Kubernetes | None = None
    replicas: Replicas | None = None
    aliases: list[Alias] = []
    drain: list[str] = []  # Workers, by name or URL.
    pair_probe: PairProbe = PairProbe.ON
    placement: Mode = Mode.AUTO
    policy: str = DEFAULT_POLICY
    prefill_policy: str | None = None
    decode_policy: str | None = None
    host: str = "127.0.0.1"
    port: Port = 8000
    api_keys: Annotated[list[str], NEVER_BLANK] = []
    tenants: Annotated[list[TenantSettings], NEVER_BLANK] = []
    admin_key: str | None = None
    tls: Annotated[Tls, NEVER_BLANK] = field(default_factory=Tls)
    allow_anonymous: bool = False  # Serve anyone, off loopback, with the workers' credentials.
    cors_origins: list[str] = []
    allowed_hosts: list[str] = []  # Names that a gateway with no key answers to, on loopback.
    targets: Targets = field(default_factory=Targets)
    limits: Limits = field(default_factory=Limits)
    record: Recording = field(default_factory=Recording)


class BadSetting(ValueError):
    """A value that has the right type and is still wrong. `path` leads to it in a fleet file."""

    def __init__(self, path: tuple[str | int, ...], message: str) -> None:
        super().__init__(message)
        self.path = path
