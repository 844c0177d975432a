"""vLLM's pull contract between emulated workers, whose answers depend on the KV that they get."""

import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from kvtransfer import KvDtype
from pdrouter.worker.emulated.language import encode, expected_answer
from tests.support.processes import MODEL, wait_until
from tests.worker.support import (
    HOLD,
    Worker,
    one_bit_flipped,
    text_of,
    through_proxy,
    uncached,
    with_params,
    workers,
    zeroed,
)

PROMPT = "The lease on the lighthouse ran out in the spring. " * 6
TOKENS = len(encode(PROMPT))
ANSWER = expected_answer(PROMPT, 8)
# With this lease, only a release can bring the count back to zero within a test.
INSTANT = ("--emulate", "instant", "--lease-seconds", 3600)


def request(**changes):
    return uncached({"prompt": PROMPT, "max_tokens": 8}) | changes


@pytest.fixture(scope="module")
def fleet():
    with workers((*INSTANT, "--role", "prefill"), (*INSTANT, "--role", "decode")) as fleet:
        yield fleet
        assert not any("Traceback" in worker.log for worker in fleet)


@pytest.fixture
def prefill(fleet):
    yield fleet[0]
    fleet[0].wait_idle()


@pytest.fixture
def decode(fleet):
    yield fleet[1]
    fleet[1].wait_idle()


@contextmanager
def busy_worker(profile, *flags):
    """A worker whose one slot is taken, and the socket that frees it on closing."""
    with (
        Worker("--emulate", profile, "--max-num-seqs", 1, *flags) as worker,
        worker.send({"prompt": "x", "max_tokens": 100_000}) as occupant,
    ):
        worker.wait_for("vllm:num_requests_running", 1)
        yield worker, occupant


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 32, 33, 9000])
def test_decode_computes_only_the_last_prompt_token(prefill, decode, length):
    prompt = " abc" * length
    computed, received = map(decode.prompt_tokens, ("local_compute", "external_kv_transfer"))
    reply = decode.answer(prefill.prefill(request(prompt=prompt)))
    assert text_of(reply) == expected_answer(prompt, 8)
    assert reply["kv_transfer_params"] is None
    assert decode.prompt_tokens("local_compute") - computed == 1
    assert decode.prompt_tokens("external_kv_transfer") - received == length - 1


def test_any_role_serves_any_leg(prefill, decode):
    assert text_of(prefill.answer(decode.prefill(request()))) == ANSWER
    assert text_of(prefill.answer(prefill.prefill(request()))) == ANSWER


def test_a_streamed_prefill_carries_the_handle_on_its_last_token(prefill, decode):
    body = request()
    *early, last = prefill.events(body | HOLD | {"max_tokens": 40})
    assert not any("kv_transfer_params" in event for event in early)
    events = decode.events(body | {"kv_transfer_params": last["kv_transfer_params"]})
    assert "".join(map(text_of, events)) == ANSWER


def test_the_prefills_token_ids_stand_in_for_messages_that_render_otherwise(prefill, decode):
    monday, tuesday = ([{"role": "user", "content": f"It is {day}."}] for day in ("Mon", "Tue"))
    body = uncached({"messages": monday, "max_tokens": 8})
    reply = prefill.answer(body | HOLD | {"return_token_ids": True, "max_tokens": 1})
    params = reply["kv_transfer_params"] | {"prompt_token_ids": reply["prompt_token_ids"]}
    received = decode.prompt_tokens("external_kv_transfer")
    split = decode.answer(body | {"messages": tuesday, "kv_transfer_params": params})
    assert text_of(split) == expected_answer(monday, 8)
    received = decode.prompt_tokens("external_kv_transfer") - received
    assert received == len(reply["prompt_token_ids"]) - 1


def test_blocks_that_decode_has_are_not_pulled(prefill, decode):
    first = request()
    decode.answer(prefill.prefill(first))
    moved = decode.metric("kvtransfer_bytes_total")
    reply = decode.answer(prefill.prefill(first))
    assert text_of(reply) == ANSWER
    assert decode.metric("kvtransfer_bytes_total") - moved == 2 * 16 * 8  # The last block.
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == TOKENS // 16 * 16


def test_decode_reports_the_cached_tokens_of_prefill(prefill, decode):
    body = request()
    decode.answer(body)
    assert decode.answer(prefill.prefill(body))["usage"]["prompt_tokens_details"] == {
        "cached_tokens": 0
    }


def test_one_handle_serves_n_choices(prefill, decode):
    body = prefill.prefill(request(n=3))
    assert prefill.metric("kvtransfer_leases") == 1
    assert [choice["text"] for choice in decode.answer(body)["choices"]] == [ANSWER] * 3


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"model": "nobody"}, 404, "does not exist"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"max_tokens": 10**6}, 400, "context length"),
        ({"tools": [{}]}, 400, "tools"),
        ({"prompt": [PROMPT, PROMPT]}, 400, "one prompt"),
        ({"prompt": PROMPT + "more"}, 500, "another prompt"),
        ({"prompt": PROMPT.replace("lease", "least")}, 500, "another prompt"),
        ({"prompt": PROMPT.replace("lease", "least"), "stream": True}, 500, "another prompt"),
        ({"cache_salt": "other"}, 500, "another prompt"),
    ],
)
def test_a_refused_request_releases_its_handle(prefill, decode, changes, status, cause):
    reply = decode.post(prefill.prefill(request()) | changes)
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]
    prefill.wait_idle()


