"""The fast path must be invisible: whatever the reads, the client gets the worker's bytes."""

import asyncio
import json
import re
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.engines.base import Api
from pdrouter.engines.private import REPLY_FIELDS
from pdrouter.gateway.proxy.relay import Relay
from pdrouter.http import forwarder
from tests.gateway.proxy.relayed import HEAD, Relayed, framed
from tests.gateway.proxy.test_streams import USAGE, assert_one_whole_answer, fleet
from tests.support.mock_engine import chunk, sse
from tests.support.rig import chat

END = [chunk({}, "stop"), b"data: [DONE]\n\n"]


WORDS = st.lists(st.text('a"\\\n\r亀', min_size=1, max_size=4) | st.just("x" * 600), min_size=1)


def cut(pieces, data, label):
    """The same bytes, with a few boundaries added and a few removed."""
    whole, edges = b"".join(pieces), {0}
    for piece in pieces:
        edges.add(max(edges) + len(piece))
    near = sorted(
        {e + d for e in edges for d in (-3, -2, -1, 0, 2, 4, 50) if 0 < e + d < len(whole)}
    )
    edges ^= data.draw(st.sets(st.sampled_from(near), max_size=6), label)
    return [whole[start:end] for start, end in pairwise(sorted(edges))]


@given(WORDS, st.data())
def test_any_chunks_and_reads_give_the_same_stream(words, data):
    words = ["one", "two", "three", *words]
    events = [chunk({"content": word}) for word in words]
    chunks = [framed(piece) for piece in cut(events, data, "chunks")]
    bench = Relayed()
    for read in cut([HEAD, *chunks], data, "reads"):
        bench.protocol.data_received(read)
    bench.transcript.catch_up()
    bench.read(*cut([framed(piece) for piece in cut(END, data, "end")], data, "last reads"))
    assert bench.received() == b"".join(events + END)
    assert (bench.transcript.answer["content"], bench.relay.events) == (
        "".join(words),
        len(words) + 1,
    )


def test_ordinary_tokens_take_the_fast_path_and_their_log_is_bounded():
    bench = Relayed()
    for read in [HEAD] + [framed(chunk({"content": "a"}))] * 3000:
        bench.protocol.data_received(read)
    assert bench.protocol.events == 2998
    assert len(bench.transcript.log) < forwarder.BATCH_EVENTS
    bench.transcript.catch_up()
    assert bench.transcript.answer["content"] == "a" * 3000


ODD_EVENTS = {
    "handoff-first": b'data: {"kv_transfer_params":{"b":1},' + chunk({"content": "a"})[7:],
    "handoff-last": chunk({"content": "a"}, kv_transfer_params={"b": 1}),
    "infinity": b'data: {"logprob":-Infinity,' + chunk({"content": "a"})[7:],
    "both": b'data: {"logprob":-Infinity,"bootstrap_room":1,' + chunk({"content": "a"})[7:],
    "lone-surrogate": chunk({"content": "X"}).replace(b"X", b"\\ud83c"),
}


@pytest.mark.parametrize("odd", ODD_EVENTS.values(), ids=ODD_EVENTS)
@pytest.mark.parametrize("before", [0, 3])
def test_an_odd_event_is_passed_on_without_handoff_fields_wherever_it_stands(odd, before):
    plain = chunk({"content": "a"})
    bench = Relayed().read(HEAD, *map(framed, [plain] * before + [odd, plain]))
    want = odd.replace(b'"bootstrap_room":1,', b"")
    assert bench.received() == plain * before + (plain if b"kv_" in odd else want) + plain


def test_a_handoff_field_on_a_token_does_not_slip_through():
    bench = Relayed()
    plain, private = chunk({"content": "a"}), chunk({"content": "a"}, kv_transfer_params={"b": 1})
    for read in [HEAD, *map(framed, [plain] * 5 + [private, plain])]:
        bench.protocol.data_received(read)
    assert bench.received() == plain * 7


def some_of(**fields):
    return st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in fields.items()})


