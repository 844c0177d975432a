"""A TCP proxy that stands for the network between a router and one worker, and can be cut."""

import asyncio
import socket
import struct
from typing import cast

from pdrouter.net import LOOPBACK, bind

_GENERATING = (b"POST /v1/completions ", b"POST /v1/chat/completions ")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Link:
    def __init__(self, worker_port: int, host: str = LOOPBACK, port: int = 0) -> None:
        self.worker_port = worker_port
        self.circuits: set[Circuit] = set()
        self.swallowing = False
        self._claim = bind(host, port)  # Keeps the port while nothing listens on it.
        self.port: int = self._claim.getsockname()[1]
        self._server: asyncio.Server | None = None

    @property
    def live_requests(self) -> int:
        return sum(circuit.busy and not circuit.swallowed for circuit in self.circuits)

    async def mend(self) -> None:
        """New connections work again. Those that were swallowed stay silent."""
        self.swallowing = False
        if self._server is None:
            listener = bind(*self._claim.getsockname())
            self._server = await asyncio.get_running_loop().create_server(
                lambda: Circuit(self).router_end, sock=listener, backlog=1024
            )

    def refuse(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None

    def reset(self) -> None:
        self.refuse()
        for circuit in list(self.circuits):
            circuit.reset()

    def swallow(self) -> None:
        """Connections are accepted, but neither side hears from the other again."""
        self.swallowing = True
        for circuit in self.circuits:
            circuit.swallowed = True

    def close(self) -> None:
        self.reset()
        self._claim.close()


class Circuit:
    """One connection from the router, joined to one to the worker."""

    def __init__(self, link: Link) -> None:
        self.busy = False  # Between a request for tokens and the end of its reply.
        self.swallowed = link.swallowing
        self.router_end, self.worker_end = End(self), End(self)
        self._link = link
        self._joining: asyncio.Task[None] | None = None
        self._early = bytearray()  # What the router sent before the worker's end was open.

    def opened(self, end: "End") -> None:
        if end is self.router_end:
            self._link.circuits.add(self)
            if not self.swallowed:
                self._joining = asyncio.create_task(self._join())
        elif self.router_end.transport is None:
            end.close()
        else:
            end.write(bytes(self._early))
            self._early.clear()

    def received(self, end: "End", data: bytes) -> None:
        if self.swallowed:
            return
        if end is self.worker_end:
            if data.endswith(b"0\r\n\r\n") or b"\r\ncontent-length:" in data:
                self.busy = False
            self.router_end.write(data)
            return
        self.busy = self.busy or data.startswith(_GENERATING)
        if self.worker_end.transport is None:
            self._early += data
        else:
            self.worker_end.write(data)

    def closed(self, error: Exception | None) -> None:
        self.busy = False
        if error is not None and not self.swallowed:
            self.reset()
        elif not self.swallowed:
            self.router_end.close()
            self.worker_end.close()
        if self.router_end.transport is None and self.worker_end.transport is None:
            self._link.circuits.discard(self)

    def reset(self) -> None:
        self.router_end.reset()
        self.worker_end.reset()

    async def _join(self) -> None:
        connect = asyncio.get_running_loop().create_connection
        try:
            await connect(lambda: self.worker_end, LOOPBACK, self._link.worker_port)
        except OSError:
            self.reset()


class End(asyncio.Protocol):
    def __init__(self, circuit: Circuit) -> None:
        self.transport: asyncio.Transport | None = None
        self._circuit = circuit

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._circuit.opened(self)

    def data_received(self, data: bytes) -> None:
        self._circuit.received(self, data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        self._circuit.closed(exc)

    def write(self, data: bytes) -> None:
        if self.transport is not None and not self.transport.is_closing():
            self.transport.write(data)

    def close(self) -> None:
        if self.transport is not None:
            self.transport.close()

    def reset(self) -> None:
        if self.transport is not None and not self.transport.is_closing():
            sock = self.transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self.transport.abort()
