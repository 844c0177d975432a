"""Requests that crash engines, and the requests beside them."""

from collections import deque
from random import Random

import pytest

from pdrouter.config.routing import build_dispatcher
from pdrouter.config.settings import Settings
from pdrouter.routing import crashes
from pdrouter.routing import events as m
from pdrouter.routing.types import Fault, Job, Phase, Refusal, Role, WorkerSpec

POISON = 666


class Fleet:
    """Sixteen workers, whose deaths the gateway learns of only by their probes."""

    def __init__(
        self, seed=0, split=False, fault=Fault.LOST, after_output=False, policy="random", ranks=1
    ):
        self.rng, self.fault, self.after_output = Random(seed), fault, after_output
        self.dispatcher = build_dispatcher(Settings(policy=policy), self.rng, 0.0)
        self.now, self.dead, self.running = 0.0, set(), []
        self.jobs, self.refused = {}, {}
        for number in range(16):
            role = (Role.PREFILL if number < 4 else Role.DECODE) if split else Role.BOTH
            first = f"w{number}" if ranks > 1 else ""
            for name in (f"w{number}" + "+" * rank for rank in range(ranks)):
                self.tell(m.WorkerListed(WorkerSpec(name, role, "x", first_rank=first)))
        self.probe()

    def probe(self, seconds=1.0, dead_as=m.Probe.REFUSED):
        self.now += seconds
        self.tell(m.Tick())
        for name in list(self.dispatcher.workers):
            self.tell(m.WorkerReport(name, dead_as if name in self.dead else m.Probe.HEALTHY))

    def send(self, fingerprint):
        number = len(self.jobs) + 1
        self.jobs[number] = fingerprint
        self.tell(
            m.Arrived(
                Job(number, None, 10, split_by=frozenset("x"), session="s", fingerprint=fingerprint)
            )
        )
        return number

    def tell(self, *events):
        due = deque(events)
        while due:
            for action in self.dispatcher.handle(due.popleft(), self.now):
                if isinstance(action, m.Refuse):
                    self.refused[action.job] = action.reason
                elif isinstance(action, m.StartLeg):
                    due += self.run(action.leg)

    def run(self, leg):
        if leg.worker in self.dead:  # An engine's server outlives it for a moment.
            return [m.Failed(leg, self.fault)]
        if leg.phase is Phase.PREFILL:
            return [m.Prefilled(leg)]
        self.running.append(leg)
        if self.jobs[leg.job] != POISON:
            return [m.FirstToken(leg)]
        return [m.FirstToken(leg)] * self.after_output + self.kill(leg.worker)

    def kill(self, worker):
        ranks = {name for name in self.dispatcher.workers if name.strip("+") == worker.strip("+")}
        self.dead |= ranks
        lost = [leg for leg in self.running if leg.worker in ranks]
        self.running = [leg for leg in self.running if leg.worker not in ranks]
        self.rng.shuffle(lost)
        return [m.Failed(leg, self.fault) for leg in lost]

    def settle(self):
        while self.dispatcher.active:
            self.probe()
            done, self.running = self.running, []
            self.tell(*map(m.Finished, done))


@pytest.mark.parametrize("after_output", [False, True])
@pytest.mark.parametrize("fault", [Fault.LOST, Fault.ERROR, Fault.STALE])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_request_crashes_three_workers_and_no_other_is_refused(seed, split, fault, after_output):
    fleet, sent = Fleet(seed, split, fault, after_output), []
    for _ in range(3):
        for number in range(150):
            fleet.send(1 + number % 2)  # Many clients send the same bytes.
        sent.append(fleet.send(POISON))
        fleet.settle()
    assert len(fleet.dead) == 3
    assert fleet.refused == dict.fromkeys(sent, Refusal.CRASHES_WORKERS)


@pytest.mark.parametrize("seed", range(4))
def test_with_more_long_answers_in_doubt_than_workers_it_costs_one_more_at_most(seed):
    """They all move together, and a dead engine's server goes on answering."""
    fleet = Fleet(seed, policy="consistent-hash")
    for _ in range(80):
        fleet.send(1)
    poison = fleet.send(POISON)
    for _ in range(3 * int(crashes.MAX_WAIT_SECONDS)):
        fleet.probe(dead_as=m.Probe.UNHEALTHY)
    assert (fleet.refused, len(fleet.dead) <= 4) == ({poison: Refusal.CRASHES_WORKERS}, True)


@pytest.mark.parametrize("policy", ["round-robin", "random"])
@pytest.mark.parametrize("others", [0, 600])
def test_the_ranks_of_a_server_die_as_one(policy, others):
    fleet = Fleet(policy=policy, ranks=8)
    for _ in range(others):
        fleet.send(1)
    poison = fleet.send(POISON)
    fleet.settle()
    assert (fleet.refused, len(fleet.dead)) == ({poison: Refusal.CRASHES_WORKERS}, 3 * 8)


def test_one_servers_death_convicts_nobody():
    fleet = Fleet(policy="round-robin", ranks=8)
    fleet.send(1)
    fleet.tell(*fleet.kill(fleet.running[0].worker))
    fleet.settle()
    assert not fleet.refused


def test_a_client_that_gives_up_and_sends_it_again_starts_no_new_count():
    fleet = Fleet()
    for _ in range(5):
        fleet.tell(m.ClientLeft(fleet.send(POISON)))
    fleet.probe()
    assert fleet.refused[fleet.send(POISON)] is Refusal.CRASHES_WORKERS
    assert len(fleet.dead) == 3


def test_a_barred_request_is_tried_again_later_on_one_worker():
    fleet = Fleet()
    for deaths in (3, 4, 5):
        fleet.send(POISON)
        fleet.settle()
        assert len(fleet.dead) == deaths
        fleet.probe(crashes.BARRED_SECONDS + 1)


@pytest.mark.parametrize("drained", [False, True])
def test_a_long_answer_outlives_a_restart_of_each_worker_in_turn(drained):
    fleet = Fleet()
    fleet.send(1)
    for _ in range(8):
        [leg] = fleet.running
        if drained:
            fleet.tell(m.IntentChanged(leg.worker, m.Intent.DRAIN))
        fleet.probe(1 if drained else crashes.CLEARING_SECONDS + 1)
        fleet.tell(*fleet.kill(leg.worker))
    fleet.settle()
    assert not fleet.refused


def test_errors_from_workers_that_live_on_are_no_crashes():
    fleet = Fleet()
    number = fleet.send(1)
    fleet.running.clear()
    tried = []
    while number not in fleet.refused:
        legs = [leg for worker in fleet.dispatcher.workers.values() for leg in worker.legs]
        tried += legs
        fleet.tell(*(m.Failed(leg, Fault.ERROR, can_retry=len(tried) < 6) for leg in legs))
        fleet.probe()
    assert (len(tried), fleet.refused[number]) == (6, Refusal.FAILED)
