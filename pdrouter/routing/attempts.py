"""Starts and ends each request's attempts, and holds it in the queue between them.

Every way out of an attempt passes through `_end_attempt`, which is why no count and no KV block
can be left behind.
"""

from collections.abc import Set
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from pdrouter.routing import events as m
from pdrouter.routing.candidates import Candidates
from pdrouter.routing.crashes import History
from pdrouter.routing.fleet import Fleet
from pdrouter.routing.handles import release
from pdrouter.routing.latency.traffic import priority_of
from pdrouter.routing.placement import NOBODY
from pdrouter.routing.policies.base import Decision, Wait
from pdrouter.routing.queue import LATE, Flow, Lane, Turn, Urgency, WaitingQueue
from pdrouter.routing.tenants.ledger import Bill, Ledger
from pdrouter.routing.types import (
    DECODE,
    PREFILL,
    Choice,
    Forecast,
    Job,
    Leg,
    Obstacle,
    Phase,
    Placement,
    Refusal,
    Why,
)
from pdrouter.routing.worker import Worker

MAX_PASSED_OVER = 2  # Jobs at the head of the queue that a free worker does not suit.
MAX_TENANTS_PASSED_OVER = 3  # With so many jobs each.
MAX_ACCRUALS = 512  # Legs whose GPU time so far is charged in one tick.


@dataclass(frozen=True, slots=True)
class QueueLimits:
    length: int
    wait_seconds: float
    retries: int


@dataclass(slots=True)
class Request:
    job: Job
    arrived: float
    bill: Bill
    attempt: int = 0
    placement: Placement | None = None
    forecast: Forecast | None = None
    waited_for: Obstacle | None = None
    running: list[Leg] = field(default_factory=list)
    reserved: Leg | None = None  # A decode leg that waits for its prefill.
    unread: Leg | None = None  # A prefill whose KV is not known to have been read.
    answering: bool = False
    timed: bool = True  # Not if it was adopted midway: nobody here saw its legs begin.
    retries: int = 0
    avoid: set[str] = field(default_factory=set)
    errored: set[Placement] = field(default_factory=set)
    declined: frozenset[str] = frozenset()  # The workers that have refused it, or would.
    history: History | None = None  # Once it has met a fault that may be a crash.
    answering_since: float = 0.0
    handoff_failed: bool = False


