"""One TCP connection that carries control messages. No wait on it is endless by default."""

import asyncio
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from kvtransfer import messages
from kvtransfer.errors import TransferFailed
from kvtransfer.messages import Message, Refusal

_Reply = TypeVar("_Reply")


class Channel:
    """Reads no byte beyond a message's end, so a transport may borrow `socket` between messages."""

    def __init__(self, sock: socket.socket, peer: str, stall_seconds: float) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.peer = peer
        self.peer_address: str = sock.getpeername()[0]
        self.stall_seconds = stall_seconds
        self._loop = asyncio.get_running_loop()
        self._partial = bytearray()
        self._waiter: asyncio.Future[Message] | None = None
        self._watched = False

    @classmethod
    async def connect(cls, host: str, port: int, stall_seconds: float) -> "Channel":
        peer = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        with _talking_to(peer):
            async with asyncio.timeout(stall_seconds):
                *others, last = await _resolve(host, port)
                for family, address in others:
                    with suppress(OSError):
                        return cls(await _open(family, address), peer, stall_seconds)
                return cls(await _open(*last), peer, stall_seconds)

    async def send(self, message: Message) -> None:
        data = messages.encode(message)
        with _talking_to(self.peer):
            with suppress(BlockingIOError):  # Nearly always it all fits, and needs no timer.
                data = data[self.socket.send(data) :]
            if data:
                async with asyncio.timeout(self.stall_seconds):
                    await self._loop.sock_sendall(self.socket, data)

    async def receive(self, seconds: float | None) -> Message:
        """After a failure or a cancellation, a message may be lost: close the channel."""
        # The socket stays watched between messages. `sock_recv` would double a round trip's cost.
        if not self._watched:
            self._loop.add_reader(self.socket.fileno(), self._on_input)
            self._watched = True
        waiter: asyncio.Future[Message] = self._loop.create_future()
        self._waiter = waiter
        timer = None if seconds is None else self._loop.call_later(seconds, _time_out, waiter)
        try:
            with _talking_to(self.peer):
                return await waiter
        finally:
            self._waiter = None
            if timer:
                timer.cancel()

    async def expect(self, kind: type[_Reply], extra_seconds: float = 0.0) -> _Reply:
        reply = await self.receive(self.stall_seconds + extra_seconds)
        if isinstance(reply, Refusal):
            raise reply.as_error()
        if not isinstance(reply, kind):
            raise TransferFailed(f"{self.peer} sent {type(reply).__name__}, not {kind.__name__}")
        return reply

    async def ask(self, request: Message, kind: type[_Reply]) -> _Reply:
        await self.send(request)
        return await self.expect(kind)

    def has_input(self) -> bool:
        """Whether the peer has spoken or hung up. Safe on any thread."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        self._unwatch()
        self.socket.close()

    def _unwatch(self) -> None:
        if self._watched:
            self._watched = False
            self._loop.remove_reader(self.socket.fileno())

    def _on_input(self) -> None:
        if self._waiter is None or self._waiter.done():  # These bytes may be a transport's.
            self._unwatch()
            return
        try:
            self._waiter.set_result(self._read_message())
        except BlockingIOError:
            pass
        except (OSError, TransferFailed) as error:
            self._waiter.set_exception(error)

    def _read_message(self) -> Message:
        """Carries on from where it last found no more bytes."""
        header = messages.HEADER.size
        self._read_up_to(header)
        self._read_up_to(header + messages.body_length(bytes(self._partial[:header])))
        body, self._partial = bytes(self._partial[header:]), bytearray()
        return messages.decode(body)

    def _read_up_to(self, length: int) -> None:
        while (missing := length - len(self._partial)) > 0:
            if not (chunk := self.socket.recv(min(missing, 1 << 16))):
                raise ConnectionError("the connection was closed")
            self._partial += chunk


def _time_out(waiter: asyncio.Future[Message]) -> None:
    if not waiter.done():
        waiter.set_exception(TimeoutError())


@contextmanager
def _talking_to(peer: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise TransferFailed(f"{peer} did not answer in time: it is frozen or cut off") from error
    except (OSError, UnicodeError) as error:
        raise TransferFailed(f"cannot talk to {peer}: {error}. Check that it runs") from error


async def _resolve(host: str, port: int) -> list[tuple[int, tuple[object, ...]]]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [(family, address) for family, _, _, _, address in found]


async def _open(family: int, address: tuple[object, ...]) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock
