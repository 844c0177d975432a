"""HTTP as clients and proxies really send it."""

import http.client
import json
import re
import shutil
import socket
import subprocess
import time

import pytest

from pdrouter.config.kv_events import KvEvents
from tests.gateway.proxy.test_failures import hang
from tests.support.mock_engine import chunk
from tests.support.processes import wait_until
from tests.support.rig import CHAT, answer, chat, events_in, pool, read_until, text_in

LAST_CHUNK = b"\r\n0\r\n\r\n"
EVENTS = [chunk({"content": "a"}), chunk({}, "stop"), b"data: [DONE]\n\n"]


def request(body, *headers, line=f"POST {CHAT} HTTP/1.1"):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return "\r\n".join([line, f"Content-Length: {len(raw)}", *headers, "", ""]).encode() + raw


def connect(front):
    return socket.create_connection(("127.0.0.1", front.port), timeout=30)


def chunked(raw, *headers, trailers=b""):
    head = "\r\n".join([f"POST {CHAT} HTTP/1.1", "Transfer-Encoding: chunked", *headers, "", ""])
    pieces = [raw[start : start + 7] for start in range(0, len(raw), 7)]
    body = b"".join(b"%x;a=b\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return b"%b%b0\r\n%b\r\n" % (head.encode(), body, trailers)


def reply_on(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    framing = ("date", "connection", "transfer-encoding")
    return (
        response.status,
        [h for h in response.getheaders() if h[0] not in framing],
        response.read(),
    )


def code_on(sock):
    status, _, body = reply_on(sock)
    return status, json.loads(body).get("error", {}).get("code")


ID = "x-request-id: r"
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
ARRIVALS = {
    "plain": lambda raw: [request(raw, ID)],
    "query": lambda raw: [request(raw, ID, line=f"POST {CHAT}?api-version=1 HTTP/1.1")],
    "absolute": lambda raw: [request(raw, ID, line=f"POST http://localhost{CHAT} HTTP/1.1")],
    "http-1.0": lambda raw: [request(raw, ID, line=f"POST {CHAT} HTTP/1.0")],
    "upgrade": lambda raw: [request(raw, ID, *H2C)],
    "origin": lambda raw: [request(raw, ID, "Host: localhost", "Origin: http://localhost")],
    "expect": lambda raw: request(raw, ID, "Expect: 100-continue").partition(b"\r\n\r\n"),
    "chunked": lambda raw: [chunked(raw, ID, trailers=b"x-request-id: trailer\r\n")],
    "chunked-upgrade": lambda raw: [chunked(raw, ID, *H2C)],
    "bytes": lambda raw: [bytes([byte]) for byte in request(raw, ID)],
    "large": lambda raw: [request(raw + b" " * 1_500_000, ID)],
}


@pytest.mark.parametrize(
    ("body", "behaviour"),
    [
        pytest.param(chat(), lambda call: call.reply(200, {"choices": []}), id="unstreamed"),
        pytest.param(chat(stream=True), lambda call: call.stream(EVENTS), id="stream"),
        pytest.param(chat(stream=True, echo=1), lambda call: call.stream(EVENTS, 1), id="cut"),
        pytest.param(chat(), lambda call: call.reply(499, b"no", "text/plain"), id="workers-4xx"),
        pytest.param(chat(), lambda call: call.error(429, "full"), id="busy"),
        pytest.param(chat(model="other"), None, id="unknown-model"),
        pytest.param([], None, id="not-an-object"),
    ],
)
def test_a_request_gets_the_same_reply_however_it_arrives(rig, body, behaviour):
    prefill, decode, _ = rig.pair()
    events = {"kv_events": KvEvents(endpoint="ipc:///nowhere/{port}")}
    ways = {name: (pieces, {}) for name, pieces in ARRIVALS.items()}
    ways["kv-events"] = (ARRIVALS["plain"], events)
    results = {}
    for name, (pieces, options) in ways.items():
        # Each gets a new gateway, since routing learns from the requests before it.
        pools = pool("prefill", prefill, **options), pool("decode", decode)
        front = rig.gateway(*pools, limits={"retries": 0})
        decode.behaviour = behaviour
        with connect(front) as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for piece in pieces(json.dumps(body).encode()):
                sock.sendall(piece)
            reply = reply_on(sock)
        (record,) = front.http.get("/admin/requests").json()["requests"]
        results[name] = reply, record["outcome"], record["status"]
    assert results == dict.fromkeys(ways, results["plain"])


def test_pipelined_requests_are_answered_in_order(rig):
    _, decode, front = rig.pair()
    decode.token_seconds = 0.002
    bodies = [chat(stream=True), b"{", chat(), chat(stream=True)]
    sent = [request(body, f"x-request-id: {n}") for n, body in enumerate(bodies)]
    with connect(front) as sock:
        sock.sendall(b"".join([*sent[:2], b"GET /health HTTP/1.1\r\n\r\n", *sent[2:]]))
        received = read_until(sock, LAST_CHUNK, 2)
        sock.sendall(request(chat(), "x-request-id: 4", "connection: close"))
        received += sock.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", received) == b"200 400 200 200 200 200".split()
    assert re.findall(rb"x-request-id: (\d)", received) == b"0 1 2 3 4".split()
    assert received.count(b"connection: close") == 1
    front.assert_idle()


def test_a_request_may_arrive_a_byte_at_a_time(rig):
    *_, front = rig.pair()
    with connect(front) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in request(chat()):
            sock.sendall(bytes([byte]))
            time.sleep(0.0005)
        read_until(sock, answer().encode())


def test_a_client_that_expects_a_go_ahead_gets_one(rig):
    *_, front = rig.pair()
    head, gap, body = request(chat(), "Expect: 100-continue").partition(b"\r\n\r\n")
    with connect(front) as sock:
        sock.sendall(head + gap)
        read_until(sock, b"100 Continue\r\n\r\n")
        sock.sendall(body)
        read_until(sock, answer().encode())


def test_http_1_0_gets_its_answer_and_a_close(rig):
    *_, front = rig.pair()
    with connect(front) as sock:
        sock.sendall(request(chat(), "connection: keep-alive", line=f"POST {CHAT} HTTP/1.0"))
        assert answer().encode() in sock.makefile("rb").read()


@pytest.mark.parametrize("unsent", [0, 1], ids=["running", "half-a-body"])
def test_a_client_that_leaves_gives_back_what_it_held(rig, unsent):
    _, decode, front = rig.pair(limits={"body_bytes": 900, "total_body_bytes": 900})
    if not unsent:
        decode.once(hang)
    sent = request(chat(padding="x" * 750))
    with connect(front) as sock:
        sock.sendall(sent[: len(sent) - unsent])
        wait_until(lambda: unsent or decode.open)
        wait_until(lambda: front.post().status_code == 429)
    wait_until(lambda: front.post().status_code == 200)
    assert front.metric("requests_total", outcome="abandoned") == 1
    front.assert_idle()


def test_an_idle_connection_is_closed(rig, monkeypatch):
    monkeypatch.setattr("pdrouter.gateway.frontend.connection.KEEP_ALIVE_SECONDS", 0.1)
    *_, front = rig.pair(limits={"client_seconds": 5})
    with connect(front) as sock:
        sock.sendall(request(chat()))
        assert sock.makefile("rb").read().endswith(b"}")


def test_a_fault_in_the_gateway_is_a_500(rig, monkeypatch, caplog):
    *_, front = rig.pair()
    monkeypatch.setattr("pdrouter.gateway.frontend.inference.parse_in_steps", lambda *_: 1 / 0)
    assert front.post().json()["error"]["code"] == "internal_error"
    assert "broke the gateway" in caplog.text
    caplog.clear()


def test_an_http_1_0_stream_is_plain_bytes_and_then_a_close(rig):
    *_, front = rig.pair()
    with connect(front) as sock:
        sock.sendall(request(chat(stream=True), line=f"POST {CHAT} HTTP/1.0"))
        head, _, body = sock.makefile("rb").read().partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert b"\r" not in body
    assert text_in(events_in(body.decode())) == answer()


def test_the_connection_goes_on_after_an_offer_to_upgrade(rig):
    *_, front = rig.pair()
    with connect(front) as sock:
        sock.sendall(request(chat(), *H2C) * 2 + request(chat(), "connection: close"))
        assert sock.makefile("rb").read().count(answer().encode()) == 3


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_asking_for_http_2_is_answered(rig):
    *_, front = rig.pair()
    command = ["curl", "-sS", "--http2", "-d", json.dumps(chat()), front.url + CHAT]
    assert answer() in subprocess.run(command, capture_output=True, text=True).stdout


LINE = b"x-filler: " + b"x" * 988 + b"\r\n"


@pytest.mark.parametrize(
    ("sent", "want"),
    [
        pytest.param(request(chat(), *[LINE.decode().strip()] * 60), (200, None), id="60-kb"),
        pytest.param(request(chat(), *[LINE.decode().strip()] * 100), 431, id="100-kb"),
        pytest.param(request(chat(), line=f"POST /{'x' * 70_000} HTTP/1.1"), 431, id="target"),
        pytest.param(chunked(b"{}", trailers=LINE * 100), 431, id="trailers"),
        pytest.param(chunked(b"{}", trailers=b"a:b\r\n" * 6_000_000), 431, id="32-mib-trailers"),
        pytest.param(chunked(b"{}", trailers=b"a:" + b"b" * 200_000), 431, id="endless-trailer"),
        pytest.param(b"\r\n" * 100_000, 431, id="blank-lines"),
        pytest.param(
            request(chat(pad="x" * 70_000)) + b"POST /v1", (200, None), id="body-and-next"
        ),
        pytest.param(b"\x16\x03\x01 not HTTP", (400, "malformed_request"), id="not-http"),
        pytest.param(
            chunked(b"{}", "Content-Length: 2"), (400, "malformed_request"), id="two-ends"
        ),
        pytest.param(chunked(b"{}").replace(b"2;", b"z;"), (400, "malformed_request"), id="chunk"),
        pytest.param(b"GET /health HTTP/2.0\r\n\r\n", (505, "unsupported_version"), id="version"),
        pytest.param(request(b"{}", "Content-Encoding: br"), (415, "unsupported_encoding")),
    ],
    ids=lambda value: "",
)
def test_the_head_is_judged_by_its_own_bytes(rig, sent, want):
    *_, front = rig.pair()
    with connect(front) as sock:
        sock.sendall(sent)
        assert code_on(sock) == ((431, "headers_too_large") if want == 431 else want)
    front.assert_idle()


def test_a_request_behind_a_long_stream_waits_without_cutting_it(rig):
    _, decode, front = rig.pair(limits={"client_seconds": 2})
    decode.token_seconds = 0.03
    second = request(chat(padding="x" * 500_000), "connection: close")
    with connect(front) as sock:
        sock.sendall(request(chat(stream=True, max_tokens=100)) + second)
        received = sock.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", received) == [b"200", b"200"]
    assert b"[DONE]" in received


def test_thousands_of_pipelined_requests_are_all_answered(rig):
    *_, front = rig.pair()
    with connect(front) as sock:
        sock.sendall(request(b"{") * 3000 + request(b"{", "connection: close"))
        assert sock.makefile("rb").read().count(b"invalid_json") == 3001


def test_a_refused_client_may_finish_sending_and_go_on(rig):
    *_, front = rig.pair(api_keys=["key"])
    refused = request(chat(padding="x" * 300_000))
    with connect(front) as sock:
        sock.sendall(refused[:200])
        assert code_on(sock) == (401, "invalid_api_key")
        sock.sendall(refused[200:] + request(chat(), "x-api-key: key"))
        assert code_on(sock) == (200, None)


def test_a_client_that_waits_for_a_go_ahead_is_refused_without_one(rig):
    *_, front = rig.pair(api_keys=["key"])
    with connect(front) as sock:
        sock.sendall(request(chat(), "Expect: 100-continue").partition(b"{")[0])
        assert sock.makefile("rb").read().startswith(b"HTTP/1.1 401")


def test_head_gets_no_body(rig):
    *_, front = rig.pair()
    with connect(front) as sock:
        sock.sendall(b"HEAD /health HTTP/1.1\r\nconnection: close\r\n\r\n")
        received = sock.makefile("rb").read()
    assert received.startswith(b"HTTP/1.1 200")
    assert received.endswith(b"\r\n\r\n")
