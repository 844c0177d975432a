"""What a search expects of its choice, and what decided it."""

from typing import Final

from pdrouter.routing.policies.least_time.cost import Search
from pdrouter.routing.policies.least_time.subsets import Candidate, Subset
from pdrouter.routing.types import DECODE, PREFILL, Factor, Forecast, Option

LISTED: Final = 3  # For each phase, beside the one that was chosen.


def forecast(search: Search, subset: Subset) -> Forecast:
    decoder = search.decoder
    assert decoder is not None
    first = search.prefiller or decoder
    # Those with more of the prompt in their cache are the ones that an operator asks about.
    others = [c for c in subset.members if c.computes and c.cached >= 0 and c is not first]
    others.sort(key=_most_cached)
    options = [
        Option(c.name, PREFILL, c.ready, c.cached, c.obstacle) for c in (first, *others[:LISTED])
    ]
    decoders = [c for c in subset.decoders if c.usable and c is not decoder]
    decoders.sort(key=_answer_cost_of)
    options += [
        Option(c.name, DECODE, c.step, max(0, c.cached), c.answer_obstacle)
        for c in (decoder, *decoders[:LISTED])
    ]
    return Forecast(
        search.ttft if first.prompts.speed.timed else None,
        decoder.step if decoder.batch.speed.timed else None,
        tuple(options),
        _factor(first, others),
    )


def _factor(chosen: Candidate, others: list[Candidate]) -> Factor:
    """The term by which the prompt's worker most leads the next best."""
    rival = min([c for c in others if c.obstacle is None], key=_cost_of, default=None)
    if rival is None:
        return Factor.OBSTACLES if others else Factor.ONLY_ONE
    if rival.cost < chosen.cost:
        return Factor.ANSWER
    cache = (chosen.cached - rival.cached) * rival.prompts.speed.b
    leads = {
        Factor.TURN: (rival.cost - chosen.cost) / 8,
        Factor.QUEUE: rival.backlog - chosen.backlog,
        Factor.SPEED: rival.ready - rival.backlog - (chosen.ready - chosen.backlog) - cache,
        Factor.CACHE: cache,
        Factor.STALLS: rival.stall - chosen.stall,
        Factor.EVICTION: rival.eviction - chosen.eviction,
        Factor.FAILURES: (rival.latency.failing - chosen.latency.failing) * rival.cost,
    }
    return max(leads, key=leads.__getitem__)


def _most_cached(candidate: Candidate) -> tuple[int, float]:
    return -candidate.cached, candidate.cost


def _cost_of(candidate: Candidate) -> float:
    return candidate.cost


def _answer_cost_of(candidate: Candidate) -> float:
    return candidate.answer_cost
