"""A limit on the bytes that many holders keep at once."""

from typing import Protocol


class Holder(Protocol):
    def on_evicted(self) -> None:
        """Let go of the bytes."""


class ByteBudget:
    """Beyond the limit the largest holder is evicted, so that one runaway harms no other."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self._held: dict[Holder, int] = {}

    def hold(self, holder: Holder, size: int) -> None:
        """`size` is all that it holds now."""
        held = self._held
        self.total += size - held.pop(holder, 0)
        if size:
            held[holder] = size
        while self.total > self.limit:
            largest = max(held, key=held.__getitem__)
            self.total -= held.pop(largest)
            largest.on_evicted()
