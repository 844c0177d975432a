"""Fleets whose capacity is known by arithmetic, and LoadGen's own arithmetic."""

import re
from dataclasses import replace

import pytest

from pdrouter.hardware.profile import Profile
from pdrouter.measure.client import mlperf
from pdrouter.measure.client.endpoint import Endpoint, connect
from pdrouter.measure.client.sender import Options, Outcome
from pdrouter.measure.results.mlperf_rules import queries_needed, server_tokens_per_s
from pdrouter.measure.results.schema import LatencyLimits
from pdrouter.measure.scenarios import simulation
from pdrouter.measure.scenarios.drivers import LIVE_LENGTHS, Simulated
from pdrouter.measure.scenarios.goodput import search
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.trial import at_concurrency, attempt
from pdrouter.measure.scenarios.watch import Watch
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.request import Request, Timing
from tests.measure.scripted import Scripted, text_of, whole_answer

LONG = [Request(0, 10, tokens) for tokens in (100, 400, 100, 1400)]  # 25 s at the mean.
SHORT = [Request(0, 10, 20)]
LOOSE = LatencyLimits(600_000, 10_000)


def fleet(seats=1024, least=200, **times):
    """At 50 ms a step, so each seat gives 20 tokens a second."""
    machine = Machine("a", Profile(1, step_ms=50, **times), max_running=seats)
    return Simulated(Setup([machine], policy="round-robin", noise=0), least, 3000)


def until_steady(scenario, requests, limits=LOOSE, **more):
    return RunSettings(scenario, requests, limits, until_steady=True, **more)


def test_under_a_rate_the_ramp_and_the_drain_are_not_counted():
    point = attempt(fleet(), until_steady(Scenario.SERVER, LONG), 4).point
    assert (point.steady, point.valid) == (True, True)
    assert point.tokens_per_s == pytest.approx(4 * 500, rel=0.05)
    assert point.output_tokens / point.seconds < 0.9 * point.tokens_per_s


@pytest.mark.parametrize("requests", [LONG, LONG[:1]], ids=["long", "short"])
def test_offline_and_a_closed_loop_find_the_same_capacity(requests):
    offline = attempt(fleet(64), until_steady(Scenario.OFFLINE, requests), None).point
    users = at_concurrency(fleet(), until_steady(Scenario.REPLAY, requests), 64).point
    assert (offline.steady, users.steady) == (True, True)
    assert (offline.tokens_per_s, users.tokens_per_s) == pytest.approx((1280, 1280), rel=0.02)
    assert offline.mlperf_tokens_per_s == offline.output_tokens / offline.seconds


def test_a_rate_of_sessions_is_reached_only_after_they_have_built_up():
    turns = [Request(30 * bool(n), 10, 20, follows=n - 1 if n else None) for n in range(5)]
    point = attempt(fleet(), until_steady(Scenario.REPLAY, turns), 2).point
    assert point.steady
    assert point.requests_per_s == pytest.approx(2, rel=0.03)
    short = attempt(fleet(), RunSettings(Scenario.REPLAY, turns, seconds=60), 2)
    assert (short.point.steady, "not steady" in short.warnings[0]) == (False, True)


@pytest.mark.parametrize(
    ("driver", "capacity"),
    [
        pytest.param(fleet(8), 8, id="for-a-seat"),
        pytest.param(fleet(decode_token_ms=5), 10, id="in-the-batch"),
    ],
)
@pytest.mark.parametrize(("load", "valid"), [(0.5, True), (1.2, False)])
@pytest.mark.parametrize("seconds", [None, 60])
def test_a_growing_queue_never_passes(driver, capacity, load, valid, seconds):
    settings = RunSettings(Scenario.SERVER, SHORT, LOOSE, seconds, until_steady=not seconds)
    point = attempt(driver, settings, load * capacity).point
    assert (point.valid, point.steady) == (valid, valid)
    assert any("still growing" in reason for reason in point.reasons) is not valid


@pytest.mark.parametrize(
    ("power", "limits", "valid"),
    [
        pytest.param(0.5, LOOSE, True, id="a-rising-load"),
        pytest.param(0.5, LatencyLimits(600_000, 100), False, id="that-breaks-a-limit"),
        pytest.param(0.5, LatencyLimits(), False, id="that-has-no-limit"),
        pytest.param(1.0, LOOSE, False, id="an-even-overload"),
    ],
)
def test_latency_may_rise_with_a_traces_load(power, limits, valid):
    trace = [Request(40 * (n / 440) ** power, 10, 20) for n in range(440)]
    trial = attempt(fleet(decode_token_ms=5), RunSettings(Scenario.REPLAY, trace, limits), None)
    assert (trial.point.valid, not trial.warnings) == (valid, valid)


