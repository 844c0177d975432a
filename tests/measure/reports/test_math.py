from random import Random

import pytest
from msgspec.structs import astuple, replace

from pdrouter.measure.results.schema import ArmResult, Cost, LatencyLimits
from pdrouter.measure.results.stats import ratio_of, student_t, summarize
from pdrouter.workloads.percentiles import in_milliseconds
from pdrouter.workloads.request import Timing
from tests.measure.reports.results import LIMITS, arm, point

GOOD = Timing(1, 1000, 11, first_token=1.5, ended=2, prefill="a", decode="a")
LATE = Timing(1, 1000, 11, first_token=3.5, ended=4, prefill="a", decode="b")
SLOW = Timing(1, 1000, 11, first_token=1.5, ended=3)
CUT = Timing(1, 1000, 5, first_token=1.1, ended=5, error="cut")


def test_percentiles_are_by_nearest_rank():
    times = in_milliseconds([None, *(n / 1000 for n in range(1000, 0, -1))])
    assert astuple(times) == (1, 500.5, 500, 900, 950, 990, 999, 1000)


def test_a_failure_takes_time_and_gives_no_tokens():
    got = summarize([GOOD, LATE, CUT], cost=Cost(watts=11, dollars_per_hour=2))
    assert (got.requests, got.failed, got.errors) == (3, 1, {"cut": 1})
    assert (got.seconds, got.output_tokens, got.tokens_per_s) == (4, 22, 5.5)
    assert (got.ttft_ms.min, got.tpot_ms.max, got.latency_ms.max) == (500, 50, 3000)
    assert (got.tokens_per_s_per_user, got.split_share, got.valid) == (20, 0.5, False)
    assert (got.tokens_per_joule, got.tokens_per_dollar) == (0.5, 9900)


@pytest.mark.parametrize(
    ("odd", "limits", "reason", "within"),
    [
        pytest.param([LATE], LIMITS, "", 0.99, id="one-in-100-may-be-late"),
        pytest.param([LATE] * 2, LIMITS, "p99 TTFT is 2,500.0 ms", 0.98, id="two-may-not"),
        pytest.param([LATE, SLOW], LIMITS, "", 0.98, id="each-limit-has-its-own-1%"),
        pytest.param([SLOW, CUT], LIMITS, "p99 TPOT", 0.98, id="a-failure-misses-both"),
        pytest.param([CUT] * 2, LIMITS, "failed", 0.98, id="too-many-failed"),
        pytest.param([LATE] * 2, LatencyLimits(2000, None, 500), "", 1, id="prompt-allowance"),
    ],
)
def test_validity(odd, limits, reason, within):
    got = summarize([GOOD] * (100 - len(odd)) + odd, limits=limits)
    assert (got.valid, got.within_limits) == (not reason, within)
    assert reason in "".join(got.reasons)


def test_no_requests_is_no_valid_run():
    got = summarize([], limits=LIMITS)
    assert (got.valid, got.tokens_per_s, got.ttft_ms.p50) == (False, 0, None)


@pytest.mark.parametrize(("freedom", "want"), [(1, 12.706), (2, 4.303), (10, 2.228), (120, 1.980)])
def test_student_t_matches_the_tables(freedom, want):
    assert student_t(freedom) == pytest.approx(want, rel=1e-3)


@pytest.mark.parametrize(
    ("together", "alone", "want"),
    [
        pytest.param([100, 110, 120], [[40, 40], [60, 60]], (1.1, 0.8516, 1.3484), id="t-interval"),
        pytest.param([105], [[40, 41], [59, 60]], (1.05, None, None), id="one-repeat"),
        pytest.param([90, 90], [[40, 40], [60, 60]], (0.9, 0.9, 0.9), id="no-spread"),
        pytest.param([90, 91], [[0, 0]], (None, None, None), id="nothing-alone"),
    ],
)
def test_ratio(together, alone, want):
    got = ratio_of("r", arm("t", [], *together), [arm("a", [], *speeds) for speeds in alone])
    assert (got.value, got.low, got.high) == pytest.approx(want, abs=1e-3)


def test_a_run_that_is_not_valid_scores_nothing():
    assert ArmResult(name="a", pools=[], runs=[point(tpot=1, limits=LIMITS)]).scores == [0]


def test_the_interval_holds_the_true_ratio_as_often_as_it_says():
    rng, base = Random(0), point()

    def noisy(mean):
        runs = [replace(base, tokens_per_s=rng.gauss(mean, mean / 20)) for _ in range(3)]
        return ArmResult(name="", pools=[], runs=runs)

    ratios = [ratio_of("", noisy(105), [noisy(30), noisy(70)]) for _ in range(300)]
    assert 0.92 <= sum(r.low <= 1.05 <= r.high for r in ratios) / len(ratios) <= 0.99
