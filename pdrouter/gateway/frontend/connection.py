"""A client's connection: uvicorn's protocol, plus time limits and a short cut past ASGI."""

import asyncio
import math
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pdrouter.gateway.frontend.direct import ROUTES, DirectHandler, is_usual
from pdrouter.gateway.frontend.handler import Frontend, RequestHandler
from pdrouter.gateway.protocol.errors import ApiError

SCOPE_KEY = "pdrouter.connection"
KEEP_ALIVE_SECONDS = 75  # Above the 60 s of common load balancers, so that they close first.
MAX_HEAD_BYTES = 64 * 1024


class ClientConnection(HttpToolsProtocol):
    cycle: Any  # That of the last request to arrive: uvicorn's own, or a direct request.

    def __init__(self, frontend: Frontend, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.handler: RequestHandler | None = None  # The one that is being answered.
        self.lost = False
        self._frontend = frontend
        self._receiving: DirectHandler | None = None
        self._head_bytes: int | None = None
        self._sending_since: float | None = self.loop.time()
        self._idle_since = math.inf
        self._unsent = 0
        self._unsent_since = 0.0

    def finish_directly(self, handler: DirectHandler, last: bytes) -> None:
        transport = self.transport
        self.handler = None
        if self.cycle is handler:
            self.cycle = None
        if not transport.is_closing():
            transport.write(last)
            if not handler.keep_alive:
                transport.close()
            elif self.pipeline:
                self.on_response_complete()
            else:
                self._idle_since = self.loop.time()

    def enforce_limits(self, now: float, seconds: float) -> None:
        """Drop a client that takes longer than this to send a request, or to read anything."""
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        if now - self._unsent_since > seconds:
            self.transport.abort()
        elif self._sending_since is not None and now - self._sending_since > seconds:
            message = f"The request did not arrive within {seconds:g} s."
            self._turn_away(ApiError(408, "request_timeout", message))
        elif now - self._idle_since > KEEP_ALIVE_SECONDS:
            self.transport.close()

    def _turn_away(self, error: ApiError) -> None:
        if self.transport.is_closing():
            return
        never_spoke = self.headers is None
        if not never_spoke and (self.handler is None or self.handler.work is None):
            body = error.body()
            self.transport.write(
                b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
                b"connection: close\r\n\r\n%b"
                % (error.status, HTTPStatus(error.status).phrase.encode(), len(body), body)
            )
        self.transport.close()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                message = f"The request's headers exceed {MAX_HEAD_BYTES} bytes."
                self._turn_away(ApiError(431, "headers_too_large", message))

    def on_message_begin(self) -> None:
        self.url, self.headers, self.expect_100_continue = b"", [], False
        self._head_bytes, self._idle_since = 0, math.inf
        self._sending_since = self.loop.time()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        api, parser = ROUTES.get(self.url), self.parser
        if (
            api is not None
            and (self.cycle is None or self.cycle.response_complete)
            and not self.flow.write_paused
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and is_usual(self._frontend, headers := dict(self.headers))
        ):
            handler = DirectHandler(self._frontend, api, headers, self)
            handler.keep_alive = parser.should_keep_alive()
            self.cycle = self.handler = self._receiving = handler
        else:
            self._begin_cycle()

    def _begin_cycle(self) -> None:
        url, headers, expects = self.url, self.headers, self.expect_100_continue
        super().on_message_begin()
        self.url, self.expect_100_continue = url, expects
        self.headers += headers
        self.scope["state"][SCOPE_KEY] = self
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._receiving is None:
            super().on_body(body)
        else:
            self._receiving.take_body(body)

    def on_message_complete(self) -> None:
        handler, self._receiving, self._sending_since = self._receiving, None, None
        if handler is None:
            super().on_message_complete()
        else:
            handler.serve()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._idle_since = self.loop.time()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.handler is not None and self.handler.work is not None:
            self.handler.work.pause()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.handler is not None and self.handler.work is not None:
            self.handler.work.resume()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=64 * 1024)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        handler, self.handler, self._receiving = self.handler, None, None
        if self.cycle is handler:
            self.cycle = None
        super().connection_lost(exc)
        if handler is not None and handler.work is not None:
            handler.work.abandon()
        if isinstance(handler, DirectHandler):
            handler.drop()
