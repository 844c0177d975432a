"""What is done for each token. `forwarder.pyx` is the same in C, and replaces this once built.

A chunk is forwarded if it holds `head`, a text, `gap`, a number and `tail`. With no gap
there is no number, and with `lists` there may be several. With a `sent_tail`, the client gets that
after the text, in place of the rest.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from pdrouter.http.template import CHUNK_END, MAX_EVENT_BYTES, NUMBER, NUMBERS, TEXT, Log

BATCH_EVENTS = 512
MAX_READ_BYTES = 8 * 1024  # The rest of a longer read is parsed, in turns.
# How a chunk starts, by its whole length.
STARTS = {size + len(b"%x\r\n\r\n" % size): b"%x\r\n" % size for size in range(16, MAX_EVENT_BYTES)}
is_text = TEXT.fullmatch
# Changes each byte that JSON escapes. From a cold cache, that is far quicker than the pattern.
UNESCAPED = bytes(byte if is_text(bytes([byte])) else ord("?") for byte in range(256))
ZERO = ord("0")


class Forwarder:
    # A token finds its stream's objects cold in the CPU's cache, so it should touch few.
    __slots__ = (
        "_fixed_bytes",
        "_gap",
        "_head",
        "_is_number",
        "_log",
        "_on_batch",
        "_sent_bytes",
        "_sent_tail",
        "_tail",
        "_write",
        "between_chunks",
        "events",
        "extra_tokens",
        "pool",
    )
    pool: Any  # Its `heard` is set.

    def __init__(
        self, client: asyncio.WriteTransport, log: Log, on_batch: Callable[[], None]
    ) -> None:
        """`log` gets the piece of each event that is forwarded: what is between head and tail."""
        self.events = 0
        self.extra_tokens = 0  # Numbers beyond the first, in those events.
        self.between_chunks = False
        self._write = client.write
        self._log = log
        self._on_batch = on_batch
        self.look_for(b"", b"", b"", b"", False)

    def look_for(self, head: bytes, gap: bytes, tail: bytes, sent_tail: bytes, lists: bool) -> None:
        """With no head, nothing is forwarded."""
        self._head, self._gap, self._tail, self._sent_tail = head, gap, tail, sent_tail
        self._sent_bytes = len(head) + len(sent_tail) - 2
        self._is_number = (NUMBERS if lists else NUMBER).fullmatch
        self._fixed_bytes = len(head) + len(tail) if head else MAX_EVENT_BYTES * 2

    def parse(self, data: bytes) -> None:
        """Takes each read that is not forwarded."""
        raise NotImplementedError

    def take_socket(self, worker: asyncio.Transport) -> None:
        """Only the compiled forwarder reads it sooner than the event loop does."""

    def return_socket(self) -> None:
        pass

    def data_received(self, data: bytes, is_part: bool = False) -> None:
        # With the right start for its length, the read is one whole chunk.
        size = len(data)
        start = STARTS.get(size, b"")
        text = piece = data.removeprefix(start + self._head).removesuffix(self._tail)
        fits: object = start and len(piece) == size - len(start) - self._fixed_bytes
        commas = 0
        if fits and self._gap:
            text, _, number = piece.partition(self._gap)
            if not (number.isdigit() and number[0] != ZERO and len(number) < 10):
                fits, commas = self._is_number(number), number.count(b",")
        if not (
            fits
            and self.between_chunks
            and text
            and (text.translate(UNESCAPED) == text or is_text(text))
        ):
            if not is_part:
                self._take_apart(data)
            return
        if self._sent_tail:
            start = b"%x\r\n" % (len(text) + self._sent_bytes)
            data = b"".join((start, self._head, text, self._sent_tail))
        try:
            self._write(data)
        except RuntimeError:  # The client has just left, and its exchange is about to hear.
            return
        self.pool.heard = True
        self._log.append(piece)
        self.extra_tokens += commas
        self.events = events = self.events + 1
        if not events % BATCH_EVENTS:
            self._on_batch()

    def _take_apart(self, data: bytes) -> None:
        """A busy gateway finds several chunks in a read. The event loop joins their writes."""
        at = 0
        while (end := data.find(CHUNK_END, at, MAX_READ_BYTES)) > 0:
            events, end = self.events, end + len(CHUNK_END)
            self.data_received(data[at:end], is_part=True)
            if self.events == events:
                break
            at = end
        if at < len(data):
            self.parse(data[at:])
