"""A chat answer as the events, or the reply, of Messages."""

import json
from collections.abc import Callable

from msgspec import Struct

from pdrouter.translate import writer
from pdrouter.translate.chat import Json, Untranslatable, copied, given, read
from pdrouter.translate.writer import Chunk, Details, Kind, Part, Usage, unsent

KINDS = {"thinking": Kind.REASONING, "text": Kind.TEXT, "tool_use": Kind.CALL}
DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}
PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error(status: int, message: str) -> Json:
    """The body of a refusal, and the data of an error event."""
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class Block(Struct):
    """A block as it starts, or a delta to one."""

    type: str | None = None
    id: str | None = None
    name: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None


class Opening(Struct):
    usage: Json = {}


class Event(Struct):
    type: str
    message: Opening | None = None
    index: int = 0
    content_block: Block | None = None
    delta: Block | None = None


class Writer(writer.Writer):
    def __init__(self, body: Json, new_id: Callable[[], str]) -> None:
        super().__init__(body, new_id)
        self._head: Json = {}
        self._prompt_counts: Json = {}  # As the stream that it follows gave them.

    def follow(self, event: Json) -> None:
        sent = read(event, Event, "Messages event")
        if not sent.type.startswith("content_block_"):
            self._framed.add(sent.type)
            if sent.message:
                counts = copied(sent.message.usage, PROMPT_COUNTS)
                self._prompt_counts = counts if any(counts.values()) else {}
            self.ending |= sent.type in ("message_delta", "message_stop")
            return
        block = sent.content_block or sent.delta or Block()
        if sent.content_block:
            kind = KINDS.get(block.type or "", Kind.OTHER)
            self.parts.append(Part(kind, sent.index, block.name or "", block.id or ""))
        if not self.parts or self.parts[-1].index != sent.index:
            raise Untranslatable("an event is not for the last content block")
        part = self.parts[-1]
        part.framed.add(sent.type)
        part.done |= sent.type == "content_block_stop" or block.type == "signature_delta"
        if text := block.text or block.thinking or block.partial_json:
            part.pieces.append(text)

    def answer(self) -> Json:
        # Clients read the first block without looking whether there is one.
        blocks = [self._block(part) for part in self.parts or [Part(Kind.TEXT, 0)]]
        return self._head | {"content": blocks, **self._reason(), "usage": self._counts()}

    def fail(self, status: int, message: str) -> list[Json]:
        return [error(status, message)]

    def _start(self, chunk: Chunk) -> list[Json]:
        if "message_start" in self._framed:
            return []
        self._head = {"id": chunk.id, "type": "message", "role": "assistant", "model": chunk.model}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._head | empty | {"usage": self._counts()}
        return unsent([{"type": "message_start", "message": message}], self._framed)

    def _opening(self, part: Part) -> list[Json]:
        block = self._block(part, signed=False)
        start = {"type": "content_block_start", "content_block": block, "index": part.index}
        return unsent([start], part.framed)

    def _delta(self, part: Part, text: str) -> list[Json]:
        kind, key = DELTAS[part.kind]
        return [_delta_event(part, {"type": kind, key: text})]

    def _closing(self, part: Part) -> list[Json]:
        events = unsent([{"type": "content_block_stop", "index": part.index}], part.framed)
        if part.kind is not Kind.REASONING or part.done:
            return events
        # Clients keep only a signed block. No engine checks the signature.
        signature = {"type": "signature_delta", "signature": self._new_id()}
        return [_delta_event(part, signature), *events]

    def _stop(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._reason(), "usage": self._counts()}
        return unsent([delta, {"type": "message_stop"}], self._framed)

    def _block(self, part: Part, signed: bool = True) -> Json:
        if part.kind is Kind.CALL:
            arguments = _object(part.text) or {}
            return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}
        if part.kind is Kind.REASONING:
            signature = self._new_id() if signed else ""
            return {"type": "thinking", "thinking": part.text, "signature": signature}
        return {"type": "text", "text": part.text}

    def _reason(self) -> Json:
        calls = [part for part in self.parts if part.kind is Kind.CALL]
        stop = self._finish.stop_reason
        if self._finish.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        # A call that a stop string has cut must not be run.
        if isinstance(stop, str) and not (calls and _object(calls[-1].text) is not None):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}

    def _counts(self) -> Json:
        """Unlike chat's, these input tokens leave out those that the cache gave or took."""
        usage = self._usage or Usage()
        details = usage.prompt_tokens_details or Details()
        cache = given(
            {
                "cache_read_input_tokens": details.cached_tokens,
                "cache_creation_input_tokens": details.created_cache_tokens,
            }
        )
        rest = max(usage.prompt_tokens - sum(cache.values()), 0)
        prompt = self._prompt_counts or {"input_tokens": rest} | cache
        return prompt | {"output_tokens": usage.completion_tokens or 0}


def _delta_event(part: Part, delta: Json) -> Json:
    return {"type": "content_block_delta", "delta": delta, "index": part.index}


def _object(arguments: str) -> Json | None:
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
