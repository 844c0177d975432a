"""What each tenant is billed, and what it is told at its limits."""

import asyncio
import json
import logging

import pytest
from msgspec.structs import replace

from pdrouter.config.settings import TenantLimits
from pdrouter.engines.base import Api
from pdrouter.gateway.protocol.usage import Counts, Usage, counts_in, prompt_tokens_in
from pdrouter.gateway.telemetry import log, usage
from pdrouter.gateway.telemetry.usage import Ledger
from pdrouter.logs import ACCESS_LOGGER
from pdrouter.worker.emulated import language
from tests.gateway.proxy.relayed import HEAD, Relayed, framed
from tests.gateway.replicas.support import Gate, finish
from tests.gateway.tenants.support import key, tenant
from tests.support.mock_engine import chunk, sse
from tests.support.processes import wait_until
from tests.support.rig import MESSAGES, chat, events_in, pool, read_until

TEAMS = {"tenants": [tenant("a"), tenant("b")], "admin_key": "root"}
PROMPT = len(language.encode(language.chat_prompt(MESSAGES)))
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens", "estimated")


def counts(row):
    return tuple(row[name] for name in COUNTS)


@pytest.mark.parametrize(
    ("told", "read"),
    [
        ({"prompt_tokens": 9, "completion_tokens": 2}, (9, None, 2)),
        ({"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}, (9, 4, None)),
        ({"input_tokens": 9, "input_tokens_details": {"cached_tokens": 4}}, (9, 4, None)),
        (
            {"input_tokens": 2, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 3},
            (9, 4, None),
        ),
        ({"output_tokens": 2}, (None, None, 2)),
        ({"total_tokens": 9}, (9, None, None)),
        ({"tokens": {"input_tokens": 9.0, "output_tokens": 2.0}}, (9, None, 2)),
        ({"prompt_tokens": -1, "completion_tokens": float("nan")}, (None, None, None)),
        ([], (None, None, None)),
    ],
)
def test_each_apis_usage_is_read(told, read):
    assert counts_in(told) == Counts(*read)


@pytest.mark.parametrize(
    ("reply", "tokens"),
    [
        (b'{"tools": {"prompt_tokens": 1}, "usage": {"prompt_tokens": 9}}', 9),
        (chunk({}, "stop") + sse({"usage": {"prompt_tokens": 9}}) + b"data: [DONE]\n\n", 9),
        (b"event: last\n" + sse({"response": {"usage": {"input_tokens": 9}}}), 9),
        (chunk({}, "stop"), None),
        (b"", None),
    ],
)
def test_a_prefill_tells_the_prompts_length(reply, tokens):
    assert prompt_tokens_in(reply) == tokens


@pytest.mark.parametrize("parses_all", [False, True])
@pytest.mark.parametrize("known", ["", "vllm"])
def test_a_stream_that_asks_for_no_usage_is_as_vllm_writes_it_unasked(parses_all, known):
    tokens, done = [chunk({"content": "a"})] * 3, b"data: [DONE]\n\n"
    told = {
        "prompt_tokens": 9,
        "completion_tokens": 4,
        "prompt_tokens_details": {"cached_tokens": 9},
    }
    last = sse({"choices": [], "usage": told, "system_fingerprint": "vllm"})
    relayed = Relayed(cached_tokens=3, parses_all=parses_all, hides_usage=True)
    ending = [chunk({}, "stop"), last, done]
    relayed.fingerprint = known
    relayed.read(HEAD, *map(framed, tokens + (ending if known else [b"".join(ending)])))
    signed = chunk({}, "stop", system_fingerprint="vllm")
    assert (relayed.received(), relayed.fingerprint) == (b"".join([*tokens, signed, done]), "vllm")
    assert relayed.meter.usage(0, True) == Usage(9, 3, 4)


@pytest.mark.parametrize("sglang", [False, True])
def test_every_way_of_asking_is_billed_alike(rig, sglang):
    prefill, decode, front = rig.pair(sglang, **TEAMS)

    async def cut(call):
        await call.serve(cut_after=3)
        prefill.cached_tokens = (
            PROMPT  # By now it has the prompt, which is no gain of the client's.
        )

    for fields, behaviour, samples in [
        ({}, None, 1),
        ({"stream": True}, None, 1),
        ({"stream": True, "stream_options": {"include_usage": False}}, None, 1),
        ({"stream": True, "stream_options": {"include_usage": True}}, None, 1),
        ({"stream": True, "n": 3}, None, 3),
        ({"n": 3}, None, 3),
        ({"stream": True}, cut, 1),
        ({}, lambda call: call.cut("close"), 1),
    ]:
        prefill.cached_tokens = 2
        if behaviour:
            decode.once(behaviour)
        reply = front.post(chat(**fields), headers=key("a")).raise_for_status()
        is_told = not fields.get("stream") or fields.get("stream_options", {}).get("include_usage")
        assert ('"usage"' in reply.text) == bool(is_told), fields
        billed = front.records()[-1].usage
        assert (billed.prompt_tokens, billed.completion_tokens) == (PROMPT, 8 * samples), fields
        assert not billed.estimated
        assert billed.cached_tokens == 2 or (samples > 1 and not sglang), fields
    everyone = front.usage()
    assert (everyone["a"]["requests"], counts(everyone["b"])) == (8, (0, 0, 0, 0, 0))
    assert everyone["a"]["gpu_seconds_by_pool"].keys() == {"prefill", "decode"}
    assert front.metric("tenant_tokens_total", tenant="a", model="m", kind="completion") == 96


def test_an_answer_that_is_cut_short_is_billed_as_far_as_it_came(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine), limits={"retries": 0}, **TEAMS)

    async def begin(call, how="hang"):
        opening = chunk({"role": "assistant"}, prompt_token_ids=[1] * 7)
        tokens = [
            sse({"choices": [{"delta": {"content": f"w{n}"}, "token_ids": [1, 2][: n % 2 + 1]}]})
            for n in range(6)
        ]
        await call.stream([opening, *tokens], 7, how)

    engine.behaviour = begin
    with front.open(chat(stream=True), key="a") as client:
        read_until(client, b"w5")
    wait_until(lambda: front.usage()["a"]["requests"])
    assert counts(front.usage()["a"]) == (1, 7, 0, 9, 0)
    engine.behaviour = lambda call: begin(call, "close")
    assert "error" in events_in(front.post(chat(stream=True), headers=key("a")).text)[-1]
    engine.behaviour = lambda call: call.error(400, "No.")
    assert front.post(headers=key("a")).status_code == 400
    assert counts(front.usage()["a"]) == (2, 14, 0, 18, 0)
    engine.behaviour = lambda call: asyncio.Event().wait()
    with front.open(chat(), key="b"):
        wait_until(lambda: len(engine.served) == 4)
    left = wait_until(lambda: (row := front.usage()["b"])["requests"] and row)
    assert (left["prompt_tokens"] > 0, left["completion_tokens"], left["estimated"]) == (True, 0, 1)


def test_a_client_that_leaves_after_its_prefill_is_billed_the_prefills_count(rig):
    prefill, decode, front = rig.pair(sglang=True, **TEAMS)
    prefill.cached_tokens, decode.behaviour = 2, lambda call: call.cut("hang")
    with front.open(chat(stream=True), key="a"):
        wait_until(lambda: decode.open)
        (exchange,) = front.gateway._proxy.exchanges.values()
        wait_until(lambda: exchange.record.cached_tokens)
    wait_until(lambda: front.usage()["a"]["requests"])
    assert counts(front.usage()["a"]) == (1, PROMPT, 2, 0, 0)


def test_a_route_that_passes_through_is_billed_by_its_answer(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine), **TEAMS)
    engine.behaviour = lambda call: call.reply(200, {"usage": {"prompt_tokens": 5}})
    for path in (Api.EMBEDDINGS, Api.COUNT_TOKENS):
        front.post({"input": "x"}, path, headers=key("a")).raise_for_status()
    (model,) = front.usage()["a"]["models"]
    assert (model["name"], *counts(model)) == ("m", 1, 5, 0, 0, 0)
    assert [record.awaited for record in front.records()] == [0, 0], "no line waits for a bill"


