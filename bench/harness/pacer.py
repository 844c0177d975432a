"""Decides when the mock upstream writes each token."""

import asyncio
import math
from time import perf_counter

from bench.harness.calls import Call

LOCKSTEP = 0
BURST_TOKENS = 32
LAST_CHUNK = b"0\r\n\r\n"
MAX_LAG_MS = 20  # Further behind than this, the pacer drops the debt and offers less.


def chunk(event: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(event), event)


class Pacer:
    """Each stream gets a token every `pace_ms`, and the streams are spread evenly over that time.

    In lockstep, a stream gets its next token when its client has the last one, so that no router
    can merge two tokens into one write.
    """

    def __init__(self) -> None:
        self.pace_ms = LOCKSTEP
        self.streams: dict[Call, int] = {}  # With the slot of each.
        self._hold_at = math.inf
        self._slots: list[dict[Call, None]] = [{}]
        self._next_ms = 0
        self._turn = 0
        self._timer: asyncio.Handle | None = None
        self._loop = asyncio.get_running_loop()

    def set(self, pace_ms: int, hold_at: float = math.inf) -> None:
        """No stream goes beyond `hold_at` tokens until this is called again."""
        self.stop()
        self.pace_ms, self._hold_at = pace_ms, hold_at
        self._slots = [{} for _ in range(max(1, pace_ms))]
        for index, call in enumerate(list(self.streams)):
            self._place(call, index * len(self._slots) // len(self.streams))
        if pace_ms == LOCKSTEP:
            for call in list(self.streams):
                self.advance(call)
        else:
            self._next_ms = int(perf_counter() * 1000)
            self._wake()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def add(self, call: Call) -> None:
        """Send the first token now. The second follows within one pace."""
        self._place(call, int(call.name, 16) % len(self._slots))
        self.advance(call)

    def remove(self, call: Call) -> None:
        call.wire = None
        if (slot := self.streams.pop(call, None)) is not None:
            del self._slots[slot][call]

    def advance(self, call: Call) -> None:
        wire = call.wire
        if wire is None or call.blocked or call.sent >= self._hold_at or wire.is_closing():
            return
        call.sent += 1
        if call.sent_at is not None:
            call.sent_at.append(perf_counter())
        wire.write(chunk(call.answer.token(call.sent)))
        if call.sent == call.tokens:
            wire.write(b"".join(map(chunk, call.answer.ending())) + LAST_CHUNK)
            self.remove(call)

    def burst(self, call: Call) -> None:
        """Send many tokens in one write, whatever the pace, but never the last."""
        numbers = range(call.sent + 1, min(call.sent + BURST_TOKENS + 1, call.tokens))
        if call.wire is not None and not call.blocked and not call.wire.is_closing():
            call.sent += len(numbers)
            call.wire.write(b"".join([chunk(call.answer.token(number)) for number in numbers]))

    def _place(self, call: Call, slot: int) -> None:
        self.streams[call] = slot
        self._slots[slot][call] = None

    def _wake(self) -> None:
        # uvloop sends what a `call_soon` callback wrote before it next waits; a timer's, after.
        self._timer = self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        """One slot for each turn of the loop, so that the clients read in between."""
        now_ms = int(perf_counter() * 1000)
        if self._next_ms <= now_ms:
            for call in list(self._slots[self._turn % len(self._slots)]):
                self.advance(call)
            self._turn += 1
            self._next_ms = max(self._next_ms + 1, now_ms - MAX_LAG_MS)
        if self._next_ms <= now_ms:
            self._wake()
        else:
            self._timer = self._loop.call_later(0.001, self._wake)
