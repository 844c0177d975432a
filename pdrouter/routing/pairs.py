"""Which pairs of workers KV may cross, by the pair probe's word.

Workers that have been shown to read KV alike form a numbered group. A pair is proven if its two
workers share one, so this value grows with the workers and not with the pairs.
"""

from collections.abc import Mapping
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

Groups = frozenset[int]

_NO_GROUP: Final[Groups] = frozenset()
_ONE_FOR_ALL: Final[Groups] = frozenset({0})


class Pairs(Struct, frozen=True):
    ejected: frozenset[tuple[str, str]] = frozenset()  # Kept apart even within a group.
    pending: bool = False  # Whether a first probe is under way, whose verdict is worth a wait.
    # Each worker's groups in that role. With None there is no probe, and all share one.
    prefill_groups: Mapping[str, Groups] | None = None
    decode_groups: Mapping[str, Groups] | None = None
    wrong_across_groups: int = 0  # How many more pairs are known to answer wrongly.
    # Those of `ejected` that have just failed a request's handoff, and are due a probe.
    resting: frozenset[tuple[str, str]] = frozenset()

    @property
    def ejected_count(self) -> int:
        return len(self.ejected) + self.wrong_across_groups

    @property
    def are_probed(self) -> bool:
        return self.prefill_groups is not None

    def without(self, worker: str) -> "Pairs":
        """With nothing proven of that worker."""
        if not (self.are_probed and (self.as_prefill(worker) or self.as_decode(worker))):
            return self
        prefill, decode = (
            {name: each for name, each in (groups or {}).items() if name != worker}
            for groups in (self.prefill_groups, self.decode_groups)
        )
        return replace(self, prefill_groups=prefill, decode_groups=decode)

    def with_resting(self, resting: frozenset[tuple[str, str]]) -> "Pairs":
        return replace(self, ejected=self.ejected - self.resting | resting, resting=resting)

    def allows(self, prefill: str, decode: str) -> bool:
        apart = self.as_prefill(prefill).isdisjoint(self.as_decode(decode))
        return not apart and (prefill, decode) not in self.ejected

    def as_prefill(self, worker: str) -> Groups:
        groups = self.prefill_groups
        return _ONE_FOR_ALL if groups is None else groups.get(worker, _NO_GROUP)

    def as_decode(self, worker: str) -> Groups:
        groups = self.decode_groups
        return _ONE_FOR_ALL if groups is None else groups.get(worker, _NO_GROUP)


NOTHING_PROVEN: Final = Pairs(prefill_groups={}, decode_groups={})
