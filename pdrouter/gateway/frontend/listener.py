"""The listening socket and its connections. It hands each request to the handler of its route."""

import asyncio
import socket
import ssl
from email.utils import formatdate
from functools import partial

from starlette.types import ASGIApp

from pdrouter.gateway.frontend import routes
from pdrouter.gateway.frontend.asgi import AsgiHandler
from pdrouter.gateway.frontend.connection import KEEP_ALIVE_SECONDS, ClientConnection, Handler
from pdrouter.gateway.frontend.handler import Frontend
from pdrouter.gateway.frontend.parser import Request
from pdrouter.gateway.frontend.response import Response
from pdrouter.gateway.proxy.service import CHECKS_PER_LIMIT

BACKLOG = 16_384
TLS_CLOSE_SECONDS = 5.0  # An idle client in a pool never answers our close.


class Listener:
    def __init__(self, frontend: Frontend, app: ASGIApp) -> None:
        self.loop = asyncio.get_running_loop()
        self.connections: set[ClientConnection] = set()
        self.replies = frontend.context.replies
        self.date = _date()
        self.closing = False
        self._frontend = frontend
        self._app = app
        self._server: asyncio.Server | None = None
        self._next_time_check = 0.0
        frontend.descriptors.clients = self.connections

    async def start(self, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        seconds = self._frontend.context.limits.client_seconds
        self._server = await self.loop.create_server(
            partial(ClientConnection, self),
            sock=sock,
            ssl=tls,
            ssl_handshake_timeout=seconds if tls else None,
            ssl_shutdown_timeout=TLS_CLOSE_SECONDS if tls else None,
            backlog=BACKLOG,
        )

    def open(self, request: Request, response: Response, local_address: str) -> Handler:
        if (route := routes.find(request)) is not None:
            return route[0](self._frontend, request, response, local_address, route[1])
        return AsgiHandler(self._frontend, request, response, local_address, self._app)

    def tick(self) -> None:
        self.date = _date()
        now, frontend = self.loop.time(), self._frontend
        if frontend.descriptors.nearly_out():
            frontend.context.registry.close_idle()
            for connection in list(self.connections):
                connection.close_if_idle()
        if now >= self._next_time_check:
            seconds = frontend.context.limits.client_seconds
            self._next_time_check = now + min(seconds, KEEP_ALIVE_SECONDS) / CHECKS_PER_LIMIT
            for connection in list(self.connections):
                connection.enforce_limits(now, seconds)

    def retire(self) -> None:
        """Each answer from now on closes its connection, so its client moves to another replica."""
        self.closing = True

    def close(self) -> None:
        """Take no more requests. Those that have begun are answered."""
        self.closing = True
        if self._server is not None:
            self._server.close()
        for connection in list(self.connections):
            connection.close_after_answer()

    def abort(self) -> None:
        self.close()
        for connection in list(self.connections):
            connection.transport.abort()


def _date() -> bytes:
    return b"date: %b\r\n" % formatdate(usegmt=True).encode()
