"""Failing workers and leaving clients."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.mock_engine import chunk, sse
from tests.support.processes import wait_until
from tests.support.rig import answer, chat, events_in, pool, read_until, text_in


def hang(call):
    return asyncio.Event().wait()


def failing(status):
    return lambda call: call.error(status, "No, says 10.1.2.3:8000.")


def content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sglang", [False, True])
@pytest.mark.parametrize("stuck_in", ["prefill", "decode"])
def test_a_client_that_leaves_stops_both_legs(rig, stream, sglang, stuck_in):
    prefill, decode, front = rig.pair(sglang, cors_origins=["*"])
    stuck = prefill if stuck_in == "prefill" else decode
    stuck.behaviour = hang
    with front.open(chat(stream=stream)):
        wait_until(lambda: stuck.open)
    wait_until(lambda: prefill.open == decode.open == 0)
    front.assert_idle()
    assert front.metric("requests_total", outcome="abandoned") == 1


def test_a_client_that_leaves_mid_stream_stops_the_decode(rig):
    _, decode, front = rig.pair()
    decode.token_seconds = 0.5
    with front.open(chat(stream=True, max_tokens=500)) as sock:
        read_until(sock, b"content")
    wait_until(lambda: decode.open == 0)
    front.assert_idle()


def test_a_handle_that_crosses_the_cancellation_is_released(rig):
    prefill, decode, front = rig.pair()

    async def answer_as_the_gateway_hangs_up(call):
        close = call.writer.close
        call.writer.close = lambda: (call._prefill(), close())
        await hang(call)

    prefill.behaviour = answer_as_the_gateway_hangs_up
    with front.open(chat()):
        wait_until(lambda: prefill.open)
    wait_until(lambda: front.metric("kv_unclaimed_total", result="released") == 1)
    assert not decode.served
    front.assert_idle()


def test_a_hold_that_cannot_be_released_is_counted(rig):
    _, decode, front = rig.pair(sglang=True)
    decode.behaviour = hang
    with front.open(chat()):
        wait_until(lambda: front.metric("kv_handles") == 1)
    wait_until(lambda: front.metric("kv_unclaimed_total", result="held") == 1)


@pytest.mark.parametrize("status", [400, 500, 503])
def test_a_decode_that_refuses_strands_no_blocks(rig, status):
    _, decode, front = rig.pair()
    decode.behaviour = failing(status)
    statuses = {front.post().status_code for _ in range(50)}
    assert statuses == {400 if status == 400 else 200}
    front.assert_idle()


def test_a_retried_decode_gets_a_new_handle(rig):
    prefill, first, second = rig.engine(), rig.engine(), rig.engine()
    front = rig.gateway(pool("prefill", prefill), pool("decode", first, second))
    first.behaviour = failing(503)
    assert content(front.post()) == answer()
    assert first.served[0].handoff != second.served[0].handoff
    assert len(prefill.served) == 2
    front.assert_idle()


def test_a_handle_that_may_have_outlived_its_lease_is_not_used(rig):
    prefill, decode = rig.engine(), rig.engine()
    front = rig.gateway(pool("prefill", prefill, lease_seconds=1.5), pool("decode", decode))

    def answer_then_pause_the_gateway(call):
        call._prefill()
        time.sleep(1.6)  # The mock shares the gateway's event loop.
        rig.link.leases.clear()

    prefill.once(answer_then_pause_the_gateway)
    assert content(front.post()) == answer()
    assert (len(prefill.served), len(decode.served)) == (2, 1)
    front.assert_idle()


@pytest.mark.parametrize("blocks", [None, [], [[]]])
def test_a_handle_with_no_blocks_is_never_forwarded(rig, blocks):
    prefill, decode, front = rig.pair()
    address = dict.fromkeys(("remote_engine_id", "remote_request_id", "remote_host"), "x")
    params = address | {"do_remote_prefill": True, "remote_port": 1, "remote_block_ids": blocks}
    prefill.behaviour = lambda call: call.reply(200, {"kv_transfer_params": params})
    response = front.post()
    assert (content(response), response.headers["x-pdrouter-placement"]) == (answer(), "whole")
    assert not any(call.handoff for call in decode.calls)
    assert front.metric("leg_faults_total", fault="no_handoff") == 1


def test_a_failed_sglang_prefill_cancels_its_decode(rig):
    prefill, decode, front = rig.pair(sglang=True)
    prefill.behaviour = failing(500)
    assert front.post().status_code == 502
    wait_until(lambda: decode.open == 0)
    front.assert_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_clients_mistake_comes_back_as_it_was_and_hurts_no_worker(rig, stream):
    prefill, decode, front = rig.pair()
    prefill.behaviour = lambda call: call.reply(400, b"prompt too long", "text/plain")
    for _ in range(30):
        response = front.post(chat(stream=stream))
        assert (response.status_code, response.text) == (400, "prompt too long")
        assert response.headers["content-type"] == "text/plain"
    assert (len(prefill.calls), len(decode.calls)) == (30, 0)
    assert front.metric("worker_breaker_open") == 0


def test_an_error_event_before_any_output_becomes_a_status(rig):
    _, decode, front = rig.pair()
    error = sse({"error": {"message": "Bad grammar.", "code": 400}})
    decode.behaviour = lambda call: call.stream([chunk({"role": "assistant"}), error])
    response = front.post(chat(stream=True))
    assert (response.status_code, response.json()["error"]["message"]) == (400, "Bad grammar.")


@pytest.mark.parametrize(
    ("behaviour", "status"),
    [
        pytest.param(failing(500), 502, id="500"),
        pytest.param(failing(503), 503, id="busy"),
        pytest.param(failing(429), 429, id="rate-limited"),
        pytest.param(failing(302), 502, id="redirect"),
        pytest.param(lambda call: call.reply(200, b""), 502, id="empty-200"),
        pytest.param(lambda call: call.reply(200, b'{"choices": ['), 502, id="cut-json"),
        pytest.param(lambda call: call.writer.write(b"nonsense\r\n\r\n"), 502, id="not-http"),
        pytest.param(lambda call: call.cut("reset"), 502, id="reset"),
        pytest.param(hang, 504, id="hang"),
    ],
)
def test_a_failure_is_never_a_200(rig, behaviour, status):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine), limits={"unstreamed_seconds": 0.6, "retries": 1})
    engine.behaviour = behaviour
    response = front.post()
    assert response.status_code == status
    assert "both-0" in response.json()["error"]["message"]
    assert "10.1.2.3" not in response.text
    assert ("retry-after" in response.headers) == (status in (429, 503))
    front.assert_idle()


@pytest.mark.parametrize("slow", ["prefill", "decode"])
def test_a_late_first_token_moves_the_request(rig, slow):
    prefill, decode, front = rig.pair(limits={"first_token_seconds": 1})
    (prefill if slow == "prefill" else decode).once(hang)
    assert text_in(front.events(chat())) == answer()
    assert front.metric("leg_faults_total", worker=f"{slow}-0", fault="timeout") == 1
    front.assert_idle()


@pytest.mark.parametrize("gone", ["prefill", "decode"])
@pytest.mark.parametrize("placement", ["auto", "split"])
def test_with_one_role_gone_the_other_serves_whole(rig, gone, placement):
    prefill, decode, front = rig.pair(placement=placement, limits={"probe_interval_seconds": 600})
    rig.run((prefill if gone == "prefill" else decode).kill())
    response = front.post()
    assert (content(response), response.headers["x-pdrouter-placement"]) == (answer(), "whole")
    assert front.workers()[f"{gone}-0"]["state"] == "down"  # With no probe to say so.
    assert front.http.get("/ready").status_code == 200


def test_sglang_is_not_ready_until_both_roles_are(rig):
    prefill, decode = rig.engine(sglang_role="prefill"), rig.engine(sglang_role="decode")
    prefill.health = 503
    front = rig.gateway(pool("prefill", prefill), pool("decode", decode))
    assert [front.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    response = front.post()
    assert (response.status_code, response.json()["error"]["code"]) == (503, "no_worker")
    assert not decode.calls
    prefill.health = 200
    front.wait_state("prefill-0", "healthy")
    assert content(front.post()) == answer()


def test_a_worker_that_fails_its_requests_is_passed_over(rig):
    bad, good = rig.engine(), rig.engine()
    front = rig.gateway(pool("both", bad, good), policy="round-robin")
    bad.behaviour = failing(500)
    assert all(content(front.post()) == answer() for _ in range(30))
    assert front.workers()["both-0"]["breaker_open"]
    assert len(bad.served) < 10


def test_a_worker_that_was_busy_is_used_again(rig):
    busy, other = rig.engine(), rig.engine()
    front = rig.gateway(pool("both", busy, other), policy="round-robin")
    usual, busy.behaviour = busy.behaviour, failing(429)
    wait_until(lambda: content(front.post()) and len(busy.served) > 6)
    assert not front.workers()["both-0"]["breaker_open"]
    busy.behaviour = usual
    wait_until(lambda: front.post().headers["x-pdrouter-decode"] == "both-0")


def test_a_worker_whose_streams_move_is_busy_and_not_dead(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine), limits={"probe_timeout_seconds": 0.3})
    engine.token_seconds = 0.01
    with front.open(chat(stream=True, max_tokens=6000)) as sock:
        read_until(sock, b"content")
        engine.health, probes = None, engine.probes
        wait_until(lambda: engine.probes > probes + 4)
        worker = front.workers()["both-0"]
        assert (worker["state"], worker["inflight"]) == ("healthy", 1)
    front.wait_state("both-0", "down")
    engine.health = 200
    front.wait_state("both-0", "healthy")


def test_the_streams_of_a_frozen_worker_move_without_waiting_for_their_limit(rig):
    frozen, other = rig.engine(), rig.engine()
    limits = {"probe_timeout_seconds": 0.5, "between_tokens_seconds": 600}
    front = rig.gateway(pool("both", frozen, other), limits=limits, policy="round-robin")
    frozen.behaviour = lambda call: call.serve(3, "hang")
    with ThreadPoolExecutor(20) as threads:
        streams = [threads.submit(front.events, chat()) for _ in range(20)]
        wait_until(lambda: frozen.open == 10)
        frozen.health = None
        assert {text_in(stream.result()) for stream in streams} == {answer()}
    front.assert_idle()


def test_connections_that_the_network_lost_are_given_up_when_new_ones_work(rig):
    engine = rig.engine()
    limits = {"probe_timeout_seconds": 1, "between_tokens_seconds": 600}
    front = rig.gateway(pool("both", engine), limits=limits)
    engine.once(lambda call: call.serve(3, "hang"))
    with front.open(chat(stream=True)) as sock:
        read_until(sock, b"content")
        engine.health, probes = None, engine.probes
        wait_until(lambda: engine.probes > probes)
        engine.health = 200
        assert b"error" not in read_until(sock, b"[DONE]")


def test_connections_that_a_worker_closes_when_idle_fail_no_request(rig):
    prefill, decode, front = rig.pair()
    prefill.idle_seconds = decode.idle_seconds = 0.02
    for pause in range(40):
        assert content(front.post()) == answer()
        time.sleep(0.012 + pause / 4000)


def test_every_kind_of_ending_leaves_every_count_at_zero(rig):
    engines = [rig.engine() for _ in range(4)]
    pools = pool("prefill", *engines[:2]), pool("decode", *engines[2:])
    front = rig.gateway(*pools, limits={"first_token_seconds": 1, "between_tokens_seconds": 1})
    rng = random.Random(7)
    troubles = [failing(400), failing(500), failing(503), hang, lambda call: call.cut("reset")]
    troubles += [lambda call: call.serve(4)] * 2 + [lambda call: call.serve()] * 20
    for engine in engines:
        engine.token_seconds = 0.002
        engine.behaviour = lambda call: rng.choice(troubles)(call)

    def client(number):
        if number % 3 == 0:
            with front.open(chat(stream=True)):
                time.sleep(number % 20 / 1000)
            return None
        response = front.post(chat(stream=True))
        events = events_in(response.text)
        return text_in(events) if events[-1:] == ["[DONE]"] else None

    with ThreadPoolExecutor(25) as threads:
        assert set(threads.map(client, range(150))) == {answer(), None}
    front.assert_idle()
