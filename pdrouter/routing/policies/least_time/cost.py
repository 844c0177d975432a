"""The cheapest placement of one job in one subset.

Its cost is in seconds: those that the request takes, and those that it takes from others. Harm
to others, such as a stall that makes an answer miss its pace, also bars a worker until the job
has waited as long as that harm is worth.
"""

from collections.abc import Set
from math import inf
from typing import Final

from pdrouter.routing import tuning
from pdrouter.routing.latency.model import STEPS_PER_HANDOFF
from pdrouter.routing.latency.traffic import Traffic
from pdrouter.routing.policies.least_time.subsets import Candidate, Subset
from pdrouter.routing.types import Job, Obstacle
from pdrouter.routing.worker import Worker

# An engine takes so many in one step, so they are sent whatever is believed of its speed.
LEAST_LINE_TOKENS: Final = 2048
LEAST_CACHED_SHARE: Final = 16  # A match of under one in so many hashes is not looked for.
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
        self._newest = self._among = 0
        hashes = job.prefix_hashes
        self._digest = hashes[len(hashes) // LEAST_CACHED_SHARE][0] if hashes else 0

    def run(self, subset: Subset) -> None:
        """The job starts if some free worker could take it, and then takes the cheapest of all."""
        free, busy = self._survey(subset)
        starters = [candidate for candidate in free if self._price_prompt(candidate) is None]
        # A long prompt that can wait leaves a worker free for one that cannot.
        is_last = len(free) == 1 and bool(busy)
        if not starters or (is_last and starters[0].seconds > self.urgent_ttft / 2):
            if self.obstacle is Obstacle.EVICTS_SESSIONS and not all(map(self._price_prompt, busy)):
                self.obstacle = Obstacle.BUSY
            return
        for candidate in busy:
            if self._price_prompt(candidate) is None and self.yields:
                candidate.obstacle = Obstacle.BUSY
            elif candidate.obstacle is None:
                starters.append(candidate)
        holder = self._credit_cache(free + busy) if self.most_cached else None
        starters.sort(key=_cost_of)
        if holder is not None and holder.obstacle is not None and holder.cost < starters[0].cost:
            self.obstacle = holder.obstacle  # Its cache is worth the wait.
        else:
            self._pair(starters, subset)

    def _survey(self, subset: Subset) -> tuple[list[Candidate], list[Candidate]]:
        """Of those that could compute the prompt, the ones that can begin soon, and the rest."""
        now, lookahead, skip = self.now, self.lookahead, self.skip
        free: list[Candidate] = []
        busy: list[Candidate] = []
        newest = self.most_cached = 0
        for candidate in subset.members:
            worker, prompts = candidate.worker, candidate.prompts
            candidate.cached = -1
            candidate.backlog = backlog = prompts.backlog(now)
            candidate.usable = usable = worker.has_room and candidate.name not in skip
            if worker.last_pick > newest:
                newest = worker.last_pick
            if usable and candidate.computes:
                full = prompts.tokens > LEAST_LINE_TOKENS or prompts.unseen_seconds
                (busy if backlog > lookahead and full else free).append(candidate)
        self._newest, self._among = newest, len(subset.members)
        return free, busy

    def _cached(self, candidate: Candidate) -> int:
        worker = candidate.worker
        known = self._digest in worker.prefixes.spans or self.job.held is not None
        candidate.cached = cached = worker.cached_tokens(self.job) if known else 0
        return cached

    def _price_prompt(self, candidate: Candidate) -> Obstacle | None:
        tokens, cached = self.job.tokens, self._cached(candidate)
        speed, batch, worker = candidate.prompts.speed, candidate.batch, candidate.worker
        seconds = (tokens - cached) * (speed.b + speed.c * (tokens + cached) / 2)
        ready = candidate.backlog + speed.a + seconds
        obstacle, stall, eviction = None, 0.0, self._eviction(candidate)
        if eviction:
            obstacle = self._memory_obstacle(eviction)
            # Room may come at any time, so it is expected after as long again.
            eviction = self.waited if eviction == inf else eviction * tuning.RECOMPUTE_WEIGHT
        if batch.paced:
            latency = candidate.latency
            latency.settle(self.now)
            spare = self.pace_limit - batch.next_step - latency.stall_per_token * tuning.XDUTY
            behind = latency.behind + seconds / tuning.MARGIN
            misses = self.traffic.misses(behind, spare, batch.paced - batch.coming, batch.coming)
            stall = misses * tuning.MISS_SECONDS
            if obstacle is None and stall > self.patience:
                obstacle = Obstacle.STALLS_OTHERS
        if batch.count or candidate.meant_to_decode:
            stall += seconds * tuning.XSTALL
        if obstacle is None and not candidate.pairs:
            obstacle = self._price_answer(candidate)
        if obstacle is not None:
            self._note(obstacle)
        if cached > self.most_cached:
            self.most_cached = cached
        cost = ready + stall + eviction + (tuning.MISS_SECONDS if ready > self.time_left else 0.0)
        if cached * 2 < tokens:
            cost *= turn_of(worker, self._newest, self._among)
        candidate.cost = cost / (1.01 - candidate.latency.failing)  # For the tries that it takes.
        candidate.seconds, candidate.ready, candidate.obstacle = seconds, ready, obstacle
        candidate.stall, candidate.eviction = stall, eviction
        return obstacle

    def _eviction(self, candidate: Candidate) -> float:
        """The time to compute again what sessions would lose. Infinite if it does not fit."""
        worker, tokens = candidate.worker, self.job.tokens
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

    def _credit_cache(self, priced: list[Candidate]) -> Candidate:
        """A miss takes time from later requests too, unless the copy that it makes serves many."""
        most = self.most_cached
        holders = [each for each in priced if each.cached == most]
        weight = 1 + tuning.RECOMPUTE_WEIGHT * self.traffic.busy_share
        extra = weight / (1 + max([sharers(each.worker, self.job) for each in holders])) - 1
        for each in priced:
            speed = self.traffic.prefill if extra > 0 else each.prompts.speed
            each.cost += (
                (most - each.cached) * (speed.b + speed.c * (most + each.cached) / 2) * extra
            )
        return min(holders, key=_cost_of)

    def _price_answer(self, candidate: Candidate) -> Obstacle | None:
        traffic, batch, job = self.traffic, candidate.batch, self.job
        added = batch.speed.c * job.tokens
        step = candidate.step = batch.next_step + added
        others = batch.count + batch.foreign
        cost = step + others * (batch.next_added + added)
        if traffic.price and candidate.lends and (batch.paced or job.streamed):
            # Prompts would take up its slack anyway, so what counts is its share of the worker.
            worth = traffic.price * traffic.prefill.b / candidate.prompts.speed.b
            cost = (cost if step > traffic.pace else traffic.pace) + worth * step / (others + 1)
            candidate.turn = 1.0
        else:
            candidate.turn = turn_of(candidate.worker, self._newest, self._among)
        cost *= candidate.turn / (1.01 - candidate.latency.failing)
        candidate.answer_cost = cost * traffic.answer_tokens
        if step > self.pace_limit and self.guards_steps and others:
            excess = (step - self.pace_limit) * (others + 1) * (1 + traffic.price)
            candidate.answer_cost += excess * traffic.answer_tokens
            missing = min(1.0, (step / self.pace_limit - 1) / (1 - tuning.MARGIN) - 1 / 2)
            if missing * (batch.paced + self.yields) * tuning.MISS_SECONDS > self.patience:
                return Obstacle.SLOW_TOKENS
        return None

    def _pair(self, starters: list[Candidate], subset: Subset) -> None:
        traffic, least = self.traffic, starters[0].cost
        decoders = []
        for candidate in subset.decoders:
            if candidate.usable:
                candidate.answer_obstacle = obstacle = self._price_answer(candidate)
                if obstacle is None:
                    decoders.append(candidate)
                else:
                    self._note(obstacle)
        decoders.sort(key=_answer_cost_of)
        for candidate in decoders:
            cost = candidate.answer_cost
            if cost / (1 + tuning.TURN_SHARE) + least >= self.cost:
                return
            # Until speeds are known, roles decide.
            if candidate.serves_whole and (
                not candidate.meant_to_decode or traffic.overrules_roles
            ):
                if candidate.obstacle is None:
                    cost /= candidate.turn if candidate.cached * 2 >= self.job.tokens else 1.0
                    self._keep(cost + candidate.cost, None, candidate, candidate.ready)
                if not traffic.timed:
                    continue
            if candidate.partners:
                self._offer_handoff(candidate, starters, subset.labelled)

    def _offer_handoff(self, decoder: Candidate, starters: list[Candidate], labelled: bool) -> None:
        latency, cost = decoder.latency, decoder.answer_cost
        if cost + starters[0].cost + STEPS_PER_HANDOFF * decoder.step >= self.cost:
            return
        if decoder.cached < 0:
            self._cached(decoder)
        delay = latency.handoff_delay(self.now) if decoder.batch.handed else 0.0
        eviction = self._eviction(decoder)
        obstacle = Obstacle.SATURATED if delay > self.patience else self._memory_obstacle(eviction)
        if obstacle is not None:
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
            handoff += delay + STEPS_PER_HANDOFF * decoder.step
            harm = 0.0
            if (stall := decoder.backlog - prefiller.ready) > 0:
                misses = self.traffic.misses(stall, self.pace_limit - decoder.step, 0, 1)
                harm = stall + misses * tuning.MISS_SECONDS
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


def _cost_of(candidate: Candidate) -> float:
    return candidate.cost


def _answer_cost_of(candidate: Candidate) -> float:
    return candidate.answer_cost
