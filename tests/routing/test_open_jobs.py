"""Jobs whose dispatcher is behind a slow link, and is replaced with messages still on the way."""

from collections import deque
from random import Random

import pytest
from msgspec.structs import replace

from pdrouter.routing import events as m
from pdrouter.routing.open_jobs import OpenJobs
from pdrouter.routing.pairs import NOTHING_PROVEN
from pdrouter.routing.types import Fault, Job, Phase, Refusal
from tests.routing.test_dispatcher import LEASE, NAMES, fleet, job

ROOM = 2


class Process:
    """Plays a gateway process and its workers, with its own books on legs and KV handles."""

    def __init__(self, together=False, names=NAMES):
        spec = {"legs_together": together, "serves_whole": not together, "max_inflight": ROOM}
        self.new_dispatcher = lambda: fleet(names, **spec)
        self.together, self.dispatcher = together, self.new_dispatcher()
        self.jobs = OpenJobs(self.new_dispatcher().workers)
        self.up, self.down = deque(), deque()
        self.now = 0.0
        self.running, self.cancelled, self.started = [], [], set()
        self.handles, self.answering = {}, set()
        self.open, self.refused = set(), []

    def tell(self, event):
        due = []
        if self.jobs.report(event, self.now, due):
            if isinstance(event, m.Prefilled) and (
                decode := self.jobs.start_reserved(event.leg, self.now)
            ):
                due.append(decode)
                event = replace(event, decoding=True)
            self.up.append(event)
        self.perform(due)

    def carry_up(self):
        self.down.append(self.dispatcher.handle(self.up.popleft(), self.now))

    def carry_down(self):
        due = []
        failures = [self.jobs.admit(action, self.now, due) for action in self.down.popleft()]
        self.up += filter(None, failures)
        self.perform(due)

    def settle(self):
        while self.up or self.down:
            self.carry_up() if self.up else self.carry_down()

    def hand_over(self):
        self.dispatcher = self.new_dispatcher()
        self.dispatcher.handle(m.Tick(), self.now)
        self.down.clear()
        adoptions = sorted(self.jobs.adoptions(self.now), key=lambda it: it.placement is None)
        self.up = deque([*adoptions, *self.jobs.recollections()])

    def perform(self, actions):
        for action in actions:
            if isinstance(action, m.Refuse):
                assert action.error is None
                self.open.remove(action.job)
                self.refused.append(action.reason)
            elif isinstance(action, m.Release):
                del self.handles[action.leg.job, action.leg.attempt]  # Once only.
            elif isinstance(action, m.CancelLeg):
                self.running.remove(action.leg)
                self.cancelled.append(action.leg)
            else:
                self.start(action.leg, action.send_by)
        for name in NAMES:
            assert sum(leg.worker == name for leg in self.running) <= ROOM

    def start(self, leg, send_by):
        assert (leg.job, leg.attempt, leg.phase) not in self.started
        self.started.add((leg.job, leg.attempt, leg.phase))
        if leg.phase is Phase.DECODE and not self.together:
            assert self.now <= send_by < self.handles[leg.job, leg.attempt] + LEASE
        self.running.append(leg)

    def arrive(self, new):
        self.open.add(new.id)
        self.tell(m.Arrived(new))

    def progress(self, leg, finish=False):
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
            self.running.remove(leg)
            self.open.remove(leg.job)
        self.tell(m.Finished(leg, 5) if finish else m.FirstToken(leg))

    def leave(self, number):
        self.open.discard(number)
        self.tell(m.ClientLeft(number))

    def step(self, rng, number):
        match rng.choices(range(9), (6, 10, 2, 1, 16, 16, 1, 1, 1))[0]:
            case 0:
                self.arrive(job(number, self.together or rng.random() < 0.8))
            case 1 if self.running:
                self.progress(rng.choice(self.running), rng.random() < 0.5)
            case 2 if self.running:
                leg = self.running.pop(rng.randrange(len(self.running)))
                self.tell(m.Failed(leg, rng.choice(list(Fault)), rng.random() < 0.9, blames=False))
            case 3 if self.open:
                self.leave(rng.choice(sorted(self.open)))
            case 4 if self.up:
                self.carry_up()
            case 5 if self.down:
                self.carry_down()
            case 6:
                self.hand_over()
            case 7:
                self.now += rng.choice((0.25, 6, 40))
                self.up.append(m.Tick())
            case 8 if self.cancelled and (leg := self.cancelled.pop()).phase is Phase.PREFILL:
                self.handles[leg.job, leg.attempt] = self.now
                self.tell(m.Prefilled(leg))

    def check_books(self):
        dispatcher, jobs = self.dispatcher, self.jobs
        assert dispatcher.active == len(jobs) == len(self.open)
        assert dispatcher.queued == jobs.queued
        assert dispatcher.unread_handles == jobs.unread_handles == len(self.handles)
        assert len({leg.job for leg in self.running}) + dispatcher.queued == dispatcher.active
        counted = [name for name, worker in dispatcher.workers.items() for _ in worker.legs]
        assert sorted(counted) == sorted(jobs.workers_in_use())


