import sys
from collections import deque
from math import inf
from random import Random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from pdrouter.config.routing import build_dispatcher, slo_of
from pdrouter.config.settings import Limits, Settings, Targets
from pdrouter.routing import events as m
from pdrouter.routing import retry_budget
from pdrouter.routing.candidates import Candidates
from pdrouter.routing.faults import MAX_ATTEMPTS
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.policies.simple import POLICIES
from pdrouter.routing.types import (
    Fault,
    Intent,
    Job,
    Mode,
    Phase,
    Refusal,
    Role,
    Slo,
    TenantSpec,
    WorkerSpec,
)
from pdrouter.routing.worker import FAILURES_TO_TRIP, NO_HANDOFF_SECONDS

NO_TARGETS = Targets()
TARGETS = [NO_TARGETS, Targets(1, 0.05), Targets(1, 0.05, refuse_late=True), Targets(None, 0.05)]
TENANTS = [TenantSpec("a", 3, Slo(2, tpot=0.1, refuse_late=True)), TenantSpec("b", concurrency=3)]
SHORT_QUEUE = Limits(queue_length=2, queue_seconds=10, retries=3)
LEASE = 30
NAMES = ("p1", "p2", "d1", "d2", "b1", "b2")
ROLES = {"p": Role.PREFILL, "d": Role.DECODE, "b": Role.BOTH}


def fleet(
    names,
    mode=Mode.AUTO,
    policy="least-time",
    targets=NO_TARGETS,
    decode_policy=None,
    limits=SHORT_QUEUE,
    **spec,
):
    chosen = Settings(
        placement=mode, policy=policy, decode_policy=decode_policy, targets=targets, limits=limits
    )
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
        slo=st.sampled_from(TARGETS),
        together=st.booleans(),
        room=st.sampled_from([1, 2, 50]),
    )
    def start(self, mode, policy, slo, together, room):
        self.together, self.room = together, room
        self.spec = {"legs_together": together, "serves_whole": not together, "max_inflight": room}
        self.dispatcher = fleet(NAMES, mode, policy, slo, **self.spec)
        self.now = 0.0
        self.jobs = 0
        self.open_jobs = set()
        self.running = []
        self.ended = []  # Legs that may still produce a late event.
        self.handles = {}  # (job, attempt) to when its prefill answered.
        self.answering = set()
        self.attempts_seen = set()
        self.bills = {}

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
            assert action.error is None
            self.open_jobs.remove(action.job)
            return
        if isinstance(action, m.Billed):
            assert action.job not in self.bills
            assert all(0 <= seconds < inf for seconds in action.gpu_seconds.values())
            self.bills[action.job] = sum(action.gpu_seconds.values())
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
            if leg.phase is not Phase.DECODE:  # No candidate outlives a change of the fleet.
                chosen = filter(None, (action.placement.prefill, action.placement.decode))
                assert all(self.dispatcher.workers[name].takes_work for name in chosen)
            self.running.append(leg)

    def end(self, leg):
        self.running.remove(leg)
        self.ended.append(leg)

    def pick(self, number):
        return self.running[number % len(self.running)]

    @rule(
        splittable=st.booleans(),
        model=st.sampled_from(["m", "m", "m", "other"]),
        tenant=st.sampled_from("abc"),
        flex=st.sampled_from([False, False, True]),
    )
    def arrive(self, splittable, model, tenant, flex):
        self.jobs += 1
        self.open_jobs.add(self.jobs)
        arrived = job(self.jobs, splittable or self.together, model)
        self.tell(m.Arrived(replace(arrived, tenant=tenant, flex=flex)))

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

    @rule(slo=st.sampled_from(TARGETS))
    def change_targets(self, slo):
        self.tell(m.SloChanged(slo_of(slo)))

    @rule(tenants=st.lists(st.sampled_from(TENANTS), unique=True))
    def change_tenants(self, tenants):
        self.tell(m.TenantsChanged(tuple(tenants)))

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
            answers = batch.sequences
            assert answers.keys() == {leg for leg in worker.legs if leg.phase is not Phase.PREFILL}
            assert (batch.count, batch.tokens) == (
                len(answers),
                sum(a.tokens for a in answers.values()),
            )
            assert latency.prompts.line.keys() <= worker.legs.keys()
            assert batch.running == sum(a.running for a in answers.values())
            assert batch.paced == sum(a.paced for a in answers.values())
            if not worker.legs:
                assert (worker.prefixes.pinned, latency.prompts.tokens) == (0, 0)
            assert all(0 < value < inf for value in worker.learned().values() if value is not None)

    def teardown(self):
        for number in list(getattr(self, "open_jobs", ())):
            self.leave(number)
        if hasattr(self, "dispatcher"):
            self.the_books_agree()
            assert (self.running, self.handles, self.dispatcher.active) == ([], {}, 0)
            assert self.bills.keys() == {number for number, _, _ in self.attempts_seen}
            assert sum(self.bills.values()) <= len(NAMES) * self.now + 1e-6


