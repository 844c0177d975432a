"""The answers that a worker is decoding, and how long its steps take.

A step's time is taken to lie on the line from its shortest seen to the latest one seen, by the
tokens that the batch reads. That is exact near the present load, which is where it is asked.
"""

from math import inf
from typing import Final

from pdrouter.routing.latency.fleet_stats import FleetStats
from pdrouter.routing.types import Leg

SEQ_LOAD: Final = 1000  # Being in the batch costs about as much as reading this many tokens.
FEW_LOAD: Final = 16.0 * SEQ_LOAD
MANY_LOAD: Final = 64.0 * SEQ_LOAD
MEMORY_STEPS: Final = 12.0
MIN_SAMPLE_SECONDS: Final = 0.05
MIN_SLOPE_SHARE: Final = 0.25
FLOOR_RISE: Final = 0.0002  # For each step seen.


class Sequence:
    def __init__(self, tokens: int, due: float, moved: int, distance: int) -> None:
        self.tokens = tokens  # Of its prompt.
        self.due = due  # When it is expected to begin.
        self.moved = moved  # Tokens of KV that it has to fetch.
        self.distance = distance
        self.handed_over = -1.0
        self.began = 0.0
        # How things stood when it was last heard from.
        self.seen_tokens = 0
        self.seen_at = 0.0
        self.seen_stalled = 0.0
        self.seen_load = 0.0

    def note(self, tokens: int, load: float, stalled: float, now: float) -> None:
        self.seen_tokens, self.seen_at, self.seen_stalled, self.seen_load = (
            tokens,
            now,
            stalled,
            load,
        )


class Batch:
    def __init__(self, stats: FleetStats) -> None:
        self.coming: dict[Leg, Sequence] = {}
        self.handed: dict[Leg, Sequence] = {}  # Those of `coming` whose prefill has ended.
        self.streaming: dict[Leg, Sequence] = {}
        self.unheard: dict[Leg, Sequence] = {}  # Answers that do not stream.
        self.count = 0
        self.tokens = 0  # Of the prompts of all three.
        self.load = 0.0  # Of all three, too.
        self.running_load = 0.0
        self._first_due: float | None = inf  # None until it is next asked for.
        self.timed = False
        self.timed_at = 0.0
        self.floor = stats.step_seconds
        self.slope = stats.step_seconds * 1e-6
        self.base = stats.step_seconds
        self._stats = stats
        self._step = 0.0
        self._load = 0.0

    @property
    def first_due(self) -> float:
        if self._first_due is None:
            self._first_due = min([seq.due for seq in self.coming.values()], default=inf)
        return self._first_due

    def step_seconds(self, load: float) -> float:
        return self.base + self.slope * load

    def expect(self, leg: Leg, seq: Sequence) -> None:
        self.coming[leg] = seq
        self.count += 1
        self.tokens += seq.tokens
        self.load += seq.tokens + SEQ_LOAD
        if self._first_due is not None and seq.due < self._first_due:
            self._first_due = seq.due

    def begin(self, leg: Leg, heard: bool) -> Sequence | None:
        seq = self._stop_expecting(leg)
        if seq is not None:
            (self.streaming if heard else self.unheard)[leg] = seq
            self.running_load += seq.tokens + SEQ_LOAD
        return seq

    def drop(self, leg: Leg) -> None:
        seq = self.streaming.pop(leg, None) or self.unheard.pop(leg, None)
        if seq is not None:
            self.running_load -= seq.tokens + SEQ_LOAD
        else:
            seq = self._stop_expecting(leg)
        if seq is not None:
            self.count -= 1
            self.tokens -= seq.tokens
            self.load -= seq.tokens + SEQ_LOAD

    def _stop_expecting(self, leg: Leg) -> Sequence | None:
        self.handed.pop(leg, None)
        seq = self.coming.pop(leg, None)
        if seq is not None and seq.due == self._first_due:
            self._first_due = None if self.coming else inf
        return seq

    def observe(self, seq: Sequence, tokens: int, load: float, stalled: float, now: float) -> None:
        """`stalled` is the running total of the time that the worker has spent on prompts."""
        steps, seconds = tokens - seq.seen_tokens, now - seq.seen_at
        if steps <= 0:
            return
        # Answers overlap, so only the time since the last sample is new.
        fresh = now - self.timed_at
        clear = seconds - (stalled - seq.seen_stalled)
        if seconds > 0 and (fresh >= MIN_SAMPLE_SECONDS if self.timed else clear >= seconds / 2):
            # Steps went on during prompts too, but how many is unknown. That leaves a range.
            mean_load = (load + seq.seen_load) / 2
            step = seconds / steps
            if self.timed:
                step = min(step, max(clear / steps, self.step_seconds(mean_load)))
            self._learn(step, mean_load, steps * min(1.0, fresh / seconds))
            self.timed_at = now
        seq.note(tokens, load, stalled, now)

    def _learn(self, step: float, load: float, steps: float) -> None:
        weight = steps / (steps + MEMORY_STEPS) if self.timed else 1.0
        self._step += (step - self._step) * weight
        self._load += (load - self._load) * weight
        risen = self.floor * (1 + FLOOR_RISE * steps)
        self.floor = min(risen, self._step) if self.timed else step
        self.timed = self._stats.timed_a_step = True
        self._draw_line()

    def _draw_line(self) -> None:
        # Near the floor the two points are too close to give a slope.
        step, load = self._step, self._load
        least = step * MIN_SLOPE_SHARE / (load if load > MANY_LOAD else MANY_LOAD)
        slope = (step - self.floor) / (load if load > FEW_LOAD else FEW_LOAD)
        self.slope = slope if slope > least else least
        base = step - self.slope * load
        self.base = base if base > 1e-6 else 1e-6

    def decay(self, share: float) -> None:
        """Move a stale belief towards the fleet's best, so that the worker is tried again."""
        best = self._stats.step_seconds
        if self.timed:
            self.floor += (best - self.floor) * share
            self._step += (best - self._step) * share
            self._draw_line()
        else:
            self.floor = self.base = best
            self.slope = best * 1e-6