def test_a_run_that_reaches_its_bound_says_that_it_was_not_steady():
    trial = attempt(replace(fleet(), most_requests=300), until_steady(Scenario.SERVER, LONG), 4)
    assert (trial.point.steady, trial.point.valid) == (False, True)
    assert trial.point.requests < 400
    assert "not steady" in trial.warnings[0]


@pytest.mark.parametrize("rate", [4, 6, 7, 12])
def test_giving_up_does_not_change_a_verdict(rate):
    settings = RunSettings(Scenario.SERVER, SHORT, LatencyLimits(1000), 60)
    full, short = (attempt(fleet(8), settings, rate, "", early).point for early in (False, True))
    assert full.valid is short.valid
    assert rate < 12 or short.requests < full.requests / 3


@pytest.mark.parametrize("peak", [0, 50, 95])
def test_a_search_plays_a_traces_peak_wherever_it_is(peak):
    """A request a second, and for 5 s of the 100 eight times as many: 135 in all."""
    times = sorted({*range(100), *(peak + n / 8 for n in range(40))})
    trace = [Request(at, 10, 20) for at in times]
    settings = until_steady(Scenario.REPLAY, trace, LatencyLimits(200), precision=0.1)
    driver = fleet(8, least=0)
    best, tried = search(lambda rate: attempt(driver, settings, rate, "", True), settings, 2)
    assert best.point.rate == pytest.approx(1.35, rel=0.15)
    assert len({point.rate for point in tried}) == len(tried)


def test_misses_in_a_cold_start_do_not_fail_a_simulated_trial():
    settings = until_steady(Scenario.SERVER, SHORT, LatencyLimits(1000))
    watch = Watch(settings, fleet().lengths, 10, gives_up=True)
    assert not any(watch.stop(0, Timing(n / 5, 9, 9, 0, 99, 99)) for n in range(50))
    assert watch.seconds == 75
    assert any(watch.stop(0, Timing(40, 9, 9, 0, 99, 99)) for _ in range(20))


def test_limits_out_of_reach_give_no_valid_trial():
    settings = until_steady(Scenario.SERVER, SHORT, LatencyLimits(tpot_ms=10))
    assert simulation.goodput(fleet().setup, settings).point.valid is False


@pytest.mark.parametrize(("queries", "late"), [(459, 0), (1000, 2), (6000, 42), (33_000, 288)])
def test_how_many_may_be_late(queries, late):
    assert queries_needed(late) <= queries < queries_needed(late + 1)


@pytest.mark.parametrize(("strict", "valid"), [(False, True), (True, False)])
def test_early_stopping_is_stricter_than_a_99th_percentile(strict, valid):
    class Driver:
        lengths = LIVE_LENGTHS

        def scenario(self, *_):
            waits = [2 if n % 150 == 0 else 0.1 for n in range(1000)]
            return Outcome([Timing(n, 9, 9, 0, n + w, n + 3) for n, w in enumerate(waits)])

    settings = RunSettings(Scenario.SERVER, SHORT, LatencyLimits(1000), 1000, strict=strict)
    point = attempt(Driver(), settings, 1).point
    assert (point.valid, point.mlperf_valid) == (valid, False)
    assert point.mlperf_requests_needed == queries_needed(7)


async def test_loadgen_agrees_on_the_score_and_on_the_count_that_it_needs(tmp_path):
    def script(path, body):
        return [1.3 * (len(text_of(body).split()) == 1), whole_answer(body)]

    requests = [Request(0, 1 if n < 3 else 9, 7) for n in range(900)]
    plan = mlperf.LoadGenSettings(1, rate=400, seconds=1.5, ttft_ms=1200)
    async with Scripted(script) as server, connect(Endpoint(server.url)) as client:
        timings = (await mlperf.run(client, requests, Options(), plan, tmp_path)).timings
    summary = (tmp_path / "mlperf_log_summary.txt").read_text()
    more = re.search(r"TTFT Early Stopping.*?at least (\d+) more", summary, re.DOTALL)[1]
    late = sum(timing.ttft > 1.2 for timing in timings)
    assert (late, len(timings) + int(more)) == (3, queries_needed(3))
    score = re.search(r"Completed tokens per second\s*: ([\d.]+)", summary)[1]
    assert server_tokens_per_s(timings) == pytest.approx(float(score), rel=0.1)
