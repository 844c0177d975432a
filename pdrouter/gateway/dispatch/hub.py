"""One dispatcher for many processes, each with its own job ids and its own names for workers."""

import logging
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from pdrouter.routing import events as m
from pdrouter.routing.dispatcher import Dispatcher
from pdrouter.routing.types import DECODE, PREFILL, Fault, Forecast, Job, Leg, Placement

Told = m.RequestEvent | m.Adopted | m.Recalled

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Seat:
    """A process's place at the hub."""

    number: int  # 0 is the hub's own process.
    deliver: Callable[[list[m.Action]], None]
    decline: Callable[[int], None]  # For an adopted job on a worker that is not listed here.
    jobs: dict[int, "_Job"] = field(default_factory=dict)  # By its ids.
    # From its names for workers to the dispatcher's, and back. None if they are the same.
    names: tuple[Mapping[str, str], Mapping[str, str]] | None = None

    def ours(self, worker: str) -> str:
        return worker if self.names is None else self.names[0].get(worker, "")

    def theirs(self, worker: str) -> str:
        return worker if self.names is None else self.names[1].get(worker, "")


@dataclass(slots=True)
class _Job:
    seat: Seat
    our_id: int
    their_id: int
    attempt: int = 0
    # An attempt is translated once, since names can change while it runs.
    ours: Placement | None = None
    theirs: Placement | None = None


