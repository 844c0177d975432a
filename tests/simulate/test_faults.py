"""Workers that misbehave, and requests that do not stream."""

from collections import Counter

import pytest

from pdrouter.routing import events as m
from pdrouter.routing.types import Mode
from pdrouter.simulate.run import EMPTY, Simulation, simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import Request
from tests.simulate.support import machine

EVERY_SECOND = [Request(second, 1000, 10) for second in range(60)]


def test_a_worker_is_slow_only_for_a_while():
    slowed = machine("b", slows_at=1, slowdown=3, recovers_at=2)
    before, during, after = simulate(Setup([slowed], noise=0), EVERY_SECOND[:3])
    assert during.ttft == pytest.approx(3 * before.ttft) == pytest.approx(3 * after.ttft)


@pytest.mark.parametrize("gateways", [1, 3])
@pytest.mark.parametrize("victim", ["p1", "d1"])
@pytest.mark.parametrize("fault", ["fails_at", "empties_at"])
def test_a_faulty_worker_leaves_no_kv_behind_and_serves_again(fault, victim, gateways):
    fleet = [
        machine(name, **({fault: 2, "recovers_at": 8} if name == victim else {}))
        for name in ("p1", "p2", "d1", "d2")
    ]
    setup = Setup(fleet, policy="round-robin", placement=Mode.SPLIT, gateways=gateways)
    world = Simulation(setup, EVERY_SECOND, None, None)
    timings = world.run()
    served = [t.due for t in timings if not t.error and victim in (t.prefill, t.decode)]
    assert min(served) < 2 < 8 < max(served)
    assert not [due for due in served if 2 <= due < 7.5]
    # An empty answer looks like any other, so it alone is not tried again.
    errors = {EMPTY} if (fault, victim) == ("empties_at", "d1") else set()
    assert {timing.error for timing in timings} == {"", *errors}
    assert [worker.engine.memory.used for worker in world.workers.values()] == [0] * 4


def test_nothing_is_heard_of_an_unstreamed_answer_until_its_end():
    requests = [Request(0, 1000, 300, streamed=False, flex=True), Request(9, 1000, 300)]
    world, heard = Simulation(Setup([machine("b")]), requests, None, None), []
    handle = world.dispatcher.handle
    world.dispatcher.handle = lambda event, now: heard.append(event) or handle(event, now)
    world.run()
    jobs = [event.job for event in heard if isinstance(event, m.Arrived)]
    assert [(job.streamed, job.flex) for job in jobs] == [(False, True), (True, False)]
    told = Counter((event.leg.job, type(event)) for event in heard if hasattr(event, "leg"))
    assert set(told) == {(0, m.Finished), (1, m.FirstToken), (1, m.Streamed), (1, m.Finished)}
