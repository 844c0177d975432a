"""What the dispatcher is told (events), and what it asks for (actions)."""

from enum import StrEnum

from msgspec import Struct

from kvtransfer.format import KvClaim
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.prefix.approximate import PrefixHash
from pdrouter.routing.types import (
    Fault,
    Forecast,
    Intent,
    Job,
    Leg,
    Obstacle,
    Placement,
    Quota,
    Refusal,
    Slo,
    TenantSpec,
    WorkerSpec,
)


class Probe(StrEnum):
    HEALTHY = "healthy"
    BUSY = "busy"  # No answer in time, but its streams are moving.
    SILENT = "silent"  # No answer in time, and no other sign of life.
    STALLED = "stalled"  # Its server answers, but its engine is asleep or hung.
    UNHEALTHY = "unhealthy"
    REFUSED = "refused"


class Message(Struct, frozen=True, tag=True, omit_defaults=True):
    """It may cross the link between two processes, whose releases may differ.

    So a new field needs a default, and none may hold a prompt or a time by a clock.
    """


class Arrived(Message, frozen=True):
    job: Job


class Prefilled(Message, frozen=True):
    """The worker now holds KV. This may arrive for a leg that was already cancelled."""

    leg: Leg
    cached_tokens: int | None = None  # Of the prompt, if the worker tells.
    decoding: bool = False  # Whether its process has started the reserved decode leg itself.


class FirstToken(Message, frozen=True):
    leg: Leg


class Streamed(Message, frozen=True):
    """How far an answer has come. Due at each tick, for the legs in `Dispatcher.watched`."""

    leg: Leg
    tokens: int


class Stalled(Message, frozen=True):
    """A stream has been silent so long. Its leg expires, unless its worker is still generating."""

    leg: Leg
    seconds: float


class Finished(Message, frozen=True):
    leg: Leg
    # Of each sequence's output on this leg. None if not known, or if its client held it up.
    tokens: int | None = None
    usage: int | None = None  # The job's prompt and output tokens, for its tenant's limit.


class Failed(Message, frozen=True):
    leg: Leg
    fault: Fault
    can_retry: bool = True  # False once the client holds output that cannot be continued.
    blames: bool = True  # False if the fault may lie only with one replica's way to the worker.


class Stored(Message, frozen=True):
    """The leg's worker holds a response, which later jobs name as `Job.stored`."""

    leg: Leg
    response: int


class ClientLeft(Message, frozen=True):
    job: int
    usage: int | None = None  # As in `Finished`.


class Adopted(Message, frozen=True):
    """A job that another dispatcher had, as its process knows it. Its workers are known here."""

    job: Job
    waited: float = 0.0  # Since it arrived.
    attempt: int = 0
    placement: Placement | None = None  # None if no attempt is under way.
    running: tuple[Leg, ...] = ()
    unread: Leg | None = None
    answering: bool = False
    failed: Failed | None = None  # What ended the last attempt.


class Recalled(Message, frozen=True):
    """Another dispatcher sent this prompt to this worker."""

    worker: str
    prefix_hashes: tuple[PrefixHash, ...]


class Abandoned(Struct, frozen=True):
    """These jobs end together, so that none is started in the room that another frees."""

    jobs: tuple[int, ...]


class Barred(Struct, frozen=True):
    """The workers that one process cannot call, in place of those that it could not before."""

    process: int
    workers: frozenset[str]


class WorkerReport(Struct, frozen=True):
    """None means that this report does not say."""

    worker: str
    probe: Probe
    models: frozenset[str] | None = None
    requests: int | None = None
    kv_usage: float | None = None
    kv: KvClaim | None = None
    started: float | None = None
    waiting: int | None = None  # Those of `requests` that have not begun.
    kv_tokens: int | None = None  # The size of its KV memory.
    # Running totals of the tokens that it has computed, for all gateways.
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    context_tokens: int | None = None  # The longest sequence that it takes. Given with `models`.
    revision: str = ""  # Its label, or its engine's version. Empty if unknown.


class WorkerListed(Struct, frozen=True):
    """A new worker, or a new description of a known one."""

    spec: WorkerSpec


class IntentChanged(Struct, frozen=True):
    worker: str
    intent: Intent


class PairsChanged(Struct, frozen=True):
    """The pair probe's verdicts, as they now stand."""

    pairs: Pairs


class SloChanged(Struct, frozen=True):
    """New targets. If a plug-in refuses them, `handle` raises UsageError and changes nothing."""

    slo: Slo


class TenantsChanged(Struct, frozen=True):
    """All of them. One that is not listed has a weight of 1, and no limits."""

    tenants: tuple[TenantSpec, ...]


class Tick(Struct, frozen=True):
    """Due several times a second."""


RequestEvent = (
    Arrived | Prefilled | FirstToken | Streamed | Stalled | Finished | Failed | Stored | ClientLeft
)
Event = (
    RequestEvent
    | Adopted
    | Recalled
    | Abandoned
    | Barred
    | WorkerReport
    | WorkerListed
    | IntentChanged
    | PairsChanged
    | SloChanged
    | TenantsChanged
    | Tick
)


class StartLeg(Message, frozen=True):
    leg: Leg
    placement: Placement
    ahead: int = 0  # Other requests on that worker.
    uncached_tokens: int = 0  # Of the prompt, for that worker to compute; an estimate.
    send_by: float | None = None  # After this the KV handle is unsafe: report `Fault.STALE`.
    forecast: Forecast | None = None  # Only from a policy that predicts times.
    waited_for: Obstacle | None = None  # What last kept it in the queue.


class CancelLeg(Message, frozen=True):
    leg: Leg


class ExpireLeg(Message, frozen=True):
    """Its worker went silent. End the leg, and report `Failed`."""

    leg: Leg


class Release(Message, frozen=True):
    """Nobody will read this prefill's KV. With no `via`, it is held until its lease ends."""

    leg: Leg
    via: str | None


class Refuse(Message, frozen=True):
    job: int
    reason: Refusal
    error: Exception | None = None  # The policy raised this. The reason is then FAILED.
    quota: Quota | None = None  # With RATE_LIMITED.


class Billed(Message, frozen=True):
    """A tenant's job has ended, after one attempt or more. It comes before a `Refuse`."""

    job: int
    gpu_seconds: dict[str, float]  # By worker, for all its attempts.


Action = StartLeg | CancelLeg | ExpireLeg | Release | Refuse | Billed


def job_of(action: Action) -> int:
    return action.job if isinstance(action, (Refuse, Billed)) else action.leg.job
