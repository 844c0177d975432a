"""The default policy. Every term is a time, so unlike workers compare directly.

A job waits in the gateway until some worker can start it soon, without more harm to others than
its own wait is worth.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence, Set
from math import inf
from random import Random
from typing import Final

from pdrouter.routing import tuning
from pdrouter.routing.candidates import Candidates
from pdrouter.routing.latency.prefill import prefill_seconds
from pdrouter.routing.latency.traffic import FLEX, Traffic
from pdrouter.routing.policies.base import Decision, Policy, Wait
from pdrouter.routing.policies.least_time.cost import Search, sharers, turn_of
from pdrouter.routing.policies.least_time.forecast import forecast
from pdrouter.routing.policies.least_time.subsets import SUBSET_WORKERS, Subset, Subsets
from pdrouter.routing.policies.per_phase import PerPhase
from pdrouter.routing.queue import Urgency
from pdrouter.routing.types import (
    DECODE,
    PREFILL,
    TICK_SECONDS,
    Choice,
    Job,
    Obstacle,
    Phase,
    Placement,
    Refusal,
    Share,
    Slo,
    Why,
)
from pdrouter.routing.worker import Worker

MAX_HOMES: Final = 1 << 18
HOME_EVERY_HASHES: Final = 8
MAX_MODELS: Final = 1024


class LeastTime(Policy):
    def __init__(self, slo: Slo, wait_seconds: float, rng: Random) -> None:
        """No job may wait longer than `wait_seconds`."""
        self.lends = True
        self._slo = slo
        self._wait_seconds = wait_seconds
        self._rng = rng
        self._traffic: dict[str | None, Traffic] = {}  # By model.
        self._in_use: dict[Traffic, Sequence[Worker]] = {}  # Since the last tick.
        self._plain = PerPhase(self, self)  # For when there is little or no choice.
        self._homes: OrderedDict[int, str] = OrderedDict()  # Who computed a prefix, by its hash.

    def choose(
        self, job: Job, candidates: Candidates, skip: Set[str], now: float, waited: float | None
    ) -> Decision:
        subsets = _subsets_of(candidates)
        if not job.runs_model or not subsets.all:
            return self._plain.choose(job, candidates, skip, now, None)
        traffic = self._refreshed(job, candidates.workers, now)
        search, sampled = Search(job, traffic, skip, now), self._sample(job, subsets)
        if waited is not None:
            self._constrain(search, waited)
        for subset in sampled:
            search.run(subset)
            if search.decoder is not None:
                return self._decide(search, subset)
        if waited is None or (
            skip and not any(each.serves_without(skip, traffic.overrules_roles) for each in sampled)
        ):
            return self._plain.choose(job, candidates, skip, now, None)
        if search.obstacle is Obstacle.EVICTS_SESSIONS:  # Others need not make room for it too.
            traffic.short_of_memory_at = now
            for candidate in sampled[0].members:
                candidate.worker.prefixes.give_up(job.prefix_hashes)
        return Wait(search.obstacle)

    def _constrain(self, search: Search, waited: float) -> None:
        job, traffic = search.job, search.traffic
        search.waited = waited
        search.yields = traffic.yields(job, search.now)
        search.guards_steps = traffic.keeps_tpot
        search.lookahead = tuning.LOOKAHEAD_SECONDS if search.yields else traffic.lookahead
        search.patience = tuning.LOOKAHEAD_SECONDS + (0.0 if search.yields else waited)
        # Sessions that do not fit take turns, well before their wait would end in a refusal.
        search.may_evict = waited > self._wait_seconds / 2 or (
            job.share is Share.WITHIN and not job.flex
        )
        search.time_left = self._time_for_prefill(job, traffic) - waited
        if search.yields and traffic.top_priority < FLEX:
            search.urgent_ttft = traffic.slo.ttft or traffic.idle_ttft * tuning.ORDER_SLOWDOWN
            if job.is_spare:
                search.guards_steps, search.pace_limit = True, traffic.spare_pace_limit

    def _time_for_prefill(self, job: Job, traffic: Traffic) -> float:
        slo = job.slo or self._slo
        if not slo.ttft or job.flex or not traffic.can_meet_ttft(slo):
            return inf
        return slo.ttft_for(job.tokens) * tuning.MARGIN - traffic.handoff

    def _decide(self, search: Search, subset: Subset) -> Decision:
        prefiller, decoder = search.prefiller, search.decoder
        assert decoder is not None
        first = prefiller or decoder
        # An idle worker is always tried, so that no estimate can bar what would correct it.
        if (
            (search.job.slo or self._slo).refuse_late
            and first.prompts.speed.timed
            and first.ready * tuning.MARGIN > search.time_left
            and first.worker.legs
        ):
            return Refusal.LATE
        search.traffic.note_start(search.job, search.most_cached, search.ttft - first.ready)
        if prefiller is not None:
            placement = Placement(prefiller.name, decoder.name, Why.PAIR_AVAILABLE)
        elif decoder.partners and search.traffic.timed:
            placement = Placement(None, decoder.name, Why.SOONER_WHOLE)
        else:
            placement = subset.candidates.whole_on(decoder.worker)
        return Choice(placement, forecast(search))

    def pick(self, workers: Sequence[Worker], job: Job, phase: Phase, now: float) -> Worker:
        """For one phase, whoever takes the other. Nothing waits, so nothing is barred."""
        traffic = self._refreshed(job, workers, now)
        newest = max([worker.last_pick for worker in workers])
        copies = 1 + max([sharers(worker, job) for worker in workers])

        def cost(worker: Worker) -> float:
            prompts, batch = worker.latency.prompts, worker.latency.batch
            total, cached = 0.0, worker.cached_tokens(job)
            if phase is not DECODE:
                work = prefill_seconds(prompts.speed, job.tokens, cached)
                total += prompts.backlog(now) + prompts.speed.a + work / copies
            if phase is not PREFILL:
                others = batch.others
                total += traffic.answer_tokens * (batch.next_step + others * batch.next_added)
            if phase is DECODE or cached * 2 < job.tokens:
                total *= turn_of(worker, newest, len(workers))
            return total * (1 + worker.latency.retries)

        return min(workers, key=cost)

    def urgency(self, job: Job, candidates: Candidates, now: float) -> Urgency:
        traffic, subsets = self._refreshed(job, candidates.workers, now), _subsets_of(candidates)
        members = self._sample(job, subsets)[0].members if subsets.all else []
        cached = max([c.worker.cached_tokens(job) for c in members if c.computes], default=0)
        work = prefill_seconds(traffic.prefill, job.tokens, cached)
        start_by = self._time_for_prefill(job, traffic) - tuning.LOOKAHEAD_SECONDS
        if traffic.prefill.timed:  # No job is late on a guess.
            start_by -= traffic.prefill.a + work
        due = work * traffic.slowness * tuning.ORDER_SLOWDOWN if start_by == inf else start_by
        return Urgency(due, start_by, work, traffic)

    def on_placed(self, job: Job, first: Worker, fleet: Collection[Worker], now: float) -> None:
        if len(fleet) > SUBSET_WORKERS and job.runs_model:
            self._note_home(job, first.name)

    def on_answered(self, job: Job, worker: Worker, tokens: int) -> None:
        if (traffic := self._traffic.get(_model_of(job, worker))) is not None and not job.flex:
            traffic.note_answer(tokens)

    def tick(self, now: float) -> None:
        for traffic, workers in self._in_use.items():
            traffic.refresh([worker.latency for worker in workers], now)
        self._in_use.clear()

    def with_slo(self, slo: Slo) -> Policy:
        self._slo = slo
        for traffic in self._traffic.values():
            traffic.targets.clear()
            traffic.stale, traffic.ttft_out_of_reach, traffic.tpot_out_of_reach = True, False, False
        return self

    def out_of_reach(self) -> set[str]:
        traffic = self._traffic.values()
        flags = {
            "ttft": any(each.ttft_out_of_reach for each in traffic),
            "tpot": any(each.tpot_out_of_reach for each in traffic),
        }
        return {target for target, flagged in flags.items() if flagged}

    def _refreshed(self, job: Job, workers: Sequence[Worker], now: float) -> Traffic:
        model = _model_of(job, workers[0])
        traffic = self._traffic.get(model)
        if traffic is None:
            if len(self._traffic) >= MAX_MODELS:
                del self._traffic[min(self._traffic, key=lambda m: self._traffic[m].refreshed_at)]
            traffic = self._traffic[model] = Traffic(now)
        slo = job.slo or self._slo
        is_new = slo not in traffic.targets
        traffic.targets[slo] = now
        if is_new or traffic.stale or now - traffic.refreshed_at > 2 * TICK_SECONDS:
            traffic.refresh([worker.latency for worker in workers], now)
        if traffic not in self._in_use:
            self._in_use[traffic] = list(workers)
        return traffic

    def _sample(self, job: Job, subsets: Subsets) -> list[Subset]:
        """In a large fleet: the subset that holds most of the prompt, and others at random."""
        if len(subsets.all) == 1:
            return subsets.all
        first, second = self._rng.sample(subsets.all, 2)
        if second.depth < first.depth:
            first, second = second, first
        home = subsets.by_worker.get(self._home_of(job), first)
        return [home, second if first is home else first]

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


def _model_of(job: Job, worker: Worker) -> str | None:
    """Only a name that a worker lists, so that no client's text is kept."""
    return job.model if worker.models is not None and job.model in worker.models else None


def _subsets_of(candidates: Candidates) -> Subsets:
    if not isinstance(candidates.memo, Subsets):
        candidates.memo = Subsets(candidates)
    return candidates.memo
