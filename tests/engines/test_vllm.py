import pytest

from pdrouter.engines.base import Api, NoHandoff
from pdrouter.engines.registry import DIALECTS
from tests.engines.examples import (
    CHAT,
    HEX,
    MORI_HANDLE,
    NIXL_HANDLE,
    dialect,
    handoff,
    raw,
    reply,
    sent,
    stream,
)

VLLM = [d.name for d in DIALECTS if d.name.startswith("vllm/")]
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
TO_DECODE = {"do_remote_decode": False, "do_remote_prefill": True}
MORI = {"transfer_id": f"tx-{HEX}", "remote_engine_id": None, "remote_block_ids": None}
MORI_PORTS = {"remote_handshake_port": 6301, "remote_notify_port": 61005, "remote_tp_size": 1}
ONE_RANK = {"remote_dp_size": 1, "remote_dp_rank": 0}


def params(message):
    return sent(message.body)["kv_transfer_params"]


@pytest.mark.parametrize(
    ("api", "given", "want"),
    [
        pytest.param(Api.CHAT, {}, {"max_tokens": 1}, id="no-limit"),
        pytest.param(
            Api.CHAT,
            {"max_tokens": 90, "max_completion_tokens": 240},
            {"max_tokens": 1, "max_completion_tokens": 1},
            id="both-limits",
        ),
        pytest.param(
            Api.COMPLETIONS, {"min_tokens": 12, "max_tokens": 40}, {"max_tokens": 1}, id="minimum"
        ),
        pytest.param(
            Api.CHAT,
            {"stream": True, "stream_options": {"include_usage": True}},
            {"max_tokens": 1},
            id="stream",
        ),
        pytest.param(
            Api.RESPONSES,
            {"max_output_tokens": 50, "store": True},
            {"max_output_tokens": 1, "store": False},
            id="responses",
        ),
        pytest.param(Api.MESSAGES, {"max_tokens": 50}, {"max_tokens": 1}, id="messages"),
    ],
)
def test_prefill_asks_for_one_token_and_decode_for_the_clients(api, given, want):
    nixl, attempt = dialect("vllm/nixl"), handoff("vllm/nixl", given, api)
    assert sent(nixl.prefill(attempt).body) == {
        **want,
        **({"return_token_ids": True} if api is Api.CHAT else {}),
        "stream": False,
        "kv_transfer_params": TO_PREFILL,
    }
    assert sent(nixl.decode(attempt, NIXL_HANDLE).body) == {
        **given,
        "kv_transfer_params": NIXL_HANDLE,
    }


@pytest.mark.parametrize(
    ("name", "to_prefill", "to_decode"),
    [
        (
            "vllm/nixl-push",
            {},
            {
                "remote_engine_id": "p",
                "remote_request_id": f"r1-{HEX}",
                "remote_host": "10.0.0.1",
                "remote_port": 5600,
                "tp_size": 1,
                "pp_size": 1,
            },
        ),
        (
            "vllm/mooncake",
            {"transfer_id": f"xfer-{HEX}"},
            {
                "transfer_id": f"xfer-{HEX}",
                "remote_engine_id": "found",
                "remote_bootstrap_addr": "http://10.0.0.1:8998",
            },
        ),
        (
            "vllm/moriio",
            MORI | MORI_PORTS | ONE_RANK | {"remote_host": "10.0.0.2"},
            MORI | MORI_PORTS | ONE_RANK | {"remote_host": "10.0.0.1", "is_request_leader": True},
        ),
    ],
)
def test_legs_that_start_together(name, to_prefill, to_decode):
    assert params(dialect(name).prefill(handoff(name))) == TO_PREFILL | to_prefill
    assert params(dialect(name).decode(handoff(name), None)) == TO_DECODE | to_decode


