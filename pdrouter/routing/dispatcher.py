"""The owner of each request's life: events in, actions out.

A request waits in the queue, or runs one attempt: a whole leg, or a prefill and a decode leg.
Every way out of an attempt passes through `_end_attempt`, which is why no count and no KV block
can be left behind. An event about a leg that has already ended is harmless.
"""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from pdrouter.routing import events as m
from pdrouter.routing.candidates import Candidates
from pdrouter.routing.crashes import Crashes, History
from pdrouter.routing.handles import USABLE_SHARE_OF_LEASE, release
from pdrouter.routing.latency.traffic import priority_of
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.placement import NOBODY, Placer
from pdrouter.routing.policies.base import Decision, Wait
from pdrouter.routing.queue import LATE, Urgency, WaitingQueue
from pdrouter.routing.retry_budget import RetryBudget
from pdrouter.routing.suitability import Suitability
from pdrouter.routing.types import (
    DECODE,
    PREFILL,
    Choice,
    Fault,
    Forecast,
    Intent,
    Job,
    Leg,
    Obstacle,
    Phase,
    Placement,
    Refusal,
    Slo,
    Why,
)
from pdrouter.routing.worker import DOWN, SERVE, Health, Worker

MAX_ATTEMPTS = 16  # In all, since new output renews a request's retries.
MAX_SEARCHED = 64  # Workers that are asked in turn for a stored response whose holder is unknown.
REST_SECONDS = 10.0  # For a pair whose handoff failed, where no pair probe takes it up.
MAX_PASSED_OVER = 2  # Jobs at the head of the queue that a free worker does not suit.


@dataclass(frozen=True, slots=True)
class QueueLimits:
    length: int
    wait_seconds: float
    retries: int


@dataclass(slots=True)
class _Request:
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


