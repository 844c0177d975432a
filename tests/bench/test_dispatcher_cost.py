from bench import dispatcher_cost
from tests.bench.support import linux_only, report_of


@linux_only
def test_a_small_run():
    report = report_of("dispatcher_cost", "--workers 2 --rounds 1 --size 0.02")
    figures = report["cases"]["2"]
    assert 0 < figures["linked_busy_dispatcher_us"] < figures["linked_busy_us"]
    assert "Every byte arrived." in dispatcher_cost.render(report)
