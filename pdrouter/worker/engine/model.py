"""What the engine needs of a model, real or emulated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from kvtransfer.format import KvFormat
from pdrouter.hardware.profile import Profile
from pdrouter.worker.engine.grammar import Form, Grammar
from pdrouter.worker.engine.sampling import Sample
from pdrouter.worker.engine.scheduler import Chunk


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]  # As in chat, with `content` as one text.
    tools: list[dict[str, Any]]
    add_generation_prompt: bool
    continue_final_message: bool
    template_variables: Mapping[str, Any]


class Tokenizer(Protocol):
    vocabulary_size: int
    end_tokens: frozenset[int]
    opens_reasoning: bool  # Whether the model may begin to reason where its prompt does not.

    def render(self, conversation: Conversation) -> str:
        """Raises ValueError if the chat template refuses the conversation."""

    def in_reasoning(self, tokens: Sequence[int]) -> bool: ...

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str: ...


class Runner(Protocol):
    async def run(self, chunks: list[Chunk]) -> list[Sample]:
        """One step. Returns a sample for each chunk that samples, in order."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Model:
    runner: Runner
    tokenizer: Tokenizer
    # For a prompt that ends in reasoning, or not. Raises ValueError if it cannot follow the form.
    compile_form: Callable[[Form, bool], Grammar]
    kv_formats: Sequence[KvFormat]  # The cache groups. They have one block size.
    pool: Any  # The memory behind the blocks, as KvAgent takes it.
    blocks: int
    max_length: int
    max_running: int
    prefill_budget: int  # Prompt tokens in one step.
    emulates: Profile | None = None
    request_seconds: float = 0.0  # Added before a request queues.
    window_tokens: Callable[[int], int] | None = None  # See `Scheduler`.
