"""The routes that workers answer, as plain ASGI, so FastAPI never decodes a body.

These take any request. The usual ones never get here: see `direct.py`.
"""

import asyncio
from collections.abc import Callable

from starlette.types import Receive, Scope, Send

from pdrouter.engines.base import Api
from pdrouter.gateway.frontend.asgi_reply import AsgiReply
from pdrouter.gateway.frontend.connection import SCOPE_KEY, ClientConnection
from pdrouter.gateway.frontend.handler import Frontend, RequestHandler
from pdrouter.gateway.protocol.errors import ApiError, Outcome
from pdrouter.gateway.protocol.request import PARSE_IN_THREAD_BYTES


async def read_body(
    receive: Receive, headers: dict[bytes, bytes], limit: int, take: Callable[[int], None]
) -> bytes:
    """Raises ConnectionError if the client leaves."""
    if headers.get(b"content-encoding", b"identity").lower() != b"identity":
        raise ApiError(415, "unsupported_encoding", "Send the body without compression.")
    size, pieces = 0, []
    declared = int(headers.get(b"content-length", 0))
    while max(size, declared) <= limit:
        message = await receive()
        if message["type"] != "http.request":
            raise ConnectionError
        piece = message["body"]
        take(len(piece))
        size += len(piece)
        pieces.append(piece)
        if not message["more_body"] and size <= limit:
            return b"".join(pieces)
    raise ApiError(413, "body_too_large", f"The request body is larger than {limit} bytes.")


class InferenceRoute:
    def __init__(self, api: Api, frontend: Frontend) -> None:
        self._api = api
        self._frontend = frontend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: ClientConnection = scope["state"][SCOPE_KEY]
        headers = dict(scope["headers"])
        handler = RequestHandler(self._frontend, self._api, headers)
        reply = AsgiReply(handler.record, connection)
        try:
            try:
                await self._start(handler, headers, receive, reply, connection)
            except ApiError as error:
                reply.fail(error, b"")
            await reply.deliver(send)
        except ConnectionError:
            pass
        finally:
            if connection.handler is handler:
                connection.handler = None
            outcome = reply.outcome or Outcome.ABANDONED
            handler.close(outcome, 0 if outcome is Outcome.ABANDONED else reply.status)

    async def _start(
        self,
        handler: RequestHandler,
        headers: dict[bytes, bytes],
        receive: Receive,
        reply: AsgiReply,
        connection: ClientConnection,
    ) -> None:
        context = self._frontend.context
        self._frontend.access.check_client(headers)
        raw = await read_body(receive, headers, context.limits.body_bytes, handler.hold)
        small = len(raw) < PARSE_IN_THREAD_BYTES
        request = handler.parse(raw) if small else await asyncio.to_thread(handler.parse, raw)
        located = (
            await self._frontend.locator.locate(request) if self._frontend.locator.needed else None
        )
        if connection.lost:
            raise ConnectionError
        connection.handler = handler
        handler.start(request, located, reply)
