import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pytest
import yaml

from pdrouter.cli.fleet_flags import settings_from
from pdrouter.cli.main import build_parser
from pdrouter.config import fleet_file
from pdrouter.config.workers import check
from pdrouter.errors import UsageError
from pdrouter.hardware.files import load_profile
from pdrouter.planner import trials
from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.fleet_text import fleet_text
from pdrouter.planner.inventory import Entry, read_entries, resolve_inventory
from pdrouter.planner.launch import launch_lines, launch_script
from pdrouter.planner.schema import Report
from pdrouter.planner.serving import Engine, serving_of
from pdrouter.routing.types import Mode, Role
from pdrouter.simulate.fleet import build_fleet
from tests.hardware.configs import dense
from tests.planner.support import CONFIG, INPUTS

ROOT = Path(__file__).parents[2]
SAMPLES = Path(__file__).with_name("samples")
KEY = 'it\'s#a:"key"$(x)\\n%s'
QUICK = "--workload fixed --requests 200 --duration 5 --candidates 1 --jobs 1"
LLAMA_8B = dense("llama", 32, 4096, 14336, 32, 8, 128256, 8192)
INVENTORY = """version: 1
hardware:
  - accelerator: h200
    count: 4
    hosts: [10.0.0.1]
  - {accelerator: mi350x, count: 4, per_host: 2, link_gbit_per_s: 100, hosts: [a.b, "fd00::2"]}
"""


def run(command, line):
    args = build_parser(command).parse_args([command, *shlex.split(line)])
    return args.run(args)


@pytest.fixture
def inventory_file(tmp_path):
    def write(content):
        path = tmp_path / "inventory.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def engine():
    return Engine.VLLM


@pytest.fixture
def split(inventory_file, engine):
    entries = read_entries(inventory_file(INVENTORY))
    (h200, mi350x), _ = resolve_inventory(entries, "llama-3.1-70b", engine)
    groups = (
        WorkerGroup(h200, Role.PREFILL, 1, 2),
        WorkerGroup(h200, Role.DECODE, 2, 1),
        WorkerGroup(mi350x, Role.DECODE, 2, 2),
    )
    return Arrangement(groups, Mode.SPLIT)


def test_a_plan_is_written_and_the_simulator_reads_it(tmp_path, capsys):
    assert run("plan", f"--gpus H200=1,b200=1 --model llama-3.1-70b {QUICK} --out {tmp_path}") == 0
    assert "of what they serve apart" in " ".join(capsys.readouterr().out.split())
    report = json.loads((tmp_path / "plan.json").read_text())
    total = sum(option["tokens_per_s"] for option in report["alone"])
    assert report["ratio_to_sum"] == pytest.approx(report["best"]["tokens_per_s"] / total)
    assert report["basis"] == "simulated"
    assert report["runners_up"]
    assert report["best"]["layout"] in (tmp_path / "plan.html").read_text()
    assert run("simulate", f"--config {tmp_path}/fleet.yaml --requests 20 --rate 1") == 0


