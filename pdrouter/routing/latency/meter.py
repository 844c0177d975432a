"""Divides a worker's busy time among its legs.

The time is measured, and only its division is estimated: a prompt has what it takes to compute, and
an answer has what its tokens add to each step, with an equal part of the rest.
"""

from math import sqrt
from typing import Final, NamedTuple

from pdrouter.routing.latency.decode import SEQ_TOKENS, Batch
from pdrouter.routing.latency.prefill import STEP_TOKENS, Prompt, Prompts
from pdrouter.routing.types import Job, Leg

MOST_OVER_ESTIMATE: Final = 2.0  # Prompts that take longer are taken to wait, as for memory.


class Reading(NamedTuple):
    """A leg's seconds."""

    prompt: float
    answer: float = 0.0
    contended: float = 0.0  # Of the answer's, those that were not spare.


class _Use:
    def __init__(self, job: Job) -> None:
        self.sequences = job.sequences
        self.tokens = job.context_tokens * job.sequences
        self.prompt_seconds = 0.0
        self.began: tuple[float, float, float] | None = None  # The running totals, at its answer.


class Meter:
    def __init__(self, prompts: Prompts, batch: Batch) -> None:
        # Of its room for answers, the share in use. The rest is spare, and holds nobody up.
        self.fill = 0.0
        self._prompts = prompts
        self._batch = batch
        self._uses: dict[Leg, _Use] = {}
        self._line: dict[Leg, Prompt] = {}
        self._at = self._line_begins = 0.0
        self._for_prompts = 0.0  # Seconds that those in line have had.
        self._sequences = self._tokens = 0  # Of the answers.
        # Running totals of what one answer has had, its contended part, and what one token has.
        self._per_sequence = self._contended = self._per_token = 0.0

    def open(self, leg: Leg, job: Job, prompt: Prompt | None, now: float) -> None:
        """Due before the prompt joins the line."""
        if job.tenant and leg not in self._uses:
            self.advance(now)
            self._uses[leg] = _Use(job)
            if prompt is not None:
                if not self._line:  # Of a prompt's fixed delay, only one step is the engine's.
                    self._line_begins = now + self._prompts.speed.a - self._batch.speed.a
                self._line[leg] = prompt

    def end_prompt(self, leg: Leg, computed: bool) -> None:
        """Due after `advance`, and once the worker's own count of cached tokens is known."""
        if leg not in self._line:
            return
        is_first, prompts, seconds = leg == next(iter(self._line)), self._prompts, self._for_prompts
        work = prompts.work_of(self._line.pop(leg))
        if not is_first:
            seconds = min(work, seconds) if computed else 0.0
        elif self._line and seconds > work:  # Those behind it may have shared its last steps.
            seconds = work * max(1.0, seconds / (work + prompts.work))
        self._for_prompts -= seconds
        self._uses[leg].prompt_seconds = seconds

    def begin_answer(self, leg: Leg, now: float) -> None:
        use = self._uses.get(leg)
        if use is not None and use.began is None:
            self.advance(now)
            self.end_prompt(leg, computed=True)
            use.began = self._per_sequence, self._contended, self._per_token
            self._sequences += use.sequences
            self._tokens += use.tokens

    def read(self, leg: Leg, now: float) -> Reading | None:
        """So far. A prompt in line reads as what it is expected to take."""
        use = self._uses.get(leg)
        if use is None:
            return None
        if (began := use.began) is None:
            prompt = self._line.get(leg)
            return Reading(use.prompt_seconds if prompt is None else self._prompts.work_of(prompt))
        self.advance(now)
        own = use.tokens * (self._per_token - began[2])
        answer = own + use.sequences * (self._per_sequence - began[0])
        contended = own + use.sequences * (self._contended - began[1])
        return Reading(use.prompt_seconds, answer, contended)

    def close(self, leg: Leg, now: float) -> Reading | None:
        """Due before the worker releases the leg."""
        if leg not in self._uses:
            return None
        self.advance(now)
        self.end_prompt(leg, computed=False)
        reading, use = self.read(leg, now), self._uses.pop(leg)
        if use.began is not None:
            self._sequences -= use.sequences
            self._tokens -= use.tokens
        return reading

    def advance(self, now: float) -> None:
        """Due before the line changes."""
        seconds, self._at = now - self._at, now
        if seconds <= 0 or not self._uses:
            return
        with_prompts = max(0.0, min(seconds, now - self._line_begins)) if self._line else 0.0
        if not self._sequences:
            self._for_prompts += with_prompts
            return
        speed, count = self._batch.speed, self._sequences + self._batch.foreign
        step = speed.a + speed.b * sqrt(count) + speed.c * (self._tokens + count * SEQ_TOKENS)
        fill = self.fill
        if with_prompts:  # Each step then takes a chunk of them too.
            prompts, fill = self._prompts, 1.0
            work = prompts.work
            chunk = work * min(1.0, STEP_TOKENS / max(1.0, prompts.tokens))
            most = MOST_OVER_ESTIMATE * work - self._for_prompts
            part = max(0.0, min(most, with_prompts * chunk / (chunk + step)))
            self._for_prompts += part
            seconds -= part
        each = seconds * (1 - speed.c * self._tokens / step) / count
        self._per_sequence += each
        self._contended += each * fill
        self._per_token += seconds * speed.c / step
