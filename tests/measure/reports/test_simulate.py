import json
import shlex
from pathlib import Path

import pytest

from pdrouter.config import fleet_file
from pdrouter.simulate.fleet import build_fleet

PLAIN = """version: 1
pools:
  - {name: prefill-H100, role: prefill, workers: ["a.test:1"]}
  - {name: rest, role: decode, workers: ["b.test:1", "c.test:1"]}
"""
# One request at a time, of 100 ms: a queue whose capacity is 10 requests a second.
SERIAL = "version: 1\nprefill_token_ms: 1\n"
ONE_AT_A_TIME = """version: 1
pools:
  - name: a
    simulated: {profile: serial.yaml, workers: 1, max_running: 1, watts: 5, dollars_per_hour: 2}
"""
SHORT = "--input-tokens 100 --output-tokens 1 --requests 200"


@pytest.fixture
def simulate(pdrouter):
    Path("fleets").mkdir()
    Path("fleets/serial.yaml").write_text(SERIAL)

    def run(fleet, line, fail=False):
        Path("fleets/fleet.yaml").write_text(fleet)
        words = ["simulate", "--config", "fleets/fleet.yaml", "--json", *shlex.split(line)]
        shown = pdrouter(*words, fail=fail)
        return shown if fail else json.loads(shown)

    return run


def fleet_of(tmp_path, pools, **options):
    (tmp_path / "f.yaml").write_text(f"version: 1\npools: [{pools}]")
    return build_fleet(fleet_file.load(tmp_path / "f.yaml"), **options)


@pytest.mark.parametrize(
    ("name", "stated", "options", "profile", "assumed"),
    [
        ("h100", "profile: B200", {"profile": "h200"}, "b200:llama-3.1-8b:1", ""),
        ("h100", "", {"profile": "mi300x"}, "mi300x:llama-3.1-8b:1", "from --profile"),
        ("rack2-GB200s", "", {}, "gb200:llama-3.1-8b:1", "from the pool's name"),
        ("mi355", "", {}, "mi355x:llama-3.1-8b:1", "from the pool's name"),
        ("batch1000", "", {}, "h200:llama-3.1-8b:1", "the default"),
        ("a", "profile: h100", {"model": "llama-3.1-70b"}, "h100:llama-3.1-70b:2", ""),
        (
            "a",
            "profile: 'h200:gpt-oss-120b:2'",
            {"model": "deepseek-r1"},
            "h200:gpt-oss-120b:2",
            "keeps",
        ),
    ],
)
def test_which_profile_a_pool_gets(tmp_path, name, stated, options, profile, assumed):
    fleet = fleet_of(tmp_path, f"{{name: {name}, simulated: {{workers: 1, {stated}}}}}", **options)
    assert fleet.setup.machines[0].profile.name == profile
    assert [assumed in note for note in fleet.assumed] == [True] * bool(assumed)


def test_workers_keep_their_roles_and_labels_and_each_rank_is_one(tmp_path):
    fleet = fleet_of(
        tmp_path,
        """{name: h200, data_parallel_size: 2, simulated: {topology: {zone: a}},
            workers: ["a.test:1", {url: "b.test:1", role: decode, topology: {zone: b}}]},
           {name: b, workers: [{url: "c.test:1", name: own}],
            simulated: {profile: "h100:llama-3.1-8b:2", dollars_per_hour: 9}}""",
    )
    got = [
        (m.name, m.role, m.topology.get("zone"), m.link_gbit_per_s) for m in fleet.setup.machines
    ]
    assert got[1:] == [
        ("h200-1", "both", "a", 320),
        ("h200-2", "decode", "b", 320),
        ("h200-3", "decode", "b", 320),
        ("own", "both", None, 640),
    ]
    assert (fleet.watts, fleet.dollars_per_hour) == (6 * 700, None)


