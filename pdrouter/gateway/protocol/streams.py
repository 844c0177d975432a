"""What each streamed event means, in each API."""

from enum import Enum, auto
from typing import Any

import msgspec

from pdrouter.engines.base import Api

Json = dict[str, Any]

OPENING_TYPES = frozenset(
    {
        "content_block_start",
        "message_start",
        "ping",
        "response.content_part.added",
        "response.created",
        "response.in_progress",
        "response.output_item.added",
    }
)
CLOSING_TYPES = frozenset({"message_stop", "response.completed", "response.incomplete"})


class Kind(Enum):
    EMPTY = auto()  # A role or a start marker: a retry can still replace it unseen.
    OUTPUT = auto()
    END = auto()
    ERROR = auto()


def encode_event(payload: Json, other_lines: bytes = b"") -> bytes:
    return b"%bdata: %b\n\n" % (other_lines, msgspec.json.encode(payload))


def classify(api: Api, payload: Json) -> Kind:
    if payload.get("error") or payload.get("object") == "error":
        return Kind.ERROR
    if api in (Api.CHAT, Api.COMPLETIONS):
        return _classify_chunk(payload)
    name = str(payload.get("type"))
    if name in ("error", "response.failed"):
        return Kind.ERROR
    if name in CLOSING_TYPES:
        return Kind.END
    return Kind.EMPTY if name in OPENING_TYPES else Kind.OUTPUT


def choices_of(payload: Json) -> list[Json]:
    choices = payload.get("choices")
    return [c for c in choices if isinstance(c, dict)] if isinstance(choices, list) else []


def delta_of(choice: Json) -> Json:
    delta = choice.get("delta")
    return delta if isinstance(delta, dict) else {}


def _classify_chunk(payload: Json) -> Kind:
    choices = choices_of(payload)
    kind = Kind.OUTPUT if payload.get("usage") and not choices else Kind.EMPTY
    for choice in choices:
        # An engine that shuts down finishes its streams like this, under status 200.
        if choice.get("finish_reason") in ("abort", "error"):
            return Kind.ERROR
        if (
            choice.get("finish_reason")
            or choice.get("text")
            or choice.get("token_ids")
            or any(value for key, value in delta_of(choice).items() if key != "role")
        ):
            kind = Kind.OUTPUT
    return kind


def status_of_error(payload: Json) -> int:
    """The HTTP status that an error event would have had, had the stream not begun."""
    error = payload.get("error")
    code = (error if isinstance(error, dict) else payload).get("code")
    return code if type(code) is int and 400 <= code < 600 else 500
