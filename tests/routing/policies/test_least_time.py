"""The default policy, through the simulator: what it does, not how it counts."""

from collections import Counter
from dataclasses import replace

import pytest

from pdrouter.config.settings import Limits, Targets
from pdrouter.hardware.files import load_profile
from pdrouter.routing import events as m
from pdrouter.routing.types import Job, Mode, Phase, Why
from pdrouter.simulate.run import Simulation, simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.generators import generate, with_poisson_arrivals
from pdrouter.workloads.request import Request
from tests.routing.test_dispatcher import fleet
from tests.simulate.support import attainment, machine

TARGETS = Targets(2.0, 0.04, refuse_late=True)
LLAMA = load_profile("h200:llama-3.1-70b:2")


def steady(rate, seconds, prompt=1000, output=50, start=0.0, **fields):
    requests = with_poisson_arrivals([Request(0, prompt, output)] * int(rate * seconds), rate, 0)
    return [Request(start + r.at, prompt, output, **fields) for r in requests]


def machines(*names, **options):
    return [machine(name, **options) for name in names]


def in_time(timing):
    return not timing.error and timing.ttft <= 2.0 and (timing.tpot or 0) <= 0.04


def share(timings, condition):
    return sum(map(bool, map(condition, timings))) / len(timings)


def test_a_cold_router_soon_stops_guarding_answers_of_two_tokens():
    """A request's time outside steps looks like a stall, of more than such an answer could bear."""
    worker = machine("b", profile=load_profile("mi350x:llama-3.1-8b:1"))
    timings = simulate(
        Setup([worker], targets=Targets(2.0, 0.1)), generate("llama-3.1-8b", 600, 30)
    )
    assert share(timings, lambda timing: timing.ttft > 2.0) < 0.03


@pytest.mark.parametrize(("prompt", "answer", "rate"), [(100, 10, 400), (100, 100, 120)])
def test_a_requests_fixed_delay_does_not_pass_for_slow_prefill(prompt, answer, rate):
    worker = machine("b", profile=load_profile("h200:llama-3.1-8b:1"))
    requests = generate("fixed", 8 * rate, rate, input_tokens=prompt, output_tokens=answer)
    timings = simulate(Setup([worker], targets=Targets(2.0, 0.1)), requests)
    assert share(timings, lambda timing: timing.ttft > 2.0) < 0.01


def test_each_workers_speeds_are_learned():
    """Always split, since over so slow a link `auto` would hardly hand any KV over."""
    slow_link = machine("d", profile=LLAMA, link_gbit_per_s=10)
    setup = Setup([machine("p1"), machine("p2", 3), slow_link], placement=Mode.SPLIT, token_error=0)
    world = Simulation(setup, steady(1.2, 120, prompt=2000), None, None)
    world.run()
    learned = {name: worker.learned() for name, worker in world.dispatcher.workers.items()}
    assert learned["p1"]["prefill_tokens_per_s"] == pytest.approx(10_000, rel=0.15)
    assert learned["p2"]["prefill_tokens_per_s"] == pytest.approx(3_333, rel=0.15)
    assert learned["d"]["step_seconds"] == pytest.approx(
        LLAMA.timer().seconds(0, 2, 4000, 4000), rel=0.1
    )
    # Transfers that overlap share the link, so it looks a little slower than it is.
    assert 0.4 < learned["d"]["link_tokens_per_s"] * LLAMA.kv_bytes_per_token / 1.25e9 < 1.1
    assert learned["p1"]["step_seconds"] is learned["d"]["prefill_tokens_per_s"] is None


def test_it_keeps_up_where_equal_shares_do_not():
    setup = Setup([machine("p1"), machine("p2", 4), machine("d")])
    requests = steady(8, 60)
    assert attainment(setup, requests, in_time) == 1
    assert attainment(replace(setup, policy="round-robin"), requests, in_time) < 0.6


@pytest.mark.parametrize("victim", ["p1", "d1"])
def test_a_worker_that_slows_to_a_third_loses_its_share_within_ten_seconds(victim):
    workers = [
        machine(name, slows_at=30 if name == victim else None, slowdown=3)
        for name in ("p1", "p2", "p3", "d1", "d2", "d3")
    ]
    timings = simulate(Setup(workers), steady(15, 50, output=100))

    def its_share(start, end):
        return share(
            [t for t in timings if start < t.due < end], lambda t: victim in (t.prefill, t.decode)
        )

    assert its_share(20, 30) > 0.27
    assert its_share(35, 45) < 0.17  # A seventh would match its speed.


