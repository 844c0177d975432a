"""What happened to one request. It feeds the metrics, the log and the dashboard; no prompt does."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import asdict

from pdrouter.engines.base import Api
from pdrouter.gateway.protocol.errors import Outcome
from pdrouter.gateway.protocol.usage import Usage
from pdrouter.routing.events import StartLeg
from pdrouter.routing.types import Fault, Leg

STAGES = ("queue", "failed_attempts", "prefill", "handoff", "first_token")


class Step(StrEnum):
    """What a request was waiting for, as far as the gateway can see."""

    QUEUE = "queue"
    PREFILL = "prefill"  # For a stream that is served whole, until its first output.
    HANDOFF = "handoff"  # From the prefill's reply to a stream's first output.
    DECODE = "decode"
    WHOLE = "whole"  # An unstreamed answer from one worker shows no parts.


SILENT_STEPS = (Step.DECODE, Step.WHOLE)


class Span(Struct, frozen=True, gc=False):
    step: Step
    start: float
    end: float
    worker: str | None = None
    fault: Fault | None = None  # That ended it.


class AttemptRecord(Struct, gc=False):
    choice: StartLeg  # Its first leg, with the placement and the grounds for it.
    prefill_pool: str | None
    decode_pool: str
    queued: float  # When the request arrived, or the attempt before this one ended.
    started: float
    transfer_seconds: float  # The decode worker's recent mean; no engine tells each one.
    prefilled: float | None = None
    first_output: float | None = None
    ended: float | None = None  # None if it lasts as long as its request.
    failure: tuple[Leg, Fault] | None = None

    def spans(self, streamed: bool, until: float) -> Iterator[Span]:
        """From its wait in the queue to its end, or to `until`, with no gap."""
        prefill, decode = self.choice.placement.prefill, self.choice.placement.decode
        yield Span(Step.QUEUE, self.queued, self.started)
        start, output = self.started, self.first_output
        # Where legs run together, the prefill's reply can come after the first output.
        if prefilled := min(filter(None, (self.prefilled, output)), default=None):
            yield Span(Step.PREFILL, start, prefilled, prefill or decode)
            start = output or prefilled
            if prefill and output:
                yield Span(Step.HANDOFF, prefilled, output, decode)
        (step, worker), end = self.stands_at(streamed), max(start, min(self.ended or until, until))
        leg, fault = self.failure or (None, None)
        yield Span(step, start, end, leg.worker if leg else worker, fault)

    def stands_at(self, streamed: bool) -> tuple[Step, str]:
        """Its last step so far, and that step's worker."""
        prefill, decode = self.choice.placement.prefill, self.choice.placement.decode
        if self.first_output is not None:
            return Step.DECODE, decode
        if prefill is None:
            return Step.PREFILL if streamed else Step.WHOLE, decode
        if self.prefilled is None:
            return Step.PREFILL, prefill
        return Step.HANDOFF if streamed else Step.DECODE, decode


