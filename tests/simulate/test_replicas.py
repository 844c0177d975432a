"""Several simulated gateways: one dispatcher, a link's delay, and a handover."""

from dataclasses import replace

import pytest

from pdrouter.routing.types import Mode
from pdrouter.simulate.replicas import HANDOVER_SECONDS
from pdrouter.simulate.run import Simulation, simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request
from tests.simulate.support import machine


@pytest.mark.parametrize("names", [["b"], ["p", "d"]])
def test_a_follower_waits_for_one_round_trip(names):
    one = Setup([machine(name) for name in names], "least-loaded", noise=0)
    requests = [Request(second, 1000, 5) for second in range(40)]
    alone, shared = (
        simulate(setup, requests) for setup in (one, replace(one, gateways=4, link_seconds=0.01))
    )
    delays = [round((b.ttft - a.ttft) / 0.01, 6) for a, b in zip(alone, shared, strict=True)]
    assert set(delays) == {0, 2}
    assert delays.count(0) < 20  # The leader's own.


def test_a_limit_holds_for_all_the_gateways_together():
    setup = Setup([machine("b", max_inflight=4)], "least-loaded", gateways=3)
    timings = simulate(setup, [Request(0, 10, 100)] * 30)
    at_once = (sum(t.first_token <= one.first_token < t.ended for t in timings) for one in timings)
    assert max(at_once) == 4


@pytest.mark.parametrize("mode", [Mode.SPLIT, Mode.WHOLE])
@pytest.mark.parametrize("lost_at", [3.0, 4.01, 5.3])
def test_a_handover_delays_new_requests_and_fails_none(mode, lost_at):
    fleet = [machine(f"b{number}", max_inflight=6) for number in range(4)]
    setup = Setup(fleet, placement=mode, gateways=3, link_seconds=0.02, handover_at=lost_at)
    requests = [*generate("chat", 100, 12, output_tokens=60), Request(60, 10, 200)]
    world = Simulation(setup, requests, None, None)
    timings = world.run()
    assert {timing.error for timing in timings} == {""}
    resumes = lost_at + HANDOVER_SECONDS
    assert min(t.first_token for t in timings if t.due > lost_at) > resumes
    assert any(lost_at < timing.ended < resumes for timing in timings)
    assert [worker.engine.memory.used for worker in world.workers.values()] == [0] * 4
    assert world.dispatcher.dispatcher.active <= 1  # The last one's end may be on the link.


def test_the_heir_knows_where_prefixes_are():
    fleet = [machine(f"b{number}") for number in range(4)]
    talks = [tuple(range(100 * talk, 100 * talk + 8)) for talk in range(4)]
    requests = [Request(at, 4200, 5, talks[talk]) for at, talk in enumerate([0, 1, 2, 3, 0, 3, 2])]
    timings = simulate(Setup(fleet, "cache-aware", gateways=2, handover_at=3.9), requests)
    assert [timing.cached_tokens for timing in timings[4:]] == [4096] * 3


def test_the_heir_knows_each_workers_speed():
    setup = Setup([machine("b", 3)], gateways=2, handover_at=20, token_error=0)
    requests = [*(Request(second, 2000, 5) for second in range(15)), Request(19.9, 10, 200)]
    world = Simulation(setup, requests, None, None)
    world.run()
    learned = world.dispatcher.dispatcher.workers["b"].learned()
    assert learned["prefill_tokens_per_s"] == pytest.approx(3333, rel=0.2)
