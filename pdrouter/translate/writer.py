"""An answer as a row of parts, which chat deltas extend and each API frames in its own events."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import StrEnum

import msgspec
from msgspec import Struct

from pdrouter.translate.chat import Json, Untranslatable, read

WHOLE_ENDINGS = ("stop", "length", "tool_calls")


class Kind(StrEnum):
    REASONING = "reasoning"
    TEXT = "text"
    CALL = "call"
    OTHER = "other"  # An engine's own, such as a web search. Chat cannot continue it.


@dataclass(slots=True)
class Part:
    """An output item of Responses, or a content block of Messages."""

    kind: Kind
    index: int
    name: str = ""  # Of a call, as chat names it.
    call_id: str = ""
    done: bool = False  # Its closing events have begun, so no text may be added.
    pieces: list[str] = field(default_factory=list)
    framed: set[str] = field(default_factory=set)  # Its opening and closing events so far.

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class Call(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Delta(Struct):
    reasoning: str | None = None
    reasoning_content: str | None = None  # SGLang's name for it.
    content: str | None = None
    tool_calls: list[Call] | None = None


class Choice(Struct):
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class Details(Struct):
    cached_tokens: int | None = None
    created_cache_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None


class Chunk(Struct):
    choices: list[Choice]
    id: str = ""
    model: str = ""
    created: int = 0
    usage: Usage | None = None


def encode(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\ndata: %b\n\n" % (e["type"].encode(), _data(e)) for e in events)


def _data(event: Json) -> bytes:
    try:
        return msgspec.json.encode(event)
    except UnicodeError:  # Half a character, which only an escape can carry.
        return json.dumps(event, separators=(",", ":")).encode()


class Writer(ABC):
    """Writes one answer. To take over a stream, first `follow` each event that was sent.

    Every method raises only `Untranslatable`.
    """

    def __init__(self, body: Json, new_id: Callable[[], str]) -> None:
        self.parts: list[Part] = []
        self.ending = False  # The client has been told why the answer ends.
        self._body = body
        self._new_id = new_id
        self._framed: set[str] = set()  # The events so far that belong to no part.
        self._usage: Usage | None = None
        self._finish = Choice()
        self._call_index: int | None = None
        self._after_call: list[str] = []

    @abstractmethod
    def follow(self, event: Json) -> None: ...

    def write(self, chunk: Json) -> list[Json]:
        """Text extends the last part if that is open and of its kind. A name opens a call."""
        found = read(chunk, Chunk, "chat chunk")
        self._usage = found.usage or self._usage
        events = self._start(found)
        for choice in found.choices[:1]:
            if delta := choice.delta or choice.message:
                events += self._write_delta(delta)
            if choice.finish_reason:
                self._finish = choice
        return self._sent(events)

    def end(self) -> list[Json]:
        if not self.ending and self._finish.finish_reason not in WHOLE_ENDINGS:
            raise Untranslatable("the answer was cut before its end")
        events = self._close() + self._stop()
        self.ending = True
        return self._sent(events)

    def whole(self, reply: Json) -> Json:
        self.write(reply)
        self.end()
        answer = self.answer()
        if params := reply.get("kv_transfer_params"):
            answer["kv_transfer_params"] = params
        return answer

    @abstractmethod
    def answer(self) -> Json:
        """What has been written, as this API's unstreamed reply."""

    @abstractmethod
    def fail(self, status: int, message: str) -> list[Json]:
        """The last events of a stream that cannot be completed."""

    @property
    def _open(self) -> Part | None:
        return self.parts[-1] if self.parts and not self.parts[-1].done else None

    def _write_delta(self, delta: Delta) -> list[Json]:
        events: list[Json] = []
        if reasoning := delta.reasoning or delta.reasoning_content:
            events += self._say(Kind.REASONING, reasoning)
        if delta.content and self._open and self._open.kind is Kind.CALL:
            self._after_call.append(delta.content)  # More arguments may follow it.
        elif delta.content:
            events += self._say(Kind.TEXT, delta.content)
        for call in delta.tool_calls or ():
            events += self._write_call(call, call.function or Function())
        return events

    def _say(self, kind: Kind, text: str) -> list[Json]:
        is_open = self._open is not None and self._open.kind is kind
        events = [] if is_open else self._begin(kind)
        return events + self._extend(self.parts[-1], text)

    def _write_call(self, call: Call, function: Function) -> list[Json]:
        part = self._open if self._open and self._open.kind is Kind.CALL else None
        # Some parsers repeat the name in each delta of a call.
        repeated = part and call.index == self._call_index and call.id in (None, part.call_id)
        events = []
        if function.name and not (repeated and call.index is not None):
            events = self._begin(Kind.CALL, function.name, call.id or f"call_{self._new_id()}")
            part, self._call_index = self.parts[-1], call.index
        if not function.arguments:
            return events
        if part is None:
            raise Untranslatable("arguments came for no open tool call")
        return events + self._extend(part, function.arguments)

    def _begin(self, kind: Kind, name: str = "", call_id: str = "") -> list[Json]:
        events = self._close()
        part = Part(kind, self.parts[-1].index + 1 if self.parts else 0, name, call_id)
        self.parts.append(part)
        return events + self._opening(part)

    def _extend(self, part: Part, text: str) -> list[Json]:
        events = [] if part.pieces else self._opening(part)
        part.pieces.append(text)
        return events + self._delta(part, text)

    def _close(self) -> list[Json]:
        if not self.parts:
            return []
        part = self.parts[-1]
        if part.kind is Kind.OTHER:
            if not part.done:
                raise Untranslatable("the stream broke inside an item that chat does not have")
            return []
        events = ([] if part.done else self._opening(part)) + self._closing(part)
        part.done = True
        if text := "".join(self._after_call):
            self._after_call.clear()
            events += self._say(Kind.TEXT, text) + self._close()
        return events

    def _sent(self, events: list[Json]) -> list[Json]:
        return events

    @abstractmethod
    def _start(self, chunk: Chunk) -> list[Json]: ...

    @abstractmethod
    def _opening(self, part: Part) -> list[Json]: ...

    @abstractmethod
    def _delta(self, part: Part, text: str) -> list[Json]: ...

    @abstractmethod
    def _closing(self, part: Part) -> list[Json]: ...

    @abstractmethod
    def _stop(self) -> list[Json]: ...


def unsent(events: list[Json], framed: set[str]) -> list[Json]:
    """Those whose type is not in `framed`, which then has them. A stream can break between any."""
    fresh = [event for event in events if event["type"] not in framed]
    framed.update(event["type"] for event in fresh)
    return fresh
