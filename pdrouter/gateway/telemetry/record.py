"""What happened to one request. It feeds the metrics, the log and the dashboard; no prompt does."""

from msgspec import Struct

from pdrouter.engines.base import Api
from pdrouter.gateway.protocol.errors import Outcome
from pdrouter.routing.events import StartLeg
from pdrouter.routing.types import Fault, Leg

STAGES = ("queue", "prefill", "handoff", "first_token")


class Record(Struct, gc=False):
    """Times are the event loop's. The stages are those of the attempt that began the answer."""

    request_id: str
    api: Api
    arrived: float
    tenant: str = ""  # Empty if it showed no key.
    model: str | None = None  # As the client wrote it.
    choice: StartLeg | None = None  # The first leg of the last attempt.
    prefill_pool: str | None = None
    decode_pool: str | None = None
    started: float | None = None
    prefilled: float | None = None
    transfer_seconds: float = 0.0  # The decode worker's recent mean; no engine tells each one.
    first_output: float | None = None  # Known for streams only.
    events: int = 0
    ended: float = 0.0
    outcome: Outcome = Outcome.ABANDONED
    status: int = 0
    error: str | None = None  # Its code alone, since a worker's message can quote the prompt.
    faults: tuple[tuple[Leg, Fault, float], ...] = ()  # Each with its time.
    priority: int = 0
    prompt_tokens: int = 0  # An estimate.
    cached_tokens: int | None = None  # By the prefill worker's word.

    @property
    def placement(self) -> str:
        if self.choice is None:
            return "none"
        return "split" if self.choice.placement.prefill else "whole"

    @property
    def ttft(self) -> float | None:
        return None if self.first_output is None else self.first_output - self.arrived

    @property
    def tpot(self) -> float | None:
        """Seconds between output events, which hold one token each unless the engine is behind."""
        if self.first_output is None or self.events < 2 or self.outcome is not Outcome.OK:
            return None
        return (self.ended - self.first_output) / (self.events - 1)

    def stages(self) -> tuple[float, float, float, float] | None:
        """The time to first token as queue, prefill, handoff and first token; they sum to it."""
        if self.first_output is None or self.started is None:
            return None
        # A whole leg's prefill and first token cannot be told apart from outside.
        prefilled = self.prefilled or self.first_output
        decoding = self.first_output - prefilled
        handoff = self.transfer_seconds if self.transfer_seconds < decoding else decoding
        return self.started - self.arrived, prefilled - self.started, handoff, decoding - handoff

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
        }
