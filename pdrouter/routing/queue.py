"""The jobs that wait in the gateway, most urgent first.

Priority goes first, then the tenant that has had the least of its share, then the job that is due
soonest. When not all can start in time, the longest are put behind, since that saves the most
others (Moore and Hodgson's rule).
"""

from bisect import bisect_left, insort
from collections.abc import Hashable
from heapq import heappop, heappush
from math import inf
from typing import Final, NamedTuple

from pdrouter.routing import tuning
from pdrouter.routing.latency.traffic import FLEX, Traffic
from pdrouter.routing.tenants.shares import Account
from pdrouter.routing.types import Share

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

    def __init__(self, kind: Hashable) -> None:
        self.kind = kind
        self.traffic: Traffic | None = None
        self.turns: list[Turn] = []  # Of each flow's first job.


class Flow:
    """One tenant's jobs in a lane."""

    def __init__(self, lane: Lane, account: Account) -> None:
        self.lane = lane
        self.account = account
        self.entries: list[Waiting] = []
        self.in_time: dict[int, Waiting] = {}  # Those with a target that they can still meet.
        self.listed: Turn | None = None

    def turn(self, index: int) -> "Turn":
        entry = self.entries[index]
        return Turn(entry.priority, self.account.is_over, self.account.lead, entry)

    def relist(self) -> None:
        turns = self.lane.turns
        if self.listed is not None:
            del turns[bisect_left(turns, self.listed)]
        listed = self.listed = self.turn(0) if self.entries else None
        if listed is not None:
            insort(turns, listed)


class Waiting(NamedTuple):
    """Ordered by its fields, as is the next."""

    priority: float
    tier: int
    rank: float
    job: int
    flow: Flow
    work: float
    start_by: float
    wait_ends: float


class Turn(NamedTuple):
    priority: float
    is_over: bool
    lead: float
    entry: Waiting


class WaitingQueue:
    def __init__(self) -> None:
        self.by_job: dict[int, Waiting] = {}
        self.lanes: dict[Hashable, Lane] = {}
        self.flows: dict[Account, dict[Hashable, Flow]] = {}
        self._first_end = inf  # No wait ends before it.

    @property
    def last(self) -> int:
        """The least urgent job of the tenant that has the most waiting for its weight."""
        fullest = max(self.flows, key=lambda each: each.tenant.waiting / each.tenant.spec.weight)
        own = [flows for each, flows in self.flows.items() if each.tenant is fullest.tenant]
        return max([flow.entries[-1] for flows in own for flow in flows.values()]).job

    def add(
        self,
        job: int,
        account: Account,
        priority: float,
        kind: Hashable,
        urgency: Urgency,
        since: float,
        ends: float,
    ) -> None:
        lane = self.lanes.get(kind)
        if lane is None:
            lane = self.lanes[kind] = Lane(kind)
        lane.traffic = urgency.traffic or lane.traffic
        flows = self.flows.setdefault(account, {})
        flow = flows.get(kind)
        if flow is None:
            flow = flows[kind] = Flow(lane, account)
        rank, start_by = since + urgency.due, since + urgency.start_by
        entry = Waiting(priority, IN_TIME, rank, job, flow, urgency.work, start_by, ends)
        insort(flow.entries, entry)
        self.by_job[job] = entry
        if start_by < inf:
            flow.in_time[job] = entry
        account.note_waiting(1)
        if flow.entries[0] is entry:
            flow.relist()
        self._first_end = min(self._first_end, ends)

    def discard(self, job: int) -> None:
        entry = self.by_job.pop(job, None)
        if entry is None:
            return
        flow = entry.flow
        del flow.entries[bisect_left(flow.entries, entry)]
        flow.in_time.pop(job, None)
        flow.relist()
        flow.account.note_waiting(-1)
        if not flow.account.waiting:
            del self.flows[flow.account]
        elif not flow.entries:
            del self.flows[flow.account][flow.lane.kind]
        if not flow.lane.turns:
            del self.lanes[flow.lane.kind]

    def reorder(self, account: Account) -> None:
        """Due when it has been charged."""
        if flows := self.flows.get(account):
            for flow in flows.values():
                flow.relist()

    def move(self, job: int, tier: int) -> bool:
        """False if it is in that tier already, or is late."""
        entry = self.by_job[job]
        if entry.tier in (tier, LATE):
            return False
        entries = entry.flow.entries
        del entries[bisect_left(entries, entry)]
        rank = entry.rank
        if entry.start_by < inf:
            rank = entry.work if tier == PUT_BEHIND else entry.start_by
        entry = self.by_job[job] = Waiting(entry.priority, tier, rank, *entry[3:])
        insort(entries, entry)
        entry.flow.relist()
        return True

    def expired(self, now: float) -> list[int]:
        """The jobs whose wait has reached its limit, for the caller to discard."""
        if now < self._first_end:
            return []
        ends = [(entry.wait_ends, job) for job, entry in self.by_job.items()]
        self._first_end = min([end for end, _ in ends if end > now], default=inf)
        return [job for end, job in ends if end <= now]

    def tick(self, seconds: float, now: float) -> list[int]:
        """Returns the jobs that have just become late. Due after the shares' own tick."""
        late: list[int] = []
        for account, flows in self.flows.items():
            for flow in flows.values():
                flow.relist()
                if (traffic := flow.lane.traffic) is None:
                    continue
                if account.share is not Share.OVER:  # Others' answers are not slowed for its waits.
                    jobs = bisect_left(flow.entries, (FLEX,))
                    urgent = min(jobs, bisect_left(flow.entries, (traffic.top_priority, inf)))
                    traffic.note_waiting(jobs, urgent, seconds)
                late += self._triage(flow, traffic.drain * account.part, now)
        return late

    def _triage(self, flow: Flow, drain: float, now: float) -> list[int]:
        tiers: dict[int, int] = {}
        longest: list[tuple[float, float, int]] = []
        ahead = 0.0
        for entry in sorted(flow.in_time.values()):
            tiers[entry.job] = IN_TIME if entry.start_by > now else LATE
            if entry.start_by <= now:
                del flow.in_time[entry.job]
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
