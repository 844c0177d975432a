"""What the exact index tells the rest of the gateway."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Located(NamedTuple):
    tokens: int  # The prompt's exact length.
    held: dict[str, int]  # By worker. One that is left out may hold any of it, or none.


class Lookup(StrEnum):
    """How a request's lookup ended. After any but the first, the approximate index serves."""

    EXACT = "exact"
    UNSUPPORTED = "unsupported"  # Its tokens cannot be known: images, several prompts, other APIs.
    NO_STREAM = "no_stream"  # No worker of its model is being heard.
    BUSY = "busy"  # No tokenizer is free to ask.
    TIMEOUT = "timeout"
    FAILED = "failed"


class Sync(StrEnum):
    DOWN = "down"  # Not connected, or catching up.
    LAGGING = "lagging"  # Its events come faster than they are applied.
    PARTIAL = "partial"  # The worker may hold blocks that the index lacks.
    SYNCED = "synced"


UNTRUSTED = (Sync.DOWN, Sync.LAGGING)


@dataclass(slots=True)
class StreamFacts:
    """One worker's event stream. All but the first two are running totals."""

    state: Sync = Sync.DOWN
    blocks: int = 0
    batches: int = 0
    replayed: int = 0  # Those of `batches` that came from the replay socket.
    unreadable: int = 0
    gaps: int = 0
    resets: int = 0  # Times that all was forgotten: a restart, or a gap that replay left open.
