from random import Random

import pytest
from msgspec.structs import replace

from pdrouter.measure.reports import comparison, content, page, text
from pdrouter.measure.reports.advice import Grounds
from pdrouter.measure.results.schema import Accuracy, Basis, ProfileRecord, VsSum
from pdrouter.measure.results.stats import ratio_of
from pdrouter.planner import report
from tests.measure.reports.results import LIMITS, arm, plan, results

NOT_SHOWN = "A gain from mixing a and b is not shown"


def profiles(error):
    return [ProfileRecord(pool, pool, "fitted", error and error / 3, error) for pool in "ab"]


def vs_sum(*speeds, basis=Basis.LIVE, changed=None, **more):
    """Apart, the pools serve 1,000. `changed` is laid over the runs of one of them."""
    alone = [arm(pool, [pool], *[500] * len(speeds)) for pool in "ab"]
    alone[0] = replace(alone[0], runs=[replace(run, **changed or {}) for run in alone[0].runs])
    together = arm("together", ["a", "b"], *speeds)
    ratios = [ratio_of("headline", together, alone)]
    return VsSum(basis=basis, limits=LIMITS, arms=[*alone, together], ratios=ratios, **more)


def simulated(speed, error):
    return vs_sum(speed, speed, basis=Basis.SIMULATED, profiles=profiles(error))


@pytest.mark.parametrize(
    ("result", "advice", "figure"),
    [
        (vs_sum(1090, 1100, 1110), "Run a and b as one", "(range 107% to 113%; measured)"),
        (vs_sum(890, 900, 910), "Keep a and b apart", "90% of what they serve apart (range 87%"),
        (vs_sum(1000, 1100, 1200), NOT_SHOWN, "range 85% to 135%"),
        (vs_sum(1003, 1003), NOT_SHOWN, "range 100% to 101%"),
        (vs_sum(1030, 1030, precision=0.05), NOT_SHOWN, "range 97% to 109%"),
        (vs_sum(1500), NOT_SHOWN, "one run does not show the spread"),
        (vs_sum(1500, 1500, changed={"steady": False}), NOT_SHOWN, "not every run was steady"),
        (vs_sum(1500, 1500, format=1), NOT_SHOWN, "counted the old way"),
        (vs_sum(900, 900, changed={"valid": False}), "Run a and b as one", "180%"),
        (vs_sum(900, 900, changed={"valid": False, "failed": 1}), NOT_SHOWN, "a pool failed"),
        (vs_sum(1500, 1500, accuracy=[Accuracy("b", "a", 8, 0, False)]), NOT_SHOWN, "pool failed"),
        (simulated(1100, 0.05), "Run a and b as one", "(range 106% to 114%; simulated)"),
        (simulated(1100, 0.2), NOT_SHOWN, "(range 94% to 126%; simulated)"),
        (simulated(1100, None), "If the profiles are right, run", "110%"),
        (plan("a", 4200, None), NOT_SHOWN, "4,200 tokens a second (range 3,990 to 4,410; simul"),
        (plan("a", 5000, None), "Run a and b as one", "125% of what they serve apart (range 118"),
        (plan("a", 3000, None), "Keep a and b apart", "75%"),
        (plan(multiple=0.999), "Add hardware", "0.99 times"),
        (plan(multiple=1.03), "Leave room for more hardware", "1.03 times"),
        (plan(multiple=1.5), "This hardware holds your trace", "1.50 times"),
        (replace(plan(multiple=None), alone=[]), "Deploy 16 plain and b", "4,200 tokens a second"),
        (vs_sum(0, 0), "Do not decide", "no run of the pools together was valid"),
    ],
)
def test_a_report_opens_with_advice_that_its_range_supports(result, advice, figure):
    describe = content.describe if isinstance(result, VsSum) else report.describe
    opening = " ".join(text.render(describe(result)).split("\n\n")[0].split())
    assert opening.startswith(advice)
    assert figure in opening


@pytest.mark.parametrize("limiting", "ab")
def test_the_range_holds_the_truth_whichever_pool_limits_the_fleet(limiting):
    rng, alone = Random(0), {"a": 300, "b": 700}
    low, high = Grounds(Basis.SIMULATED, [], 1, None, profiles(0.2)).span_of_ratio(1, None, alone)
    inside = 0
    for _ in range(1000):
        truth = {pool: rng.gauss(1, 0.2 / 1.96) for pool in alone}
        inside += low <= 1000 * truth[limiting] / sum(truth[p] * alone[p] for p in alone) <= high
    assert inside >= 935


def spoiled(result):
    """Its last point is by far the fastest, and is not valid."""
    figures = ("tokens_per_s", "tokens_per_s_per_user", "mlperf_tokens_per_s", "tokens_per_joule")

    def spoil(point):
        return replace(point, valid=False, reasons=["too late"], **dict.fromkeys(figures, 777_777))

    match result.__struct_config__.tag:
        case "run":
            return replace(result, point=spoil(result.point), trials=[spoil(result.point)])
        case "sweep":
            return replace(result, points=[*result.points[:-1], spoil(result.points[-1])])
        case "simulation":
            return replace(result, runs=[replace(r, point=spoil(r.point)) for r in result.runs])
    *alone, last = result.arms
    last = replace(last, runs=[*last.runs[:-1], spoil(last.runs[-1])])
    return replace(result, arms=[*alone, last], ratios=[ratio_of("r", last, alone)])


@pytest.mark.parametrize("kind", results())
def test_the_speed_of_a_point_that_is_not_valid_is_never_shown(kind):
    result = spoiled(results()[kind])
    for described in (content.describe(result), comparison.describe(result, result, ("a", "b"))):
        for shown in (text.render(described), page.render(described)):
            assert "777,777" not in shown
            assert "778,000" not in shown


def test_a_sweep_is_headed_by_its_best_valid_point():
    findings = content.describe(spoiled(results()["sweep"])).findings
    assert findings[0].endswith("at a concurrency of 8.")
    assert findings[1] == "Not valid at 64: too late."


def test_a_run_s_rates_are_said_to_be_over_its_window():
    run = results()["run"]
    run = replace(run, point=replace(run.point, valid=True, seconds=70.0, window_seconds=48.0))
    assert content.describe(run).findings[0].endswith("over 48.0 s.")


def test_with_no_valid_run_nothing_is_said_to_be_counted():
    result = vs_sum(900)
    arms = [replace(a, runs=[replace(a.runs[0], valid=False)]) for a in result.arms]
    result = replace(result, arms=arms, ratios=[ratio_of("r", arms[-1], arms[:-1])])
    assert content.describe(result).answer.grounds.endswith("none was valid.")


def test_mlperf_s_figure_and_verdict_stand_beside_ours():
    result = vs_sum(1100, 1100, changed={"mlperf_tokens_per_s": 321.0, "mlperf_valid": False})
    lines = [line.split() for line in text.render(content.describe(result)).splitlines()]
    assert ["a", "not", "valid", "500.0", "321.0"] in lines
