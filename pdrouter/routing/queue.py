"""The jobs that wait in the gateway, most urgent first.

Within a priority, the job that must start soonest goes first. When not all can start in time,
the longest are put behind, since that saves the most others (Moore and Hodgson's rule).
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Hashable
from heapq import heappop, heappush
from math import inf
from typing import Final, NamedTuple

IN_TIME: Final = 0
PUT_BEHIND: Final = 1
LATE: Final = 2
SMOOTHING: Final = 0.15  # For each tick.


class Waiting(NamedTuple):
    """Ordered by its fields."""

    priority: float
    tier: int
    rank: float
    job: int
    kind: Hashable  # Jobs of one kind have the same candidates.
    work: float  # Seconds of prefill.
    start_by: float
    wait_ends: float


class WaitingQueue:
    def __init__(self) -> None:
        self.entries: list[Waiting] = []
        self._by_job: dict[int, Waiting] = {}
        self._kinds: Counter[Hashable] = Counter()
        self._work_started = 0.0  # Since the last triage.
        self._drain = 0.0  # Work that leaves the queue in a second.
        self._ran_dry = True

    @property
    def kinds(self) -> int:
        return len(self._kinds)

    def add(
        self, job: int, priority: float, kind: Hashable, work: float, start_by: float, ends: float
    ) -> None:
        entry = Waiting(priority, IN_TIME, start_by, job, kind, work, start_by, ends)
        insort(self.entries, entry)
        self._by_job[job] = entry
        self._kinds[kind] += 1

    def discard(self, job: int, started: bool = False) -> None:
        entry = self._by_job.pop(job, None)
        if entry is None:
            return
        del self.entries[bisect_left(self.entries, entry)]
        self._work_started += entry.work * started
        self._ran_dry = self._ran_dry or not self.entries
        self._kinds[entry.kind] -= 1
        if not self._kinds[entry.kind]:
            del self._kinds[entry.kind]

    def put_behind(self, entry: Waiting) -> bool:
        """Until the next triage. False if it is behind already."""
        if entry.tier != IN_TIME:
            return False
        del self.entries[bisect_left(self.entries, entry)]
        entry = self._by_job[entry.job] = _ranked(entry, PUT_BEHIND)
        insort(self.entries, entry)
        return True

    def triage(self, now: float, seconds: float, margin: float) -> None:
        """`seconds` have passed since the last. A job is to start `margin` before it must."""
        if seconds > 0 and not self._ran_dry:
            self._drain += (self._work_started / seconds - self._drain) * SMOOTHING
        self._work_started, self._ran_dry = 0.0, not self.entries
        tiers: dict[int, int] = {}
        longest: list[tuple[float, float, int]] = []
        ahead = 0.0
        for entry in sorted(self.entries, key=_urgency):
            if entry.start_by == inf:
                continue
            if entry.start_by <= now:
                tiers[entry.job] = LATE
                continue
            heappush(longest, (-entry.priority, -entry.work, entry.job))
            room = (entry.start_by - now - margin) * self._drain
            ahead += entry.work
            while longest and ahead - entry.work > max(0.0, room) and entry.job not in tiers:
                _, work, job = heappop(longest)
                tiers[job] = PUT_BEHIND
                ahead += work
        self.entries = sorted([_ranked(e, tiers.get(e.job, IN_TIME)) for e in self.entries])
        self._by_job = {entry.job: entry for entry in self.entries}


def _urgency(entry: Waiting) -> tuple[float, float]:
    return entry.priority, entry.start_by


def _ranked(entry: Waiting, tier: int) -> Waiting:
    if tier == entry.tier:
        return entry
    rank = entry.work if tier == PUT_BEHIND else entry.start_by
    return entry._replace(tier=tier, rank=rank)
