"""What the workers are sent, and what the client is shown."""

import asyncio
import json

import openai
import pytest

from tests.support.rig import CHAT, MESSAGES, answer, chat, events_in, pool, text_in

COMPLETIONS = "/v1/completions"
USAGE = {"stream_options": {"include_usage": True}}


def test_a_request_is_split_and_named(rig):
    prefill, decode, front = rig.pair()
    response = front.post(headers={"x-request-id": "order-7", "traceparent": "00-ab-cd-01"})
    assert response.json()["choices"][0]["message"]["content"] == answer()
    named = {
        key: response.headers[f"x-pdrouter-{key}"] for key in ("placement", "prefill", "decode")
    }
    assert named == {"placement": "split", "prefill": "prefill-0", "decode": "decode-0"}
    assert response.headers["x-request-id"] == "order-7"
    assert decode.served[0].handoff["remote_block_ids"] == [[1, 2]]
    for leg in (*prefill.served, *decode.served):
        assert (leg.headers["x-request-id"], leg.headers["traceparent"]) == (
            "order-7",
            "00-ab-cd-01",
        )
    front.assert_idle()


@pytest.mark.parametrize("given", ["a b", "x" * 129, "<b>", "é".encode(), ""])
def test_an_unsafe_request_id_is_replaced(rig, given):
    *_, front = rig.pair()
    assert front.post(headers={"x-request-id": given}).headers["x-request-id"].isalnum()


@pytest.mark.parametrize(
    "limits",
    [
        {"max_completion_tokens": 24, "max_tokens": None},
        {"max_completion_tokens": 24, "max_tokens": 9},
        {"min_tokens": 12, "max_tokens": 24},
        {"max_tokens": 24, "stream": True, **USAGE},
    ],
)
def test_prefill_makes_one_token_and_decode_gets_the_original(rig, limits):
    prefill, decode, front = rig.pair()
    assert front.post(chat(**limits)).headers["x-pdrouter-placement"] == "split"
    asked = prefill.served[0]
    assert asked.limit == asked.body["max_tokens"] == 1
    assert not asked.body.get("stream")
    assert asked.body.keys().isdisjoint({"min_tokens", "stream_options"})
    added = {"return_token_ids": True} if "stream" in limits else {}
    added["kv_transfer_params"] = decode.served[0].handoff
    assert decode.served[0].body == chat(**limits) | added


def test_unknown_fields_reach_both_legs_byte_for_byte(rig):
    prefill, decode, front = rig.pair()
    odd = '"future_knob":{"a": [1.50, 123456789012345678901234567890, "\\u00e9"]}'
    tools = [{"type": "function", "function": {"name": "no_parameters"}}]
    raw = json.dumps(chat(top_k=7, tools=tools))[:-1] + f",{odd}}}"
    assert front.http.post(CHAT, content=b"\xef\xbb\xbf" + raw.encode()).status_code == 200
    for leg in (*prefill.served, *decode.served):
        assert odd.encode() in leg.raw
        assert (leg.body["top_k"], leg.body["tools"]) == (7, tools)


@pytest.mark.parametrize("placement", ["split", "whole", "no-handle"])
def test_a_client_cannot_set_handoff_fields(rig, placement):
    prefill, decode, front = rig.pair(placement="whole" if placement == "whole" else "split")
    if placement == "no-handle":
        prefill.behaviour = lambda call: call.reply(200, {"kv_transfer_params": None})
    forged = {"do_remote_prefill": True, "remote_request_id": "forged"}
    body = chat(kv_transfer_params=forged, bootstrap_host="forged", bootstrap_room=1)
    response = front.post(body, headers={"x-data-parallel-rank": "3"})
    assert response.json()["choices"][0]["message"]["content"] == answer()
    for call in prefill.calls + decode.calls:
        assert b"forged" not in call.raw
        assert "x-data-parallel-rank" not in call.headers


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sglang", [False, True])
def test_the_client_sees_the_prefills_cached_tokens_and_no_handoff(rig, stream, sglang):
    prefill, decode, front = rig.pair(sglang)
    prefill.cached_tokens, decode.token_seconds = 3, 0.01
    if sglang and not stream:
        decode.behaviour = lambda call: _after_prefill_replied(prefill, call)
    response = front.post(chat(stream=True, **USAGE) if stream else chat())
    last = events_in(response.text)[-2] if stream else response.json()
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == 3
    assert last["usage"]["completion_tokens"] == 8
    assert "kv_transfer_params" not in response.text


async def _after_prefill_replied(prefill, call):
    while not prefill.served or prefill.open:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)
    await call.serve()


def test_an_error_that_quotes_the_handle_is_cut_short(rig):
    _, decode, front = rig.pair()
    decode.behaviour = lambda call: call.error(400, f"Bad top_p. Input: {call.body}")
    response = front.post()
    assert response.status_code == 400
    assert "Bad top_p" in response.text
    assert "remote_" not in response.text
    front.assert_idle()


