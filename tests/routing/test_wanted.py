"""The workers that a pool wants, with the real dispatcher on simulated workers."""

import pytest
from msgspec import structs

from bench.autoscaling import Autoscaled
from pdrouter.config.settings import Targets
from pdrouter.routing import events as m
from pdrouter.routing.types import Mode, Slo
from pdrouter.routing.wanted import Sizer
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import Request
from tests.routing.policies.test_least_time import start
from tests.routing.test_dispatcher import fleet
from tests.simulate.support import machine, profile

TARGETS = Targets(3.0, 0.025)


def steady(per_second, start, end, prompt=2000, answer=400, **more):
    count = round(per_second * (end - start))
    return [Request(start + n / per_second, prompt, answer, **more) for n in range(count)]


def follow(machines, requests):
    router = Autoscaled(TARGETS, start_seconds=10, scale_down_seconds=45)
    timings = simulate(Setup(machines, targets=TARGETS, router=lambda _: router), requests)

    def sizes(at):
        return next(sizes for when, sizes in router.sizes if when >= at)

    return timings, sizes


def test_both_pools_grow_until_they_hold_a_load_and_shrink_after_it():
    """7 a second take 1.4 workers at prefill. At 25 ms, 70 answers run at once, and 37 fit one."""
    slower = structs.replace(profile(), decode_token_ms=0.4)
    machines = [machine(f"{role}{n}", profile=slower) for role in "pd" for n in range(8)]
    timings, sizes = follow(machines, steady(7, 0, 240) + steady(0.2, 240, 520))
    assert sizes(230) in [(2, 3), (3, 3)]
    assert all(t.ttft < 3 and t.tpot < 0.025 for t in timings if t.due > 180)
    assert sizes(500) == (1, 1)


@pytest.mark.parametrize(
    ("options", "background", "workers"),
    [
        pytest.param({}, 0, [1], id="always-busy-and-far-from-full"),
        pytest.param({}, 6, [1], id="background-work-counts-for-nothing"),
        pytest.param({"max_running": 16}, 0, [3, 4], id="the-engine-caps-its-batch"),
    ],
)
def test_a_decode_pool_is_as_large_as_its_batches_need(options, background, workers):
    """About 30 answers run at once."""
    machines = [machine("p"), *(machine(f"d{n}", **options) for n in range(6))]
    requests = steady(2, 0, 300, 200, 1000) + steady(background, 0, 60, 200, 1000, flex=True)
    assert follow(machines, requests)[1](290)[1] in workers


def test_a_pool_keeps_its_figure_while_all_its_workers_are_down():
    dispatcher, sizer = fleet(["b1"], Mode.WHOLE), Sizer(0.0)

    def wanted(now):
        sizer.sample({"pool": list(dispatcher.workers.values())}, {}, Slo(), now)
        return sizer.wanted["pool"]

    assert wanted(2.0) == 0
    start(dispatcher, 0, 2.0, 50_000)
    assert (before := wanted(4.0)) > 0
    dispatcher.handle(m.WorkerReport("b1", m.Probe.REFUSED), 5.0)
    assert wanted(600.0) == before
