"""A request to a route that workers answer, from its head to its record.

It runs from its connection's callbacks, and takes a task only if it has to wait: for a large
body to be read, or for a lookup in the exact prefix index.
"""

import asyncio
from typing import ClassVar

from xxhash import xxh3_64_intdigest

from pdrouter.engines.base import UNNAMED_APIS, Api
from pdrouter.gateway.frontend.handler import Frontend, RequestHandler
from pdrouter.gateway.frontend.parser import Request
from pdrouter.gateway.frontend.response import Response
from pdrouter.gateway.kv_events.facts import Located
from pdrouter.gateway.pacer import Steps
from pdrouter.gateway.protocol.compression import DECODERS, decompress
from pdrouter.gateway.protocol.errors import ApiError, Outcome, out_of_sockets, unknown_model
from pdrouter.gateway.protocol.request import ClientRequest, parse_in_steps, read_envelope
from pdrouter.gateway.proxy.reply import JSON_HEADERS, STREAM_HEADERS, Headers, Work, error_headers
from pdrouter.gateway.telemetry.record import Record
from pdrouter.routing.types import Fault

OK = Outcome.OK  # An enum's members are slow to look up.


class InferenceHandler(RequestHandler):
    """It is also the `Reply` that the proxy writes to."""

    __slots__ = ("_asked", "_envelope", "_max_body_bytes", "_record", "_span", "_work")
    encodings = tuple(DECODERS)
    methods: ClassVar[tuple[bytes, ...]] = (b"POST",)

    def __init__(
        self, frontend: Frontend, request: Request, response: Response, local_address: str, api: Api
    ) -> None:
        RequestHandler.__init__(self, frontend, request, response, local_address)
        context, vetted = frontend.context, frontend.access.has_api_keys
        tracer = context.tracer  # First, since it names itself in the headers for the workers.
        self._span = tracer.begin(api, request.method, request.headers) if tracer else None
        self._envelope = envelope = read_envelope(request.headers, vetted, context.ids.request_id)
        self._record = Record(envelope.request_id, api, context.loop.time())
        self._work: Work | None = None
        self._asked: ClientRequest | None = None  # Until it has been recorded.
        self._max_body_bytes = context.limits.body_bytes
        response.headers += b"x-request-id: %b\r\n" % envelope.request_id.encode()
        if envelope.forwarded and b"anthropic-version" in request.headers:
            response.headers += b"request-id: %b\r\n" % envelope.request_id.encode()

    def _admit(self) -> None:
        frontend, request = self._frontend, self._request
        if request.method not in self.methods:
            if request.headers.get(b"upgrade", b"").lower() == b"websocket":
                # Codex turns to plain HTTP at once only for this status.
                raise ApiError(426, "no_websocket", "This gateway takes no WebSocket. Use POST.")
            self._response.headers += b"allow: POST\r\n"
            raise ApiError(405, "method_not_allowed", f"{self._record.api} takes only POST.")
        self._tenant = self._envelope.tenant = frontend.access.check_client(request.headers)
        self._record.tenant = self._tenant.name

    def _serve(self) -> None:
        frontend, request = self._frontend, None
        self._take_fingerprint()
        encoding = self._request.headers.get(b"content-encoding")
        steps = self._read() if encoding is None else self._decompress_and_read(encoding.lower())
        try:
            next(steps)
        except StopIteration as done:
            request = done.value
        if request is None or frontend.locator.covers(request):
            self._task = frontend.context.tasks.spawn(self._start_later(request, steps))
        else:
            self._start(request, None)

    def _take_fingerprint(self) -> None:
        """With the path, since some requests have no body, and several routes take the same. With
        the tenant, since a refusal would tell one what another has sent."""
        path = xxh3_64_intdigest(self._tenant.tag.encode() + self._request.path)
        self._envelope.fingerprint = xxh3_64_intdigest(self._request.body, path)

    def _read(self) -> Steps[ClientRequest]:
        context = self._frontend.context
        depth, resolve = context.limits.json_depth, context.registry.aliases.resolver
        return parse_in_steps(self._record.api, self._envelope, self._request.body, depth, resolve)

    def _decompress_and_read(self, encoding: bytes) -> Steps[ClientRequest]:
        request = self._request
        if encoding in DECODERS:
            packed, request.body = bytes(request.body), bytearray()
            for piece in decompress(encoding, packed):
                request.body += piece
                if len(request.body) > len(packed):
                    self._hold_body()
                yield
            self._take_fingerprint()  # Anew, since a gzip header has the time in it.
        return (yield from self._read())

    async def _start_later(
        self, request: ClientRequest | None, steps: Steps[ClientRequest]
    ) -> None:
        locator = self._frontend.locator
        try:
            request = request or await self._frontend.pacer.run(steps)
            located = await locator.locate(request) if locator.covers(request) else None
            self._task = None
            self._start(request, located)
        except Exception as error:
            self._fail_for(error)

    def _start(self, request: ClientRequest, located: Located | None) -> None:
        frontend, record = self._frontend, self._record
        record.model, record.alias = request.model, request.alias
        if self._tenant.models is not None and request.alias is None:
            self._check_model(request)
        if not frontend.descriptors.admit_a_request():
            self._request.keep_alive = False
            raise out_of_sockets()
        self._work = frontend.proxy.open(request, located, self, record)
        self._asked = request if frontend.context.telemetry.recorder else None
        self._work.start()

    def _check_model(self, request: ClientRequest) -> None:
        """To a tenant, a model that it may not use does not exist."""
        if request.model is not None:
            if not self._tenant.allows(request.model):
                raise unknown_model(request.model)
        elif request.api not in UNNAMED_APIS:
            servers = self._frontend.context.registry.servers.values()
            served = {server.base_model for server in servers} - {""}
            if not all(map(self._tenant.allows, served)):
                message = "Name a `model`. GET /v1/models lists those that this key may use."
                raise ApiError(400, "model_required", message, "model")

    def pause(self) -> None:
        if self._work is not None:
            self._work.pause()

    def resume(self) -> None:
        if self._work is not None:
            self._work.resume()

    # The proxy's side.

    @property
    def chunked_transport(self) -> asyncio.WriteTransport | None:
        return self._response.chunked_transport

    def respond(self, headers: Headers, body: bytes | bytearray) -> None:
        self._response.send(200, headers + JSON_HEADERS, body)
        self._close(OK, 200)

    def begin(self, headers: Headers) -> None:
        self._response.begin(headers + STREAM_HEADERS)

    def write(self, events: bytes) -> None:
        self._response.write(events)

    def end(self, last: bytes) -> None:
        self._response.end(last)
        self._close(OK, 200)

    def fail(self, error: ApiError, headers: Headers = b"") -> None:
        response, record = self._response, self._record
        if response.complete:
            return
        record.error = error.code
        if response.started:
            response.end(error.event(record.api))
            self._close(Outcome.FAILED, 200)
        else:
            error.jitter = xxh3_64_intdigest(record.request_id.encode()) / 2**64
            error.was_retried = len(record.faults) > 1
            if error.status == 429 and not (record.faults or error.quota):
                waited = self._frontend.context.loop.time() - record.arrived
                error.retry_seconds = max(waited, self._frontend.queue_seconds())
            response.send(error.status, headers + error_headers(error), error.body(record.api))
            self._close(error.outcome, error.status)

    def drop(self) -> None:
        self._response.drop()
        self._close(Outcome.ABANDONED, 0)

    def _close(self, outcome: Outcome, status: int) -> None:
        """The status is 0 if the client left first."""
        context, record = self._frontend.context, self._record
        if record.ended:
            return
        record.ended, record.outcome, record.status = context.loop.time(), outcome, status
        self._release()
        work, self._work = self._work, None
        if work is not None:
            work.abandon()  # Harmless once the answer is complete.
        context.telemetry.file(record)
        if self._asked and (recorder := context.telemetry.recorder):
            recorder.add(record, self._asked)
            self._asked = None
        if self._span is not None and context.tracer is not None:
            context.tracer.end(self._span, record)
        if status == 404 or (record.faults and record.faults[0] is Fault.DECLINED):
            # An adapter may just have been loaded, or unloaded.
            context.registry.models_in_doubt = True
