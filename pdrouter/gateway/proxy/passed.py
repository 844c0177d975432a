"""A call to a route that generates no text. Its answer passes back as it is, whatever its type."""

import msgspec

from pdrouter.engines.base import Api, Message
from pdrouter.gateway.protocol.answers import answer_fields
from pdrouter.gateway.protocol.request import Verbatim
from pdrouter.gateway.protocol.scrub import scrub_fields
from pdrouter.gateway.protocol.streams import MAX_EVENT_BYTES
from pdrouter.gateway.protocol.usage import counts_of
from pdrouter.gateway.proxy.legs import AnswerCall
from pdrouter.gateway.proxy.reply import Reply
from pdrouter.http.sse import EventSplitter
from pdrouter.routing.types import Fault

JSON = b"application/json"


class PassedCall(AnswerCall):
    _splitter: EventSplitter | None = None  # If the answer is a stream.
    _events = 0

    @property
    def output(self) -> int:
        return self._events

    def send(self, message: Message, reply: Reply) -> None:
        request, server = self._exchange.request, self.endpoint.server
        self._reply = reply
        headers, body = server.encode(message, request.envelope)
        sent = request.verbatim or Verbatim(b"POST", request.api, body)
        self.call = server.pool.call(
            sent.target, headers, sent.body, self, method=sent.method, body_type=sent.content_type
        )

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status, self.headers = status, headers
        content_type = headers.get(b"content-type", JSON)
        self.answer_headers = b"content-type: %b\r\n" % content_type
        if status == 200 and content_type.startswith(b"text/event-stream"):
            self._splitter = EventSplitter()

    def on_body(self, data: bytes) -> None:
        if (splitter := self._splitter) is None:
            super().on_body(data)
            return
        events = splitter.feed(data)
        if len(splitter.partial) > MAX_EVENT_BYTES:
            self.on_fault(Fault.ERROR, f"sent an event of over {MAX_EVENT_BYTES} bytes")
            return
        if events:
            self._events += len(events)
            if not self._exchange.streaming:
                self.on_first_output()
            self._reply.write(b"\n\n".join([*events, b""]))
        self.on_holding(len(splitter.partial))

    def on_end(self) -> None:
        self.on_holding(0)
        if self.status != 200:
            self._fail_with_status()
        elif self._splitter is not None and self._exchange.streaming:
            self.on_stream_complete(b"")
        elif self._splitter is None and self._read_whole():
            self._exchange.on_answer(self, self.body)
        else:
            self.on_fault(Fault.ERROR, "answered 200 with an empty stream, or broken JSON")

    def _read_whole(self) -> bool:
        """False if it is cut. A stored response may have been split, and tell of its handoff."""
        try:
            if self.headers.get(b"content-type", JSON).startswith(JSON):
                fields = answer_fields(self.body)
                counts = counts_of(
                    fields.get("usage") or fields.get("meta")
                )  # The second is Cohere's.
                self.meter.note_final(counts._replace(output=counts.output or 0))
                if self._exchange.request.api is Api.STORED and scrub_fields(fields, None):
                    self.body = bytearray(msgspec.json.encode(fields))
        except (ValueError, RecursionError):
            return False
        return True
