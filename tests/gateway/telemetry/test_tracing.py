"""Spans, as a receiver that is built on OTLP's own protobufs gets them."""

import gzip
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from pdrouter.errors import UsageError
from pdrouter.gateway.telemetry import spans, tracing
from pdrouter.routing.types import Mode
from tests.support.processes import wait_until
from tests.support.rig import MESSAGES, answer, chat, events_in, pool, text_in

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
ERROR = 2


class Receiver(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.exports = []
        self.answers = threading.Event()
        self.answers.set()

    def Export(self, request, context):  # noqa: N802
        self.answers.wait()
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    def over_http(self):
        export = self.Export

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert (self.path, self.headers["x-team"]) == ("/v1/traces", "a")
                body = gzip.decompress(self.rfile.read(int(self.headers["content-length"])))
                export(otlp.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server.server_port, lambda: (server.shutdown(), server.server_close())

    def over_grpc(self):
        server = grpc.server(ThreadPoolExecutor(1))
        otlp_grpc.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        return port, lambda: server.stop(0).wait()

    def wait_traces(self, count):
        """Their spans in the order of their ends, so that a request's own comes last."""

        def received():
            scopes = (s for it in self.exports for r in it.resource_spans for s in r.scope_spans)
            return [span for scope in scopes for span in scope.spans]

        wait_until(lambda: sum(span.name.startswith("POST") for span in received()) >= count, 60)
        return received()


def attributes(owner):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in owner.attributes}


def send_to(monkeypatch, port, **more):
    settings = {"EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "BSP_SCHEDULE_DELAY": "10"}
    for name, value in (settings | more).items():
        monkeypatch.setenv(f"OTEL_{name}", value)


@pytest.fixture
def receiver(monkeypatch, request):
    protocol, receiver = getattr(request, "param", "http/protobuf"), Receiver()
    port, stop = receiver.over_grpc() if protocol == "grpc" else receiver.over_http()
    more = {"PROTOCOL": protocol, "HEADERS": "x-team=a", "COMPRESSION": "gzip", "TIMEOUT": "120"}
    send_to(monkeypatch, port, **{f"EXPORTER_OTLP_{name}": value for name, value in more.items()})
    yield receiver
    receiver.answers.set()
    # An exporter that outlived its receiver would log its retries into later tests.
    wait_until(lambda: not any("OtelBatch" in it.name for it in threading.enumerate()), 60)
    stop()


@pytest.mark.parametrize("receiver", tracing.PROTOCOLS, indirect=True)
def test_a_request_that_failed_over_is_one_trace(receiver, rig):
    prefill, *decodes = engines = [rig.engine() for _ in range(3)]
    pools = pool("prefill", prefill, api_key="worker-secret"), pool("decode", *decodes)
    front = rig.gateway(*pools, placement=Mode.SPLIT, api_keys=["client-secret"])
    cuts = [4]
    for decode in decodes:
        decode.behaviour = lambda call: call.serve(cuts.pop() if cuts else None)
    sent = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b"}
    reply = front.post(chat(stream=True), headers=sent | {"x-api-key": "client-secret"})
    assert text_in(events_in(reply.text)) == answer()

    *steps, root = received = receiver.wait_traces(1)
    assert {span.trace_id.hex() for span in received} == {TRACE}
    assert (root.name, root.parent_span_id.hex()) == ("POST /v1/chat/completions", PARENT)
    assert {span.parent_span_id for span in steps} == {root.span_id}
    assert [(attributes(span)["pdrouter.attempt"], span.name) for span in steps] == [
        (attempt, name) for attempt in (1, 2) for name in ("queue", "prefill", "handoff", "decode")
    ]
    starts = [span.start_time_unix_nano for span in steps]
    ends = [span.end_time_unix_nano for span in steps]
    assert [root.start_time_unix_nano, *ends] == [*starts, root.end_time_unix_nano]

    [failed] = [span for span in received if span.status.code == ERROR]
    lost, last = attributes(failed), attributes(steps[-1])
    assert (failed, lost["error.type"], lost["pdrouter.pool"]) == (steps[3], "lost", "decode")
    assert {lost["pdrouter.worker"], last["pdrouter.worker"]} == {"decode-0", "decode-1"}
    told = {
        "pdrouter.request_id": reply.headers["x-request-id"],
        "pdrouter.outcome": "ok",
        "gen_ai.request.model": "m",
        "gen_ai.usage.output_tokens": 8,
    }
    assert told.items() <= attributes(root).items()
    assert attributes(receiver.exports[0].resource_spans[0].resource)["service.name"] == "pdrouter"

    legs = [call.headers for engine in engines for call in engine.served]
    ours = f"00-{TRACE}-{root.span_id.hex()}-01"
    assert [(leg["traceparent"], leg["tracestate"]) for leg in legs] == [(ours, "a=b")] * 4
    raw = b"".join(export.SerializeToString() for export in receiver.exports)
    assert not [it for it in ("secret", MESSAGES[0]["content"], answer(2)) if it.encode() in raw]


def test_a_trace_is_begun_unless_the_client_has_chosen_not_to_sample(receiver, rig, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge")
    front = rig.gateway(pool("both", engine := rig.engine()))
    front.post(headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    front.post(headers={"traceparent": "not one"})
    front.post(chat(model="a secret"))
    received = receiver.wait_traces(2)
    root = "POST /v1/chat/completions"
    assert [span.name for span in received] == ["queue", "whole", root, "queue", root]
    unsampled, begun = (call.headers["traceparent"].split("-") for call in engine.served)
    assert (unsampled[1], int(unsampled[3]) % 2) == (TRACE, 0)
    assert begun[1:3] == [received[2].trace_id.hex(), received[2].span_id.hex()]
    assert attributes(received[-1])["http.response.status_code"] == 404
    assert "secret" not in str(received)
    assert attributes(receiver.exports[0].resource_spans[0].resource)["service.name"] == "edge"


def test_a_silent_collector_holds_up_no_request_and_no_stop(receiver, rig, monkeypatch, caplog):
    receiver.answers.clear()
    monkeypatch.setattr(spans, "FLUSH_SECONDS", 0.05)
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "4")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "2")
    front = rig.gateway(pool("both", rig.engine()))
    assert {front.post().status_code for _ in range(10)} == {200}
    assert "Queue full" in caplog.text
    rig.loop.call_soon_threadsafe(front.gateway.stop)
    wait_until(rig._fronts[0][1].done)
    assert not receiver.exports


@pytest.mark.parametrize(
    ("variables", "protocol"),
    [
        ({}, None),
        ({"SERVICE_NAME": "edge", "EXPORTER_OTLP_METRICS_ENDPOINT": "x"}, None),
        ({"EXPORTER_OTLP_ENDPOINT": " "}, None),
        ({"EXPORTER_OTLP_ENDPOINT": "x"}, "http/protobuf"),
        ({"TRACES_EXPORTER": "otlp"}, "http/protobuf"),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "x", "EXPORTER_OTLP_PROTOCOL": "gRPC"}, "grpc"),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "TRACES_EXPORTER": "none"}, None),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "SDK_DISABLED": "True"}, None),
    ],
)
def test_the_standard_variables_turn_it_on(variables, protocol):
    assert tracing.otlp_protocol({f"OTEL_{k}": v for k, v in variables.items()}) == protocol


@pytest.mark.parametrize("wrong", [{"EXPORTER_OTLP_PROTOCOL": "udp"}, {"BSP_MAX_QUEUE_SIZE": "0"}])
def test_a_wrong_variable_is_refused(monkeypatch, wrong):
    send_to(monkeypatch, 1, **wrong)
    with pytest.raises(UsageError, match="OTEL_"):
        tracing.start_tracing()


def test_without_the_extra_the_gateway_says_so_and_serves(monkeypatch, caplog):
    send_to(monkeypatch, 1)
    monkeypatch.setitem(sys.modules, spans.__name__, None)
    assert tracing.start_tracing() is None
    assert "pdrouter[otel]" in caplog.text


def test_when_it_is_off_the_sdk_is_not_imported():
    code = (
        "import sys, pdrouter.cli.serve, pdrouter.gateway.server as server;"
        "sys.exit(server.start_tracing() or 'opentelemetry.sdk' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
