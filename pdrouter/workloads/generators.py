"""Seeded synthetic workloads, with Poisson arrivals."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from random import Random
from types import MappingProxyType

from msgspec.structs import replace

from pdrouter.workloads.lengths import Lengths, LogNormal, read_quantiles
from pdrouter.workloads.request import BLOCK_TOKENS, MAX_PAUSE_SECONDS, Request, block_tokens_for

QUESTIONS_PER_DOCUMENT = 4
OPEN_DOCUMENTS = 16
QUESTION_TOKENS = 128
SESSION_TOKENS = 131_072  # A session ends before a prompt and its answer pass this.
REAL = read_quantiles()


@dataclass(frozen=True)
class Draws:
    prompts: Iterator[int]
    answers: Iterator[int]
    rng: Random
    scale: float  # The mean prompt length that was asked for, over the preset's own.


# A request that follows none gets its time later.
Pattern = Callable[[Draws], Iterator[Request]]


def _unrelated(draws: Draws) -> Iterator[Request]:
    return map(Request, itertools.repeat(0.0), draws.prompts, draws.answers)


def _documents(draws: Draws) -> Iterator[Request]:
    """Each document is asked a few questions, among the questions about others."""
    ids = itertools.count()
    documents: dict[int, tuple[int, tuple[int, ...]]] = {}
    while True:
        place = draws.rng.randrange(OPEN_DOCUMENTS)
        if place not in documents or draws.rng.random() < 1 / QUESTIONS_PER_DOCUMENT:
            tokens = next(draws.prompts)
            shared = max(0, tokens - QUESTION_TOKENS) // BLOCK_TOKENS
            documents[place] = tokens, tuple(itertools.islice(ids, shared))
        tokens, blocks = documents[place]
        yield Request(0.0, tokens, next(draws.answers), blocks)


def _sessions(draws: Draws) -> Iterator[Request]:
    """Each turn's prompt is the one before, its answer, and a tool's result.

    Shorter results give a miniature, whose opening, limit and pauses shrink alike.
    """
    rng, scale = draws.rng, min(1.0, draws.scale)
    size = block_tokens_for(scale * REAL["agentic opening"].mean)
    system = tuple(range(int(scale * REAL["agentic system"].median) // size))
    ids, index = itertools.count(len(system)), 0
    while True:
        blocks, follows, pause = system, None, 0.0
        tokens = max(1, round(scale * REAL["agentic opening"].draw(rng)))
        for _ in range(round(REAL["agentic turns"].draw(rng))):
            answer = next(draws.answers)
            if follows is None:
                tokens = max(1, min(tokens, SESSION_TOKENS - answer))
            elif tokens + answer > scale * SESSION_TOKENS:
                break
            whole = tokens // size
            blocks = blocks[:whole] + tuple(itertools.islice(ids, max(0, whole - len(blocks))))
            yield Request(pause, tokens, answer, blocks, follows, block_tokens=size)
            follows, index = index, index + 1
            tokens += answer + next(draws.prompts)
            pause = scale * REAL["agentic pause"].draw(rng)


@dataclass(frozen=True)
class Preset:
    input: Lengths
    output: Lengths
    pattern: Pattern = _unrelated
    assumed: str = ""  # What in it is not a published figure, where some of it is.


# The last four have the input lengths of MLPerf Inference's data sets. Its rules forbid reusing
# KV, so those prompts share nothing.
PRESETS: Mapping[str, Preset] = MappingProxyType(
    {
        "fixed": Preset(LogNormal(1024), LogNormal(128)),
        "chat": Preset(LogNormal(1155, 0.9, 16_384), LogNormal(211, 0.8, 2048)),
        "long-context": Preset(
            LogNormal(32_000, 0.6, 120_000), LogNormal(300, 0.7, 4096), _documents
        ),
        "agentic": Preset(
            REAL["agentic input"],
            REAL["agentic output"],
            _sessions,
            f"one system prompt for all sessions, and no pause over {MAX_PAUSE_SECONDS:g} s",
        ),
        "gpt-oss-120b": Preset(
            REAL["gpt-oss-120b input"],
            LogNormal(1278.2, 0.8, 10_000),
            assumed="the spread of the answers' lengths",
        ),
        "llama-3.1-8b": Preset(
            REAL["llama-3.1-8b input"],
            LogNormal(128, 0.0, 128),
            assumed="that every answer reaches its cap",
        ),
        "llama-2-70b": Preset(
            REAL["llama-2-70b input"],
            REAL["llama-2-70b output"],
            assumed="that the model's answers spread in length as the data set's own do",
        ),
        "deepseek-r1": Preset(
            REAL["deepseek-r1 input"],
            REAL["deepseek-r1 output"],
            assumed="that an answer's length does not depend on its prompt's",
        ),
    }
)


def generate(
    name: str,
    count: int,
    per_second: float = 1.0,
    seed: int = 0,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    length_ratio: float = 1.0,
) -> list[Request]:
    """`count` requests of a preset, with other mean lengths if given. The rate counts each turn."""
    preset = PRESETS[name]
    # A source each, so that a change to one length leaves the rest of the workload as it was.
    prompts = preset.input.with_mean(input_tokens).draws(Random(f"input {seed}"))
    answers = preset.output.with_mean(output_tokens).draws(Random(f"output {seed}"))
    if length_ratio < 1:
        prompts = _shortened(prompts, length_ratio, Random(f"input ratio {seed}"))
        answers = _shortened(answers, length_ratio, Random(f"output ratio {seed}"))
    scale = input_tokens / preset.input.mean if input_tokens else 1.0
    drawn = preset.pattern(Draws(prompts, answers, Random(f"pattern {seed}"), scale))
    return with_poisson_arrivals(list(itertools.islice(drawn, count)), per_second, seed)


def _shortened(lengths: Iterator[int], ratio: float, rng: Random) -> Iterator[int]:
    return (rng.randint(max(1, round(length * ratio)), length) for length in lengths)


def with_poisson_arrivals(requests: list[Request], per_second: float, seed: int) -> list[Request]:
    rng, now, timed = Random(f"arrivals {seed}"), 0.0, []
    openers = sum(request.follows is None for request in requests)
    for r in requests:
        if r.follows is None:
            timed.append(replace(r, at=now))
            now += rng.expovariate(per_second * openers / len(requests))
        else:
            timed.append(r)
    return timed