class Hub:
    def __init__(self, dispatcher: Dispatcher, clock: Callable[[], float]) -> None:
        self._dispatcher = dispatcher
        self._now = clock
        self._jobs: dict[int, _Job] = {}
        self._job_ids = count(1)  # In order of arrival, which breaks the queue's ties.
        self._held: list[tuple[float, Seat, Told]] | None = None

    def handle(self, event: m.Event) -> None:
        """An event in the dispatcher's own terms."""
        if actions := self._dispatcher.handle(event, self._now()):
            self._deliver(actions)

    def tell(self, seat: Seat, event: Told) -> None:
        if self._held is not None and self._hold(seat, event, self._held):
            return
        if isinstance(event, m.Arrived):
            self.handle(m.Arrived(self._open(seat, event.job)[1]))
        elif isinstance(event, m.ClientLeft):
            if job := seat.jobs.get(event.job):
                self._forget(job)
                self.handle(m.ClientLeft(job.our_id))
        elif isinstance(event, m.Adopted):
            self._adopt(seat, event)
        elif isinstance(event, m.Recalled):
            self.handle(replace(event, worker=seat.ours(event.worker)))
        elif (job := seat.jobs.get(event.leg.job)) and job.attempt == event.leg.attempt:
            if isinstance(event, m.Finished):
                self._forget(job)
            self.handle(replace(event, leg=_moved(event.leg, job.our_id, job.ours)))

    def bar(self, seat: Seat, workers: Set[str]) -> None:
        self.handle(m.Barred(seat.number, frozenset(workers)))

    def leave(self, *seats: Seat) -> None:
        """Their jobs end here, whatever becomes of them there."""
        if self._held is not None:
            self._held = [held for held in self._held if held[1] not in seats]
        jobs = [job for seat in seats for job in seat.jobs.values()]
        for job in jobs:
            self._forget(job)
        for job in sorted(jobs, key=lambda job: job.attempt):  # Or those that wait would start.
            self.handle(m.ClientLeft(job.our_id))
        for seat in seats:
            self.bar(seat, set())

    def hold(self) -> None:
        """Place nothing until `resume`: legs that are running have yet to be heard of."""
        self._held = self._held or []

    def resume(self) -> None:
        held, self._held = self._held or [], None
        for since, seat, event in sorted(held, key=lambda each: each[0]):
            aged = isinstance(event, m.Adopted)
            self.tell(seat, replace(event, waited=self._now() - since) if aged else event)

    def _hold(self, seat: Seat, event: Told, held: list[tuple[float, Seat, Told]]) -> bool:
        since = self._now()
        if isinstance(event, m.Arrived):
            event = m.Adopted(event.job)
        if isinstance(event, m.Adopted):
            since, waits = since - event.waited, event.placement is None
        elif isinstance(event, m.ClientLeft):
            waits = event.job not in seat.jobs
        else:
            waits = isinstance(event, m.Failed)
        if waits:
            held.append((since, seat, event))
        return waits

    def _open(self, seat: Seat, theirs: Job) -> tuple[_Job, Job]:
        job = _Job(seat, next(self._job_ids), theirs.id)
        self._jobs[job.our_id] = seat.jobs[theirs.id] = job
        ours = replace(theirs, id=job.our_id, process=seat.number)
        if seat.names is not None and ours.held:
            ours = replace(ours, held={seat.ours(name): n for name, n in ours.held.items()})
        return job, ours

    def _forget(self, job: _Job) -> None:
        del self._jobs[job.our_id], job.seat.jobs[job.their_id]

    def _adopt(self, seat: Seat, event: m.Adopted) -> None:
        placement = event.placement and _renamed(event.placement, seat.ours)
        failed = event.failed
        workers = () if placement is None else (placement.prefill, placement.decode)
        if any(name is not None and name not in self._dispatcher.workers for name in workers):
            seat.decline(event.job.id)
            return
        job, ours = self._open(seat, event.job)
        job.attempt, job.ours, job.theirs = event.attempt, placement, event.placement
        if failed is not None:
            leg = replace(failed.leg, job=ours.id, worker=seat.ours(failed.leg.worker))
            moot = leg.worker not in self._dispatcher.workers and failed.fault is not Fault.REJECTED
            failed = replace(failed, leg=leg, fault=Fault.STALE if moot else failed.fault)
        running = tuple([_moved(leg, ours.id, placement) for leg in event.running])
        unread = event.unread and _moved(event.unread, ours.id, placement)
        self.handle(
            replace(
                event, job=ours, placement=placement, running=running, unread=unread, failed=failed
            )
        )

    def _deliver(self, actions: list[m.Action]) -> None:
        batches: dict[Seat, list[m.Action]] = {}
        for action in actions:
            job = self._jobs.get(action.job if isinstance(action, m.Refuse) else action.leg.job)
            if job is not None:
                batches.setdefault(job.seat, []).append(self._for_owner(action, job))
        # This process's come last: it acts at once, and what that causes must not overtake others'.
        for seat in sorted(batches, key=lambda seat: -seat.number) if len(batches) > 1 else batches:
            seat.deliver(batches[seat])

    def _for_owner(self, action: m.Action, job: _Job) -> m.Action:
        seat = job.seat
        if isinstance(action, m.Refuse):
            self._forget(job)
            if action.error is not None and seat.number:
                log.error("the policy broke", exc_info=action.error)
                return m.Refuse(job.their_id, action.reason)
            return replace(action, job=job.their_id)
        if not isinstance(action, m.StartLeg):
            return replace(action, leg=_moved(action.leg, job.their_id, job.theirs))
        forecast = None if action.leg.phase is DECODE else action.forecast
        if action.leg.attempt != job.attempt:
            job.attempt, job.ours, job.theirs = (
                action.leg.attempt,
                action.placement,
                action.placement,
            )
            if seat.names is not None:
                job.theirs = _renamed(action.placement, seat.theirs)
                forecast = forecast and _with_names(forecast, seat.theirs)
        leg = _moved(action.leg, job.their_id, job.theirs)
        # Its `send_by` is by this process's clock. The owner times the lease by its own.
        return replace(action, leg=leg, placement=job.theirs, send_by=None, forecast=forecast)


def _moved(leg: Leg, job: int, placement: Placement | None) -> Leg:
    assert placement is not None
    worker = placement.prefill if leg.phase is PREFILL else placement.decode
    return Leg(job, leg.attempt, leg.phase, worker or "")


def _renamed(placement: Placement, name: Callable[[str], str]) -> Placement:
    prefill = placement.prefill
    return replace(placement, prefill=prefill and name(prefill), decode=name(placement.decode))


def _with_names(forecast: Forecast, name: Callable[[str], str]) -> Forecast:
    options = (replace(option, worker=name(option.worker)) for option in forecast.options)
    return replace(forecast, options=tuple([option for option in options if option.worker]))
