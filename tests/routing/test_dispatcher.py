from collections import deque
from math import inf
from random import Random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pdrouter.config.routing import build_dispatcher
from pdrouter.config.settings import Limits, Settings, Targets
from pdrouter.routing import events as m
from pdrouter.routing import retry_budget
from pdrouter.routing.dispatcher import MAX_ATTEMPTS
from pdrouter.routing.policies.simple import POLICIES
from pdrouter.routing.types import Fault, Intent, Job, Mode, Phase, Refusal, Role, WorkerSpec

NO_TARGETS = Targets()
TARGETS = [NO_TARGETS, Targets(1, 0.05), Targets(1, 0.05, refuse_late=True), Targets(None, 0.05)]
LEASE = 30
NAMES = ("p1", "p2", "d1", "d2", "b1", "b2")
ROLES = {"p": Role.PREFILL, "d": Role.DECODE, "b": Role.BOTH}


def fleet(names, mode=Mode.AUTO, policy="least-time", targets=NO_TARGETS, **spec):
    limits = Limits(queue_length=2, queue_seconds=10, retries=3)
    chosen = Settings(placement=mode, policy=policy, targets=targets, limits=limits)
    dispatcher = build_dispatcher(chosen, Random(0), 0.0)
    for name in names:
        dispatcher.handle(m.WorkerListed(WorkerSpec(name, ROLES[name[0]], "x", **spec)), 0.0)
        dispatcher.handle(m.WorkerReport(name, m.Probe.HEALTHY, frozenset({"m"})), 0.0)
    return dispatcher


def job(number, splittable=True, model="m"):
    split_by = frozenset({"x"} if splittable else ())
    prefix_hashes, tokens = ((number % 3, 20),), (0, 50, 50_000)[number % 3]
    return Job(
        number, model, tokens, prefix_hashes, split_by, streamed=number % 4 > 0, priority=number % 2
    )


