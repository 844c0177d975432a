"""How many requests to keep in flight: enough to fill any fleet, and few more.

Each answer says how long it waited in the gateway's queue. The rest of its time, by Little's law,
gives how many of those in flight were running. As many again are kept waiting, so the window
doubles with each round of answers until the fleet is full.
"""

from math import inf

FIRST = 256
SPARE = 32  # For when little runs, and so that the window can grow from there.
MEMORY_WINDOWS = 0.25  # The estimate follows about this share of a window's answers.
CEILING_PAUSES = 10  # Finding a limit again costs a pause, so it is done only so often.
MAX_CEILING_SECONDS = 60.0


class Window:
    def __init__(self, most: int) -> None:
        self.paused_until = -inf
        self._most = most
        self._wanted = FIRST
        self._running_seconds = self._seconds = 0.0
        self._ceiling, self._ceiling_ends = most, -inf

    def size(self, now: float) -> int:
        return min(self._wanted, self._ceiling if now < self._ceiling_ends else self._most)

    def note_answer(self, size_when_sent: int, seconds: float, queued_seconds: float) -> None:
        kept = 1 - 1 / (MEMORY_WINDOWS * self._wanted)
        running_seconds = size_when_sent * max(0.0, seconds - queued_seconds)
        self._running_seconds = self._running_seconds * kept + running_seconds
        self._seconds = self._seconds * kept + seconds
        if self._seconds:
            running = self._running_seconds / self._seconds
            # The first answers are those that did not wait, so it may rise only by steps.
            self._wanted = min(self._wanted + 2, SPARE + round(2 * running))

    def pause(self, seconds: float, now: float) -> None:
        self.paused_until = max(self.paused_until, now + seconds)

    def note_limit(self, accepted: int, pause_seconds: float, now: float) -> None:
        """The gateway took no more than `accepted` at once."""
        self._ceiling = max(1, min(accepted, self._most))
        seconds = min(pause_seconds * CEILING_PAUSES, MAX_CEILING_SECONDS)
        self._ceiling_ends = now + pause_seconds + seconds
