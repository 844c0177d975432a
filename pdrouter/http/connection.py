"""One HTTP/1.1 connection to a worker, and the call that it carries."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable
from typing import Protocol, cast

import httptools

from pdrouter.http.errors import Failure
from pdrouter.http.splice import Splice
from pdrouter.http.template import CHUNK_END

LINGER_SECONDS = 5.0
MAX_HEAD_BYTES = 64 * 1024  # Trailers and other framing have the same limit.
SLICE_BYTES = 8 * 1024  # A longer read is parsed in turns, so that it holds up no other stream.
MAX_SLICES = 128
IDLE_CLOSE_RACE_SECONDS = 0.25
KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Listener(Protocol):
    """Gets a head, body pieces and an end, or a failure at any point. Never during `Pool.call`."""

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None: ...
    def on_body(self, data: bytes) -> None: ...
    def on_end(self) -> None: ...
    def on_failure(self, failure: Failure, detail: str) -> None: ...


class Owner(Protocol):
    """The pool that a connection belongs to."""

    loop: asyncio.AbstractEventLoop
    heard: bool
    connections: set["Connection"]

    def keep(self, connection: "Connection") -> None: ...
    def book_turn(self, step: Callable[[], None]) -> None: ...


class Call:
    """One request in flight."""

    __slots__ = ("connecting", "connection", "listener", "on_body", "paused", "splice")

    def __init__(self, listener: Listener) -> None:
        self.listener: Listener | None = listener
        # A stream points this at its relay, which returns True if it is between two events.
        self.on_body: Callable[[bytes], bool | None] | None = listener.on_body
        self.splice: Splice | None = None  # Takes over at the next end of a chunk.
        self.connection: Connection | None = None
        self.paused = False
        self.connecting: asyncio.Task[None] | None = None

    def cancel(self) -> None:
        """Close the connection, which makes an engine abort the request."""
        self.take_listener()
        if self.connection is not None:
            self.connection.abort()
        elif self.connecting is not None:
            self.connecting.cancel()

    def hang_up(self) -> bool:
        """Make the engine abort, but still hear a reply that is on its way. False if none is."""
        connection = self.connection
        if (
            connection is None
            or connection.transport.is_closing()
            or not connection.transport.can_write_eof()
        ):
            self.cancel()
            return False
        connection.reusable = False
        connection.transport.write_eof()
        connection.abort_soon()
        return True

    def detach(self) -> None:
        """The answer is complete. Let the reply end by itself, to keep its connection."""
        self.listener = self.on_body = self.splice = None
        if self.connection is not None and not self.connection.complete:
            self.resume()
            self.connection.unsplice()
            self.connection.abort_soon()

    def pause(self) -> None:
        if self.connection is not None and not self.connection.transport.is_closing():
            self.paused = True
            self.connection.pause_reading()

    def resume(self) -> None:
        self.paused = False
        if self.connection is not None:
            self.connection.read_on()

    def take_listener(self) -> Listener | None:
        """Let go of it, so that a request's memory is freed without a garbage collection."""
        listener = self.listener
        self.listener = self.on_body = self.splice = None
        return listener

    def fail(self, failure: Failure, detail: str) -> None:
        if (listener := self.take_listener()) is not None:
            listener.on_failure(failure, detail)


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pool: Owner) -> None:
        self.reusable = True
        self.idle_since = 0.0
        self.reused_at = float("-inf")
        self._reads = 0
        self._splice: Splice | None = None
        self._pool = pool
        self._call: Call | None = None
        self._headers: dict[bytes, bytes] = {}
        self._status = 0
        self._bytes_without_body = 0
        self._answered = False  # Whether any byte has come for this call.
        self._unparsed: deque[bytes] = deque()
        self._turn_booked = False
        self._head_told = False
        self.complete = False
        self._abort_timer: asyncio.TimerHandle | None = None
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # The parser calls this without entering Python.
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def send(self, call: Call, request: bytes) -> None:
        self._call, call.connection = call, self
        self._headers = {}
        self._status = self._bytes_without_body = 0
        self._head_told = self._answered = self.complete = False
        self.transport.write(request)

    @property
    def progress(self) -> int:
        """Changes with every read."""
        return self._reads + (self._splice.events if self._splice else 0)

    @property
    def is_reading(self) -> bool:
        return self._splice is not None or self.transport.is_reading()

    def pause_reading(self) -> None:
        self.unsplice()
        self.transport.pause_reading()

    def abort(self) -> None:
        self.unsplice()
        self.transport.abort()

    def abort_soon(self) -> None:
        if not self.complete and self._abort_timer is None:
            self._abort_timer = self._pool.loop.call_later(LINGER_SECONDS, self.abort)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._pool.connections.add(self)
        _keep_alive(transport.get_extra_info("socket"))

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # After the head, these are trailers.
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) >= 200:
            self._status = status
            self.reusable &= self._parser.should_keep_alive()

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second reply to one request")

    def on_message_complete(self) -> None:
        self.complete = self._status != 0

    def data_received(self, data: bytes) -> None:
        call = self._call
        if self.receive(data) and call and not call.paused and (splice := call.splice):
            self._splice = splice
            splice.stand_before(self, self._pool)
            self.transport.set_protocol(splice)
            splice.take_socket(self.transport)

    def unsplice(self) -> None:
        if self._splice is not None:
            self._splice.return_socket()
            self._reads, self._splice = self.progress, None
            if not self.transport.is_closing():
                self.transport.set_protocol(self)

    def receive(self, data: bytes) -> bool:
        """True if the read ended with the end of an event and of a chunk."""
        call = self._call
        if call is None:
            self.transport.abort()
            return False
        if not self._unparsed and (len(data) <= SLICE_BYTES or _is_mostly_one_line(data)):
            return self._parse(call, data)
        self._unparsed += (data[at : at + SLICE_BYTES] for at in range(0, len(data), SLICE_BYTES))
        if self.transport.can_write_eof():
            self.pause_reading()
        else:  # Paused, a TLS transport would drop what it holds when the server closes.
            while len(self._unparsed) > MAX_SLICES and self._call is call:
                self._parse(call, self._unparsed.popleft())
        self.read_on()
        return False

    def read_on(self) -> None:
        if self.transport.is_closing() or (self._call is not None and self._call.paused):
            return
        if not self._unparsed:
            if not self.is_reading:
                self.transport.resume_reading()
        elif not self._turn_booked:
            self._turn_booked = True
            self._pool.book_turn(self._take_turn)

    def _take_turn(self) -> None:
        self._turn_booked = False
        if (call := self._call) is not None and not self.transport.is_closing():
            try:
                self._parse(call, self._unparsed.popleft())
            except Exception:
                self.abort()  # As the event loop does when a read's callback raises.
                raise
            self.read_on()

    def _parse(self, call: Call, data: bytes) -> bool:
        assert self._parser is not None
        self._pool.heard = self._answered = True
        self._reads += 1
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._reject(call, "sent a reply that is not HTTP")
            return False
        # What one read brought goes out in one write; nothing waits for a later read.
        body = b"".join(self._pieces)
        self._pieces.clear()
        self._bytes_without_body = 0 if body else self._bytes_without_body + len(data)
        if self._bytes_without_body > MAX_HEAD_BYTES:
            self._reject(call, f"sent over {MAX_HEAD_BYTES} bytes of headers")
            return False
        if self._status and not self._head_told:
            self._head_told = True
            if call.listener is not None:
                call.listener.on_head(self._status, self._headers)
        between_events = body and call.on_body is not None and call.on_body(body)
        if self.complete:
            self._finish(call)
            return False
        return bool(between_events) and data.endswith(CHUNK_END) and body.endswith(b"\n\n")

    def _reject(self, call: Call, detail: str) -> None:
        self.abort()
        call.fail(Failure.ERROR, detail)

    def _finish(self, call: Call) -> None:
        if call.paused:
            call.resume()
        self._forget(call)
        if self.reusable and not (self._unparsed or self.transport.get_write_buffer_size()):
            self._pool.keep(self)
        else:
            self.transport.abort()
        if (listener := call.take_listener()) is not None:
            listener.on_end()

    def _forget(self, call: Call) -> None:
        self._call = call.connection = None
        if self._splice is not None:
            self.unsplice()
        if self._abort_timer is not None:
            self._abort_timer.cancel()
            self._abort_timer = None

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.connections.discard(self)
        if self._call is not None and self._unparsed and exc is None:  # TLS reads on to its end.
            self._parse(self._call, b"".join(self._unparsed))
        self._unparsed.clear()
        self._parser = None  # It refers back to us; without it, no garbage collection is needed.
        call = self._call
        if call is None:
            return
        self._forget(call)
        framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self._head_told and not framed and exc is None:
            if (listener := call.take_listener()) is not None:
                listener.on_end()
        elif (
            not self._answered and self._pool.loop.time() - self.reused_at < IDLE_CLOSE_RACE_SECONDS
        ):
            call.fail(Failure.STALE, "closed an idle connection")
        else:
            call.fail(Failure.LOST, "closed the connection before the answer was complete")


def _is_mostly_one_line(data: bytes) -> bool:
    """Such as a prompt's token ids. Parsing costs time for each line, and little for each byte."""
    edge = SLICE_BYTES // 2
    return data.find(b"\n", edge, -edge) < 0 and data.find(b"\r", edge, -edge) < 0


def _keep_alive(sock: socket.socket) -> None:
    """A host that vanishes sends nothing, so only the kernel's own probes can notice."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEP_ALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
