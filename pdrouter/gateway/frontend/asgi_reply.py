"""A reply whose head and end go through ASGI, and so through the CORS middleware."""

import asyncio
from collections.abc import Callable

from starlette.types import Send

from pdrouter.gateway.frontend.connection import ClientConnection
from pdrouter.gateway.protocol.errors import ApiError, Outcome
from pdrouter.gateway.proxy.reply import JSON_HEADERS, STREAM_HEADERS, Headers, error_headers
from pdrouter.gateway.telemetry.record import Record


class AsgiReply:
    """Takes an answer from callbacks, for `deliver` to send. Tokens go straight to the socket."""

    def __init__(self, record: Record, connection: ClientConnection) -> None:
        self.outcome: Outcome | None = None
        self.status = 200
        self.write_chunks: Callable[[bytes], None] | None = None
        self._headers = b"x-request-id: %b\r\n" % record.request_id.encode()
        self._begun = False
        self._record = record
        self._connection = connection
        self._unsent: list[bytes] = []
        self._changed: asyncio.Future[None] | None = None

    def respond(self, headers: Headers, body: bytes) -> None:
        self._complete(headers + JSON_HEADERS, body, Outcome.OK)

    def begin(self, headers: Headers) -> None:
        self._begun = True
        self._headers += headers + STREAM_HEADERS
        self._wake()

    def write(self, events: bytes) -> None:
        if self.write_chunks is None:
            self._unsent.append(events)
        elif not self._connection.transport.is_closing():
            self.write_chunks(b"%x\r\n%b\r\n" % (len(events), events))

    def end(self, last: bytes) -> None:
        self._unsent.append(last)  # It shares a write with the end of the body.
        self.outcome = Outcome.OK
        self._wake()

    def fail(self, error: ApiError, headers: Headers) -> None:
        api, self._record.error = self._record.api, error.code
        if not self._begun:
            self.status = error.status
            self._complete(headers + error_headers(error), error.body(api), error.outcome)
        else:
            self.write(error.event(api))
            self.outcome = Outcome.FAILED
            self._wake()

    def drop(self) -> None:
        self.outcome = self.outcome or Outcome.ABANDONED
        self._wake()

    def _complete(self, headers: Headers, body: bytes, outcome: Outcome) -> None:
        self._headers += b"%bcontent-length: %d\r\n" % (headers, len(body))
        self._unsent.append(body)
        self.outcome = outcome
        self._wake()

    def _wake(self) -> None:
        if self._changed is not None and not self._changed.done():
            self._changed.set_result(None)

    async def _change(self) -> None:
        self._changed = self._connection.loop.create_future()
        await self._changed

    async def deliver(self, send: Send) -> None:
        connection = self._connection
        if self.outcome is None and not self._begun:
            await self._change()
        if connection.lost:
            return
        headers = [line.partition(b": ")[::2] for line in self._headers.splitlines()]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        if self.outcome is None:
            self.write_chunks = connection.transport.write
            if self._unsent:
                self.write(b"".join(self._unsent))
                self._unsent.clear()
            await self._change()
        if not connection.lost:
            await send({"type": "http.response.body", "body": b"".join(self._unsent)})
