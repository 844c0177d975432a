"""How many answers a worker takes at once. Engines have such a limit, and do not report it.

It shows when handoffs wait although the batch is as large as it has ever been. A hiccup can look
the same, so the belief is tested again and again, in ever larger steps.
"""

from math import inf
from typing import Final

FEWEST: Final = 16
NEAR_SHARE: Final = 0.9
FULL_SHARE: Final = 0.98
RISE_PER_SECOND: Final = 0.005
ADDED_PER_SECOND: Final = 4.0
GAIN_PER_TICK: Final = 1.05
PEAK_DECAY_PER_TICK: Final = 0.999


class MaxNumSeqs:
    def __init__(self) -> None:
        self.seen = inf
        self.limit = inf  # That, or else the fleet's.
        self.nearly_full = False
        self._peak = 0.0
        self._gain = 1.0

    def tick(self, taken: int, reserved: int, overdue: bool, usual: float, seconds: float) -> None:
        peak = self._peak * PEAK_DECAY_PER_TICK
        self._peak = peak if peak > taken else taken
        self.nearly_full = taken + reserved >= NEAR_SHARE * self.limit
        if overdue and taken >= max(FEWEST, NEAR_SHARE * self._peak):
            self.seen, self._gain = taken + 1.0, 1.0
        elif taken + reserved >= FULL_SHARE * self.limit - 1 and not overdue:
            rise = self.limit * RISE_PER_SECOND + ADDED_PER_SECOND
            self.seen = self.limit + rise * self._gain * seconds
            self._gain *= GAIN_PER_TICK
        self.limit = self.seen if self.seen < inf else usual