class Dispatcher:
    def __init__(self, placer: Placer, slo: Slo, limits: QueueLimits, now: float) -> None:
        self.workers: dict[str, Worker] = {}
        self._placer = placer
        self._slo = slo
        self._picks = 0  # Legs reserved so far.
        self._limits = limits
        self._budget = RetryBudget()
        self._crashes = Crashes()
        self._suitability = Suitability()
        self._rest_ends = now
        self._requests: dict[int, _Request] = {}
        self._barred: dict[int, frozenset[str]] = {}  # By process.
        self._queue = WaitingQueue()
        self._now = now
        self._last_tick = now
        self._actions: list[m.Action] = []

    @property
    def active(self) -> int:
        return len(self._requests)

    @property
    def queued(self) -> int:
        return len(self._queue.by_job)

    @property
    def queued_for(self) -> Counter[str]:
        """The queued jobs by what each last waited for: an `Obstacle`, or `flex`."""
        requests = map(self._requests.__getitem__, self._queue.by_job)
        return Counter("flex" if r.job.flex else r.waited_for or Obstacle.BUSY for r in requests)

    @property
    def out_of_reach(self) -> set[str]:
        """The targets, of `ttft` and `tpot`, that are served as best effort for now."""
        return self._placer.policy.out_of_reach()

    @property
    def unread_handles(self) -> int:
        return sum(request.unread is not None for request in self._requests.values())

    @property
    def holders(self) -> list[str]:
        """The worker of each unread handle."""
        return [request.unread.worker for request in self._requests.values() if request.unread]

    @property
    def pairs(self) -> Pairs:
        return self._placer.pairs

    @property
    def watched(self) -> list[Leg]:
        """The answers to report with `Streamed`: the oldest on each worker."""
        batches = [worker.latency.batch.streaming for worker in self.workers.values()]
        return [next(iter(streaming)) for streaming in batches if streaming]

    def can_place(self, job: Job, now: float, soon: bool = False) -> bool:
        """Whether some worker can serve the job, once it has room. The policy is not asked.

        With `soon`, also whether the job would wait for a first health report or pair probe.
        """
        found = self._placer.candidates(job, self.workers.values())
        return isinstance(found, Candidates) or (soon and isinstance(found, Wait))

    def handle(self, event: m.Event, now: float) -> list[m.Action]:
        self._now = now
        actions = self._actions = []
        if isinstance(event, m.Arrived):
            if self._queue.by_job:  # Time alone frees room, and those who wait come first.
                self._advance_queue()
            self._arrive(_Request(event.job, now))
            return actions
        if isinstance(event, (m.Prefilled, m.FirstToken, m.Finished, m.Failed)):
            self._note_leg(event)
        elif isinstance(event, m.Streamed):
            worker = self.workers.get(event.leg.worker)
            if worker is not None and event.leg in worker.latency.batch.streaming:
                worker.latency.note_tokens(event.leg, event.tokens, now)
            return actions
        elif isinstance(event, (m.ClientLeft, m.Stored, m.Adopted, m.Recalled, m.Barred)):
            self._note_process(event)
        elif isinstance(event, m.Stalled):
            self._note_stall(event.leg, event.seconds)
        elif isinstance(event, m.Tick):
            self._tick()
        else:
            self._note_fleet(event)
        if self._queue.by_job:
            self._advance_queue()
        return actions

    def _arrive(self, request: _Request) -> None:
        job = request.job
        self._requests[job.id] = request
        self._budget.earn(requests=1)
        suitability = self._suitability
        if job.stored or job.tokens > suitability.shortest_context or suitability.lacking:
            unsuited = suitability.unsuited(job, self.workers.values())
            if self._placer.can_serve(job, self.workers.values(), unsuited):
                request.avoid = unsuited
        if job.fingerprint in self._crashes.unanswered:
            request.history = self._crashes.recall(job.fingerprint, self._now)
        if self._try_start(request) is None:
            return
        since = self._now if request.attempt else request.arrived
        self._enqueue(request, since + self._limits.wait_seconds)
        if self.queued > self._limits.length:
            last = self._requests[self._queue.last]
            last = request if last.attempt else last
            self._refuse(last, Refusal.QUEUE_FULL if last is request else Refusal.DISPLACED)

    def _note_process(
        self, event: m.ClientLeft | m.Stored | m.Adopted | m.Recalled | m.Barred
    ) -> None:
        if isinstance(event, m.ClientLeft):
            if request := self._requests.get(event.job):
                self._end(request)
        elif isinstance(event, m.Stored):
            self._suitability.note_stored(event.response, event.leg.worker)
        elif isinstance(event, m.Adopted):
            self._adopt(event)
        elif isinstance(event, m.Recalled):
            if worker := self.workers.get(event.worker):
                worker.prefixes.add(event.prefix_hashes, self._now)
        elif event.workers:
            self._barred[event.process] = event.workers
        else:
            self._barred.pop(event.process, None)

    def _adopt(self, event: m.Adopted) -> None:
        request = _Request(event.job, self._now - event.waited, event.attempt)
        self._requests[event.job.id] = request
        if event.placement is not None:
            self._resume(request, event.placement, event)
        elif failed := event.failed:
            self._fail(request, failed.leg, failed.fault, failed.can_retry)
        else:
            self._arrive(request)

    def _resume(self, request: _Request, placement: Placement, event: m.Adopted) -> None:
        """The legs count at once, even on a worker that has no room: they are there already."""
        job = request.job = replace(request.job, streamed=False)
        request.placement, request.running, request.timed = placement, list(event.running), False
        request.unread, request.answering = event.unread, event.answering
        prefilling = any(leg.phase is PREFILL for leg in event.running)
        legs, decode = list(event.running), Leg(job.id, event.attempt, DECODE, placement.decode)
        if placement.prefill is not None and decode not in legs:
            request.reserved = decode
            legs.append(decode)
        for leg in legs:
            worker = self.workers[leg.worker]
            decodes = leg.phase is DECODE or (leg.phase is not PREFILL and event.answering)
            worker.reserve(leg, job, worker if decodes else None, self._picks, self._now)
            if decodes and not prefilling and request.reserved is None:
                worker.hand_over(leg, job, self._now)
        if request.reserved is None or placement.prefill is None:
            return
        if not self.pairs.allows(placement.prefill, placement.decode):
            self._try_again(request)
        elif event.unread is not None:  # Its process checks the lease, by its own clock.
            self._hand_over(request, event.unread, inf)

    def _enqueue(self, request: _Request, wait_ends: float) -> None:
        job = request.job
        own = (frozenset(request.avoid), self._barred.get(job.process), request.history)
        kind = (job.model, job.split_by, job.runs_model, *own)
        if request.attempt:  # It was admitted once, and its client may hold half an answer.
            self._queue.add(job.id, -inf, kind, Urgency(), request.arrived, wait_ends)
            return
        found, urgency = self._placer.candidates(job, self.workers.values()), Urgency()
        if isinstance(found, Candidates):
            urgency = self._placer.policy.urgency(job, found, self._now)
        self._queue.add(job.id, priority_of(job), kind, urgency, request.arrived, wait_ends)

    def _try_start(self, request: _Request) -> Wait | None:
        """Start or refuse the request, or say what it has to wait for."""
        waited = None if request.attempt else self._now - request.arrived
        job, fleet = request.job, self.workers.values()
        barred = self._barred.get(job.process, NOBODY)
        try:
            if request.history is None:
                decision = self._placer.place(job, fleet, request.avoid, self._now, waited, barred)
            else:
                decision = self._place_after_fault(request, request.history, waited, barred)
        except Exception as error:  # A plug-in may raise anything, and others' actions are due.
            self._refuse(request, Refusal.FAILED, error)
            return None
        if isinstance(decision, Wait):
            request.waited_for = decision.obstacle
            return decision
        self._queue.discard(request.job.id)
        if decision is Refusal.UNKNOWN_MODEL and self._suitability.may_return(request.job.model):
            self._refuse(request, Refusal.NO_WORKER)
        elif isinstance(decision, Refusal):
            stands = request.errored and decision is not Refusal.CRASHES_WORKERS
            self._refuse(request, Refusal.FAILED if stands else decision)
        elif request.errored and decision.placement in request.errored:
            self._refuse(request, Refusal.FAILED)
        else:
            self._start_attempt(request, decision)
        return None

    def _place_after_fault(
        self, request: _Request, history: History, waited: float | None, barred: Set[str]
    ) -> Decision:
        job, avoid, placer, fleet = request.job, request.avoid, self._placer, self.workers.values()
        if self._crashes.convicts(job.fingerprint, history, self._now):
            return Refusal.CRASHES_WORKERS
        taken, may_wait = self._crashes.taken(history), self._now < history.wait_ends
        if taken and not history.awaits_probes and placer.can_serve(job, fleet, avoid | taken):
            avoid = avoid | taken
        elif taken and may_wait and placer.can_serve(job, fleet, avoid):
            return Wait()  # With no untried worker left, none would be at stake.
        decision = placer.place(job, fleet, avoid, self._now, waited, barred)
        if decision is Refusal.NO_WORKER and may_wait and not request.errored:
            may_wake = any(w.stopped_answering and w.name in avoid for w in fleet)
            return Wait() if may_wake else decision
        return decision

    def _start_attempt(self, request: _Request, choice: Choice) -> None:
        request.attempt += 1
        placement = choice.placement
        if request.handoff_failed:
            placement = replace(placement, why=Why.HANDOFF_FAILED)
        request.placement = placement
        request.forecast = choice.forecast
        request.answering = False
        first = self.workers[placement.prefill or placement.decode]
        if request.history is not None:
            self._crashes.note_start(request.history, (first.name, placement.decode))
        self._placer.policy.on_placed(request.job, first, self.workers.values(), self._now)
        if placement.prefill is None:
            self._start(request, self._reserve(request, Phase.WHOLE, first.name))
            return
        self._start(request, self._reserve(request, PREFILL, first.name))
        decode = self._reserve(request, DECODE, placement.decode, first)
        if first.spec.legs_together:
            self._start(request, decode)
        else:
            request.reserved = decode

    def _reserve(
        self, request: _Request, phase: Phase, name: str, prefiller: Worker | None = None
    ) -> Leg:
        leg, worker = Leg(request.job.id, request.attempt, phase, name), self.workers[name]
        self._picks += 1
        worker.reserve(leg, request.job, prefiller, self._picks, self._now)
        return leg

    def _start(self, request: _Request, leg: Leg, send_by: float | None = None) -> None:
        assert request.placement is not None
        request.running.append(leg)
        worker = self.workers[leg.worker]
        ahead, uncached = worker.depth - 1, worker.legs[leg]
        why = request.forecast, request.waited_for
        start = m.StartLeg(leg, request.placement, ahead, uncached, send_by, *why)
        self._actions.append(start)

    def _note_leg(self, event: m.Prefilled | m.FirstToken | m.Finished | m.Failed) -> None:
        leg = event.leg
        request = self._requests.get(leg.job)
        if request is None or leg not in request.running:
            if isinstance(event, m.Prefilled):
                self._release_kv(leg, None, set())
            return
        worker = self.workers[leg.worker]
        if isinstance(event, m.Failed):
            self._note_failure(request, worker, event)
            return
        worker.note_progress(leg)
        if isinstance(event, m.Prefilled):
            if request.timed:
                worker.latency.note_prefilled(leg, event.cached_tokens, self._now)
            worker.latency.note_outcome(failed=False)
            self._close(request, leg)
            self._hand_over(request, leg, worker.spec.lease_seconds)
            return
        request.answering, request.unread, request.retries = True, None, 0
        if isinstance(event, m.FirstToken):
            if request.timed:
                request.answering_since = self._now
                worker.latency.note_first_token(leg, self._now)
            return
        if event.tokens and request.timed:
            worker.latency.note_tokens(leg, event.tokens, self._now)
            self._placer.policy.on_answered(request.job, worker, event.tokens)
        worker.note_end(event.tokens == 0, self._now)
        self._close(request, leg)
        self._end(request)
        if request.history is not None:
            self._crashes.unanswered.pop(request.job.fingerprint, None)

    def _note_stall(self, leg: Leg, seconds: float) -> None:
        worker = self.workers.get(leg.worker)
        if worker and leg in worker.legs and self._now - worker.generated_at >= seconds:
            self._actions.append(m.ExpireLeg(leg))

    def _note_failure(self, request: _Request, worker: Worker, event: m.Failed) -> None:
        leg, fault = event.leg, event.fault
        # A request that failed for good before is itself the likelier cause of an error.
        is_own = fault is Fault.ERROR and request.history is not None and request.history.resent
        # An instant crash looks like the closing of an idle connection.
        if fault in (Fault.ERROR, Fault.LOST, Fault.TIMEOUT, Fault.STALE):
            # A whole server falls silent with its host or network, and not for a request.
            silent = fault is Fault.TIMEOUT and not worker.is_stalled
            self._add_strikes(request, request.running if event.blames and not silent else [])
        self._close(request, leg)
        # An engine that cannot read the KV gives a bare 500, or nothing.
        may_be_link = (
            fault in (Fault.ERROR, Fault.TIMEOUT)
            and leg.phase is DECODE
            and not request.answering
            and worker.spec.serves_whole
            and worker.health is Health.HEALTHY
        )
        if event.blames and not is_own and not (may_be_link and fault is Fault.ERROR):
            before = worker.eligibility
            worker.note_fault(fault, self._now)
            self._review(worker, before)
        if may_be_link and event.blames and not is_own:
            self._rest_pair(request)
        if may_be_link and event.can_retry:
            request.job, request.handoff_failed = replace(request.job, split_by=frozenset()), True
            request.avoid.add(worker.name)
            self._try_again(request)
        elif fault in (Fault.DECLINED, Fault.TOO_LONG) and event.can_retry:
            self._ask_another(request, worker, fault)
        else:
            self._fail(request, leg, fault, event.can_retry)

    def _add_strikes(self, request: _Request, legs: list[Leg]) -> None:
        history = request.history = request.history or History()
        # A worker that is being taken away is expected to stop.
        running = [leg.worker for leg in legs if self.workers[leg.worker].intent is SERVE]
        answered = self._now - request.answering_since if request.answering else 0.0
        self._crashes.note_fault(history, running, answered, self._now)

    def _rest_pair(self, request: _Request) -> None:
        assert request.placement is not None
        pairs, names = self.pairs, (request.placement.prefill or "", request.placement.decode)
        if pairs.allows(*names):
            self._set_pairs(pairs.with_resting(pairs.resting | {names}))
            self._rest_ends = self._now + REST_SECONDS

    def _set_pairs(self, pairs: Pairs) -> None:
        self._placer.pairs = pairs
        self._placer.fleet_changed()

    def _ask_another(self, request: _Request, worker: Worker, fault: Fault) -> None:
        job, fleet = request.job, self.workers.values()
        request.declined |= self._suitability.note_declined(job, worker, fault, fleet)
        most = MAX_SEARCHED if job.stored else MAX_ATTEMPTS
        if request.attempt < most and self._placer.can_serve(job, fleet, request.declined):
            request.avoid = set(request.declined)
            self._try_again(request)
        else:
            self._refuse(request, Refusal.FAILED)

    def _hand_over(self, request: _Request, prefill: Leg, lease_seconds: float) -> None:
        assert request.placement is not None
        reader = Leg(prefill.job, prefill.attempt, DECODE, request.placement.decode)
        self.workers[reader.worker].hand_over(reader, request.job, self._now)
        if not request.answering:
            request.unread = prefill
        decode = request.reserved
        if decode is None:
            return
        # If this process was paused, the reply may have sat unread ever since the last tick.
        send_by = self._last_tick + lease_seconds * USABLE_SHARE_OF_LEASE
        if self.workers[decode.worker].health is Health.DOWN:
            self._fail(request, decode, Fault.UNREACHABLE, can_retry=True)
        elif self._now > send_by:
            self._fail(request, decode, Fault.STALE, can_retry=True)
        else:
            request.reserved = None
            self._start(request, decode, send_by)

    def _fail(self, request: _Request, leg: Leg, fault: Fault, can_retry: bool) -> None:
        retry = can_retry and self._pay_for_retry(request, leg, fault)
        if fault not in (Fault.STALE, Fault.REJECTED):
            request.avoid.add(leg.worker)
        if not retry:
            self._refuse(request, Refusal.FAILED)
            return
        if fault is Fault.NO_HANDOFF and self.workers[leg.worker].spec.serves_whole:
            request.job = replace(request.job, split_by=frozenset())
        elif fault in (Fault.ERROR, Fault.BUSY, Fault.NO_HANDOFF) and request.placement:
            request.errored.add(request.placement)
        self._try_again(request)

    def _try_again(self, request: _Request) -> None:
        self._end_attempt(request)
        if self._try_start(request) is not None:
            self._enqueue(request, self._now + self._limits.wait_seconds)

    def _pay_for_retry(self, request: _Request, leg: Leg, fault: Fault) -> bool:
        if fault is Fault.REJECTED:
            return False
        if fault is Fault.UNREACHABLE and leg.worker not in request.avoid:
            return True
        request.retries += 1
        if request.retries > self._limits.retries or request.attempt >= MAX_ATTEMPTS:
            return False
        # A lost worker's requests all move at once; only those that a worker turned away can storm.
        storms = fault in (Fault.ERROR, Fault.BUSY) and not request.answering
        return not storms or self._budget.spend()

    def _close(self, request: _Request, leg: Leg) -> None:
        request.running.remove(leg)
        self.workers[leg.worker].release(leg, self._now)

    def _end_attempt(self, request: _Request) -> None:
        for leg in list(request.running):
            self._close(request, leg)
            self._actions.append(m.CancelLeg(leg))
        if request.reserved is not None:
            self.workers[request.reserved.worker].release(request.reserved, self._now)
        if request.unread is not None and request.placement is not None:
            self._release_kv(request.unread, request.placement.decode, request.avoid)
        request.placement = request.reserved = request.unread = None
        if request.history is not None:
            self._crashes.note_end(request.history)

    def _release_kv(self, prefill: Leg, decode: str | None, avoid: set[str]) -> None:
        self._actions.append(release(prefill, decode, avoid, self.workers))

    def _end(self, request: _Request) -> None:
        self._end_attempt(request)
        self._queue.discard(request.job.id)
        del self._requests[request.job.id]
        if request.history is not None:
            self._crashes.remember(request.job.fingerprint, request.history, self._now)

    def _refuse(self, request: _Request, reason: Refusal, error: Exception | None = None) -> None:
        self._end(request)
        self._actions.append(m.Refuse(request.job.id, reason, error))

    def _advance_queue(self) -> None:
        queue = self._queue
        passed_over = dict.fromkeys(queue.lanes.values(), 0)
        while heads := [
            lane.entries[n] for lane, n in passed_over.items() if n < len(lane.entries)
        ]:
            entry = min(heads)
            wait = self._try_start(self._requests[entry.job])
            # A session that does not fit waits its turn behind those that do.
            if wait is None or (
                wait.obstacle is Obstacle.EVICTS_SESSIONS and queue.move(entry.job, LATE)
            ):
                continue
            passed_over[entry.lane] += 1
            if wait.obstacle is Obstacle.BUSY or passed_over[entry.lane] > MAX_PASSED_OVER:
                del passed_over[entry.lane]

    def _tick(self) -> None:
        now, seconds = self._now, self._now - self._last_tick
        self._budget.earn(seconds=seconds)
        self._last_tick = now
        for worker in self.workers.values():
            worker.tick(seconds, now)
            if worker.whole_only_until is not None and now >= worker.whole_only_until:
                worker.whole_only_until = None
                self._placer.fleet_changed()
        self._forget_leavers()
        self._suitability.tick(now)
        if self.pairs.resting and now >= self._rest_ends:
            self._set_pairs(self.pairs.with_resting(frozenset()))
        for job in self._queue.expired(now):
            self._refuse(self._requests[job], Refusal.QUEUE_TIMEOUT)
        for job in self._queue.tick(seconds, now):
            if self._slo.refuse_late:
                self._refuse(self._requests[job], Refusal.LATE)

    def _forget_leavers(self) -> None:
        """An operator may stop a worker as soon as it is gone, so it stays while it holds KV."""
        idle = {w.name for w in self.workers.values() if not w.legs and w.intent is Intent.LEAVE}
        if idle:
            for name in idle.difference(self.holders):
                self._suitability.note_departure(self.workers.pop(name), self._now)
                self._crashes.note_dead(name)
                self._placer.fleet_changed()

    def _set_slo(self, slo: Slo) -> None:
        if slo == self._slo:  # A plug-in keeps its state.
            return
        self._placer.policy = self._placer.policy.with_slo(slo)
        self._slo = slo
        for entry in list(self._queue.by_job.values()):
            self._queue.discard(entry.job)
            self._enqueue(self._requests[entry.job], entry.wait_ends)

    def _review(self, worker: Worker, eligibility_before: tuple[object, ...]) -> None:
        if worker.eligibility != eligibility_before:
            self._placer.fleet_changed()
        elif not worker.is_trusted(self._now):
            self._placer.suspect(worker)

    def _note_fleet(
        self,
        event: m.WorkerReport | m.WorkerListed | m.IntentChanged | m.PairsChanged | m.SloChanged,
    ) -> None:
        if isinstance(event, m.SloChanged):
            self._set_slo(event.slo)
            return
        if isinstance(event, m.PairsChanged):
            self._set_pairs(event.pairs)
            return
        if isinstance(event, m.WorkerListed):
            spec = event.spec
            self.workers.setdefault(spec.name, Worker(spec)).spec = spec
            self._placer.fleet_changed()
            return
        worker = self.workers.get(event.worker)
        if worker is None:
            return
        if isinstance(event, m.IntentChanged):
            worker.intent = event.intent
            self._placer.fleet_changed()
            return
        self._note_report(worker, event)

    def _note_report(self, worker: Worker, report: m.WorkerReport) -> None:
        before, was_down, restarts = worker.eligibility, worker.health is DOWN, worker.restarts
        if (report.output_tokens or 0) > (worker.report.output_tokens or 0):
            worker.generated_at = self._now
        worker.note_report(report)
        self._review(worker, before)
        self._suitability.note_context(worker)
        went = was_down or worker.health is DOWN or worker.restarts > restarts
        if went or report.probe is m.Probe.UNHEALTHY:
            self._crashes.note_dead(worker.name)
        elif report.probe in (m.Probe.HEALTHY, m.Probe.BUSY):
            self._crashes.note_alive(worker.name)
        if report.probe in (m.Probe.SILENT, m.Probe.STALLED) and worker.stopped_answering:
            self._actions.extend(m.ExpireLeg(leg) for leg in worker.legs if self._should_move(leg))

    def _should_move(self, leg: Leg) -> bool:
        """Off a worker that has stopped. With nowhere to go, the leg waits for it to wake."""
        request = self._requests[leg.job]
        if leg not in request.running:
            return False
        # On waking, it would decode from a handle whose lease has run out.
        holds_handle = leg.phase is DECODE and not request.answering
        return holds_handle or self._placer.can_serve(
            request.job, self.workers.values(), request.declined
        )
