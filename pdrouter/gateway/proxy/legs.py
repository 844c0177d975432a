"""One call to one worker, from its request to the event that ends it."""

from math import inf
from typing import Protocol

from pdrouter.config.settings import Limits
from pdrouter.engines.base import Handoff, NoHandoff, PrefillReply
from pdrouter.gateway.fleet.endpoint import WorkerEndpoint
from pdrouter.gateway.protocol import errors, json_text
from pdrouter.gateway.protocol.answers import Aborted, client_body
from pdrouter.gateway.protocol.json_text import Buffer
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.protocol.scrub import UNKNOWN
from pdrouter.gateway.protocol.streams import Json, error_in, status_of_error
from pdrouter.gateway.proxy.attempt import Attempt
from pdrouter.gateway.proxy.meter import Meter
from pdrouter.gateway.proxy.migration.fields import hides_reasoning
from pdrouter.gateway.proxy.relay import Relay
from pdrouter.http.budget import ByteBudget
from pdrouter.http.connection import Call
from pdrouter.http.errors import Failure
from pdrouter.http.splice import Splice
from pdrouter.routing.types import Fault, Leg

MAX_PREFILL_BYTES = 16 * 1024 * 1024
LEARNING_RATE = 0.1
UNCOUNTED_BYTES = 64 * 1024  # Most replies are smaller, and need no share of the budget.


class Owner(Protocol):
    """The exchange that a leg belongs to."""

    request: ClientRequest
    limits: Limits
    replies: ByteBudget
    meter: Meter
    attempt: Attempt | None
    paused: bool
    head_sent: bool
    streaming: bool

    def open_relay(self, leg_call: "AnswerCall") -> Relay: ...
    def on_prefilled(self, leg_call: "PrefillCall", reply: PrefillReply) -> None: ...
    def on_first_output(self, leg_call: "AnswerCall") -> None: ...
    def on_stream_complete(self, leg_call: "AnswerCall", last: bytes, events: int) -> None: ...
    def on_answer(self, leg_call: "AnswerCall", body: Buffer) -> None: ...
    def on_silence(self, leg_call: "AnswerCall", seconds: float) -> None: ...
    def on_failed(self, leg_call: "LegCall", fault: Fault, error: errors.ApiError) -> None: ...


class LegCall:
    call: Call
    status: int
    headers: dict[bytes, bytes]
    _counted = False  # Whether it holds part of the budget for replies.

    def __init__(self, exchange: Owner, leg: Leg, endpoint: WorkerEndpoint, seconds: float) -> None:
        self.body = bytearray()
        self.leg = leg
        self.endpoint = endpoint
        self.meter = exchange.meter
        self._exchange = exchange
        self._seconds = seconds
        self._deadline = endpoint.server.pool.loop.time() + seconds

    def check_time(self, now: float) -> None:
        if now > self._deadline:
            self.on_fault(Fault.TIMEOUT, f"sent no output for {self._seconds:g} s")

    def expire(self) -> None:
        self.on_fault(Fault.TIMEOUT, "stopped answering")

    def cancel(self) -> None:
        self.call.cancel()
        self.on_holding(0)

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status, self.headers = status, headers

    def on_body(self, data: bytes) -> None:
        self.body += data
        if self.status != 200 and len(self.body) > errors.MAX_ERROR_BYTES:
            self._fail_with_status()
        else:
            self.on_holding(len(self.body))

    def on_holding(self, size: int) -> None:
        if size > UNCOUNTED_BYTES or self._counted:
            self._counted = size > UNCOUNTED_BYTES and self.call.listener is not None
            self._exchange.replies.hold(self, size if self._counted else 0)

    def on_evicted(self) -> None:
        self.body = bytearray()
        limit = self._exchange.replies.limit
        self.on_fault(Fault.ERROR, f"sent the largest of the replies that filled {limit} bytes")

    def on_failure(self, failure: Failure, detail: str) -> None:
        if failure is Failure.NO_SOCKET:
            self._fail(Fault.STALE, errors.out_of_sockets())
        else:
            self.on_fault(errors.FAULTS[failure], detail)

    def on_fault(self, fault: Fault, detail: str) -> None:
        self._fail(fault, errors.worker_fault(self.endpoint.name, fault, detail))

    def _fail(self, fault: Fault, error: errors.ApiError) -> None:
        self.cancel()
        self._exchange.on_failed(self, fault, error)

    def _fail_with_reply(self, status: int, content_type: bytes, body: Buffer) -> None:
        key_is_ours = self.endpoint.server.authorization or self._exchange.request.envelope.vetted
        if status in (401, 403) and key_is_ours:
            self.on_fault(Fault.ERROR, "refused the gateway's key. Check the pool's `api_key`")
        else:
            fault, error = errors.worker_reply(self.endpoint.name, status, content_type, body)
            error.retry_seconds = errors.retry_seconds(self.headers)
            self._fail(fault, error)

    def _fail_with_status(self) -> None:
        content_type = self.headers.get(b"content-type", b"application/json")
        self._fail_with_reply(self.status, content_type, self.body)


class PrefillCall(LegCall):
    handoff: Handoff
    reply: bytes

    def on_body(self, data: bytes) -> None:
        if len(self.body) + len(data) > MAX_PREFILL_BYTES:
            self.on_fault(Fault.ERROR, f"sent a reply of over {MAX_PREFILL_BYTES} bytes")
        else:
            super().on_body(data)

    def on_end(self) -> None:
        self.on_holding(0)
        if self.status != 200:
            self._fail_with_status()
            return
        self.reply = bytes(self.body)
        try:
            reply = self.endpoint.server.dialect.read_prefill(self.handoff, self.reply)
        except NoHandoff as error:
            self.on_fault(Fault.NO_HANDOFF, f"gave no usable KV handle: {error}")
        else:
            self._exchange.on_prefilled(self, reply)


