import asyncio
import json
import shlex
import signal
import subprocess

import psutil
import pytest
from msgspec.structs import replace

from pdrouter.cli.main import build_parser
from pdrouter.errors import UsageError
from pdrouter.measure.results.schema import ArmResult
from pdrouter.measure.results.stats import summarize
from pdrouter.measure.vs_sum import fleets
from pdrouter.measure.vs_sum.accuracy import agreement
from pdrouter.measure.vs_sum.arms import Member, derive
from pdrouter.measure.vs_sum.experiment import ratios
from pdrouter.net import free_port
from pdrouter.routing.types import Role
from tests.measure.scripted import Scripted
from tests.support.processes import PDROUTER, Server, wait_until

SMALL = "--requests 8 --input-tokens 40 --output-tokens 4 --accuracy-prompts 2"


def bench(line):
    args = build_parser("bench").parse_args(["bench", *shlex.split(line)])
    return args.run(args)


def result_of(capsys, line, status=0):
    assert bench(f"{line} --json") == status
    return json.loads(capsys.readouterr().out)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def url():
    with Server("worker", "--emulate=instant") as worker:
        yield worker.url


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        pytest.param(
            [Member("a", Role.DECODE), *[Member("b", Role.PREFILL)] * 4],
            {
                "a/whole": "1 a",
                "b/whole": "4 b",
                "b/split-1p3d": "1 b prefill + 3 b decode",
                "b/split-2p2d": "2 b prefill + 2 b decode",
                "b/auto": "4 b",
                "together/split": "1 a decode + 4 b prefill",
                "together/split-a-prefills": "1 a prefill + 4 b decode",
                "together/whole": "1 a + 4 b",
                "together/auto": "1 a + 4 b",
            },
            id="roles-are-kept-together",
        ),
        pytest.param(
            [Member("a", Role.BOTH), Member("a", Role.BOTH, True), Member("b", Role.BOTH)],
            {
                "a/whole": "1 a",
                "a/split": "1 a prefill + 1 a decode",
                "b/whole": "1 b",
                "together/split": "1 a prefill + 1 b decode",
                "together/split-b-prefills": "1 a decode + 1 b prefill",
                "together/whole": "1 a + 1 b",
                "together/auto": "1 a + 1 b",
            },
            id="a-second-process-only-splits-alone",
        ),
        pytest.param(
            [Member("a", Role.PREFILL), *[Member("a", Role.DECODE)] * 3, Member("b", Role.PREFILL)],
            {
                "a/whole": "4 a",
                "a/split": "1 a prefill + 3 a decode",
                "a/split-2p2d": "2 a prefill + 2 a decode",
                "a/auto": "4 a",
                "b/whole": "1 b",
                "together/split": "1 a prefill + 3 a decode + 1 b prefill",
                "together/split-a-prefills": "4 a prefill + 1 b decode",
                "together/split-b-prefills": "4 a decode + 1 b prefill",
                "together/whole": "4 a + 1 b",
                "together/auto": "4 a + 1 b",
            },
            id="a-pool-with-both-roles",
        ),
    ],
)
def test_the_arms_of_a_fleet(members, expected):
    arms = derive(members, lambda roles, mode: "", [0.25, 0.5])
    assert {arm.name: arm.layout for arm in arms} == expected


@pytest.mark.parametrize(("dtype", "splits"), [("fp8_e4m3fn", 2), ("fp8_e4m3fnuz", 0)])
def test_pools_split_together_only_if_their_kv_fits(dtype, splits, tmp_path):
    pools = [
        {"name": name, "kv": {"dtype": kind}, "simulated": {"profile": "h200", "workers": 1}}
        for name, kind in (("a", "fp8_e4m3fn"), ("b", dtype))
    ]
    (path := tmp_path / "fleet.yaml").write_text(json.dumps({"version": 1, "pools": pools}))
    arms = fleets.simulated(path, 1, None, [0.5]).arms
    assert sum(arm.name.startswith("together/split") for arm in arms) == splits


def test_the_headline_is_against_the_best_placement_alone():
    speeds = {
        "a/whole": 10,
        "a/split": 6,
        "b/whole": 5,
        "b/split": 10,
        "a+b/split": 24,
        "a+b/whole": 18,
    }
    arms = [
        ArmResult(
            name=name,
            pools=name.split("/")[0].split("+"),
            placement=name.split("/")[1],
            runs=[replace(summarize([]), tokens_per_s=speed)],
        )
        for name, speed in speeds.items()
    ]
    assert [(ratio.together, ratio.alone, ratio.value) for ratio in ratios(arms)] == [
        ("a+b/split", ["a/whole", "b/split"], 1.2),
        ("a+b/whole", ["a/whole", "b/split"], 0.9),
        ("a+b/split", ["a/split", "b/split"], 1.5),
    ]


