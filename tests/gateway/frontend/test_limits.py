"""Sizes, queues and slow clients."""

import gc
import socket

import pytest

from pdrouter.gateway.proxy.migration.transcript import Transcript
from tests.gateway.proxy.test_failures import hang
from tests.support.mock_engine import chunk
from tests.support.processes import wait_until
from tests.support.rig import CHAT, answer, chat, pool, read_until

KEYS = b",".join(b'"%d":0' % number for number in range(1025))


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize(
    ("raw", "want"),
    [
        pytest.param(b"", (400, "invalid_json"), id="empty"),
        pytest.param(b"[]", (400, "invalid_json"), id="list"),
        pytest.param(b'{"a": }', (400, "invalid_json"), id="broken"),
        pytest.param(b'{"\xff": 1}', (400, "invalid_json"), id="not-utf-8"),
        pytest.param(b'{"model": 7}', (400, "invalid_type"), id="model-number"),
        pytest.param(b'{"model": "\\n<b>"}', (404, "model_not_found"), id="odd-model"),
        pytest.param(b'{"a":' + b"[" * 128 + b"]" * 128 + b"}", (400, "json_too_deep"), id="deep"),
        pytest.param(b"[" * 1_500_000, (400, "json_too_deep"), id="very-deep"),
        pytest.param(b'{"a":[%b0]}' % (b"{}," * 300_000), (400, "json_too_large"), id="items"),
        pytest.param(b"{%b}" % KEYS, (400, "json_too_large"), id="fields"),
        pytest.param(b'{"a":"%b",%b}' % (b"x" * 99_000, KEYS), (400, "json_too_large"), id="long"),
        pytest.param(
            b'{"model":"%b"}' % (b"m" * 999_000), (404, "model_not_found"), id="long-model"
        ),
        pytest.param(b" " * 2_000_001, (413, "body_too_large"), id="large"),
        pytest.param(iter([b" " * 100_000] * 21), (413, "body_too_large"), id="large-chunked"),
    ],
)
def test_a_bad_body_is_refused_before_any_worker_sees_it(rig, raw, want):
    prefill, decode, front = rig.pair(limits={"body_bytes": 2_000_000})
    assert refusal(front.http.post(CHAT, content=raw)) == want
    assert not prefill.calls + decode.calls
    assert front.post().status_code == 200


def test_a_large_body_is_refused_before_it_is_sent(rig):
    *_, front = rig.pair()
    with socket.create_connection(("127.0.0.1", front.port), timeout=30) as sock:
        sock.sendall(f"POST {CHAT} HTTP/1.1\r\ncontent-length: {2**25 + 1}\r\n\r\n".encode())
        assert read_until(sock, b"body_too_large").startswith(b"HTTP/1.1 413")


def test_a_large_prompt_with_many_brackets_is_served(rig):
    *_, front = rig.pair()
    messages = [{"role": "user", "content": '[{\\"' * 300_000}]
    reply = front.post(chat(messages=messages)).json()
    assert reply["choices"][0]["message"]["content"] == answer(8, messages)


def test_unknown_routes_and_methods_get_openais_shape(rig):
    *_, front = rig.pair()
    assert refusal(front.http.get("/v1/nothing")) == (404, "not_found")
    assert refusal(front.http.get(CHAT)) == (405, "method_not_allowed")


def test_the_queue_has_a_length_and_its_requests_run_in_turn(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine, max_inflight=1), limits={"queue_length": 2})
    engine.once(hang)
    running = front.open(chat())
    wait_until(lambda: engine.open)
    waiting = []
    for number in (1, 2):
        waiting.append(front.open(chat(seed=number)))
        wait_until(lambda: front.metric("requests_queued") == len(waiting))
    response = front.post()
    assert (*refusal(response), response.headers["retry-after"]) == (429, "queue_full", "1")
    running.close()
    for sock in waiting:
        with sock:
            read_until(sock, answer().encode())
    assert [call.body.get("seed") for call in engine.served] == [None, 1, 2]