def plan_of(capsys, line):
    assert run("plan", f"{line} --candidates 1 --jobs 1 --json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def ten_a_second(tmp_path):
    """A worker that reads ten prompts of 1,000 tokens in a second, and a trace's writer."""
    (tmp_path / "worker.yaml").write_text("version: 1\nstep_ms: 1\nprefill_token_ms: 0.1")

    def write(rows, columns=""):
        lines = (",".join(map(str, row)) for row in rows)
        header = f"timestamp_s,input_length,output_length{columns}"
        (tmp_path / "trace.csv").write_text("\n".join([header, *lines]))
        return (
            f"--workers {tmp_path}/worker.yaml=1 --trace {tmp_path}/trace.csv "
            "--policy least-loaded --ttft-ms 1000 --tpot-ms 2000 --duration 1"
        )

    return write


def test_a_traces_peak_is_played_wherever_it_is(ten_a_second, capsys, monkeypatch):
    monkeypatch.setattr(trials, "SHORT_RUN_REQUESTS", (100, 100))
    times = [*(at / 5 for at in range(400)), *(80 + at / 400 for at in range(200))]
    trace = plan_of(capsys, ten_a_second((at, 1000, 2) for at in times))["trace"]
    assert trace["requests_per_s"] == pytest.approx(7.45, rel=0.01)  # Which it could serve.
    assert trace["multiple"] == pytest.approx(10 / 400, rel=0.1)


def test_a_long_trace_is_cut_to_its_peak(ten_a_second, capsys, monkeypatch):
    monkeypatch.setattr(trials, "MOST_PLAYED", 200)
    times = [*range(300), *(300 + at / 20 for at in range(200)), *range(311, 400)]
    report = plan_of(capsys, ten_a_second((at, 1000, 2) for at in times))
    assert "busiest 200" in " ".join(report["notes"])
    assert report["trace"]["requests_per_s"] == pytest.approx(20)


def test_a_traces_cached_tokens_count(ten_a_second, capsys):
    rows = [(at, 1024, 2, at % 3, 768 * (at >= 3)) for at in range(300)]
    fresh = plan_of(capsys, ten_a_second(row[:3] for row in rows))
    reused = plan_of(capsys, ten_a_second(rows, ",session_id,cached_tokens"))
    assert fresh["trace"]["multiple"] == pytest.approx(9.7, rel=0.08)
    assert reused["trace"]["multiple"] > 3 * fresh["trace"]["multiple"]


def test_the_simulator_gives_a_plans_figure_for_its_fleet_file(tmp_path, capsys, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.json").write_text(json.dumps(CONFIG))
    monkeypatch.chdir(tmp_path)
    load = "--input-tokens 20000 --output-tokens 20 --duration 100"
    report = plan_of(capsys, f"--gpus h200=1 --model mine {load} --out plan")
    assert report["ttft_ms_per_1k_tokens"] == 125  # The prompts are beyond the usual limits.
    values = yaml.safe_load(Path("plan/values.yaml").read_text())
    assert values["gateway"]["replicas"] == report["gateways"]["processes"] == 2
    monkeypatch.chdir("plan")
    rate = report["best"]["requests_per_s"]
    assert run("simulate", f"--config fleet.yaml {load} --rate {rate} --json") == 0
    point = json.loads(capsys.readouterr().out)["runs"][0]["point"]
    assert point["valid"]
    assert point["tokens_per_s"] == pytest.approx(report["best"]["tokens_per_s"])


def test_a_profile_file_stands_for_workers(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Mine.yaml").write_text("version: 1\nstep_ms: 9\nprefill_token_ms: 0.1")
    assert run("plan", f"--workers Mine.yaml=1 {QUICK} --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["best"]["pools"][0]["profile"] == str(tmp_path / "Mine.yaml")
    assert report["ratio_to_sum"] is None


@pytest.mark.parametrize("engine", Engine)
def test_the_fleet_file_and_the_launch_lines_agree(split, engine, tmp_path):
    (path := tmp_path / "fleet.yaml").write_text(
        fleet_text(serving := serving_of(split, engine), INPUTS)
    )
    settings = fleet_file.load(path)
    servers = {server.url: server for server in check(settings)}
    started = {}
    for host, lines in launch_lines(serving).items():
        for line in lines:
            flags = dict(word.split("=", 1) for word in shlex.split(line) if "=" in word)
            started[f"http://{f'[{host}]' if ':' in host else host}:{flags['--port']}"] = (
                line,
                flags,
            )
    assert started.keys() == servers.keys()
    for url, (line, flags) in started.items():
        server = servers[url]
        assert flags["--host"] == urlsplit(url).hostname
        if engine is Engine.VLLM:
            assert ("kv_producer" in line) == (server.role is Role.PREFILL)
            assert int(flags["--block-size"]) == server.pool.kv.block_size
            transfer = json.loads(next(word for word in shlex.split(line) if word[0] == "{"))
            lease = transfer["kv_connector_extra_config"]["kv_lease_duration"]
            assert lease == server.specs()[0].lease_seconds
            limits = settings.limits
            assert lease > max(limits.first_token_seconds, limits.unstreamed_seconds)
        else:
            assert flags["--disaggregation-mode"] == server.role
            port = flags.get("--disaggregation-bootstrap-port", 8998)
            assert int(port) == server.options["bootstrap_port"]
    simulated = build_fleet(settings).setup.machines
    planned = split.machines()
    assert [(m.profile, m.role, m.link_gbit_per_s) for m in simulated] == [
        (m.profile, m.role, m.link_gbit_per_s) for m in planned
    ]


@pytest.fixture
def launch(split, tmp_path):
    """Runs the script, with a shell command in place of the engine."""

    def start(engine, stand_in, host="10.0.0.1", checkpoint=None, key=KEY, fleet=split):
        script = launch_script(launch_lines(serving_of(fleet, engine, checkpoint)), engine)
        (tmp_path / "launch.sh").write_text(script)
        for program in ("vllm", "python3"):
            (tmp_path / program).write_text(f"#!/bin/sh\n{stand_in}")
            (tmp_path / program).chmod(0o755)
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PDROUTER_WORKER_API_KEY": key}
        words = ["sh", "launch.sh", host]
        return subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)

    return start


def test_the_script_starts_one_hosts_engines_with_text_intact(launch, tmp_path):
    checkpoint = "my model'; touch hacked; $(touch hacked) `touch hacked`"
    stand_in = 'printf "%s\\n" "$CUDA_VISIBLE_DEVICES $2 $VLLM_API_KEY"'
    lines = sorted(launch(Engine.VLLM, stand_in, checkpoint=checkpoint).stdout.splitlines())
    assert lines == [f"{gpus} {checkpoint} {KEY}" for gpus in ("0,1", "2", "3")]
    assert not (tmp_path / "hacked").exists()
    assert launch(Engine.VLLM, stand_in, host="elsewhere").returncode == 2


@pytest.mark.parametrize("known", ["--enable-prompt-token-ids", ""])
def test_vllm_with_no_connector_takes_token_ids_if_its_release_must_be_told(launch, split, known):
    stand_in = f'[ "$2" = --help=all ] && echo "  {known}, --no-such\nSee {known}." || echo "$@"'
    whole = Arrangement(split.groups, Mode.WHOLE)
    words = launch(Engine.VLLM, stand_in, host="a.b", fleet=whole).stdout.split()
    assert ("--port=8100" in words, words.count("--enable-prompt-token-ids")) == (True, bool(known))


ASK_THE_MIDDLEWARE = """
import importlib, os, sys
from starlette.responses import Response
from starlette.testclient import TestClient

[named] = [word.split("=")[1] for word in sys.argv if word.startswith("--middleware=")]
module, name = named.split(".")
client = TestClient(getattr(importlib.import_module(module), name)(Response()))
keyed = {"authorization": "Bearer sesame"}
for path, headers in (("/invocations", {}), ("/invocations", keyed), ("/health", {})):
    print(client.post(path, headers=headers).status_code)
"""


def test_vllms_key_guards_every_route_that_runs_a_prompt(launch):
    stand_in = shlex.join([sys.executable, "-c", ASK_THE_MIDDLEWARE]) + ' "$@"'
    ended = launch(Engine.VLLM, stand_in, host="a.b", key="sesame")
    assert ended.stdout.split() == ["401", "200", "200"], ended.stderr


def test_sglang_gets_its_key_in_a_private_file_that_goes_with_it(launch):
    stand_in = 'for last; do :; done; echo "$last"; ls -ld "${last%/*}"; cat "$last"'
    path, listing, config = launch(Engine.SGLANG, stand_in, host="a.b").stdout.split("\n", 2)
    assert yaml.safe_load(config) == {"api-key": KEY}
    assert listing.startswith("drwx------")
    assert not Path(path).parent.exists()


@pytest.mark.parametrize("engine", Engine)
def test_no_engine_starts_without_a_key_or_shows_it(launch, engine):
    ended = launch(engine, "echo started", key="")
    assert (ended.stdout, "PDROUTER_WORKER_API_KEY" in ended.stderr) == ("", True)
    assert ended.returncode != 0
    shown = launch(engine, 'echo "$@"', key="sesame").stdout
    assert ("--port" in shown, "sesame" in shown) == (True, False)


def test_the_gateway_sends_the_scripts_key(split, tmp_path, monkeypatch):
    monkeypatch.setenv("PDROUTER_WORKER_API_KEY", "sesame")
    path = tmp_path / "fleet.yaml"
    path.write_text(fleet_text(serving_of(split, Engine.VLLM), INPUTS))
    settings = settings_from(build_parser("serve").parse_args(["serve", f"--config={path}"]))
    assert {pool.api_key for pool in settings.pools} == {"sesame"}


# The chart sets these for a pod, or for settings that a plan does not make.
ONLY_IN_CHART = {"--kv-events-config", "--device", "--attention-backend"}
FOR_THE_KEY = {"--api-key", "--config", "--middleware"}
# These hold an engine to what was simulated, or are set elsewhere in the chart.
ONLY_IN_PLAN = {
    *("--host", "--port", "--quantization"),
    *("--max-num-seqs", "--max-num-batched-tokens"),
    *("--max-running-requests", "--chunked-prefill-size"),
}


BY_CASE = {
    *("--tool-call-parser", "--reasoning-parser", "--enable-auto-tool-choice"),
    *("--enable-prompt-token-ids", "--data-parallel-size", "--dp-size"),
}


@pytest.mark.parametrize("engine", Engine)
def test_the_launch_lines_and_the_chart_give_an_engine_the_same_flags(split, engine):
    """By name, with no Helm. tests/cluster/test_plan.py compares what the chart renders."""
    template = (ROOT / "deploy/helm/pdrouter/templates/_engines.tpl").read_text()
    part = template.split(f'define "pdrouter.engine.{engine}"')[1].split("{{- define")[0]
    in_chart = set(re.findall(r"^ *- [^-\n]*(--[a-z-]+)", part, re.M))
    assert "pdrouter.parserFlags" in part
    lines = [line for each in launch_lines(serving_of(split, engine)).values() for line in each]
    in_plan = set(re.findall(r" (--[a-z-]+)", " ".join(lines)))
    assert in_chart ^ in_plan <= ONLY_IN_CHART | ONLY_IN_PLAN | FOR_THE_KEY | BY_CASE
    for name, value in re.findall(r"^  ([A-Z_]+): (\d+)", part, re.M):
        given = [f"{name}={value} " in line for line in lines]
        assert given == ["AITER" not in name or "HIP_" in line for line in lines]


@pytest.mark.parametrize(
    "name", ["fleet.yaml", "launch.sh", "values.yaml", "plan.json", "plan.html"]
)
def test_a_plan_replaces_no_file_unless_told_to(name, tmp_path):
    (tmp_path / name).write_text("mine")
    line = f"--workers h200=1 {QUICK} --duration 0.1 --out {tmp_path}"
    with pytest.raises(UsageError, match=f"{name} exists.*--overwrite"):
        run("plan", line)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}
    if name == "fleet.yaml":
        assert run("plan", f"{line} --overwrite") == 0
        assert fleet_file.load(tmp_path / name).pools


def test_the_files_are_written_though_nobody_reads_the_report(tmp_path, monkeypatch):
    def closed(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr("builtins.print", closed)
    with pytest.raises(BrokenPipeError):
        run("plan", f"--workers h200=1 {QUICK} --duration 0.1 --out {tmp_path}")
    assert fleet_file.load(tmp_path / "fleet.yaml").pools


@pytest.mark.parametrize("entry", [Entry(1, "h200"), Entry(1, profile="h200:run 12:30:1")])
def test_a_reference_to_a_checkpoint_loads_from_any_folder(entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run 12:30").mkdir()
    Path("run 12:30/config.json").write_text(json.dumps(LLAMA_8B))
    (kind,), _ = resolve_inventory([entry], "run 12:30")
    monkeypatch.chdir(ROOT)
    assert load_profile(kind.references[1]).model == kind.sample.model


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old


def test_an_inventory_and_a_plan_of_version_1_open_whole(tmp_path):
    assert read_entries(SAMPLES / "inventory.yaml") == [
        Entry(2, "h200", hosts=["10.0.0.1"]),
        Entry(1, "mi350x", link_gbit_per_s=200, per_host=4, hosts=["10.0.0.3"]),
    ]
    stored = json.loads((SAMPLES / "plan.json").read_text())
    report = msgspec.convert(stored, Report)
    assert holds(msgspec.to_builtins(report), stored)
    (tmp_path / "fleet.yaml").write_text(report.fleet_file)
    fleet = build_fleet(fleet_file.load(tmp_path / "fleet.yaml"))
    assert [(pool.name, len(pool.machines)) for pool in fleet.pools] == [
        (pool.name, pool.workers) for pool in report.best.pools
    ]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"\xef\xbb\xbf" + INVENTORY.replace("\n", "\r\n\r\n").encode(), id="windows"),
        pytest.param(INVENTORY.encode("utf-16"), id="utf-16"),
        pytest.param(INVENTORY.replace("count", "Count").replace("per_", "PER-"), id="spelling"),
        pytest.param(INVENTORY.replace("count: 4", "count: '4'") + "  -\n", id="quoted-and-blank"),
    ],
)
def test_spellings_read_the_same(inventory_file, content):
    assert read_entries(inventory_file(content)) == read_entries(inventory_file(INVENTORY))


def test_the_manuals_inventory_loads(inventory_file):
    page = (ROOT / "docs/planner.md").read_text()
    entries = read_entries(inventory_file(page.split("```yml\n")[1].split("```")[0]))
    assert len(resolve_inventory(entries, "gpt-oss-120b")[0]) == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version: 1", "", "version: 1"),
        ("count: 4\n", "count: 0\n", "count"),
        ("count: 4\n", "cont: 4\n", "cont"),
        ("- accelerator: h200", "- per_host: 8", "either"),
        ("[10.0.0.1]", "[a, b]", "need 1 hosts"),
        ("[10.0.0.1]", "['a;b']", "not a host"),
        ("[10.0.0.1]", "[a.b]", "a.b twice"),
        ("mi350x", "H200", "h200 twice"),
    ],
)
def test_bad_inventories_say_why(inventory_file, old, new, cause):
    with pytest.raises(UsageError, match=cause):
        resolve_inventory(read_entries(inventory_file(INVENTORY.replace(old, new))), "llama-3.1-8b")


