"""The cheapest placement of one job in one subset.

Its cost is in seconds: those that the request takes, and those that it takes from others. Harm
to others, such as a stall that makes an answer miss its pace, also bars a worker until the job
has waited as long as that harm is worth.
"""

from collections.abc import Set
from math import inf, log2
from operator import attrgetter
from typing import Final

from pdrouter.routing import tuning
from pdrouter.routing.latency.model import STEPS_PER_HANDOFF
from pdrouter.routing.latency.prefill import prefill_seconds
from pdrouter.routing.latency.traffic import Traffic
from pdrouter.routing.policies.least_time.subsets import Candidate, Subset
from pdrouter.routing.types import Job, Obstacle
from pdrouter.routing.worker import Worker

# An engine takes so many in one step, so they are sent whatever is believed of its speed.
LEAST_LINE_TOKENS: Final = 2048
HOT_PROMPTS: Final = 8  # With so many in one line, a prefix is worth a copy anywhere.
LEAST_CACHED_SHARE: Final = 16  # A match of under one in so many hashes is not looked for.
LEAST_COST, COST, ANSWER_COST = map(attrgetter, ("least_cost", "cost", "answer_cost"))
BACKLOG = attrgetter("backlog")
SOONEST_LAST: Final = [
    Obstacle.BUSY,  # Which only stands for no other.
    Obstacle.KV_FULL,
    Obstacle.EVICTS_SESSIONS,
    Obstacle.SATURATED,
    Obstacle.SLOW_TOKENS,
    Obstacle.STALLS_OTHERS,
]


