"""One worker's event stream, passed on to the client.

Only whole events are passed on, so another worker can take over between any two. `_take` says what
becomes of each. Templates, `_skim` and the splice only do the same sooner, for ordinary events.
"""

from typing import Protocol

from pdrouter.engines.base import CHUNKED_APIS
from pdrouter.gateway.protocol.json_text import SMALL_BYTES, read_object
from pdrouter.gateway.protocol.plain_chunk import PLAIN_CHUNK
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.protocol.scrub import scrub_payload
from pdrouter.gateway.protocol.streams import (
    MAX_EVENT_BYTES,
    Json,
    Kind,
    choices_of,
    classify,
    encode_event,
)
from pdrouter.gateway.proxy.migration.stitch import Diverged, Stitch
from pdrouter.gateway.proxy.migration.transcript import Transcript
from pdrouter.gateway.proxy.reply import Reply
from pdrouter.http.splice import Splice
from pdrouter.http.sse import DONE, EventSplitter, split_event
from pdrouter.http.template import Template, template_of

MAX_HELD_EVENTS = 64
LINE_FEED = 10
DONE_EVENT = DONE.rstrip()


class Owner(Protocol):
    @property
    def cached_tokens(self) -> int | None: ...
    def on_holding(self, size: int) -> None: ...
    def on_diverged(self) -> None: ...
    def on_splice(self, splice: Splice) -> None: ...
    def on_first_output(self) -> None: ...
    def on_stream_complete(self, last: bytes) -> None: ...
    def on_stream_error(self, payload: Json) -> None: ...
    def on_stream_broken(self, detail: str) -> None: ...