@pytest.mark.parametrize(
    ("prompt", "blocks", "whole"),
    [
        pytest.param(20, (), True, id="short"),
        pytest.param(8200, tuple(range(16)), True, id="mostly-cached"),
        pytest.param(8200, (), False, id="long"),
    ],
)
def test_a_prompt_stays_on_its_decode_worker_when_that_is_sooner(prompt, blocks, whole):
    warm_up = [Request(at, 8200, 30, tuple(range(16)) * (at == 64)) for at in range(0, 66, 2)]
    setup = Setup(machines("p", "d"), token_error=0)
    *earlier, timing = simulate(setup, [*warm_up, Request(68, prompt, 30, blocks)])
    assert [t.prefill for t in earlier] == ["p"] * 33
    assert (timing.prefill, timing.decode) == ("d" if whole else "p", "d")


def test_workers_move_to_the_busy_phase_and_back():
    answers = {"prompt": 400, "output": 300}
    requests = steady(14, 40, 3000, 20) + steady(24, 40, start=40, **answers)
    requests += steady(14, 50, 3000, 20, start=80)
    timings = simulate(Setup(machines(*(f"b{n}" for n in range(6))), targets=TARGETS), requests)

    def decoders(start, end):
        counts = Counter(t.decode for t in timings if start < t.due < end and not t.error)
        return sum(count > counts.total() / 10 for count in counts.values())

    assert decoders(20, 38) == decoders(110, 128) == 1
    assert decoders(60, 78) >= 2
    assert share(timings[100:], in_time) > 0.95


def test_a_prompt_does_not_stall_answers_past_their_target():
    setup = Setup(machines("b1", "b2", "b3", "b4"), targets=Targets(5.0, 0.04))
    requests = generate("chat", 800, 10, input_tokens=2000, output_tokens=30)

    def smooth(timing):
        return (timing.tpot or 0) <= 0.04

    assert attainment(setup, requests, smooth) > 0.99
    assert attainment(replace(setup, policy="least-loaded"), requests, smooth) < 0.95


def test_kv_is_sent_to_the_nearer_worker():
    zones = {"p1": "a", "d1": "a", "p2": "b", "d2": "b"}
    workers = [machine(name, profile=LLAMA, topology={"zone": zones[name]}) for name in zones]
    setup = Setup(workers, crossing_gbit_per_s={"zone": 10})
    timings = simulate(setup, steady(3, 60, prompt=3000))
    assert share(timings, lambda t: zones[t.prefill] == zones[t.decode]) > 0.95


def test_handoffs_go_where_there_is_memory():
    small = machine("d1", profile=load_profile("h100:llama-3.1-70b:2"))
    large = machine("d2", 4)  # Slower, so only memory speaks for it.
    setup = Setup([machine("p", 0.02), small, large], placement=Mode.SPLIT, token_error=0)
    world = Simulation(setup, steady(2, 15, prompt=30_000, output=1500), None, None)
    assert max(timing.ttft for timing in world.run()) < 1
    assert world.workers["d1"].engine.preemptions == 0


def test_an_engines_limit_on_sequences_is_found():
    workers = [machine("p", 0.1), *machines("d1", "d2", "d3", max_running=40)]
    setup = Setup(workers, targets=TARGETS)
    assert attainment(setup, steady(50, 60, output=100), in_time) > 0.98


@pytest.mark.parametrize("kv_events", [False, True])
@pytest.mark.parametrize("workers", [4, 100])
def test_a_conversation_returns_to_its_cache(workers, kv_events):
    setup = Setup(machines(*(f"b{n}" for n in range(workers))), kv_events=kv_events)
    requests = generate("agentic", 300, workers / 4, input_tokens=250, output_tokens=30)
    later = [(r, t) for r, t in zip(requests, simulate(setup, requests), strict=True) if r.follows]
    reusable = sum(len(requests[request.follows].blocks) * 512 for request, _ in later)
    assert sum(timing.cached_tokens for _, timing in later) > 0.85 * reusable


