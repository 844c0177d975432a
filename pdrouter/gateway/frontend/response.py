"""Writes one response in the framing that its request allows."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from pdrouter.gateway.frontend.parser import Request
from pdrouter.gateway.proxy.reply import Headers

PIECE_BYTES = 64 * 1024  # A TLS transport neither counts nor pushes back on one larger write.
NOTHING = memoryview(b"")
PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class Response:
    """Either `send`, or `begin`, `write` and `end`. Once it is complete, all of them do nothing."""

    __slots__ = ("_head", "_on_complete", "_request", "_transport", "headers", "started")

    def __init__(
        self,
        transport: asyncio.Transport,
        request: Request,
        headers: Headers,
        on_complete: Callable[[memoryview], None],
    ) -> None:
        """`on_complete` gets the part of a large body that is still to be written."""
        self.headers = headers  # Sent whatever the status is.
        self.started = False
        self._transport = transport
        self._request = request
        self._on_complete: Callable[[memoryview], None] | None = on_complete
        self._head = b""  # Of a stream, until it can share a write with the first events.

    @property
    def complete(self) -> bool:
        return self._on_complete is None

    @property
    def chunked_transport(self) -> asyncio.WriteTransport | None:
        """Takes whole chunks, if the body is chunked and has begun."""
        return self._transport if self._request.is_http_1_1 and not self._head else None

    def ask_for_body(self) -> None:
        self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def send(self, status: int, headers: Headers, body: bytes | bytearray) -> None:
        head = self._head_for(status, b"%bcontent-length: %d\r\n" % (headers, len(body)))
        self._finish(head, b"" if self._request.method == b"HEAD" else body)

    def begin(self, headers: Headers) -> None:
        framing = b"transfer-encoding: chunked\r\n" if self._request.is_http_1_1 else b""
        self._head = self._head_for(200, headers + framing)

    def write(self, piece: bytes) -> None:
        if self._on_complete is not None and not self._transport.is_closing():
            self._transport.write(self._framed(piece))

    def end(self, last: bytes) -> None:
        self._finish(self._framed(last), b"0\r\n\r\n" if self._request.is_http_1_1 else b"")

    def drop(self) -> None:
        """The client has gone."""
        self._on_complete = None

    def _framed(self, piece: bytes) -> bytes:
        head, self._head = self._head, b""
        if piece and self._request.is_http_1_1:
            return b"%b%x\r\n%b\r\n" % (head, len(piece), piece)
        return head + piece

    def _head_for(self, status: int, headers: Headers) -> bytes:
        self.started = True
        closing = b"" if self._request.keep_alive else b"connection: close\r\n"
        phrase = PHRASES.get(status, b"")
        return b"HTTP/1.1 %d %b\r\n%b%b%b\r\n" % (status, phrase, self.headers, headers, closing)

    def _finish(self, first: bytes, second: bytes | bytearray) -> None:
        on_complete, self._on_complete = self._on_complete, None
        if on_complete is not None:
            rest = NOTHING
            if len(second) > PIECE_BYTES:
                second, rest = b"", memoryview(second)
            if not self._transport.is_closing():
                self._transport.write(first + second)
            on_complete(rest)