def test_any_replica_tells_the_fleets_usage_and_a_tenant_only_its_own(rig, cluster, caplog):
    caplog.set_level(logging.INFO, ACCESS_LOGGER)
    engine = rig.engine()
    fronts = cluster.start(2, pool("both", engine, gpus=8), **TEAMS)
    engine.token_seconds = 0.002
    for front, who in zip([*fronts, *fronts], "aaab", strict=True):
        front.post(chat(stream=True), headers=key(who)).raise_for_status()
    for front in fronts:
        wait_until(lambda front=front: [r["requests"] for r in front.usage().values()] == [3, 1])
        assert list(front.usage("b")) == ["b"]
        assert front.http.get("/admin/usage").status_code == 401
    lines = [line.fields for line in caplog.records if line.name == ACCESS_LOGGER]
    own, total = [line for line in lines if line["tenant"] == "a"], fronts[1].usage()["a"]
    assert counts(total) == (3, 3 * PROMPT, 0, 24, 0)
    assert total["gpu_seconds"] > 0
    for name in ("prompt_tokens", "completion_tokens", "gpu_seconds"):
        assert sum(line[name] for line in own) == pytest.approx(total[name], abs=1e-5)


def test_a_request_is_logged_though_its_gpu_time_never_comes(rig, caplog, monkeypatch):
    caplog.set_level(logging.INFO, ACCESS_LOGGER)
    monkeypatch.setattr(log, "BILL_SECONDS", 0)
    monkeypatch.setattr(log.Telemetry, "note_bill", lambda *_: None)
    front = rig.gateway(pool("both", rig.engine(models=("m tenant=b\n",))), **TEAMS)
    front.post(chat(model="m tenant=b\n"), headers=key("a")).raise_for_status()
    (line,) = wait_until(lambda: [it for it in caplog.records if it.name == ACCESS_LOGGER])
    assert (line.fields["completion_tokens"], line.fields["gpu_seconds"]) == (8, None)
    assert f" tenant=a model={json.dumps(line.fields['model'])} " in line.getMessage()