class AnyOrderOfEvents(RuleBasedStateMachine):
    """Plays the gateway and its workers, and keeps its own books on legs and KV handles."""

    @initialize(
        mode=st.sampled_from(Mode),
        policy=st.just("least-time") | st.sampled_from(sorted(POLICIES)),
        aims=st.sampled_from(TARGETS),
        together=st.booleans(),
        room=st.sampled_from([1, 2, 50]),
    )
    def start(self, mode, policy, aims, together, room):
        self.together, self.room = together, room
        self.spec = {"legs_together": together, "serves_whole": not together, "max_inflight": room}
        self.dispatcher = fleet(NAMES, mode, policy, aims, **self.spec)
        self.now = 0.0
        self.jobs = 0
        self.open_jobs = set()
        self.running = []
        self.ended = []  # Legs that may still produce a late event.
        self.handles = {}  # (job, attempt) to when its prefill answered.
        self.answering = set()
        self.attempts_seen = set()

    def tell(self, event):
        due = deque(self.dispatcher.handle(event, self.now))
        while due:
            action = due.popleft()
            if isinstance(action, m.ExpireLeg):
                if action.leg in self.running:
                    self.end(action.leg)
                    due += self.dispatcher.handle(m.Failed(action.leg, Fault.TIMEOUT), self.now)
            else:
                self.perform(action)

    def perform(self, action):
        if isinstance(action, m.Refuse):
            self.open_jobs.remove(action.job)
            return
        leg = action.leg
        if isinstance(action, m.Release):
            del self.handles[leg.job, leg.attempt]  # Once only.
        elif isinstance(action, m.CancelLeg):
            self.end(leg)
        else:
            assert (leg.job, leg.attempt, leg.phase) not in self.attempts_seen
            self.attempts_seen.add((leg.job, leg.attempt, leg.phase))
            if leg.phase is Phase.DECODE and not self.together:
                assert self.now <= action.send_by < self.handles[leg.job, leg.attempt] + LEASE
            if leg.phase is not Phase.DECODE:  # No lineup outlives a change of the fleet.
                chosen = filter(None, (action.placement.prefill, action.placement.decode))
                assert all(self.dispatcher.workers[name].takes_work for name in chosen)
            self.running.append(leg)

    def end(self, leg):
        self.running.remove(leg)
        self.ended.append(leg)

    def pick(self, number):
        return self.running[number % len(self.running)]

    @rule(splittable=st.booleans(), model=st.sampled_from(["m", "m", "m", "other"]))
    def arrive(self, splittable, model):
        self.jobs += 1
        self.open_jobs.add(self.jobs)
        self.tell(m.Arrived(job(self.jobs, splittable or self.together, model)))

    @precondition(lambda self: self.running)
    @rule(number=st.integers(0, 99), finish=st.booleans())
    def progress(self, number, finish):
        leg = self.pick(number)
        attempt = (leg.job, leg.attempt)
        if leg.phase is Phase.PREFILL:
            self.running.remove(leg)
            if attempt not in self.answering:
                self.handles[attempt] = self.now
            self.tell(m.Prefilled(leg))
            return
        self.answering.add(attempt)
        self.handles.pop(attempt, None)
        if finish:
            self.end(leg)
            self.open_jobs.remove(leg.job)
        self.tell(m.Finished(leg, number) if finish else m.FirstToken(leg))

    @precondition(lambda self: self.running)
    @rule(number=st.integers(0, 99), fault=st.sampled_from(Fault), can_retry=st.booleans())
    def fail(self, number, fault, can_retry):
        leg = self.pick(number)
        self.end(leg)
        self.tell(m.Failed(leg, fault, can_retry))

    @rule(number=st.integers(0, 20))
    def leave(self, number):
        self.open_jobs.discard(number)
        self.tell(m.ClientLeft(number))

    @precondition(lambda self: self.ended)
    @rule(number=st.integers(0, 99), kind=st.sampled_from([m.FirstToken, m.Finished, m.Failed]))
    def hear_from_an_ended_leg(self, number, kind):
        leg = self.ended.pop(number % len(self.ended))
        if leg.phase is Phase.PREFILL:
            self.handles[leg.job, leg.attempt] = self.now
            self.tell(m.Prefilled(leg))
        else:
            self.tell(m.Failed(leg, Fault.LOST) if kind is m.Failed else kind(leg))

    @rule(name=st.sampled_from(NAMES), probe=st.sampled_from(m.Probe), times=st.integers(1, 3))
    def report(self, name, probe, times):
        for _ in range(times):
            self.tell(m.WorkerReport(name, probe, requests=times))

    @rule(name=st.sampled_from(NAMES), intent=st.sampled_from(Intent))
    def change_intent(self, name, intent):
        self.tell(m.IntentChanged(name, intent))

    @rule(name=st.sampled_from(NAMES), role=st.sampled_from(Role))
    def relist(self, name, role):
        self.tell(m.WorkerListed(WorkerSpec(name, role, "x", **self.spec)))

    @rule(seconds=st.sampled_from([0.25, 6, 40]), tick=st.booleans())
    def pass_time(self, seconds, tick):
        self.now += seconds
        if tick:
            for leg in self.dispatcher.watched:
                assert leg in self.running
                self.tell(m.Streamed(leg, int(self.now * 4)))
            self.tell(m.Tick())

    @invariant()
    def the_books_agree(self):
        dispatcher = self.dispatcher
        assert dispatcher.active == len(self.open_jobs)
        assert dispatcher.unread_handles == len(self.handles)
        # A request is running or queued; none is stuck between the two.
        assert len({leg.job for leg in self.running}) + dispatcher.queued == dispatcher.active
        reserved = sum(leg.phase is Phase.PREFILL and not self.together for leg in self.running)
        workers = dispatcher.workers.values()
        assert sum(len(worker.legs) for worker in workers) == len(self.running) + reserved
        for worker in workers:
            assert len(worker.legs) <= self.room
            assert worker.queued_tokens == sum(worker.legs.values())
            latency, batch = worker.latency, worker.latency.batch
            answers = batch.coming | batch.streaming | batch.unheard
            assert answers.keys() == {leg for leg in worker.legs if leg.phase is not Phase.PREFILL}
            assert (batch.count, batch.tokens) == (
                len(answers),
                sum(a.tokens for a in answers.values()),
            )
            assert latency.prompts.line.keys() <= worker.legs.keys()
            assert all(0 < value < inf for value in worker.learned().values() if value is not None)

    def teardown(self):
        for number in list(getattr(self, "open_jobs", ())):
            self.leave(number)
        if hasattr(self, "dispatcher"):
            self.the_books_agree()
            assert (self.running, self.handles, self.dispatcher.active) == ([], {}, 0)


