"""Blocks over the control connection itself, gathered from one pool and scattered into the other.

The copying runs on threads with blocking calls: each moves megabytes without taking the GIL, which
the event loop and the model are competing for.
"""

import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from itertools import islice

from kvtransfer.channel import Channel
from kvtransfer.errors import TransferFailed
from kvtransfer.memory import BOUNCE_BYTES, HostMemory, Memory, Span, split
from kvtransfer.messages import Fetch, Ok
from kvtransfer.threads import run_to_end
from kvtransfer.transports.base import Lane, Read, Transport

_BUFFERS_PER_CALL = 512  # Under IOV_MAX.
_WAKE_EVERY = struct.pack("ll", 0, 250_000)  # A struct timeval: how often a stall is looked for.


class TcpTransport(Transport):
    name = "tcp"

    def __init__(self, pool: Memory, executor: Executor) -> None:
        self._pool = pool
        self._executor = executor

    async def start(self) -> None:
        """The agent's control port is all that it needs."""

    async def close(self) -> None:
        """Connections belong to the pulls that made them."""

    async def read(self, read: Read) -> Lane:
        read.accept(Lane.TCP)
        await read.channel.ask(Fetch(self.name, read.stripes), Ok)
        await self._borrow(
            read.channel, lambda: _receive(read.channel, read.into, read.destination)
        )
        return Lane.TCP

    async def serve(self, channel: Channel, fetch: Fetch, spans: Sequence[Span]) -> None:
        await channel.send(Ok())
        await self._borrow(channel, lambda: _send(channel, self._pool, spans))

    async def _borrow(self, channel: Channel, work: Callable[[], None]) -> None:
        sock = channel.socket

        def cut() -> None:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _WAKE_EVERY)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _WAKE_EVERY)
            sock.setblocking(True)
            await run_to_end(self._executor, work, cut)
        except OSError as error:
            cut()  # The stream is out of step, so no message may follow.
            raise TransferFailed(f"the KV transfer with {channel.peer} broke: {error}") from error
        finally:
            sock.setblocking(False)


def _send(channel: Channel, pool: Memory, spans: Sequence[Span]) -> None:
    def send(buffers: list[memoryview]) -> int:
        # A reader that hangs up on a full window sends no reset, so sending would merely stall.
        if channel.has_input():
            raise ConnectionError("the reader gave up")
        return channel.socket.sendmsg(buffers)

    if isinstance(pool, HostMemory):
        _move(send, map(pool.load, spans), channel.stall_seconds)
        return
    for span in split(spans, BOUNCE_BYTES):
        _move(send, [pool.load(span)], channel.stall_seconds)


def _receive(channel: Channel, into: Memory, spans: Sequence[Span]) -> None:
    def receive(buffers: list[memoryview]) -> int:
        return channel.socket.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]

    if isinstance(into, HostMemory):
        _move(receive, map(into.load, spans), channel.stall_seconds)
        return
    bounce = memoryview(bytearray(BOUNCE_BYTES))
    for offset, length in split(spans, BOUNCE_BYTES):
        _move(receive, [bounce[:length]], channel.stall_seconds)
        into.store(offset, bounce[:length])


def _move(
    call: Callable[[list[memoryview]], int], buffers: Iterable[memoryview], stall_seconds: float
) -> None:
    left = deque(buffers)
    last_progress = time.monotonic()
    while left:
        try:
            moved = call(list(islice(left, _BUFFERS_PER_CALL)))
        except BlockingIOError:
            if time.monotonic() - last_progress > stall_seconds:
                raise TimeoutError(f"no byte moved for {stall_seconds:g} s") from None
            continue
        if not moved:
            raise ConnectionError("the connection was closed")
        last_progress = time.monotonic()
        while left and moved >= len(left[0]):
            moved -= len(left.popleft())
        if moved:
            left[0] = left[0][moved:]
