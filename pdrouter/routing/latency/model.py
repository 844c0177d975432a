"""One worker's work, in time. All of it is learned from what a gateway sees from outside.

A prompt stalls the answers that share its worker. With a TPOT target, an answer that runs faster
than the target earns credit, which a stall spends. A prompt that fits the least credit there
makes no answer miss, however soon that answer ends.
"""

from math import inf
from typing import Final

from pdrouter.routing.latency.decode import Batch, Sequence
from pdrouter.routing.latency.fleet_stats import FleetStats
from pdrouter.routing.latency.max_seqs import MaxNumSeqs
from pdrouter.routing.latency.prefill import Prompts
from pdrouter.routing.prefix.approximate import PrefixHash
from pdrouter.routing.types import PREFILL, Job, Leg

# Seconds for a token's KV until a link is timed: on one node, leaf or zone, and between zones.
FIRST_LINK_SECONDS: tuple[float, ...] = (0.5e-6, 1e-6, 2e-6, 10e-6)
STEPS_PER_HANDOFF: Final = 2.0  # Half a step to be admitted, half to join, and one to sample.
KEPT_PER_HANDOFF: Final = 0.95
SATURATED_SECONDS: Final = 0.05
SATURATED_HANDOFFS: Final = 2.0
LINK_RISE_PER_TICK: Final = 1.1
STALE_SECONDS: Final = 10.0
DECAY_PER_SECOND: Final = 0.05
BUSY_MEMORY_SECONDS: Final = 5.0


