from itertools import pairwise
from statistics import fmean, median, pstdev

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.errors import UsageError
from pdrouter.workloads.generators import PRESETS, generate
from pdrouter.workloads.request import BLOCK_TOKENS, Request
from pdrouter.workloads.reuse import reusable_tokens
from pdrouter.workloads.shaping import at_rate, cut_to_context, rate_of


@pytest.mark.parametrize(
    ("context", "want"),
    [
        pytest.param(1600, Request(0, 1500, 100, (1, 2, 3)), id="just-fits"),
        pytest.param(1124, Request(0, 1024, 100, (1, 2)), id="loses-a-block"),
        pytest.param(50, Request(0, 1, 49, (1,)), id="the-answer-alone-is-too-long"),
    ],
)
def test_cut_to_context(context, want):
    assert cut_to_context([Request(0, 1500, 100, (1, 2, 3))], context) == [want]


@pytest.mark.parametrize(
    ("times", "rate", "seconds", "want"),
    [
        pytest.param([10, 11, 14], 1, 0, [0, 0.5, 2], id="keeps-its-shape"),
        pytest.param([10, 11, 14], 1, 1, [0, 0.5, 2], id="is-never-cut"),
        pytest.param([10, 11, 14], 1, 4, [0, 0.5, 2, 3, 3.5], id="stops-inside-a-repeat"),
        pytest.param([5, 5], 2, 0, [0, 0.5], id="all-at-once-is-spread"),
        pytest.param([5], 2, 1.5, [0, 0.5, 1], id="one-request"),
        pytest.param([], 2, 1, [], id="none"),
    ],
)
def test_at_rate(times, rate, seconds, want):
    assert [r.at for r in at_rate([Request(at, 1, 1) for at in times], rate, seconds)] == want


def test_repeats_have_a_limit():
    with pytest.raises(UsageError, match="Lower the rate"):
        at_rate([Request(0, 1, 1)], 1e6, 300)


@settings(max_examples=40)
@given(st.integers(0, 99), st.integers(1, 40), st.floats(0.5, 10), st.floats(0, 20))
def test_repeats_keep_sessions_whole_and_share_nothing(seed, count, rate, seconds):
    once = generate("agentic", count, seed=seed)
    shaped = at_rate(once, rate, seconds)
    for index, request in enumerate(shaped):
        twin = once[index % count]
        assert (request.input_tokens, len(request.blocks)) == (twin.input_tokens, len(twin.blocks))
        if request.follows is not None:
            before = shaped[request.follows]
            assert (request.follows, request.at) == (index - 1, twin.at)
            assert request.blocks[: len(before.blocks)] == before.blocks
    laps = [
        {b for r in shaped[i : i + count] for b in r.blocks} for i in range(0, len(shaped), count)
    ]
    assert sum(map(len, laps)) == len(set().union(*laps))


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_its_lengths_and_rate(name):
    requests, preset = generate(name, 4000, per_second=20), PRESETS[name]
    answers, prompts = [r.output_tokens for r in requests], [r.input_tokens for r in requests]
    assert fmean(answers) == pytest.approx(preset.output.mean, rel=0.05)
    assert max(answers) <= preset.output.cap
    if name != "agentic":
        assert fmean(prompts) == pytest.approx(preset.input.mean, rel=0.06)
        assert max(prompts) <= preset.input.cap
    assert rate_of(requests) == pytest.approx(20, rel=0.15)
    assert all(len(r.blocks) * BLOCK_TOKENS <= r.input_tokens for r in requests)


def test_arrivals_are_poisson():
    times = [request.at for request in generate("fixed", 4000)]
    gaps = [b - a for a, b in pairwise(times)]
    assert pstdev(gaps) == pytest.approx(fmean(gaps), rel=0.05)


@pytest.mark.parametrize(
    ("name", "low", "high"), [("chat", 0, 0), ("long-context", 0.6, 0.8), ("agentic", 0.93, 0.97)]
)
def test_the_share_that_a_cache_could_serve(name, low, high):
    requests = generate(name, 1000)
    reused = reusable_tokens(requests)
    assert low <= reused / sum(request.input_tokens for request in requests) <= high


@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [
        ("gpt-oss-120b", 5011, 1278.2),
        ("llama-3.1-8b", 871, 128),
        ("llama-2-70b", 222, 294.45),
        ("deepseek-r1", 804, 3886.2),
    ],
)
def test_mlperf_presets_have_the_published_means(name, prompt, answer):
    means = PRESETS[name].input.mean, PRESETS[name].output.mean
    assert means == pytest.approx((prompt, answer), rel=0.01)
    scaled = generate(name, 2000, input_tokens=50)
    assert fmean(r.input_tokens for r in scaled) == pytest.approx(50, rel=0.06)


def test_agentic_is_near_the_real_sessions_that_fit_its_context():
    requests = generate("agentic", 4000)
    pauses = [r.at for r in requests if r.follows is not None]
    assert fmean(r.input_tokens for r in requests) == pytest.approx(79_641, rel=0.15)
    assert len(requests) / (len(requests) - len(pauses)) == pytest.approx(26, rel=0.25)
    assert median(pauses) == pytest.approx(9, rel=0.1)


@pytest.mark.parametrize(
    ("added", "answer", "context", "pause"),
    [(None, None, 131_072, 60), (3000, None, 131_072, 60), (20, 8, 2400, 1.1), (4, 2, 480, 0.3)],
)
def test_agentic_fits_a_context_at_any_scale(added, answer, context, pause):
    requests = generate("agentic", 1000, input_tokens=added, output_tokens=answer)
    assert max(r.input_tokens + r.output_tokens for r in requests) <= context
    assert max(r.at for r in requests if r.follows is not None) <= pause
    assert reusable_tokens(requests) > 0.8 * sum(r.input_tokens for r in requests)


def test_the_seed_decides():
    assert generate("agentic", 50, seed=1) == generate("agentic", 50, seed=1)
    assert generate("agentic", 50, seed=1) != generate("agentic", 50, seed=2)
