"""One HTTP request and its reply, over uvicorn's ASGI."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pdrouter.worker.errors import ApiError

MAX_BODY_BYTES = 32 * 1024 * 1024
BODY_SECONDS = 60
STALL_SECONDS = 300
JSON = b"application/json"
EVENT_STREAM = b"text/event-stream; charset=utf-8"

AsgiMessage = dict[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]


class ClientLeft(Exception):
    pass


class TransportProtocol(HttpToolsProtocol):
    """Puts the transport in the scope: ASGI cannot say whether a reply was written or dropped."""

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["extensions"] = {"transport": {"object": self.transport}}


class Exchange:
    def __init__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.started = False
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self._transport: asyncio.Transport = scope["extensions"]["transport"]["object"]
        self._receive = receive
        self._send = send

    @property
    def request_id(self) -> str:
        return self.headers.get(b"x-request-id", b"").decode(errors="replace")

    async def body(self) -> bytes:
        data = bytearray()
        declared = int(self.headers.get(b"content-length", 0))
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while max(declared, len(data)) <= MAX_BODY_BYTES:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise ClientLeft
                    data += message["body"]
                    if not message["more_body"] and len(data) <= MAX_BODY_BYTES:
                        return bytes(data)
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive in {BODY_SECONDS} seconds.") from None
        raise ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES} bytes.")

    @asynccontextmanager
    async def while_connected(self) -> AsyncIterator[None]:
        """Interrupts the block with ClientLeft when the client disconnects."""

        async def watch(deadline: asyncio.Timeout) -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch(deadline))
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if deadline.expired():
                raise ClientLeft from None
            raise

    async def start(self, status: int, content_type: bytes, length: int | None = None) -> None:
        headers = [(b"content-type", content_type)]
        if length is not None:
            headers.append((b"content-length", b"%d" % length))
        if request_id := self.headers.get(b"x-request-id"):
            headers.append((b"x-request-id", request_id))
        self.started = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes) -> bool:
        """Whether the connection took the data. Nothing runs between the write and the check."""
        await self._send_body({"type": "http.response.body", "body": data, "more_body": True})
        return not self._transport.is_closing()

    async def end(self, data: bytes = b"") -> None:
        await self._send_body({"type": "http.response.body", "body": data})

    async def _send_body(self, message: AsgiMessage) -> None:
        if not self._transport.get_write_buffer_size():  # It cannot wait, so spare it a timer.
            return await self._send(message)
        cut = asyncio.get_running_loop().call_later(STALL_SECONDS, self._transport.abort)
        try:
            await self._send(message)
        finally:
            cut.cancel()

    async def respond(self, status: int, content_type: bytes, data: bytes) -> None:
        await self.start(status, content_type, len(data))
        await self.end(data)

    async def respond_json(self, payload: object, status: int = 200) -> None:
        await self.respond(status, JSON, msgspec.json.encode(payload))
