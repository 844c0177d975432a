"""The default policy. Every term is a time, so unlike workers compare directly.

With targets, a placement that would make anyone miss is passed over, and a request waits in the
gateway until a worker is about to be free.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence, Set
from math import inf
from random import Random
from typing import Final

from pdrouter.routing.candidates import Candidates
from pdrouter.routing.latency.fleet_stats import FleetStats
from pdrouter.routing.policies.base import Decision, Policy, Wait
from pdrouter.routing.policies.least_time.cost import CAUTION, Constraints, CostSearch, cheapest
from pdrouter.routing.policies.least_time.packing import Packing
from pdrouter.routing.policies.least_time.subsets import SUBSET_WORKERS, Subset, Subsets
from pdrouter.routing.policies.per_phase import PerPhase
from pdrouter.routing.types import Job, Phase
from pdrouter.routing.worker import Worker

MAX_HOMES: Final = 1 << 18
HOME_EVERY_HASHES: Final = 8
PATIENCE_SECONDS: Final = 1.0  # With a TPOT target alone.
HANDOFF_SHARE: Final = 0.12  # Of the TTFT target: for the handoff, and for sharing a step.


class LeastTime(Policy):
    def __init__(self, stats: FleetStats, rng: Random) -> None:
        self.lends = True
        self._stats = stats
        self._rng = rng
        self._packing = Packing(stats)
        self._plain = PerPhase(self, self)  # For when there is little or no choice.
        self._homes: OrderedDict[int, str] = OrderedDict()  # Who computed a prefix, by its hash.

    def tick(self, fleet: Collection[Worker], queued: int, now: float) -> None:
        self._packing.update(fleet, queued, now)

    def longest_wait(self, job: Job, work: float) -> float:
        return self._limit(job) - work * CAUTION

    def on_placed(self, job: Job, first: Worker, fleet: Collection[Worker], now: float) -> None:
        if job.runs_model:
            self._stats.note_wait(first.latency.prompts.backlog(now))
            if self._stats.gateways > 1:
                self._packing.recent_sizes.append(first.uncached_tokens(job))
            if len(fleet) > SUBSET_WORKERS:
                self._note_home(job, first.name)

    def pick(self, workers: Sequence[Worker], job: Job, phase: Phase, now: float) -> Worker:
        return cheapest(workers, job, phase, self._stats, now)

    def choose(
        self, job: Job, candidates: Candidates, skip: Set[str], now: float, waited: float | None
    ) -> Decision:
        subsets = candidates.memo
        if not isinstance(subsets, Subsets):
            subsets = candidates.memo = Subsets(candidates)
        if not job.runs_model or not subsets.all:
            return self._plain.choose(job, candidates, skip, now, None)
        stats, sampled = self._stats, self._subsets_for(job, subsets)
        if not stats.longest_timed or stats.ttft == stats.tpot == inf:
            waited = None  # No job waits on a guess, or for no target.
        may_wait = waited is not None
        time_left = inf if waited is None else self._limit(job) - waited
        band = self._band(job, sampled[0]) if may_wait and self._packing.has_bands else -1.0
        constraints = Constraints(time_left, may_wait, self._packing.saturated, band, skip)
        best = self._search(job, sampled, constraints, now)
        if best.cost == inf and (waited is None or not self._holds_out(best, waited, time_left)):
            constraints.time_left, constraints.minds_obstacles, constraints.band = inf, False, -1.0
            best = self._search(job, sampled, constraints, now)
        if best.cost < inf:
            return best.choice()
        if not may_wait or (skip and not any(self._serves_without(skip, s) for s in sampled)):
            return self._plain.choose(job, candidates, skip, now, None)
        return Wait(best.quickest if best.quickest < inf else 0.0, best.misfit)

    def _serves_without(self, skip: Set[str], subset: Subset) -> bool:
        return any(
            (decoder.serves_whole and (self._stats.timed or not decoder.meant_to_decode))
            or any(partner.name not in skip for partner in decoder.partners)
            for decoder in subset.decoders
            if decoder.worker.name not in skip
        )

    def _holds_out(self, best: CostSearch, waited: float, time_left: float) -> bool:
        """Whether to wait for a place inside the targets. Unless it may be refused, a job does not
        spend its TTFT on waiting for a TPOT that may be out of reach."""
        stats = self._stats
        if stats.slo.refuse_late:
            return True
        if stats.ttft == inf:
            return waited < PATIENCE_SECONDS
        return waited < stats.ttft / 2 if best.could_start else time_left > 0

    def _limit(self, job: Job) -> float:
        stats = self._stats
        return stats.ttft * (1 - HANDOFF_SHARE) + stats.slo.ttft_per_token * job.tokens

    def _band(self, job: Job, subset: Subset) -> float:
        return self._packing.band_of(min([c.worker.uncached_tokens(job) for c in subset.members]))

    def _search(
        self, job: Job, subsets: list[Subset], constraints: Constraints, now: float
    ) -> CostSearch:
        best: CostSearch | None = None
        for subset in subsets:
            self._packing.arrange(subset)
            search = CostSearch(job, subset, self._stats, constraints, now)
            if best is None or search.cost < best.cost:
                best = search
            if best.cost < inf and best.wait <= best.quickest:
                break
        assert best is not None
        return best

    def _subsets_for(self, job: Job, subsets: Subsets) -> list[Subset]:
        """In a large fleet: the subset that holds most of the prompt, and others at random."""
        if len(subsets.all) == 1:
            return subsets.all
        first, second = self._rng.sample(subsets.all, 2)
        if second.depth < first.depth:
            first, second = second, first
        home = subsets.by_worker.get(self._home_of(job), first)
        return [home, first if second is home else second]

    def _home_of(self, job: Job) -> str:
        held = job.held
        if held and held[holder := max(held, key=held.__getitem__)] > job.tokens / 4:
            return holder
        for digest, tokens in reversed(job.prefix_hashes):
            if tokens < job.tokens / 4:
                break
            if digest in self._homes:
                return self._homes[digest]
        return ""

    def _note_home(self, job: Job, worker: str) -> None:
        homes = self._homes
        for digest, _ in (
            job.prefix_hashes[HOME_EVERY_HASHES - 1 :: HOME_EVERY_HASHES] + job.prefix_hashes[-2:]
        ):
            homes[digest] = worker
            homes.move_to_end(digest)
        while len(homes) > MAX_HOMES:
            homes.popitem(last=False)
