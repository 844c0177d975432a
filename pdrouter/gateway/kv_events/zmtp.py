"""The receiving end of a ZeroMQ socket: ZMTP 3.0 (https://rfc.zeromq.org/spec/23/), no security.

libzmq reads ahead, and limits its queue in messages, each of any number of frames, so a peer
decides how much memory it takes. Here a frame is read only when it is wanted and there is room
for it. The rest waits in the publisher.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Generator
from contextlib import asynccontextmanager, closing
from enum import Enum, auto
from urllib.parse import urlsplit

from pdrouter.config.kv_events import IPC
from pdrouter.gateway.kv_events.mirror import Batch
from pdrouter.gateway.pacer import Steps

MAX_FRAME_BYTES = 16 * 1024 * 1024
READ_BYTES = 64 * 1024  # A frame up to this size needs no room in a `Budget`.
FRAME_SECONDS = 10.0  # For a larger one to arrive, since others may be waiting for its room.
NUMBER_BYTES = 8
GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
MORE, LONG, COMMAND = 1, 2, 4
# A subscriber sends nothing, so only these would find that a worker's host has gone.
KEEP_ALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 4}


class Budget:
    """Room for the large frames of many connections, given in the order of asking."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    async def take(self, size: int) -> None:
        async with self._turn:
            while self._free < size:
                self._freed.clear()
                await self._freed.wait()
            self._free -= size

    def give_back(self, size: int) -> None:
        self._free += size
        self._freed.set()


class _Need(Enum):
    BYTES = auto()
    ROOM = auto()


class Connection:
    """Its methods raise OSError when the connection has ended, or must."""

    def __init__(self, sock: socket.socket, budget: Budget) -> None:
        self._socket = sock
        self._budget = budget
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray()
        self._is_in_a_message = False
        self._need = _Need.BYTES
        self._wanted = self._held = 0  # Bytes of the budget.
        self._deadline: float | None = None
        self._parser = self._batches()

    @property
    def is_drained(self) -> bool:
        """After `receive` has given None: whether no part of a batch is waiting either."""
        return not (self._buffer or self._is_in_a_message)

    def receive(self) -> Steps[Batch | None]:
        """The next batch, which keeps its room until the next call. After None, `wait`."""
        while (step := next(self._parser)) is None:
            yield
        if isinstance(step, Batch):
            return step
        self._need = step
        return None

    async def wait(self, silence_seconds: float | None = None) -> None:
        if self._need is _Need.ROOM:
            await self._budget.take(self._wanted)
            self._held, self._deadline = self._wanted, self._loop.time() + FRAME_SECONDS
        else:
            left = silence_seconds if self._deadline is None else self._deadline - self._loop.time()
            async with asyncio.timeout(left):
                self._add(await self._loop.sock_recv(self._socket, READ_BYTES))

    async def greet(self, kind: bytes, first_message: list[bytes]) -> None:
        await self._loop.sock_sendall(self._socket, GREETING)
        greeting = await self._read_now(len(GREETING))
        if greeting[0] != GREETING[0] or greeting[10] < 3 or greeting[12:32] != GREETING[12:32]:
            raise ConnectionError("it is not a ZeroMQ socket without security")
        ready = b"\x05READY\x0bSocket-Type" + len(kind).to_bytes(4, "big") + kind
        await self._loop.sock_sendall(self._socket, _frame(COMMAND, ready))
        flags, size = await self._read_now(2)
        if flags != COMMAND or not (await self._read_now(size)).startswith(b"\x05READY"):
            raise ConnectionError("it refused the ZeroMQ handshake")
        *heads, last = first_message
        frames = b"".join(_frame(MORE, head) for head in heads) + _frame(0, last)
        await self._loop.sock_sendall(self._socket, frames)

    def close(self) -> None:
        self._parser.close()
        self._release()

    def _batches(self) -> Generator[Batch | _Need | None, None, None]:
        """A number and a payload end each message. Any other message is skipped."""
        number = None
        while True:
            flags, size = yield from self._read(2)
            self._is_in_a_message = True
            if flags & LONG:
                size = int.from_bytes(bytes([size]) + (yield from self._read(7)), "big")
            if size > MAX_FRAME_BYTES:
                raise ConnectionError(f"it sent a batch of over {MAX_FRAME_BYTES} bytes")
            if size > READ_BYTES:
                self._wanted = size
                yield _Need.ROOM
            frame = yield from self._read(size)
            if flags & MORE:
                number = int.from_bytes(frame, "big") if size == NUMBER_BYTES else None
                yield None
            else:
                yield None if number is None or flags & COMMAND else Batch(number, frame)
                number, self._is_in_a_message = None, False
            del frame
            self._release()

    def _read(self, size: int) -> Generator[_Need | None, None, bytes]:
        while len(self._buffer) < size:
            try:
                self._add(self._socket.recv(READ_BYTES))
                step = None
            except BlockingIOError:
                step = _Need.BYTES
            yield step
        return self._take(size)

    async def _read_now(self, size: int) -> bytes:
        while len(self._buffer) < size:
            await self.wait()
        return self._take(size)

    def _add(self, data: bytes) -> None:
        if not data:
            raise ConnectionError("it closed the connection")
        self._buffer += data

    def _take(self, size: int) -> bytes:
        data = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        return data

    def _release(self) -> None:
        if self._held:
            self._budget.give_back(self._held)
            self._held, self._deadline = 0, None


@asynccontextmanager
async def connect(
    address: str, kind: bytes, first_message: list[bytes], budget: Budget, seconds: float
) -> AsyncIterator[Connection]:
    """As a socket of that kind, to `tcp://HOST:PORT` or `ipc://PATH`. Raises OSError."""
    peer: str | tuple[str | None, int | None]
    if address.startswith(IPC):
        family, peer = socket.AF_UNIX, address.removeprefix(IPC)
    else:
        url = urlsplit(address)
        family = socket.AF_INET6 if "[" in url.netloc else socket.AF_INET
        peer = url.hostname, url.port
    with socket.socket(family) as sock, closing(Connection(sock, budget)) as connection:
        sock.setblocking(False)
        if family is not socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in KEEP_ALIVE.keys() & vars(socket):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), KEEP_ALIVE[name])
        async with asyncio.timeout(seconds):
            await asyncio.get_running_loop().sock_connect(sock, peer)
            await connection.greet(kind, first_message)
        yield connection


def _frame(flags: int, body: bytes) -> bytes:
    return bytes([flags, len(body)]) + body