@pytest.mark.parametrize(
    ("answers", "share"),
    [(["abcd", ""], 1), (["abXd", ""], 0.75), (["ab", "x"], 0.25), ([None, None], 0)],
)
def test_agreement(answers, share):
    assert agreement(["abcd", ""], answers) == share


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("vs-sum --simulate h200", "two pools"),
        ("vs-sum --emulate h200 nonsense", "nonsense"),
        ("vs-sum --arm a/whole http://127.0.0.1:1", "one together/"),
        ("vs-sum --arm a http://127.0.0.1:1", "POOL/PLACEMENT"),
        ("vs-sum --emulate h200 h100 --set-up c/* true", "no arm matches"),
        ("vs-sum --emulate h200 h100 --scenario server", "needs limits"),
        ("run --url 127.0.0.1:1 --scenario offline --rate 3", "Leave out --rate"),
        ("run --url 127.0.0.1:1 --scenario interactive --rate 3", "needs limits"),
        ("sweep --url 127.0.0.1:1 --concurrency 1,0", "'0' is not"),
        ("run --url 127.0.0.1:1 --rate 0.001", "under one request"),
        ("sweep --url ftp://127.0.0.1", "not an endpoint's URL"),
    ],
)
def test_bad_flags(line, message):
    with pytest.raises(UsageError, match=message):
        bench(line)


