"""The token path at its shortest: one read of a worker's socket becomes one write to a client's.

Both sides use chunked encoding. So a read that is exactly one chunk, holding one ordinary token
event, is already what the client must be sent. The HTTP parser need not see it either: skipping
a whole chunk leaves it waiting for the next one, as it was. Any other read takes the usual path.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

from pdrouter.http.template import MAX_EVENT_BYTES, TEXT, Template

CHUNK_END = b"\n\n\r\n"
BATCH_EVENTS = 1024  # Most answers end sooner, and so are never parsed.
# How a chunk starts, by its whole length.
STARTS = {size + len(b"%x\r\n\r\n" % size): b"%x\r\n" % size for size in range(16, MAX_EVENT_BYTES)}
is_text = TEXT.fullmatch


class Parsed(Protocol):
    """The connection that a splice stands in front of."""

    def receive(self, data: bytes) -> bool:
        """Take a read. True if it ended with the end of an event and of a chunk."""

    def connection_lost(self, exc: Exception | None) -> None: ...


class Heard(Protocol):
    heard: bool


class Splice(asyncio.Protocol):
    # A token finds its stream's objects cold in the CPU's cache, so it should touch few.
    __slots__ = (
        "_head",
        "_log",
        "_on_batch",
        "_parsed",
        "_pool",
        "_starts",
        "_tail",
        "_write",
        "events",
    )

    def __init__(
        self, write: Callable[[bytes], None], log: list[bytes], on_batch: Callable[[], None]
    ) -> None:
        """Each event that is forwarded is added to `log`, as a chunk."""
        self.events = 0
        self._write = write
        self._log = log
        self._on_batch = on_batch

    def expect(self, template: Template) -> None:
        self._head, self._tail = template.head, template.tail + CHUNK_END

    def stand_before(self, parsed: Parsed, pool: Heard) -> None:
        """Only between two chunks, and two events."""
        self._parsed, self._pool = parsed, pool
        self._starts = STARTS  # Empty while the parser is inside a chunk.

    def data_received(self, data: bytes) -> None:
        # With the right start for its length, the read is one whole chunk.
        start, tail = self._starts.get(len(data)), self._tail
        if (
            start
            and data.startswith(head := start + self._head)
            and data.endswith(tail)
            and is_text(data, len(head), len(data) - len(tail))
        ):
            try:
                self._write(data)
            except RuntimeError:  # The client has just left, and its exchange is about to hear.
                return
            self._pool.heard = True
            self._log.append(data)
            self.events = events = self.events + 1
            if not events % BATCH_EVENTS:
                self._on_batch()
        else:
            self._starts = STARTS if self._parsed.receive(data) else {}

    def connection_lost(self, exc: Exception | None) -> None:
        self._parsed.connection_lost(exc)


def unframed(piece: bytes) -> bytes:
    """The event in a logged chunk. Events that are not in a chunk come back as they are."""
    return piece[piece.index(10) + 1 : -2] if piece.endswith(CHUNK_END) else piece
