"""For vLLM's `--middleware`. vLLM checks its key only under /v1, and /invocations runs prompts."""

import hmac
import os

from starlette.responses import JSONResponse

OPEN_PATHS = ("/health", "/metrics")  # For the kubelet and Prometheus.


class RequireKey:
    def __init__(self, app):
        self._app = app
        self._wanted = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope, receive, send):
        app = self._app
        if scope["type"] != "lifespan" and scope["path"].rstrip("/") not in OPEN_PATHS:
            shown = dict(scope["headers"]).get(b"authorization", b"")
            if not hmac.compare_digest(shown, self._wanted):
                app = JSONResponse({"error": "Unauthorized"}, status_code=401)
        await app(scope, receive, send)
