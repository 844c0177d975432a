"""One dispatcher for many processes, each with its own job ids and its own names for workers."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from pdrouter.routing import events as m
from pdrouter.routing.dispatcher import Dispatcher
from pdrouter.routing.types import DECODE, PREFILL, Fault, Forecast, Job, Leg, Placement

Told = m.RequestEvent | m.Adopted | m.Recalled

ADOPTIONS_AT_ONCE = 32  # A long queue taken up in one turn of the loop would look like a freeze.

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
        self._call_soon = asyncio.get_running_loop().call_soon
        self._holding = self._turn_is_due = False
        self._failures: list[tuple[Seat, m.Failed]] = []
        # The waiting jobs that the dispatcher has yet to hear of, and when each arrived.
        self._backlog: OrderedDict[tuple[Seat, int], tuple[float, m.Adopted]] = OrderedDict()

    def handle(self, event: m.Event) -> None:
        """An event in the dispatcher's own terms."""
        if actions := self._dispatcher.handle(event, self._now()):
            self._deliver(actions)

    def tell(self, seat: Seat, event: Told) -> None:
        if (self._holding or type(event) is m.Adopted) and self._put_off(seat, event):
            return
        if isinstance(event, m.Arrived):
            self.handle(m.Arrived(self._open(seat, event.job)[1]))
        elif isinstance(event, m.ClientLeft):
            if job := seat.jobs.get(event.job):
                self._end(job, replace(event, job=job.our_id))
            else:
                self._backlog.pop((seat, event.job), None)
        elif isinstance(event, m.Adopted):
            self._adopt(seat, event)
        elif isinstance(event, m.Recalled):
            self.handle(replace(event, worker=seat.ours(event.worker)))
        elif (job := seat.jobs.get(event.leg.job)) and job.attempt == event.leg.attempt:
            ours = replace(event, leg=_moved(event.leg, job.our_id, job.ours))
            if isinstance(ours, m.Finished):
                self._end(job, ours)
            else:
                self.handle(ours)

    def bar(self, seat: Seat, workers: Set[str]) -> None:
        self.handle(m.Barred(seat.number, frozenset(workers)))

    def leave(self, *seats: Seat) -> None:
        """Their jobs end here, whatever becomes of them there."""
        self._failures = [each for each in self._failures if each[0] not in seats]
        for key in [key for key in self._backlog if key[0] in seats]:
            del self._backlog[key]
        jobs = [job for seat in seats for job in seat.jobs.values()]
        for job in jobs:
            self._forget(job)
        self.handle(m.Abandoned(tuple([job.our_id for job in jobs])))
        for seat in seats:
            self.bar(seat, set())

    def hold(self) -> None:
        """Place nothing until `resume`: legs that are running have yet to be heard of."""
        self._holding = True

    def resume(self) -> None:
        failures, self._failures, self._holding = self._failures, [], False
        self._backlog = OrderedDict(sorted(self._backlog.items(), key=lambda each: each[1][0]))
        for seat, failure in failures:
            self.tell(seat, failure)
        self._take_up_backlog()

    def _put_off(self, seat: Seat, event: Told) -> bool:
        if isinstance(event, m.Failed):
            self._failures.append((seat, event))
            return True
        if isinstance(event, m.Arrived):
            event = m.Adopted(event.job)
        if not isinstance(event, m.Adopted) or event.placement is not None:
            return False
        if event.attempt and not self._holding:  # Its client may hold half an answer.
            return False
        self._backlog[seat, event.job.id] = self._now() - event.waited, event
        self._ask_for_turn()
        return True

    def _ask_for_turn(self) -> None:
        if self._backlog and not (self._holding or self._turn_is_due):
            self._turn_is_due = True
            self._call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._turn_is_due = False
        self._take_up_backlog()

    def _take_up_backlog(self) -> None:
        self._ask_for_turn()  # First, so that a job that breaks strands no others.
        for _ in range(ADOPTIONS_AT_ONCE):
            if self._holding or not self._backlog:
                return
            (seat, _job), (since, event) = self._backlog.popitem(last=False)
            self._adopt(seat, replace(event, waited=self._now() - since))

    def _open(self, seat: Seat, theirs: Job) -> tuple[_Job, Job]:
        job = _Job(seat, next(self._job_ids), theirs.id)
        self._jobs[job.our_id] = seat.jobs[theirs.id] = job
        ours = replace(theirs, id=job.our_id, process=seat.number)
        if seat.names is not None and ours.held:
            ours = replace(ours, held={seat.ours(name): n for name, n in ours.held.items()})
        return job, ours

    def _end(self, job: _Job, event: m.Finished | m.ClientLeft) -> None:
        self._forget(job)
        self._deliver(self._dispatcher.handle(event, self._now()), job)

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

    def _deliver(self, actions: list[m.Action], ended: _Job | None = None) -> None:
        """A job that has `ended` has no legs at its process, which waits only for its bill."""
        batches: dict[Seat, list[m.Action]] = {}
        for action in actions:
            job = self._jobs.get(m.job_of(action), ended if isinstance(action, m.Billed) else None)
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
        if isinstance(action, m.Billed):
            spent = action.gpu_seconds
            return m.Billed(job.their_id, {seat.theirs(name): spent[name] for name in spent})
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