def test_the_queue_has_a_time_limit(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine, max_inflight=1), limits={"queue_seconds": 0.1})
    engine.behaviour = hang
    with front.open(chat()):
        wait_until(lambda: engine.open)
        assert refusal(front.post()) == (429, "queue_timeout")


def test_the_bodies_held_at_once_are_capped(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine), limits={"body_bytes": 900, "total_body_bytes": 900})
    engine.once(hang)
    with front.open(chat(padding="x" * 750)):
        wait_until(lambda: engine.open)
        assert refusal(front.post()) == (429, "gateway_full")
    wait_until(lambda: front.post().status_code == 200)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        pytest.param(b"", b"", id="says-nothing"),
        pytest.param(b"POST /v1/comp", b"HTTP/1.1 408", id="half-a-head"),
        pytest.param(b"POST /tokenize HTTP/1.1\r\ncontent-length: 9\r\n\r\n{", b"HTTP/1.1 408"),
        pytest.param(b"GET / HTTP/1.1\r\na: " + b"x" * 70_000, b"HTTP/1.1 431", id="huge-head"),
    ],
)
def test_a_client_that_never_finishes_its_request_is_dropped(rig, sent, status):
    *_, front = rig.pair(limits={"client_seconds": 0.5})
    with socket.create_connection(("127.0.0.1", front.port), timeout=30) as sock:
        sock.sendall(sent)
        assert sock.makefile("rb").read()[:12] == status


def test_a_client_that_stops_reading_slows_its_worker_and_is_dropped(rig):
    _, decode, front = rig.pair(limits={"client_seconds": 2, "between_tokens_seconds": 0.5})

    async def flood(call):
        call.begin()
        while call.written < 2**30:
            await call.send(chunk({"content": "x" * 10_000}))

    decode.behaviour = flood
    with front.open(chat(stream=True), receive_buffer=4096):
        wait_until(lambda: decode.served)
        wait_until(lambda: not decode.open, 60)
    assert decode.served[0].written < 2**26  # What the kernel's buffers hold.
    assert front.metric("requests_total", outcome="abandoned") == 1  # Not a worker's timeout.


def test_a_slow_reader_gets_every_byte(rig):
    _, decode, front = rig.pair()
    piece = chunk({"content": "x" * 10_000})
    events = [piece] * 2000 + [chunk({}, "stop"), b"data: [DONE]\n\n"]
    decode.behaviour = lambda call: call.stream(events)
    with front.http.stream("POST", CHAT, json=chat(stream=True)) as response:
        wait_until(lambda: any(e.paused for e in list(front.gateway._proxy.exchanges.values())))
        assert response.read() == b"".join(events)


def test_hundreds_of_streams_run_at_once_and_hold_their_load(rig):
    _, decode, front = rig.pair()
    decode.behaviour = lambda call: call.serve(3, "hang")
    socks = [front.open(chat(stream=True)) for _ in range(300)]
    wait_until(lambda: decode.open == 300, 60)
    probes = decode.probes
    wait_until(lambda: decode.probes > probes + 3)
    assert front.workers()["decode-0"]["inflight"] == 300
    for sock in socks:
        sock.close()
    assert front.post(chat()).status_code == 200
    front.assert_idle()


@pytest.mark.parametrize("sglang", [False, True])
def test_an_ended_request_is_freed_without_a_garbage_collection(rig, sglang):
    """A long stream reaches the oldest generation, which is seldom collected."""
    _, decode, front = rig.pair(sglang)
    decode.token_seconds = 0.005
    gc.collect()
    gc.disable()
    try:
        front.post()
        front.events(chat(n=2))
        front.events(chat(max_tokens=20))
        with front.open(chat(stream=True, max_tokens=5000)) as sock:
            read_until(sock, b"content", 10)
        decode.once(lambda call: call.serve(9))
        front.events(chat(max_tokens=20))
        wait_until(lambda: not any(type(it) is Transcript for it in gc.get_objects()), 10)
    finally:
        gc.enable()


def test_connections_to_workers_are_reused(rig):
    _, decode, front = rig.pair()
    for _ in range(30):
        front.events(chat())
    assert decode.connections < 10
