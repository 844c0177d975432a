"""The owner of each request's life: events in, actions out.

A request waits in the queue, or runs one attempt: a whole leg, or a prefill and a decode leg.
An event about a leg that has already ended is harmless.
"""

from collections.abc import Callable
from math import inf

from pdrouter.routing import events as m
from pdrouter.routing.adoption import resume
from pdrouter.routing.attempts import Attempts, QueueLimits, Request
from pdrouter.routing.backlog import backlog_by_worker
from pdrouter.routing.candidates import Candidates
from pdrouter.routing.faults import Faults
from pdrouter.routing.fleet import Fleet
from pdrouter.routing.handles import USABLE_SHARE_OF_LEASE
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.placement import Placer
from pdrouter.routing.policies.base import Wait
from pdrouter.routing.types import (
    DECODE,
    Fault,
    Job,
    Leg,
    Placement,
    Refusal,
    Slo,
    TenantSpec,
)
from pdrouter.routing.worker import Health, Worker


class Dispatcher:
    def __init__(self, placer: Placer, slo: Slo, limits: QueueLimits, now: float) -> None:
        self._fleet = Fleet(placer, now)
        self._attempts = Attempts(self._fleet, limits, now)
        self._faults = Faults(self._fleet, self._attempts)
        self.workers = self._fleet.workers
        self._slo = slo
        self._last_tick = now

    @property
    def active(self) -> int:
        return len(self._attempts.requests)

    @property
    def queued(self) -> int:
        return len(self._attempts.queue.by_job)

    @property
    def backlog(self) -> dict[str, float]:
        """The queued jobs, shared out among the workers that they wait for."""
        return backlog_by_worker(self._attempts, self._fleet.placer)

    @property
    def out_of_reach(self) -> set[str]:
        """The targets, of `ttft` and `tpot`, that are served as best effort for now."""
        return self._fleet.placer.policy.out_of_reach()

    @property
    def unread_handles(self) -> int:
        return sum(request.unread is not None for request in self._attempts.requests.values())

    @property
    def holders(self) -> list[str]:
        """The worker of each unread handle."""
        return [
            request.unread.worker for request in self._attempts.requests.values() if request.unread
        ]

    @property
    def pairs(self) -> Pairs:
        return self._fleet.placer.pairs

    @property
    def watched(self) -> list[Leg]:
        """The answers to report with `Streamed`: the oldest on each worker."""
        batches = [worker.latency.batch.streaming for worker in self.workers.values()]
        return [next(iter(streaming)) for streaming in batches if streaming]

    def can_place(self, job: Job, now: float, soon: bool = False) -> bool:
        """Whether some worker can serve the job, once it has room. The policy is not asked.

        With `soon`, also whether the job would wait for a first health report or pair probe.
        """
        found = self._fleet.placer.candidates(job, self.workers.values())
        return isinstance(found, Candidates) or (soon and isinstance(found, Wait))

    def handle(self, event: m.Event, now: float) -> list[m.Action]:
        self._attempts.now = now
        actions = self._attempts.actions = []
        if isinstance(event, m.Arrived):
            self._admit(event.job)
            return actions
        if isinstance(event, (m.Prefilled, m.FirstToken, m.Finished, m.Failed)):
            self._note_leg(event)
        elif isinstance(event, m.Streamed):
            worker = self.workers.get(event.leg.worker)
            if worker is not None and event.leg in worker.latency.batch.streaming:
                worker.latency.note_tokens(event.leg, event.tokens, now)
            return actions
        elif isinstance(
            event, (m.ClientLeft, m.Abandoned, m.Stored, m.Adopted, m.Recalled, m.Barred)
        ):
            self._note_process(event)
        elif isinstance(event, m.Stalled):
            self._note_stall(event.leg, event.seconds)
        elif isinstance(event, m.Tick):
            self._tick()
        else:
            self._note_fleet(event)
        if self._attempts.queue.by_job:
            self._attempts.advance_queue()
        return actions

    def _admit(self, job: Job) -> None:
        attempts = self._attempts
        quota = attempts.ledger.refusal(job, attempts.now)
        if quota is None:
            self._arrive(attempts.open(job, attempts.now))
        else:
            attempts.actions.append(m.Refuse(job.id, Refusal.RATE_LIMITED, quota=quota))

    def _arrive(self, request: Request) -> None:
        job = request.job
        self._faults.budget.earn(requests=1)
        suitability = self._fleet.suitability
        if job.stored or job.tokens > suitability.shortest_context or suitability.lacking:
            unsuited = suitability.unsuited(job, self.workers.values())
            if self._fleet.placer.can_serve(job, self.workers.values(), unsuited):
                request.avoid = unsuited
        if job.fingerprint in self._fleet.crashes.unanswered:
            request.history = self._fleet.crashes.recall(job.fingerprint, self._attempts.now)
        # It may pass its own tenant's jobs that a free worker does not suit, and no other's.
        takes_turn = request.bill.account.tenant.waiting < self.queued and not request.attempt
        if not takes_turn:
            if self.queued and not request.attempt:  # Time alone frees room, and they come first.
                self._attempts.advance_queue()
            if self._attempts.try_start(request) is None:
                return
        since = self._attempts.now if request.attempt else request.arrived
        self._attempts.enqueue(request, since + self._attempts.limits.wait_seconds)
        if takes_turn:
            self._attempts.advance_queue()
        if self.queued > self._attempts.limits.length:
            last = self._attempts.requests[self._attempts.queue.last]
            last = request if last.attempt and job.id in self._attempts.queue.by_job else last
            self._attempts.refuse(
                last, Refusal.QUEUE_FULL if last is request else Refusal.DISPLACED
            )

    def _note_process(
        self, event: m.ClientLeft | m.Abandoned | m.Stored | m.Adopted | m.Recalled | m.Barred
    ) -> None:
        if isinstance(event, m.ClientLeft):
            if request := self._attempts.requests.get(event.job):
                self._attempts.end(request, event.usage)
        elif isinstance(event, m.Abandoned):
            for job in event.jobs:
                self._note_process(m.ClientLeft(job))
        elif isinstance(event, m.Stored):
            self._fleet.suitability.note_stored(event.response, event.leg.worker)
        elif isinstance(event, m.Adopted):
            self._adopt(event)
        elif isinstance(event, m.Recalled):
            if worker := self.workers.get(event.worker):
                worker.prefixes.add(event.prefix_hashes, self._attempts.now)
        elif event.workers:
            self._attempts.barred[event.process] = event.workers
        else:
            self._attempts.barred.pop(event.process, None)

    def _adopt(self, event: m.Adopted) -> None:
        request = self._attempts.open(event.job, self._attempts.now - event.waited, event.attempt)
        if event.placement is not None:
            self._resume(request, event.placement, event)
        elif failed := event.failed:
            self._faults.fail(request, failed.leg, failed.fault, failed.can_retry)
        else:
            self._arrive(request)

    def _resume(self, request: Request, placement: Placement, event: m.Adopted) -> None:
        resume(self._attempts, request, placement, event)
        if request.reserved is None or placement.prefill is None:
            return
        if not self.pairs.allows(placement.prefill, placement.decode):
            self._attempts.try_again(request)
        elif event.unread is not None:  # Its process checks the lease, by its own clock.
            self._hand_over(request, event.unread, inf)

    def _note_leg(self, event: m.Prefilled | m.FirstToken | m.Finished | m.Failed) -> None:
        leg = event.leg
        request = self._attempts.requests.get(leg.job)
        if request is None or leg not in request.running:
            if isinstance(event, m.Prefilled):
                self._attempts.release_kv(leg, None, set())
            return
        worker = self.workers[leg.worker]
        if isinstance(event, m.Failed):
            self._faults.note_failure(request, worker, event)
            return
        worker.note_progress(leg)
        if isinstance(event, m.Prefilled):
            self._note_prefilled(request, worker, event)
            return
        request.answering, request.unread, request.retries = True, None, 0
        if isinstance(event, m.FirstToken):
            if request.timed:
                request.answering_since = self._attempts.now
                worker.latency.note_first_token(leg, self._attempts.now)
            return
        if event.tokens and request.timed:
            worker.latency.note_tokens(leg, event.tokens, self._attempts.now)
            self._fleet.placer.policy.on_answered(request.job, worker, event.tokens)
        worker.note_end(event.tokens == 0, self._attempts.now)
        self._attempts.close(request, leg)
        self._attempts.end(request, event.usage)
        if request.history is not None:
            self._fleet.crashes.unanswered.pop(request.job.fingerprint, None)

    def _note_prefilled(self, request: Request, worker: Worker, event: m.Prefilled) -> None:
        if request.timed:
            worker.latency.note_prefilled(event.leg, event.cached_tokens, self._attempts.now)
        worker.latency.note_outcome(failed=False)
        self._attempts.close(request, event.leg)
        if event.decoding and request.reserved is not None:
            request.running.append(request.reserved)
            request.reserved = None
        self._hand_over(request, event.leg, worker.spec.lease_seconds)

    def _note_stall(self, leg: Leg, seconds: float) -> None:
        worker = self.workers.get(leg.worker)
        if worker and leg in worker.legs and self._attempts.now - worker.generated_at >= seconds:
            self._attempts.actions.append(m.ExpireLeg(leg))

    def _hand_over(self, request: Request, prefill: Leg, lease_seconds: float) -> None:
        assert request.placement is not None
        reader = Leg(prefill.job, prefill.attempt, DECODE, request.placement.decode)
        self.workers[reader.worker].hand_over(reader, request.job, self._attempts.now)
        if not request.answering:
            request.unread = prefill
        decode = request.reserved
        if decode is None:
            return
        # If this process was paused, the reply may have sat unread ever since the last tick.
        send_by = self._last_tick + lease_seconds * USABLE_SHARE_OF_LEASE
        if self.workers[decode.worker].health is Health.DOWN:
            self._faults.fail(request, decode, Fault.UNREACHABLE, can_retry=True)
        elif self._attempts.now > send_by:
            self._faults.fail(request, decode, Fault.STALE, can_retry=True)
        elif (prefill.worker, decode.worker) in self.pairs.ejected:
            self._attempts.try_again(request)
        else:
            request.reserved = None
            self._attempts.start(request, decode, send_by)

    def _tick(self) -> None:
        now, seconds = self._attempts.now, self._attempts.now - self._last_tick
        self._faults.budget.earn(seconds=seconds)
        self._last_tick = now
        self._fleet.tick(seconds, now, lambda: self.holders)
        self._fleet.placer.policy.tick(now)
        for job in self._attempts.queue.expired(now):
            self._attempts.refuse(self._attempts.requests[job], Refusal.QUEUE_TIMEOUT)
        self._attempts.tick_shares(seconds)
        for job in self._attempts.queue.tick(seconds, now):
            request = self._attempts.requests[job]
            if (request.job.slo or self._slo).refuse_late:
                self._attempts.refuse(request, Refusal.LATE)

    def _set_slo(self, slo: Slo) -> None:
        if slo == self._slo:  # A plug-in keeps its state.
            return
        self._fleet.placer.policy = self._fleet.placer.policy.with_slo(slo)
        self._slo = slo
        self._requeue(lambda request: request.job.slo is None)

    def _set_tenants(self, tenants: tuple[TenantSpec, ...]) -> None:
        self._attempts.ledger.configure(tenants, self._attempts.now)
        self._requeue(lambda request: request.job.slo != request.bill.account.tenant.spec.slo)

    def _requeue(self, has_new_targets: Callable[[Request], bool]) -> None:
        for entry in list(self._attempts.queue.by_job.values()):
            if has_new_targets(request := self._attempts.requests[entry.job]):
                self._attempts.queue.discard(entry.job)
                self._attempts.enqueue(request, entry.wait_ends)

    def _note_fleet(
        self,
        event: m.WorkerReport
        | m.WorkerListed
        | m.IntentChanged
        | m.PairsChanged
        | m.SloChanged
        | m.TenantsChanged,
    ) -> None:
        if isinstance(event, m.TenantsChanged):
            self._set_tenants(event.tenants)
            return
        if isinstance(event, m.SloChanged):
            self._set_slo(event.slo)
            return
        if isinstance(event, m.PairsChanged):
            self._fleet.set_pairs(event.pairs)
            return
        if isinstance(event, m.WorkerListed):
            spec = event.spec
            self.workers.setdefault(spec.name, Worker(spec)).spec = spec
            self._fleet.placer.fleet_changed()
            return
        worker = self.workers.get(event.worker)
        if worker is None:
            return
        if isinstance(event, m.IntentChanged):
            worker.intent = event.intent
            self._fleet.placer.fleet_changed()
            return
        restarts = worker.restarts
        self._fleet.note_report(worker, event, self._attempts.now)
        if worker.restarts > restarts:
            self._faults.drop_reservations(worker)
        if event.probe in (m.Probe.SILENT, m.Probe.STALLED) and worker.stopped_answering:
            self._attempts.actions.extend(
                m.ExpireLeg(leg) for leg in worker.legs if self._should_move(leg)
            )

    def _should_move(self, leg: Leg) -> bool:
        """Off a worker that has stopped. With nowhere to go, the leg waits for it to wake."""
        request = self._attempts.requests[leg.job]
        if leg not in request.running:
            return False
        # On waking, it would decode from a handle whose lease has run out.
        holds_handle = leg.phase is DECODE and not request.answering
        return holds_handle or self._fleet.placer.can_serve(
            request.job, self.workers.values(), request.declined
        )