def test_only_mlperf_scenarios_need_loadgen(url, capsys, monkeypatch):
    monkeypatch.setattr("pdrouter.measure.client.mlperf.find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"\[bench\]"):
        bench(f"run --url {url}")
    sizes = "--input-tokens 700 --output-tokens 5"
    swept = result_of(capsys, f"sweep --url {url} --concurrency 1,8 {sizes} --duration 0.2")
    assert swept["basis"] == "emulated"
    assert [(point["concurrency"], point["failed"]) for point in swept["points"]] == [
        (1, 0),
        (8, 0),
    ]
    for point in swept["points"]:
        assert (point["input_tokens"], point["cached_tokens"]) == (700 * point["requests"], 0)


def test_a_replay_finds_shared_blocks_in_the_cache_but_not_an_earlier_run(url, capsys, tmp_path):
    trace = tmp_path / "trace.jsonl"
    row = {"input_length": 1100, "output_length": 3}
    rows = [row | {"timestamp": at, "hash_ids": [1, 2, at + 3]} for at in (0, 300)]
    trace.write_text("\n".join(map(json.dumps, rows)))
    for _ in range(2):
        result = result_of(capsys, f"run --url {url} --trace {trace} --max-inflight 1")
        assert (result["scenario"], result["point"]["cached_tokens"]) == ("replay", 1024)


def test_an_own_prompt_that_comes_again_is_not_cached(url, capsys, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("a secret " * 100)
    line = f"sweep --url {url} --prompts {prompts} --requests 3 --concurrency 1 --out {tmp_path}/o"
    [point] = result_of(capsys, line)["points"]
    assert (point["requests"], point["cached_tokens"]) == (3, 0)
    assert not any("secret" in path.read_text() for path in (tmp_path / "o").iterdir())


def test_a_run_over_its_limit_exits_with_1(url, capsys):
    line = f"run --url {url} --rate 50 --duration 0.2 --preset llama2-70b --output-tokens 4"
    result = result_of(capsys, f"{line} --scenario interactive --ttft-ms 0.001", status=1)
    assert (result["limits"]["ttft_ms"], result["limits"]["tpot_ms"]) == (0.001, 40)
    assert "p99 TTFT" in result["point"]["reasons"][0]


def test_a_simulated_search_shows_that_like_pools_add_up(capsys):
    """The limit is dozens of prefills long. Under a tight one, a shared queue gains by itself."""
    flags = "--workers 1 --ttft-ms 5000 --duration 60 --repeats 2 --precision 0.1 --output-tokens 8"
    flags += " --input-tokens 6000 --requests 500"
    result = result_of(capsys, f"vs-sum --simulate h200 h200 {flags}")
    headline = result["ratios"][0]
    assert result["basis"] == "simulated"
    assert 0.75 < headline["value"] < 1.3
    assert headline["low"] <= headline["value"] <= headline["high"]
    assert all(run["valid"] for arm in result["arms"] for run in arm["runs"])


def test_vs_sum_on_a_plan_s_fleet_file_gives_the_plan_s_answer(capsys, tmp_path):
    load = "--input-tokens 2000 --output-tokens 16 --duration 12 --requests 500"
    line = (
        f"plan --gpus h200=2,b200=2 --model llama-3.1-70b {load} --jobs 1 --json --out {tmp_path}"
    )
    args = build_parser("plan").parse_args([*line.split(), "--tpot-ms=60"])
    assert args.run(args) == 0
    plan = json.loads(capsys.readouterr().out)
    result = result_of(
        capsys, f"vs-sum --simulate --config {tmp_path}/fleet.yaml {load} --repeats 1"
    )
    assert (result["scenario"], result["limits"]["tpot_ms"]) == ("server", 60)
    assert [profile["pool"] for profile in result["profiles"]] == ["h200", "b200"]
    assert result["ratios"][0]["value"] == pytest.approx(plan["ratio_to_sum"], abs=0.05)


def test_emulated_pools_run_every_arm_and_leave_nothing(capsys):
    before = set(psutil.Process().children())
    line = f"vs-sum --emulate instant instant --workers 1 --repeats 1 {SMALL}"
    result = result_of(capsys, line)
    shares = {arm["name"]: arm["runs"][0]["split_share"] for arm in result["arms"]}
    assert result["basis"] == "emulated"
    assert (shares["instant-a/whole"], shares["together/split"]) == (0, 1)
    assert [check["agreement"] for check in result["accuracy"]] == [1] * 5
    assert set(psutil.Process().children()) == before


def test_a_sweep_of_a_gateway_that_has_just_started_is_all_split(capsys):
    with Server("up", "--emulate=instant", "--placement=split", ready_path="/ready") as gateway:
        result = result_of(capsys, f"sweep --url {gateway.url} --concurrency 1 --requests 4")
    assert result["points"][0]["split_share"] == 1


def test_a_fleet_with_a_worker_down_is_refused(url, closed_url, tmp_path, monkeypatch):
    monkeypatch.setattr("pdrouter.measure.vs_sum.arm_run.READY_SECONDS", 0.5)
    fleet = tmp_path / "fleet.yaml"
    pools = f"[{{name: a, workers: [{closed_url}]}}, {{name: b, workers: [{url}]}}]"
    fleet.write_text(f"version: 1\npools: {pools}")
    before = set(psutil.Process().children())
    with pytest.raises(UsageError, match="a/whole: the fleet is not ready"):
        bench(f"vs-sum --config {fleet}")
    assert set(psutil.Process().children()) == before


async def test_an_arm_with_other_answers_does_not_count(url):
    async with Scripted() as other:
        arms = f"--arm a/whole {url} --arm b/whole {url} --arm together/split {other.url}"
        line = f"bench vs-sum {arms} --repeats 1 {SMALL} --json"
        child = await asyncio.create_subprocess_exec(
            *PDROUTER, *line.split(), stdout=subprocess.PIPE
        )
        result = json.loads((await child.communicate())[0])
    assert child.returncode == 1
    assert [check["passed"] for check in result["accuracy"]] == [True, False]
    assert result["ratios"][0]["value"] == 0


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_an_interrupted_command_leaves_nothing_and_resumes(ending, url, tmp_path, capsys):
    fleet, log, go = tmp_path / "fleet.yaml", tmp_path / "log", tmp_path / "go"
    fleet.write_text(f"version: 1\npools: [{{name: all, workers: [{url}]}}]")
    wait = f"test -e {go} || {{ sleep 600 & echo waiting >> {log}; sleep 600; }}"
    line = (
        f"vs-sum --arm a/whole {url} --arm b/whole {url} --arm together/whole {fleet} {SMALL} "
        f"--set-up '*' 'echo up $PDROUTER_POOL >> {log}' --set-up 'together/*' '{wait}' "
        f"--take-down '*' 'echo down $PDROUTER_POOL >> {log}' --repeats 1 --out {tmp_path}/out"
    )
    with subprocess.Popen([*PDROUTER, "bench", *shlex.split(line)]) as first:
        try:
            wait_until(lambda: log.exists() and "waiting" in log.read_text(), 60)
            children = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.send_signal(ending)
    wait_until(lambda: all(map(is_gone, children)))
    done = ["up a", "down a", "up b", "down b", "up together", "waiting"]
    assert log.read_text().splitlines() == done + ["down together"] * (ending == signal.SIGTERM)
    if ending == signal.SIGKILL:
        go.touch()
        log.unlink()
        assert result_of(capsys, line)["ratios"][0]["value"] > 0
        assert log.read_text().splitlines() == ["up together", "down together"]
        assert not list((tmp_path / "out").glob("progress-*"))


def test_a_server_that_a_set_up_starts_is_waited_for_and_ended(url, capsys):
    port = free_port()
    start = shlex.quote(f"{shlex.join(PDROUTER)} worker --emulate=instant --port={port} &")
    arms = f"--arm a/whole {url} --arm b/whole {url} --arm together/whole 127.0.0.1:{port}"
    result_of(capsys, f"vs-sum {arms} --set-up together/whole {start} --repeats 1 {SMALL}")
    assert all(
        each.laddr.port != port for each in psutil.net_connections() if each.status == "LISTEN"
    )
