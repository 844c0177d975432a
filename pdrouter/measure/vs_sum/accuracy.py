"""Do the arms give the same answers?

Rounding flips a near tie, and all that follows it differs. So the prompts ask for words that can
only be copied from the prompt: the likeliest token is far ahead, unless the KV cache is damaged.
"""

from collections.abc import Sequence
from itertools import zip_longest
from random import Random
from statistics import fmean

from pdrouter.measure.client.endpoint import Route
from pdrouter.measure.client.loops import closed_loop
from pdrouter.measure.client.sender import Options
from pdrouter.measure.scenarios.drivers import Live
from pdrouter.pair_probe.prompts import ANSWER_TOKENS, LIST_WORDS, recall_prompt
from pdrouter.workloads.request import Request

CONCURRENCY = 8


def ask(driver: Live, count: int, seed: int) -> list[str | None]:
    rng = Random(seed)
    options = Options([recall_prompt(rng) for _ in range(count)], keeps_text=True, label="accuracy")
    requests = [Request(0.0, LIST_WORDS, ANSWER_TOKENS)] * count
    client, usual = driver.client, driver.client.route
    try:
        # Under a chat template, a model may talk about the list and not go on with it.
        for route in dict.fromkeys([client.endpoint.route or Route.COMPLETIONS, usual]):
            client.route = route
            outcome = driver.runner.run(closed_loop(client, requests, options, CONCURRENCY))
            if not all(timing.error for timing in outcome.timings):
                break
    finally:
        client.route = usual
    pairs = zip(outcome.timings, outcome.texts, strict=True)
    return [None if timing.error else text for timing, text in pairs]


def agreement(reference: Sequence[str | None], answers: Sequence[str | None]) -> float:
    """The mean share of an answer that comes before the first difference. None is a failure."""
    return fmean(map(_shared, reference, answers))


def _shared(one: str | None, other: str | None) -> float:
    if one is None or other is None:
        return 0.0
    if one == other:
        return 1.0
    pairs = list(zip_longest(one, other))
    return next(place for place, (a, b) in enumerate(pairs) if a != b) / len(pairs)
