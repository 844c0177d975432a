"""What form an answer must have. Each runner has its own way to hold tokens to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

Schema = dict[str, Any]


@dataclass(frozen=True)
class Form:
    """A JSON document of `schema`, or else a call of one of `functions`."""

    schema: Schema | None = None
    functions: Mapping[str, Schema] = field(default_factory=dict)  # Their parameters, by name.
    several_calls: bool = False


class Grammar(Protocol):
    """As in vLLM, it sees no token of the prompt: it starts afresh wherever that ends."""

    def fresh(self) -> "Grammar":
        """One for a choice, which the runner advances."""
