"""A request's OpenTelemetry spans. Its own begins with it; its steps' are made from its record."""

import asyncio
import threading
from importlib.metadata import version

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pdrouter.engines.base import Api
from pdrouter.gateway.protocol.errors import Outcome
from pdrouter.gateway.telemetry import record as records

FLUSH_SECONDS = 2.0
TRACEPARENT = "traceparent"

Attributes = dict[str, str | int]


class Tracer:
    """The SDK reads the rest of its variables: the endpoint, headers, TLS, sampler and queue."""

    def __init__(self, protocol: str) -> None:
        ours = Resource.create({"service.name": "pdrouter", "service.version": version("pdrouter")})
        resource = ours.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(protocol)))
        self._tracer = self._provider.get_tracer("pdrouter")
        self._propagator = TraceContextTextMapPropagator()

    def begin(self, api: Api, method: bytes, headers: dict[bytes, bytes]) -> Span:
        """The headers then name this span as the parent of the workers' own."""
        # `tracestate` passes unread, since the SDK would log a client's malformed one.
        carrier = {TRACEPARENT: headers.get(b"traceparent", b"").decode("latin-1")}
        parent = self._propagator.extract(carrier)
        attributes = {"http.request.method": method.decode(), "http.route": api.value}
        name = " ".join(attributes.values())
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, attributes)
        self._propagator.inject(carrier, set_span_in_context(span))
        headers[b"traceparent"] = carrier[TRACEPARENT].encode()
        return span

    def end(self, span: Span, record: records.Record) -> None:
        if not span.is_recording():
            return
        began: int = span.start_time  # type: ignore[attr-defined]

        def nanoseconds(at: float) -> int:
            return began + round((at - record.arrived) * 1e9)

        parent = set_span_in_context(span)
        for attempt, steps in record.timeline(record.ended):
            for step in steps:
                attributes, start = _of_step(attempt, step), nanoseconds(step.start)
                child = self._tracer.start_span(
                    step.step.value, parent, attributes=attributes, start_time=start
                )
                if step.fault is not None:
                    child.set_status(StatusCode.ERROR)
                child.end(nanoseconds(step.end))
        span.set_attributes(_of_request(record))
        if record.outcome is Outcome.FAILED or record.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end(nanoseconds(record.ended))

    async def close(self) -> None:
        """The SDK would wait 30 s for a collector that is down."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, FLUSH_SECONDS)


def _exporter(protocol: str) -> SpanExporter:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _of_request(record: records.Record) -> Attributes:
    """A model that no worker took is left out, since it is any text of the client's."""
    served, usage = bool(record.attempts), record.usage
    return _known(
        {
            "http.response.status_code": record.status or None,
            "error.type": record.error,
            "gen_ai.request.model": (record.alias or record.model) if served else None,
            "gen_ai.response.model": record.model if served else None,
            "gen_ai.usage.input_tokens": usage.prompt_tokens if usage else None,
            "gen_ai.usage.output_tokens": usage.completion_tokens if usage else None,
            "pdrouter.request_id": record.request_id,
            "pdrouter.tenant": record.tenant or None,
            "pdrouter.outcome": record.outcome.value,
            "pdrouter.placement": record.placement,
            "pdrouter.attempts": len(record.attempts),
        }
    )


def _of_step(attempt: records.AttemptRecord | None, step: records.Span) -> Attributes:
    if attempt is None:
        return {}
    choice = attempt.choice
    pool = attempt.prefill_pool if step.worker == choice.placement.prefill else attempt.decode_pool
    waited_for = choice.waited_for if step.worker is None else None
    return _known(
        {
            "error.type": step.fault and step.fault.value,
            "pdrouter.attempt": choice.leg.attempt,
            "pdrouter.why": choice.placement.why.value,
            "pdrouter.waited_for": waited_for and waited_for.value,
            "pdrouter.worker": step.worker,
            "pdrouter.pool": step.worker and pool,
        }
    )


def _known(attributes: dict[str, str | int | None]) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