class Record(Struct, gc=False):
    """Times are the event loop's."""

    request_id: str
    api: Api
    arrived: float
    tenant: str = ""  # Empty if it showed no key.
    model: str | None = None  # As the client wrote it, unless that was an alias.
    alias: str | None = None
    streamed: bool = False
    flex: bool = False
    # In the order that they began. Several sequences that are served apart each have their own.
    attempts: tuple[AttemptRecord, ...] = ()
    first_output: float | None = None  # Known for streams only.
    last_output: float | None = None  # When more was last seen, which can be seconds late.
    events: int = 0
    ended: float = 0.0
    outcome: Outcome = Outcome.ABANDONED
    status: int = 0
    error: str | None = None  # Its code alone, since a worker's message can quote the prompt.
    faults: tuple[Fault, ...] = ()
    priority: int = 0
    prompt_tokens: int = 0  # An estimate.
    cached_tokens: int | None = None  # By the prefill worker's word.
    usage: Usage | None = None  # Once it has ended, if it is billed for any.
    gpu_seconds: dict[str, float] | None = None  # By pool. They may come after its end.
    awaited: int = 1  # Before it is accounted for: its filing, and the bill of each of its jobs.

    @property
    def choice(self) -> StartLeg | None:
        return self.attempts[-1].choice if self.attempts else None

    @property
    def prefill_pool(self) -> str | None:
        return self.attempts[-1].prefill_pool if self.attempts else None

    @property
    def decode_pool(self) -> str | None:
        return self.attempts[-1].decode_pool if self.attempts else None

    @property
    def placement(self) -> str:
        if not self.attempts:
            return "none"
        return "split" if self.attempts[-1].prefill_pool else "whole"

    @property
    def ttft(self) -> float | None:
        return None if self.first_output is None else self.first_output - self.arrived

    @property
    def tpot(self) -> float | None:
        """Seconds between output events, which hold one token each unless the engine is behind."""
        if self.first_output is None or self.events < 2 or self.outcome is not Outcome.OK:
            return None
        return (self.ended - self.first_output) / (self.events - 1)

    @property
    def stands_at(self) -> tuple[Step, str | None]:
        if not self.attempts or self.attempts[-1].ended:
            return Step.QUEUE, None
        return self.attempts[-1].stands_at(self.streamed)

    def wait(self, now: float) -> float | None:
        """For how long it has had no output. None if none is due, as in an unstreamed answer."""
        if self.outcome is Outcome.OK or (not self.streamed and self.stands_at[0] in SILENT_STEPS):
            return None
        return (self.ended or now) - (self.last_output or self.arrived)

    def least_ttft(self, now: float) -> float:
        """What is known of the time to its first token, whether or not that has been seen."""
        if self.first_output is not None:
            return self.first_output - self.arrived
        if (wait := self.wait(now)) is not None or not self.attempts:
            return wait or 0.0
        return (self.attempts[-1].prefilled or self.attempts[-1].started) - self.arrived

    def stages(self) -> tuple[float, float, float, float, float] | None:
        """The time to first token, in the parts that `STAGES` names."""
        if (first_output := self.first_output) is None:
            return None
        lost = 0.0
        for attempt in self.attempts:
            if attempt.first_output == first_output:
                break
            lost += (attempt.ended or attempt.started) - attempt.started
        before = attempt.started - self.arrived
        if lost > before:  # Those of sequences that are served apart overlap.
            lost = before
        # A whole leg's prefill and first token cannot be told apart from outside.
        prefilled = attempt.prefilled or first_output
        if prefilled > first_output:
            prefilled = first_output
        decoding = first_output - prefilled
        handoff = attempt.transfer_seconds if attempt.transfer_seconds < decoding else decoding
        return before - lost, lost, prefilled - attempt.started, handoff, decoding - handoff

    def timeline(self, now: float) -> list[tuple[AttemptRecord | None, list[Span]]]:
        """Each attempt with its spans, and then any wait that has led to no attempt."""
        until, attempts = self.ended or now, self.attempts
        parts: list[tuple[AttemptRecord | None, list[Span]]]
        parts = [(attempt, list(attempt.spans(self.streamed, until))) for attempt in attempts]
        idle = max([attempt.ended or until for attempt in attempts], default=self.arrived)
        if idle < until or not attempts:
            parts.append((None, [Span(Step.QUEUE, idle, until)]))
        return parts

    def add_bill(self, by_worker: dict[str, float]) -> None:
        pools: dict[str | None, str | None] = {}
        for attempt in self.attempts:  # A worker may have left the fleet by now.
            placement = attempt.choice.placement
            pools |= {
                placement.prefill: attempt.prefill_pool,
                placement.decode: attempt.decode_pool,
            }
        spent = self.gpu_seconds = self.gpu_seconds or {}
        for worker, seconds in by_worker.items():
            if pool := pools.get(worker):
                spent[pool] = spent.get(pool, 0.0) + seconds

    def summary(self) -> dict[str, object]:
        choice, ttft = self.choice, self.ttft
        return {
            "request_id": self.request_id,
            "route": self.api,
            "status": self.status or None,
            "outcome": self.outcome,
            "placement": self.placement,
            "why": choice and choice.placement.why,
            "prefill": choice and choice.placement.prefill,
            "decode": choice and choice.placement.decode,
            "attempts": choice.leg.attempt if choice else 0,
            "ttft_ms": None if ttft is None else round(ttft * 1000),
            "duration_ms": round((self.ended - self.arrived) * 1000),
            "tenant": self.tenant or None,
            "model": self.model,
            "alias": self.alias,
            **(asdict(self.usage) if self.usage else dict.fromkeys(Usage.__struct_fields__)),
            **gpu_fields(self.gpu_seconds),
        }


def gpu_fields(by_pool: dict[str, float] | None) -> dict[str, object]:
    if by_pool is None:
        return {"gpu_seconds": None, "gpu_seconds_by_pool": None}
    rounded = {pool: round(seconds, 6) for pool, seconds in by_pool.items()}
    return {"gpu_seconds": round(sum(by_pool.values()), 6), "gpu_seconds_by_pool": rounded}
