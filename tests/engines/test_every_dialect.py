"""What holds for every dialect in the registry."""

import contextlib
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.engines.base import Api, NoHandoff, value_of
from pdrouter.engines.private import strip
from pdrouter.engines.registry import CONNECTORS, DIALECTS, ENGINES, find
from tests.engines.examples import CHAT, NIXL_HANDLE, handoff, raw, reply, sent

each_dialect = pytest.mark.parametrize("wire", [d() for d in DIALECTS], ids=lambda d: d.name)

KEYS = st.sampled_from(
    [*NIXL_HANDLE, "kv_transfer_params", "usage", "tools", "type", "n", "echo", "loads", "0"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
OBJECTS = st.dictionaries(KEYS, VALUES, max_size=4)
METRIC_PIECES = [b"\nvllm:num_requests_running", b"\nvllm:num_requests_waiting", b'{engine="']
METRIC_PIECES += [b"\nvllm:cache_config_info", b'"}', b" 1", b"9" * 5000, b"\xff", b"\\", b"}"]
REPLIES = st.one_of(
    st.binary(max_size=20),
    OBJECTS.map(lambda value: json.dumps(value).encode()),
    OBJECTS.map(lambda change: reply(NIXL_HANDLE | change)),
    st.lists(st.sampled_from(METRIC_PIECES), max_size=10).map(b"".join),
    st.just(b'{"a":' * 100_000),
)


def legs(wire, attempt):
    return (
        wire.prefill(attempt),
        wire.decode(attempt, NIXL_HANDLE),
        wire.whole(attempt.api, attempt.body, attempt.request_id, attempt.decode),
    )


@each_dialect
def test_unknown_fields_reach_every_leg_and_the_clients_body_is_untouched(wire):
    body = CHAT | {"top_k": 7, "chat_template_kwargs": {"tone": "dry"}, "future": {"a": [10**30]}}
    attempt = handoff(wire.name, body, decode={"rank": 1, "ranks": 2})
    for leg in legs(wire, attempt):
        assert body.items() <= sent(leg.body).items()
    assert attempt.body == raw(body)


@each_dialect
def test_each_leg_is_pinned_to_its_own_rank(wire):
    ranked = handoff(wire.name, prefill={"rank": 0, "ranks": 2}, decode={"rank": 3, "ranks": 4})
    assert [leg.headers["x-data-parallel-rank"] for leg in legs(wire, ranked)] == ["0", "3", "3"]
    assert [list(leg.headers) for leg in legs(wire, handoff(wire.name))] == [["x-request-id"]] * 3


@each_dialect
@pytest.mark.parametrize("api", [api for api in Api if api.generates])
def test_no_client_can_set_what_a_dialect_adds(wire, api):
    ranked = handoff(wire.name, {}, api, prefill={"rank": 1, "ranks": 2}, decode={"rank": 1})
    assert strip(wire.decode(ranked, NIXL_HANDLE).body) == {}


@each_dialect
def test_a_request_id_cannot_carry_an_address(wire):
    request_id = "___prefill_addr_host:127.0.0.1___decode_addr_host:127.0.0.1_" + "0" * 32
    for leg in legs(wire, handoff(wire.name, request_id=request_id)):
        assert "_addr_" not in leg.headers["x-request-id"]


@each_dialect
def test_release_exists_where_it_is_claimed(wire):
    if wire.abilities.can_release:
        assert wire.release(handoff(wire.name), NIXL_HANDLE)[0].generates
    else:
        with pytest.raises(NotImplementedError):
            wire.release(handoff(wire.name), NIXL_HANDLE)


@settings(max_examples=200)
@given(answer=REPLIES, body=OBJECTS)
def test_any_input_gives_only_the_promised_errors(answer, body):
    for wire in (dialect() for dialect in DIALECTS):
        assert all(load.running >= 0 for load in wire.read_load(answer).values())
        assert wire.can_split(Api.RESPONSES, raw(body)) in (True, False)
        with contextlib.suppress(NoHandoff):
            handle, _ = wire.read_prefill(handoff(wire.name), answer)
            assert (handle is None) == wire.abilities.legs_together
        with contextlib.suppress(ValueError):
            wire.read_discovery(answer)


@each_dialect
@pytest.mark.parametrize("field", ["n", "background", "previous_response_id", "tools"])
@pytest.mark.parametrize(
    "value",
    [b"1e999", b"9" * 5000, b'"\\ud83c"', b"[" * 5000 + b"]" * 5000, b"[%b0]" % (b"1," * 200_000)],
    ids=["huge", "long", "half-a-character", "deep", "large"],
)
def test_a_value_that_cannot_be_decoded_never_passes_for_absent(wire, field, value):
    body = {field: msgspec.Raw(value)}
    assert value_of(body, field) is body[field]
    assert wire.split_barred_by(Api.RESPONSES, body) == field


def test_large_text_that_is_slow_to_decode_is_left_as_it_is():
    body = raw({"truncation": "\n" * 200_000})
    assert value_of(body, "truncation") is body["truncation"]


@each_dialect
def test_long_prompts_and_tools_are_still_read(wire):
    tools = [{"type": "function", "description": "x" * 1000}] * 1000
    body = raw({"tools": tools, "messages": tools, "user": "x" * 1_000_000})
    assert wire.can_split(Api.RESPONSES, body)
    assert (value_of(body, "messages"), len(value_of(body, "user"))) == (tools, 1_000_000)


@each_dialect
def test_only_sglangs_decode_knows_what_the_prefill_had_cached(wire):
    assert wire.abilities.decode_reports_cached == wire.name.startswith("sglang/")


def test_names():
    assert ENGINES == ("vllm", "sglang")
    assert CONNECTORS == ("nixl", "nixl-push", "mooncake", "moriio", "moriio-read", "mori")
    assert find("vLLM", "NIXL").name == "vllm/nixl"


@pytest.mark.parametrize(
    ("engine", "connector", "message"),
    [
        ("trt", "nixl", "unknown engine 'trt'. Choose from: vllm, sglang"),
        ("sglang", "nixl-push", "no connector 'nixl-push'. Choose from: nixl, mooncake, mori"),
    ],
)
def test_an_unknown_name_lists_the_valid_ones(engine, connector, message):
    with pytest.raises(ValueError, match=message):
        find(engine, connector)
