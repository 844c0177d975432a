"""A simulated engine: continuous batching, chunked prefill, eviction and preemption.

It follows the built-in worker's scheduler, but never visits a token. Steps that only decode are
taken as one run, which ends with the next answer or is cut short when new work comes.
"""

from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from math import sqrt
from random import Random
from typing import Final

from pdrouter.hardware.capacity import WindowKv
from pdrouter.simulate.clock import Clock
from pdrouter.simulate.memory import Memory, Span
from pdrouter.simulate.setup import Machine

LONGEST_RUN_STEPS: Final = 64  # A run's steps are all timed at its middle one's context.
SPARE_TOKENS: Final = 16  # For each running sequence, or a newcomer is soon preempted.


class Sequence:
    """One leg of a request. A subclass hears what becomes of it."""

    def __init__(self, prompt: int, output: int, blocks: tuple[int, ...]) -> None:
        self.prompt = prompt
        self.output = output
        self.blocks = blocks  # Whole ones only. They may go on into its answer.
        self.expects_kv = False
        self.holds_kv = False  # Whether it keeps its memory after its end, until `free`.
        self.cached = -1  # Prompt tokens found in the cache when it was first admitted.
        self.computed = 0
        self.generated = 0  # Before it joined the batch.
        self.joined = -1  # The step at which it did, while it is in it.
        self.pinned = 0  # Leading blocks that it shares.
        self.last_span: Span | None = None  # Where they end.
        self.private = 0  # Its other tokens in memory, before it joined the batch.

    def on_room_for_kv(self) -> None:
        """Fetch what is not yet computed, and then call `Engine.received`."""

    def on_kv_unwanted(self) -> None: ...

    def on_first_token(self) -> None: ...

    def on_end(self) -> None: ...


