"""Which pairs of workers KV may cross, by the pair probe's word."""

from msgspec import Struct


class Pairs(Struct, frozen=True):
    ejected: frozenset[tuple[str, str]] = frozenset()
    pending: bool = False  # Whether a first probe is under way, whose verdict is worth a wait.

    @property
    def ejected_count(self) -> int:
        return len(self.ejected)

    def allows(self, prefill: str, decode: str) -> bool:
        return (prefill, decode) not in self.ejected
