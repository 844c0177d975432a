"""`plan` with prices."""

import json
from itertools import product
from operator import mul

import pytest
import yaml

from pdrouter.errors import UsageError
from tests.planner.test_command import run

# A prompt takes a slow worker 0.2 s, and a fast one half of that.
PROFILES = {"slow": 0.2, "fast": 0.1}
LIMITS = "--trace trace.csv --ttft-ms 1000 --tpot-ms 500"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A request a second, and 14 a second in the peak."""
    monkeypatch.chdir(tmp_path)
    for name, ms in PROFILES.items():
        profile = f"version: 3\nname: {name}\nstep_ms: 5\nprefill_token_ms: {ms}\n"
        (tmp_path / f"{name}.yaml").write_text(profile)
    times = [*range(20), *(20 + n / 14 for n in range(140)), *range(30, 50)]
    rows = (f"{at:.3f},1000,4" for at in times)
    (tmp_path / "trace.csv").write_text("\n".join(["time,in,out", *rows]))
    return tmp_path


@pytest.fixture
def result(capsys):
    def result(command, line):
        run(command, f"{line} --json")
        return json.loads(capsys.readouterr().out)

    return result


@pytest.fixture
def holds(result, folder):
    def holds(fleet):
        (folder / "tried.yaml").write_text(yaml.safe_dump(fleet))
        return result("simulate", "--config tried.yaml --trace trace.csv")["runs"][0]["point"][
            "valid"
        ]

    return holds


@pytest.mark.parametrize(
    ("stock", "prices", "kinds"),
    [
        ((9, 9), (1, 3), {"slow"}),
        ((9, 9), (1, 1.2), {"slow", "fast"}),
        ((2, 1), (1, 3), {"slow", "fast"}),
    ],
)
def test_the_plan_holds_the_peak_and_no_cheaper_whole_fleet_does(
    result, holds, stock, prices, kinds
):
    named = [",".join(map("{}.yaml={}".format, PROFILES, each)) for each in (stock, prices)]
    plan = result("plan", f"--workers {named[0]} --prices {named[1]} {LIMITS} --candidates 2")
    fleet, best = yaml.safe_load(plan["fleet_file"]), plan["best"]
    assert {pool["kind"] for pool in best["pools"]} == kinds
    assert holds(fleet)
    smaller = plan["sizing"]["smaller"]
    assert smaller
    assert not any(each["point"]["valid"] for each in smaller)
    for counts in product(*(range(count + 1) for count in stock)):
        cost = sum(map(mul, counts, prices))
        if best["dollars_per_hour"] - min(prices) <= cost < best["dollars_per_hour"]:
            pools = [
                {"name": name, "simulated": {"profile": f"{name}.yaml", "workers": count}}
                for name, count in zip(PROFILES, counts, strict=True)
                if count
            ]
            assert not holds(fleet | {"pools": pools, "placement": "whole"}), counts


def test_an_inventory_has_prices_too_and_the_page_shows_the_peak(folder, capsys):
    entry = {"profile": "fast.yaml", "count": 4, "dollars_per_hour": 2.5}
    (folder / "stock.yaml").write_text(yaml.safe_dump({"version": 1, "hardware": [entry]}))
    run("plan", f"--inventory stock.yaml {LIMITS} --out plan")
    shown, page = capsys.readouterr().out, (folder / "plan/plan.html").read_text()
    for words in ("for $5.00 an hour", "One worker fewer", "0:00:20"):
        assert words in shown
        assert words in page


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--prices fast.yaml=1 --workers fast.yaml=1 " + LIMITS, "or allow more hardware"),
        ("--prices fast.yaml=1 --workers fast.yaml=1", "needs the load to hold"),
        (
            "--prices fast.yaml=1 --workers fast.yaml=1,slow.yaml=1 --rate 1",
            "slow.yaml has no price",
        ),
        ("--prices h100=1 --gpus h200=1 --rate 1", "names 'h100', and the hardware is: h200"),
        ("--workers fast.yaml=1 --rate 1", "--rate needs --prices"),
        ("--prices h200=1 --rate 1 --duration 9", "Leave out --duration"),
    ],
)
def test_a_refusal_names_its_cause(line, cause):
    with pytest.raises(UsageError, match=cause):
        run("plan", line)
