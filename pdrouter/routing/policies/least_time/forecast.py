"""What a search expects of its choice, and what decided it."""

from math import inf
from typing import Final

from pdrouter.routing.policies.least_time.cost import Search
from pdrouter.routing.policies.least_time.subsets import Candidate
from pdrouter.routing.types import DECODE, PREFILL, Factor, Forecast, Option

LISTED: Final = 3  # For each phase, beside the one that was chosen.
FACTORS: Final = [
    Factor.QUEUE,
    Factor.SPEED,
    Factor.CACHE,
    Factor.STALLS,
    Factor.EVICTION,
    Factor.FAILURES,
]


def forecast(search: Search) -> Forecast:
    decoder = search.decoder
    assert decoder is not None
    first = search.prefiller or decoder
    prefillers, decoders = search.ranked[:LISTED], search.decoders[:LISTED]
    if first not in prefillers:
        prefillers.append(first)
    if decoder not in decoders:
        decoders.append(decoder)
    options = [Option(c.name, PREFILL, c.ready, c.cached, c.obstacle) for c in prefillers]
    options += [
        Option(c.name, DECODE, c.step, c.cached if c.cached > 0 else 0, c.answer_obstacle)
        for c in decoders
    ]
    return Forecast(
        search.ttft if first.prompts.speed.timed else None,
        decoder.step if decoder.batch.speed.timed else None,
        tuple(options),
        _factor(first, search.ranked),
    )


def _factor(chosen: Candidate, ranked: list[Candidate]) -> Factor:
    """What most kept the prompt from the worker that would else have computed it soonest."""
    if len(ranked) == 1:
        return Factor.ONLY_ONE
    rival = ranked[0] if ranked[0] is not chosen else ranked[1]
    if rival.obstacle is not None and rival.least_cost < chosen.least_cost:
        return Factor.OBSTACLES
    if rival.cost < chosen.cost:
        return Factor.ANSWER
    queue, priced = rival.backlog - chosen.backlog, rival.cost < inf
    cache = (chosen.cached - rival.cached) * rival.prompts.speed.b
    leads = [
        queue,
        rival.ready - chosen.ready - queue - cache,
        cache + (rival.least_cost - rival.ready) - (chosen.least_cost - chosen.ready),
        rival.stall - chosen.stall if priced else 0.0,
        rival.eviction - chosen.eviction if priced else 0.0,
        (rival.latency.retries - chosen.latency.retries) * rival.least_cost,
    ]
    return FACTORS[leads.index(max(leads))] if sum(leads, 0.0) > 1e-9 else Factor.TURN
