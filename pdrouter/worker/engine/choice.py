"""One answer in the making: its text, why it ends, and the mailbox that its request reads."""

import asyncio
from dataclasses import dataclass
from enum import StrEnum

from pdrouter.worker.engine.handoff import Ticket
from pdrouter.worker.engine.sampling import Sample
from pdrouter.worker.engine.scheduler import Sequence
from pdrouter.worker.engine.text import Detokenizer, StopStrings
from pdrouter.worker.errors import ApiError


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"
    ERROR = "error"


@dataclass(slots=True)
class Delta:
    """What one token adds to the choice at `index`."""

    index: int
    sample: Sample
    text: str
    finish: Finish | None = None
    stop_reason: str | int | None = None


class Mailbox:
    """The engine never waits for a reader. What piles up is bounded by the request's max_tokens."""

    def __init__(self) -> None:
        self._deltas: list[Delta] = []
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def put(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._news.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._news.set()

    async def take(self) -> list[Delta]:
        while not self._deltas:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        deltas, self._deltas = self._deltas, []
        return deltas


@dataclass(eq=False, slots=True)
class Choice:
    index: int
    sequence: Sequence
    mailbox: Mailbox
    max_tokens: int
    detokenizer: Detokenizer
    stops: StopStrings
    silent_end_tokens: frozenset[int]  # The model's own; a request's stop tokens show their text.
    arrived_at: float
    ticket: Ticket | None = None  # The prompt's KV is to be pulled from another worker.
    holds_kv: bool = False  # The prompt's KV is to be offered to another worker.
    admitted_at: float | None = None
    first_token_at: float = 0.0
    last_token_at: float = 0.0

    def accept(self, sample: Sample) -> Delta:
        sequence, token = self.sequence, sample.token
        sequence.tokens.append(token)
        ends = token in sequence.sampling.end_tokens
        silent = ends and token in self.silent_end_tokens
        delta = Delta(self.index, sample, "" if silent else self.detokenizer.add(token))
        if sequence.generated > sequence.sampling.min_tokens:
            delta.text, delta.stop_reason = self.stops.add(delta.text)
        if delta.stop_reason is not None:
            delta.finish = Finish.STOP
        elif ends or sequence.generated >= self.max_tokens:
            delta.finish = Finish.STOP if ends else Finish.LENGTH
            delta.stop_reason = token if ends and not silent else None
            delta.text += self.stops.flush() + self.detokenizer.flush()
        return delta
