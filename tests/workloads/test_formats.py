"""Traces in other programs' shapes, and logs with faults."""

import gzip
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.errors import UsageError
from pdrouter.workloads import lines, tally
from pdrouter.workloads.reuse import reusable_tokens

HEADER = "time,input_tokens,output_tokens\n"
GOOD = "0,10,1\n2,20,2\n5,30,3\n"
THREE = [(0, 10, 1), (2, 20, 2), (5, 30, 3)]
OBJECTS = [{"time": t, "input_tokens": i, "output_tokens": o} for t, i, o in THREE]
CHAT = {"parent_chat_id": -1, "output_length": 9}
CHATS = [
    CHAT | {"chat_id": 0, "timestamp": 1.0, "input_length": 40, "hash_ids": [1, 2, 3]},
    CHAT | {"chat_id": 1, "timestamp": 8.5, "input_length": 90, "hash_ids": [1, 2, 4, 5, 6, 7]},
]
AGENT = {
    "block_size": 64,
    "requests": [
        {"t": 0.0, "in": 200, "out": 5, "hash_ids": [1, 2, 3]},
        {"t": 10.0, "type": "subagent", "requests": [{"t": 2.0, "in": 70, "out": 6}]},
        {"t": 11.0, "in": 300, "out": 7, "hash_ids": [1, 2, 3, 4], "think_time": 4.0},
    ],
}
AGENT_ROWS = [(0, 200, 5), (11, 300, 7), (12, 70, 6)]


def rows(requests):
    return [(r.at, r.input_tokens, r.output_tokens) for r in requests]


@pytest.mark.parametrize(
    ("content", "want", "reusable", "told"),
    [
        pytest.param(
            f"arrived_at,num_prefill_tokens,num_decode_tokens\n{GOOD}", THREE, 0, "in s", id="vidur"
        ),
        pytest.param(
            "Timestamp,Model,Request tokens,Response tokens\n7,a,10,1\n8,a,99,0\n9,b,20,2",
            THREE[:2],
            0,
            "failed, with no response tokens, and are skipped: 1. Columns of the trace that are "
            "ignored: Model.",
            id="burstgpt",
        ),
        pytest.param(
            "Timestamp,Session ID,Request tokens,Response tokens\n0,a,900,1\n1,,9,1\n2,a,999,1",
            [(0, 900, 1), (1, 9, 1), (2, 999, 1)],
            0,
            "has sessions but no cached tokens",
            id="burstgpt-with-sessions",
        ),
        pytest.param(CHATS, [(0, 40, 9), (7.5, 90, 9)], 32, "taken as 16 tokens", id="bailian"),
        pytest.param(
            [chat | {"hash_ids": None} for chat in CHATS],
            [(0, 40, 9), (7.5, 90, 9)],
            0,
            "read in s",
            id="bailian-without-ids",
        ),
        pytest.param([AGENT], AGENT_ROWS, 192, "ignored: type, think_time", id="weka"),
        pytest.param(json.dumps(AGENT, indent=2), AGENT_ROWS, 192, "of 64", id="weka-indented"),
        pytest.param(
            [
                {"created": 1798519200 + t, "usage": {"prompt_tokens": i, "completion_tokens": o}}
                for t, i, o in THREE
            ],
            THREE,
            0,
            "read in s since 1970",
            id="logged-replies",
        ),
        pytest.param(
            [{"timestamp": 1798519200 + t, "input_length": 9, "output_length": 8} for t in (0, 10)],
            [(0, 9, 8), (10, 9, 8)],
            0,
            "read in s since 1970",
            id="seconds-since-1970-in-mooncake",
        ),
        pytest.param(
            "Time (us),in,out\n2000000000,1,1\n2000500000,1,1",
            [(0, 1, 1), (0.5, 1, 1)],
            0,
            "read in us",
            id="a-named-unit-outranks-size",
        ),
        pytest.param(
            "| t | in | out |\n|---|--:|---|\n| 0 | 10 | 1 |", THREE[:1], 0, "", id="markdown"
        ),
        pytest.param(f"```json\n{json.dumps(OBJECTS, indent=1)}\n```", THREE, 0, "", id="fenced"),
        pytest.param(gzip.compress((HEADER + GOOD).encode("utf-16")), THREE, 0, "", id="gzip"),
    ],
)
def test_formats(load, content, want, reusable, told):
    requests, notes = load(content)
    assert (rows(requests), reusable_tokens(requests)) == (want, reusable)
    assert told in notes
    assert "cannot be read" not in notes


