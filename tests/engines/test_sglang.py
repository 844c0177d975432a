import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.engines.base import Api, NoHandoff
from pdrouter.routing.types import Mode
from tests.engines.examples import CHAT, NONCE, dialect, handoff, raw, sent, stream
from tests.support.rig import chat, pool

NAME = "sglang/nixl"
SGLANG = dialect(NAME)


@pytest.mark.parametrize(
    ("prefill", "host", "port"),
    [
        ({}, "10.0.0.1", 8998),
        ({"host": "fd00::1"}, "[fd00::1]", 8998),
        ({"options": {"bootstrap_host": "p.rdma", "bootstrap_port": 9001}}, "p.rdma", 9001),
    ],
)
def test_both_legs_get_the_same_request(prefill, host, port):
    body = CHAT | {"max_tokens": 90, "stream": True}
    attempt = handoff(NAME, body, prefill=prefill)
    want = body | {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": NONCE}
    assert sent(SGLANG.prefill(attempt).body) == want
    assert sent(SGLANG.decode(attempt, None).body) == want


@given(
    nonce=st.integers(0, 2**63 - 1) | st.just(2**63 - 1), ranks=st.integers(2, 64), data=st.data()
)
def test_the_room_agrees_with_the_prefills_rank(nonce, ranks, data):
    rank = data.draw(st.integers(0, ranks - 1))
    attempt = handoff(
        NAME, nonce=nonce, prefill={"rank": rank, "ranks": ranks}, decode={"rank": 1, "ranks": 2}
    )
    prefill, decode = sent(SGLANG.prefill(attempt).body), sent(SGLANG.decode(attempt, None).body)
    assert 0 <= prefill["bootstrap_room"] == decode["bootstrap_room"] < 2**63
    assert prefill["bootstrap_room"] % ranks == rank
    assert prefill["routed_dp_rank"] == decode["disagg_prefill_dp_rank"] == rank
    assert decode["routed_dp_rank"] == 1


def test_neighbouring_nonces_get_different_rooms():
    attempts = [handoff(NAME, nonce=n, prefill={"rank": 1, "ranks": 8}) for n in range(16)]
    assert len({sent(SGLANG.prefill(a).body)["bootstrap_room"] for a in attempts}) == 16


@pytest.mark.parametrize(
    ("api", "body", "want"),
    [
        (Api.CHAT, {"logprobs": True}, True),
        (Api.CHAT, {"n": 3}, False),
        (Api.COMPLETIONS, {"echo": True}, True),
        (Api.COMPLETIONS, {"echo": True, "logprobs": 1}, False),
        (Api.COMPLETIONS, {"session_params": {"id": "s"}}, False),
        (Api.RESPONSES, {"tools": [{"type": "web_search"}]}, False),
        (Api.MESSAGES, {}, True),
        (Api.EMBEDDINGS, {}, False),
    ],
    ids=str,
)
def test_can_split(api, body, want):
    assert SGLANG.can_split(api, raw(body)) is want


@pytest.mark.parametrize("api", [Api.CHAT, Api.COMPLETIONS])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("return_routed_experts", True),
        ("return_hidden_states", True),
        ("return_hidden_states", "last"),
    ],
)
def test_what_only_the_prefill_computes_bars_a_split_by_name(api, field, value):
    assert SGLANG.split_barred_by(api, raw({field: value})) == field
    assert SGLANG.can_split(api, raw({field: False}))


def test_routed_experts_are_served_whole_or_refused(rig):
    prefill, decode, front = rig.pair(sglang=True)
    body = chat(return_routed_experts=True)
    error = front.post(body).json()["error"]
    assert (error["code"], error["param"]) == ("needs_whole_worker", "return_routed_experts")
    both = pool("both", rig.engine(), engine="sglang")
    front = rig.gateway(
        pool("prefill", prefill), pool("decode", decode), both, placement=Mode.SPLIT
    )
    assert front.post(body).headers["x-pdrouter-placement"] == "whole"


def test_a_count_too_large_to_be_true_is_no_load():
    load = b'{"loads": [{"num_running_reqs": %d, "num_waiting_reqs": 0, "token_usage": 0}]}'
    assert [len(SGLANG.read_load(load % count)) for count in (7, 10**400)] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "cached"),
    [
        (b'{"usage": {"prompt_tokens_details": {"cached_tokens": 64}}}', 64),
        (stream({"choices": [{}], "usage": None}), None),
        (stream({"response": {"usage": {"input_tokens_details": {"cached_tokens": 3}}}}), 3),
        (
            b"event: message_start\r\n"
            b'data: {"message": {"usage": {"cache_read_input_tokens": 5}}}\r\n\r\n: ping\r\n\r\n',
            5,
        ),
    ],
    ids=["json", "chat-stream", "responses-stream", "messages-stream"],
)
def test_the_prefills_reply(answer, cached):
    assert SGLANG.read_prefill(handoff(NAME), answer) == (None, cached)


@pytest.mark.parametrize(
    "answer",
    [
        stream({"choices": [{}]}, {"error": {"message": "bootstrap failed", "code": 500}}),
        stream({"type": "response.failed"}),
        b'{"object": "error", "message": "bootstrap failed"}',
    ],
)
def test_an_error_under_200_is_no_handoff(answer):
    with pytest.raises(NoHandoff, match="reported an error"):
        SGLANG.read_prefill(handoff(NAME), answer)
