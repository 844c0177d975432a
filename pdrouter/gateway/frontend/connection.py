"""A client's connection: its requests take turns, and no wait on the client is without a limit."""

import asyncio
from typing import Protocol, cast

from pdrouter.gateway.frontend.parser import Request, RequestParser
from pdrouter.gateway.frontend.response import NOTHING, PIECE_BYTES, Response
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.proxy.reply import Headers, error_headers
from pdrouter.http.budget import ByteBudget

KEEP_ALIVE_SECONDS = 75  # Above the 60 s of common load balancers, so that they close first.
# A Service balances only new connections, so a busy client would never find a new replica.
MAX_AGE_SECONDS = 300
PARSED_PER_TURN = 64 * 1024  # Of the event loop, so that one client cannot hold up the others.
PIECES_PER_TURN = 16
UNSENT_BYTES = 64 * 1024  # Beyond this, the answer's worker is not read.


class Handler(Protocol):
    """Answers one request. Nothing is called after its response is complete."""

    def receive(self) -> None:
        """The request's head is there, or more of its body is."""

    def fail(self, error: ApiError, headers: Headers = b"") -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def drop(self) -> None: ...


class Host(Protocol):
    """The listener that a connection came in on."""

    loop: asyncio.AbstractEventLoop
    connections: set["ClientConnection"]
    replies: ByteBudget
    date: Headers
    closing: bool

    def open(self, request: Request, response: Response, local_address: str) -> Handler: ...


class ClientConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, host: Host) -> None:
        self._host = host
        self._parser = RequestParser()
        self._unparsed = b""
        self._request: Request | None = None  # The one whose turn it is.
        self._handler: Handler | None = None  # Until that request is answered.
        self._answered = False
        self._delivered = False  # Whether the handler has had the whole request.
        self._since = host.loop.time()  # When that turn began, or else when the last one ended.
        self._retire_at = self._since + MAX_AGE_SECONDS
        self._has_spoken = False
        self._lingering = False
        self._reading = True
        self._writable = True
        self._turn_booked = False
        self._rest = NOTHING  # Of a large answer.
        self._rest_bytes = 0
        self._unsent = 0
        self._unsent_since = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(high=UNSENT_BYTES)
        self._local_address: str = transport.get_extra_info("sockname", ("",))[0]
        self._host.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._host.connections.discard(self)
        self._rest = NOTHING
        self._host.replies.hold(self, 0)
        self._parser.close()
        handler, self._handler = self._handler, None
        if handler is not None:
            handler.drop()

    def data_received(self, data: bytes) -> None:
        if not self._lingering:
            self._unparsed += data
            self._advance()

    def pause_writing(self) -> None:
        self._writable = False
        if self._handler is not None:
            self._handler.pause()
        self._count_unsent()

    def resume_writing(self) -> None:
        self._writable = True
        self._count_unsent()
        if self._handler is not None:
            self._handler.resume()
        self._book_turn()

    def on_evicted(self) -> None:
        self.transport.abort()

    def enforce_limits(self, now: float, seconds: float) -> None:
        """Drop a client that takes longer than this to send a request, or to read anything."""
        unsent = self.transport.get_write_buffer_size() + len(self._rest)
        if not unsent or unsent != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        request, waited = self._request, now - self._since
        if now - self._unsent_since > seconds:
            self.transport.abort()
        elif request is None:
            kept_alive = self._has_spoken and not self._lingering
            if self._writable and waited > (KEEP_ALIVE_SECONDS if kept_alive else seconds):
                self.transport.close()
        elif not request.complete and waited > seconds:
            message = f"The request did not arrive within {seconds:g} s."
            request.error = ApiError(408, "request_timeout", message)
            self._advance()

    def close_if_idle(self) -> None:
        """A new connection is left, since its request is on the way."""
        if self._has_spoken and self._request is None and not self._parser.requests:
            self.transport.close()

    def close_after_answer(self) -> None:
        if self._request is None:
            self.transport.close()
        else:
            self._request.keep_alive = False

    def _advance(self) -> None:
        if self._lingering or self.transport.is_closing():
            return
        if self._rest:
            self._send_rest()
        waiting = self._parser.requests
        if self._unparsed and not waiting:
            data, self._unparsed = self._unparsed, self._unparsed[PARSED_PER_TURN:]
            self._parser.feed(data[:PARSED_PER_TURN])
        if self._request is None and waiting and self._writable:
            self._request, self._since = waiting.popleft(), self._host.loop.time()
            self._has_spoken, self._answered, self._delivered = True, False, False
        if self._request is not None and not self._delivered:
            self._serve(self._request)
        if self._unparsed and not waiting:
            self._book_turn()
        self._set_reading(self._lingering or not (self._unparsed or waiting))

    def _serve(self, request: Request) -> None:
        if request.error is not None:
            request.keep_alive = False
        if self._answered:  # It was refused early, and the client is still sending.
            request.body.clear()
            self._end_turn(request)
        elif self._handler is None and request.has_head:
            request.keep_alive &= not self._host.closing and self._since < self._retire_at
            self._handler = self._host.open(request, self._respond(request), self._local_address)
            self._serve(request)
        elif (error := request.error) is None:
            if self._handler is not None:
                self._delivered = request.complete
                self._handler.receive()
        elif self._handler is not None:
            self._handler.fail(error)
        else:
            self._respond(request).send(error.status, error_headers(error), error.body())

    def _respond(self, request: Request) -> Response:
        return Response(self.transport, request, self._host.date, self._on_answered)

    def _on_answered(self, rest: memoryview) -> None:
        assert self._request is not None
        self._handler, self._answered = None, True
        if rest:
            self._rest, self._rest_bytes = rest, len(rest)
            self._count_unsent()
            self._book_turn()
        else:
            self._end_turn(self._request)

    def _send_rest(self) -> None:
        assert self._request is not None
        for _ in range(PIECES_PER_TURN):
            if not self._writable or self.transport.is_closing():
                return
            piece, self._rest = self._rest[:PIECE_BYTES], self._rest[PIECE_BYTES:] or NOTHING
            self.transport.write(piece)
            if not self._rest:
                self._count_unsent()
                self._end_turn(self._request)
                return
        self._book_turn()

    def _count_unsent(self) -> None:
        """A large answer's memory is held until its last piece has gone."""
        beyond_usual = max(0, self.transport.get_write_buffer_size() - 2 * UNSENT_BYTES)
        self._host.replies.hold(self, beyond_usual + (self._rest_bytes if self._rest else 0))

    def _end_turn(self, request: Request) -> None:
        if request.keep_alive and not request.complete:
            return
        self._request, self._since = None, self._host.loop.time()
        more = bool(self._unparsed or self._parser.requests)
        if request.keep_alive:
            if more:
                self._book_turn()
        elif request.complete and not more:
            self.transport.close()
        else:
            self._linger()

    def _linger(self) -> None:
        """To close with bytes unread would reset the connection, and lose the answer."""
        self._lingering, self._unparsed = True, b""
        self._parser.requests.clear()
        self._set_reading(True)
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()

    def _book_turn(self) -> None:
        if not self._turn_booked:
            self._turn_booked = True
            self._host.loop.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._turn_booked = False
        self._advance()

    def _set_reading(self, wanted: bool) -> None:
        if wanted != self._reading and not self.transport.is_closing():
            self._reading = wanted
            (self.transport.resume_reading if wanted else self.transport.pause_reading)()