JSONL = "".join(json.dumps(row) + "\n" for row in OBJECTS)


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (HEADER + GOOD + "Total,60,6", "totals, which are skipped: 1"),
        (HEADER + GOOD + "6,40,", "skipped: 1. The first is in line 5: the output length is miss"),
        (HEADER + GOOD + '6,"40', "line 5: its quotes"),
        (HEADER + GOOD + "1,200,40,4", "line 5: it has 4 values"),
        (HEADER + "never,9,9\n" + GOOD, "line 2: the time is not a number"),
        (HEADER + GOOD + "99999999,9,9", "line 5: the time is over 366 days from the others"),
        (HEADER + GOOD + "7,a secret,9\n8,-1,9", "skipped: 2. The first is in line 5"),
        (JSONL + '{"time": 7, "input_tok', "line 4: each line must be"),
        ('{"time": 7, "input_tok\n' + JSONL, "line 1: each line must be"),
        (JSONL + '{"time": 7, "error": "secret"}', "line 4: the input length is missing"),
        ((JSONL + '{"user": "é').encode()[:-1], "cut off in line 4"),
        (json.dumps(OBJECTS * 2, indent=1)[:190], "the JSON array is cut off"),
        (json.dumps(OBJECTS * 2, indent=1)[:205], "it is not JSON"),
        (
            gzip.compress((HEADER + GOOD + "7,40,4000").encode(), 0, mtime=0)[:-10],
            "cut off in line 5",
        ),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_row_is_skipped_and_counted(load, content, told):
    requests, notes = load(content)
    assert rows(requests) == THREE
    assert told in notes
    assert "secret" not in notes