@pytest.mark.parametrize("together", [False, True])
def test_no_leg_count_or_handle_is_lost_or_doubled_in_any_order_of_events(together):
    for seed in range(25):
        rng, process = Random(seed), Process(together)
        for number in range(1, 400):
            process.step(rng, number)
            if number % 100 == 0:
                process.settle()
                process.check_books()
        for number in list(process.open):
            process.leave(number)
        process.settle()
        process.check_books()
        assert (process.running, process.handles) == ([], {})
        assert len(process.started) > 10


def prefilled():
    """A second dispatcher has the job, and has not yet heard of the prefill's end."""
    process = Process(names=("p1", "d1"))
    process.arrive(job(1))
    process.settle()
    process.hand_over()
    process.settle()
    process.progress(process.running[0])
    return process


@pytest.mark.parametrize(
    ("seconds", "proven", "next_leg"),
    [
        pytest.param(1, True, (1, Phase.DECODE), id="the heir starts the decode"),
        pytest.param(LEASE * 0.7, True, (2, Phase.PREFILL), id="the lease is nearly out"),
        pytest.param(1, False, (2, Phase.WHOLE), id="the heir has no proof of the pair"),
    ],
)
def test_a_handover_between_prefill_and_decode(seconds, proven, next_leg):
    process = prefilled()
    process.now += seconds
    process.hand_over()
    if not proven:
        process.dispatcher.handle(m.PairsChanged(NOTHING_PROVEN), process.now)
    process.settle()
    assert [(leg.attempt, leg.phase) for leg in process.running] == [next_leg]
    assert len(process.handles) == (next_leg[1] is Phase.DECODE)


def test_a_decode_leg_waits_for_no_word_from_the_dispatcher_that_reserved_it():
    process = Process(names=("p1", "d1"))
    process.arrive(job(1))
    process.settle()
    process.progress(process.running[0])
    assert [leg.phase for leg in process.running] == [Phase.DECODE]
    process.settle()
    process.check_books()


def test_a_waiting_job_keeps_its_age_and_the_heir_knows_the_recent_prefixes():
    process = Process(names=("b1",))
    for number in (1, 3, 4):
        process.arrive(job(number, splittable=False))
    process.settle()
    process.progress(process.running[0], finish=True)
    process.arrive(job(6, splittable=False))
    process.settle()
    process.now = 9.0
    process.hand_over()
    process.settle()
    assert process.dispatcher.workers["b1"].cached_tokens(job(1)) == 20
    assert process.dispatcher.queued == 1
    process.now = 10.0
    process.up.append(m.Tick())
    process.settle()
    assert process.refused == [Refusal.QUEUE_TIMEOUT]


def test_a_process_is_given_only_workers_that_it_can_call():
    dispatcher = fleet(("b1", "b2"))
    dispatcher.handle(m.Barred(7, frozenset({"b1"})), 0.0)
    for number in range(5):
        (start,) = dispatcher.handle(m.Arrived(Job(number, "m", 10, process=7)), 0.0)
        assert start.leg.worker == "b2"
    assert dispatcher.handle(m.Arrived(Job(5, "m", 10)), 0.0)[0].leg.worker == "b1"
    dispatcher.handle(m.Barred(7, frozenset({"b1", "b2"})), 0.0)
    refusal = dispatcher.handle(m.Arrived(Job(6, "m", 10, process=7)), 0.0)
    assert refusal == [m.Refuse(6, Refusal.NO_WORKER)]