TestAnyOrderOfEvents = AnyOrderOfEvents.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=200, stateful_step_count=60)


def fail(dispatcher, leg, fault):
    """Before a fourth worker is tried, probes must show that the first three are alive."""
    actions = dispatcher.handle(m.Failed(leg, fault), 0.0)
    if not actions:
        for name in [*dispatcher.workers] * 2:
            actions += dispatcher.handle(m.WorkerReport(name, m.Probe.HEALTHY), 0.0)
    return actions


def fail_until_refused(dispatcher, number, fault):
    """The workers that were tried."""
    tried = []
    actions = dispatcher.handle(m.Arrived(job(number)), 0.0)
    while isinstance(actions[-1], m.StartLeg):
        tried.append(actions[-1].leg.worker)
        actions = fail(dispatcher, actions[-1].leg, fault)
    assert actions[-1] == m.Refuse(number, actions[-1].reason)
    return tried


@pytest.mark.parametrize(
    ("workers", "fault", "attempts"),
    [
        pytest.param(9, Fault.REJECTED, 1, id="a-4xx-is-final"),
        pytest.param(9, Fault.DECLINED, 9, id="unless-it-is-that-worker's-own"),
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
        actions = fail(dispatcher, leg, Fault.LOST)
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


def arrive(dispatcher, number, now=0.0, **options):
    return dispatcher.handle(m.Arrived(job(number, **options)), now)


def list_worker(dispatcher, name):
    return dispatcher.handle(m.WorkerListed(WorkerSpec(name, ROLES[name[0]], "x")), 0.0)


@pytest.mark.parametrize("model", ["m", "new"])
def test_a_request_waits_for_a_listed_workers_first_report(model):
    dispatcher = fleet(["b1"])
    list_worker(dispatcher, "b2")
    dispatcher.handle(m.IntentChanged("b1", Intent.LEAVE), 0.0)
    assert arrive(dispatcher, 1, model=model) == []
    assert not dispatcher.can_place(job(2, model=model), 0.0)
    assert dispatcher.can_place(job(2, model=model), 0.0, soon=True)
    [start] = dispatcher.handle(m.WorkerReport("b2", m.Probe.HEALTHY, frozenset({model})), 0.1)
    assert (start.leg.job, start.leg.worker) == (1, "b2")


@pytest.mark.parametrize(
    ("event", "now", "reason"),
    [
        (m.WorkerReport("b1", m.Probe.REFUSED), 0.1, Refusal.NO_WORKER),
        (m.WorkerReport("b1", m.Probe.SILENT), 3.0, Refusal.NO_WORKER),
        (m.WorkerReport("b1", m.Probe.HEALTHY, frozenset({"n"})), 0.1, Refusal.UNKNOWN_MODEL),
        (m.IntentChanged("b1", Intent.LEAVE), 0.1, Refusal.NO_WORKER),
        (m.Tick(), 10.0, Refusal.QUEUE_TIMEOUT),
    ],
)
def test_that_wait_ends_with_bad_news_or_at_the_queues_limits(event, now, reason):
    dispatcher = fleet([])
    list_worker(dispatcher, "b1")
    arrivals = [arrive(dispatcher, number) for number in (1, 3, 5)]
    assert arrivals == [[], [], [m.Refuse(5, Refusal.QUEUE_FULL)]]
    assert dispatcher.handle(event, now) == [m.Refuse(1, reason), m.Refuse(3, reason)]


@pytest.mark.parametrize("passes", [True, False])
def test_a_request_that_must_split_waits_for_a_first_pair_probe(passes):
    dispatcher, apart = fleet(["p", "d"], serves_whole=False), frozenset({("p", "d")})
    dispatcher.handle(m.PairsChanged(Pairs(apart, pending=True)), 0.0)
    assert arrive(dispatcher, 1) == []
    assert [dispatcher.can_place(job(2), 0.0, soon) for soon in (False, True)] == [False, True]
    assert arrive(dispatcher, 2, model="other") == [m.Refuse(2, Refusal.UNKNOWN_MODEL)]
    assert arrive(dispatcher, 3, splittable=False) == [m.Refuse(3, Refusal.NO_WORKER)]
    [action] = dispatcher.handle(m.PairsChanged(Pairs() if passes else Pairs(apart)), 1.0)
    assert action.leg.worker == "p" if passes else action == m.Refuse(1, Refusal.KV_MISMATCH)


@pytest.mark.parametrize(
    ("before", "after", "actions"),
    [
        (NO_TARGETS, Targets(1, refuse_late=True), [m.Refuse(4, Refusal.LATE)]),
        (Targets(1, refuse_late=True), Targets(9, refuse_late=True), []),
        (Targets(1, refuse_late=True), NO_TARGETS, []),
    ],
)
def test_new_targets_apply_to_a_request_that_already_waits(before, after, actions):
    dispatcher = fleet(["b1"], targets=before, max_inflight=1)
    arrive(dispatcher, 1)
    assert arrive(dispatcher, 4) == dispatcher.handle(m.SloChanged(slo_of(after)), 0.1) == []
    assert dispatcher.handle(m.Tick(), 2.0) == actions


def test_a_leaving_prefill_worker_stays_until_its_kv_is_read():
    dispatcher = fleet(["p", "d"])
    [prefill] = arrive(dispatcher, 1)
    dispatcher.handle(m.IntentChanged("p", Intent.LEAVE), 0.0)
    [decode] = dispatcher.handle(m.Prefilled(prefill.leg), 0.1)
    dispatcher.handle(m.Tick(), 0.25)
    assert "p" in dispatcher.workers
    dispatcher.handle(m.FirstToken(decode.leg), 0.3)
    dispatcher.handle(m.Tick(), 0.5)
    assert "p" not in dispatcher.workers


@pytest.mark.parametrize("fault", [Fault.REJECTED, Fault.BUSY, Fault.ERROR, Fault.LOST])
def test_faults_and_retries_do_not_rebuild_the_candidates(fault, monkeypatch):
    dispatcher = fleet(["p1", "p2", "p3", "d1", "d2"])
    arrive(dispatcher, 0)
    monkeypatch.setattr(Candidates, "__init__", lambda *_, **__: pytest.fail("rebuilt"))
    for number in range(1, 30):
        assert fail_until_refused(dispatcher, number, fault)


@pytest.mark.parametrize("mode", [Mode.AUTO, Mode.SPLIT])
def test_nobody_waits_for_a_prefill_worker_that_keeps_failing(mode):
    dispatcher = fleet(["p", "d"], mode, targets=Targets(1, refuse_late=True))
    [prefill] = arrive(dispatcher, 1)
    dispatcher.handle(m.Prefilled(prefill.leg), 0.01)
    dispatcher.handle(m.ClientLeft(1), 0.01)
    for number in range(FAILURES_TO_TRIP):
        [prefill] = arrive(dispatcher, 4 + 3 * number, 0.01)
        dispatcher.handle(m.Failed(prefill.leg, Fault.ERROR, can_retry=False), 0.01)
    [start] = arrive(dispatcher, 100, 0.01)
    assert (start.leg.phase, start.leg.worker) == (Phase.WHOLE, "d")


def test_a_replica_that_gave_no_handoff_serves_whole_for_a_while():
    dispatcher = fleet(["b1", "b2"], Mode.SPLIT)
    [start] = arrive(dispatcher, 1)
    dispatcher.handle(m.Failed(start.leg, Fault.NO_HANDOFF), 0.0)
    phases = []
    for number, now in ((2, NO_HANDOFF_SECONDS - 1), (3, NO_HANDOFF_SECONDS)):
        dispatcher.handle(m.Tick(), now)
        phases.append(arrive(dispatcher, number, now)[0].leg.phase)
    assert phases == [Phase.WHOLE, Phase.PREFILL]


@pytest.mark.parametrize("lists_models", [True, False])
def test_nothing_is_kept_of_a_model_that_no_worker_lists(lists_models):
    dispatcher, model = fleet([]), "".join(["long"] * 1000)
    list_worker(dispatcher, "b1")
    models = frozenset({"m"}) if lists_models else None
    dispatcher.handle(m.WorkerReport("b1", m.Probe.HEALTHY, models), 0.0)
    references = sys.getrefcount(model)
    [action] = arrive(dispatcher, 1, model=model)
    assert isinstance(action, m.Refuse) == lists_models
    dispatcher.handle(m.ClientLeft(1), 0.0)
    assert sys.getrefcount(model) == references


def test_asking_whether_a_job_can_be_placed_changes_no_later_choice():
    def choices(asks):
        dispatcher = fleet([f"b{index}" for index in range(60)])
        for number in range(40):
            assert not asks or dispatcher.can_place(job(number + 1), 0.0)
            yield arrive(dispatcher, number)

    assert list(choices(asks=True)) == list(choices(asks=False))
