"""How far apart two answers to one prompt are.

Whole answers cannot be compared: rounding flips a near tie, and all that follows differs. So this
compares next-token distributions, and only while both runs have the same context.
"""

import json
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Annotated, NamedTuple

import msgspec

from pdrouter.pair_probe.prompts import ANSWER_TOKENS

ALTERNATIVES = 5  # The most that OpenAI's completions API allows.

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]


class Step(NamedTuple):
    token: str
    likeliest: Mapping[str, float]  # Probabilities.


class Answer(NamedTuple):
    steps: Sequence[Step]  # Empty if the engine gave no log-probabilities.
    text: str
    prompt_tokens: int
    cached_tokens: int


class Comparison(NamedTuple):
    distance: float  # From 0, the same, to 1, nothing in common.
    positions: int


class NotANumber(Exception):
    """The model's output is NaN."""


class _Logprobs(msgspec.Struct):
    tokens: list[str] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(msgspec.Struct):
    text: str = ""
    logprobs: _Logprobs | None = None


class _Details(msgspec.Struct):
    cached_tokens: _Count | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: _Count = 0
    prompt_tokens_details: _Details | None = None


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage | None = None


def read_answer(reply: bytes) -> Answer:
    """Raises ValueError for what is no completion, and NotANumber."""
    try:
        completion = msgspec.convert(json.loads(reply), _Completion)  # `json` also reads NaN.
    except RecursionError:
        raise ValueError("nested too deeply") from None
    logprobs = completion.choices[0].logprobs or _Logprobs()
    steps = []
    for token, likeliest in zip(logprobs.tokens or (), logprobs.top_logprobs or (), strict=False):
        if not likeliest:
            break
        numbers = {t: v for t, v in likeliest.items() if v is not None and not math.isnan(v)}
        if not numbers:  # JSON has no NaN, so some servers write null.
            raise NotANumber
        steps.append(Step(token, {t: math.exp(min(0.0, v)) for t, v in numbers.items()}))
    usage = completion.usage or _Usage()
    cached = (usage.prompt_tokens_details or _Details()).cached_tokens
    return Answer(steps, completion.choices[0].text, usage.prompt_tokens, cached or 0)


def compare_answers(one: Answer | None, other: Answer | None) -> Comparison:
    """None is an answer of NaN. Without log-probabilities, each greedy word counts as certain."""
    if one is None or other is None:
        return Comparison(1.0, 1)
    if one.steps and other.steps:
        return compare(one.steps, other.steps)
    ours, theirs = ([Step(word, {word: 1.0}) for word in _words(answer)] for answer in (one, other))
    return compare(ours, theirs)


def _words(answer: Answer) -> list[str]:
    """The last marks the end, so that an answer that stops early differs."""
    return [*answer.text.split()[:ANSWER_TOKENS], ""][:ANSWER_TOKENS]


def compare(one: Sequence[Step], other: Sequence[Step]) -> Comparison:
    """Up to and including the first position at which the runs chose different tokens."""
    squares = []  # So that one wholly different position is not lost among several equal ones.
    for ours, theirs in zip(one, other, strict=False):
        squares.append(_total_variation(ours.likeliest, theirs.likeliest) ** 2)
        if ours.token != theirs.token:
            break
    return Comparison(math.sqrt(fmean(squares)) if squares else 0.0, len(squares))


def _total_variation(one: Mapping[str, float], other: Mapping[str, float]) -> float:
    """The share of probability that moved. All the tokens that a run did not list count as one."""
    listed = sum(abs(one.get(token, 0.0) - other.get(token, 0.0)) for token in {*one, *other})
    return min(1.0, (listed + abs(sum(one.values()) - sum(other.values()))) / 2)
