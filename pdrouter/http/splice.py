"""The token path at its shortest: one read of a worker's socket becomes one write to a client's.

Both sides use chunked encoding. So a read that is exactly one chunk, holding one ordinary token
event, is already what the client must be sent. The HTTP parser need not see it either: skipping
a whole chunk leaves it waiting for the next one, as it was. Any other read takes the usual path.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

from pdrouter.http.template import MAX_EVENT_BYTES, Template, without_ids

CHUNK_END = b"\n\n\r\n"
BATCH_EVENTS = 1024  # Most answers end sooner, and so are never parsed.
# How a chunk starts, by its whole length.
STARTS = {size + len(b"%x\r\n\r\n" % size): b"%x\r\n" % size for size in range(16, MAX_EVENT_BYTES)}

Log = list[bytes | Template]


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
        "_fixed_bytes",
        "_head",
        "_log",
        "_on_batch",
        "_parsed",
        "_pool",
        "_starts",
        "_tail",
        "_template",
        "_write",
        "events",
    )

    def __init__(
        self, write: Callable[[bytes], None], log: Log, on_batch: Callable[[], None]
    ) -> None:
        """`log` gets each template, and then the piece of each event that is forwarded by it."""
        self.events = 0
        self._write = write
        self._log = log
        self._on_batch = on_batch
        self._template: Template | None = None
        self._head = self._tail = b""

    def expect(self, template: Template | None) -> None:
        """With None, every read is parsed."""
        self._template = template
        if template is not None:
            self._head, self._tail = template.head, template.tail + CHUNK_END
            self._fixed_bytes = len(self._head) + len(self._tail)
            self._log.append(template)

    def stand_before(self, parsed: Parsed, pool: Heard) -> None:
        """Only between two chunks, and two events."""
        self._parsed, self._pool = parsed, pool
        self._starts = STARTS  # Empty while the parser is inside a chunk.

    def data_received(self, data: bytes) -> None:
        # With the right start for its length, the read is one whole chunk.
        size = len(data)
        start = self._starts.get(size, b"")
        piece = data.removeprefix(start + self._head).removesuffix(self._tail)
        template = self._template
        if (
            start
            and template is not None
            and 0 < len(piece) == size - len(start) - self._fixed_bytes
            and template.fits(piece)
        ):
            if template.hides_ids:
                data = without_ids(data[len(start) :])
                data = b"%x\r\n%b" % (len(data) - 2, data)
            try:
                self._write(data)
            except RuntimeError:  # The client has just left, and its exchange is about to hear.
                return
            self._pool.heard = True
            self._log.append(piece)
            self.events = events = self.events + 1
            if not events % BATCH_EVENTS:
                self._on_batch()
        else:
            self._starts = STARTS if self._parsed.receive(data) else {}

    def connection_lost(self, exc: Exception | None) -> None:
        self._parsed.connection_lost(exc)
