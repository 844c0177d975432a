"""The answers that a worker has, or is reserved for, and how long its steps take.

A step has a fixed part, a part for the experts that the batch reaches, which grows about as the
root of its size, and a part for the tokens that it reads.
"""

from math import sqrt
from typing import Final

from pdrouter.routing.latency.linear import Linear, Terms
from pdrouter.routing.types import Leg

FIRST_GUESS: Terms = (0.005, 2e-4, 2e-8)
SEQ_TOKENS: Final = 1500  # Being in the batch costs about as much as reading so many.


class Sequence:
    def __init__(self, tokens: int, paced: bool, moved: int, distance: int) -> None:
        self.tokens = tokens  # Of its prompt.
        self.paced = paced  # Whether anyone minds the gaps between its tokens.
        self.moved = moved  # Tokens of KV that it has to fetch.
        self.distance = distance
        self.running = False
        # How things stood when it was last heard of.
        self.seen_tokens = 0
        self.seen_at = -1.0
        self.seen_worked = self.seen_busy = 0.0
        self.seen_count = self.seen_load = 0
        self.seen_ended = (0.0, 0.0)


class Batch:
    def __init__(self) -> None:
        self.sequences: dict[Leg, Sequence] = {}
        self.handed: dict[Leg, Sequence] = {}  # Prefilled elsewhere, with no first token yet.
        self.streaming: dict[Leg, Sequence] = {}
        self.speed = Linear(FIRST_GUESS)
        self.count = self.paced = self.tokens = 0  # Of all its sequences.
        self.running = self.running_load = 0
        self.foreign = 0  # Other clients' requests.
        self.others = 0  # Those and its own.
        self.most_running = 1 << 30  # Until handoffs are seen to wait for a place.
        # With one more sequence, but none of its tokens: the step, and what that sequence adds.
        self.next_step = self.next_added = 0.0
        self.update()

    @property
    def step(self) -> float:
        """Of the sequences that run now, or else of one."""
        return self.speed.at(sqrt(self.running or 1), self.running_load)

    def update(self) -> None:
        """Due when its speed or its load has changed."""
        self.others = self.count + self.foreign
        speed, count = self.speed, self.others + 1
        root = sqrt(count)
        self.next_step = speed.a + speed.b * root + speed.c * (self.tokens + count * SEQ_TOKENS)
        self.next_added = speed.b / (2 * root) + speed.c * SEQ_TOKENS

    def add(self, leg: Leg, seq: Sequence) -> None:
        self.sequences[leg] = seq
        self.count += 1
        self.paced += seq.paced
        self.tokens += seq.tokens
        self.update()

    def begin(self, leg: Leg, seq: Sequence) -> None:
        self.handed.pop(leg, None)
        if not seq.running:
            seq.running = True
            self.running += 1
            if self.running > self.most_running:
                self.most_running = self.running
            self.running_load += seq.tokens + SEQ_TOKENS

    def remove(self, leg: Leg) -> None:
        seq = self.sequences.pop(leg, None)
        if seq is None:
            return
        self.handed.pop(leg, None)
        self.streaming.pop(leg, None)
        if seq.running:
            self.running -= 1
            self.running_load -= seq.tokens + SEQ_TOKENS
        self.count -= 1
        self.paced -= seq.paced
        self.tokens -= seq.tokens
        self.update()
