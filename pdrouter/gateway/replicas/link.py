"""A connection between two processes: frames of MessagePack, each after its length."""

import asyncio
import logging
from collections.abc import Callable
from itertools import count
from typing import cast

import msgspec

from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.replicas.wire import Answer, Ask, Frame, Standing

MAX_FRAME_BYTES = 64 * 1024 * 1024
MAX_UNSENT_BYTES = 256 * 1024 * 1024  # A full queue is sent at once, on joining.
LENGTH_BYTES = 4

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Frame).decode

log = logging.getLogger(__name__)


def no_leader() -> ApiError:
    return ApiError(503, "no_leader", "The gateway's replicas are changing leader. Try again.")


class Link(asyncio.Protocol):
    """Nothing is read once it has been closed, so an old leader's late word is never heard."""

    def __init__(self, on_open: Callable[["Link"], None]) -> None:
        self.on_frame: Callable[[Frame], None] = lambda frame: None
        self.on_close: Callable[[], None] = lambda: None  # Never from within another call.
        self.standing = Standing()  # The other end's latest.
        self.is_open = False
        self.quiet_seconds = 0.0  # Its owner counts them, and a read resets them.
        self._on_open = on_open
        self._call_soon = asyncio.get_running_loop().call_soon
        self._unread = bytearray()
        self._unsent: list[bytes] = []
        self._reading = False
        self._asked: dict[int, asyncio.Future[Answer | None]] = {}
        self._numbers = count()

    def send(self, frame: Frame) -> None:
        """The frames of one turn of the loop go together, since a TLS record is dear."""
        if self.is_open:
            body = _encode(frame)
            if not (self._unsent or self._reading):
                self._call_soon(self._flush)
            self._unsent += (len(body).to_bytes(LENGTH_BYTES), body)

    async def ask(self, name: str, body: bytes) -> msgspec.Raw:
        """Raises ApiError."""
        number, future = next(self._numbers), asyncio.get_running_loop().create_future()
        self._asked[number] = future
        try:
            self.send(Ask(number, name, msgspec.Raw(body)))
            answer: Answer | None = await future if self.is_open else None
        finally:
            del self._asked[number]
        if answer is None:
            raise no_leader()
        if answer.error is not None:
            raise ApiError(*answer.error)
        return answer.body

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(MAX_UNSENT_BYTES)
        self.is_open = True
        self._on_open(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        for future in self._asked.values():
            if not future.done():
                future.set_result(None)
        self.on_close()

    def pause_writing(self) -> None:
        log.warning("a link is closed: the other end has left %d bytes unread", MAX_UNSENT_BYTES)
        self.close()

    def data_received(self, data: bytes) -> None:
        self.quiet_seconds, self._reading = 0.0, True
        unread, at = self._unread, 0
        unread += data
        try:
            while self.is_open and (start := at + LENGTH_BYTES) <= len(unread):
                size = int.from_bytes(unread[at:start])
                if size > MAX_FRAME_BYTES:
                    raise msgspec.DecodeError(f"it has {size} bytes")
                if start + size > len(unread):
                    break
                at = start + size
                self._take(_decode(unread[start:at]))
        except msgspec.DecodeError as error:
            log.warning("a link is closed: a frame cannot be read: %s", error)
            self.close()
        except Exception:
            log.exception("a link is closed: a frame broke the gateway")
            self.close()
        del unread[:at]
        self._reading = False
        self._flush()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and self.is_open and not self._transport.is_closing():
            self._transport.write(b"".join(unsent))

    def _take(self, frame: Frame) -> None:
        if type(frame) is Answer:
            if (future := self._asked.get(frame.number)) and not future.done():
                future.set_result(frame)
            return
        if type(frame) is Standing:
            self.standing = frame
        self.on_frame(frame)
