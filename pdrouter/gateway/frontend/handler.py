"""What every request goes through, whatever its route: who may send it, and its body's limits."""

import asyncio
import logging
from typing import ClassVar

from pdrouter.gateway.frontend.descriptors import Descriptors
from pdrouter.gateway.frontend.parser import Request
from pdrouter.gateway.frontend.response import Response
from pdrouter.gateway.kv_events.locator import Locator
from pdrouter.gateway.pacer import Pacer
from pdrouter.gateway.protocol.errors import ApiError, internal_error
from pdrouter.gateway.protocol.tenant import NOBODY
from pdrouter.gateway.proxy.reply import Headers, error_headers
from pdrouter.gateway.proxy.service import ProxyService
from pdrouter.gateway.tenants.auth import Access
from pdrouter.gateway.tenants.bodies import BodyMemory
from pdrouter.gateway.tenants.browsers import BrowserPolicy, preflight_headers

log = logging.getLogger(__name__)


class Frontend:
    """What all handlers share."""

    def __init__(
        self, proxy: ProxyService, locator: Locator, access: Access, browsers: BrowserPolicy
    ) -> None:
        self.proxy = proxy
        self.context = context = proxy.context
        self.locator = locator
        self.access = access
        self.browsers = browsers
        self.pacer = Pacer()
        self.descriptors = Descriptors(context.registry, proxy.exchanges)
        self.bodies = BodyMemory(context.limits)
        self._waited, self._waited_until = 0.0, 0.0

    def queue_seconds(self) -> float:
        """The oldest wait in the queue, which is about how long the queue takes to drain."""
        now = self.context.loop.time()
        if now >= self._waited_until:  # Under overload there are many to go through, and to refuse.
            records = (exchange.record for exchange in self.proxy.exchanges.values())
            arrived = min((each.arrived for each in records if each.choice is None), default=now)
            self._waited, self._waited_until = now - arrived, now + 1
        return self._waited


class RequestHandler:
    __slots__ = (
        "_checked",
        "_frontend",
        "_held",
        "_local",
        "_request",
        "_response",
        "_task",
        "_tenant",
    )
    encodings: ClassVar[tuple[bytes, ...]] = ()
    _max_body_bytes: int

    def __init__(
        self, frontend: Frontend, request: Request, response: Response, local_address: str
    ) -> None:
        self._frontend = frontend
        self._request = request
        self._response = response
        self._local = local_address
        self._checked = False
        self._held = 0
        self._tenant = NOBODY
        self._task: asyncio.Task[None] | None = None  # Only if the request has to wait.

    def receive(self) -> None:
        try:
            if self._checked or self._check_head():
                self._hold_body()
                if self._request.complete:
                    self._serve()
        except Exception as error:
            self._fail_for(error)

    def fail(self, error: ApiError, headers: Headers = b"") -> None:
        self._response.send(error.status, headers + error_headers(error), error.body())
        self._release()

    def drop(self) -> None:
        self._response.drop()
        self._release()

    def pause(self) -> None:
        """The client is behind."""

    def resume(self) -> None:
        """It has caught up."""

    def _admit(self) -> None:
        """Raises ApiError if the head is enough to refuse the request."""

    def _serve(self) -> None:
        """The body is complete."""
        raise NotImplementedError

    def _check_head(self) -> bool:
        """False if that has answered the request."""
        frontend, request, headers = self._frontend, self._request, self._request.headers
        self._checked = True
        # If it is refused, such a client may or may not send its body, so no request can follow.
        waits = b"expect" in headers and request.is_http_1_1 and not request.complete
        keep_alive, request.keep_alive = request.keep_alive, request.keep_alive and not waits
        if not frontend.access.has_api_keys:
            frontend.browsers.check(headers, self._local)
        if (origin := headers.get(b"origin")) is not None:
            self._response.headers += frontend.browsers.cors_headers(origin)
            if request.method == b"OPTIONS":
                self._response.send(200, preflight_headers(headers), b"")
                return False
        self._admit()
        if b"content-encoding" in headers:
            self._check_encoding()
        if int(headers.get(b"content-length", b"").lstrip(b"0") or 0) > self._max_body_bytes:
            raise self._too_large()
        request.keep_alive = keep_alive
        if waits:
            self._response.ask_for_body()
        return True

    def _check_encoding(self) -> None:
        if self._request.headers[b"content-encoding"].lower() not in (b"identity", *self.encodings):
            names = b", ".join([*self.encodings, b"identity"])
            self._response.headers += b"accept-encoding: %b\r\n" % names
            message = f"The body's Content-Encoding must be one of: {names.decode()}."
            raise ApiError(415, "unsupported_encoding", message)

    def _too_large(self) -> ApiError:
        message = f"The request body is larger than {self._max_body_bytes} bytes."
        return ApiError(413, "body_too_large", message)

    def _hold_body(self) -> None:
        """Its bytes count until the request is over."""
        size = len(self._request.body)
        if size > self._max_body_bytes:
            raise self._too_large()
        frontend, more = self._frontend, size - self._held
        is_alone = frontend.access.has_one_tenant
        if more and not frontend.bodies.take(self._tenant, more, self._held, is_alone):
            raise ApiError(429, "gateway_full", "The gateway holds too many request bodies.")
        self._held = size

    def _fail_for(self, error: Exception) -> None:
        if not isinstance(error, ApiError):
            log.error("a request to %r broke the gateway", self._request.path[:200], exc_info=error)
            error = internal_error()
        self.fail(error)

    def _release(self) -> None:
        if self._held:
            self._frontend.bodies.give_back(self._tenant, self._held)
            self._held = 0
        self._request.body = bytearray()
        task, self._task = self._task, None
        if task is not None:
            task.cancel()
