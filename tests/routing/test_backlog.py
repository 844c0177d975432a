"""A queued job counts towards the workers that it waits for."""

import pytest

from pdrouter.routing import events as m
from pdrouter.routing.types import Mode, Obstacle
from tests.routing.policies.test_least_time import start
from tests.routing.test_dispatcher import fleet

PREFILL, DECODE = {"p1": 1}, {"d1": 0.5, "d2": 0.5}


@pytest.mark.parametrize("obstacle", Obstacle)
def test_a_job_counts_towards_the_phase_that_is_short_unless_it_is_flex(obstacle):
    dispatcher = fleet(["p1", "d1", "d2"], Mode.SPLIT, serves_whole=False)
    assert start(dispatcher, 0, 0.0, 50_000)
    assert start(dispatcher, 1, 0.0, flex=True) == []
    assert dispatcher.backlog == {}
    assert start(dispatcher, 2, 0.0) == []
    assert dispatcher.backlog == PREFILL
    dispatcher._attempts.requests[2].waited_for = obstacle
    short_of_prefill = obstacle in ("busy", "stalls_others")
    assert dispatcher.backlog == (PREFILL if short_of_prefill else DECODE)


@pytest.mark.parametrize("policy", ["least-time", "round-robin"])
def test_decode_workers_at_their_limit_do_not_grow_the_prefill_pool(policy):
    dispatcher = fleet(["p1", "d1"], Mode.SPLIT, policy, serves_whole=False, max_inflight=1)
    [prefill] = start(dispatcher, 0, 0.0)
    dispatcher.handle(m.Prefilled(prefill.leg), 0.1)
    assert start(dispatcher, 1, 0.1) == []
    assert dispatcher.backlog == {"d1": 1}
