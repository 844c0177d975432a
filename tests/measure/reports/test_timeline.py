import csv
import json
from pathlib import Path

import pytest

from pdrouter.measure.results.schema import LatencyLimits
from pdrouter.measure.results.timeline import timeline_of
from pdrouter.workloads.request import Timing
from tests.measure.reports.test_simulate import SERIAL


@pytest.mark.parametrize(
    ("span", "count", "length", "intervals"),
    [
        (0, 5, 1, 1),
        (3599, 9000, 120, 30),
        (3601, 9000, 120, 30),
        (600, 50, 300, 2),
        (604_800, 999, 21_600, 28),
    ],
)
def test_intervals_are_round_and_hold_every_request(span, count, length, intervals):
    times = [span * n / (count - 1) for n in range(count)]
    timeline = timeline_of([Timing(at, 1, 1, 0, at, at) for at in times], LatencyLimits())
    assert [it.start for it in timeline] == [length * n for n in range(intervals)]
    assert sum(it.requests for it in timeline) == count


def test_a_replay_tells_when_it_missed_in_every_form(pdrouter):
    """The worker serves 10 a second, and from 60 to 80 s it gets 12."""
    times = [*range(60), *(60 + n / 12 for n in range(240)), *range(80, 300)]
    Path("trace.csv").write_text("\n".join(["t,in,out", *(f"{at:.3f},100,1" for at in times)]))
    Path("serial.yaml").write_text(SERIAL)
    pool = "{name: a, simulated: {profile: serial.yaml, workers: 1, max_running: 1}}"
    Path("fleet.yaml").write_text(f"version: 1\npools: [{pool}]\ntargets: {{ttft_seconds: 1}}")
    shown = pdrouter(*"simulate --config fleet.yaml --trace trace.csv --out out".split())  # noqa: SIM905
    page = Path("out/report.html").read_text()
    for form in (shown, page, pdrouter("bench", "report", "out")):
        assert "missed the limits from 0:01:00 to 0:01:" in form
        assert "0:04:50" in form
    assert page.count("<polyline") == 4  # One token has no TPOT.
    timeline = json.loads(Path("out/result.json").read_text())["runs"][0]["point"]["timeline"]
    assert [it["requests"] for it in timeline[5:9]] == [10, 120, 120, 10]
    assert {it["within_limits"] for it in timeline[:6] + timeline[9:]} == {1}
    assert timeline[7]["ttft_p99_ms"] > 1000 > timeline[5]["ttft_p99_ms"]
    (row,) = csv.DictReader(Path("out/result.csv").read_text().splitlines())
    assert row["requests"] == "520"