def test_a_reload_changes_tenants_at_once_and_keeps_their_usage(rig):
    engine = rig.engine(models=("m", "x"))
    front = rig.gateway(pool("both", engine), **TEAMS)
    gate = Gate(rig, engine, midway=True)
    running = front.open(chat(stream=True), key="b")
    read_until(running, b'"content"')
    bounds = {"models": ["m"], "limits": TenantLimits(requests_per_minute=1)}
    changed = replace(front.gateway._settings, tenants=[tenant("a", **bounds), tenant("c")])
    front.gateway._reread = lambda: changed
    assert front.http.post("/admin/reload", headers=key("root")).json()["needs_restart"] == []
    gate.open()
    finish(running)
    asked = [("b", "m"), ("c", "x"), ("a", "x"), ("a", "m"), ("a", "m")]
    replies = [front.post(chat(model=model), headers=key(who)) for who, model in asked]
    assert [reply.status_code for reply in replies] == [401, 200, 404, 200, 429]
    assert {name: row["requests"] for name, row in front.usage().items()} == dict.fromkeys("abc", 1)


def test_labels_and_rows_are_bounded(monkeypatch):
    for name, limit in (("LABELLED_TENANTS", 2), ("MAX_LABELS", 5), ("MAX_ROWS", 8)):
        monkeypatch.setattr(usage, name, limit)
    ledger = Ledger()
    ledger.configure("abcd")
    for model in "xyz":
        for name in "dcba":
            ledger.row(name, model).requests += 1
    told = {(*sample.labels.values(),): sample.value for sample in next(ledger.collect()).samples}
    assert (len(told), sum(told.values()), told["(other)", "x"], told["a", "x"]) == (6, 12, 2, 1)
    assert ledger.rows["a", "(other)"].requests == 1


def test_a_refusal_says_which_limit_and_for_how_long(rig):
    engine = rig.engine()
    teams = [
        tenant("a", limits=TenantLimits(requests_per_minute=1, tokens_per_minute=90_000)),
        tenant("b", limits=TenantLimits(concurrency=1)),
        tenant("c", limits=TenantLimits(tokens_per_minute=100)),
    ]
    front = rig.gateway(pool("both", engine), tenants=teams, admin_key="root")
    assert front.post(headers=key("a")).status_code == 200
    refused = front.post(headers=key("a"))
    told = {
        name[12:]: it for name, it in refused.headers.items() if name.startswith("x-ratelimit-")
    }
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert 0 < int(refused.headers["retry-after"]) <= 60
    assert (told["limit-requests"], told["remaining-requests"]) == ("1", "0")
    assert (told["limit-tokens"], told["reset-requests"][-1], len(told)) == ("90000", "s", 6)
    other_shape = front.post(chat(), Api.MESSAGES, headers=key("a")).json()
    assert (other_shape["type"], other_shape["error"]["type"]) == ("error", "rate_limit_error")
    assert front.usage()["a"]["refused"] == 2

    long = chat(max_tokens=500, stream=True)  # Its output counts, though it asks for no usage.
    assert [front.post(long, headers=key("c")).status_code for _ in range(2)] == [200, 429]

    engine.behaviour = lambda call: call.cut("hang")
    with front.open(chat(), key="b"):
        wait_until(lambda: len(engine.served) == 3)
        refused = front.post(headers=key("b"))
    assert "`concurrency`" in refused.text
    assert refused.headers["x-ratelimit-limit-requests"] == "1"


def test_sequences_that_are_served_apart_count_as_one_request(rig):
    limits = TenantLimits(requests_per_minute=2, tokens_per_minute=1000, concurrency=1)
    *_, front = rig.pair(sglang=True, tenants=[tenant("a", limits=limits)])
    body = chat(n=4, messages=[{"role": "user", "content": "word" * 300}])
    assert [front.post(body, headers=key("a")).status_code for _ in range(2)] == [200, 200]


def test_inputs_are_charged_as_they_arrive(rig):
    engine, text = rig.engine(), "word" * 1000
    engine.behaviour = lambda call: call.reply(200, {})  # With no usage, so the estimate stands.
    front = rig.gateway(pool("both", engine), **TEAMS)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + text * 50}}
    for path, body in [
        (Api.EMBEDDINGS, {"input": text}),
        (Api.EMBEDDINGS, {"input": [text[:2000], text[:2000]]}),
        (Api.EMBEDDINGS, {"messages": [{"role": "user", "content": [image]}]}),
        (Api.RERANK, {"query": "x", "documents": [text]}),
        (Api.SCORE, {"text_1": "x", "text_2": [text]}),
        (Api.COHERE_RERANK, {"query": text, "documents": ["x"]}),
    ]:
        front.post(body, path, headers=key("a")).raise_for_status()
        record = wait_until(lambda path=path: (it := front.records()[-1]).api is path and it)
        assert record.prompt_tokens == pytest.approx(1000, rel=0.05), body.keys()
