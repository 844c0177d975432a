"""One worker's speed and size: plain times, plus those of a model on an accelerator."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct

from pdrouter.hardware.constants import DEFAULT_ENGINE, Constants, EngineName, Error
from pdrouter.hardware.parts import Accelerator, Count, Milliseconds, Model, Provenance, Quantity
from pdrouter.hardware.sharding import Sharding
from pdrouter.hardware.stated_efficiency import Roofline, as_stated
from pdrouter.hardware.timer import SpeculativeTimer, StepTimer

MAX_DRAFT_TOKENS = 16
DEFAULT_KV_TOKENS = 1 << 20
DEFAULT_KV_BYTES_PER_TOKEN = 0.0  # With no model described, a transfer has no size.
DEFAULT_CONTEXT_TOKENS = 131_072
SINCE_VERSION_3 = (
    *("error", "request_ms", "engine", "expert_parallel", "data_parallel"),
    *("speculation", "constants"),
)


@dataclass(frozen=True, slots=True)
class StepLoad:
    prefill_tokens: int = 0
    decode_tokens: int = 0
    context_tokens: int = 0  # Tokens whose KV is read, summed over the batch.
    attention_pairs: int = 0  # Query and key pairs, summed over the batch.


class Stated(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Figures that replace those which the accelerator and the model imply."""

    kv_tokens: Annotated[int, Meta(ge=1, le=1 << 32)] | None = None
    kv_bytes_per_token: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    context_tokens: Count | None = None
    watts: Quantity | None = None


class Speculation(Struct, frozen=True, forbid_unknown_fields=True):
    """Draft tokens from a head of one layer, as in MTP and EAGLE, which the next step verifies."""

    draft_tokens: Annotated[int, Meta(ge=1, le=MAX_DRAFT_TOKENS)]
    acceptance: Annotated[float, Meta(ge=0, le=1)] = 0.7  # Of a draft, if those before it passed.

    @property
    def tokens_a_step(self) -> float:
        return sum(self.acceptance**place for place in range(self.draft_tokens + 1))


class Profile(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, dict=True):
    version: Literal[1, 2, 3]
    name: str = ""
    basis: Provenance = "assumed"
    source: str = ""
    error: Error | None = None
    request_ms: Milliseconds = 0.0  # Each request's time outside the engine's steps.
    step_ms: Milliseconds = 0.0
    prefill_token_ms: Milliseconds = 0.0
    decode_token_ms: Milliseconds = 0.0
    roofline: Roofline | None = None
    context_token_ms: Milliseconds = 0.0
    attention_pair_ms: Milliseconds = 0.0
    accelerator: Accelerator | None = None
    model: Model | None = None
    gpus: Count = 1
    engine: EngineName = DEFAULT_ENGINE
    expert_parallel: bool = False
    data_parallel: Count = 1  # Ranks of attention, each with its own requests.
    speculation: Speculation | None = None
    constants: Constants | None = None  # Without them, the model's own efficiencies hold.
    compute_scale: Quantity = 1.0
    bandwidth_scale: Quantity = 1.0
    stated: Stated = Stated()

    def __post_init__(self) -> None:
        if (self.accelerator is None) != (self.model is None):
            raise ValueError("give both `accelerator` and `model`, or neither")
        if self.roofline and self.model:
            raise ValueError("give `roofline`, or `accelerator` and `model`, but not both")
        if self.version < 3:
            for key in SINCE_VERSION_3:
                if getattr(self, key) != getattr(Profile(3), key):
                    raise ValueError(f"`{key}` needs `version: 3`")
        if isinstance(self._hardware, Sharding):
            self._hardware.check()

    @property
    def kv_tokens(self) -> int:
        implied = self._hardware.kv_tokens if self._hardware else DEFAULT_KV_TOKENS
        return self.stated.kv_tokens or implied

    @property
    def kv_bytes_per_token(self) -> float:
        if self.stated.kv_bytes_per_token is not None:
            return self.stated.kv_bytes_per_token
        hardware = self._hardware
        return hardware.model.kv_bytes_per_token if hardware else DEFAULT_KV_BYTES_PER_TOKEN

    @property
    def context_tokens(self) -> int:
        implied = self.model.context_tokens if self.model else DEFAULT_CONTEXT_TOKENS
        return self.stated.context_tokens or implied

    @property
    def watts(self) -> float | None:
        """The rated power of all the worker's accelerators, without their host."""
        each = self.accelerator.watts if self.accelerator else None
        return self.stated.watts or (each and each * self.gpus)

    def timer(self) -> StepTimer:
        timer = StepTimer()
        if drafts := self.speculation:
            timer = SpeculativeTimer(drafts.draft_tokens, drafts.tokens_a_step)
        timer.step_ms = float(self.step_ms)
        timer.prefill_token_ms = float(self.prefill_token_ms)
        timer.decode_token_ms = float(self.decode_token_ms)
        timer.context_token_ms = float(self.context_token_ms)
        timer.attention_pair_ms = float(self.attention_pair_ms)
        if self._hardware:
            self._hardware.charge(timer, self.compute_scale, self.bandwidth_scale)
        return timer

    def step_seconds(self, load: StepLoad) -> float:
        return self._timer.seconds(
            load.prefill_tokens, load.decode_tokens, load.context_tokens, load.attention_pairs
        )

    @cached_property
    def _timer(self) -> StepTimer:
        return self.timer()

    @cached_property
    def _hardware(self) -> Sharding | Roofline | None:
        if not (self.accelerator and self.model):
            return self.roofline
        model, constants = self.model, self.constants
        if constants is None:
            model, constants = as_stated(self.accelerator, model)
        return Sharding(
            self.accelerator,
            model,
            constants,
            self.gpus,
            self.expert_parallel,
            self.data_parallel,
            self.speculation.draft_tokens if self.speculation else 0,
        )