def test_long_profile_names_stay_apart_and_fit_the_chart():
    entries = [Entry(1, profile=f"xeon-6972p:llama-3.1-70b:{width}") for width in (1, 2)]
    inventory, _ = resolve_inventory(entries, None)
    assert [len(f"{hardware.name}-prefill") for hardware in inventory] == [32, 32]
    assert {hardware.chip for hardware in inventory} == {"xeon-6972p"}


def test_a_kind_that_is_too_small_is_left_out_with_a_note():
    inventory, notes = resolve_inventory([Entry(8, "h100"), Entry(8, "h200")], "deepseek-r1")
    assert [(hardware.name, list(hardware.profiles)) for hardware in inventory] == [("h200", [8])]
    assert "does not fit on one host of h100" in notes[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--model gpt-oss-120b", "--gpus"),
        ("--gpus h200=8", "--model"),
        ("--gpus h200 --model gpt-oss-120b", "NAME=COUNT"),
        ("--gpus h200=5000 --model gpt-oss-120b", "1 to 4096"),
        ("--gpus h100=1 --model deepseek-r1", "does not fit"),
        ("--workers instant=2", "no time"),
        ("--workers h200:gpt-oss-120b=1,h200:llama-3.1-8b=1", "mixes models"),
        ("--workers h200=1 --model llama-3.1-70b", "is of llama-3.1-8b, not of llama-3.1-70b"),
        ("--workers h200=1 --policy best", "policy"),
        ("--workers h200=1 --candidates 99", "1 to 32"),
        ("--workers h200=1 --checkpoint=--help", "dash"),
        ("--workers h200=1 --out /dev/null/plan", "cannot write"),
        ("--workers h200=1 --tpot-ms 0.1", "Raise --ttft-ms or --tpot-ms"),
    ],
)
def test_bad_requests_say_why(line, cause):
    with pytest.raises(UsageError, match=cause):
        run("plan", f"{QUICK} {line}")
