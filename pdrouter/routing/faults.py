"""What follows a failed leg: whom it counts against, and whether its request is tried again."""

from msgspec.structs import replace

from pdrouter.routing import events as m
from pdrouter.routing.attempts import Attempts, Request
from pdrouter.routing.candidates import Candidates
from pdrouter.routing.crashes import History
from pdrouter.routing.fleet import Fleet
from pdrouter.routing.retry_budget import RetryBudget
from pdrouter.routing.types import (
    DECODE,
    PREFILL,
    Fault,
    Job,
    Leg,
    Refusal,
)
from pdrouter.routing.worker import SERVE, Health, Worker

MAX_ATTEMPTS = 16  # In all, since new output renews a request's retries.
LATE_HANDOFF_SECONDS = 1.0
MAX_SEARCHED = 64  # Workers that are asked in turn for a stored response whose holder is unknown.


class Faults:
    def __init__(self, fleet: Fleet, attempts: Attempts) -> None:
        self.workers = fleet.workers
        self.budget = RetryBudget()
        self._fleet = fleet
        self._attempts = attempts

    def note_failure(self, request: Request, worker: Worker, event: m.Failed) -> None:
        leg, fault = event.leg, event.fault
        # A request that failed for good before is itself the likelier cause of an error.
        is_own = fault is Fault.ERROR and request.history is not None and request.history.resent
        # An instant crash looks like the closing of an idle connection.
        if fault in (Fault.ERROR, Fault.LOST, Fault.TIMEOUT, Fault.STALE):
            # A whole server falls silent with its host or network, and not for a request.
            silent = fault is Fault.TIMEOUT and not worker.is_stalled
            self._add_strikes(request, request.running if event.blames and not silent else [])
        self._attempts.close(request, leg, hung=fault is Fault.TIMEOUT)
        may_be_link = _may_be_link(request, worker, event)
        whole = replace(request.job, split_by=frozenset())
        goes_whole = may_be_link and self._fleet.placer.can_serve(
            whole, self.workers.values(), request.declined
        )
        if event.blames and not is_own and not (goes_whole and fault is Fault.ERROR):
            before = worker.eligibility
            worker.note_fault(fault, self._attempts.now)
            self._fleet.review(worker, before, self._attempts.now)
        if may_be_link and (placement := request.placement) and placement.prefill:
            if event.blames and not is_own:
                self._rest_pairs(request.job, placement.prefill, self.workers[placement.decode])
            request.avoid |= {worker.name} if goes_whole else {placement.prefill, placement.decode}
        if goes_whole and event.can_retry:
            request.job, request.handoff_failed = whole, True
            self._attempts.try_again(request)
        elif fault in (Fault.DECLINED, Fault.TOO_LONG) and event.can_retry:
            self._ask_another(request, worker, fault)
        else:
            self.fail(request, leg, fault, event.can_retry)

    def fail(self, request: Request, leg: Leg, fault: Fault, can_retry: bool) -> None:
        retry = can_retry and self._pay_for_retry(request, leg, fault)
        if fault not in (Fault.STALE, Fault.REJECTED):
            request.avoid.add(leg.worker)
        if fault is Fault.LOST and (lost := self.workers.get(leg.worker)) and lost.spec.first_rank:
            request.avoid |= self._fleet.ranks_of({lost.spec.server})
        if not retry:
            self._attempts.refuse(request, Refusal.FAILED)
            return
        if fault is Fault.NO_HANDOFF and self.workers[leg.worker].spec.serves_whole:
            request.job = replace(request.job, split_by=frozenset())
        elif fault in (Fault.ERROR, Fault.BUSY, Fault.NO_HANDOFF) and request.placement:
            request.errored.add(request.placement)
        self._attempts.try_again(request)

    def drop_reservations(self, worker: Worker) -> None:
        """It has been replaced, and the new one may misread the KV that is being made for it."""
        for leg in list(worker.legs):
            request = self._attempts.requests.get(leg.job)
            if request is not None and request.reserved == leg:
                self.fail(request, leg, Fault.STALE, can_retry=True)

    def _rest_pairs(self, job: Job, prefill: str, decoder: Worker) -> None:
        """With more handoffs late there, all its pairs: what has queued would go to the next."""
        now, fleet = self._attempts.now, self._fleet
        fleet.rest_pairs({(prefill, decoder.name)}, job, now)
        waits = (now - seq.seen_at for seq in decoder.latency.batch.handed.values())
        if max(waits, default=0.0) > LATE_HANDOFF_SECONDS:
            found = fleet.placer.candidates(job, self.workers.values())
            partners = found.partners(decoder) if isinstance(found, Candidates) else []
            fleet.rest_pairs({(each.name, decoder.name) for each in partners}, job, now)

    def _add_strikes(self, request: Request, legs: list[Leg]) -> None:
        history = request.history = request.history or History()
        # A worker that is being taken away is expected to stop.
        workers = (self.workers[leg.worker] for leg in legs)
        running = [worker.spec.server for worker in workers if worker.intent is SERVE]
        answered = self._attempts.now - request.answering_since if request.answering else 0.0
        self._fleet.crashes.note_fault(history, running, answered, self._attempts.now)

    def _ask_another(self, request: Request, worker: Worker, fault: Fault) -> None:
        job, fleet = request.job, self.workers.values()
        request.declined |= self._fleet.suitability.note_declined(job, worker, fault, fleet)
        most = MAX_SEARCHED if job.stored else MAX_ATTEMPTS
        if request.attempt < most and self._fleet.placer.can_serve(job, fleet, request.declined):
            request.avoid = set(request.declined)
            self._attempts.try_again(request)
        else:
            self._attempts.refuse(request, Refusal.FAILED)

    def _pay_for_retry(self, request: Request, leg: Leg, fault: Fault) -> bool:
        if fault is Fault.REJECTED:
            return False
        if fault is Fault.UNREACHABLE and leg.worker not in request.avoid:
            return True
        request.retries += 1
        if request.retries > self._attempts.limits.retries or request.attempt >= MAX_ATTEMPTS:
            return False
        # A lost worker's requests all move at once; only those that a worker turned away can storm.
        storms = fault in (Fault.ERROR, Fault.BUSY) and not request.answering
        return not storms or self.budget.spend()


def _may_be_link(request: Request, worker: Worker, event: m.Failed) -> bool:
    """An engine that cannot move the KV gives a bare 500, or nothing."""
    phase = event.leg.phase
    return (
        event.fault in (Fault.ERROR, Fault.TIMEOUT)
        and (phase is DECODE or (phase is PREFILL and worker.spec.legs_together))
        and not request.answering
        and worker.health is Health.HEALTHY
    )
