"""Balancing, KV formats, and changes to a running fleet."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import pytest
from msgspec import to_builtins

from pdrouter.config.settings import DeclaredKv, PoolSettings, WorkerEntry
from tests.gateway.proxy.test_failures import hang
from tests.support.processes import Server, wait_until
from tests.support.rig import CHAT, answer, chat, pool, read_until

ADMIN = {"authorization": "Bearer root"}


def vllm_metrics(started=1, waiting=0, cache_dtype="auto", block_size=16, hits=0, queries=0):
    return (
        f"process_start_time_seconds {started}\n"
        'vllm:num_requests_running{engine="0"} 0\n'
        f'vllm:num_requests_waiting{{engine="0"}} {waiting}\n'
        f'vllm:prefix_cache_hits_total{{engine="0"}} {hits}\n'
        f'vllm:prefix_cache_queries_total{{engine="0"}} {queries}\n'
        f'vllm:cache_config_info{{block_size="{block_size}",cache_dtype="{cache_dtype}"}} 1\n'
    )


def talk(number, system=""):
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": f"{number} " * 50},
    ]
    return chat(messages=messages)


@pytest.mark.parametrize(("count", "system", "lead"), [(12, "", 1), (60, "word " * 3000, 9)])
def test_a_burst_is_spread_over_slow_prefill_workers(rig, count, system, lead):
    prefills = [rig.engine() for _ in range(3)]
    front = rig.gateway(pool("prefill", *prefills), pool("decode", rig.engine()))
    front.post(talk("warm", system))
    for engine in prefills:
        engine.behaviour = hang
    socks = [front.open(talk(number, system)) for number in range(count)]
    wait_until(lambda: sum(engine.open for engine in prefills) == count)
    loads = [engine.open for engine in prefills]
    assert max(loads) - min(loads) <= lead
    for sock in socks:
        sock.close()


def test_other_gateways_load_is_seen_through_the_workers_metrics(rig):
    loaded, idle = rig.engine(), rig.engine()
    loaded.metrics = vllm_metrics(waiting=20)
    front = rig.gateway(pool("both", loaded, idle))
    assert {front.post(talk(n)).headers["x-pdrouter-decode"] for n in range(6)} == {"both-1"}


def test_a_restarted_worker_gets_no_credit_for_its_old_cache(rig):
    engine = rig.engine()
    engine.metrics = vllm_metrics(started=1)
    front = rig.gateway(pool("both", engine))
    front.post(talk(1))
    assert front.metric("worker_prefix_marks") > 0
    engine.metrics = vllm_metrics(started=2)
    wait_until(lambda: front.metric("worker_prefix_marks") == 0)


def test_the_hit_rate_comes_from_the_workers_counters(rig):
    engine = rig.engine()
    engine.metrics = vllm_metrics(hits=30, queries=120)
    assert rig.gateway(pool("both", engine)).workers()["both-0"]["cache_hit_rate"] == 0.25


@pytest.mark.parametrize(
    ("theirs", "ours", "placement"),
    [
        ({"cache_dtype": "fp8"}, {"cache_dtype": "fp8"}, "split"),
        ({"cache_dtype": "bfloat16"}, {"cache_dtype": "fp8"}, "whole"),
        ({"cache_dtype": "auto"}, {"cache_dtype": "fp8"}, "whole"),
        ({"block_size": 16}, {"block_size": 64}, "split"),
        ({"block_size": 64}, {"block_size": 16}, "whole"),
    ],
)
def test_vllm_workers_pair_only_if_their_metrics_agree(rig, theirs, ours, placement):
    prefill, decode = rig.engine(), rig.engine()
    prefill.metrics, decode.metrics = vllm_metrics(**theirs), vllm_metrics(**ours)
    front = rig.gateway(pool("prefill", prefill), pool("decode", decode))
    assert front.post().headers["x-pdrouter-placement"] == placement


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (DeclaredKv(dtype="fp8_e4m3fn"), DeclaredKv(dtype="fp8_e4m3fnuz")),
        (DeclaredKv(scales="march"), DeclaredKv(scales="april")),
    ],
)
def test_in_a_half_finished_rollout_like_pairs_with_like(rig, old, new):
    pools = [
        pool(role, rig.engine(), name=f"{age}-{role}", kv=kv)
        for role in ("prefill", "decode")
        for age, kv in (("old", old), ("new", new))
    ]
    front = rig.gateway(*pools)
    heads = [front.post(talk(number)).headers for number in range(30)]
    pairs = Counter((head["x-pdrouter-prefill"], head["x-pdrouter-decode"]) for head in heads)
    assert pairs.keys() == {("old-prefill-0", "old-decode-0"), ("new-prefill-0", "new-decode-0")}


def test_with_no_valid_pair_and_no_whole_worker_the_error_says_why(rig):
    prefill = pool("prefill", rig.engine(sglang_role="prefill"), kv=DeclaredKv(dtype="bfloat16"))
    decode = pool("decode", rig.engine(sglang_role="decode"), kv=DeclaredKv(dtype="fp8_e4m3fn"))
    response = rig.gateway(prefill, decode).post()
    assert (response.status_code, response.json()["error"]["code"]) == (503, "kv_mismatch")


def test_a_workers_name_stays_text_in_headers(rig):
    front = rig.gateway(PoolSettings("p", [WorkerEntry(rig.engine().url, name="<b>ż: 1")]))
    assert front.post().headers["x-pdrouter-decode"] == "%3Cb%3E%C5%BC%3A%201"


def test_a_worker_is_added_drained_and_given_another_role(rig):
    *_, front = rig.pair(admin_key="root")
    numbers = iter(range(10**6))

    def change(name="extra", **fields):
        assert front.http.patch(f"/admin/workers/{name}", json=fields, headers=ADMIN).is_success

    def used(role):
        bodies = [talk(number, f"{number}") for number in islice(numbers, 4)]  # No cache attracts.
        return {front.post(body).headers.get(f"x-pdrouter-{role}") for body in bodies}

    new = {"pool": "decode", "url": rig.engine().url, "name": "extra"}
    assert front.http.post("/admin/workers", json=new, headers=ADMIN).status_code == 201
    wait_until(lambda: used("decode") == {"decode-0", "extra"})  # Once its pair is proven.
    change(draining=True)
    assert (used("decode"), front.workers()["extra"]["state"]) == ({"decode-0"}, "draining")
    change(draining=False, role="prefill")
    change("prefill-0", draining=True)
    wait_until(lambda: (used("prefill"), used("decode")) == ({"extra"}, {"decode-0"}))


def test_a_removed_worker_finishes_its_streams_and_never_comes_back(rig):
    leaving, staying = rig.engine(), rig.engine()
    front = rig.gateway(pool("both", leaving, staying), admin_key="root")
    leaving.token_seconds = 0.1
    with front.open(chat(stream=True, max_tokens=10)) as sock:
        read_until(sock, b"content")
        assert front.http.delete("/admin/workers/both-0", headers=ADMIN).status_code == 202
        assert front.post().headers["x-pdrouter-decode"] == "both-1"
        assert answer(10)[-4:].encode() in read_until(sock, b"[DONE]")
    wait_until(lambda: front.workers().keys() == {"both-1"})
    assert "both-0" not in front.http.get("/metrics").text
    assert front.metric("streams_continued_total") == 0


@pytest.mark.parametrize("role", ["both", "decode"], ids=["whole", "sglang-must-split"])
def test_no_request_fails_while_reloads_replace_and_rename_the_only_worker(rig, tmp_path, role):
    sglang_role, engine_name, others = None, "vllm", []
    if role == "decode":
        sglang_role, engine_name = role, "sglang"
        others = [to_builtins(pool("prefill", rig.engine(sglang_role="prefill")))]
    old, new = (rig.engine(sglang_role=sglang_role) for _ in range(2))
    fleet, done, replies = tmp_path / "fleet.yaml", threading.Event(), []

    def write(name, engine):
        workers = [{"name": name, "url": engine.url}]
        pools = [{"name": "all", "role": role, "engine": engine_name, "workers": workers}, *others]
        fleet.write_text(json.dumps({"version": 1, "pools": pools}))

    def send(url):
        with httpx.Client(base_url=url, timeout=60) as http:
            while not done.is_set():
                reply = http.post(CHAT, json=chat())
                replies.append((reply.status_code, reply.headers.get("x-pdrouter-decode")))

    write("a", old)
    serve = ("serve", "--config", fleet, "--admin-key", "root")
    with Server(*serve) as server, ThreadPoolExecutor() as threads:
        senders = [threads.submit(send, server.url) for _ in range(4)]
        try:
            wait_until(lambda: replies)
            for name, engine in zip("bcde", (new, new, old, old), strict=True):
                write(name, engine)
                httpx.post(f"{server.url}/admin/reload", headers=ADMIN).raise_for_status()
                wait_until(lambda name=name: (200, name) in replies)
        finally:
            done.set()
    assert [sender.exception() for sender in senders] == [None] * 4
    assert {status for status, _ in replies} == {200}


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/workers", {"pool": "nope", "url": "127.0.0.1:1"}, 400, "the pools are"),
        ("POST", "/workers", {"pool": "decode", "url": "ftp://x"}, 400, "not a worker's URL"),
        ("POST", "/workers", {"pool": "decode"}, 400, "url"),
        ("PATCH", "/workers/decode-0", {"role": "chef"}, 400, "chef"),
        ("PATCH", "/workers/nope", {"draining": True}, 404, "nope"),
        ("DELETE", "/workers/nope", None, 404, "nope"),
        ("POST", "/reload", None, 400, "--config"),
    ],
)
def test_a_bad_change_is_refused_with_its_cause(rig, method, path, body, status, cause):
    *_, front = rig.pair(admin_key="root")
    response = front.http.request(method, f"/admin{path}", json=body, headers=ADMIN)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert len(front.workers()) == 2


def test_the_stages_add_up_to_the_time_to_first_token(rig):
    *_, front = rig.pair()
    front.events(chat())
    wait_until(lambda: front.metric("ttft_stage_seconds_count") == 5)
    total = front.metric("time_to_first_token_seconds_sum")
    assert front.metric("ttft_stage_seconds_sum") == pytest.approx(total)


def test_two_gateways_share_nothing(rig):
    engine = rig.engine()
    first, second = (rig.gateway(pool("both", engine)) for _ in range(2))
    first.post()
    second.post()
    second.post()
    assert (first.metric("legs_total"), second.metric("legs_total")) == (1, 2)


def test_a_request_for_a_new_adapter_has_the_models_listed_again(rig, monkeypatch):
    monkeypatch.setattr("pdrouter.gateway.fleet.health.PROBES_PER_MODEL_LIST", 10**6)
    engine = rig.engine()
    front = rig.gateway(pool("both", engine))
    engine.models = ("m", "adapter")
    assert front.post(chat(model="adapter")).status_code == 404
    wait_until(lambda: front.workers()["both-0"]["models"] == ["adapter", "m"])
