"""One model's traffic and workers as a whole: what changes slowly, so that no decision has to.

Its main product is the pace, the time per token that answers are packed to. On an idle fleet that
is about an idle step. It rises as prompts wait for workers that answers occupy, so that both are
slowed alike, up to the TPOT target if there is one in reach.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from math import exp, inf
from typing import Final

from pdrouter.routing import tuning
from pdrouter.routing.latency import decode, prefill
from pdrouter.routing.latency.linear import Linear
from pdrouter.routing.latency.model import LatencyModel
from pdrouter.routing.types import Job, Slo

RECENT_ANSWERS: Final = 512
SMALL_BATCH_ROOT: Final = 4.0
ANSWERS_TO_TRUST: Final = 32
FIRST_ANSWERS: Final = (25, 100, 175)  # Their tokens, until real ones have pushed them out.
FLEX: Final = inf  # The priority of background work.
TARGETS_KEPT_SECONDS: Final = 60.0  # After a tenant's last request, whose answer may still run.


def priority_of(job: Job) -> float:
    return FLEX if job.flex else job.priority


class Traffic:
    def __init__(self, now: float) -> None:
        self.targets: dict[Slo, float] = {}  # Those of its jobs, and when each was last seen.
        self.slo = Slo()  # The strictest of them, since all share the workers.
        self.refreshed_at = now
        self.stale = True
        self.timed = False  # Whether a prompt and a step have been.
        self.answers = self._placed = 0
        self.prefill = Linear(prefill.FIRST_GUESS)  # Of the best worker.
        self.answer_tokens = 1.0
        self.pace = self.pace_limit = inf  # To pack answers to, and to keep in spite of stalls.
        self.price = 0.0  # Of a worker's time, in seconds of latency for each second.
        self.busy_share = 0.0  # Of the workers, those that have prompts.
        self.slowness = 1.0  # Of the mean worker at prefill, over the best.
        self.drain = 0.0  # Their speed, in best workers.
        self.handoff = 0.0  # What it usually adds to the time to first token.
        self.lookahead = tuning.LOOKAHEAD_SECONDS
        self.idle_ttft = self.idle_step = 0.0
        self.ttft_out_of_reach = self.tpot_out_of_reach = self.keeps_tpot = False
        self.top_priority = FLEX  # The most urgent that was seen lately.
        self._top_at = self.short_of_memory_at = -inf
        self._step = Linear(decode.FIRST_GUESS)  # Of the best worker.
        self._lengths: deque[int] = deque(FIRST_ANSWERS, maxlen=RECENT_ANSWERS)
        self._sorted: list[int] = []
        self._tokens_below: list[int] = []
        self._unsorted = len(FIRST_ANSWERS)
        # Sums over recent requests.
        self._started = self._prompt_tokens = self._idle_seconds = 0.0
        self._waited = self._urgent_waited = 0.0

    @property
    def overrules_roles(self) -> bool:
        """Whether enough has been timed to keep a prompt on a worker that is meant to decode."""
        return self.timed and self.answers >= ANSWERS_TO_TRUST

    @property
    def spare_pace_limit(self) -> float:
        """What spare work may slow answers to, even when the rest have to go slower."""
        tpot = self.slo.tpot
        if tpot is not None and tpot >= self.idle_step:
            return tpot * tuning.MARGIN**2  # Their own prompts need some room too.
        return self.idle_step * tuning.ORDER_SLOWDOWN

    def share_missing(self, stall: float, spare: float) -> float:
        """Of the running answers, those too short to make up a stall at `spare` seconds a token."""
        shorter = bisect_left(self._sorted, stall / spare + 1 if spare > 0 else inf)
        # By their tokens, since long answers are the likelier to be running.
        return self._tokens_below[shorter - 1] / self._tokens_below[-1] if shorter else 0.0

    def yields(self, job: Job, now: float) -> bool:
        """Whether it has to leave room for more urgent work."""
        priority = FLEX if job.is_spare else job.priority
        if priority <= self.top_priority or now - self._top_at > tuning.MEMORY_SECONDS:
            self.top_priority, self._top_at = priority, now
        return priority > self.top_priority or priority == FLEX

    def note_start(self, job: Job, cached: int, handoff: float) -> None:
        self.handoff += (handoff - self.handoff) * tuning.NOISE
        # The first timings change what is expected of every other worker, which cannot wait a tick.
        self._placed += 1
        self.stale = self._placed < ANSWERS_TO_TRUST
        if not job.is_spare:
            self._started += 1
            self._prompt_tokens += job.tokens
            self._idle_seconds += self.prefill.a + prefill.prefill_seconds(
                self.prefill, job.tokens, cached
            )

    def note_waiting(self, jobs: int, urgent: int, seconds: float) -> None:
        self._waited += jobs * seconds
        self._urgent_waited += urgent * seconds

    def note_answer(self, tokens: int) -> None:
        if tokens > 1:  # An answer of one token has no pace.
            self._lengths.append(tokens)
            self._unsorted += 1
            self.answers += 1

    def can_meet_ttft(self, slo: Slo) -> bool:
        """Whether the best idle worker would, on usual traffic."""
        return not self.prefill.timed or self.idle_ttft <= self._usual_ttft(slo)

    def refresh(self, workers: Sequence[LatencyModel], now: float) -> None:
        seconds, self.refreshed_at, self.stale = now - self.refreshed_at, now, False
        tokens = self._prompt_tokens / self._started if self._started else 0.0
        self._compare(workers, tokens, seconds, now)
        if self._unsorted * 16 > len(self._lengths):
            self._sorted, self._unsorted = sorted(self._lengths), 0
            self._tokens_below = list(accumulate(self._sorted))
            self.answer_tokens = self._tokens_below[-1] / len(self._sorted)
        slo = self.slo = self._strictest()
        busy = [worker.prompts for worker in workers if worker.prompts.line]
        kept = exp(-seconds / tuning.MEMORY_SECONDS)
        rise = len(busy) / len(workers) - self.busy_share
        self.busy_share += rise * (tuning.RISE_WEIGHT if rise > 0 else 1 - kept)
        # A worker whose line outlasts a target is of no use to the jobs that wait now.
        horizon = slo.ttft or inf
        shares = [max(0.0, 1 - each.backlog(now) / horizon) / each.speed.b for each in busy]
        self.drain = sum(shares, 0.0) * self.prefill.b
        speeds = [1 / worker.prompts.speed.b for worker in workers]
        answering = sum([1 / each.prompts.speed.b for each in workers if each.batch.count], 0.0)
        self.slowness = sum([1 / each for each in speeds], 0.0) / len(speeds) / self.prefill.b
        self._set_pace(answering / sum(speeds, 0.0), slo)
        answer_seconds = self.answer_tokens * max([w.batch.next_step for w in workers])
        for worker in workers:
            worker.pace, worker.answer_tokens = self.pace_limit, self.answer_tokens
            worker.answer_seconds = answer_seconds
        # Not to nothing: after a quiet spell, one request must not speak for all.
        kept = max(kept, 1 / self._started) if self._started > 1 else 1.0
        self._started *= kept
        self._prompt_tokens *= kept
        self._idle_seconds *= kept
        kept = exp(-seconds / tuning.MEMORY_SECONDS)
        self._waited *= kept
        self._urgent_waited *= kept

    def _usual_ttft(self, slo: Slo) -> float:
        return slo.ttft_for(self._prompt_tokens / (self._started or 1.0))

    def _strictest(self) -> Slo:
        """One tenant's target that is out of reach does not undo the others'."""
        oldest = max(self.targets.values(), default=0.0) - TARGETS_KEPT_SECONDS
        self.targets = {slo: at for slo, at in self.targets.items() if at >= oldest}
        slos = list(self.targets) or [self.slo]
        ttft = min([slo for slo in slos if self.can_meet_ttft(slo)] or slos, key=self._usual_ttft)
        tpots = [slo.tpot for slo in slos if slo.tpot]
        tpot = min([each for each in tpots if each >= self.idle_step] or tpots, default=None)
        return Slo(ttft.ttft, ttft.ttft_per_token, tpot, all(slo.refuse_late for slo in slos))

    def _compare(
        self, workers: Sequence[LatencyModel], tokens: float, seconds: float, now: float
    ) -> None:
        """Find the best speeds, which are also what is expected of a worker that is not timed."""
        prefills = [w.prompts.speed for w in workers if w.prompts.speed.timed]
        steps = [w.batch.speed for w in workers if w.batch.speed.timed]
        self.timed = bool(prefills and steps)
        pairs, load = tokens * tokens / 2, tokens + decode.SEQ_TOKENS
        if prefills:
            best = min(prefills, key=lambda speed: speed.b * tokens + speed.c * pairs)
            self.prefill.restore(best.terms, now)
        # A large batch says little of an idle step.
        fresh = [speed for speed in steps if now - speed.timed_at < tuning.MEMORY_SECONDS]
        small = [speed for speed in fresh if speed.usual_x < SMALL_BATCH_ROOT]
        if known := small or ([] if self._step.timed else steps):
            self._step.restore(min(known, key=lambda speed: speed.at(1.0, load)).terms, now)
        step = self._step
        self.idle_step = step.at(1.0, load)
        for worker in workers:
            if not worker.prompts.line or not worker.prompts.speed.timed:
                worker.prompts.speed.expect(self.prefill.terms, seconds, now)
            if not worker.batch.count or not worker.batch.speed.timed:
                worker.batch.speed.expect(step.terms, seconds, now)
                worker.batch.update()
            for link in worker.links:
                if link.timed:
                    link.expect(link.guess, seconds, now)

    def _set_pace(self, answering_share: float, slo: Slo) -> None:
        started = self._started or 1.0
        idle_ttft = self.idle_ttft = self._idle_seconds / started
        waits = self._waited / self._idle_seconds if self._idle_seconds else 0.0
        slowdown = 1 + tuning.WAIT_GAIN * answering_share**2 * waits
        slowdown += tuning.BUSY_GAIN * self.busy_share**2
        # A split keeps a prompt on two workers, which takes memory that others wait for.
        if self.refreshed_at - self.short_of_memory_at < tuning.MEMORY_SECONDS:
            slowdown = max(slowdown, tuning.BATCH_SLOWDOWN)
        backlog = slowdown >= tuning.BATCH_SLOWDOWN
        pace, target = self.idle_step * slowdown, slo.tpot or inf
        ttft, self.ttft_out_of_reach = self._usual_ttft(slo), not self.can_meet_ttft(slo)
        if ttft == inf or self.ttft_out_of_reach:
            ttft = idle_ttft * tuning.ORDER_SLOWDOWN
        overloaded = self._urgent_waited / started > ttft and not slo.refuse_late
        self.tpot_out_of_reach = self.timed and (
            self.idle_step > target or (pace > target and (overloaded or self.tpot_out_of_reach))
        )
        self.keeps_tpot = target < inf and not self.tpot_out_of_reach
        if self.keeps_tpot:
            share = max(pace / target, tuning.BUSY_GAIN * self.busy_share**2)
            self.pace, self.pace_limit = target * min(share, tuning.MARGIN), target * tuning.MARGIN
            self.price = max(0.0, self.pace / self.idle_step - 1)
        else:
            self.pace, self.pace_limit = pace, pace + self.idle_step * tuning.NOISE
            self.price = 0.0 if backlog else slowdown - 1
        deep = backlog and self.pace == pace and self.prefill.timed
        self.lookahead = tuning.BATCH_LOOKAHEAD_SECONDS if deep else tuning.LOOKAHEAD_SECONDS
