"""One worker's work, in time. All of it is learned from what a gateway sees from outside."""

from math import exp, inf, sqrt
from typing import Final

from pdrouter.routing import tuning
from pdrouter.routing.latency.decode import SEQ_TOKENS, Batch, Sequence
from pdrouter.routing.latency.linear import Linear
from pdrouter.routing.latency.meter import Meter
from pdrouter.routing.latency.prefill import Prompt, Prompts
from pdrouter.routing.types import PREFILL, Job, Leg, Speeds

# Seconds for a token's KV until a link is timed: on one node, leaf or zone, and between zones.
FIRST_LINK_SECONDS: Final[tuple[float, ...]] = (0.5e-6, 1e-6, 2e-6, 10e-6)
FIRST_HANDOFF_SECONDS: Final = 0.01
SEEN_PACE_SECONDS: Final = 1.0
STEPS_PER_HANDOFF: Final = 2.0  # Half a step to be admitted, half to join, and one to sample.
# With fewer, a late handoff is taken to have a cause of its own, and not to be in a queue.
FEWEST_WAITING: Final = 4
FEWEST_RUNNING: Final = 16


class LatencyModel:
    def __init__(self) -> None:
        self.prompts = Prompts()
        self.batch = Batch()
        self.meter = Meter(self.prompts, self.batch)
        self.links = [Linear((FIRST_HANDOFF_SECONDS, each, 0.0)) for each in FIRST_LINK_SECONDS]
        self.pace = inf  # The time per token that its answers are to keep, stalls included.
        self.answer_tokens = 1.0  # Of a usual answer, as is the next.
        self.answer_seconds = 0.0
        self.retries = 0.0  # Of its recent legs, those that failed or were empty for each other.
        self.failed_in_a_row = 0
        # What prompts have cost its answers, as of the last `settle`.
        self.behind = 0.0  # Seconds behind their pace.
        self.stall_per_token = 0.0  # Over a usual answer.
        self._seen = (0.0, 1.0)  # Seconds, and the tokens of one stream in them.
        self._busy = 0.0  # A running total of the time for which it has had prompts.
        self._worked = self._settled = 0.0
        self._queued_at = -inf  # When it last reported a queue that was not known of.

    @property
    def seen_pace(self) -> float:
        """The time per token that its streams have had lately, stalls included."""
        return self._seen[0] / self._seen[1]

    def admission_delay(self, now: float) -> float:
        """For how long an answer would wait. Engines limit their sequences, and do not say so."""
        batch, overdue = self.batch, 0.0
        if len(batch.handed) >= FEWEST_WAITING:
            seq = next(iter(batch.handed.values()))
            expected = self.links[seq.distance].at(seq.moved, 0.0)
            waited = (
                now - seq.seen_at - (self.prompts.worked(now) - seq.seen_worked) / tuning.MARGIN
            )
            overdue = waited - (expected + STEPS_PER_HANDOFF * batch.next_step) / tuning.MARGIN
            if overdue > tuning.LOOKAHEAD_SECONDS and batch.running >= FEWEST_RUNNING:
                batch.most_running = batch.running + 1
        ahead = (batch.count - batch.most_running) / batch.most_running
        return max(0.0, overdue, ahead * self.answer_tokens * batch.next_step)

    def add_prompt(self, leg: Leg, job: Job, cached: int, now: float) -> None:
        self.settle(now)
        prompt = Prompt(job.tokens or 1, cached, job.streamed or leg.phase is PREFILL, now)
        self.meter.open(leg, job, prompt, now)
        self.prompts.add(leg, prompt, now)
        if self.batch.streaming:
            work = self.prompts.work_of(prompt)
            self.behind += work
            self.stall_per_token += work / self.answer_tokens
        if leg.phase is not PREFILL:
            seq = self.expect(leg, job, job.tokens, 0)
            if not job.streamed:
                self._mark(seq, 0, now)

    def expect(self, leg: Leg, job: Job, cached: int, distance: int) -> Sequence:
        is_paced = job.streamed and not job.is_spare
        seq = Sequence(job.context_tokens, is_paced, job.tokens - cached, distance)
        self.batch.add(leg, seq)
        return seq

    def hand_over(self, leg: Leg, job: Job, now: float) -> None:
        seq = self.batch.sequences.get(leg)
        if seq is None or seq.running:
            return
        self.meter.open(leg, job, None, now)
        if job.streamed:
            self.batch.handed[leg] = seq
        else:
            self._begin(leg, seq, now)
        self._mark(seq, 0, now)

    def note_prefilled(self, leg: Leg, cached: int | None, now: float) -> None:
        if leg in self.prompts.line:
            self.settle(now)
            self.meter.advance(now)
            # It waits for half a step, and then shares one.
            self.prompts.end(leg, cached, 1.5 * self.batch.step if self.batch.running else 0.0, now)
        self.meter.end_prompt(leg, computed=True)

    def note_first_token(self, leg: Leg, now: float) -> None:
        self.note_prefilled(leg, None, now)
        batch = self.batch
        seq = batch.sequences.get(leg)
        if seq is None:
            return
        self.settle(now)
        if leg in batch.handed and batch.speed.timed and batch.count < batch.most_running:
            link, steps = self.links[seq.distance], STEPS_PER_HANDOFF * batch.step
            expected = link.at(seq.moved, 0.0)
            share = expected / (expected + steps + self._busy - seq.seen_busy)
            seconds = now - seq.seen_at - steps - (self._worked - seq.seen_worked)
            link.learn(seq.moved, 0.0, seconds, share, now)
        # Engines admit in order, so those before it do not wait for a place either.
        while leg in batch.handed:
            del batch.handed[next(iter(batch.handed))]
        self._begin(leg, seq, now)
        batch.streaming[leg] = seq
        self._mark(seq, 1, now)

    def note_tokens(self, leg: Leg, tokens: int, now: float) -> None:
        """So many tokens of the answer have come. For one that does not stream, that is all."""
        batch = self.batch
        seq = batch.sequences.get(leg)
        if seq is None or seq.seen_at < 0 or tokens <= seq.seen_tokens:
            return
        if batch.streaming and leg not in batch.streaming:  # A stream's spans are far shorter.
            return
        # Answers overlap, so a short span that was just timed by another tells nothing new.
        if now - batch.speed.timed_at < tuning.LOOKAHEAD_SECONDS:
            return
        self.settle(now)
        steps, speed = tokens - seq.seen_tokens, batch.speed
        x = sqrt((max(1, batch.running) + seq.seen_count) / 2)
        y = (max(seq.tokens + SEQ_TOKENS, batch.running_load) + seq.seen_load) / 2
        seconds, prefill = now - seq.seen_at, self._worked - seq.seen_worked
        # A time that went mostly on prompts says little of the steps.
        clear = seconds - max(prefill, self._busy - seq.seen_busy)
        if clear > seconds / 4 and (leg in batch.streaming or self._queued_at < seq.seen_at):
            speed.learn(x, y, (seconds - prefill) / steps, (clear / seconds) ** 2, now)
        if leg not in batch.streaming and speed.timed and self._queued_at < seq.seen_at:
            self.prompts.note_span(seq.seen_ended, seconds - steps * speed.at(x, y), seconds, now)
        if leg in batch.streaming:
            kept = exp(-seconds / SEEN_PACE_SECONDS)
            self._seen = self._seen[0] * kept + seconds, self._seen[1] * kept + steps
        batch.update()
        self._mark(seq, tokens, now)

    def note_report(self, unseen: int, waiting: int, computed: float | None, now: float) -> None:
        """Of the requests that wait in the engine, `unseen` are not in line here."""
        if unseen:
            self._queued_at = now
        if computed is not None:
            self.prompts.note_counter(computed, waiting > 0, now)
        self.prompts.unseen_seconds = unseen * self.prompts.usual_seconds

    def note_outcome(self, failed: bool) -> None:
        self.failed_in_a_row = self.failed_in_a_row + 1 if failed else 0
        self.retries = (
            self.retries + (1 + self.retries) * tuning.NOISE
            if failed
            else self.retries * (1 - tuning.NOISE)
        )
        self.retries = min(self.retries, 1 / tuning.NOISE**3)

    def release(self, leg: Leg, now: float) -> None:
        if leg in self.prompts.line:
            self.settle(now)
            self.prompts.remove(leg, now)
        self.batch.remove(leg)

    def tick(self, seconds: float, now: float) -> None:
        if self.batch.count >= self.batch.most_running:  # Until handoffs wait again.
            self.batch.most_running += 1 + self.batch.most_running // 256
        if self.retries:
            self.retries *= exp(-seconds / tuning.MEMORY_SECONDS)
        if self.prompts.line:
            self.settle(now)
            self.meter.advance(now)
            while (leg := self.prompts.take_unheard(now)) is not None:
                self._begin(leg, self.batch.sequences[leg], now)

    def note_fill(self, memory: float, now: float) -> None:
        """Its room for answers ends with its memory, its sequences or its pace, if sooner."""
        batch, idle = self.batch, self.batch.speed.a
        paced = (batch.step - idle) / (self.pace - idle) if self.pace > batch.step else 1.0
        self.meter.advance(now)
        self.meter.fill = min(1.0, max(memory, batch.running / batch.most_running, paced))

    def snapshot(self) -> Speeds:
        models = (self.prompts.speed, self.batch.speed, *self.links)
        return tuple([model.terms if model.timed else None for model in models])

    def restore(self, speeds: Speeds, now: float) -> None:
        for model, terms in zip((self.prompts.speed, self.batch.speed, *self.links), speeds):  # noqa: B905
            if terms is not None:
                model.restore(terms, now)
        self.batch.update()

    def _begin(self, leg: Leg, seq: Sequence, now: float) -> None:
        self.batch.begin(leg, seq)
        self.meter.begin_answer(leg, now)

    def _mark(self, seq: Sequence, tokens: int, now: float) -> None:
        self.settle(now)
        seq.seen_tokens, seq.seen_at = tokens, now
        seq.seen_worked, seq.seen_busy = self._worked, self._busy
        seq.seen_ended = self.prompts.ended
        seq.seen_count = self.batch.running or 1
        seq.seen_load = self.batch.running_load or seq.tokens + SEQ_TOKENS

    def settle(self, now: float) -> None:
        seconds = now - self._settled
        if seconds <= 0:
            return
        self._settled, worked = now, self.prompts.worked(now)
        if self.prompts.line:
            # A long fixed delay may hide work on the next prompt, so it times no step.
            began = self.prompts.began - max(0.0, self.prompts.speed.a - tuning.LOOKAHEAD_SECONDS)
            self._busy += max(0.0, min(seconds, now - began))
        batch = self.batch
        if not batch.streaming:
            self.behind = self.stall_per_token = 0.0
        elif (steps := (seconds - (worked - self._worked)) / batch.next_step) > 0:
            # Between prompts, each step wins back what it leaves of the pace.
            if self.behind and self.pace > batch.next_step:
                self.behind = max(0.0, self.behind - steps * (self.pace - batch.next_step))
            self.stall_per_token *= exp(-steps / self.answer_tokens)
        self._worked = worked
