import shlex

import pytest

from pdrouter.cli import workload_flags
from pdrouter.cli.main import Parser
from pdrouter.errors import UsageError

SWAPPED = [(10, 1), (20, 4), (30, 8)]


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("time,input_tokens,output_tokens\n0,10,1\n4,20,2\n8,30,3")
    (tmp_path / "p.csv").write_text("prompt,max_tokens\nWhy not?,7\nHi,")
    parser = Parser()
    workload_flags.add_arguments(parser)
    return lambda line: workload_flags.build(parser.parse_args(shlex.split(line)))


@pytest.mark.parametrize(
    ("line", "sizes"),
    [
        ("--input-tokens 9 --output-tokens 3 --requests 2", [(9, 3), (9, 3)]),
        ("--workload FIXED --context-tokens 200 --requests 1", [(72, 128)]),
        ("--trace t.csv --requests 2 --output-tokens 5", [(10, 5), (20, 5)]),
        ("--prompts p.csv --requests 3", [(2, 7), (1, 128), (2, 7)]),
        ("--prompts p.csv --prompts p.csv --output-tokens 4", [(2, 4), (1, 4)] * 2),
        ("--trace t.csv --trace t.csv t.csv --requests 4", [(10, 1)] * 3 + [(20, 2)]),
        ("--trace t.csv --column output=time --column Timestamp=output_tokens", SWAPPED),
    ],
)
def test_lengths(build, line, sizes):
    assert [(r.input_tokens, r.output_tokens) for r in build(line).requests] == sizes


def test_a_trace_keeps_its_pace_unless_a_rate_is_given(build):
    assert [r.at for r in build("--trace t.csv").requests] == [0, 4, 8]
    assert [r.at for r in build("--trace t.csv --rate 2").requests] == [0, 0.5, 1]


def test_a_guessed_unit_is_told_and_can_be_set(build):
    [note] = build("--trace t.csv").assumed
    assert "read in s, and so span 8 s" in note
    stated = build("--trace t.csv --time-unit ms")
    assert ([r.at for r in stated.requests], stated.assumed) == ([0, 0.004, 0.008], [])


def test_a_length_ratio_spreads_lengths_below_the_stated_ones(build):
    requests = build("--input-tokens 20 --output-tokens 10 --length-ratio 0.8").requests
    sizes = {(r.input_tokens, r.output_tokens) for r in requests}
    assert sizes == {(i, o) for i in range(16, 21) for o in range(8, 11)}


def test_each_request_has_its_prompt(build):
    assert build("--prompts p.csv --requests 3").texts == ["Why not?", "Hi", "Why not?"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--trace t.csv --workload chat", "not allowed with"),
        ("--trace t.csv --input-tokens 5", "is for a generated workload"),
        ("--trace missing.csv", "No such file"),
        ("--prompts p.csv --context-tokens 5", "cannot cut"),
        ("--requests 2000001", "from 1 to 2000000"),
        ("--rate 1e-9", "from 0.0001 to"),
        ("--column time=t", "is for the file of"),
        ("--trace t.csv --column time", "ROLE=NAME"),
        ("--trace t.csv --column prompt=x", "knows no role prompt"),
        ("--prompts p.csv --column output=x", "no column of the name"),
        ("--trace t.csv --length-ratio 0.8", "is for a generated workload"),
        ("--time-unit ms", "times of a --trace"),
        ("--workload long-context --input-tokens 9000000 --requests 900000", "tokens in all"),
    ],
)
def test_refusals(build, line, cause):
    with pytest.raises(UsageError, match=cause):
        build(line)
