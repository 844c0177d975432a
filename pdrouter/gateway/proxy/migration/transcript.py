"""What a stream's client has been sent, kept so that another worker can continue from it.

A healthy stream is only logged. The log is read when its worker fails, or when it grows large.
"""

import secrets
from collections.abc import Callable
from functools import partial
from itertools import groupby

import msgspec

from pdrouter import translate
from pdrouter.engines.base import Api, Body
from pdrouter.gateway.protocol import json_text
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.protocol.streams import Json, choices_of, delta_of, encode_event, has_text
from pdrouter.gateway.proxy.migration.answer import (
    CONTENT,
    REASONING,
    REASONING_FIELDS,
    Answer,
    CannotContinue,
)
from pdrouter.http.splice import Log
from pdrouter.http.sse import DONE, split_event
from pdrouter.http.template import Template
from pdrouter.translate import Kind, Untranslatable, messages, responses

MAX_UNREAD_BYTES = 256 * 1024
MAX_LOG_ENTRIES = 1024
IDENTITY_FIELDS = ("id", "object", "created", "model")
TRANSLATORS = {Api.RESPONSES: responses, Api.MESSAGES: messages}
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Transcript:
    """Call `catch_up` before reading any attribute."""

    answer: Answer
    obstacle: str | None = None  # Why the stream cannot be continued.
    sequence_number = 0  # Of the next event, in Responses.
    response: Json | None = None  # As its first event had it.
    prompt_ids = b""  # As the engine wrote them. Decoding waits for a failure.
    _writer: translate.Writer | None = None
    _template = Template(b"", b"")
    _unread: tuple[bytes, ...] = ()
    _pieces = 0  # How many more events `_unread` stands for than it has.
    _logged_bytes = 0
    _is_open = False

    def __init__(self, request: ClientRequest, max_bytes: int) -> None:
        self.log: Log = []  # Events with their blank line, and templates with their pieces.
        self._request = request
        self._max_bytes = max_bytes

    def add(self, entries: Log, size: int) -> None:
        self.log += entries
        self._logged_bytes += size
        if len(self.log) > MAX_LOG_ENTRIES or self._logged_bytes > MAX_UNREAD_BYTES:
            self.compact()

    def compact(self) -> None:
        self._merge()
        if sum(map(len, self._unread)) > MAX_UNREAD_BYTES:
            self.catch_up()

    def _merge(self) -> None:
        """Makes one event of each run that fits a template."""
        events = []
        for is_piece, run in groupby(self.log, _is_piece):
            if is_piece:
                pieces: list[bytes] = list(run)  # type: ignore[arg-type]
                events.append(self._template.merged(pieces) + b"\n\n")
                self._pieces += len(pieces) - 1
                continue
            for entry in run:
                if isinstance(entry, Template):
                    self._template = entry
                else:
                    events.append(entry)
        self.log.clear()
        self._unread, self._logged_bytes = (*self._unread, *events), 0

    def catch_up(self) -> None:
        self._merge()
        unread, self._unread = self._unread, ()
        if not self._is_open:
            self._is_open, self.answer = True, Answer()
        try:
            self._read([data for event in unread if (data := split_event(event[:-2])[1])])
        except (CannotContinue, Untranslatable) as reason:
            self.obstacle = str(reason)
        except UNREADABLE:
            self.obstacle = "its events could not be read"
        self._forget_if_useless()

    def _forget_if_useless(self) -> None:
        if self.answer.size > self._max_bytes:
            self.obstacle = f"it is longer than the {self._max_bytes} bytes that are kept"
        if self.obstacle is not None:
            self.answer.ids.clear()  # A stitch shares them.
            self.answer, self._writer = Answer(self.answer.identity, ids=self.answer.ids), None

    def _read(self, events: list[bytes]) -> None:
        if not events:
            return
        if self._request.api is Api.RESPONSES:
            self._note_sent(json_text.read_object(events[-1]))
            if self.response is None:
                opened = json_text.read_object(events[0]).get("response")
                self.response = opened if isinstance(opened, dict) else {}
        if self.obstacle is not None:
            return
        if self._request.api in TRANSLATORS:
            self._follow(events)
        else:
            self._read_chunks(events)

    def _read_chunks(self, events: list[bytes]) -> None:
        answer = self.answer
        answer.text_events, self._pieces = answer.text_events + self._pieces, 0
        for chunk in map(json_text.read_object, events):
            if not answer.identity:
                answer.identity = {name: chunk[name] for name in IDENTITY_FIELDS if name in chunk}
            for choice in choices_of(chunk):
                delta, ids = delta_of(choice), choice.get("token_ids") or ()
                answer.add_choice(choice)
                answer.ids += ids
                answer.text_events += has_text(choice)
                if any(map(delta.get, REASONING_FIELDS)):
                    answer.reasoning_tokens += len(ids)

    def _follow(self, events: list[bytes]) -> None:
        if self._writer is None:
            writer_for = TRANSLATORS[self._request.api].Writer
            self._writer = writer_for(self._decoded_body(), lambda: secrets.token_hex(8))
        for event in map(json_text.read_object, events):
            self._writer.follow(event)
        self.answer = answer = Answer(finish_reason="stop" if self._writer.ending else None)
        for part in self._writer.parts:
            if part.kind is Kind.OTHER:
                raise CannotContinue("it holds the work of a tool that the engine runs")
            if part.kind is Kind.CALL:
                answer.add((answer.calls, "name"), part.name)
                answer.add((answer.calls - 1, "arguments"), part.text)
            else:
                answer.add(REASONING if part.kind is Kind.REASONING else CONTENT, part.text)

    def _decoded_body(self) -> Json:
        return json_text.read_object(msgspec.json.encode(self._request.body))

    def _note_sent(self, event: Json) -> None:
        if type(number := event.get("sequence_number")) is int:
            self.sequence_number = number + 1

    # For a continuation.

    def chat_request(self) -> ClientRequest:
        """The request in an API that streams chunks. Raises CannotContinue."""
        request = self._request
        try:
            if self.prompt_ids:
                self.answer.prompt_ids = msgspec.json.decode(self.prompt_ids, type=list[int])
                self.prompt_ids = b""
            if request.api not in TRANSLATORS:
                return request
            chat = TRANSLATORS[request.api].to_chat(self._decoded_body())
        except ValueError as reason:
            raise CannotContinue(str(reason)) from None
        body: Body = {name: _encodable(value) for name, value in chat.items()}
        return msgspec.structs.replace(request, api=Api.CHAT, body=body)

    @property
    def lacks_usage(self) -> bool:
        return not self._writer.ending if self._writer else self._request.wants_usage

    def write(self, chunk: Json) -> bytes:
        """A chunk that goes on from here, as the client's events. Raises CannotContinue."""
        self._forget_if_useless()
        if self._request.api not in TRANSLATORS:
            return encode_event(chunk | self.answer.identity)
        if self._writer is None:  # Its last events repeat all of the text.
            raise CannotContinue(self.obstacle)
        return self._translated(partial(self._writer.write, chunk))

    def end(self) -> bytes:
        """Raises CannotContinue."""
        return DONE if self._writer is None else self._translated(self._writer.end)

    def _translated(self, write: Callable[[], list[Json]]) -> bytes:
        try:
            events = write()
        except Untranslatable as reason:
            self.obstacle = str(reason)  # The answer now holds text that the client lacks.
            raise CannotContinue(self.obstacle) from None
        if events:
            self._note_sent(events[-1])
        return translate.encode(events)


def _encodable(value: object) -> object:
    """A field with half a character stays undecoded, as it does in a client's own request."""
    try:
        msgspec.json.encode(value)
    except UnicodeError:
        return msgspec.Raw(json_text.write(value))
    return value


def _is_piece(entry: bytes | Template) -> bool:
    return isinstance(entry, bytes) and not entry.endswith(b"\n")
