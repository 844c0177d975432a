"""A usual request, served from its connection's callbacks, with no task and no ASGI cycle.

Whatever needs to wait, or needs a middleware, is left to `inference.py`. A client cannot tell
which of the two answered.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Protocol

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from pdrouter.engines.base import Api
from pdrouter.gateway.frontend.handler import Frontend, RequestHandler
from pdrouter.gateway.protocol import errors
from pdrouter.gateway.protocol.errors import ApiError, Outcome
from pdrouter.gateway.protocol.request import PARSE_IN_THREAD_BYTES
from pdrouter.gateway.proxy.reply import JSON_HEADERS, STREAM_HEADERS, Headers, error_headers

ROUTES = {api.encode(): api for api in Api}
UNUSUAL_HEADERS = frozenset({b"content-encoding", b"expect", b"origin", b"upgrade"})
CHUNKED_STREAM_HEADERS = STREAM_HEADERS + b"transfer-encoding: chunked\r\n"
OK = Outcome.OK

log = logging.getLogger(__name__)


class Carrier(Protocol):
    transport: asyncio.Transport
    server_state: Any

    def finish_directly(self, handler: "DirectHandler", last: bytes) -> None: ...


def is_usual(frontend: Frontend, headers: dict[bytes, bytes]) -> bool:
    length, context = headers.get(b"content-length"), frontend.context
    return (
        length is not None
        and (size := int(length)) < PARSE_IN_THREAD_BYTES
        and size <= context.limits.body_bytes
        and UNUSUAL_HEADERS.isdisjoint(headers)
        and not frontend.locator.needed
        and frontend.access.admits(headers)
    )


class DirectHandler(RequestHandler):
    """It is its own reply, and stands in for the cycle that uvicorn would have made."""

    __slots__ = (
        "_connection",
        "_head",
        "_pieces",
        "keep_alive",
        "response_complete",
        "response_started",
        "write_chunks",
    )

    def __init__(
        self, frontend: Frontend, api: Api, headers: dict[bytes, bytes], connection: Carrier
    ) -> None:
        RequestHandler.__init__(self, frontend, api, headers)
        self.keep_alive = True
        self.response_started = self.response_complete = False
        self.write_chunks: Callable[[bytes], None] | None = None
        self._connection = connection
        self._pieces: list[bytes] = []
        self._head = b""  # Of a stream, until it can share a write with the first events.

    def take_body(self, piece: bytes) -> None:
        if not self.response_complete:
            try:
                self.hold(len(piece))
            except ApiError as error:
                self.fail(error, b"")
            else:
                self._pieces.append(piece)

    def serve(self) -> None:
        """The body is complete."""
        raw = b"".join(self._pieces)
        self._pieces.clear()
        try:
            if not self.response_complete:
                self.start(self.parse(raw), None, self)
        except ApiError as error:
            self.fail(error, b"")
        except Exception:
            log.exception("request %s broke the gateway", self.envelope.request_id)
            self.fail(errors.internal_error(), b"")

    def respond(self, headers: Headers, body: bytes) -> None:
        self._finish(self._whole(200, headers + JSON_HEADERS, body), OK, 200)

    def begin(self, headers: Headers) -> None:
        self._head = self._head_for(200, headers + CHUNKED_STREAM_HEADERS)

    def write(self, events: bytes) -> None:
        transport = self._connection.transport
        if not (self.response_complete or transport.is_closing()):
            head, self._head, self.write_chunks = self._head, b"", transport.write
            transport.write(b"%b%x\r\n%b\r\n" % (head, len(events), events))

    def end(self, last: bytes, outcome: Outcome = OK) -> None:
        chunk = b"%x\r\n%b\r\n" % (len(last), last) if last else b""
        self._finish(b"%b%b0\r\n\r\n" % (self._head, chunk), outcome, 200)

    def fail(self, error: ApiError, headers: Headers) -> None:
        if self.response_complete:
            return
        api, self.record.error = self.record.api, error.code
        if self.response_started:
            self.end(error.event(api), Outcome.FAILED)
        else:
            whole = self._whole(error.status, headers + error_headers(error), error.body(api))
            self._finish(whole, error.outcome, error.status)

    def drop(self) -> None:
        if not self.response_complete:
            self.response_complete = True
            self.close(Outcome.ABANDONED, 0)

    def _whole(self, status: int, headers: Headers, body: bytes) -> bytes:
        return self._head_for(status, b"%bcontent-length: %d\r\n" % (headers, len(body))) + body

    def _head_for(self, status: int, headers: Headers) -> bytes:
        self.response_started = True
        head = STATUS_LINE[status]
        for header in self._connection.server_state.default_headers:
            head += b"%b: %b\r\n" % header
        closing = b"" if self.keep_alive else b"connection: close\r\n"
        request_id = self.envelope.request_id.encode()
        return b"%bx-request-id: %b\r\n%b%b\r\n" % (head, request_id, headers, closing)

    def _finish(self, last: bytes, outcome: Outcome, status: int) -> None:
        if not self.response_complete:
            self.response_complete = True
            self._connection.finish_directly(self, last)
            self.close(outcome, status)
