"""A client that compares each byte of a stream with what it should be."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from time import perf_counter
from typing import cast

import httptools

from bench.harness.calls import Call
from bench.harness.pacer import LOCKSTEP, Pacer

_HEAD = (
    b"POST %b HTTP/1.1\r\nhost: 127.0.0.1\r\n%b"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
)


class Outcome(StrEnum):
    OK = "ok"
    ABANDONED = "abandoned"  # On purpose.
    REFUSED = "refused"
    WRONG_BYTES = "wrong_bytes"
    CUT_SHORT = "cut_short"
    NOT_SPLIT = "not_split"
    TIMED_OUT = "timed_out"


@dataclass
class Tally:
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    tokens: int = 0
    reads: int = 0
    timing: bool = False  # Whether timed calls add to the lists below, which are in seconds.
    ttft: list[float] = field(default_factory=list)
    token_delay: list[float] = field(default_factory=list)  # From the upstream's write.
    token_gap: list[float] = field(default_factory=list)

    @property
    def failures(self) -> dict[str, int]:
        fine = (Outcome.OK, Outcome.ABANDONED)
        return {str(kind): count for kind, count in self.outcomes.items() if kind not in fine}


class Client(asyncio.Protocol):
    """One connection, which carries one call at a time."""

    transport: asyncio.Transport
    _ended: asyncio.Future[Outcome]

    def __init__(self, tally: Tally, pacer: Pacer) -> None:
        self._tally = tally
        self._pacer = pacer
        self._parser = httptools.HttpResponseParser(self)
        self._call: Call | None = None
        self._next = 0
        self._rest = b""
        self._last_at = 0.0
        self._leave_at: int | None = None

    def send(self, call: Call, leave_at: int | None = None) -> asyncio.Future[Outcome]:
        """With `leave_at`, hang up after that many tokens."""
        self._call, self._next, self._rest, self._leave_at = call, 0, b"", leave_at
        self._ended = asyncio.get_running_loop().create_future()
        body = call.body()
        self._last_at = perf_counter()
        self.transport.writelines((_HEAD % (call.kind.path, call.headers, len(body)), body))
        if leave_at == 0:
            self.end(Outcome.ABANDONED)
        return self._ended

    def end(self, outcome: Outcome) -> None:
        if outcome is not Outcome.OK:
            self.transport.close()
        if self._call is not None and not self._ended.done():
            self._ended.set_result(outcome)
        self._call = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.end(Outcome.CUT_SHORT)
        del self._parser  # It refers back to this object.

    def data_received(self, data: bytes) -> None:
        self._tally.reads += 1
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError:
            self.end(Outcome.WRONG_BYTES)

    def on_headers_complete(self) -> None:
        if self._parser.get_status_code() != 200:
            self.end(Outcome.REFUSED)

    def on_body(self, data: bytes) -> None:
        if (call := self._call) is None:
            return
        data, at = self._rest + data, 0
        while at < len(data) and data.startswith(event := call.event(self._next), at):
            at += len(event)
            if 0 < self._next <= call.tokens:
                self._on_token(call)
            self._next += 1
        self._rest = data[at:]
        if self._rest and not call.event(self._next).startswith(self._rest):
            self.end(Outcome.WRONG_BYTES)

    def on_message_complete(self) -> None:
        if self._call is not None:
            whole = self._next == self._call.events
            self.end(Outcome.OK if whole else Outcome.CUT_SHORT)

    def _on_token(self, call: Call) -> None:
        tally, number = self._tally, self._next
        tally.tokens += 1
        if call.sent_at is not None:
            now = perf_counter()
            if tally.timing and number == 1:
                tally.ttft.append(now - self._last_at)
            elif tally.timing:
                tally.token_delay.append(now - call.sent_at[number - 1])
                if number > 2:  # The second token comes early, to join its slot.
                    tally.token_gap.append(now - self._last_at)
            self._last_at = now
        if number == self._leave_at:
            self.end(Outcome.ABANDONED)
        elif self._pacer.pace_ms == LOCKSTEP and number == call.sent:
            self._pacer.advance(call)
