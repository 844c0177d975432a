"""Carries out the dispatcher's actions for one request, and tells it what came of them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVarTuple

import msgspec

from pdrouter.engines.base import GENERATING_APIS, Api, Handoff, PrefillReply
from pdrouter.gateway.protocol import errors
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.proxy.attempt import Attempt
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.proxy.legs import AnswerCall, LegCall, PrefillCall
from pdrouter.gateway.proxy.meter import Meter
from pdrouter.gateway.proxy.migration import continuation, fields
from pdrouter.gateway.proxy.migration.task import Migration, cannot_continue
from pdrouter.gateway.proxy.migration.transcript import Transcript
from pdrouter.gateway.proxy.passed import PassedCall
from pdrouter.gateway.proxy.relay import Relay
from pdrouter.gateway.proxy.reply import KEEP_ALIVE, Reply
from pdrouter.gateway.telemetry.record import AttemptRecord, Record
from pdrouter.routing import events as m
from pdrouter.routing.types import Fault, Job, Leg, Phase, Refusal

PREFILL = Phase.PREFILL  # An enum's members are slow to look up.
MAX_QUEUED_INTERVALS = 3  # With no keep-alive, so that a refusal from the queue has its status.
Parts = TypeVarTuple("Parts")


class Exchange:
    head_sent = False
    failed_ways: frozenset[str] = frozenset()  # To continue its stream from where it now stands.
    _quiet_since: float | None = None
    _events_seen = 0  # Of those sent to the client.
    _output_seen = 0

    def __init__(
        self,
        context: Context,
        exchanges: dict[int, "Exchange"],
        request: ClientRequest,
        job: Job,
        reply: Reply,
        record: Record,
        counts_prompt: bool = True,
    ) -> None:
        """Of several samples that are served apart, only the first `counts_prompt`."""
        self.request = request
        self.reply = reply
        self.limits = context.limits
        self.replies = context.replies
        self.record = record
        record.priority, record.prompt_tokens = job.priority, job.tokens
        record.streamed, record.flex = job.streamed, job.flex
        self.meter = Meter()
        self._counts_prompt = counts_prompt
        self.paused = False
        self.streaming = False  # Once it is, a retry has to continue the answer.
        self.attempt: Attempt | None = None
        self._over = False
        self._migration: Migration | None = None
        self._error: ApiError | None = None
        self._context = context
        self._exchanges = exchanges  # It is listed there for as long as it may be due an action.
        self._job = job
        self._calls: dict[Leg, LegCall] = {}
        self._hung_up: list[LegCall] = []  # Cancelled prefills that may yet answer.
        self._handles: dict[Leg, tuple[Handoff, object]] = {}
        self._transcript = Transcript(request, context.limits.failover_bytes)

    # The client's side.

    def start(self) -> None:
        self._exchanges[self._job.id] = self
        self._context.dispatch.tell(m.Arrived(self._job))

    def pause(self) -> None:
        self.paused = True
        for leg_call in self._calls.values():
            if isinstance(leg_call, AnswerCall):
                leg_call.pause()

    def resume(self) -> None:
        self.paused = False
        for leg_call in self._calls.values():
            leg_call.call.resume()

    def abandon(self) -> None:
        if not self._over:
            tokens = self._end(is_billed=self.attempt is not None)
            self.reply.drop()
            self._tell(m.ClientLeft(self._job.id, tokens))

    def give_up(self, error: ApiError) -> None:
        if not self._over:
            self._tell(m.ClientLeft(self._job.id, self._send_error(error)))

    def check_time(self, now: float) -> None:
        for leg_call in list(self._calls.values()):
            if leg_call.leg in self._calls:
                leg_call.check_time(now)
        self.note_output()
        if self.request.streamed and self.request.api.generates and not (self._over or self.paused):
            self._keep_alive(now)

    def note_output(self) -> None:
        """Tokens pass with no look at the clock, so `record.last_output` is kept from here."""
        for call in self._calls.values():
            if isinstance(call, AnswerCall) and self.streaming:
                seen, self._output_seen = self._output_seen, call.output
                if self._output_seen > seen or self.paused:
                    self.record.last_output = self._context.loop.time()

    def _keep_alive(self, now: float) -> None:
        """Load balancers close a connection that stays silent."""
        relays = (call.relay for call in self._calls.values() if isinstance(call, AnswerCall))
        events = sum(relay.sent_events for relay in relays if relay)
        if events > self._events_seen:
            self._quiet_since = now
        self._events_seen = events
        limits, is_queued = self.limits, not (self.attempt or self.head_sent)
        if is_queued and limits.queue_seconds <= MAX_QUEUED_INTERVALS * limits.keep_alive_seconds:
            return
        if now - (self._quiet_since or self.record.arrived) >= limits.keep_alive_seconds:
            self._quiet_since = now
            self._send_head()
            self.reply.write(KEEP_ALIVE)

    def _send_head(self) -> None:
        if not self.head_sent:
            self.head_sent = True
            self.reply.begin(self.attempt.headers() if self.attempt else b"")

    def report_progress(self, leg: Leg) -> None:
        leg_call = self._calls.get(leg)
        if isinstance(leg_call, AnswerCall) and (tokens := leg_call.paced_tokens):
            self._context.dispatch.tell(m.Streamed(leg, tokens))

    # The dispatcher's actions.

    def perform(self, action: m.Action) -> None:
        if type(action) is m.StartLeg:
            if not self._over:  # Otherwise its cancellation is among the actions to come.
                self._start_leg(action)
                return
        elif type(action) is m.CancelLeg:
            self._note_end(action.leg)
            self._cancel_leg(action.leg)
        elif type(action) is m.ExpireLeg:
            self._expire_leg(action.leg)
        elif type(action) is m.Release:
            self._note_end(action.leg)
            handoff, handle = self._handles.pop(action.leg)
            self._context.release(action.via, handoff, handle, self.request.envelope)
        elif type(action) is m.Refuse and not self._over:
            if action.error is not None:
                raise action.error  # A policy's. It is logged, and fails this request alone.
            stands = self._error if action.reason is Refusal.FAILED else None
            if action.quota is not None:
                stands = errors.rate_limited(action.quota, self.request.envelope.tenant.concurrency)
            self._send_error(stands or errors.refusal(action.reason, self.request.model))
        self._leave_if_settled()

    def _start_leg(self, action: m.StartLeg) -> None:
        attempt = self.attempt
        if attempt is None or attempt.number != action.leg.attempt:
            attempt = self.attempt = self._new_attempt(action)
            if self.streaming:
                self._migration = Migration(self._context, self, self._transcript, action.leg)
        if self._migration is None:
            self._call(attempt, action)
        else:
            self._migration.deferred[action.leg] = action

    def _new_attempt(self, action: m.StartLeg) -> Attempt:
        context, record, request, placement = (
            self._context,
            self.record,
            self.request,
            action.placement,
        )
        prefill = context.registry.endpoints[placement.prefill] if placement.prefill else None
        decode = context.registry.endpoints[placement.decode]
        now, queued = context.loop.time(), record.arrived
        if self.attempt is None and self._job.runs_model:
            context.telemetry.expect_bill(self._job.id, record)
        if self.attempt is not None:
            queued = self.attempt.record.ended = self.attempt.record.ended or now
        pools = prefill.pool_name if prefill else None, decode.pool_name
        noted = AttemptRecord(action, *pools, queued, now, decode.transfer_seconds.value)
        record.attempts += (noted,)
        nonce, tenant = context.ids.nonce(), request.envelope.tenant
        if (tenant.tag or request.response_mark) and request.api is Api.RESPONSES:
            # Engines make that the response's id.
            body = request.body | {"request_id": tenant.response_id(nonce) + request.response_mark}
            request = msgspec.structs.replace(request, body=body)
        attempt = Attempt(action.leg.attempt, request, prefill, decode, nonce, noted)
        attempt.cached_tokens = self.meter.cached
        return attempt

    def _note_end(self, leg: Leg, fault: Fault | None = None) -> None:
        """Of that leg's attempt."""
        attempt = self.attempt
        if attempt is not None and attempt.number == leg.attempt and not attempt.record.ended:
            attempt.record.ended = self._context.loop.time()
            attempt.record.failure = (leg, fault) if fault else None

    def _call(self, attempt: Attempt, action: m.StartLeg) -> None:
        leg, request, limits = action.leg, attempt.request, self.limits
        endpoint = self._context.registry.endpoints[leg.worker]
        server = endpoint.server
        leg_call: LegCall
        if request.api not in GENERATING_APIS:
            leg_call = self._calls[leg] = PassedCall(self, leg, endpoint, limits.unstreamed_seconds)
            leg_call.send(attempt.answering_message(), self.reply)
            endpoint.legs[leg.phase] += 1
            return
        if leg.phase is PREFILL:
            leg_call = PrefillCall(self, leg, endpoint, limits.first_token_seconds)
            leg_call.handoff = attempt.handoff()
            message = server.dialect.prefill(leg_call.handoff)
        else:
            seconds = limits.first_token_seconds if request.streamed else limits.unstreamed_seconds
            leg_call = AnswerCall(self, leg, endpoint, seconds)
            message = attempt.answering_message()
        headers, body = server.encode(message, request.envelope)
        leg_call.call = server.pool.call(request.api, headers, body, leg_call, action.send_by)
        self._calls[leg] = leg_call
        endpoint.legs[leg.phase] += 1

    def _cancel_leg(self, leg: Leg) -> None:
        if self._migration is not None and leg in self._migration.deferred:
            self._stop_migration()
        leg_call = self._calls.pop(leg, None)
        if leg_call is None:
            return
        # A handle may be on its way. Closing now would strand its blocks for a whole lease.
        can_release = leg_call.endpoint.server.dialect.abilities.can_release
        if leg.phase is PREFILL and can_release and leg_call.call.hang_up():
            self._hung_up.append(leg_call)
        else:
            leg_call.cancel()

    def _expire_leg(self, leg: Leg) -> None:
        if leg in self._calls:
            self._calls[leg].expire()
        elif self._migration is not None and leg in self._migration.deferred:
            self.on_migration_failed(leg, Fault.TIMEOUT, "stopped answering")

    # What the legs report.

    def open_relay(self, leg_call: AnswerCall) -> Relay:
        assert self.attempt is not None
        if self.paused:
            leg_call.pause()
        return Relay(leg_call, self.attempt, self.reply, self._transcript)

    def on_prefilled(self, leg_call: PrefillCall, reply: PrefillReply) -> None:
        leg, attempt, record = leg_call.leg, self.attempt, self.record
        self._handles[leg] = (leg_call.handoff, reply.handle)
        if self._calls.pop(leg, None) is not None:
            assert attempt is not None
            attempt.handle = reply.handle
            self.meter.note_prompt(None, reply.cached_tokens)
            if attempt.stitch is None:
                self.meter.prefill_reply = leg_call.reply
            attempt.cached_tokens = record.cached_tokens = self.meter.cached
            attempt.record.prefilled = self._context.loop.time()
        elif leg_call in self._hung_up:
            self._hung_up.remove(leg_call)
        self._tell(m.Prefilled(leg, reply.cached_tokens))

    def on_first_output(self, leg_call: AnswerCall) -> None:
        assert self.attempt is not None
        now = self.attempt.record.first_output = self.record.last_output = self._context.loop.time()
        if not self.streaming:
            self.streaming = True
            self.record.first_output = self.record.first_output or now
            self._send_head()
        self._context.dispatch.tell(m.FirstToken(leg_call.leg))

    def on_silence(self, leg_call: AnswerCall, seconds: float) -> None:
        self._context.dispatch.tell(m.Stalled(leg_call.leg, seconds))

    def on_stream_complete(self, leg_call: AnswerCall, last: bytes, events: int) -> None:
        leg = leg_call.leg
        if self._calls.pop(leg, None) is not None:
            tokens = leg_call.paced_tokens
            self.record.events = (tokens or events) if leg.attempt == 1 else 0
            self._finish(m.Finished(leg, tokens, self._end()), self.reply.end, last)

    def on_answer(self, leg_call: AnswerCall, body: bytes | bytearray) -> None:
        assert self.attempt is not None
        del self._calls[leg_call.leg]
        headers = self.attempt.headers() + leg_call.answer_headers
        if self.request.flex:  # By which a batch knows that the fleet is full.
            queued = self.attempt.record.started - self.record.arrived
            headers += b"x-pdrouter-queue-ms: %d\r\n" % (1000 * queued)
        finished = m.Finished(leg_call.leg, leg_call.paced_tokens, self._end())
        self._finish(finished, self.reply.respond, headers, body)

    def on_failed(self, leg_call: LegCall, fault: Fault, error: ApiError) -> None:
        if self._calls.pop(leg_call.leg, None) is not None:
            self._report_failure(leg_call.leg, fault, error)
        elif leg_call in self._hung_up:
            self._hung_up.remove(leg_call)
            self._leave_if_settled()

    def _report_failure(self, leg: Leg, fault: Fault, error: ApiError) -> None:
        obstacle = None
        if self.streaming:
            self._transcript.catch_up()
            obstacle = fields.obstacle(self.request) or self._transcript.obstacle
        if fault is Fault.REJECTED and self.attempt and self.attempt.stitch:
            # The fault is this way's: neither the client's nor the worker's.
            self.failed_ways |= {self.attempt.stitch.way}
            fault, error = Fault.STALE, self._error or error
        self._error = cannot_continue(error, obstacle) if obstacle else error
        self.record.faults += (fault,)
        self._note_end(leg, fault)
        self._context.telemetry.note_fault(self.request.envelope.request_id, leg, fault)
        self._tell(m.Failed(leg, fault, can_retry=obstacle is None))

    # What a migration reports.

    def on_migration_planned(self, plan: continuation.Plan, legs: Iterable[m.StartLeg]) -> None:
        assert self.attempt is not None
        self._migration = None
        if isinstance(plan, continuation.Ending):
            if not self.meter.is_final:
                self.meter.note_final(plan.counts)
            self._finish(m.ClientLeft(self._job.id, self._end()), self.reply.end, plan.events)
            return
        self.attempt.request, self.attempt.stitch = plan.request, plan.stitch
        plan.stitch.on_joined = self._on_joined
        for action in legs:
            self._call(self.attempt, action)

    def _on_joined(self) -> None:
        self.failed_ways = frozenset()
        self._context.telemetry.metrics.continued_streams += 1

    def on_migration_failed(self, leg: Leg, fault: Fault, detail: str) -> None:
        self._stop_migration()
        self._report_failure(leg, fault, errors.worker_fault(leg.worker, fault, detail))

    def on_migration_impossible(self, obstacle: str) -> None:
        assert self._error is not None
        self._migration = None
        self.give_up(cannot_continue(self._error, obstacle))

    def on_migration_broken(self) -> None:
        self._migration = None
        self.give_up(errors.internal_error())

    def _stop_migration(self) -> None:
        if self._migration is not None:
            self._migration.cancel()
            self._migration = None

    # Ending.

    def _end(self, is_billed: bool = True) -> int:
        """Puts its usage on the record, and returns that in tokens."""
        was_over, self._over, meter = self._over, True, self.meter
        if was_over or not (is_billed and self._job.runs_model):
            return 0
        for leg_call in self._calls.values():
            if isinstance(leg_call, AnswerCall):
                leg_call.meter_output()
        if not (meter.is_final or self.request.streamed):
            meter.note_output(0, is_exact=False)  # No engine tells how far it had come.
        record, usage = self.record, meter.usage(self._job.tokens, self._counts_prompt)
        record.usage = usage if record.usage is None else record.usage + usage
        return usage.prompt_tokens + usage.completion_tokens

    def _finish(self, event: m.Event, deliver: Callable[[*Parts], None], *parts: *Parts) -> None:
        """No leg is left to time out, so an error here must still end the request."""
        try:
            deliver(*parts)
        except Exception:
            self.reply.fail(errors.internal_error(), b"")
            raise
        finally:
            self._tell(event)

    def _send_error(self, error: ApiError) -> int:
        """Returns the tokens that its client has had."""
        tokens = self._end(is_billed=self.streaming)
        if self.streaming and self.request.api is Api.RESPONSES:
            (sent := self._transcript).catch_up()
            error = replace(error, sequence_number=sent.sequence_number, response=sent.response)
        self.reply.fail(error, self.attempt.headers() if self.attempt else b"")
        return tokens

    def _tell(self, event: m.Event) -> None:
        self._context.dispatch.tell(event)
        self._leave_if_settled()

    def _leave_if_settled(self) -> None:
        if self._over and not self._hung_up and not self._calls:
            self._exchanges.pop(self._job.id, None)
