"""What plan.json holds. A field with a default is one that version 1 lacks."""

from typing import Literal

from msgspec import Struct

from pdrouter.measure.results.schema import Point, ProfileRecord
from pdrouter.routing.types import Mode

# In version 1, tokens a second were the offered rate times the mean answer, over a short run.
FORMAT_VERSION: Literal[2] = 2


class Pool(Struct, frozen=True):
    name: str
    role: str
    workers: int
    gpus_per_worker: int
    profile: str
    basis: str
    kind: str = ""  # The hardware's name, which `Report.profiles` has too.
    expert_parallel: bool = False


class Option(Struct, frozen=True):
    layout: str
    placement: Mode
    pools: list[Pool]
    requests_per_s: float
    tokens_per_s: float
    tokens_per_joule: float | None  # At the accelerators' rated power.
    point: Point | None = None  # Its run at that rate. None if it was scaled from a shorter one.
    dollars_per_hour: float | None = None


class TracePace(Struct, frozen=True):
    """A trace, played whole, and what the best arrangement makes of it."""

    seconds: float
    requests_per_s: float  # Its own mean.
    peak_requests_per_s: float  # In its busiest minute.
    multiple: float  # The fastest that it can be played inside the limits. From 1, it is held.


class Sizing(Struct, frozen=True):
    """The load that a cheapest fleet holds. Its mean rate is each option's."""

    seconds: float
    peak_requests_per_s: float  # In its busiest minute.
    smaller: list[Option]  # With one worker fewer, in each pool in turn.


class Gateways(Struct, frozen=True):
    cores: float  # That relaying the best arrangement's load keeps busy.
    processes: int  # In all replicas, of which one is spare.
    processes_per_replica: int = 1
    dispatchers: int = 1  # Above 1, the fleet must be divided into so many.

    @property
    def replicas(self) -> int:
        return self.processes // self.processes_per_replica


class Report(Struct, frozen=True, kw_only=True):
    version: Literal[1, 2]
    basis: str
    model: str = ""
    workload: str
    ttft_ms: float
    tpot_ms: float
    ttft_ms_per_1k_tokens: float = 0.0
    policy: str
    run_seconds: float  # Of simulated time, in the best arrangement's run.
    best: Option
    runners_up: list[Option]
    alone: list[Option]
    ratio_to_sum: float | None
    splitting_gain: float | None  # The best that may split, over the best that serves whole.
    break_even_gbit_per_s: float | None
    precision: float | None = None  # Of each search.
    profiles: list[ProfileRecord] = []
    trace: TracePace | None = None
    sizing: Sizing | None = None  # With prices. `best` is then the cheapest, and not the fastest.
    gateways: Gateways | None = None
    notes: list[str]
    fleet_file: str
    helm_values: str = ""
    launch: dict[str, list[str]]  # By host.