def test_a_hot_prefix_is_spread():
    requests = steady(25, 20, prompt=9200, blocks=tuple(range(16)))
    timings = simulate(Setup(machines("p1", "p2", "p3", "p4", "d")), requests)[100:]
    assert max(Counter(timing.prefill for timing in timings).values()) < 0.4 * len(timings)
    assert share(timings, lambda timing: timing.cached_tokens == 8192) == 1


def overloaded(targets, requests=None, **options):
    setup = Setup(machines("p1", "p2", "d"), targets=targets, **options)
    world = Simulation(setup, requests or steady(40, 30), None, None)  # Each prefills 9.5 a second.
    return world, world.run()


def test_under_overload_it_refuses_before_any_prefill():
    world, timings = overloaded(TARGETS)
    refused = [timing for timing in timings if timing.error]
    assert {timing.error for timing in refused} == {"late"}
    assert max(timing.ended - timing.due for timing in refused) < 2
    assert sum(map(in_time, timings)) / 30 > 0.9 * 19
    computed = sum(node.engine.prompt_tokens for node in world.workers.values())
    assert computed == 1000 * (len(timings) - len(refused))


def test_it_is_the_longest_prompts_that_are_refused():
    _, timings = overloaded(TARGETS, steady(12, 30) + steady(3, 30, prompt=6000))
    refused = Counter(timing.input_tokens for timing in timings if timing.error)
    assert refused[6000] / 90 > max(0.1, 10 * refused[1000] / 360)
    assert refused[1000] / 360 < 0.05
    assert share(timings, in_time) > 0.9


def test_targets_alone_refuse_nothing():
    _, timings = overloaded(Targets(2.0, 0.04))
    assert {timing.error for timing in timings} == {""}


@pytest.mark.parametrize("targets", [Targets(), Targets(2.0, 0.04)])
def test_a_full_queue_or_a_long_wait_refuses_and_does_not_fill_the_engines(targets):
    _, timings = overloaded(targets, limits=Limits(queue_length=50, queue_seconds=2))
    assert {"queue_full", "queue_timeout"} & {timing.error for timing in timings}
    assert max(timing.ttft for timing in timings if not timing.error) < 5


@pytest.mark.parametrize("length", [1024, 5])
def test_urgent_requests_are_served_first(length):
    requests = steady(40, 30, priority=1) + steady(8, 30, start=1.01)
    _, timings = overloaded(TARGETS, requests, limits=Limits(queue_length=length))
    assert share(timings[1200:], in_time) > 0.99
    assert share(timings[:1200], in_time) < 0.5
    assert ("displaced" in {timing.error for timing in timings}) == (length == 5)


def start(dispatcher, number, now, tokens=1000, **fields):
    job = Job(number, "m", tokens, split_by=frozenset({"x"}), **fields)
    return dispatcher.handle(m.Arrived(job), now)


def serve(dispatcher, number, now):
    """One request from start to end, in 0.2 s."""
    [action] = start(dispatcher, number, now)
    if action.leg.phase is Phase.PREFILL:
        [action] = dispatcher.handle(m.Prefilled(action.leg), now + 0.09)
    dispatcher.handle(m.FirstToken(action.leg), now + 0.1)
    dispatcher.handle(m.Finished(action.leg, 11), now + 0.2)
    dispatcher.handle(m.Tick(), now + 0.2)
    return action


@pytest.mark.parametrize("gap", [0, 0.003])
def test_a_burst_is_spread_over_workers_that_do_not_answer(gap):
    dispatcher = fleet(["p1", "p2", "p3", "d"], Mode.SPLIT)
    serve(dispatcher, 0, 0.0)
    picks = [start(dispatcher, n, 1 + n * gap, tokens=10)[0].leg.worker for n in range(1, 31)]
    assert min(map(picks.count, ("p1", "p2", "p3"))) >= 8


