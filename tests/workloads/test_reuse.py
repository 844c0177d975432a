"""What a trace says of reuse reaches the simulator and the load generator."""

from itertools import takewhile
from operator import eq

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.errors import UsageError
from pdrouter.hardware.files import load_profile
from pdrouter.measure.client.synthetic_prompts import TokenCalibration, prompt_for
from pdrouter.routing.types import Role
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads import reuse
from pdrouter.workloads.shaping import at_rate

HEADER = "time,session_id,input_tokens,output_tokens,cached_tokens\n"
TABLE = HEADER + "1,a,320,8,\n3,b,200,8,64\n5,a,500,8,320\n7,b,260,8,205\n9,a,600,8,0"
CACHED = [0, 64, 320, 192, 0]  # In whole blocks of 16.


def alike(a, b):
    return sum(takewhile(bool, map(eq, a, b)))


def shared_with_earlier(requests):
    blocks = [list(r.whole_blocks) for r in requests]
    return [
        max((alike(b, a) for a in blocks[:index]), default=0) * r.block_tokens
        for index, (b, r) in enumerate(zip(blocks, requests, strict=True))
    ]


def test_a_session_table_is_served_from_the_simulated_cache(load):
    requests, notes = load(TABLE)
    machine = Machine("w", load_profile("h200:llama-3.1-8b:1"), Role.BOTH, 100.0)
    twice = at_rate(requests, 0.5, min_seconds=20)
    assert [t.cached_tokens for t in simulate(Setup([machine]), twice)] == CACHED * 2
    assert "serve 576 of the trace's 1,880 prompt tokens" in notes
    assert "records 589 as cached" in notes


def test_a_session_table_gives_prompts_that_begin_alike(load):
    requests = load(TABLE)[0]
    words = [prompt_for(r, n, "seed", TokenCalibration()).split() for n, r in enumerate(requests)]
    counts = [max(alike(words[n], w) for w in words[:n]) for n in range(1, 5)]
    assert [count // 16 * 16 for count in counts] == CACHED[1:]


@pytest.mark.parametrize(
    ("table", "row", "source"),
    [
        pytest.param("0,0,640,0,\n1,1,96,0,\n2,2,700,640,", 2, 0, id="past-a-short-sub-agent"),
        pytest.param("0,0,640,0,\n1,1,640,0,\n2,2,700,640,", 2, 1, id="the-latest"),
        pytest.param("0,0,640,0,\n1,1,640,0,\n2,2,700,640,0", 2, 0, id="as-stated"),
    ],
)
def test_which_turn_is_reused(load, table, row, source):
    lines = "".join(f"a,1,{line}\n" for line in table.split("\n"))
    requests = load(f"session,out,t,request,in,reused_tokens,reused_from\n{lines}")[0]
    blocks = requests[source].blocks
    assert requests[row].blocks[: len(blocks)] == blocks


def test_sessions_that_all_start_at_0_are_spread_and_wait_for_their_answers(load):
    requests, notes = load(
        "session,t_s,think_s,input_length,output_length\n"
        "1,0,0,10,1\n1,9,2,11,1\n1,9000,8000,12,1\n2,0,0,20,1\n2,5,,21,1\n2,6,1,22,0"
    )
    assert [(r.input_tokens, r.at, r.follows) for r in requests] == [
        *((10, 0, None), (11, 2, 0), (20, 3, None)),
        *((21, 5, 2), (22, 1, 3), (12, 60, 1)),
    ]
    assert "1 of those are cut to 60 s" in notes


@pytest.mark.parametrize(
    ("header", "starts", "waits"),
    [
        pytest.param("think_s", (0, 0, 4), True, id="one-has-lost-its-first-row"),
        pytest.param("think_s", (0, 3, 4), False, id="on-one-clock"),
        pytest.param("other", (0, 0, 0), False, id="users-who-began-together"),
    ],
)
def test_when_turns_wait_for_answers(load, header, starts, waits):
    rows = [f"{n},{t + turn},5,5,1" for n, t in enumerate(starts) for turn in (0, 9)]
    requests = load("\n".join([f"session,t,in,out,{header}", *rows]))[0]
    assert sum(r.follows is not None for r in requests) == 3 * waits


@settings(max_examples=40, derandomize=True)
@given(
    st.lists(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=9), max_size=6),
    st.sampled_from([1, 30]),
    st.sampled_from([16, 48, 64, 1024]),
)
def test_ids_of_any_size_lose_less_than_a_block_a_request(load, texts, stretch, size):
    """The ids stand for a block's own text, so equal ones recur after unlike prefixes."""
    texts = [[word for word in text for _ in range(stretch)] for text in [[0], *texts]]
    requests = load(
        [
            {"t": n, "in": len(ids) * size, "out": 1, "block_size": size, "hash_ids": ids}
            for n, ids in enumerate(texts)
        ]
    )[0]
    for n, got in enumerate(shared_with_earlier(requests)):
        exact = max((alike(texts[n], t) for t in texts[:n]), default=0) * size
        assert got <= exact < got + requests[n].block_tokens
    assert reuse.reusable_tokens(requests) == sum(shared_with_earlier(requests))


@settings(max_examples=40, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 9000), st.floats(0, 1))))
def test_cached_tokens_are_kept_to_the_block(load, turns):
    lengths, table, cached = {}, HEADER + "1,z,1,1,0\n", [0]
    for time, (session, added, share) in enumerate(turns, start=2):
        before = lengths.get(session, 0)
        lengths[session] = before + added
        cached.append(int(before * share))
        table += f"{time},{session},{before + added},50,{cached[-1]}\n"
    requests = load(table)[0]
    size = requests[0].block_tokens
    assert shared_with_earlier(requests) == [tokens // size * size for tokens in cached]


def test_blocks_have_limits(load, monkeypatch):
    with pytest.raises(UsageError, match="at most 10,240,000,000 tokens"):
        load(HEADER + "1,a,10000000,1,0\n" * 1025)
    monkeypatch.setattr(reuse, "MAX_DISTINCT_BLOCKS", 100)
    assert load(HEADER + "1,a,1000,1,0\n" * 20)[0][0].block_tokens == 256
    with pytest.raises(UsageError, match="at most 51,200 tokens that are not cached"):
        load(HEADER + "1,a,1024,1,0\n" * 51)