class Engine:
    def __init__(
        self, machine: Machine, clock: Clock, noise: float, rng: Random, block_tokens: int
    ) -> None:
        self.machine = machine
        self.memory = Memory(machine.profile.kv_tokens, block_tokens)
        self.window = WindowKv.of(machine.profile)
        self.waiting: deque[Sequence] = deque()
        self.prompt_tokens = 0
        self.output_tokens = 0
        self.preemptions = 0
        self.stalled_since: float | None = None
        self._clock = clock
        self._block_tokens = block_tokens
        self._timer = machine.profile.timer()
        # Of a uniform draw with that deviation, unless a step could then take no time.
        self._spread = min(noise * sqrt(12), 1.8)
        self._random: Callable[[], float] = rng.random
        self._max_running = machine.max_running
        self._budget = machine.prefill_budget
        self._receiving = 0
        self._prefilling: list[Sequence] = []
        self._ready: list[Sequence] = []  # Their prompts are in memory; the next step samples.
        self._batch: dict[Sequence, None] = {}  # Oldest first.
        self._context = 0
        self._step = 0
        self._endings: list[tuple[int, int, Sequence]] = []
        self._joins = 0
        # The run under way. It has no steps while the engine is idle.
        self._steps = 0
        self._began = 0.0
        self._step_seconds = 0.0
        self._booking = 0
        self._chunks: list[tuple[Sequence, int]] = []
        self._silent: list[Sequence] = []  # Those whose first token it gives.

    @property
    def running(self) -> int:
        return len(self._batch) + len(self._prefilling) + len(self._ready) + self._receiving

    def tokens_of(self, sequence: Sequence) -> int:
        if sequence.joined < 0:
            return sequence.generated
        return sequence.generated + self._step + self._steps_done() - sequence.joined

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._wake()

    def received(self, sequence: Sequence) -> None:
        self._receiving -= 1
        self._advance(sequence, sequence.prompt)
        self._ready.append(sequence)
        self._wake()

    def free(self, sequence: Sequence) -> None:
        self._release(sequence)
        if self.waiting:
            self._wake()

    def do_without_kv(self) -> None:
        """Two full workers can each hold what the other waits for. One has to give way."""
        for sequence in list(self.waiting):
            if sequence.expects_kv:
                sequence.expects_kv = False
                sequence.on_kv_unwanted()

    def _steps_done(self) -> int:
        if self._steps < 2 or self._step_seconds <= 0:
            return 0
        done = int((self._clock.now - self._began) / self._step_seconds)
        return done if done < self._steps else self._steps - 1

    def _wake(self) -> None:
        if not self._steps:
            self._plan()
        elif (steps := self._steps_done() + 1) < self._steps:
            self._book(steps)

    def _book(self, steps: int) -> None:
        self._steps = steps
        self._booking += 1
        self._clock.call_at(self._began + steps * self._step_seconds, self._end_run, self._booking)

    def _plan(self) -> None:
        for sequence in self._ready:
            self._join(sequence)
            if not sequence.generated:
                self._silent.append(sequence)
        self._ready.clear()
        memory = self.memory
        while memory.used + len(self._batch) > memory.capacity:
            self._preempt_newest()
        budget = self._budget
        for sequence in self._prefilling:
            budget -= self._add_chunk(sequence, budget)
        if self.waiting:
            self._admit(budget)
        if self._batch or self._chunks:
            self.stalled_since = None
            self._start_run()
        elif not self.waiting or self._receiving:
            self.stalled_since = None
        elif self.stalled_since is None:
            self.stalled_since = self._clock.now

    def _start_run(self) -> None:
        decoding, steps = len(self._batch), 1
        if not self._chunks and not self._silent:
            room = (self.memory.capacity - self.memory.used) // decoding
            steps = min(self._endings[0][0] - self._step, room, LONGEST_RUN_STEPS) or 1
        context = pairs = self._context + decoding * (steps - 1) // 2
        prefill = 0
        for sequence, size in self._chunks:
            prefill += size
            context += sequence.computed + size
            pairs += size * (2 * sequence.computed + size + 1) // 2
        seconds = self._timer.seconds(prefill, decoding, context, pairs)
        seconds *= 1 + (self._random() - 0.5) * self._spread / sqrt(steps)
        self._began = self._clock.now
        slows_at = self.machine.slows_at
        if slows_at is not None and slows_at <= self._began < self.machine.recovers_at:
            seconds *= self.machine.slowdown
        self._step_seconds = seconds
        self._book(steps)

    def _admit(self, budget: int) -> None:
        while self.waiting and self.running < self._max_running:
            sequence = self.waiting[0]
            if not (budget or sequence.expects_kv) or not self._reserve(sequence):
                return
            self.waiting.popleft()
            if sequence.expects_kv:
                sequence.expects_kv = False
                self._receiving += 1
                sequence.on_room_for_kv()
            else:
                self._prefilling.append(sequence)
                budget -= self._add_chunk(sequence, budget)

    def _reserve(self, sequence: Sequence) -> bool:
        length = sequence.prompt + sequence.generated
        # The last token is always computed.
        hits = min(self.memory.cached_blocks(sequence.blocks), (length - 1) // self._block_tokens)
        private = length - hits * self._block_tokens
        private += self.window.tokens(sequence.prompt + sequence.output)
        spare = SPARE_TOKENS * self.running
        sequence.last_span = self.memory.acquire(sequence.blocks[:hits], private, spare)
        if sequence.last_span is None:
            return False
        sequence.pinned, sequence.private = hits, private
        sequence.computed = hits * self._block_tokens
        if sequence.cached < 0:
            sequence.cached = sequence.computed
        return True

    def _add_chunk(self, sequence: Sequence, budget: int) -> int:
        size = min(sequence.prompt + sequence.generated - sequence.computed, budget)
        if size:
            self._chunks.append((sequence, size))
        return size

    def _end_run(self, booking: int) -> None:
        if booking != self._booking:
            return
        tokens = self._steps * len(self._batch)
        self._step += self._steps
        self._context += tokens
        self.output_tokens += tokens
        self.memory.grow(tokens)
        self._steps = 1  # Still busy, so that what the callbacks add waits for the next plan.
        if self._chunks or self._silent:
            first, self._silent = self._silent, []
            for sequence, size in self._chunks:
                self._compute(sequence, size, first)
            self._chunks.clear()
            for sequence in first:
                sequence.on_first_token()
        self._end_answers()
        self._steps = 0
        self._plan()

    def _compute(self, sequence: Sequence, size: int, first: list[Sequence]) -> None:
        self.prompt_tokens += size
        self._advance(sequence, sequence.computed + size)
        if sequence.computed < sequence.prompt + sequence.generated:
            return
        self._prefilling.remove(sequence)
        if not self.machine.samples_with_prefill:
            self._ready.append(sequence)
            return
        if not sequence.generated:
            first.append(sequence)
        sequence.generated += 1
        self.output_tokens += 1
        self._join(sequence)

    def _advance(self, sequence: Sequence, computed: int) -> None:
        sequence.computed = computed
        if blocks := sequence.blocks[sequence.pinned : computed // self._block_tokens]:
            assert sequence.last_span is not None
            sequence.last_span = self.memory.publish(sequence.last_span, blocks)
            sequence.pinned += len(blocks)
            sequence.private -= len(blocks) * self._block_tokens

    def _join(self, sequence: Sequence) -> None:
        sequence.joined = self._step
        self._batch[sequence] = None
        self._context += sequence.prompt + sequence.generated
        self._joins += 1
        last_step = self._step + sequence.output - sequence.generated
        heappush(self._endings, (last_step, self._joins, sequence))

    def _leave(self, sequence: Sequence) -> None:
        grown = self._step - sequence.joined
        sequence.generated += grown
        sequence.private += grown
        sequence.joined = -1
        del self._batch[sequence]
        self._context -= sequence.prompt + sequence.generated

    def _end_answers(self) -> None:
        while self._endings and self._endings[0][0] <= self._step:
            sequence = heappop(self._endings)[2]
            # The entry of a sequence that was preempted is out of date.
            if sequence.joined >= 0 and self.tokens_of(sequence) >= sequence.output:
                self._leave(sequence)
                if not sequence.holds_kv:
                    self._advance(sequence, sequence.prompt + sequence.generated - 1)
                    self._release(sequence)
                sequence.on_end()

    def _preempt_newest(self) -> None:
        if self._prefilling:
            sequence = self._prefilling.pop()
        else:
            sequence = next(reversed(self._batch))
            self._leave(sequence)
            if sequence in self._silent:
                self._silent.remove(sequence)
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        assert sequence.last_span is not None
        self.memory.release(sequence.last_span, sequence.private)
        sequence.last_span = None
        sequence.pinned = sequence.private = sequence.computed = 0