class Relay:
    def __init__(
        self,
        owner: Owner,
        request: ClientRequest,
        reply: Reply,
        transcript: Transcript,
        stitch: Stitch | None,
    ) -> None:
        self._events = 0
        self._splice: Splice | None = None
        self._template: Template | None = None
        self._example = b""  # The latest event that a template can be made of.
        self._matched = False  # Whether any event has fitted one.
        self._holding = False
        self._begun = False  # Events are held until the first output.
        self._usage_seen = False
        self._owner = owner
        self._request = request
        self._reply = reply
        self._transcript = transcript
        self._stitch = stitch
        self._splitter = EventSplitter()
        self._unsent: list[bytes] = []  # What one read brought goes out in one write.
        self._unfinished = request.sequences or 1
        self._can_skim = stitch is None and request.api in CHUNKED_APIS

    def feed(self, data: bytes) -> bool:
        """True if the stream goes on, and is between two events."""
        splitter, template = self._splitter, self._template
        for event in splitter.feed(data):
            if template is not None and (sent := template.apply(event)):
                self._unsent.append(sent)
                self._events += 1
                self._matched = True
            elif event == DONE_EVENT:
                self._take_done()
                return False
            elif len(event) > MAX_EVENT_BYTES:
                return self._break(f"sent an event of over {MAX_EVENT_BYTES} bytes")
            elif event and not ((self._can_skim and self._skim(event)) or self._take(event)):
                return False
        if len(splitter.partial) > MAX_EVENT_BYTES + 1:
            return self._break(f"sent an event of over {MAX_EVENT_BYTES} bytes")
        self._send()
        self._renew_fast_path()
        if splitter.partial or self._unsent or self._holding:
            held = len(splitter.partial) + sum(map(len, self._unsent))
            self._holding = held > 0
            self._owner.on_holding(held)
        return splitter.between_events

    @property
    def events(self) -> int:
        """How many have been passed on, from the first output and without the usage."""
        return self._events + (self._splice.events if self._splice else 0)

    @property
    def lacks_only_end_marker(self) -> bool:
        return self._unfinished <= 0 and (self._usage_seen or not self._request.wants_usage)

    def _renew_fast_path(self) -> None:
        example, self._example = self._example, b""
        if example and (template := template_of(example)):
            self._template = template
            if self._splice is not None:
                self._splice.expect(template)
        if self._matched and self._splice is None and (client := self._reply.chunked_transport):
            assert self._template is not None
            self._splice = Splice(client, self._transcript.unread, self._transcript.catch_up)
            self._splice.expect(self._template)
            self._owner.on_splice(self._splice)

    def _break(self, detail: str) -> bool:
        self._send()
        self._owner.on_stream_broken(detail)
        return False

    def _skim(self, event: bytes) -> bool:
        """Handle an event as `_take` would, if it is a plain one. False if it is not."""
        if event[:6] != b"data: " or len(event) > SMALL_BYTES or LINE_FEED in event:
            return False
        try:
            chunk = PLAIN_CHUNK.decode(event[6:])
        except (ValueError, RecursionError):
            return False
        usage = chunk.usage
        if usage is not None and (details := usage.prompt_tokens_details) is not None:
            cached = self._owner.cached_tokens
            if cached is not None and cached != details.cached_tokens:
                return False
        if chunk.choices:
            choice = chunk.choices[0]
            if choice.finish_reason:
                self._unfinished -= 1
            has_output = (
                choice.finish_reason or choice.text or (choice.delta and choice.delta.content)
            )
            self._pass_on(event, bool(has_output))
            self._events += self._begun
            if has_output and usage is None and not choice.finish_reason:
                self._example = event
        else:
            self._pass_on(event, usage is not None)
        if usage is not None and self._unfinished <= 0:
            self._usage_seen = True
        return True

    def _take(self, event: bytes) -> bool:
        """Handle any event. False once the stream is over."""
        other_lines, data = split_event(event)
        if not data:
            if self._begun:  # A comment keeps the client's proxies awake too.
                self._unsent.append(event)
            return True
        if data == b"[DONE]":
            self._take_done()
            return False
        try:
            payload = read_object(data)
        except ValueError:
            return self._break("sent an event that is not a JSON object, or is too large a one")
        kind = classify(self._request.api, payload)
        if kind is Kind.ERROR:
            self._send()
            self._owner.on_stream_error(payload)
            return False
        return self._take_payload(event, other_lines, payload, kind)

    def _take_payload(self, event: bytes, other_lines: bytes, payload: Json, kind: Kind) -> bool:
        edited = scrub_payload(payload, self._owner.cached_tokens)
        if self._stitch is not None:
            if kind is Kind.EMPTY:
                return True
            try:
                is_news = self._stitch.mend(payload)
            except Diverged:
                self._owner.on_diverged()
                return False
            if not is_news:
                self._begin()
                self._events += 1
                return True
            edited = True
        is_counted = self._count(payload)
        if edited:
            event = encode_event(payload, other_lines)[:-2]
        self._pass_on(event, kind is not Kind.EMPTY)
        self._events += self._begun and payload.get("choices") != []
        if kind is Kind.END:
            self._owner.on_stream_complete(self._gather())
        elif kind is Kind.OUTPUT and not (edited or is_counted):
            self._example = event
        return kind is not Kind.END

    def _take_done(self) -> None:
        if self._unfinished > 0:
            self._break("ended its stream with no finish reason")
        else:
            self._unsent.append(DONE_EVENT)
            self._owner.on_stream_complete(self._gather())

    def _count(self, payload: Json) -> bool:
        """False for an event that holds only output."""
        finished = sum(bool(choice.get("finish_reason")) for choice in choices_of(payload))
        self._unfinished -= finished
        if self._unfinished <= 0 and payload.get("usage"):
            self._usage_seen = True
        return bool(finished or payload.get("usage")) or payload.get("choices") == []

    def _pass_on(self, event: bytes, has_output: bool) -> None:
        self._unsent.append(event)
        if has_output or len(self._unsent) >= MAX_HELD_EVENTS:
            self._begin()

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._owner.on_first_output()

    def _gather(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        unsent.append(b"")
        return b"\n\n".join(unsent)

    def _send(self) -> None:
        if self._begun and self._unsent:
            events = self._gather()
            self._transcript.add(events)  # First, since the write can end this leg.
            self._reply.write(events)