class Attempts:
    def __init__(self, fleet: Fleet, limits: QueueLimits, now: float) -> None:
        self.workers = fleet.workers
        self.limits = limits
        self.requests: dict[int, Request] = {}
        self.queue = WaitingQueue()
        self.ledger = Ledger(fleet.workers)
        self.barred: dict[int, frozenset[str]] = {}  # By process.
        self.picks = 0  # Legs reserved so far.
        self.now = now  # These two are of the event in hand.
        self.actions: list[m.Action] = []
        self._fleet = fleet
        self._unaccrued: list[Worker] = []

    def open(self, job: Job, arrived: float, attempt: int = 0) -> Request:
        found = self._fleet.placer.candidates(job, self.workers.values()) if job.tenant else None
        bill = self.ledger.open(job, found if isinstance(found, Candidates) else None, self.now)
        request = self.requests[job.id] = Request(job, arrived, bill, attempt)
        return request

    def enqueue(self, request: Request, wait_ends: float) -> None:
        job, account = _as_its_tenant_stands(request), request.bill.account
        own = (frozenset(request.avoid), self.barred.get(job.process), request.history)
        kind = (job.model, job.split_by, job.runs_model, *own)
        if request.attempt:  # It was admitted once, and its client may hold half an answer.
            self.queue.add(job.id, account, -inf, kind, Urgency(), request.arrived, wait_ends)
            return
        found, urgency = self._fleet.placer.candidates(job, self.workers.values()), Urgency()
        if isinstance(found, Candidates):
            urgency = self._fleet.placer.policy.urgency(job, found, self.now)
        self.queue.add(job.id, account, priority_of(job), kind, urgency, request.arrived, wait_ends)

    def try_start(self, request: Request) -> Wait | None:
        """Start or refuse the request, or say what it has to wait for."""
        waited = None if request.attempt else self.now - request.arrived
        job, fleet = _as_its_tenant_stands(request), self.workers.values()
        barred = self.barred.get(job.process, NOBODY)
        try:
            if request.history is None:
                decision = self._fleet.placer.place(
                    job, fleet, request.avoid, self.now, waited, barred
                )
            else:
                decision = self._place_after_fault(request, request.history, waited, barred)
        except Exception as error:  # A plug-in may raise anything, and others' actions are due.
            self.refuse(request, Refusal.FAILED, error)
            return None
        if isinstance(decision, Wait):
            request.waited_for = decision.obstacle
            return decision
        self.queue.discard(request.job.id)
        if decision is Refusal.UNKNOWN_MODEL and self._fleet.suitability.may_return(
            request.job.model
        ):
            self.refuse(request, Refusal.NO_WORKER)
        elif isinstance(decision, Refusal):
            stands = request.errored and decision is not Refusal.CRASHES_WORKERS
            self.refuse(request, Refusal.FAILED if stands else decision)
        elif request.errored and decision.placement in request.errored:
            self.refuse(request, Refusal.FAILED)
        else:
            self._start_attempt(request, decision)
        return None

    def _place_after_fault(
        self, request: Request, history: History, waited: float | None, barred: Set[str]
    ) -> Decision:
        job, avoid, placer, fleet = (
            request.job,
            request.avoid,
            self._fleet.placer,
            self.workers.values(),
        )
        if self._fleet.crashes.convicts(job.fingerprint, history, self.now):
            return Refusal.CRASHES_WORKERS
        may_wait = self.now < history.wait_ends
        for taken in map(self._fleet.ranks_of, self._fleet.crashes.taken(history)):
            has_place = placer.can_serve(job, fleet, avoid | taken)
            if has_place and not (may_wait and history.awaits_probes):
                avoid = avoid | taken
                break
            if may_wait and placer.can_serve(job, fleet, avoid):  # Or no new worker is at stake.
                return Wait()
        decision = placer.place(job, fleet, avoid, self.now, waited, barred)
        if decision is Refusal.NO_WORKER and may_wait and not request.errored:
            may_wake = any(w.stopped_answering and w.name in avoid for w in fleet)
            return Wait() if may_wake else decision
        return decision

    def _start_attempt(self, request: Request, choice: Choice) -> None:
        request.attempt += 1
        placement = choice.placement
        if request.handoff_failed:
            placement = replace(placement, why=Why.HANDOFF_FAILED)
        request.placement = placement
        request.forecast = choice.forecast
        request.answering = False
        first = self.workers[placement.prefill or placement.decode]
        if request.history is not None:
            servers = first.spec.server, self.workers[placement.decode].spec.server
            self._fleet.crashes.note_start(request.history, servers)
        self._fleet.placer.policy.on_placed(request.job, first, self.workers.values(), self.now)
        leg = self._reserve(request, PREFILL if placement.prefill else Phase.WHOLE, first.name)
        request.bill.accrue(leg, first, self.now)
        self.queue.reorder(request.bill.account)
        self.start(request, leg)
        if placement.prefill is None:
            return
        decode = self._reserve(request, DECODE, placement.decode, first)
        if first.spec.legs_together:
            self.start(request, decode)
        else:
            request.reserved = decode

    def _reserve(
        self, request: Request, phase: Phase, name: str, prefiller: Worker | None = None
    ) -> Leg:
        leg, worker = Leg(request.job.id, request.attempt, phase, name), self.workers[name]
        self.picks += 1
        worker.reserve(leg, request.job, prefiller, self.picks, self.now)
        return leg

    def start(self, request: Request, leg: Leg, send_by: float | None = None) -> None:
        assert request.placement is not None
        request.running.append(leg)
        worker = self.workers[leg.worker]
        ahead, uncached = worker.depth - 1, worker.legs[leg]
        why = request.forecast, request.waited_for
        start = m.StartLeg(leg, request.placement, ahead, uncached, send_by, *why)
        self.actions.append(start)

    def try_again(self, request: Request) -> None:
        self._end_attempt(request)
        if self.try_start(request) is not None:
            self.enqueue(request, self.now + self.limits.wait_seconds)

    def close(self, request: Request, leg: Leg, hung: bool = False) -> None:
        """The time on a worker that `hung` is not billed."""
        request.running.remove(leg)
        self._release(request, leg, hung)

    def _release(self, request: Request, leg: Leg, hung: bool = False) -> None:
        worker = self.workers[leg.worker]
        request.bill.close(leg, worker, self.now, hung)
        worker.release(leg, self.now)

    def _end_attempt(self, request: Request) -> None:
        for leg in list(request.running):
            self.close(request, leg)
            self.actions.append(m.CancelLeg(leg))
        if request.reserved is not None:
            self._release(request, request.reserved)
        if request.unread is not None and request.placement is not None:
            self.release_kv(request.unread, request.placement.decode, request.avoid)
        request.placement = request.reserved = request.unread = None
        if request.history is not None:
            self._fleet.crashes.note_end(request.history)

    def release_kv(self, prefill: Leg, decode: str | None, avoid: set[str]) -> None:
        self.actions.append(release(prefill, decode, avoid, self.workers))

    def end(self, request: Request, usage: int | None = None) -> None:
        self._end_attempt(request)
        job, bill = request.job, request.bill
        self.queue.discard(job.id)
        del self.requests[job.id]
        bill.settle(self.now, usage, answered=request.answering or request.answering_since > 0)
        self.queue.reorder(bill.account)
        if bill.gpu_seconds:
            self.actions.append(m.Billed(job.id, bill.gpu_seconds))
        if request.history is not None:
            self._fleet.crashes.remember(request.job.fingerprint, request.history, self.now)

    def refuse(self, request: Request, reason: Refusal, error: Exception | None = None) -> None:
        self.end(request)
        self.actions.append(m.Refuse(request.job.id, reason, error))

    def tick_shares(self, seconds: float) -> None:
        """A long answer is charged as it goes, or its tenant would hold its place for nothing."""
        if self.ledger.is_contended:
            workers, legs = self._unaccrued or list(self.workers.values()), 0
            while workers and legs < MAX_ACCRUALS:
                worker = workers.pop()
                legs += len(worker.legs)
                for leg in worker.legs:
                    self.requests[leg.job].bill.accrue(leg, worker, self.now)
            self._unaccrued = workers
        self.ledger.tick(seconds)

    def advance_queue(self) -> None:
        queue = self.queue
        passed_over: dict[Lane, dict[Flow, int]] = {lane: {} for lane in queue.lanes.values()}
        while turns := [turn for lane, n in passed_over.items() if (turn := _next_turn(lane, n))]:
            entry = min(turns).entry
            wait = self.try_start(self.requests[entry.job])
            # A session that does not fit waits its turn behind those that do.
            if wait is None or (
                wait.obstacle is Obstacle.EVICTS_SESSIONS and queue.move(entry.job, LATE)
            ):
                continue
            flow, passed = entry.flow, passed_over[entry.flow.lane]
            count = passed[flow] = passed.get(flow, 0) + 1
            is_passed = count > MAX_PASSED_OVER or count == len(flow.entries)
            # Other tenants' small jobs would take the memory that it waits for, as fast as it came.
            holds = wait.obstacle is Obstacle.KV_FULL or len(passed) > MAX_TENANTS_PASSED_OVER
            if wait.obstacle is Obstacle.BUSY or (is_passed and holds):
                del passed_over[flow.lane]


def _next_turn(lane: Lane, passed_over: dict[Flow, int]) -> Turn | None:
    for turn in lane.turns:
        flow = turn.entry.flow
        index = passed_over.get(flow, 0)
        if index <= MAX_PASSED_OVER and index < len(flow.entries):
            return flow.turn(index) if index else turn
    return None


def _as_its_tenant_stands(request: Request) -> Job:
    job, account = request.job, request.bill.account
    slo, share = account.tenant.spec.slo, account.share
    if job.slo is not slo or job.share is not share:
        job = request.job = replace(job, slo=slo, share=share)
    return job
