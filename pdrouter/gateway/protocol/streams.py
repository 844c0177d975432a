"""What each streamed event means, in each API."""

from enum import Enum, auto

from pdrouter.engines.base import Api
from pdrouter.gateway.protocol import json_text
from pdrouter.gateway.protocol.json_text import Json as Json
from pdrouter.translate.messages.events import ERROR_TYPES

MAX_EVENT_BYTES = 8 * 1024 * 1024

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
# An engine that pauses or shuts down ends its answers like this, under status 200.
ABORTED = ("abort", "error")
ABORTED_STATUSES = ("cancelled", "failed")
STATUSES = {"invalid_request_error": 400} | {name: status for status, name in ERROR_TYPES.items()}


class Kind(Enum):
    EMPTY = auto()  # A role or a start marker: a retry can still replace it unseen.
    OUTPUT = auto()
    CLOSING = auto()  # Of a block of Messages. An engine that aborts closes a cut one too.
    END = auto()
    ERROR = auto()


def encode_event(payload: Json, other_lines: bytes = b"") -> bytes:
    return b"%bdata: %b\n\n" % (other_lines, json_text.write(payload))


def classify(api: Api, payload: Json) -> Kind:
    if payload.get("error") or payload.get("object") == "error":
        return Kind.ERROR
    if api in (Api.CHAT, Api.COMPLETIONS):
        return _classify_chunk(payload)
    name = str(payload.get("type"))
    if name in ("error", "response.failed") or _is_abort(name, payload):
        return Kind.ERROR
    if name in CLOSING_TYPES:
        return Kind.END
    if name == "content_block_stop":
        return Kind.CLOSING
    return Kind.EMPTY if name in OPENING_TYPES else Kind.OUTPUT


def _is_abort(name: str, payload: Json) -> bool:
    if name == "message_delta":
        return not delta_of(payload).get("stop_reason")
    response = payload.get("response")
    return isinstance(response, dict) and response.get("status") in ABORTED_STATUSES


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
        if choice.get("finish_reason") in ABORTED:
            return Kind.ERROR
        if choice.get("finish_reason") or choice.get("token_ids") or has_text(choice):
            kind = Kind.OUTPUT
    return kind


def has_text(choice: Json) -> bool:
    """Of any kind: reasoning and tool calls too."""
    said = (value for key, value in delta_of(choice).items() if key != "role")
    return bool(choice.get("text")) or any(said)


def error_in(payload: Json) -> Json:
    """What an event of the kind ERROR says. An abort is only an answer that has been cut."""
    response = payload.get("response")
    if isinstance(response, dict) and response.get("error"):
        return {"error": response["error"]}
    is_error = payload.get("error") or "error" in (payload.get("object"), payload.get("type"))
    return payload if is_error else {"message": "the engine aborted the request"}


def status_of_error(payload: Json) -> int:
    """The HTTP status that an error event would have had, had the stream not begun."""
    error = payload.get("error")
    error = error if isinstance(error, dict) else payload
    if type(code := error.get("code")) is int and 400 <= code < 600:
        return code
    # Messages names only a type.
    return STATUSES.get(str(error.get("type")), 500) if payload.get("type") == "error" else 500
