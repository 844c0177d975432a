"""Placement by a policy for each phase: first who streams the answer, then who prefills for it."""

from random import Random

from pdrouter.routing.candidates import Candidates
from pdrouter.routing.policies.base import Decision, Policy, Wait
from pdrouter.routing.policies.simple import Pick
from pdrouter.routing.types import Choice, Job, Phase, Placement, Refusal, Why


class PerPhase(Policy):
    def __init__(self, prefill_policy: Pick, decode_policy: Pick, rng: Random) -> None:
        self._prefill_policy = prefill_policy
        self._decode_policy = decode_policy
        self._rng = rng

    def choose(
        self, job: Job, candidates: Candidates, now: float, waited: float | None
    ) -> Decision:
        decision = self._choose_decoder(job, candidates)
        if not candidates.stand_ins or decision not in (Refusal.NO_WORKER, Refusal.KV_MISMATCH):
            return decision
        free = [w for w in candidates.stand_ins if w.has_room]
        if not free:
            return Wait.FOR_ROOM
        worker = self._decode_policy(free, job, Phase.WHOLE, self._rng)
        return Refusal.LATE if worker is None else Choice(candidates.whole_on(worker))

    def _choose_decoder(self, job: Job, candidates: Candidates) -> Decision:
        phase = Phase.DECODE if candidates.kv_consumers else Phase.WHOLE
        untried = [w for w in candidates.decoders if w.has_room]
        fallback: Decision = Refusal.NO_WORKER
        if len(untried) < len(candidates.decoders):
            fallback = Wait.FOR_ROOM
        while untried:
            decoder = self._decode_policy(untried, job, phase, self._rng)
            if decoder is None:
                return Refusal.LATE
            partners = candidates.partners(decoder)
            if free := [w for w in partners if w.has_room]:
                prefiller = self._prefill_policy(free, job, Phase.PREFILL, self._rng)
                if prefiller is None:
                    return Refusal.LATE
                return Choice(Placement(prefiller.name, decoder.name, Why.PAIR_AVAILABLE))
            if partners:
                fallback = Wait.FOR_ROOM
            elif decoder.spec.serves_whole or not job.runs_model:
                return Choice(candidates.whole_on(decoder))
            elif fallback is Refusal.NO_WORKER:
                fallback = Refusal.KV_MISMATCH
            untried.remove(decoder)
        return fallback
