"""One try at a request: the workers that it was placed on, and what each is sent."""

from msgspec import Struct

from pdrouter.engines.base import Body, Handoff, Message
from pdrouter.engines.vllm import with_token_ids
from pdrouter.gateway.fleet.endpoint import WorkerEndpoint
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.proxy.migration.fields import needs_token_ids
from pdrouter.gateway.proxy.migration.stitch import Stitch
from pdrouter.gateway.proxy.reply import Headers
from pdrouter.gateway.telemetry.record import AttemptRecord

PLACEMENT_HEADERS = (
    b"x-pdrouter-placement: %b\r\nx-pdrouter-prefill: %b\r\nx-pdrouter-decode: %b\r\n"
)


class Attempt(Struct):
    number: int
    request: ClientRequest  # The client's, unless this attempt continues a stream.
    prefill: WorkerEndpoint | None
    decode: WorkerEndpoint
    nonce: int
    record: AttemptRecord
    stitch: Stitch | None = None
    handle: object = None
    cached_tokens: int | None = None
    made: Handoff | None = None
    asks_for_ids: bool = False  # By which its stream can be continued.
    asks_for_usage: bool = False  # Though its client did not.

    def headers(self) -> Headers:
        decode = self.decode.header_name
        if self.prefill is None:
            return PLACEMENT_HEADERS % (b"whole", decode, decode)
        return PLACEMENT_HEADERS % (b"split", self.prefill.header_name, decode)

    def handoff(self) -> Handoff:
        if self.made is None:
            assert self.prefill is not None
            api, request_id = self.request.api, self.request.envelope.request_id
            peers = self.prefill.peer, self.decode.peer
            self.made = Handoff(api, self._body(), request_id, self.nonce, *peers)
        return self.made

    def answering_message(self) -> Message:
        """For the decode or whole leg."""
        request, endpoint = self.request, self.decode
        dialect = endpoint.server.dialect
        if self.prefill is None:
            request_id = request.envelope.request_id
            message = dialect.whole(request.api, self._body(), request_id, endpoint.peer)
        else:
            message = dialect.decode(self.handoff(), self.handle)
        self.asks_for_ids = dialect.streams_token_ids and needs_token_ids(request)
        return with_token_ids(message) if self.asks_for_ids else message

    def _body(self) -> Body:
        body, options = self.request.body, self.request.options_for_usage()
        self.asks_for_usage = options is not None
        return body | {"stream_options": options} if options else body
