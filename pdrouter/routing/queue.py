"""The jobs that wait in the gateway, most urgent first.

Within a priority, the job that is due soonest goes first. When not all can start in time,
the longest are put behind, since that saves the most others (Moore and Hodgson's rule).
"""

from bisect import bisect_left, insort
from collections.abc import Hashable
from heapq import heappop, heappush
from math import inf
from typing import Final, NamedTuple

from pdrouter.routing import tuning
from pdrouter.routing.latency.traffic import FLEX, Traffic

IN_TIME: Final = 0
PUT_BEHIND: Final = 1  # Until the next tick.
LATE: Final = 2


class Urgency(NamedTuple):
    """Times are from the job's arrival."""

    due: float = 0.0  # Orders the queue.
    start_by: float = inf  # To meet its target.
    work: float = 0.0  # Seconds of prefill, on the best worker.
    traffic: Traffic | None = None


class Lane:
    """Jobs that have the same candidates."""

    def __init__(self, kind: Hashable, traffic: Traffic | None) -> None:
        self.kind = kind
        self.traffic = traffic
        self.entries: list[Waiting] = []
        self.in_time: dict[int, Waiting] = {}  # Those with a target that they can still meet.


class Waiting(NamedTuple):
    """Ordered by its fields."""

    priority: float
    tier: int
    rank: float
    job: int
    lane: Lane
    work: float
    start_by: float
    wait_ends: float


class WaitingQueue:
    def __init__(self) -> None:
        self.by_job: dict[int, Waiting] = {}
        self.lanes: dict[Hashable, Lane] = {}
        self._first_end = inf  # No wait ends before it.

    @property
    def last(self) -> int:
        return max([lane.entries[-1] for lane in self.lanes.values()]).job

    def add(
        self, job: int, priority: float, kind: Hashable, urgency: Urgency, since: float, ends: float
    ) -> None:
        lane = self.lanes.get(kind)
        if lane is None:
            lane = self.lanes[kind] = Lane(kind, None)
        lane.traffic = urgency.traffic or lane.traffic
        rank, start_by = since + urgency.due, since + urgency.start_by
        entry = Waiting(priority, IN_TIME, rank, job, lane, urgency.work, start_by, ends)
        insort(lane.entries, entry)
        self.by_job[job] = entry
        if start_by < inf:
            lane.in_time[job] = entry
        self._first_end = min(self._first_end, ends)

    def discard(self, job: int) -> None:
        entry = self.by_job.pop(job, None)
        if entry is None:
            return
        lane = entry.lane
        del lane.entries[bisect_left(lane.entries, entry)]
        lane.in_time.pop(job, None)
        if not lane.entries:
            del self.lanes[lane.kind]

    def move(self, job: int, tier: int) -> bool:
        """False if it is in that tier already, or is late."""
        entry = self.by_job[job]
        if entry.tier in (tier, LATE):
            return False
        entries = entry.lane.entries
        del entries[bisect_left(entries, entry)]
        rank = entry.rank
        if entry.start_by < inf:
            rank = entry.work if tier == PUT_BEHIND else entry.start_by
        entry = self.by_job[job] = Waiting(entry.priority, tier, rank, *entry[3:])
        insort(entries, entry)
        return True

    def expired(self, now: float) -> list[int]:
        """The jobs whose wait has reached its limit, for the caller to discard."""
        if now < self._first_end:
            return []
        ends = [(entry.wait_ends, job) for job, entry in self.by_job.items()]
        self._first_end = min([end for end, _ in ends if end > now], default=inf)
        return [job for end, job in ends if end <= now]

    def tick(self, seconds: float, now: float) -> list[int]:
        """Returns the jobs that have just become late."""
        late: list[int] = []
        for lane in self.lanes.values():
            if (traffic := lane.traffic) is not None:
                entries = lane.entries
                jobs = bisect_left(entries, (FLEX,))
                urgent = min(jobs, bisect_left(entries, (traffic.top_priority, inf)))
                traffic.note_waiting(jobs, urgent, seconds)
                late += self._triage(lane, traffic.drain, now)
        return late

    def _triage(self, lane: Lane, drain: float, now: float) -> list[int]:
        tiers: dict[int, int] = {}
        longest: list[tuple[float, float, int]] = []
        ahead = 0.0
        for entry in sorted(lane.in_time.values()):
            tiers[entry.job] = IN_TIME if entry.start_by > now else LATE
            if entry.start_by <= now:
                del lane.in_time[entry.job]
                continue
            heappush(longest, (-entry.priority, -entry.work, entry.job))
            room = max(0.0, entry.start_by - now - tuning.LOOKAHEAD_SECONDS) * drain
            ahead += entry.work
            while ahead - entry.work > room and tiers[entry.job] == IN_TIME:
                _, work, job = heappop(longest)
                tiers[job] = PUT_BEHIND
                ahead += work
        for job, tier in tiers.items():
            self.move(job, tier)
        return [job for job, tier in tiers.items() if tier == LATE]
