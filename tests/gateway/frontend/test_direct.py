"""The short cut past ASGI must be invisible."""

import json
import re
import socket
import time

import pytest

from pdrouter.gateway.frontend.asgi import InferenceRoute
from tests.gateway.proxy.test_failures import hang
from tests.support.mock_engine import chunk
from tests.support.processes import wait_until
from tests.support.rig import CHAT, answer, chat, read_until

LAST_CHUNK = b"\r\n0\r\n\r\n"
EVENTS = [chunk({"content": "a"}), chunk({}, "stop"), b"data: [DONE]\n\n"]


@pytest.fixture
def through_asgi(monkeypatch):
    """The paths of the requests that took the long way."""
    paths, call = [], InferenceRoute.__call__

    def note(self, scope, receive, send):
        paths.append(scope["path"])
        return call(self, scope, receive, send)

    monkeypatch.setattr(InferenceRoute, "__call__", note)
    return paths


def request(body, *headers, line=f"POST {CHAT} HTTP/1.1"):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return "\r\n".join([line, f"Content-Length: {len(raw)}", *headers, "", ""]).encode() + raw


def connect(front):
    return socket.create_connection(("127.0.0.1", front.port), timeout=30)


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
def test_both_ways_give_the_same_reply(rig, through_asgi, body, behaviour):
    _, decode, front = rig.pair(limits={"retries": 0})
    decode.behaviour = behaviour
    replies = []
    for path in (CHAT, f"{CHAT}?long-way"):
        response = front.post(body, path, headers={"x-request-id": "r"})
        assert response.headers.pop("date")
        replies.append((response.status_code, response.headers.raw, response.content))
        time.sleep(0.3 * (response.status_code == 429))  # Routing shuns a busy worker briefly.
    assert replies[0] == replies[1]
    assert through_asgi == [CHAT]
    wait_until(lambda: front.metric("requests_total") == 2)
    one, other = front.http.get("/admin/requests").json()["requests"]
    assert (one["outcome"], one["status"]) == (other["outcome"], other["status"])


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


def test_a_request_may_arrive_a_byte_at_a_time(rig, through_asgi):
    *_, front = rig.pair()
    with connect(front) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in request(chat()):
            sock.sendall(bytes([byte]))
            time.sleep(0.0005)
        read_until(sock, answer().encode())
    assert not through_asgi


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
    monkeypatch.setattr("pdrouter.gateway.frontend.handler.parse", lambda *_: 1 / 0)
    assert front.post().json()["error"]["code"] == "internal_error"
    assert "broke the gateway" in caplog.text
    caplog.clear()
