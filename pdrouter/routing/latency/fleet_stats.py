"""What one gateway's workers share: the targets, and what its traffic and fleet are like."""

from collections import deque
from heapq import nsmallest
from math import inf
from typing import Final

from pdrouter.routing.types import Slo

RECENT_ANSWERS: Final = 512
RECOUNT_EVERY: Final = 64
FIRST_ANSWERS: Final = 8
EWMA_WEIGHT: Final = 0.01
# A second of prefill also delays those who come next. This is its cost at a load of 75%.
FULL_PRICE: Final = 4.0
WAIT_EWMA_WEIGHT: Final = 0.1
EASY_WAIT_SECONDS: Final = 0.1
MARGIN_SHARE: Final = 0.15
# A batch may fill to this share of the TPOT target. Misses lower it, and their absence raises it.
LEAST_STEP_SHARE: Final = 0.85
FIRST_STEP_SHARE: Final = 0.94
MOST_STEP_SHARE: Final = 0.98
FALL_PER_TICK: Final = 0.005
RISE_PER_ANSWER: Final = 0.00001  # So it settles where one answer in 500 misses, or fewer.
MOST_RISE_PER_TICK: Final = 0.0002


class FleetStats:
    def __init__(self, slo: Slo) -> None:
        self.picks = 0  # Legs reserved so far.
        self.gateways = 1.0  # All the requests on the workers, over this gateway's.
        self.output_tokens = 100.0
        self.shortest_answer = 2  # Nearly every answer of over one token is at least this long.
        # What is assumed of a worker until it has been timed: the best that any has shown.
        self.unit_seconds = 50e-6
        self.step_seconds = 0.01
        self.max_seqs = inf
        self.longest_timed = 0.0  # Prompt, in units.
        self.timed_a_step = False
        self._lengths: deque[int] = deque(maxlen=RECENT_ANSWERS)
        self._answers = self._answers_at_tick = 0
        self.set_slo(slo)

    def set_slo(self, slo: Slo) -> None:
        """What was tuned to the old targets starts afresh. The workers' speeds stay."""
        self.slo = slo
        self.ttft = slo.ttft or inf
        self.tpot = slo.tpot or inf
        self.margin = (slo.ttft or 0.0) * MARGIN_SHARE
        self.step_ceiling = self.tpot * FIRST_STEP_SHARE
        self.price = FULL_PRICE
        self.stall_weight = 1.0
        self._wait = 0.0
        self._step_share = FIRST_STEP_SHARE
        self._missed = False

    @property
    def timed(self) -> bool:
        return self.timed_a_step and self.longest_timed > 0

    def tick(self, busy_share: float) -> None:
        if self.ttft == inf:  # A target bounds the wait for a cache. Without one, the load does.
            self.price = min(FULL_PRICE, 1 / (1.01 - busy_share))
        rise = min(MOST_RISE_PER_TICK, (self._answers - self._answers_at_tick) * RISE_PER_ANSWER)
        self._answers_at_tick = self._answers
        share = self._step_share + (-FALL_PER_TICK if self._missed else rise)
        self._step_share, self._missed = min(MOST_STEP_SHARE, max(LEAST_STEP_SHARE, share)), False
        self.step_ceiling = self.tpot * self._step_share

    def note_wait(self, seconds: float) -> None:
        """With no TTFT target, prompts would wait many seconds rather than stall a large batch.
        That is the least time in sum, but not what users expect. So stalls count for less as
        waits grow."""
        if self.ttft == inf:
            self._wait += (seconds - self._wait) * WAIT_EWMA_WEIGHT
            self.stall_weight = 1 / (1 + (self._wait / EASY_WAIT_SECONDS) ** 2)

    def note_answer(self, output_tokens: int, seconds: float) -> None:
        self.output_tokens += (output_tokens - self.output_tokens) * EWMA_WEIGHT
        if output_tokens < 2:
            return
        if seconds > self.tpot * (output_tokens - 1):
            self._missed = True
        self._lengths.append(output_tokens)
        self._answers += 1
        if len(self._lengths) < RECENT_ANSWERS // 2:
            # Until it is known, prompts are held back for answers of two tokens. The first to end
            # are the shortest, so a few tell enough.
            if not self._answers % FIRST_ANSWERS:
                self.shortest_answer = min(self._lengths)
        elif not self._answers % RECOUNT_EVERY:
            self.shortest_answer = nsmallest(2, self._lengths)[-1]
