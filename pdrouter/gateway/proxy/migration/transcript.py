"""What a stream's client has been sent, kept so that another worker can continue from it."""

from collections.abc import Iterator
from typing import Any

import msgspec

from pdrouter.gateway.protocol.streams import Json
from pdrouter.http.splice import Log
from pdrouter.http.sse import split_event
from pdrouter.http.template import Template

# Events are kept as they came until this much has gathered; then only their text is.
MAX_UNREAD_BYTES = 256 * 1024
IDENTITY_FIELDS = ("id", "object", "created", "model")


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    audio: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] = []


CHUNKS = msgspec.json.Decoder(list[_Chunk])


class Transcript:
    """Call `catch_up` before reading any attribute."""

    def __init__(self, max_text_bytes: int) -> None:
        self.obstacle: str | None = None  # Why the stream cannot be continued.
        self.identity: Json = {}
        self.text_events = 0
        self.replay_diverged = False  # A worker was asked for it again, and wrote otherwise.
        self.finish_reason: str | None = None
        self._text = bytearray()
        self.unread: Log = []  # Events, or a splice's templates and texts.
        self._template = Template(b"", b"")
        self._unread_bytes = 0
        self._max_text_bytes = max_text_bytes

    @property
    def text(self) -> str:
        return self._text.decode()

    def add(self, events: bytes) -> None:
        self.unread.append(events)
        self._unread_bytes += len(events)
        if self._unread_bytes > MAX_UNREAD_BYTES:
            self.catch_up()

    def catch_up(self) -> None:
        unread = b"".join(self._unread_events())
        self.unread.clear()
        self._unread_bytes = 0
        if self.obstacle is None:
            try:
                self._read(unread)
            except (ValueError, RecursionError):
                self.obstacle = "its events could not be read"
        if len(self._text) > self._max_text_bytes:
            self.obstacle = f"it is longer than the {self._max_text_bytes} bytes that are kept"
        if self.obstacle is not None:
            self._text.clear()

    def _unread_events(self) -> Iterator[bytes]:
        for piece in self.unread:
            if isinstance(piece, Template):
                self._template = piece
            else:
                yield piece if piece.endswith(b"\n") else self._template.event(piece) + b"\n\n"

    def _read(self, events: bytes) -> None:
        if not events:
            return
        if (
            events.startswith(b"data: ")
            and events.count(b"\n") == 2 * events.count(b"\n\ndata: ") + 2
        ):
            payloads = events[6:].replace(b"\n\ndata: ", b",")  # Nothing but one-line events.
        else:
            payloads = b",".join(filter(None, (split_event(e)[1] for e in events.split(b"\n\n"))))
        if not self.identity:
            first = msgspec.json.decode(
                split_event(events[: events.index(b"\n\n")])[1] or b"", type=Json
            )
            self.identity = {name: first[name] for name in IDENTITY_FIELDS if name in first}
        for chunk in CHUNKS.decode(b"[%b]" % payloads):
            for choice in chunk.choices:
                self._read_choice(choice)

    def _read_choice(self, choice: _Choice) -> None:
        text = choice.text
        if (delta := choice.delta) is not None:
            text = delta.content
            if delta.tool_calls or delta.function_call:
                self.obstacle = "it holds a tool call"
            elif delta.reasoning or delta.reasoning_content:
                self.obstacle = "it holds reasoning"
            elif delta.refusal or delta.audio:
                self.obstacle = "it holds more than text"
        if text:
            self._text += text.encode()
            self.text_events += 1
        self.finish_reason = choice.finish_reason or self.finish_reason