@pytest.mark.parametrize("sglang", [False, True], ids=["served-whole", "fanned-out"])
@pytest.mark.parametrize("stream", [False, True])
def test_each_sequence_is_decoded_from_its_own_prompt(rig, sglang, stream):
    prefill, decode, front = rig.pair(sglang)
    prompts = ["red fox", "blue heron lake"]
    body = {"model": "m", "prompt": prompts, "n": 3, "max_tokens": 5}
    if stream:
        events = front.events(body | USAGE, COMPLETIONS)
        texts, usage = [text_in(events, index) for index in range(6)], events[-2]["usage"]
        assert events[-1] == "[DONE]"
        assert len({event["id"] for event in events[:-1]}) == 1
    else:
        reply = front.post(body, COMPLETIONS).json()
        assert [choice["index"] for choice in reply["choices"]] == list(range(6))
        texts, usage = [choice["text"] for choice in reply["choices"]], reply["usage"]
    assert texts == [answer(5, prompt) for prompt in prompts for _ in range(3)]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (
        7,
        30,
        37,
    )
    rooms = [call.body["bootstrap_room"] for call in decode.served if sglang]
    assert len(set(rooms)) == len(rooms) == (6 if sglang else 0)
    assert sglang or not prefill.served
    front.assert_idle()


def test_fanned_out_samples_get_their_own_seeds(rig):
    _, decode, front = rig.pair(sglang=True)
    front.post(chat(n=3, seed=40))
    assert sorted(call.body["seed"] for call in decode.served) == [40, 41, 42]


def test_one_failed_part_fails_the_whole_and_stops_the_others(rig):
    _, decode, front = rig.pair(sglang=True)
    decode.token_seconds = 0.05
    decode.once(lambda call: call.serve(cut_after=3, how="end"))
    events = front.events(chat(n=3, max_tokens=2000, echo=True))
    assert "error" in events[-1]
    front.assert_idle()


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        (CHAT, chat(n=129), "too_many_choices"),
        ("/v1/embeddings", {"model": "m", "input": "x"}, "needs_whole_worker"),
    ],
)
def test_what_sglang_cannot_serve_is_refused_before_dispatch(rig, path, body, code):
    prefill, decode, front = rig.pair(sglang=True)
    response = front.post(body, path)
    assert (response.status_code, response.json()["error"]["code"]) == (400, code)
    assert not prefill.calls + decode.calls


def test_any_worker_tokenizes(rig):
    *_, front = rig.pair(sglang=True)
    assert len(front.post({"model": "m", "prompt": "a b c"}, "/tokenize").json()["tokens"]) == 3


def test_models_and_adapters_go_to_the_workers_that_have_them(rig):
    base, tuned, other = (rig.engine(models=m) for m in (["m"], ["m", "org/lora"], ["other"]))
    front = rig.gateway(pool("both", base, tuned, other))
    client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", max_retries=0)
    assert {model.id for model in client.models.list()} == {"m", "org/lora", "other"}
    assert client.models.retrieve("org/lora").id == "org/lora"
    for model, engine in (("org/lora", tuned), ("other", other)) * 3:
        client.chat.completions.create(model=model, messages=MESSAGES)
        assert engine.served[-1].body["model"] == model
    assert not base.calls
    with pytest.raises(openai.NotFoundError) as refusal:
        client.chat.completions.create(model="nope", messages=MESSAGES)
    assert refusal.value.code == "model_not_found"


def test_each_data_parallel_rank_is_a_worker(rig):
    prefill, decode = rig.engine(), rig.engine()
    ranked = pool("prefill", prefill, data_parallel_size=2)
    front = rig.gateway(ranked, pool("decode", decode), policy="round-robin")
    names = {front.post().headers["x-pdrouter-prefill"] for _ in range(2)}
    assert names == {"prefill-0/dp0", "prefill-0/dp1"}
    assert {call.headers["x-data-parallel-rank"] for call in prefill.served} == {"0", "1"}


def test_an_ipv6_worker_is_probed_and_served(rig):
    try:
        engine = rig.engine(host="::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    front = rig.gateway(pool("both", engine))
    assert front.post().status_code == 200
    assert engine.served[0].headers["host"] == f"[::1]:{engine.port}"


def test_prompts_and_keys_are_never_logged(rig, caplog):
    caplog.set_level("DEBUG", "pdrouter")
    caplog.set_level("DEBUG", "pdrouter.access")
    prefill, decode, front = rig.pair(api_keys=["sk-secret"])
    prefill.behaviour = decode.behaviour = lambda call: call.error(500, f"Broke on {call.body}")
    assert front.post(headers={"authorization": "Bearer sk-secret"}).status_code == 502
    assert "prefill-0" in caplog.text
    assert "herons" not in caplog.text
    assert "sk-secret" not in caplog.text
