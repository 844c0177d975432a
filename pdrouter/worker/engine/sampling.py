"""How a request wants its tokens chosen, and what a runner says of each choice."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pdrouter.worker.engine.grammar import Grammar


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int | None = None  # None: until an end token or the end of the context.
    min_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    logprobs: int | None = None  # How many alternatives to report; None reports nothing.
    grammar: Grammar | None = None


@dataclass(slots=True)
class Sample:
    token: int
    logprob: float = 0.0
    alternatives: tuple[tuple[int, float], ...] = ()
    failure: str | None = None  # Why this request can have no more tokens.