def test_a_plain_fleet_file_and_a_trace(simulate):
    Path("t.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,900,20\n1,900000,30\n")
    got = simulate(PLAIN, "--trace t.csv --policy Round_Robin,least-loaded --placement split,whole")
    assert (got["basis"], got["model"]) == ("simulated", "llama-3.1-8b")
    assert [(r["policy"], r["point"]["split_share"]) for r in got["runs"]] == [
        (policy, share) for policy in ("round-robin", "least-loaded") for share in (1, 0)
    ]
    assert {run["point"]["output_tokens"] for run in got["runs"]} == {50}
    assert got["runs"][0]["pools"][0] == {"name": "prefill-H100", "prefill": 1, "decode": 0}
    said = ("runs h100", "the default", "profile h100", "profile h200", "--time-unit", "were cut")
    for note, words in zip(got["notes"], said, strict=True):
        assert words in note


@pytest.mark.parametrize(("other", "split"), [("fp8_e4m3fn", 1), ("fp8_e4m3fnuz", 0)])
def test_pools_pair_only_if_their_declared_kv_fits(simulate, other, split):
    fleet = PLAIN.replace("role: prefill", "role: prefill, kv: {dtype: fp8_e4m3fn}")
    fleet = fleet.replace("role: decode", f"role: decode, kv: {{dtype: {other}}}")
    [run] = simulate(fleet, "--requests 1 --placement split")["runs"]
    assert run["point"]["split_share"] == split


def test_the_seed_decides(simulate):
    line = "--workload agentic --requests 40 --gateways 2 --seed "
    assert simulate(PLAIN, line + "1") == simulate(PLAIN, line + "1")
    assert simulate(PLAIN, line + "1")["runs"] != simulate(PLAIN, line + "2")["runs"]


def test_a_slow_crossing_delays_the_first_token(simulate):
    fleet = PLAIN.replace("role: prefill", "role: prefill, simulated: {topology: {zone: far}}")
    line = "--input-tokens 1000 --requests 1 --placement split "
    near, far = (simulate(fleet, line + more)["runs"][0] for more in ("", "--crossing zone=1"))
    delay = far["point"]["ttft_ms"]["max"] - near["point"]["ttft_ms"]["max"]
    assert delay == pytest.approx(1000 * 65_536 * 8 / 1e6, rel=0.05)


def test_a_closed_loop_finds_the_capacity(simulate):
    alone, queued = simulate(ONE_AT_A_TIME, f"{SHORT} --concurrency 4,1")["points"]
    assert (alone["tokens_per_s"], queued["tokens_per_s"]) == pytest.approx((10, 10), rel=0.03)
    assert queued["ttft_ms"]["mean"] == pytest.approx(400, rel=0.03)
    assert (alone["tokens_per_joule"], alone["tokens_per_dollar"]) == pytest.approx((2, 18e3), 0.03)


@pytest.mark.parametrize(
    ("flag", "count", "share"), [("", 40, 0.9), ("--requests 8 --length-ratio 1", 8, 1)]
)
def test_count_all_includes_the_opening_burst(simulate, flag, count, share):
    line = f"--input-tokens 100 --output-tokens 1 --concurrency 4 --count-all {flag}"
    [point] = simulate(ONE_AT_A_TIME, line)["points"]
    waits = [100, 200, 300] + [400] * (count - 3)
    assert point["requests"] == count
    assert point["ttft_ms"]["mean"] == pytest.approx(share * sum(waits) / count, rel=0.04)


def test_goodput_is_where_the_limits_break(simulate):
    line = f"{SHORT} --ttft-seconds 0.5 --duration 60"
    [best] = simulate(ONE_AT_A_TIME, f"{line} --goodput")["runs"]
    assert 4 < best["goodput_per_s"] < 10
    assert best["point"]["within_limits"] >= 0.99
    [over] = simulate(ONE_AT_A_TIME, f"{line} --rate {best['goodput_per_s'] * 1.2}")["runs"]
    assert over["point"]["valid"] is False


