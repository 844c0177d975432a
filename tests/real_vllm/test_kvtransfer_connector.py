"""Two real vLLM servers with different block sizes hand a bf16 cache off as FP8."""

import json
import secrets
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.engines import calls
from tests.real_vllm import servers
from tests.real_vllm.pair import Pair
from tests.support.processes import PDROUTER, wait_until

PREFILL_BLOCK, DECODE_BLOCK = 64, 32
LEASE_SECONDS = 25  # More than `Pair.moving` waits, so it tells a release from an expiry.
# The model has 30 layers, each with K and V of 3 heads of 64.
BF16_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 2
# In nats, over the whole answer's five likeliest tokens at each position.
MEAN_TOLERANCE, WORST_TOLERANCE = 0.25, 1.0
# With AMX, vLLM stores bfloat16 in tiles that the connector refuses.
DTYPE = "float16" if "amx_tile" in Path("/proc/cpuinfo").read_text() else "bfloat16"

FILLER = "The sky is blue and the grass is green. " * 7
PROMPTS = [
    f"The password is walrus. {FILLER}As I said, the password is",
    "The capital of Italy is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
    "Water boils at 100 degrees Celsius at sea level. On a high mountain the air is thinner, so "
    "the pressure is lower, and a climber who makes tea there finds that water boils at a",
]
SHORT = PROMPTS[1]


@pytest.fixture(scope="module")
def pair(packages):
    def server(role, block_size, **options):
        options |= {"wire_pool_tokens": 2048, "kv_lease_duration": LEASE_SECONDS}
        return servers.generating(
            role,
            *("--dtype", DTYPE, "--block-size", block_size),
            connector="KvTransferConnector",
            env={"PYTHONPATH": str(packages)},
            kv_connector_module_path="kvtransfer.vllm.connector",
            kv_connector_extra_config={"transport": "ucx", "stall_seconds": 60, **options},
        )

    with servers.running(
        server("kv_producer", PREFILL_BLOCK, wire_dtype="fp8_e4m3fn"),
        server("kv_consumer", DECODE_BLOCK),
    ) as started:
        yield Pair(*started)


@pytest.fixture(scope="module")
def gateway(pair):
    with calls.gateway(*pair.flags, "--placement", "split") as server:
        yield server


def post(server, prompt, **fields):
    body = {**calls.GREEDY, "prompt": prompt, "max_tokens": 1, **fields}
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=calls.TIMEOUT)


def prefill(pair, prompt=SHORT):
    reply = post(pair.prefill, prompt, kv_transfer_params={"do_remote_decode": True})
    return reply.json()["kv_transfer_params"]


def assert_refused(pair, handle, reason, prompt=SHORT, **fields):
    logged = len(pair.decode.log)
    assert post(pair.decode, prompt, kv_transfer_params=handle, **fields).status_code == 500
    assert reason in pair.decode.log[logged:]


def assert_freed(pair):
    wait_until(pair.is_idle, LEASE_SECONDS - 5, "every KV block to be freed")


def bytes_moved(pair):
    return pair.decode.metric("vllm:nixl_bytes_transferred_sum")


def differences(split, whole):
    """Of log-probabilities, for as long as both answers follow the same tokens."""
    for index, likeliest in enumerate(whole["top_logprobs"]):
        found = split["top_logprobs"][index]
        for token in sorted(likeliest, key=likeliest.get)[-5:]:
            yield abs(found.get(token, -100) - likeliest[token])
        if split["tokens"][index] != whole["tokens"][index]:
            return


# First, because stock NIXL frees nothing on an idle decode server's first contact.
def test_a_refused_request_releases_its_handle(pair):
    with pair.moving(0):
        handle = prefill(pair)
        wait_until(lambda: not pair.is_idle(), what="the blocks to show as held")
        assert post(pair.decode, "x", model="nobody", kv_transfer_params=handle).status_code == 404
    assert_refused(pair, handle, "StaleHandle")


