import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.pair_probe.compare import (
    Answer,
    NotANumber,
    Step,
    compare,
    compare_answers,
    read_answer,
)
from pdrouter.pair_probe.judge import MOST_TOLERANCE


def step(**likeliest):
    return Step(max(likeliest, key=likeliest.get), likeliest)


SURE = step(a=1.0)


@pytest.mark.parametrize(
    ("one", "other", "distance", "positions"),
    [
        pytest.param([SURE] * 3, [SURE] * 3, 0, 3, id="same"),
        pytest.param([SURE], [step(b=1.0)], 1, 1, id="nothing-in-common"),
        pytest.param([step(a=0.9)], [step(a=0.6)], 0.3, 1, id="moved-to-unlisted-tokens"),
        pytest.param(
            [step(a=0.51, b=0.49), step(c=1.0)],
            [step(a=0.49, b=0.51), step(d=1.0)],
            0.02,
            1,
            id="a-near-tie-ends-the-shared-context",
        ),
        pytest.param([SURE] * 4, [*[SURE] * 3, step(b=1.0)], 0.5, 4, id="late-difference-counts"),
        pytest.param([SURE], [], 0, 0, id="no-logprobs"),
    ],
)
def test_compare(one, other, distance, positions):
    assert compare(one, other) == (pytest.approx(distance), positions)


shares = st.dictionaries(st.sampled_from("abcdefg"), st.floats(0, 0.2), min_size=1, max_size=5)
answers = st.lists(shares.map(lambda likeliest: step(**likeliest)), max_size=4)


@given(answers, answers)
def test_distance_is_symmetric_and_bounded(one, other):
    assert compare(one, one).distance == 0
    assert 0 <= compare(one, other).distance <= 1
    assert compare(one, other) == pytest.approx(compare(other, one))


def completion(*top):
    logprobs = {"tokens": ["a"] * len(top), "top_logprobs": top}
    return json.dumps({"choices": [{"logprobs": logprobs}]}).encode()


def test_reads_probabilities():
    answer = read_answer(completion({"a": math.log(0.5), "b": -9999, "c": -math.inf, "d": None}))
    assert answer.steps == [Step("a", {"a": pytest.approx(0.5), "b": 0, "c": 0})]


@pytest.mark.parametrize("reply", [b'{"choices": [{"logprobs": null}]}', completion(None)])
def test_an_answer_may_lack_logprobs(reply):
    assert read_answer(reply).steps == []


@pytest.mark.parametrize("value", [math.nan, None])
def test_nan_is_told_from_no_logprobs(value):
    with pytest.raises(NotANumber):
        read_answer(completion({"a": value}))


@pytest.mark.parametrize(
    "reply",
    [b"", b"\xff", b"[]", b'{"choices": []}', b"[" * 100_000, completion({"a": 10**400})],
    ids=["empty", "binary", "list", "no-choice", "deep", "huge-number"],
)
def test_what_is_no_completion_is_a_value_error(reply):
    with pytest.raises(ValueError):  # noqa: PT011
        read_answer(reply)


@pytest.mark.parametrize(
    ("other", "alike"),
    [(" a b c d", True), ("a  b c d\n", True), (" a b x d", False), (" a b c", False), ("", False)],
)
def test_without_logprobs_the_words_are_compared(other, alike):
    one, two = (Answer([], text, 0, 0) for text in (" a b c d", other))
    distance = compare_answers(one, two).distance
    assert distance == 0 if alike else distance > MOST_TOLERANCE