TestAnyOrderOfEvents = AnyOrderOfEvents.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=200, stateful_step_count=60)


def fail_until_refused(dispatcher, number, fault):
    """The workers that were tried."""
    tried = []
    actions = dispatcher.handle(m.Arrived(job(number)), 0.0)
    while isinstance(actions[-1], m.StartLeg):
        tried.append(actions[-1].leg.worker)
        actions = dispatcher.handle(m.Failed(actions[-1].leg, fault), 0.0)
    assert isinstance(actions[-1], m.Refuse)
    return tried


@pytest.mark.parametrize(
    ("workers", "fault", "attempts"),
    [
        pytest.param(9, Fault.REJECTED, 1, id="a-4xx-is-final"),
        pytest.param(9, Fault.ERROR, 4, id="retries-are-limited"),
        pytest.param(9, Fault.UNREACHABLE, 9, id="a-refused-connection-is-free"),
        pytest.param(2, Fault.BUSY, 2, id="a-worker-that-said-no-is-not-asked-again"),
        pytest.param(1, Fault.LOST, 4, id="one-that-dropped-the-line-is"),
    ],
)
def test_retries(workers, fault, attempts):
    tried = fail_until_refused(fleet([f"b{index}" for index in range(workers)]), 1, fault)
    assert (len(tried), len(set(tried))) == (attempts, min(attempts, workers))


def test_new_output_renews_retries_but_not_without_end():
    dispatcher = fleet([f"b{index}" for index in range(40)])
    actions = dispatcher.handle(m.Arrived(job(1)), 0.0)
    while isinstance(actions[-1], m.StartLeg):
        leg = actions[-1].leg
        dispatcher.handle(m.FirstToken(leg), 0.0)
        actions = dispatcher.handle(m.Failed(leg, Fault.LOST), 0.0)
    assert leg.attempt == MAX_ATTEMPTS


def test_a_failing_fleet_is_not_buried_under_retries():
    dispatcher = fleet([f"b{index}" for index in range(9)])
    attempts = sum(len(fail_until_refused(dispatcher, n, Fault.ERROR)) for n in range(1000))
    assert 1000 < attempts <= 1000 * (1 + retry_budget.PER_REQUEST) + retry_budget.BURST


def test_a_queued_request_is_refused_when_its_last_worker_dies():
    dispatcher = fleet(["b1"], max_inflight=1)
    dispatcher.handle(m.Arrived(job(1)), 0.0)
    assert dispatcher.handle(m.Arrived(job(2)), 0.0) == []
    actions = dispatcher.handle(m.WorkerReport("b1", m.Probe.REFUSED), 1.0)
    assert actions == [m.Refuse(2, Refusal.NO_WORKER)]


def test_a_late_report_of_our_own_requests_is_not_foreign_load():
    dispatcher = fleet(["b1"])
    [start] = dispatcher.handle(m.Arrived(job(1)), 0.0)
    dispatcher.handle(m.Finished(start.leg), 0.1)
    depths = []
    for _ in range(2):
        dispatcher.handle(m.WorkerReport("b1", m.Probe.HEALTHY, requests=1), 0.2)
        depths.append(dispatcher.workers["b1"].depth)
    assert depths == [0, 1]
