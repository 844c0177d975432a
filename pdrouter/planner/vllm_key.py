"""Middleware that a launch script hands to vLLM, whose own key leaves /invocations open."""

import hmac
import os

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

OPEN_PATHS = ("/health", "/metrics")


class RequireKey:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._wanted = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and scope["path"].rstrip("/") not in OPEN_PATHS:
            shown = dict(scope["headers"]).get(b"authorization", b"")
            if not hmac.compare_digest(shown, self._wanted):
                app = JSONResponse({"error": "Unauthorized"}, status_code=401)
        await app(scope, receive, send)
