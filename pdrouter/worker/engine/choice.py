"""One answer in the making: its text, why it ends, and the queue that its request reads."""

import asyncio
from collections import deque
from dataclasses import dataclass
from enum import StrEnum

from pdrouter.worker.engine.handoff import IncomingKv
from pdrouter.worker.engine.sampling import Sample
from pdrouter.worker.engine.scheduler import Sequence
from pdrouter.worker.engine.text import Detokenizer, StopStrings
from pdrouter.worker.errors import ApiError

# An entry is a token, or an alternative to one.
MAX_UNSENT_ENTRIES = 1 << 17
ENTRIES_A_TURN = 512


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

    @property
    def entries(self) -> int:
        return 1 + len(self.sample.alternatives)


class OutputQueue:
    """The engine never waits for a reader, so one that falls too far behind gets an error."""

    def __init__(self) -> None:
        self._deltas: deque[Delta] = deque()
        self._entries = 0
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def put(self, delta: Delta) -> bool:
        """False once the request has failed."""
        if self._entries >= MAX_UNSENT_ENTRIES:
            behind = f"{MAX_UNSENT_ENTRIES} tokens and alternatives behind"
            self.fail(ApiError(408, f"the client fell {behind}. Read the stream sooner."))
        if self._error:
            return False
        self._deltas.append(delta)
        self._entries += delta.entries
        self._news.set()
        return True

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._news.set()

    async def take(self) -> list[Delta]:
        """A turn's worth. Other requests have run since the last call."""
        if self._deltas:
            await asyncio.sleep(0)
        while not self._deltas:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        deltas, rest = [], self._entries - ENTRIES_A_TURN
        while self._deltas and self._entries > rest:
            deltas.append(self._deltas.popleft())
            self._entries -= deltas[-1].entries
        return deltas


@dataclass(eq=False, slots=True)
class Choice:
    index: int
    sequence: Sequence
    outputs: OutputQueue
    max_tokens: int
    detokenizer: Detokenizer
    stops: StopStrings
    silent_end_tokens: frozenset[int]  # The model's own; a request's stop tokens show their text.
    arrived_at: float
    incoming: IncomingKv | None = None  # The prompt's KV is to be pulled from another worker.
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