def test_an_unknown_route_releases_its_handle(prefill, decode):
    assert decode.http.post("/v1/embeddings", json=prefill.prefill(request())).status_code == 404
    prefill.wait_idle()


def test_several_prompts_cannot_be_held(prefill):
    assert prefill.post(request(prompt=["a", "b"]) | HOLD).status_code == 400


@pytest.mark.parametrize(
    "changes",
    [
        {"remote_block_ids": []},
        {"remote_block_ids": [[]]},
        {"remote_block_ids": [[-1]]},
        {"remote_block_ids": [[0], []]},
        {"remote_block_ids": None},
        {"remote_port": 70_000},
        {"remote_port": "x"},
        {"remote_num_tokens": 0},
        {"remote_request_id": ""},
        {"do_remote_prefill": "yes"},
        {"remote_lease_seconds": None},
    ],
)
def test_a_malformed_handle_is_a_400(prefill, decode, changes):
    body = prefill.prefill(request())
    reply = decode.post(with_params(body, **changes))
    assert reply.status_code == 400
    assert "malformed" in reply.json()["error"]["message"]
    assert text_of(decode.answer(body)) == ANSWER


def test_a_handle_cannot_be_pointed_at_other_blocks(prefill, decode):
    mine, theirs = prefill.prefill(request()), prefill.prefill(request())
    blocks = theirs["kv_transfer_params"]["remote_block_ids"]
    assert decode.post(with_params(mine, remote_block_ids=blocks)).status_code == 500
    assert text_of(decode.answer(theirs)) == ANSWER


@pytest.mark.parametrize("stream", [False, True])
def test_a_handle_works_once(prefill, decode, stream):
    body = prefill.prefill(request())
    decode.answer(body)
    reply = decode.post(body | {"stream": stream})
    assert reply.status_code == 500
    assert "StaleHandle" in reply.json()["error"]["message"]


@pytest.fixture(scope="module")
def forgiving():
    with Worker(*INSTANT, "--kv-load-failure-policy", "recompute") as worker:
        yield worker


def test_an_expired_handle_fails_or_is_recomputed(decode, forgiving):
    recomputed = forgiving.metric("kvtransfer_recomputed_prompts_total")
    with Worker(*INSTANT, "--lease-seconds", 0.1) as prefill:
        body = prefill.prefill(request())
        prefill.wait_idle()
        assert prefill.metric("vllm:nixl_num_kv_expired_reqs_total") == 1
        assert "expired" in decode.post(body).json()["error"]["message"]
        assert text_of(forgiving.answer(body)) == ANSWER
        assert forgiving.metric("kvtransfer_recomputed_prompts_total") == recomputed + 1


def test_a_dead_prefill_workers_handle_fails_or_is_recomputed(decode, forgiving):
    with Worker(*INSTANT) as prefill:
        body = prefill.prefill(request())
        prefill.kill()
        failures = decode.metric("vllm:nixl_num_failed_transfers_total")
        assert "TransferFailed" in decode.post(body).json()["error"]["message"]
        assert text_of(forgiving.answer(body)) == ANSWER
    assert decode.metric("vllm:nixl_num_failed_transfers_total") == failures + 1


def test_wrong_kv_gives_wrong_text(prefill, decode):
    with through_proxy(prefill.prefill(request()), bytes) as body:
        assert text_of(decode.answer(body)) == ANSWER
    for tamper in (zeroed, one_bit_flipped):
        with through_proxy(prefill.prefill(request()), tamper, hidden=True) as body:
            assert text_of(decode.answer(body)) != ANSWER


@pytest.mark.parametrize("tamper", [zeroed, one_bit_flipped])
def test_damage_on_the_link_fails_or_is_recomputed(prefill, decode, forgiving, tamper):
    with through_proxy(prefill.prefill(request()), tamper) as body:
        assert "checksum" in decode.post(body).json()["error"]["message"]
    computed = forgiving.prompt_tokens("local_compute")
    with through_proxy(prefill.prefill(request()), tamper) as body:
        assert text_of(forgiving.answer(body)) == ANSWER
    assert forgiving.prompt_tokens("local_compute") - computed == TOKENS


def test_a_pull_leaves_cached_blocks_alone(prefill, decode):
    cached = request()
    decode.answer(cached)
    with through_proxy(
        prefill.prefill(cached | {"prompt": PROMPT * 2}), zeroed, hidden=True
    ) as body:
        decode.answer(body)
    again = decode.answer(cached)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert text_of(again) == ANSWER


