"""A gateway process's own record of its jobs, for when the dispatcher is far away or may change.

It stands between the requests and the dispatcher. It ends an attempt at once, as a dispatcher in
the same process would, so that no leg or KV block waits for the link. It times each lease by this
process's clock. And it can tell a new dispatcher all that the old one knew of these jobs.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from pdrouter.routing import events as m
from pdrouter.routing.handles import USABLE_SHARE_OF_LEASE, release
from pdrouter.routing.placement import NOBODY
from pdrouter.routing.types import DECODE, Fault, Job, Leg, Placement
from pdrouter.routing.worker import DOWN, Worker

RECALLED_PLACEMENTS: Final = 1024


@dataclass(slots=True)
class _Open:
    job: Job
    arrived: float
    attempt: int = 0
    placement: Placement | None = None  # None between attempts.
    running: tuple[Leg, ...] = ()
    unread: Leg | None = None
    started: float = 0.0  # The attempt.
    send_by: float = 0.0
    answering: bool = False
    adopted: bool = False  # If so, the new dispatcher may yet end this attempt.
    failed: m.Failed | None = None  # What ended the last attempt.


class OpenJobs:
    def __init__(self, workers: Mapping[str, Worker]) -> None:
        """`workers` are those that this process can call."""
        self._workers = workers
        self._jobs: dict[int, _Open] = {}
        self._recent: deque[tuple[Placement, Job]] = deque(maxlen=RECALLED_PLACEMENTS)

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, job: int) -> bool:
        return job in self._jobs

    @property
    def queued(self) -> int:
        return sum(entry.placement is None for entry in self._jobs.values())

    @property
    def unread_handles(self) -> int:
        return sum(entry.unread is not None for entry in self._jobs.values())

    @property
    def watched(self) -> list[Leg]:
        """The oldest answer on each worker."""
        entries = (entry for entry in reversed(self._jobs.values()) if entry.answering)
        return list({entry.running[-1].worker: entry.running[-1] for entry in entries}.values())

    def workers_in_use(self) -> Iterator[str]:
        """Once for each leg that runs or is reserved."""
        for entry in self._jobs.values():
            if (placement := entry.placement) is not None:
                yield placement.decode
                yield from (leg.worker for leg in entry.running if leg.worker != placement.decode)

    def holders(self) -> Iterator[str]:
        """Once for each handle that is not known to have been read."""
        return (entry.unread.worker for entry in self._jobs.values() if entry.unread)

    def report(self, event: m.RequestEvent, now: float, due: list[m.Action]) -> bool:
        """Whether the dispatcher is to hear of it. Actions that need no dispatcher go in `due`.

        For `Prefilled`, `now` is the earliest that the reply can have come.
        """
        if isinstance(event, m.Arrived):
            self._jobs[event.job.id] = _Open(event.job, now)
            return True
        if isinstance(event, m.ClientLeft):
            return self._end(event.job, due)
        leg = event.leg
        entry = self._jobs.get(leg.job)
        if entry is None or leg not in entry.running:
            if isinstance(event, m.Prefilled):
                due.append(release(leg, None, NOBODY, self._workers))
            return False
        if isinstance(event, m.FirstToken):
            entry.answering, entry.unread = True, None
        elif isinstance(event, (m.Prefilled, m.Finished, m.Failed)):
            self._close(entry, event, now, due)
        return True

    def admit(self, action: m.Action, now: float, due: list[m.Action]) -> m.Failed | None:
        """Put in `due` what is still to be done of a dispatcher's action, which may come late.

        A leg that cannot start has failed, and the dispatcher is to hear of that.
        """
        if isinstance(action, (m.Refuse, m.Billed)):
            if isinstance(action, m.Billed) or self._end(action.job, due):
                due.append(action)
            return None
        leg = action.leg
        entry = self._jobs.get(leg.job)
        if entry is None or leg.attempt < entry.attempt + (entry.placement is None):
            return None
        if isinstance(action, m.StartLeg):
            return self._start(entry, action, now, due)
        if not isinstance(action, m.ExpireLeg):
            self._end_attempt(entry, NOBODY, due)
        elif leg in entry.running:
            due.append(action)
        return None

    def start_reserved(self, prefill: Leg, now: float) -> m.StartLeg | None:
        """After a `Prefilled` that is news: the decode leg, unless the dispatcher might object.

        That spares the first token a round trip.
        """
        entry = self._jobs[prefill.job]
        placement = entry.placement
        if placement is None or entry.running or entry.adopted or now > entry.send_by:
            return None
        if self._workers[placement.decode].health is DOWN:
            return None
        entry.running = (Leg(prefill.job, prefill.attempt, DECODE, placement.decode),)
        return m.StartLeg(entry.running[0], placement, send_by=entry.send_by)

    def adoption(self, job: int, now: float) -> m.Adopted:
        entry = self._jobs[job]
        entry.adopted = True
        return m.Adopted(
            entry.job,
            now - entry.arrived,
            entry.attempt,
            entry.placement,
            entry.running,
            entry.unread,
            entry.answering,
            entry.failed,
        )

    def adoptions(self, now: float) -> list[m.Adopted]:
        return [self.adoption(job, now) for job in self._jobs]

    def recollections(self) -> list[m.Recalled]:
        """The latest placements, oldest first."""
        return [
            m.Recalled(worker, job.prefix_hashes)
            for placement, job in self._recent
            for worker in (placement.prefill, placement.decode)
            if worker is not None and job.prefix_hashes
        ]

    def _start(
        self, entry: _Open, action: m.StartLeg, now: float, due: list[m.Action]
    ) -> m.Failed | None:
        leg, placement = action.leg, action.placement
        if leg.attempt > entry.attempt:
            self._end_attempt(entry, NOBODY, due)
            entry.attempt, entry.placement, entry.failed = leg.attempt, placement, None
            entry.started, entry.adopted = now, False
            self._recent.append((placement, entry.job))
        elif leg in entry.running:
            return None
        fault = None
        if leg.worker not in self._workers or placement.decode not in self._workers:
            fault = Fault.STALE  # It has only just left this process's list.
        elif leg.phase is DECODE and entry.unread is not None:
            action = replace(action, send_by=entry.send_by)
            fault = Fault.STALE if now > entry.send_by else None
        if fault is not None:
            self._end_attempt(entry, NOBODY, due)
            entry.failed = m.Failed(leg, fault)
            return entry.failed
        entry.running += (leg,)
        due.append(action)
        return None

    def _close(
        self,
        entry: _Open,
        event: m.Prefilled | m.Finished | m.Failed,
        now: float,
        due: list[m.Action],
    ) -> None:
        leg = event.leg
        entry.running = tuple([other for other in entry.running if other != leg])
        if isinstance(event, m.Finished):
            entry.unread = None
            self._end(leg.job, due)
        elif isinstance(event, m.Failed):
            self._end_attempt(entry, {leg.worker}, due)
            entry.failed = event
        elif not entry.answering:
            lease_seconds = self._workers[leg.worker].spec.lease_seconds
            entry.unread = leg
            entry.send_by = max(now, entry.started) + lease_seconds * USABLE_SHARE_OF_LEASE

    def _end(self, job: int, due: list[m.Action]) -> bool:
        if (entry := self._jobs.pop(job, None)) is not None:
            self._end_attempt(entry, NOBODY, due)
        return entry is not None

    def _end_attempt(self, entry: _Open, avoid: Set[str], due: list[m.Action]) -> None:
        if entry.placement is None:
            return
        due += map(m.CancelLeg, entry.running)
        if entry.unread is not None:
            due.append(release(entry.unread, entry.placement.decode, avoid, self._workers))
        entry.placement, entry.running, entry.unread, entry.answering = None, (), None, False
