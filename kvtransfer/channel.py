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
                    await asyncio.get_running_loop().sock_sendall(self.socket, data)

    async def receive(self, seconds: float | None) -> Message:
        with _talking_to(self.peer):
            async with asyncio.timeout(seconds):
                length = messages.body_length(await self._exactly(messages.HEADER.size))
                return messages.decode(await self._exactly(length))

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
        self.socket.close()

    async def _exactly(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            wanted = min(length - len(data), 1 << 16)
            chunk = await asyncio.get_running_loop().sock_recv(self.socket, wanted)
            if not chunk:
                raise ConnectionError("the connection was closed")
            data += chunk
        return bytes(data)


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