@pytest.mark.parametrize("mode", [Mode.WHOLE, Mode.SPLIT])
def test_a_short_conversation_keeps_its_worker(mode):
    dispatcher = fleet(["b1", "b2", "b3"], mode)
    picks = set()
    for turn in range(1, 6):
        prefix_hashes = tuple((end, end) for end in range(10, 200 + 20 * turn, 10))
        [action] = start(dispatcher, turn, turn, prefix_hashes[-1][1], prefix_hashes=prefix_hashes)
        dispatcher.handle(m.ClientLeft(turn), turn)
        picks.add(action.leg.worker)
    assert len(picks) == 1


def test_equal_workers_take_turns():
    dispatcher = fleet(["b1", "b2", "b3"])
    picks = Counter(serve(dispatcher, number, number).leg.worker for number in range(30))
    assert set(picks.values()) == {10}


def test_a_choice_comes_with_its_candidates_and_times():
    dispatcher = fleet(["b1", "b2"])
    first, second = (serve(dispatcher, number, number) for number in range(2))
    third = serve(dispatcher, 2, 2)
    assert (first.placement.why, first.forecast.ttft) == (Why.WHOLE_PREFERRED, None)
    assert second.placement.why is third.placement.why is Why.SOONER_WHOLE
    assert (third.forecast.ttft, third.forecast.tpot) == pytest.approx((0.1, 0.01), rel=0.05)
    weighed = {(option.worker, option.phase) for option in third.forecast.options}
    assert weighed == {(name, phase) for name in ("b1", "b2") for phase in ("prefill", "decode")}


def test_answers_that_do_not_stream_are_spread_and_not_held_for_a_target():
    setup = Setup(machines("b1", "b2", "b3", "b4"), placement=Mode.WHOLE)
    requests = steady(20, 30, streamed=False)
    free, told = (simulate(replace(setup, targets=t), requests) for t in (Targets(), TARGETS))
    assert max(Counter(timing.decode for timing in told).values()) < 0.3 * len(requests)
    slowest = [max(timing.ended - timing.due for timing in each) for each in (free, told)]
    assert slowest[1] < 1.5 * slowest[0]
    assert {timing.error for timing in told} == {""}


@pytest.mark.parametrize("ticks", [False, True])
@pytest.mark.parametrize("policy", ["least-time", "least-loaded"], ids=["both-phases", "prefill"])
def test_a_burst_that_shares_a_long_prefix_has_it_copied(policy, ticks):
    dispatcher = fleet(["p1", "p2", "p3", "d"], decode_policy=policy)

    def first_leg(number, now):
        hashes = (*((end, end) for end in range(250, 3751, 250)), (-number, 3780))
        return start(dispatcher, number, now, 3780, prefix_hashes=hashes, streamed=False)[0].leg

    dispatcher.handle(m.Prefilled(first_leg(1, 0.0)), 0.2)
    dispatcher.handle(m.ClientLeft(1), 0.2)
    if ticks:
        dispatcher.handle(m.Tick(), 0.25)
    picks = [first_leg(number, 0.3).worker for number in range(2, 62)]
    # Beside another policy, speeds are compared only at a tick.
    assert set(picks[: 8 if ticks or policy == "least-time" else 2]) == {"p1"}
    assert set(picks) == {"p1", "p2", "p3"}  # Each copies it, which takes longer than p1's line.


def test_a_worker_whose_first_prompt_was_slow_is_tried_again():
    dispatcher = fleet(["p1", "p2", "d"])
    picks = []
    for number in range(4):
        [action] = start(dispatcher, number, 2 * number, streamed=False)
        dispatcher.handle(m.Prefilled(action.leg), 2 * number + (0.1 if number else 1.0))
        dispatcher.handle(m.ClientLeft(number), 2 * number + 1)
        dispatcher.handle(m.Tick(), 2 * number + 1)
        picks.append(action.leg.worker)
    assert picks == ["p1", "p2"] * 2


@pytest.mark.parametrize(
    ("side", "slow", "chosen"),
    [("prefill_policy", "p2", "prefill"), ("decode_policy", "d2", "decode")],
)
def test_beside_another_policy_it_still_goes_by_learned_speed(side, slow, chosen):
    workers = [machine(name, 4 if name == slow else 1) for name in ("p1", "p2", "d1", "d2")]
    setup = Setup(workers, policy="round-robin", **{side: "least-time"})
    timings = simulate(setup, steady(5, 40))[50:]
    assert share(timings, lambda timing: getattr(timing, chosen) == slow) < 0.25
