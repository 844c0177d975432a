"""A pooled HTTP/1.1 client for workers, driven by callbacks.

httpx saturates a core at a few thousand tokens a second. Here there is no task or await between
the worker's socket and the client's.
"""

import asyncio
import errno
import ssl
from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import NamedTuple
from urllib.parse import urlsplit

from pdrouter.http.connection import Call, Connection, Listener
from pdrouter.http.errors import Failure, FetchFailed

IDLE_SECONDS = 3.0  # vLLM and SGLang close idle connections after 5 s.
MAX_REPLY_BYTES = 16 * 1024 * 1024
SOCKET_RETRY_SECONDS = 0.02
TURN_SECONDS = 0.001
OUR_SHORTAGES = frozenset({errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS})


class Fetched(NamedTuple):
    status: int
    body: bytes
    headers: Mapping[bytes, bytes] = {}


class _Awaited:
    status: int
    headers: dict[bytes, bytes]

    def __init__(self, result: asyncio.Future[Fetched], max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.body = bytearray()
        self._result = result

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status, self.headers = status, headers

    def on_body(self, data: bytes) -> None:
        if len(self.body) + len(data) > self.max_bytes:
            self.on_failure(Failure.ERROR, f"sent a reply of over {self.max_bytes} bytes")
        else:
            self.body += data

    def on_end(self) -> None:
        if not self._result.done():
            self._result.set_result(Fetched(self.status, bytes(self.body), self.headers))

    def on_failure(self, failure: Failure, detail: str) -> None:
        if not self._result.done():
            self._result.set_exception(FetchFailed(failure, detail))


class Pool:
    """The connections to one server."""

    def __init__(self, url: str, tls: ssl.SSLContext | None, connect_seconds: float) -> None:
        parts = urlsplit(url)
        self.loop = asyncio.get_running_loop()
        self.heard = False  # Set by every read; the health check clears it.
        self._host = parts.hostname
        self._port = parts.port or (443 if parts.scheme == "https" else 80)
        self._tls = tls if parts.scheme == "https" else None
        self._prefix = parts.path.encode()
        self._authority = parts.netloc.encode("idna")
        self._connect_seconds = connect_seconds
        self.connections: set[Connection] = set()
        self._idle: deque[Connection] = deque()
        self._steps: deque[Callable[[], None]] = deque()

    def call(
        self,
        path: str,
        headers: bytes,
        body: bytes | None,
        listener: Listener,
        send_by: float | None = None,
        method: bytes = b"GET",
        body_type: bytes = b"application/json",
    ) -> Call:
        """POST `body`, or use `method` without one. Nothing is sent after `send_by`."""
        target = (self._prefix, path.encode(), self._authority, headers)
        if body is None:
            request = b"%b %b%b HTTP/1.1\r\nhost: %b\r\n%b\r\n" % (method, *target)
        else:
            request = (
                b"POST %b%b HTTP/1.1\r\nhost: %b\r\n%b"
                b"content-type: %b\r\ncontent-length: %d\r\n\r\n%b"
            ) % (*target, body_type, len(body), body)
        call = Call(listener)
        now = self.loop.time()
        while self._idle:
            connection = self._idle.pop()
            if now - connection.idle_since >= IDLE_SECONDS:
                connection.transport.abort()
            elif not connection.transport.is_closing():
                connection.reused_at = now
                connection.send(call, request)
                return call
        call.connecting = self.loop.create_task(self._connect(call, request, send_by))
        return call

    def ask(
        self, path: str, headers: bytes, body: bytes | None, max_bytes: int = MAX_REPLY_BYTES
    ) -> asyncio.Future[Fetched]:
        """The whole reply, with no time limit. Cancel the future to end the call."""
        result: asyncio.Future[Fetched] = self.loop.create_future()
        call = self.call(path, headers, body, _Awaited(result, max_bytes))

        def let_go(_: object) -> None:
            call.cancel()
            if not result.cancelled():
                result.exception()  # Nobody may be waiting any longer.

        result.add_done_callback(let_go)
        return result

    async def fetch(
        self,
        path: str,
        headers: bytes,
        body: bytes | None,
        seconds: float,
        max_bytes: int = MAX_REPLY_BYTES,
    ) -> Fetched:
        try:
            async with asyncio.timeout(seconds):
                return await self.ask(path, headers, body, max_bytes)
        except TimeoutError:
            raise FetchFailed(Failure.TIMEOUT, f"did not answer within {seconds:g} s") from None

    def progress(self) -> dict[Connection, int]:
        return {connection: connection.progress for connection in self.connections}

    def drop_silent(self, since: dict[Connection, int]) -> None:
        for connection, progress in since.items():
            if connection.progress == progress and connection.is_reading:
                connection.abort()

    def keep(self, connection: Connection) -> None:
        connection.idle_since = self.loop.time()
        self._idle.append(connection)

    def book_turn(self, step: Callable[[], None]) -> None:
        """All of a server's connections share a short time in each turn of the event loop."""
        if not self._steps:
            self.loop.call_soon(self._take_turn)
        self._steps.append(step)

    def _take_turn(self) -> None:
        steps, end = self._steps, perf_counter() + TURN_SECONDS
        try:
            while steps and perf_counter() < end:
                try:
                    steps[0]()
                finally:
                    steps.popleft()
        finally:
            if steps:
                self.loop.call_soon(self._take_turn)

    def close_idle(self, older_than: float) -> None:
        oldest = self.loop.time() - older_than
        while self._idle and self._idle[0].idle_since <= oldest:
            self._idle.popleft().transport.abort()

    async def _connect(self, call: Call, request: bytes, send_by: float | None) -> None:
        try:
            connection = await self._open()
        except (OSError, UnicodeError) as error:
            call.connecting = None
            call.fail(*self._explain(error))
            return
        call.connecting = None
        if send_by is not None and self.loop.time() > send_by:
            self.keep(connection)
            call.fail(Failure.STALE, "accepted the connection after the KV lease had run out")
        elif connection.transport.is_closing():
            call.fail(Failure.UNREACHABLE, "closed the connection at once")
        else:
            connection.send(call, request)

    async def _open(self) -> Connection:
        """It waits for a socket if there is none, since others are about to close."""
        assert self._host is not None
        give_up_at = self.loop.time() + self._connect_seconds
        while True:
            try:
                async with asyncio.timeout(self._connect_seconds):
                    _, connection = await self.loop.create_connection(
                        lambda: Connection(self), self._host, self._port, ssl=self._tls
                    )
                return connection
            except OSError as error:
                if error.errno not in OUR_SHORTAGES or self.loop.time() > give_up_at:
                    raise
            await asyncio.sleep(SOCKET_RETRY_SECONDS)

    def _explain(self, error: OSError | UnicodeError) -> tuple[Failure, str]:
        if isinstance(error, UnicodeError):
            return Failure.UNREACHABLE, "has no valid host name"
        if isinstance(error, TimeoutError):
            return Failure.TIMEOUT, f"accepted no connection within {self._connect_seconds:g} s"
        if isinstance(error, ssl.SSLError):
            return Failure.UNREACHABLE, f"failed the TLS handshake ({error.reason})"
        if error.errno in OUR_SHORTAGES:
            return (
                Failure.NO_SOCKET,
                f"could not be called: this process is short of sockets ({error})",
            )
        return Failure.UNREACHABLE, f"cannot be reached ({error.strerror or type(error).__name__})"
