"""Seeded synthetic workloads, with Poisson arrivals."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from random import Random
from statistics import NormalDist
from types import MappingProxyType

from msgspec import structs

from pdrouter.workloads.request import BLOCK_TOKENS, MAX_TOKENS, Request

QUESTIONS_PER_DOCUMENT = 4
OPEN_DOCUMENTS = 16
QUESTION_TOKENS = 128
SYSTEM_PROMPT_BLOCKS = 8
MEAN_TURNS = 8
MEAN_THINK_SECONDS = 2.0
SESSION_TOKENS = 120_000  # A session ends before its context passes this.


@dataclass(frozen=True)
class Lengths:
    """Log-normal and capped, with this mean after the cap."""

    mean: float
    spread: float = 0.0  # The standard deviation of the logarithm. At 0, all are the mean.
    cap: int = MAX_TOKENS

    def with_mean(self, mean: int | None) -> "Lengths":
        if mean is None:
            return self
        return replace(self, mean=mean, cap=min(MAX_TOKENS, round(self.cap * mean / self.mean)))

    def draws(self, rng: Random) -> Iterator[int]:
        if not self.spread or self.mean >= self.cap:
            return itertools.repeat(round(self.mean))
        centre = self._centre()
        lengths = (rng.lognormvariate(centre, self.spread) for _ in itertools.count())
        return (max(1, min(self.cap, round(length))) for length in lengths)

    def _centre(self) -> float:
        below, spread = NormalDist().cdf, self.spread
        low = math.log(self.mean) - spread**2 / 2
        high = low + 10
        for _ in range(40):
            centre = (low + high) / 2
            edge = (math.log(self.cap) - centre) / spread
            uncapped = math.exp(centre + spread**2 / 2) * below(edge - spread)
            too_short = uncapped + self.cap * below(-edge) < self.mean
            low, high = (centre, high) if too_short else (low, centre)
        return low


# Takes prompt lengths and answer lengths. A request that follows none gets its time later.
Pattern = Callable[[Iterator[int], Iterator[int], Random], Iterator[Request]]


def _unrelated(prompts: Iterator[int], answers: Iterator[int], rng: Random) -> Iterator[Request]:
    return map(Request, itertools.repeat(0.0), prompts, answers)


def _documents(prompts: Iterator[int], answers: Iterator[int], rng: Random) -> Iterator[Request]:
    """Each document is asked a few questions, among the questions about others."""
    ids = itertools.count()
    documents: dict[int, tuple[int, tuple[int, ...]]] = {}
    while True:
        place = rng.randrange(OPEN_DOCUMENTS)
        if place not in documents or rng.random() < 1 / QUESTIONS_PER_DOCUMENT:
            tokens = next(prompts)
            shared = max(0, tokens - QUESTION_TOKENS) // BLOCK_TOKENS
            documents[place] = tokens, tuple(itertools.islice(ids, shared))
        tokens, blocks = documents[place]
        yield Request(0.0, tokens, next(answers), blocks)


def _sessions(additions: Iterator[int], answers: Iterator[int], rng: Random) -> Iterator[Request]:
    """Each turn's prompt is the one before, its answer, and a tool's result."""
    ids = itertools.count(SYSTEM_PROMPT_BLOCKS)
    follows = None
    for index in itertools.count():
        if follows is None:
            blocks = tuple(range(SYSTEM_PROMPT_BLOCKS))
            tokens, think = SYSTEM_PROMPT_BLOCKS * BLOCK_TOKENS + next(additions), 0.0
        blocks += tuple(itertools.islice(ids, tokens // BLOCK_TOKENS - len(blocks)))
        answer = next(answers)
        yield Request(think, tokens, answer, blocks, follows)
        tokens += answer + next(additions)
        think = rng.expovariate(1 / MEAN_THINK_SECONDS)
        follows = index if rng.random() >= 1 / MEAN_TURNS and tokens < SESSION_TOKENS else None


@dataclass(frozen=True)
class Preset:
    input: Lengths
    output: Lengths
    pattern: Pattern = _unrelated
    assumed: str = ""  # What in it is not a published figure, where some of it is.


_MLPERF_ASSUMED = "the mean input length, and the spread of both lengths"

# MLPerf Inference publishes the caps, and the mean output of all but Llama 3.1 8B. Its rules
# forbid reusing KV, so those prompts share nothing.
PRESETS: Mapping[str, Preset] = MappingProxyType(
    {
        "fixed": Preset(Lengths(1024), Lengths(128)),
        "chat": Preset(Lengths(1155, 0.9, 16_384), Lengths(211, 0.8, 2048)),
        "long-context": Preset(Lengths(32_000, 0.6, 120_000), Lengths(300, 0.7, 4096), _documents),
        "agentic": Preset(Lengths(1000, 1.0, 16_384), Lengths(300, 0.9, 4096), _sessions),
        "gpt-oss-120b": Preset(
            Lengths(5000, 0.7, 15_330), Lengths(1278.2, 0.8, 10_000), assumed=_MLPERF_ASSUMED
        ),
        "llama-3.1-8b": Preset(
            Lengths(800, 0.45, 2048),
            Lengths(128, 0.0, 128),
            assumed="the input lengths under their cap, and that every answer reaches its cap",
        ),
        "llama-2-70b": Preset(
            Lengths(220, 0.8, 1024), Lengths(294.45, 0.6, 1024), assumed=_MLPERF_ASSUMED
        ),
        "deepseek-r1": Preset(
            Lengths(800, 0.6, 3136), Lengths(3886.2, 1.0, 20_000), assumed=_MLPERF_ASSUMED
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
    drawn = preset.pattern(prompts, answers, Random(f"pattern {seed}"))
    return with_poisson_arrivals(list(itertools.islice(drawn, count)), per_second, seed)


def _shortened(lengths: Iterator[int], ratio: float, rng: Random) -> Iterator[int]:
    return (rng.randint(max(1, round(length * ratio)), length) for length in lengths)


def with_poisson_arrivals(requests: list[Request], per_second: float, seed: int) -> list[Request]:
    rng, now, timed = Random(f"arrivals {seed}"), 0.0, []
    openers = sum(request.follows is None for request in requests)
    for r in requests:
        if r.follows is None:
            timed.append(structs.replace(r, at=now))
            now += rng.expovariate(per_second * openers / len(requests))
        else:
            timed.append(r)
    return timed