def test_limits_that_an_idle_fleet_misses_give_no_goodput(simulate):
    line = "--input-tokens 100 --output-tokens 1 --requests 9 --ttft-seconds 0.01 --goodput"
    assert simulate(ONE_AT_A_TIME, line)["runs"][0]["goodput_per_s"] == 0


def test_a_search_too_short_for_its_sessions_says_so(simulate):
    line = "--workload agentic --input-tokens 200 --requests 100 --ttft-seconds 2"
    line += " --goodput --duration 1"
    assert "longer --duration" in simulate(PLAIN, line)["warnings"][-1]


@pytest.mark.parametrize(
    ("fleet", "line", "cause"),
    [
        ("version: 1", "", "no pools"),
        ("version: 1\npools: [{name: a}]", "", "pool 'a' has no workers"),
        (ONE_AT_A_TIME.replace("workers: 1", "workers: 5000"), "", "line 4"),
        (ONE_AT_A_TIME.replace("serial", "lost"), "", "pool 'a': cannot read the profile"),
        (
            PLAIN.replace("role: decode", "simulated: {profile: 'h200:gpt-oss-120b'}"),
            "",
            "one model",
        ),
        (PLAIN, "--model nothing", "llama-3.1-8b"),
        (PLAIN, "--policy best", "unknown policy 'best'"),
        (PLAIN, "--placement both", "auto, split, whole"),
        (PLAIN, "--rate 0.0001", "over a week"),
        (PLAIN, "--goodput", "needs --ttft-seconds"),
        (PLAIN, "--concurrency 2 --rate 1", "Leave out"),
        (PLAIN, "--concurrency 2 --placement split,whole", "one policy and one placement"),
        (PLAIN, "--crossing zone=1", "no worker's `topology`"),
        (PLAIN, "--requests 1 --duration 5", "needs a --rate"),
        (PLAIN, "--rate 100000 --duration 100000", "at most 2,000,000 requests"),
        (PLAIN, "--duration 1000000", "at most 2,000,000 requests"),
    ],
)
def test_refusals(simulate, fleet, line, cause):
    assert cause in simulate(fleet, line, fail=True)


def test_tenants_get_their_weights_limits_and_targets(simulate, pdrouter):
    """Two ask for twice what the worker serves, and a third for more than its limit."""
    tenants = """targets: {ttft_seconds: 1}
tenants:
  - {name: heavy, keys: [a], weight: 3}
  - {name: light, keys: [b], targets: {ttft_seconds: 600}}
  - {name: capped, keys: [c], limits: {requests_per_minute: 2}}
"""
    rows = [f"{n},1000,1,{name}" for n in range(40) for name in ("heavy", "light")]
    rows += [f"{n},10,1,{name}" for n in range(5) for name in ("capped", "")]
    Path("trace.csv").write_text("\n".join(["t,in,out,tenant", *rows]))
    (run,) = simulate(ONE_AT_A_TIME + tenants, "--trace trace.csv --out out")["runs"]
    found = {each["name"]: each for each in run["tenants"]}
    assert found.keys() == {"heavy", "light", "capped", "default"}
    assert found["heavy"]["ttft_ms"]["p50"] < found["light"]["ttft_ms"]["p50"] / 2
    assert found["heavy"]["within_limits"] < 0.5 < found["light"]["within_limits"]
    assert found["capped"]["errors"] == {"rate_limited": 3}
    assert found["heavy"]["gpu_seconds"] == pytest.approx(40, rel=0.25)
    assert sum(each["gpu_share"] for each in found.values()) == pytest.approx(1)
    assert "In its limits" in pdrouter("bench", "report", "out")


def test_flex_requests_are_held_to_no_limit(simulate):
    rows = [*(f"{n},100,1," for n in range(30)), *["10,100,1,flex"] * 100]
    Path("trace.csv").write_text("\n".join(["t,in,out,service_tier", *rows]))
    point = simulate(ONE_AT_A_TIME, "--trace trace.csv --ttft-seconds 5")["runs"][0]["point"]
    assert (point["requests"], point["counted"], point["valid"]) == (130, 30, True)