@pytest.mark.parametrize(
    ("name", "to_prefill", "handle"),
    [("vllm/nixl", {}, NIXL_HANDLE), ("vllm/moriio-read", MORI, MORI_HANDLE)],
)
@pytest.mark.parametrize("ids", [{}, {"prompt_token_ids": [7, 8]}], ids=["no-ids", "ids"])
def test_a_handle_reaches_decode_with_the_prompts_ids_and_release_without(
    name, to_prefill, handle, ids
):
    wire, attempt = dialect(name), handoff(name, decode={"rank": 2, "ranks": 4})
    assert params(wire.prefill(attempt)) == TO_PREFILL | to_prefill
    assert wire.prefill(attempt).body["return_token_ids"] is True
    read = wire.read_prefill(attempt, reply(handle, **{"prompt_token_ids": None} | ids)).handle
    decode = sent(wire.decode(attempt, read).body)
    assert decode == CHAT | {"kv_transfer_params": handle | ids}

    api, release = wire.release(attempt, read)
    assert api is Api.COMPLETIONS
    assert params(release) == handle
    assert sent(release.body)["model"] != CHAT["model"]
    assert release.headers["x-data-parallel-rank"] == "2"


def test_a_decode_worker_that_must_return_the_prompts_text_gets_no_ids():
    wire, attempt = dialect("vllm/nixl"), handoff("vllm/nixl", CHAT | {"return_prompt_text": True})
    read = wire.read_prefill(attempt, reply(NIXL_HANDLE, prompt_token_ids=[7, 8])).handle
    assert params(wire.decode(attempt, read)) == NIXL_HANDLE


@pytest.mark.parametrize(
    ("name", "prefill", "want"),
    [
        pytest.param(
            "vllm/nixl-push",
            {"rank": 3, "ranks": 4, "options": {"side_channel_port": 7000, "tp_size": 2}},
            {"remote_engine_id": "p_dp3", "remote_port": 7003, "tp_size": 2},
            id="push-rank",
        ),
        pytest.param(
            "vllm/nixl-push",
            {"rank": 0, "ranks": 2},
            {"remote_engine_id": "p_dp0", "remote_port": 5600},
            id="push-rank-0",
        ),
        pytest.param(
            "vllm/nixl-push",
            {"options": {"side_channel_host": "192.168.0.9"}},
            {"remote_host": "192.168.0.9"},
            id="push-other-network",
        ),
        pytest.param(
            "vllm/mooncake",
            {"host": "fd00::1", "options": {"bootstrap_port": 9000}},
            {"remote_bootstrap_addr": "http://[fd00::1]:9000"},
            id="mooncake-ipv6",
        ),
        pytest.param(
            "vllm/moriio",
            {"rank": 3, "ranks": 4, "options": {"host_ip": "[fd00::1]", "tp_size": 2}},
            {
                "remote_host": "fd00::1",
                "remote_dp_rank": 3,
                "remote_dp_size": 4,
                "remote_tp_size": 2,
                "remote_notify_port": 61005,
            },
            id="moriio-rank",
        ),
    ],
)
def test_decode_is_told_where_the_prefill_is(name, prefill, want):
    got = params(dialect(name).decode(handoff(name, prefill=prefill), None))
    assert {key: got[key] for key in want} == want


@pytest.mark.parametrize("api", [Api.CHAT, Api.COMPLETIONS, Api.MESSAGES, Api.RESPONSES])
def test_push_pairs_the_legs_by_an_id_that_no_other_attempt_has(api):
    push = dialect("vllm/nixl-push")

    def ids(nonce):
        attempt = handoff(push.name, api=api, nonce=nonce)
        legs = push.prefill(attempt), push.decode(attempt, None)
        if api is Api.RESPONSES:
            return {sent(leg.body)["request_id"] for leg in legs}
        return {leg.headers["x-request-id"] for leg in legs}

    assert len(ids(1)) == 1
    assert ids(1) != ids(2)


@pytest.mark.parametrize("given", ["r1", "order-123456", "0123456789abcdef" * 2, "x" * 127 + "y"])
def test_seven_waiting_requests_fit_in_uccls_heartbeat(given):
    nixl = dialect("vllm/nixl")
    attempts = [handoff(nixl.name, request_id=given, nonce=nonce) for nonce in range(7)]
    ids = [nixl.prefill(attempt).headers["x-request-id"] for attempt in attempts]
    assert len("HB:" + ",".join(f"chatcmpl-{short}-1a2b3c4d" for short in ids)) <= 233
    assert all(given[-8:] in short for short in ids)
    assert set(ids) == {given} or len(set(ids)) == 7
    assert nixl.decode(attempts[0], NIXL_HANDLE).headers["x-request-id"] == given


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (reply(NIXL_HANDLE | {"more": [[]] * 300_000}), "over 1048576 bytes"),
        (b"data: {}\n\n" * 5000 + stream({"kv_transfer_params": NIXL_HANDLE}), "over 8192 lines"),
    ],
    ids=["handle", "events"],
)
def test_a_reply_that_would_be_slow_to_read_is_refused(answer, cause):
    with pytest.raises(NoHandoff, match=cause):
        dialect("vllm/nixl").read_prefill(handoff("vllm/nixl"), answer)


