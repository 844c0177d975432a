"""Traffic that could talk the default policy into losing."""

from dataclasses import replace

import pytest

from bench.routing.cases import with_memory
from pdrouter.config.settings import Targets
from pdrouter.hardware.profile import Profile
from pdrouter.routing import events as m
from pdrouter.routing.types import Factor, Mode, Obstacle
from pdrouter.simulate.run import Simulation, simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import Request
from tests.routing.policies.test_least_time import machines, serve, share, start, steady
from tests.routing.test_dispatcher import fleet
from tests.simulate.support import machine, profile

FOUR = ("b1", "b2", "b3", "b4")


def play(setup, requests, users=None):
    world = Simulation(setup, requests, users, None)
    return world.run(), world.dispatcher


def test_a_slow_first_request_bars_none_after_it():
    workers = machines(*FOUR, slows_at=0, slowdown=150, recovers_at=1)
    requests = [Request(0, 100, 2), *steady(5, 20, prompt=100, output=2, start=6)]
    timings = simulate(Setup(workers, targets=Targets(2.0, refuse_late=True)), requests)
    assert timings[0].ttft > 2
    assert all(not timing.error and timing.ttft < 0.2 for timing in timings[1:])


def test_a_tpot_target_out_of_reach_costs_the_first_token_nothing():
    flat = Profile(1, step_ms=30, prefill_token_ms=0.02)
    setup = Setup(machines(*FOUR, profile=flat), targets=Targets(2.0, 0.025))
    timings, dispatcher = play(setup, steady(10, 30))
    assert share(timings[30:], lambda timing: timing.ttft < 0.3) > 0.99
    assert dispatcher.out_of_reach == {"tpot"}


def test_a_worker_that_answers_nothing_gets_less_than_its_share_and_is_flagged():
    workers = [machine("b1", empties_at=0), *machines(*FOUR[1:])]
    timings, dispatcher = play(Setup(workers, placement=Mode.WHOLE), steady(18, 30))
    assert share(timings, lambda timing: timing.decode == "b1") < 0.1
    assert dispatcher.workers["b1"].breaker.tripped


@pytest.mark.parametrize("streamed", [True, False])
def test_a_burst_spreads_by_the_speeds_that_workers_then_show(streamed):
    def rate(workers, count, policy="least-time"):
        timings = simulate(
            Setup(workers, policy), [Request(0, 1000, 20, streamed=streamed)] * count
        )
        return count / max(timing.ended for timing in timings)

    fast, slow = machine("b1"), machine("b2", 3)
    alone = rate([fast], 1500, "least-loaded") + rate([slow], 500, "least-loaded")
    assert rate([fast, slow], 2000) > 0.97 * alone


def test_an_urgent_request_passes_a_backlog_with_no_targets():
    requests = [*[Request(0, 1000, 20)] * 400, Request(3, 1000, 20, priority=-1)]
    *backlog, urgent = simulate(Setup(machines("b1", "b2")), requests)
    assert urgent.ttft < 3 < 15 < max(timing.ttft for timing in backlog)


@pytest.mark.parametrize(
    ("low", "refuse_late"),
    [({"flex": True}, False), ({"flex": True}, True), ({"priority": 9}, False)],
)
def test_background_work_runs_on_the_slack_and_chat_keeps_its_targets(low, refuse_late):
    chat, batch = steady(1, 200, prompt=500), [Request(20, 8000, 200, **low)] * 300
    setup = Setup(machines("b1", "b2"), targets=Targets(1.0, 0.05, refuse_late=refuse_late))
    timings = simulate(setup, chat + batch)
    assert {timing.error for timing in timings} == {""}
    assert share(timings[: len(chat)], lambda t: t.ttft <= 1.0 and t.tpot <= 0.05) > 0.97
    assert share(timings[len(chat) :], lambda timing: timing.ended < 200) > 0.4


def sessions(count, turns):
    """Each begins with 8 blocks of 512 tokens, and grows by one a turn."""
    return [
        Request(
            0, 512 * (8 + turn) + 10, 40, tuple(range(100 * n, 100 * n + 8 + turn)), follows=follows
        )
        for n in range(count)
        for turn in range(turns)
        for follows in [n * turns + turn - 1 if turn else None]
    ]


def test_sessions_that_do_not_fit_wait_and_those_that_do_keep_their_cache():
    small = with_memory(profile(), 80_000)  # About nine sessions.
    setup, requests = Setup(machines("b1", "b2", profile=small)), sessions(144, 20)

    def turns_a_second(users, policy="least-time"):
        timings = simulate(replace(setup, policy=policy), requests, users)
        assert {timing.error for timing in timings} == {""}
        return len(timings) / max(timing.ended for timing in timings)

    fitting = turns_a_second(14)
    assert turns_a_second(72) > 0.8 * fitting > 2 * turns_a_second(72, "cache-aware")


def test_an_explanation_names_what_decided_and_what_was_waited_for():
    dispatcher, hashes = fleet(["b1", "b2"], Mode.WHOLE), ((7, 900),)
    assert [serve(dispatcher, n, n).forecast.factor for n in range(4)] == [Factor.TURN] * 4
    [first] = start(dispatcher, 4, 5.0, prefix_hashes=hashes)
    dispatcher.handle(m.ClientLeft(4), 5.0)
    [again] = start(dispatcher, 5, 5.0, prefix_hashes=hashes)
    assert (again.leg.worker, again.forecast.factor) == (first.leg.worker, Factor.CACHE)
    dispatcher.handle(m.ClientLeft(5), 5.0)
    legs = [start(dispatcher, n, 5.0, 50_000, streamed=False)[0] for n in (6, 7)]
    assert (legs[1].forecast.factor, legs[1].waited_for) == (Factor.QUEUE, None)
    assert start(dispatcher, 8, 5.0) == []
    [late] = [a for a in dispatcher.handle(m.ClientLeft(6), 5.1) if isinstance(a, m.StartLeg)]
    assert late.waited_for is Obstacle.BUSY


@pytest.mark.parametrize("names", [["b1"], ["p", "d"]])
def test_a_request_whose_first_token_never_comes_holds_up_no_others(names):
    dispatcher = fleet(names, Mode.SPLIT)
    for number in range(3):
        serve(dispatcher, number, number)
    [stuck] = start(dispatcher, 3, 3.0, tokens=5000, flex=True)  # So no answer of its is guarded.
    if len(names) > 1:
        dispatcher.handle(m.Prefilled(stuck.leg), 3.5)
    for number in range(10, 20):
        dispatcher.handle(m.Tick(), number)
        assert serve(dispatcher, number, number).leg.job == number