CHOICES = st.builds(
    lambda choice, delta: choice | {"delta": delta},
    some_of(finish_reason=[None, None, "stop", "abort"], text=["", "a"], token_ids=[None, [1]]),
    some_of(role=["assistant"], content=["", "a"], tool_calls=[None, [{}]], audio=[None, "a"]),
)
USAGES = [None, {}, {"prompt_tokens": 9}] + [
    {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": details}
    for details in (None, {}, {"cached_tokens": 3}, {"cached_tokens": 9})
]
PAYLOADS = st.builds(
    lambda choices, usual, odd: {"choices": choices, **usual, **odd},
    st.lists(CHOICES, max_size=2),
    some_of(usage=USAGES),
    st.sampled_from(
        [{}] * 6
        + [{"error": "x"}, {"object": "error"}, *({name: None} for name in sorted(REPLY_FIELDS))]
    ),
)


@settings(max_examples=400)
@given(st.lists(PAYLOADS, max_size=4), st.sampled_from([None, 3]), st.booleans())
def test_skimming_an_event_does_what_reading_it_would(payloads, cached_tokens, hides):
    stream = framed(b"".join(map(sse, payloads)) + b":\n\n")
    fast, slow = (
        Relayed(Api.CHAT, cached_tokens, way, hides_usage=hides).read(HEAD, stream)
        for way in (False, True)
    )
    assert fast.result() == slow.result()


def with_ids(delta, ids):
    return sse({"choices": [{"delta": delta, "finish_reason": None, "token_ids": ids[:3]}]})


EVENTS = st.lists(
    st.builds(chunk, st.fixed_dictionaries({"content": st.text('a"\\\n亀', max_size=3)}))
    | st.builds(chunk, st.just({"reasoning": "b"}) | st.just({"content": "a"}))
    | st.builds(with_ids, st.sampled_from([{}, {"content": "a"}]), st.lists(st.integers(0, 99)))
    | st.sampled_from([*ODD_EVENTS.values(), *END, b": ping\r\n\r\n", b"\n", b"data: {\n\n"])
    | PAYLOADS.map(sse),
    max_size=8,
)


@settings(max_examples=200)
@given(EVENTS, st.data())
def test_the_unparsed_path_gives_the_parsed_paths_bytes_wherever_reads_are_cut(events, data):
    first = data.draw(st.sampled_from([chunk({"content": "a"}), with_ids({"content": "a"}, [1])]))
    events = [first] * 3 + events
    chunks = [framed(piece) for piece in cut(events, data, "chunks")]
    unparsed = Relayed().read(*cut([HEAD, *chunks], data, "reads"))
    assert unparsed.result() == Relayed(parses_all=True).read(HEAD, *chunks).result()


def test_real_vllms_events_are_skimmed(monkeypatch):
    monkeypatch.delattr(Relay, "_take")
    bench = Relayed()
    recorded = Path(__file__).parents[2] / "engines/recorded/whole/chat-stream.json"
    stream = json.loads(recorded.read_text())["exchanges"][0]["reply"][2].encode()
    bench.relay.feed(stream)
    assert b'"token_ids":[' in stream
    assert bench.received() == re.sub(rb'token_ids":\[[0-9,]*\]', b'token_ids":null', stream)


@pytest.mark.parametrize("how", ["close", "reset", "hang"])
def test_a_spliced_stream_is_continued_and_connections_are_reused(rig, how):
    engines, front = fleet(rig, limits={"between_tokens_seconds": 1})
    for engine in engines:
        engine.token_seconds = 0.003
    engines[1].once(lambda call: call.serve(20, how))
    for _ in range(4):
        assert_one_whole_answer(front.events(chat(max_tokens=30, **USAGE)), 30)
    assert front.metric("leg_faults_total") == 1
    front.assert_idle()


def test_a_spliced_stream_counts_as_moving(rig):
    engines, front = fleet(rig, limits={"between_tokens_seconds": 1})

    async def slowly(call):
        call.begin()
        for event in [chunk({"content": "a"})] * 50 + END:
            await call.send(event)
            await asyncio.sleep(0.05)
        call.end()

    engines[1].behaviour = slowly
    assert len(front.events(chat())) == 52
    assert not engines[2].served