def test_a_client_may_leave_during_the_pull(prefill, decode):
    reached, resume = threading.Event(), threading.Event()

    def stall(blocks):
        reached.set()
        resume.wait(60)
        return blocks

    with through_proxy(prefill.prefill(request()), stall) as body:
        with decode.send(body):
            assert reached.wait(60)
        decode.wait_idle()
        resume.set()


@pytest.mark.parametrize("dtype", KvDtype)
def test_other_formats_are_converted(decode, dtype):
    with Worker(*INSTANT, "--kv-dtype", dtype, "--block-size", 5, "--kv-layout", "nhd") as prefill:
        assert text_of(decode.answer(prefill.prefill(request()))) == ANSWER


def test_another_model_is_incompatible(decode):
    with Worker(*INSTANT, "--model", "other") as prefill:
        reply = decode.post(prefill.prefill(request()))
        assert reply.status_code == 500
        assert "IncompatibleKv" in reply.json()["error"]["message"]
        prefill.wait_idle()


def test_another_version_is_incompatible_though_its_format_is_the_same(prefill, decode):
    with Worker(*INSTANT, "--engine-version", "9.9") as new:
        assert new.http.get("/version").json() == {"version": "9.9"}
        assert new.metric("kvtransfer_format_info", model=f"emulated/{MODEL}") == 1
        assert text_of(new.answer(new.prefill(request()))) == ANSWER
        for sender, reader in (prefill, new), (new, decode):
            reply = reader.post(sender.prefill(request()))
            assert reply.status_code == 500
            assert "--engine-version" in reply.json()["error"]["message"]
        new.wait_idle()


def test_a_waiting_request_renews_its_lease(slow_profile):
    with (
        Worker(*INSTANT, "--lease-seconds", 3) as prefill,
        busy_worker(slow_profile) as (decode, occupant),
        ThreadPoolExecutor() as threads,
    ):
        reply = threads.submit(decode.answer, prefill.prefill(request()))
        decode.wait_for("vllm:num_requests_waiting", 1)
        prefill.prefill(request())  # A later lease, which nobody renews.
        prefill.wait_for("vllm:nixl_num_kv_expired_reqs_total", 1)
        occupant.close()
        assert text_of(reply.result()) == ANSWER
        assert decode.prompt_tokens("external_kv_transfer") == TOKENS - 1


def test_a_full_queue_and_a_leaving_client_release_their_handles(prefill, slow_profile):
    with busy_worker(slow_profile, "--max-num-queued-reqs", 1) as (decode, _):
        with decode.send(prefill.prefill(request())):
            decode.wait_for("vllm:num_requests_waiting", 1)
            assert decode.post(prefill.prefill(request())).status_code == 503
            assert decode.post(prefill.prefill(request(n=2))).status_code == 400
            prefill.wait_for("kvtransfer_leases", 1)
        prefill.wait_idle()


def test_shutting_down_releases_waiting_handles(prefill, slow_profile):
    with busy_worker(slow_profile) as (decode, _), decode.send(prefill.prefill(request())) as sock:
        decode.wait_for("vllm:num_requests_waiting", 1)
        decode.stop()
        assert sock.recv(100).startswith(b"HTTP/1.1 503")
        prefill.wait_idle()


def test_two_full_workers_do_not_wait_for_each_other_forever():
    small = (*INSTANT, "--kv-blocks", TOKENS // 16 + 2, "--lease-seconds", 3)
    with workers(small, small) as (left, right), ThreadPoolExecutor() as threads:
        to_right, to_left = left.prefill(request()), right.prefill(request())
        replies = [threads.submit(right.post, to_right), threads.submit(left.post, to_left)]
        assert [text_of(reply.result().json()) for reply in replies] == [ANSWER] * 2


def half_close(sock, delay):
    """Cancels as the gateway does. Returns the reply's body, if it was already on its way."""
    with sock:
        time.sleep(delay)
        sock.shutdown(socket.SHUT_WR)
        return sock.makefile("rb").read().partition(b"\r\n\r\n")[2]


def test_a_cancelled_prefill_leaves_a_lease_only_if_its_reply_arrived(prefill, decode):
    rng, bodies = random.Random(1), []
    for _ in range(300):
        body = request(max_tokens=1)
        if reply := half_close(prefill.send(body | HOLD), rng.choice([0, rng.uniform(0, 0.003)])):
            bodies.append(body | {"kv_transfer_params": json.loads(reply)["kv_transfer_params"]})
    prefill.wait_for("vllm:num_requests_running", 0)
    assert prefill.metric("kvtransfer_leases") == len(bodies)
    for body in bodies:
        decode.answer(body)


def test_a_decode_abandoned_at_any_point_releases_its_handle(prefill, decode):
    rng = random.Random(2)
    for _ in range(200):
        body = prefill.prefill(request(stream=False)) | {"stream": rng.random() < 0.5}
        half_close(decode.send(body), rng.choice([0, rng.uniform(0, 0.004)]))
    wait_until(lambda: prefill.metric("kvtransfer_leases") == 0)