@pytest.mark.parametrize("name", ["vllm/mooncake", "vllm/moriio", "vllm/moriio-read"])
@pytest.mark.parametrize(
    ("api", "guard"),
    [
        (Api.CHAT, {"ignore_eos": True}),
        (Api.RESPONSES, {"ignore_eos": True}),
        (Api.MESSAGES, {"min_tokens": 1}),
    ],
)
def test_an_end_token_cannot_drop_the_handoff(name, api, guard):
    body = sent(dialect(name).prefill(handoff(name, {"stop_token_ids": [2]}, api)).body)
    assert guard.items() <= body.items()
    assert "stop_token_ids" not in body


@pytest.mark.parametrize("name", VLLM)
@pytest.mark.parametrize(
    ("api", "body", "want"),
    [
        (Api.CHAT, {"n": 1, "logprobs": True, "tools": [{"type": "function"}]}, True),
        (Api.CHAT, {"n": None, "prompt_logprobs": None, "echo": False}, True),
        (Api.CHAT, {"n": "2"}, False),
        (Api.CHAT, {"prompt_logprobs": 0}, False),
        (Api.CHAT, {"echo": True}, False),
        (Api.CHAT, {"use_beam_search": "true"}, False),
        (Api.COMPLETIONS, {"echo": True}, True),
        (Api.COMPLETIONS, {"echo": True, "logprobs": 0}, False),
        (Api.COMPLETIONS, {"prompt_embeds": "AAAA"}, False),
        (Api.COMPLETIONS, {"truncate_prompt_tokens": 100}, True),
        (Api.COMPLETIONS, {"truncate_prompt_tokens": -1}, False),
        (Api.RESPONSES, {"tools": [{"type": "function"}], "truncation": "disabled"}, True),
        (Api.RESPONSES, {"tools": [{"type": "code_interpreter"}]}, False),
        (Api.RESPONSES, {"tools": [{"type": "web_search_preview"}]}, False),
        (Api.RESPONSES, {"tools": [{"type": "namespace"}, {"type": "web_search"}]}, True),
        (Api.RESPONSES, {"truncation": "auto"}, False),
        (Api.RESPONSES, {"previous_response_id": "resp_1"}, False),
        (Api.RESPONSES, {"background": True}, False),
        (Api.MESSAGES, {}, True),
        (Api.EMBEDDINGS, {}, False),
        (Api.TOKENIZE, {}, False),
    ],
    ids=str,
)
def test_can_split(name, api, body, want):
    assert dialect(name).can_split(api, raw(body)) is want


@pytest.mark.parametrize(
    ("name", "handle"),
    [
        ("vllm/nixl", NIXL_HANDLE),
        ("vllm/nixl-push", NIXL_HANDLE),
        ("vllm/moriio", MORI_HANDLE),
        ("vllm/moriio-read", MORI_HANDLE),
    ],
)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"remote_block_ids": []}, "no KV blocks"),
        ({"remote_block_ids": [[], []]}, "no KV blocks"),
        ({"remote_block_ids": None}, "no KV blocks"),
        ({"remote_block_ids": [["5"]]}, "no KV blocks"),
        ({"remote_block_ids": [[5], 6]}, "no KV blocks"),
        ({"remote_host": None}, "lack remote_host"),
        ({"remote_engine_id": ""}, "lack remote_engine_id"),
        ({"do_remote_prefill": False}, "not addressed to a decode worker"),
        ({"do_remote_decode": True}, "not addressed to a decode worker"),
    ],
    ids=str,
)
def test_a_handle_that_would_harm_the_decode_worker_is_refused(name, handle, change, cause):
    dialect(name).read_prefill(handoff(name), reply(handle))
    with pytest.raises(NoHandoff, match=cause):
        dialect(name).read_prefill(handoff(name), reply(handle | change))


