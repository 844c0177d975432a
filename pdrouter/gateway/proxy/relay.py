"""One worker's event stream, passed on to the client.

Only whole events are passed on, so another worker can take over between any two. Ordinary token
events are known by how they end, and are not parsed; the rest are read one by one.
"""

from typing import Protocol

import msgspec

from pdrouter.engines.base import CHUNKED_APIS
from pdrouter.gateway.protocol.plain_chunk import PLAIN_CHUNK
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.protocol.scrub import scrub_payload
from pdrouter.gateway.protocol.streams import Json, Kind, choices_of, classify, encode_event
from pdrouter.gateway.proxy.migration.stitch import Stitch
from pdrouter.gateway.proxy.migration.transcript import Transcript
from pdrouter.gateway.proxy.reply import Reply
from pdrouter.http.splice import Splice
from pdrouter.http.sse import DONE, split_event

MAX_EVENT_BYTES = 32 * 1024 * 1024
MAX_HELD_EVENTS = 64
LINE_FEED, CARRIAGE_RETURN = b"\n\r"
DONE_EVENT = DONE.rstrip()
FINISH_KEY = b'"finish_reason":'
UNFINISHED = (b'"finish_reason":null', b'"finish_reason": null')
PAYLOAD = msgspec.json.Decoder(Json)


class Owner(Protocol):
    @property
    def cached_tokens(self) -> int | None: ...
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
        self._tail = b""  # How an ordinary event ends, once one has been seen.
        self._example = b""  # The latest event that the tail can be learned from.
        self._begun = False  # Events are held until the first output.
        self._usage_seen = False
        self._owner = owner
        self._request = request
        self._reply = reply
        self._transcript = transcript
        self._stitch = stitch
        self._partial = bytearray()
        self._unsent: list[bytes] = []  # What one read brought goes out in one write.
        self._unfinished = request.sequences or 1
        self._can_skim = stitch is None and request.api in CHUNKED_APIS

    def feed(self, data: bytes) -> None:
        tail = self._tail
        if not (
            tail
            and not self._partial
            and data.endswith(tail)
            # No line feeds but those of the tails, so no other kind of event.
            and len(data) - len(data.replace(b"\n", b"")) == 2 * (events := data.count(tail))
        ):
            self._feed_slowly(data)
            return
        self._events += events
        self._reply.write(data)
        self._transcript.add(data)
        if self._splice is None:
            self._offer_splice()

    @property
    def events(self) -> int:
        """How many have been passed on, from the first output and without the usage."""
        return self._events + (self._splice.events if self._splice else 0)

    @property
    def lacks_only_end_marker(self) -> bool:
        return self._unfinished <= 0 and (self._usage_seen or not self._request.wants_usage)

    def _offer_splice(self) -> None:
        if write := self._reply.write_chunks:
            transcript = self._transcript
            self._splice = Splice(self._tail, write, transcript.unread, transcript.catch_up)
            self._owner.on_splice(self._splice)

    def _feed_slowly(self, data: bytes) -> None:
        if partial := self._partial:
            partial += data
            if len(partial) > MAX_EVENT_BYTES:
                self._owner.on_stream_broken(f"sent an event of over {MAX_EVENT_BYTES} bytes")
                return
            if LINE_FEED not in data:
                return
            data = bytes(partial)
            partial.clear()
        if CARRIAGE_RETURN in data:
            data = data.replace(b"\r\n", b"\n")
        events = data.split(b"\n\n")
        partial += events.pop()
        for event in events:
            if event == DONE_EVENT:
                self._take_done()
                return
            if not ((self._can_skim and self._skim(event)) or self._take(event)):
                return
        self._send()

    def _skim(self, event: bytes) -> bool:
        """Handle an event as `_take` would, if it is a plain one. False if it is not."""
        if event[:6] != b"data: ":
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
            if has_output and self._splice is None and not choice.finish_reason:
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
            if self._begun and event:  # A comment keeps the client's proxies awake too.
                self._unsent.append(event)
            return True
        if data == b"[DONE]":
            self._take_done()
            return False
        try:
            payload = PAYLOAD.decode(data)
        except (ValueError, RecursionError):
            self._send()
            self._owner.on_stream_broken("sent an event that is not a JSON object")
            return False
        kind = classify(self._request.api, payload)
        if kind is Kind.ERROR:
            self._send()
            self._owner.on_stream_error(payload)
            return False
        return self._take_payload(event, other_lines, payload, kind)

    def _take_payload(self, event: bytes, other_lines: bytes, payload: Json, kind: Kind) -> bool:
        self._count(payload)
        edited = scrub_payload(payload, self._owner.cached_tokens)
        if self._stitch is not None:
            if kind is Kind.EMPTY:
                return True
            self._stitch.mend(payload)
            edited = True
        if edited:
            event = encode_event(payload, other_lines)[:-2]
        self._pass_on(event, kind is not Kind.EMPTY)
        self._events += self._begun and payload.get("choices") != []
        if kind is Kind.END:
            self._owner.on_stream_complete(self._gather())
        elif kind is Kind.OUTPUT and not edited and self._splice is None:
            self._example = event
        return kind is not Kind.END

    def _take_done(self) -> None:
        if self._unfinished > 0:
            self._send()
            self._owner.on_stream_broken("ended its stream with no finish reason")
        else:
            self._unsent.append(DONE_EVENT)
            self._owner.on_stream_complete(self._gather())

    def _count(self, payload: Json) -> None:
        choices = choices_of(payload)
        self._unfinished -= sum(bool(choice.get("finish_reason")) for choice in choices)
        if self._unfinished <= 0 and payload.get("usage"):
            self._usage_seen = True

    def _pass_on(self, event: bytes, has_output: bool) -> None:
        self._unsent.append(event)
        if not self._begun and (has_output or len(self._unsent) >= MAX_HELD_EVENTS):
            self._begun = True
            self._owner.on_first_output()

    def _gather(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        unsent.append(b"")
        return b"\n\n".join(unsent)

    def _send(self) -> None:
        if self._begun and self._unsent:
            events = self._gather()
            self._reply.write(events)
            self._transcript.add(events)
            if self._example:
                self._learn_tail()

    def _learn_tail(self) -> None:
        """From "no finish reason" on. That is where engines put usage and handoff fields too."""
        event, self._example = self._example, b""
        if self._request.sequences == 1 and self._request.api in CHUNKED_APIS:
            start = event.rfind(FINISH_KEY)
            unfinished = (
                start >= 0 and event.startswith(UNFINISHED, start) and LINE_FEED not in event
            )
            self._tail = event[start:] + b"\n\n" if unfinished else b""
