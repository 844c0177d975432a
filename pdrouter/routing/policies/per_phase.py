"""Placement by a policy for each phase: first who streams the answer, then who prefills for it."""

from collections.abc import Collection, Set

from pdrouter.routing.candidates import Candidates
from pdrouter.routing.policies.base import Decision, Policy, Wait
from pdrouter.routing.types import Choice, Job, Phase, Placement, Refusal, Slo, Why
from pdrouter.routing.worker import Worker


class PerPhase(Policy):
    def __init__(self, prefill: Policy, decode: Policy) -> None:
        self._prefill = prefill
        self._decode = decode
        self._sides = [prefill] if prefill is decode else [prefill, decode]

    def choose(
        self, job: Job, candidates: Candidates, skip: Set[str], now: float, waited: float | None
    ) -> Decision:
        phase = Phase.DECODE if candidates.kv_consumers else Phase.WHOLE
        decoders = [w for w in candidates.decoders if w.name not in skip]
        untried = [w for w in decoders if w.has_room]
        some_are_full = len(untried) < len(decoders)
        while untried:
            decoder = self._decode.pick(untried, job, phase, now)
            if decoder is None:
                return Refusal.LATE
            partners = [w for w in candidates.partners(decoder) if w.name not in skip]
            if free := [w for w in partners if w.has_room]:
                prefiller = self._prefill.pick(free, job, Phase.PREFILL, now)
                if prefiller is None:
                    return Refusal.LATE
                return Choice(Placement(prefiller.name, decoder.name, Why.PAIR_AVAILABLE))
            if partners:
                some_are_full = True
            elif decoder.spec.serves_whole or not job.runs_model:
                return Choice(candidates.whole_on(decoder))
            untried.remove(decoder)
        free = [w for w in candidates.stand_ins if w.has_room and w.name not in skip]
        if some_are_full or not free:
            return Wait()
        worker = self._decode.pick(free, job, Phase.WHOLE, now)
        return Refusal.LATE if worker is None else Choice(candidates.whole_on(worker))

    def on_placed(self, job: Job, first: Worker, fleet: Collection[Worker], now: float) -> None:
        for side in self._sides:
            side.on_placed(job, first, fleet, now)

    def on_answered(self, job: Job, worker: Worker, tokens: int) -> None:
        for side in self._sides:
            side.on_answered(job, worker, tokens)

    def tick(self, now: float) -> None:
        for side in self._sides:
            side.tick(now)

    def with_slo(self, slo: Slo) -> Policy:
        sides = [side.with_slo(slo) for side in self._sides]
        return PerPhase(sides[0], sides[-1])