def test_fp8_is_half_the_bytes_and_keeps_the_logprobs(pair, gateway):
    def answer(server, prompt):
        # A fresh salt, so that neither answer comes from a cache that the other filled.
        fields = {"logprobs": 20, "max_tokens": 4, "cache_salt": secrets.token_hex()}
        return post(server, prompt, **fields).raise_for_status()

    size, tokens = bytes_moved(pair), pair.received_tokens()
    with ThreadPoolExecutor() as threads:
        whole = [reply.json() for reply in threads.map(answer, [pair.decode] * 4, PROMPTS)]
        with pair.moving(len(PROMPTS)):
            replies = list(threads.map(answer, [gateway] * 4, PROMPTS))
    assert {reply.headers["x-pdrouter-placement"] for reply in replies} == {"split"}
    split = [reply.json() for reply in replies]

    lengths = [answer["usage"]["prompt_tokens"] - 1 for answer in split]  # But for the last.
    assert max(lengths) > PREFILL_BLOCK
    assert pair.received_tokens() - tokens == sum(lengths)
    blocks = sum(-(-length // PREFILL_BLOCK) for length in lengths)
    assert bytes_moved(pair) - size == blocks * PREFILL_BLOCK * BF16_BYTES_PER_TOKEN / 2

    gaps = [
        gap
        for ours, theirs in zip(split, whole, strict=True)
        for gap in differences(ours["choices"][0]["logprobs"], theirs["choices"][0]["logprobs"])
    ]
    print(f"{len(gaps)} log-probabilities: mean {statistics.mean(gaps):.3f}, worst {max(gaps):.3f}")
    assert 0 < statistics.mean(gaps) <= MEAN_TOLERANCE
    assert max(gaps) <= WORST_TOLERANCE
    assert "walrus" in split[0]["choices"][0]["text"]


def test_blocks_that_the_decode_server_holds_are_not_sent(pair, gateway):
    sizes = []
    for _ in range(2):
        before = bytes_moved(pair)
        with pair.moving(1):
            reply = post(gateway, PROMPTS[0], max_tokens=3)
        assert "walrus" in reply.json()["choices"][0]["text"]
        sizes.append((bytes_moved(pair) - before) / (PREFILL_BLOCK * BF16_BYTES_PER_TOKEN / 2))
    assert sizes == [2, 1]


def test_both_servers_say_that_they_convert(pair):
    wanted = {"converts": "true", "model": calls.MODEL, "layers": "30"}
    name = "kvtransfer_format_info"
    sent = {"block_size": "64", "dtype": "fp8_e4m3fn", "rounds": "true"}
    assert pair.prefill.metric(name, **wanted, **sent) == 1
    assert pair.decode.metric(name, **wanted, block_size="32") == 1


def test_the_doctor_sees_kv_move_and_raises_no_alarm(pair):
    command = [*PDROUTER, "doctor", *pair.flags, "--json"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    (found,) = json.loads(run.stdout)["pairs"]
    print(found)
    assert (run.returncode, found["verdict"], found["probed"]) == (0, "ok", True)
    assert found["timing"]
    assert_freed(pair)


def test_a_client_that_leaves_during_decode_frees_every_block(pair, gateway):
    body = {**calls.GREEDY, "prompt": SHORT, "max_tokens": 1500, "ignore_eos": True, "stream": True}
    url = f"{gateway.url}/v1/completions"
    with pair.moving(1), httpx.stream("POST", url, json=body, timeout=calls.TIMEOUT) as reply:
        assert next(reply.iter_lines()).startswith("data: ")


def test_a_handle_works_once(pair):
    handle = prefill(pair)
    with pair.moving(1):
        assert post(pair.decode, SHORT, kv_transfer_params=handle).status_code == 200
    assert_refused(pair, handle, "StaleHandle")


@pytest.mark.parametrize(
    "fields",
    [{"prompt": "The capital of Spain is"}, {"cache_salt": "another tenant"}],
    ids=["tokens", "salt"],
)
def test_a_handle_for_another_prompt_is_refused_and_freed(pair, fields):
    assert_refused(pair, prefill(pair), "another prompt", **fields)
    assert_freed(pair)


def test_malformed_handles_are_refused_and_an_idle_server_expires_the_lease(pair):
    def expired():
        return pair.prefill.metric("vllm:nixl_num_kv_expired_reqs_total")

    before, handle = expired(), prefill(pair)
    for change, reason in [
        ({"remote_block_ids": []}, "malformed"),
        ({"remote_block_ids": [[]]}, "block count"),
        ({"remote_block_ids": [[-1]]}, "block id"),
        ({"remote_port": "5600"}, "malformed"),
        ({"remote_request_id": "guessed"}, "StaleHandle"),
        ({"remote_engine_id": "an-earlier-start"}, "restarted"),
    ]:
        assert_refused(pair, handle | change, reason)
    assert_refused(pair, {"do_remote_prefill": True}, "same connector")

    wait_until(lambda: expired() == before + 1, LEASE_SECONDS + 60, "the lease to expire")
    assert_freed(pair)
    assert_refused(pair, handle, "StaleHandle")


def test_after_all_that_the_pair_still_streams_a_chat(pair, gateway):
    with calls.connect(gateway.url) as clients, pair.moving(1):
        answer = calls.chat(clients, max_tokens=8, **calls.STREAM)
    assert "Paris" in answer["choices"][0]["text"]