@settings(max_examples=60, derandomize=True)
@given(
    st.lists(st.tuples(*[st.integers(1, 9999)] * 3), min_size=4, max_size=9),
    st.lists(st.sampled_from(["x,1,1", "1,,1", "1,1", "1,1,1,1", "1,2.5,1", '1,"1"x']), max_size=3),
    st.randoms(use_true_random=False),
    st.sampled_from([bytes, gzip.compress]),
)
def test_bad_rows_anywhere_leave_the_good_ones_as_they_are(load, good, bad, rng, pack):
    texts = [",".join(map(str, row)) for row in good] + bad
    rng.shuffle(texts)
    requests, notes = load(pack((HEADER + "\n".join(texts)).encode()))
    assert sorted(rows(requests)) == sorted((t - min(good)[0], i, o) for t, i, o in good)
    assert (f"are skipped: {len(bad)}." in notes) == bool(bad)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEADER + GOOD + "1,x,1\n" * 4, r"line 5: the input length 'x' .* \(4 of 7 rows"),
        ("when,input_tokens,output_tokens\n" + GOOD, "Pass --column time=NAME, with one of when,"),
        ([{"at": 1, "in": 1, "out": 1}], "Pass --column time=NAME, with one of at, in, out"),
        (HEADER + "5", r"the input length is missing \(1 of 1"),
        ([{"conversations": []}], "is for --prompts"),
        (gzip.compress(JSONL.encode(), mtime=0)[:-8] + b"12345678", "gzip data is damaged"),
        ('{"requests":[' * 20 + "]}" * 20, "nested over 8 deep"),
        ("[\n" + JSONL.replace("20", "2x"), "line 3: it is not JSON"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_refusals(load, content, cause):
    with pytest.raises(UsageError, match=cause):
        load(content)


def test_a_long_run_of_faults_is_refused_without_reading_on(load, monkeypatch):
    monkeypatch.setattr(tally, "MANY_FAULTS", 5)
    with pytest.raises(UsageError, match="5 of 5 rows"):
        load(HEADER + "1,x,1\n" * 99)


def test_gzip_is_bounded_as_it_expands(load, monkeypatch):
    monkeypatch.setattr(lines, "MAX_BYTES", 100_000)
    packed = gzip.compress(HEADER.encode() + b" " * 5_000_000)
    assert len(packed) < 100_000
    with pytest.raises(UsageError, match="larger than 100,000 bytes"):
        load(packed)


def test_a_named_column_outranks_a_known_one(load):
    content = [
        {"time": 9, "req": {"Began ms": t * 1000}, "in": i, "n": o} for t, i, o in THREE[::-1]
    ]
    requests, notes = load(content, time="req.began_ms", output="N")
    assert rows(requests) == THREE
    assert "ignored: time." in notes
    with pytest.raises(UsageError, match="names a session column that no trace has"):
        load(OBJECTS, session="user")


def test_tenant_tier_and_session_are_kept(load):
    requests, _ = load("t,in,out,Tenant,Service tier,session\n0,1,1, ads ,Flex,7\n1,1,1,,default,")
    assert [(r.tenant, r.flex, r.session) for r in requests] == [
        ("ads", True, "7"),
        ("", False, ""),
    ]


def test_priority_is_kept_and_a_word_in_its_place_is_counted(load):
    requests, notes = load("t,in,out,Priority\n0,1,1,-2\n1,1,1,\n2,1,1,5\n3,1,1,high")
    assert [r.priority for r in requests] == [-2, 0, 5, 0]
    assert "Values of Priority that are no whole number in range, and are ignored: 1" in notes


@pytest.mark.parametrize(
    ("first", "second", "times"),
    [
        pytest.param(HEADER + "20,1,1\n30,1,1", HEADER + "10,1,1", [0, 10, 20], id="one-log"),
        pytest.param(HEADER + "20,1,1\n30,1,1", "t,in,out\n900,1,1", [0, 0, 10], id="two-clocks"),
        pytest.param(
            HEADER + "2023-11-14 22:13:20,1,1", "t,in,out\n1700000007,1,1", [0, 7], id="calendar"
        ),
        pytest.param(
            HEADER + "2023-11-16 11:59:00,1,1", HEADER + "45246.5,1,1", [0, 60], id="spreadsheet"
        ),
    ],
)
def test_traces_are_merged_by_time(load, first, second, times):
    assert [r.at for r in load(first, second)[0]] == times


@pytest.mark.parametrize(
    "content",
    [
        CHATS,
        [AGENT],
        [{"t": t, "in": 20_000, "out": 1, "hash_ids": [*range(40)]} for t in (1, 2)],
        "t,in,out,session,cached_tokens\n1,640,1,a,0\n2,900,1,a,640",
    ],
    ids=["fine-ids", "nested", "mooncake", "sessions"],
)
def test_merged_traces_share_no_prefix(load, content):
    once, twice = load(content)[0], load(content, content)[0]
    assert len(twice) == 2 * len(once)
    assert reusable_tokens(twice) == 2 * reusable_tokens(once) > 0


def test_a_damaged_file_of_any_format_is_refused_or_well_formed(load):
    rng, outcomes = random.Random(0), set()
    table = "t,in,out,session,cached_tokens,think_s\n0,99,1,a,0,0\n0,99,1,b,50,0\n4,200,1,a,99,3"
    for _ in range(300):
        text = rng.choice([json.dumps(AGENT), json.dumps(CHATS, indent=1), JSONL, table])
        place = rng.randrange(len(text))
        junk = "".join(rng.choices('09.,:"[]{}-e\n', k=rng.randrange(4)))
        try:
            requests = load(text[:place] + junk + text[place + rng.randrange(3) :])[0]
        except UsageError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        assert requests[0].at == 0
        for index, r in enumerate(requests):
            assert min(r.input_tokens, r.output_tokens) > 0 <= r.at
            assert r.follows is None or r.follows < index
    assert outcomes == {"refused", "read"}


def test_a_requests_duration_is_never_taken_for_its_arrival(load):
    text = "created_at,time_ms,in,out\n0,830,10,1\n2,420,20,2\n,9000,9,9\n5,100,30,3\n"
    requests, notes = load(text)
    assert rows(requests) == THREE
    assert "skipped: 1" in notes
    assert "ignored: time_ms" in notes


def test_a_log_may_hold_nan(load):
    assert rows(load([each | {"ttft": float("nan")} for each in OBJECTS])[0]) == THREE
