"""One request to a route that workers answer, from its headers to its record."""

from pdrouter.engines.base import Api
from pdrouter.gateway.kv_events.facts import Located
from pdrouter.gateway.kv_events.locator import Locator
from pdrouter.gateway.protocol.errors import ApiError, Outcome
from pdrouter.gateway.protocol.request import ClientRequest, parse, read_envelope
from pdrouter.gateway.proxy.reply import Reply, Work
from pdrouter.gateway.proxy.service import ProxyService
from pdrouter.gateway.telemetry.record import Record
from pdrouter.gateway.tenants.auth import Access


class Frontend:
    """What all requests share."""

    def __init__(self, proxy: ProxyService, locator: Locator, access: Access) -> None:
        self.proxy = proxy
        self.context = context = proxy.context
        self.locator = locator
        self.access = access
        # A cap on the request bodies held at once.
        self.free_bytes = max(context.limits.total_body_bytes, context.limits.body_bytes)


class RequestHandler:
    __slots__ = ("_frontend", "_held", "envelope", "record", "work")

    def __init__(self, frontend: Frontend, api: Api, headers: dict[bytes, bytes]) -> None:
        context = frontend.context
        self.envelope = read_envelope(headers, frontend.access.has_api_keys, context.ids.request_id)
        self.record = Record(self.envelope.request_id, api, context.loop.time())
        self.work: Work | None = None
        self._frontend = frontend
        self._held = 0

    def hold(self, size: int) -> None:
        """Count a piece of the body until the request is over."""
        if size > self._frontend.free_bytes:
            raise ApiError(429, "gateway_full", "The gateway holds too many request bodies.")
        self._frontend.free_bytes -= size
        self._held += size

    def parse(self, raw: bytes) -> ClientRequest:
        return parse(self.record.api, self.envelope, raw, self._frontend.context.limits.json_depth)

    def start(self, request: ClientRequest, located: Located | None, reply: Reply) -> None:
        self.work = self._frontend.proxy.open(request, located, reply, self.record)
        self.work.start()

    def close(self, outcome: Outcome, status: int) -> None:
        """Due exactly once. The status is 0 if the client left first."""
        frontend, record, work = self._frontend, self.record, self.work
        frontend.free_bytes += self._held
        if work is not None:
            self.work = None
            work.abandon()  # Harmless once the answer is complete.
        record.ended, record.outcome, record.status = frontend.context.loop.time(), outcome, status
        frontend.context.telemetry.file(record)
        if status == 404:  # An adapter may just have been loaded, or unloaded.
            frontend.context.registry.models_in_doubt = True
