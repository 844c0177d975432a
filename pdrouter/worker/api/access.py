"""Who may call the worker."""

import hmac

from pdrouter.worker.api.exchange import Exchange
from pdrouter.worker.errors import ApiError

OPEN_ROUTES = ("/health", "/metrics")  # For kubelets and Prometheus, as in vLLM.


def check_caller(exchange: Exchange, api_key: str | None) -> None:
    if exchange.path in OPEN_ROUTES and exchange.method in ("GET", "HEAD"):
        return
    if api_key is not None:
        scheme, _, token = exchange.headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), api_key.encode()):
            raise ApiError(
                401, "the worker's key is missing or wrong. Send `Authorization: Bearer <key>`."
            )
    elif b"origin" in exchange.headers:
        # A browser sends it with every POST, also from a site whose name resolves to this host.
        raise ApiError(403, "a worker with no --api-key serves no web page. Call the gateway.")
