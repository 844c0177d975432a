"""The token path at its shortest: one read of a worker's socket becomes one write to a client's.

Both sides use chunked encoding. So a whole chunk that holds one ordinary token
event is already what the client must be sent, but for token ids that it did not ask for. The HTTP
parser need not see it either: skipping a whole chunk leaves it waiting for the next one, as it was.
Anything else takes the usual path.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

from pdrouter.http.forwarder import Forwarder
from pdrouter.http.template import CHUNK_END, NUMBER, NUMBERS, TEXT, Template, without_ids
from pdrouter.http.template import Log as Log

SPLICED = ((TEXT,), (TEXT, NUMBER), (TEXT, NUMBERS))  # The values in all of vLLM's token events.


class Parsed(Protocol):
    """The connection that a splice stands in front of."""

    def receive(self, data: bytes) -> bool:
        """Take a read. True if it ended with the end of an event and of a chunk."""

    def connection_lost(self, exc: Exception | None) -> None: ...


class Heard(Protocol):
    heard: bool


class Splice(Forwarder, asyncio.Protocol):
    __slots__ = ("_parsed", "_templates")

    def __init__(
        self, client: asyncio.WriteTransport, log: Log, on_batch: Callable[[], None]
    ) -> None:
        """`log` gets each template, and then the piece of each event that is forwarded by it."""
        super().__init__(client, log, on_batch)
        self._templates = log

    def expect(self, template: Template | None) -> None:
        """With None, every read is parsed."""
        self.look_for(b"", b"", b"", b"", False)
        if template is None or template.values not in SPLICED:
            return
        head, gap, tail = template.head, b"".join(template.gaps), template.tail + CHUNK_END
        lists, sent_tail = NUMBERS in template.values, b""
        if template.hides_ids:
            if not lists or without_ids(head) != head:
                return
            sent_tail = without_ids(gap + b"0" + tail)
        self.look_for(head, gap, tail, sent_tail, lists)
        self._templates.append(template)

    def stand_before(self, parsed: Parsed, pool: Heard) -> None:
        """Only between two chunks, and two events."""
        self._parsed, self.pool, self.between_chunks = parsed, pool, True

    def parse(self, data: bytes) -> None:
        self.between_chunks = self._parsed.receive(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._parsed.connection_lost(exc)