@pytest.mark.parametrize(
    ("name", "handle", "remedy"),
    [
        ("vllm/nixl", None, "--kv-transfer-config"),
        ("vllm/nixl", "text", "--kv-transfer-config"),
        ("vllm/nixl", NIXL_HANDLE | {"transfer_mode": "push"}, "connector nixl-push"),
        ("vllm/nixl", MORI_HANDLE, "names the connector"),
        ("vllm/nixl-push", NIXL_HANDLE | {"transfer_mode": "pull"}, "connector nixl$"),
        ("vllm/nixl-push", NIXL_HANDLE | {"remote_engine_id": "other"}, "same engine_id"),
        ("vllm/moriio-read", NIXL_HANDLE, "names the connector"),
    ],
)
def test_a_misconfigured_prefill_is_named(name, handle, remedy):
    with pytest.raises(NoHandoff, match=remedy):
        dialect(name).read_prefill(handoff(name), reply(handle))


@pytest.mark.parametrize("blocks", [[0], [[0]], [[], [7]]], ids=str)
def test_every_shape_of_block_list(blocks):
    handle = NIXL_HANDLE | {"remote_block_ids": blocks}
    assert dialect("vllm/nixl").read_prefill(handoff("vllm/nixl"), reply(handle)).handle == handle


@pytest.mark.parametrize(
    ("answer", "want"),
    [
        (reply(NIXL_HANDLE), None),
        (reply(NIXL_HANDLE | {"remote_prefill_cached_tokens": 48}), 48),
        (reply(NIXL_HANDLE, usage={"prompt_tokens_details": {"cached_tokens": 0}}), 0),
        (reply(NIXL_HANDLE, usage={"prompt_tokens_details": None}), None),
        (reply(NIXL_HANDLE, usage={"input_tokens_details": {"cached_tokens": 32}}), 32),
        (reply(NIXL_HANDLE, usage={"cache_read_input_tokens": 16}), 16),
        (reply(NIXL_HANDLE, usage={"cache_read_input_tokens": -1}), None),
        (
            stream(
                {"choices": [{}]},
                {"kv_transfer_params": NIXL_HANDLE},
                {"usage": {"prompt_tokens_details": {"cached_tokens": 8}}},
            ),
            8,
        ),
    ],
    ids=range(8),
)
def test_cached_tokens(answer, want):
    assert dialect("vllm/nixl").read_prefill(handoff("vllm/nixl"), answer).cached_tokens == want


def test_mooncake_needs_no_handle():
    answer = reply(None, usage={"prompt_tokens_details": {"cached_tokens": 48}})
    assert dialect("vllm/mooncake").read_prefill(handoff("vllm/mooncake"), answer) == (None, 48)


def test_mooncake_discovers_an_engine_id_for_each_rank():
    mooncake = dialect("vllm/mooncake")
    assert mooncake.discovery_url(handoff(mooncake.name).prefill) == "http://10.0.0.1:8998/query"
    answer = b'{"0": {"engine_id": "a_dp0", "worker_addr": {}}, "1": {"engine_id": "a_dp1"}}'
    assert mooncake.read_discovery(answer) == {0: {"engine_id": "a_dp0"}, 1: {"engine_id": "a_dp1"}}


@pytest.mark.parametrize(
    "answer", [b"", b"{}", b"[]", b"<html>", b'{"detail": "Not Found"}', b'{"0": {}}', b"\xff"]
)
def test_mooncake_refuses_any_other_discovery(answer):
    with pytest.raises(ValueError, match="bootstrap server"):
        dialect("vllm/mooncake").read_discovery(answer)


@pytest.mark.parametrize(
    ("role", "options", "want"),
    [
        ("prefill", {}, ["engine_id"]),
        ("both", {}, ["engine_id"]),
        ("decode", {}, []),
        ("prefill", {"engine_id": "p"}, []),
    ],
)
def test_push_needs_the_prefills_engine_id(role, options, want):
    assert dialect("vllm/nixl-push").missing_options(role, options) == want


@pytest.mark.parametrize(("lines", "ranks"), [(50_000, 1), (200_000, 0)])
def test_metrics_of_very_many_lines_are_not_searched(lines, ranks):
    metrics = b"vllm:num_requests_running 1\nvllm:num_requests_waiting 0" + b"\n" * lines
    assert len(dialect("vllm/nixl").read_load(metrics)) == ranks