class LatencyModel:
    def __init__(self, stats: FleetStats) -> None:
        self.prompts = Prompts(stats)
        self.batch = Batch(stats)
        self.link_seconds = list(FIRST_LINK_SECONDS)  # For a token, by distance.
        self.link_timed: int | None = None  # The distance of the last handoff that was timed.
        self.busy_share = 0.0  # Of its recent time, on prompts.
        self.max_seqs = MaxNumSeqs()
        self._stats = stats
        self._link_tokens = [0.0] * len(FIRST_LINK_SECONDS)
        self._link_at_tick: list[float] | None = None  # Only while it is near max_num_seqs.
        self._credit = inf
        self._stalled = 0.0
        self._settled = 0.0
        self._stalled_at_tick = 0.0

    @property
    def decode_rate(self) -> float:
        """How fast it is decoding, in load a second."""
        return self.batch.running_load / self._step_seconds()

    def allowance(self, now: float) -> float:
        """For how long from now it may compute prompts without an answer missing its target."""
        batch = self.batch
        allowed = batch.first_due - now + self.grace() if batch.coming else inf
        if batch.streaming:
            self._settle(now)
            if self._credit < allowed:
                return self._credit
        return allowed

    def reset_credit(self) -> None:
        """Due when the TPOT target changes."""
        self._credit = self.grace()

    def is_saturated(self, now: float) -> bool:
        """Whether it has as many answers as it was seen to hold, or takes no more in."""
        batch = self.batch
        return batch.count >= self.max_seqs.limit or (bool(batch.handed) and self._overdue(now))

    def _overdue(self, now: float) -> bool:
        for seq in self.batch.handed.values():
            expected = self.handoff_seconds(seq.moved, seq.distance)
            waited = now - seq.handed_over - (self._stalled - seq.seen_stalled)
            return (
                waited > SATURATED_SECONDS + SATURATED_HANDOFFS * expected and not self.prompts.line
            )
        return False

    def handoff_seconds(self, tokens: int, distance: int) -> float:
        batch = self.batch
        step = batch.base + batch.slope * batch.load
        return STEPS_PER_HANDOFF * step + tokens * self.link_seconds[distance]

    def add_prompt(self, leg: Leg, job: Job, cached: int, prefix: PrefixHash, now: float) -> None:
        self._settle(now)
        if leg.phase is PREFILL:
            self.prompts.add(leg, job.tokens, cached, prefix, True, now)
        else:
            self.prompts.add(leg, job.tokens, cached, prefix, job.streamed, now)
            self.expect_seq(leg, job, now + self.prompts.backlog(now), job.tokens, 0)

    def expect_seq(self, leg: Leg, job: Job, due: float, cached: int, distance: int) -> None:
        # Nobody sees the gaps in an answer that does not stream.
        due = due if job.streamed else inf
        self.batch.expect(leg, Sequence(job.tokens, due, job.tokens - cached, distance))

    def hand_over(self, leg: Leg, streamed: bool, now: float) -> None:
        if not streamed:
            self.batch.begin(leg, heard=False)
        elif (seq := self.batch.coming.get(leg)) is not None:
            self._settle(now)
            seq.handed_over, seq.seen_stalled = now, self._stalled
            self.batch.handed[leg] = seq

    def note_prefilled(self, leg: Leg, cached: int | None, now: float) -> None:
        self._settle(now)
        step = self._step_seconds() if self.batch.streaming else 0.0
        self.prompts.end(leg, cached, step, now)

    def note_first_token(self, leg: Leg, now: float) -> None:
        if leg in self.prompts.line:
            self.note_prefilled(leg, None, now)
        self._settle(now)
        batch = self.batch
        seq = batch.begin(leg, heard=True)
        if seq is None:
            return
        if self._stats.tpot < inf:
            alone = len(batch.streaming) == 1
            self._credit = self.grace() if alone else min(self._credit, self.grace())
        if seq.handed_over >= 0 and seq.seen_stalled == self._stalled:
            self._time_link(seq, now - seq.handed_over)
        seq.began = now
        seq.note(1, batch.running_load, self._stalled, now)

    def note_tokens(self, leg: Leg, tokens: int, now: float) -> None:
        if (seq := self.batch.streaming.get(leg)) is not None:
            self._settle(now)
            self.batch.observe(seq, tokens, self.batch.running_load, self._stalled, now)

    def note_end(self, leg: Leg, tokens: int, now: float) -> None:
        if (seq := self.batch.streaming.get(leg)) is not None:
            self.note_tokens(leg, tokens, now)
            self._stats.note_answer(tokens, now - seq.began)

    def release(self, leg: Leg, now: float) -> None:
        self._settle(now)
        if leg in self.prompts.line:
            self.prompts.drop(leg)
        if leg.phase is not PREFILL:
            self.batch.drop(leg)

    def tick(self, seconds: float, now: float) -> None:
        self._settle(now)
        prompts, batch = self.prompts, self.batch
        while prompts.line and (leg := prompts.take_unheard(now)) is not None:
            batch.begin(leg, heard=False)
        reserved, overdue = len(batch.coming), self._overdue(now) if batch.handed else False
        self.max_seqs.tick(batch.count - reserved, reserved, overdue, self._stats.max_seqs, seconds)
        self._link_at_tick = list(self.link_seconds) if self.max_seqs.nearly_full else None
        busy, self._stalled_at_tick = self._stalled - self._stalled_at_tick, self._stalled
        self.busy_share += (busy - self.busy_share * seconds) / (BUSY_MEMORY_SECONDS + seconds)
        share = DECAY_PER_SECOND * seconds if DECAY_PER_SECOND * seconds < 1 else 1.0
        if not (prompts.line or batch.count) and now - prompts.since > STALE_SECONDS:
            prompts.decay(share)
        if not prompts.timed:
            prompts.unit_seconds = self._stats.unit_seconds
        if not batch.timed or (not batch.count and now - batch.timed_at > STALE_SECONDS):
            batch.decay(share)

    def _step_seconds(self) -> float:
        batch = self.batch
        return batch.base + batch.slope * batch.running_load

    def grace(self) -> float:
        """The stall that an answer can bear as soon as it has begun."""
        stats, batch = self._stats, self.batch
        spare = stats.step_ceiling - (batch.base + batch.slope * batch.load)
        return spare * stats.shortest_answer / 2 if spare > 0 else 0.0

    def _settle(self, now: float) -> None:
        if now == self._settled:
            return
        seconds, self._settled = now - self._settled, now
        if self.prompts.line:
            self._stalled += seconds
            self._credit -= seconds
        elif self.batch.streaming and self._credit < inf:
            # Answers that are on their way will slow those that earn it now.
            batch = self.batch
            spare = self._stats.step_ceiling / (batch.base + batch.slope * batch.load) - 1
            self._credit += seconds * spare if spare > 0 else 0.0

    def _time_link(self, seq: Sequence, seconds: float) -> None:
        if seq.moved <= 0 or not self.batch.timed:
            return
        distance = self.link_timed = seq.distance
        seconds -= STEPS_PER_HANDOFF * self._step_seconds()
        before = self._link_tokens[distance] * KEPT_PER_HANDOFF
        tokens = self._link_tokens[distance] = before + seq.moved
        learned = (self.link_seconds[distance] * before + seconds) / tokens
        if self._link_at_tick is not None:  # A wait for a slot must not pass for a slow link.
            learned = min(learned, self._link_at_tick[distance] * LINK_RISE_PER_TICK)
        self.link_seconds[distance] = learned if learned > 1e-9 else 1e-9
