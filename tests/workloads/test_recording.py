"""A folder that gateways recorded in, read as a trace."""

import gzip
import json
from itertools import takewhile
from random import Random

import pytest

from pdrouter.errors import UsageError
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.traces import read_traces
from tests.simulate.support import machine

START = 1_800_000_000


def line(at, prompt=100, answer=10, prefixes=None, **more):
    """`prefixes` is such as "a:64 b:100"."""
    pairs = [word.split(":") for word in (prefixes or f"own{at}:{prompt}").split()]
    fields = {"time": START + at, "input_tokens": prompt, "output_tokens": answer}
    fields |= {"prefixes": [[name, int(tokens)] for name, tokens in pairs]}
    return json.dumps({"pdrouter_trace": 1, **fields, **more}) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(*contents, model=None, **named):
        for name, content in ({f"{n}.jsonl": it for n, it in enumerate(contents)} | named).items():
            (path := tmp_path / name).parent.mkdir(exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        notes = []
        return read_traces([tmp_path], note=notes.append, model=model), " ".join(notes)

    return read


def shared(later, earlier):
    pairs = zip(later.whole_blocks, earlier.kept_blocks, strict=False)
    return later.block_tokens * len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


@pytest.mark.parametrize(
    ("files", "said"),
    [
        pytest.param({"b.jsonl": line(2) + line(3)[:50]}, "b.jsonl, line 2", id="being-written"),
        pytest.param({"b.jsonl": line(3)[30:] + line(2)}, "skipped: 1", id="head-cut"),
        pytest.param({"b.jsonl": line(2) + "\0" * 4096}, "", id="crash"),
        pytest.param({"b.jsonl": line(2), "c.jsonl": "", "d.jsonl": '{"pdr'}, "", id="just-opened"),
        pytest.param({"pod/b.jsonl.gz": gzip.compress(line(2).encode())}, "", id="packed"),
        pytest.param({"b.jsonl": line(2).encode("utf-16")}, "", id="utf-16"),
        pytest.param({"b.jsonl": line(2), "copy/b.jsonl": line(2)}, "", id="copied-twice"),
        pytest.param({"b.jsonl": line(2), "result.json": "{}", "x.txt": "?"}, "", id="strangers"),
        pytest.param({"b.jsonl": line(2) + line(3, -1)}, "skipped: 1", id="out-of-range"),
        pytest.param({"b.jsonl": line(2, key="other")}, "with 2 keys", id="another-key"),
    ],
)
def test_files_are_merged_by_arrival_as_they_are_found(read, files, said):
    requests, notes = read(line(5) + line(1), **files)
    assert [request.at for request in requests] == [0, 1, 4]
    assert said in notes


@pytest.mark.parametrize(
    ("contents", "model", "cause"),
    [
        ((), None, "has no trace"),
        ((line(0, pdrouter_trace=2),), None, "of format 2, and this pdrouter reads 1"),
        (('{"pdrouter_trace": 2, "time": []}',), None, "of format 2"),
        ((line(0)[:60],), None, "0.jsonl, line 1: it is not a whole recorded request"),
        ((line(0, answer=0, outcome="refused"),), None, "no request that was answered"),
        ((line(0, model="m"),), "n", "no such model. It has: m"),
        (("t,in,out\n0,1,1",), "m", "--trace-model is for"),
    ],
)
def test_a_refusal_names_its_cause(read, contents, model, cause):
    with pytest.raises(UsageError, match=cause):
        read(*contents, model=model)


def test_a_request_keeps_what_routing_goes_by_and_one_model_can_be_picked(read):
    fields = {"tenant": "ads", "priority": -3, "flex": True, "streamed": False, "session": "s"}
    lines = line(0, model="a") + line(1, 70, 12, model="b", sequences=2, **fields)
    assert "played as one: a, b" in read(lines)[1]
    first, second = read(lines, model="b")[0]
    assert {name: getattr(first, name) for name in fields} == fields
    assert (first.at, first.input_tokens, first.output_tokens, shared(second, first)) == (
        0,
        70,
        6,
        64,
    )


def test_a_refused_request_is_load_and_its_retries_are_not(read):
    refused = {"answer": 0, "outcome": "refused"}
    retries = [line(at, prefixes="a:100", **refused) for at in (1, 2)]
    requests, notes = read(line(0, **refused), *retries, line(3, 100, 40, "a:100"))
    assert [(request.at, request.output_tokens) for request in requests] == [(0, 40), (3, 40)]
    assert "no answer: 3. Of those, 2 were sent again" in notes


@pytest.mark.parametrize(
    ("second", "tokens"),
    [
        pytest.param(line(9, 400, 10, "x:200"), 0, id="unrelated"),
        pytest.param(line(9, 400, 10, "sys:80 x:200"), 160, id="scaled-to-the-true-length"),
        pytest.param(line(9, 400, 10, "sys:80 x:200", cached_tokens=208), 208, id="by-the-engine"),
        pytest.param(line(9, 320, 10, "q:160"), 320, id="the-same-again"),
        pytest.param(line(9, 500, 10, "q:160 said:192 x:250"), 384, id="quotes-the-answer"),
        pytest.param(line(9, 360, 10, "q:160 said:170 x:180"), 320, id="drops-its-reasoning"),
    ],
)
def test_prompts_share_what_their_prefixes_do(read, second, tokens):
    (earlier, later), _ = read(second, line(0, 320, 65, "sys:80 q:160"))
    assert shared(later, earlier) == tokens
    timings = simulate(Setup([machine("b")]), [earlier, later])
    assert timings[1].cached_tokens == min(tokens, later.input_tokens - later.block_tokens)


def test_any_tangle_of_prefixes_can_be_played(read):
    rng = Random(0)

    def tangle():
        return " ".join(
            f"{rng.randrange(30)}:{rng.randrange(400)}" for _ in range(rng.randint(1, 5))
        )

    lengths = ((rng.randrange(500), rng.randrange(1, 99)) for _ in range(300))
    lines = (
        line(rng.uniform(0, 30), *it, tangle(), cached_tokens=rng.randrange(500)) for it in lengths
    )
    requests, _ = read("".join(lines))
    places = {}
    for request in requests:
        for place, block in enumerate(request.blocks):
            start = request.blocks[:place]
            assert places.setdefault(block, start) == start
    timings = simulate(Setup([machine("p"), machine("d"), machine("b")]), requests)
    assert [timing.error for timing in timings] == [""] * 300
