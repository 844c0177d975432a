"""Carries a request to the FastAPI app, which has every route that workers do not answer."""

from starlette.types import ASGIApp, Message

from pdrouter.gateway.frontend.handler import Frontend, RequestHandler
from pdrouter.gateway.frontend.parser import Request
from pdrouter.gateway.frontend.response import Response

MAX_BODY_BYTES = 64 * 1024


class AsgiHandler(RequestHandler):
    """None of those routes streams, so a request and its response each pass whole."""

    _max_body_bytes = MAX_BODY_BYTES

    def __init__(
        self,
        frontend: Frontend,
        request: Request,
        response: Response,
        local_address: str,
        app: ASGIApp,
    ) -> None:
        super().__init__(frontend, request, response, local_address)
        self._app = app
        if b"anthropic-version" in request.headers:
            response.headers += b"request-id: %b\r\n" % frontend.context.ids.request_id().encode()

    def _serve(self) -> None:
        # It is not cancelled if the client leaves: a change to the fleet is never half made.
        self._frontend.context.tasks.spawn(self._call_app(bytes(self._request.body)))

    async def _call_app(self, body: bytes) -> None:
        request = self._request
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "method": "GET" if request.method == b"HEAD" else request.method.decode(),
            "path": request.path.decode(errors="replace"),
            "query_string": request.query,
            "headers": list(request.headers.items()),
        }
        sent: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        async def send(message: Message) -> None:
            sent.append(message)

        try:
            await self._app(scope, receive, send)
        except Exception as error:
            self._fail_for(error)
            return
        start, *rest = sent
        lines = [b"%b: %b\r\n" % pair for pair in start["headers"] if pair[0] != b"content-length"]
        self._response.send(start["status"], b"".join(lines), b"".join(m["body"] for m in rest))
        self._release()