class AnswerCall(LegCall):
    """A decode or whole leg, whose reply is the client's answer."""

    relay: Relay | None = None
    answer_headers = b""  # For the client, besides the attempt's.
    _held_up = False  # Whether the client ever was too slow, which makes the pace its own.
    _events_seen = 0
    _heard_at: float | None = None  # When its silence began, once it has outlasted the limit.
    _tokens: int | None = None  # Of all sequences, once the answer is whole.

    @property
    def paced_tokens(self) -> int | None:
        """What it has generated for each sequence, unless that says nothing of its worker."""
        tokens = self._tokens if self.relay is None else self._streamed_tokens(self.relay)
        # Hidden reasoning is counted, but comes before the first output.
        if tokens is None or self._held_up or hides_reasoning(self._exchange.request.body):
            return None
        return -(-tokens // (self._exchange.request.sequences or 1))

    @property
    def output(self) -> int:
        """Rises whenever its stream brings some."""
        return self.relay.events if self.relay else 0

    def _streamed_tokens(self, relay: Relay) -> int:
        """Speculation puts several in one event."""
        if (told := relay.tokens) is not None:
            return told
        return round(relay.events * self.endpoint.tokens_per_event) if relay.has_text else 0

    @property
    def fingerprint(self) -> str:
        return self.endpoint.fingerprint

    @fingerprint.setter
    def fingerprint(self, told: str) -> None:
        self.endpoint.fingerprint = told

    def meter_output(self) -> None:
        """As far as its stream has come."""
        if (relay := self.relay) is not None and relay.events and not self.meter.is_final:
            tokens = relay.earlier_tokens + self._streamed_tokens(relay)
            self.meter.note_output(tokens, is_exact=relay.tokens is not None)

    def pause(self) -> None:
        self._held_up = True
        self.call.pause()

    @property
    def cached_tokens(self) -> int | None:
        """The figure to put in place of this worker's, if any."""
        attempt = self._exchange.attempt
        if attempt is None or attempt.prefill is None or attempt.cached_tokens is not None:
            return attempt.cached_tokens if attempt else None
        return None if self.endpoint.server.dialect.abilities.decode_reports_cached else UNKNOWN

    def check_time(self, now: float) -> None:
        exchange, relay = self._exchange, self.relay
        # While the client is behind we read nothing, so silence says nothing about the worker.
        if relay is not None and (relay.events != self._events_seen or exchange.paused):
            self._events_seen = relay.events
            self._seconds = exchange.limits.between_tokens_seconds
            self._deadline, self._heard_at = now + self._seconds, None
        elif relay is None or not relay.may_be_silent:
            super().check_time(now)
        elif now > self._deadline:
            # A parser may be holding the text back. Only the worker's own count can tell.
            self._heard_at = self._heard_at or now - self._seconds
            if now - self._heard_at > exchange.limits.unstreamed_seconds:
                self._seconds = exchange.limits.unstreamed_seconds
                super().check_time(now)
            else:
                exchange.on_silence(self, self._seconds)

    def expire(self) -> None:
        if self._heard_at is None:
            super().expire()
        else:
            super().check_time(inf)

    def cancel(self) -> None:
        super().cancel()
        self.meter_output()
        self.relay = None  # It refers back to this object.

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status, self.headers = status, headers
        if status == 200 and headers.get(b"content-type", b"").startswith(b"text/event-stream"):
            self.relay = self._exchange.open_relay(self)
            self.call.on_body = self.relay.feed

    def on_end(self) -> None:
        self.on_holding(0)
        if self.relay is not None:
            self.on_fault(Fault.LOST, "ended its stream before the answer was complete")
        elif self.status != 200:
            self._fail_with_status()
        elif self._exchange.head_sent:
            self.on_fault(Fault.ERROR, "did not stream the rest of the answer")
        else:
            self._answer_at_once()

    def _answer_at_once(self) -> None:
        try:
            api = self._exchange.request.api
            body, counts = client_body(api, self.body, self.cached_tokens)
        except Aborted:
            self.on_stream_error({})
        except (ValueError, RecursionError):
            self.on_fault(Fault.ERROR, "answered 200 with a body that is not a JSON object")
        else:
            self._tokens = counts.output
            self.meter.note_final(counts)
            self._exchange.on_answer(self, body)

    def on_fault(self, fault: Fault, detail: str) -> None:
        if self.relay is not None and self.relay.lacks_only_end_marker:
            self.relay.take_end_marker()
        else:
            super().on_fault(fault, detail)

    def on_splice(self, splice: Splice) -> None:
        self.call.splice = splice

    def on_first_output(self) -> None:
        self._exchange.on_first_output(self)

    def on_stream_complete(self, last: bytes) -> None:
        self.call.detach()
        self.on_holding(0)
        self.meter_output()
        relay, self.relay = self.relay, None
        events = relay.events if relay else 0
        if relay is not None:
            self._tokens = tokens = self._streamed_tokens(relay)
            if events and self.paced_tokens:
                error = tokens / events - self.endpoint.tokens_per_event
                self.endpoint.tokens_per_event += LEARNING_RATE * error
        self._exchange.on_stream_complete(self, last, events)

    def on_stream_error(self, payload: Json) -> None:
        body = json_text.write(error_in(payload))
        self._fail_with_reply(status_of_error(payload), b"application/json", body)

    def on_diverged(self) -> None:
        detail = "did not go on from the text that had been sent"
        self._fail(Fault.REJECTED, errors.worker_fault(self.endpoint.name, Fault.STALE, detail))

    def on_stream_broken(self, detail: str) -> None:
        self.on_fault(Fault.ERROR, detail)