class Search:
    """After `run`, `decoder` is None if the job has to wait, for `obstacle`."""

    def __init__(self, job: Job, traffic: Traffic, skip: Set[str], now: float) -> None:
        self.job = job
        self.context_tokens = job.context_tokens
        self.traffic = traffic
        self.skip = skip
        self.now = now
        # As they stand, these let the job start wherever there is room.
        self.waited = 0.0
        self.lookahead = inf  # The longest line that counts as free.
        self.patience = inf  # The most harm that it may do to answers.
        self.may_evict = True
        self.time_left = inf  # For its prefill.
        self.pace_limit = traffic.pace_limit
        self.guards_steps = False  # Whether a step over that limit is harm, or just a cost.
        self.yields = False  # To more urgent work, which has the next for its first tokens.
        self.urgent_ttft = inf
        self.obstacle = Obstacle.BUSY
        self.cost = inf
        self.prefiller: Candidate | None = None
        self.decoder: Candidate | None = None
        self.ttft = 0.0
        self.most_cached = 0
        self.ranked: list[Candidate] = []  # For the prompt, by the least that each could cost.
        self.decoders: list[Candidate] = []  # For the answer, likewise.
        self._newest = self._among = 0
        self._is_hot = False

    def run(self, subset: Subset) -> None:
        """The job starts if some free worker could take it, and then takes the cheapest of all."""
        free, busy = self._survey(subset)
        self._estimate(free)
        free.sort(key=LEAST_COST)
        for first in free:
            if self._judge(first) is None:
                break
        else:
            if self.obstacle is Obstacle.EVICTS_SESSIONS:  # But it may fit on a busy worker.
                self._estimate(busy)
                self.obstacle = self.obstacle if all(map(self._judge, busy)) else Obstacle.BUSY
            return
        # A long prompt that can wait leaves some worker soon free for one that cannot.
        long = self.urgent_ttft / 2
        if first.seconds > long and len(free) == 1 and busy and min(map(BACKLOG, busy)) > long / 2:
            return
        self._estimate(busy)
        ranked = self.ranked = free + busy
        if self.most_cached:
            self._credit_cache(ranked)
        ranked.sort(key=LEAST_COST)
        if starters := self._starters(ranked, subset.is_regular):
            self._pair(starters, subset)

    def _survey(self, subset: Subset) -> tuple[list[Candidate], list[Candidate]]:
        """Of those that could compute the prompt, the ones that can begin soon, and the rest."""
        now, lookahead, skip = self.now, self.lookahead, self.skip
        free: list[Candidate] = []
        busy: list[Candidate] = []
        newest = self.most_cached = 0
        spare = self.guards_steps and self.job.is_spare
        keeps_roles = not self.traffic.overrules_roles
        for candidate in subset.members:
            worker, prompts = candidate.worker, candidate.prompts
            candidate.cached, candidate.cost = -1, inf
            backlog = prompts.backlog(now) if prompts.line else prompts.unseen_seconds
            usable = len(worker.legs) < worker.spec.max_inflight and candidate.name not in skip
            # Steps are cheaper beside prompts than alone, so estimates lag when the mix changes.
            if spare and candidate.batch.paced and candidate.latency.seen_pace > self.pace_limit:
                usable = False
            candidate.backlog, candidate.usable = backlog, usable
            if worker.last_pick > newest:
                newest = worker.last_pick
            if not (usable and candidate.computes):
                continue
            has_line = prompts.unseen_seconds or prompts.due_tokens > LEAST_LINE_TOKENS
            # One that may not be given the prompt yet would only let it into others' lines.
            is_kept = keeps_roles and candidate.meant_to_decode and not candidate.lends
            candidate.is_free = not (is_kept or (has_line and backlog > lookahead))
            (free if candidate.is_free else busy).append(candidate)
        self._newest, self._among = newest, len(subset.members)
        return free, busy

    def _estimate(self, candidates: list[Candidate]) -> None:
        """When each would have computed the prompt."""
        job = self.job
        tokens, hashes, exact = job.tokens, job.prefix_hashes, job.held is not None
        digest = hashes[len(hashes) // LEAST_CACHED_SHARE][0] if hashes else 0
        for candidate in candidates:
            worker, speed, cached = candidate.worker, candidate.prompts.speed, 0
            if exact or digest in worker.prefixes.spans:
                cached = worker.cached_tokens(job)
                if cached > self.most_cached:
                    self.most_cached = cached
            seconds = prefill_seconds(speed, tokens, cached)
            candidate.cached, candidate.seconds = cached, seconds
            candidate.least_cost = candidate.ready = candidate.backlog + speed.a + seconds
            candidate.is_judged, candidate.obstacle = False, None

    def _starters(self, ranked: list[Candidate], regular: bool) -> list[Candidate]:
        """Those that may compute the prompt, cheapest first. None if a cache is worth a wait."""
        starters: list[Candidate] = []
        holder, best = None, inf
        for candidate in ranked:
            # Where any two can pair, the best two are enough for every decoder.
            if candidate.least_cost >= best and regular and len(starters) > 1:
                break
            if self._price_prompt(candidate) is None:
                starters.append(candidate)
                best = candidate.cost if candidate.cost < best else best
            elif holder is None and candidate.cached == self.most_cached > 0:
                holder = candidate
        starters.sort(key=COST)
        if holder is not None and holder.cost < best and holder.cached > starters[0].cached:
            self.obstacle = holder.obstacle or Obstacle.BUSY
            return []
        return starters

    def _price_prompt(self, candidate: Candidate) -> Obstacle | None:
        obstacle = candidate.obstacle if candidate.is_judged else self._judge(candidate)
        cost = candidate.least_cost + candidate.stall + candidate.eviction
        if candidate.ready > self.time_left:
            cost += tuning.MISS_SECONDS
        if self._is_hot or candidate.cached * 2 < self.job.tokens:
            cost *= turn_of(candidate.worker, self._newest, self._among)
        candidate.cost = cost * (1 + candidate.latency.retries)
        return obstacle

    def _judge(self, candidate: Candidate) -> Obstacle | None:
        """What the prompt would take from others there, and whether that bars it."""
        batch = candidate.batch
        obstacle, stall, eviction = None, 0.0, self._eviction(candidate)
        if eviction:
            obstacle = self._memory_obstacle(eviction)
            # Room may come at any time, so it is expected after as long again.
            eviction = self.waited if eviction == inf else eviction * tuning.RECOMPUTE_WEIGHT
        if batch.paced:
            latency = candidate.latency
            latency.settle(self.now)
            spare = self.pace_limit - batch.next_step - latency.stall_per_token
            behind = latency.behind + candidate.seconds / tuning.MARGIN
            stall = batch.paced * self.traffic.share_missing(behind, spare) * tuning.MISS_SECONDS
            if obstacle is None and stall > self.patience:
                obstacle = Obstacle.STALLS_OTHERS
        if batch.count or candidate.meant_to_decode:
            # In full, prompts would queue for seconds rather than stall a large batch briefly.
            stall += candidate.seconds * log2(1 + batch.count + candidate.meant_to_decode)
        if obstacle is None and not candidate.pairs and self.guards_steps:
            obstacle = self._step_obstacle(candidate)
        if obstacle is not None:
            self._note(obstacle)
        elif self.yields and not candidate.is_free:
            obstacle = Obstacle.BUSY
        candidate.is_judged, candidate.obstacle = True, obstacle
        candidate.stall, candidate.eviction = stall, eviction
        return obstacle

    def _eviction(self, candidate: Candidate) -> float:
        """The time to compute again what sessions would lose. Infinite if it does not fit."""
        worker, tokens = candidate.worker, self.context_tokens
        prefixes = worker.prefixes
        free = worker.kv_room - prefixes.pinned
        spare = free - prefixes.recent.tokens - worker.kv_headroom
        if tokens <= spare:
            return 0.0
        shared = prefixes.in_use(self.job.prefix_hashes)[0] if candidate.cached else 0
        if tokens - shared > free and worker.legs:
            return inf
        kept = max(0, candidate.cached - shared)
        added = tokens - shared - kept
        # The headroom is for sessions that are there already.
        if added <= kept or added <= spare or not (worker.legs or prefixes.recent.tokens):
            return 0.0
        return min(added, added - spare) * prefixes.reuse * self.traffic.prefill.b

    def _memory_obstacle(self, eviction: float) -> Obstacle | None:
        if eviction == inf:
            return Obstacle.KV_FULL
        return Obstacle.EVICTS_SESSIONS if eviction and not self.may_evict else None

    def _credit_cache(self, candidates: list[Candidate]) -> None:
        """A miss takes time from later requests too, unless the copy that it makes serves many."""
        most, traffic, copies = self.most_cached, self.traffic, 1
        for each in candidates:
            if each.cached == most and len(each.prompts.line) > 1:
                copies = max(copies, 1 + sharers(each.worker, self.job))
        self._is_hot = copies > HOT_PROMPTS
        extra = (1 + tuning.RECOMPUTE_WEIGHT * traffic.busy_share) / copies - 1
        extra = -1.0 if self._is_hot else extra
        for each in candidates:
            speed = traffic.prefill if extra > 0 else each.prompts.speed
            each.least_cost += prefill_seconds(speed, most, each.cached) * extra

    def _rank_decoders(self, subset: Subset) -> list[Candidate]:
        """By the answer's steps, and what it adds to those of the others there."""
        traffic, tokens, decoders = self.traffic, self.context_tokens, self.decoders
        length, pace, worth = traffic.answer_tokens, traffic.pace, traffic.price * traffic.prefill.b
        streamed = self.job.streamed
        decoders.clear()
        for candidate in subset.decoders:
            if not candidate.usable:
                continue
            batch = candidate.batch
            added, others = batch.speed.c * tokens, batch.others
            step = candidate.step = batch.next_step + added
            cost = step + others * (batch.next_added + added)
            candidate.packs = packs = (
                worth > 0 and candidate.lends and (streamed or batch.paced > 0)
            )
            if packs:
                # Prompts would take up its slack anyway, so what counts is its share of the worker.
                share = step / (others + 1) * worth / candidate.prompts.speed.b
                cost = (cost if step > pace else pace) + share
            candidate.answer_cost, candidate.answer_obstacle = cost * length, None
            decoders.append(candidate)
        decoders.sort(key=ANSWER_COST)
        return decoders

    def _step_obstacle(self, candidate: Candidate) -> Obstacle | None:
        batch = candidate.batch
        over = (batch.next_step + batch.speed.c * self.context_tokens) / self.pace_limit - 1
        missing = min(1.0, over / (1 - tuning.MARGIN) - 1 / 2) * (batch.paced + self.yields)
        harms = batch.others and missing * tuning.MISS_SECONDS > self.patience
        return Obstacle.SLOW_TOKENS if harms else None

    def _pair(self, starters: list[Candidate], subset: Subset) -> None:
        traffic, least = self.traffic, starters[0].cost
        for candidate in self._rank_decoders(subset):
            cost = candidate.answer_cost
            if cost + least >= self.cost:
                return
            obstacle, delay = None, candidate.latency.admission_delay(self.now)
            if delay > self.lookahead:
                obstacle = Obstacle.SATURATED
            elif candidate.step > self.pace_limit and self.guards_steps and candidate.batch.others:
                excess = (candidate.step - self.pace_limit) * (candidate.batch.others + 1)
                cost += excess * (1 + traffic.price) * traffic.answer_tokens
                obstacle = self._step_obstacle(candidate)
            if obstacle is not None:
                candidate.answer_obstacle = obstacle
                self._note(obstacle)
                continue
            cost += delay
            cost *= 1 + candidate.latency.retries
            turn = 1.0 if candidate.packs else turn_of(candidate.worker, self._newest, self._among)
            # Until speeds are known, roles decide.
            if candidate.serves_whole and (
                not candidate.meant_to_decode or traffic.overrules_roles
            ):
                whole = cost * turn if candidate.cached * 2 < self.job.tokens else cost
                if whole + candidate.least_cost < self.cost and not self._price_prompt(candidate):
                    self._keep(whole + candidate.cost, None, candidate, candidate.ready)
                if not traffic.timed:
                    continue
            if candidate.partners:
                self._offer_handoff(candidate, cost * turn, starters, subset.labelled)

    def _offer_handoff(
        self, decoder: Candidate, cost: float, starters: list[Candidate], labelled: bool
    ) -> None:
        latency = decoder.latency
        if cost + starters[0].cost + STEPS_PER_HANDOFF * decoder.step >= self.cost:
            return
        if decoder.cached < 0:
            decoder.cached = decoder.worker.cached_tokens(self.job)
        eviction = self._eviction(decoder)
        if eviction and (obstacle := self._memory_obstacle(eviction)):
            decoder.answer_obstacle = obstacle
            self._note(obstacle)
            return
        cost += eviction * tuning.RECOMPUTE_WEIGHT
        for prefiller in starters:
            if cost + prefiller.cost >= self.cost:
                return
            if prefiller.worker not in decoder.partners:
                continue
            link = latency.links[decoder.worker.distance_to(prefiller.worker) if labelled else 1]
            handoff = link.a + link.b * (self.job.tokens - decoder.cached)
            handoff += STEPS_PER_HANDOFF * decoder.step
            harm = 0.0
            if (stall := decoder.backlog - prefiller.ready) > 0:
                missing = self.traffic.share_missing(stall, self.pace_limit - decoder.step)
                harm = stall + missing * tuning.MISS_SECONDS
            total = cost + prefiller.cost + handoff + harm
            self._keep(total, prefiller, decoder, prefiller.ready + handoff)
            if not labelled:
                return

    def _keep(
        self, cost: float, prefiller: Candidate | None, decoder: Candidate, ttft: float
    ) -> None:
        if cost < self.cost:
            self.cost, self.prefiller, self.decoder, self.ttft = cost, prefiller, decoder, ttft

    def _note(self, obstacle: Obstacle) -> None:
        """The job waits for the one that should pass soonest."""
        if SOONEST_LAST.index(obstacle) > SOONEST_LAST.index(self.obstacle):
            self.obstacle = obstacle


def turn_of(worker: Worker, newest: int, among: int) -> float:
    """A factor on the cost of a worker that was picked lately, unless it has the prompt.

    Costs that differ by less than their noise then take turns, which spreads prefixes over the
    fleet's caches and keeps every worker timed.
    """
    return 1 + tuning.TURN_SHARE * among / (among + newest - worker.last_pick)


def sharers(worker: Worker, job: Job) -> int:
    """The prompts in its line that build on the same prefix."""
    waiting = len(worker.latency.prompts.line)
    return min(waiting, worker.prefixes.in_use(job.prefix_hashes)[1]) if waiting > 1 else 0
