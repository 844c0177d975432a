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
from pdrouter.routing.queue import LATE, Urgency, WaitingQueue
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


@dataclass(frozen=True, slots=True)
class QueueLimits:
    length: int
    wait_seconds: float
    retries: int


@dataclass(slots=True)
class Request:
    job: Job
    arrived: float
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
        self.barred: dict[int, frozenset[str]] = {}  # By process.
        self.picks = 0  # Legs reserved so far.
        self.now = now  # These two are of the event in hand.
        self.actions: list[m.Action] = []
        self._fleet = fleet

    def enqueue(self, request: Request, wait_ends: float) -> None:
        job = request.job
        own = (frozenset(request.avoid), self.barred.get(job.process), request.history)
        kind = (job.model, job.split_by, job.runs_model, *own)
        if request.attempt:  # It was admitted once, and its client may hold half an answer.
            self.queue.add(job.id, -inf, kind, Urgency(), request.arrived, wait_ends)
            return
        found, urgency = self._fleet.placer.candidates(job, self.workers.values()), Urgency()
        if isinstance(found, Candidates):
            urgency = self._fleet.placer.policy.urgency(job, found, self.now)
        self.queue.add(job.id, priority_of(job), kind, urgency, request.arrived, wait_ends)

    def try_start(self, request: Request) -> Wait | None:
        """Start or refuse the request, or say what it has to wait for."""
        waited = None if request.attempt else self.now - request.arrived
        job, fleet = request.job, self.workers.values()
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
        if placement.prefill is None:
            self.start(request, self._reserve(request, Phase.WHOLE, first.name))
            return
        self.start(request, self._reserve(request, PREFILL, first.name))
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

    def close(self, request: Request, leg: Leg) -> None:
        request.running.remove(leg)
        self.workers[leg.worker].release(leg, self.now)

    def _end_attempt(self, request: Request) -> None:
        for leg in list(request.running):
            self.close(request, leg)
            self.actions.append(m.CancelLeg(leg))
        if request.reserved is not None:
            self.workers[request.reserved.worker].release(request.reserved, self.now)
        if request.unread is not None and request.placement is not None:
            self.release_kv(request.unread, request.placement.decode, request.avoid)
        request.placement = request.reserved = request.unread = None
        if request.history is not None:
            self._fleet.crashes.note_end(request.history)

    def release_kv(self, prefill: Leg, decode: str | None, avoid: set[str]) -> None:
        self.actions.append(release(prefill, decode, avoid, self.workers))

    def end(self, request: Request) -> None:
        self._end_attempt(request)
        self.queue.discard(request.job.id)
        del self.requests[request.job.id]
        if request.history is not None:
            self._fleet.crashes.remember(request.job.fingerprint, request.history, self.now)

    def refuse(self, request: Request, reason: Refusal, error: Exception | None = None) -> None:
        self.end(request)
        self.actions.append(m.Refuse(request.job.id, reason, error))

    def advance_queue(self) -> None:
        queue = self.queue
        passed_over = dict.fromkeys(queue.lanes.values(), 0)
        while heads := [
            lane.entries[n] for lane, n in passed_over.items() if n < len(lane.entries)
        ]:
            entry = min(heads)
            wait = self.try_start(self.requests[entry.job])
            # A session that does not fit waits its turn behind those that do.
            if wait is None or (
                wait.obstacle is Obstacle.EVICTS_SESSIONS and queue.move(entry.job, LATE)
            ):
                continue
            passed_over[entry.lane] += 1
            if wait.obstacle is Obstacle.BUSY or passed_over[entry.lane] > MAX_PASSED_OVER:
                del passed_over[entry.lane]
