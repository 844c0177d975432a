"""No file is lost, no figures are mixed, and no key goes astray."""

import json
import os
import resource
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest

from pdrouter.cli.bench import scenario, sweep
from pdrouter.cli.workload_flags import Workload
from pdrouter.errors import UsageError
from pdrouter.files.write import write_whole
from pdrouter.measure.client import endpoint
from pdrouter.measure.results.file import read_result
from pdrouter.measure.scenarios import drivers
from pdrouter.measure.scenarios.watch import Lengths
from pdrouter.measure.vs_sum import experiment
from pdrouter.workloads.request import Request
from tests.measure.scripted import (
    DONE,
    PROBE_TOKENS,
    STREAM_HEAD,
    Scripted,
    chunk,
    event,
    plain,
    streamed,
    token,
    tokens_of,
    usage,
    whole_answer,
)
from tests.measure.test_vs_sum import bench
from tests.support.processes import PDROUTER

SAMPLE = Path(__file__).with_name("reports") / "samples/sweep.json"
SMALL = "--requests 2 --input-tokens 20 --output-tokens 4"
SWEEP = f"--concurrency 1,2 {SMALL}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pdrouter.host.facts.COPY_BYTES", 1 << 16)


@pytest.fixture
def server():
    with Scripted(scripts_probes=True).in_background() as scripted:
        yield scripted


@pytest.fixture
def interrupt(monkeypatch):
    """Runs a command, with Ctrl-C as the function of this name is called a second time."""

    def run(line, module=sweep, name="at_concurrency"):
        real, calls = getattr(module, name), []

        def second_fails(*args, **options):
            calls.append(args)
            if len(calls) == 2:
                raise KeyboardInterrupt
            return real(*args, **options)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(module, name, second_fails)
            bench(line)

    return run


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("bench sweep --url URL --out used", "result.json"),
        ("bench run --url URL --out used", "result.csv"),
        ("bench vs-sum --simulate h200 h100 --out used", "report.html"),
        ("simulate --config absent.yaml --out used", "result.json"),
        ("bench report a.json --out used", "result.json"),
        ("bench compare a.json a.json --html used/result.json", "result.json"),
        ("bench fit --url URL --out used/mine.yaml", "mine.yaml"),
    ],
)
def test_a_file_that_exists_is_refused_before_the_run(pdrouter, closed_url, line, name):
    shutil.copy(SAMPLE, "a.json")
    Path("used").mkdir()
    Path("used", name).write_text("mine")
    before = contents()
    assert f"{name} exists" in pdrouter(*line.replace("URL", closed_url).split(), fail=True)
    assert contents() == before


def test_overwrite_replaces_a_file_and_keeps_it_private(pdrouter):
    Path("result.json").touch(0o600)
    pdrouter("bench", "report", SAMPLE, "--out", ".", "--overwrite")
    assert read_result(Path()) == read_result(SAMPLE)
    assert Path("result.json").stat().st_mode & 0o777 == 0o600


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write_whole(Path("file"), "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        write_whole(Path("file"), "new", overwrite=True)
    assert contents() == {Path("file"): b"old"}


def test_a_file_that_appears_during_a_write_is_kept(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: Path("file").write_text("theirs"))
    with pytest.raises(UsageError, match="File exists"):
        write_whole(Path("file"), "ours")
    assert contents() == {Path("file"): b"theirs"}


def test_only_a_plain_file_is_replaced():
    os.mkfifo("pipe")
    with pytest.raises(UsageError, match="not a plain file"):
        write_whole(Path("pipe"), "text", overwrite=True)


@pytest.mark.parametrize(("flag", "sent"), [("", 2), ("--restart", 4)])
def test_an_interrupted_sweep_carries_on_over_its_own_files(server, interrupt, flag, sent):
    line = f"sweep --url {server.url} {SWEEP} --out out"
    interrupt(line)
    assert not read_result(Path("out")).complete
    server.bodies.clear()
    assert bench(f"{line} {flag}") == 0
    assert (len(read_result(Path("out")).points), len(server.bodies)) == (2, sent)
    assert sorted(os.listdir("out")) == ["report.html", "result.csv", "result.json"]


def test_a_file_that_was_put_there_since_the_interruption_is_not_its_own(server, interrupt):
    interrupt(line := f"sweep --url {server.url} {SWEEP} --out out")
    Path("out/result.csv").write_text("mine")
    with pytest.raises(UsageError, match=r"result\.csv exists"):
        bench(line)


def test_an_interrupted_sweep_never_replaces_another_result(server, interrupt):
    shutil.copy(SAMPLE, "result.json")
    interrupt(line := f"sweep --url {server.url} {SWEEP} --out . --overwrite")
    assert read_result(Path()) == read_result(SAMPLE)
    assert bench(line) == 0
    assert read_result(Path()).target == server.url


def test_loadgens_logs_of_an_earlier_run_are_kept(server):
    (log := Path("loadgen/offline/mlperf_log_summary.txt")).parent.mkdir(parents=True)
    log.write_text("earlier")
    assert bench(f"run --url {server.url} {SMALL} --out .") == 0
    assert log.read_text() == "earlier"
    assert "VALID" in Path("loadgen/offline.2", log.name).read_text()


def card(**fields):
    return lambda server: server.pages.update({"/v1/models": json.dumps({"data": [fields]})})


def answering(answer):
    return lambda server: setattr(server, "script", lambda path, body: answer(body))


def from_another_build(body):
    last = event(choices=[{"text": "a", "finish_reason": "stop"}], system_fingerprint="other")
    return streamed(last, usage(len(body["messages"][0]["content"].split()), 2), DONE)


@pytest.mark.parametrize(
    ("change", "fact"),
    [
        (card(id="large-model"), "model was 'listed', and is 'large-model'"),
        (card(id="listed", root="/models/fp8"), "model's root"),
        (answering(lambda body: whole_answer(body, 2)), "token count"),
        (answering(from_another_build), "fingerprint"),
    ],
    ids=["name", "checkpoint", "tokenizer", "engine"],
)
def test_a_sweep_is_not_resumed_on_another_endpoint(server, interrupt, change, fact):
    interrupt(line := f"sweep --url {server.url} {SWEEP} --out out")
    change(server)
    with pytest.raises(UsageError, match=f"has changed.*{fact}"):
        bench(line)
    assert bench(f"{line} --restart") == 0
    assert not any("resumed" in note for note in read_result(Path("out")).notes)


def test_a_point_does_not_count_if_the_model_changed_under_it(server):
    def script(path, body):
        if len(server.bodies) == 3:
            card(id="large-model")(server)
        return whole_answer(body)

    server.script = script
    with pytest.raises(UsageError, match="stopped serving 'listed'"):
        bench(f"sweep --url {server.url} {SWEEP} --out out")
    assert [point.concurrency for point in read_result(Path("out")).points] == [1]


def test_a_search_is_not_resumed_on_another_endpoint(server, interrupt):
    flags = "--scenario replay --search --rate 100 --duration 0.2 --ttft-ms 60000"
    interrupt(line := f"run --url {server.url} {SMALL} {flags} --out out", scenario, "attempt")
    card(id="large-model")(server)
    with pytest.raises(UsageError, match="has changed"):
        bench(line)


def test_vs_sum_is_not_resumed_if_a_finished_arms_endpoint_changed(server, interrupt):
    with Scripted().in_background() as rest:
        arms = f"--arm a/whole {server.url} --arm b/whole {rest.url} --arm together/x {rest.url}"
        interrupt(line := f"vs-sum {arms} {SMALL} --repeats 1 --out out", experiment, "attempt")
        card(id="large-model")(server)
        with pytest.raises(UsageError, match="the endpoint of a/whole has changed"):
            bench(line)


@pytest.mark.parametrize(("failures", "status"), [(2, 0), (4, 1)])
def test_a_sweep_with_no_valid_point_exits_with_1(server, capsys, failures, status):
    def script(path, body):
        fails = tokens_of(body) != PROBE_TOKENS and len(server.bodies) <= failures
        return plain(500) if fails else whole_answer(body)

    server.script = script
    assert bench(f"sweep --url {server.url} {SWEEP} --json") == status
    result = json.loads(capsys.readouterr().out)
    assert result["points"][0]["valid"] is False
    assert any("not steady" in warning for warning in result["warnings"]) is (status == 0)


@pytest.mark.parametrize(
    ("variable", "asks", "is_local", "sent"),
    [
        ("PDROUTER_API_KEY", False, True, False),
        ("PDROUTER_API_KEY", True, True, True),
        ("PDROUTER_API_KEY", True, False, False),
        ("PDROUTER_BENCH_KEY", True, False, True),
    ],
)
def test_a_gateways_key_goes_only_to_this_machine_when_it_asks(
    server, monkeypatch, variable, asks, is_local, sent
):
    monkeypatch.setenv(variable, "sesame")
    monkeypatch.setattr(endpoint, "is_loopback", lambda url: is_local)
    server.key = "sesame" if asks else None
    if asks and not sent:
        with pytest.raises(UsageError, match="Set PDROUTER_BENCH_KEY"):
            bench(f"sweep --url {server.url} {SWEEP}")
    else:
        assert bench(f"sweep --url {server.url} {SWEEP}") == 0
    assert any("sesame" in head for head in server.heads) is sent


@pytest.mark.parametrize(
    ("host", "is_local"),
    [("127.0.0.2", True), ("[::1]", True), ("localhost", True), ("127.example.test", False)],
)
def test_which_hosts_are_this_machine(host, is_local):
    assert endpoint.is_loopback(f"http://{host}:8000") is is_local


class Gateway(Scripted):
    """Lists no pair, then a pending one. It serves whole until the verdict is `ok`."""

    def __init__(self, verdict, splits_load=True):
        super().__init__(self._serve_one, True, pages={"/admin/status": self._status})
        self._verdicts, self._splits_load = [None, None, "pending", verdict], splits_load

    def _status(self):
        self._verdicts = self._verdicts[1:] or self._verdicts
        routing = dict.fromkeys(("placement", "prefill_policy", "decode_policy"), "any")
        verdicts = {verdict: 1} if (verdict := self._verdicts[0]) else {}
        return json.dumps(routing | {"pools": [], "pairs": {"verdicts": verdicts}})

    def _serve_one(self, path, body):
        splits = self._verdicts == ["ok"] and (self._splits_load or tokens_of(body) == PROBE_TOKENS)
        names = b"x-pdrouter-decode: d\r\n" + b"x-pdrouter-prefill: p\r\n" * splits
        return whole_answer(body).replace(b"\r\n", b"\r\n" + names, 1)


@pytest.mark.parametrize(("verdict", "share"), [("ok", 1), ("wrong", 0)])
def test_load_waits_for_the_pair_probe(capsys, monkeypatch, verdict, share):
    monkeypatch.setattr(endpoint, "POLL_SECONDS", 0)
    with Gateway(verdict).in_background() as gateway:
        assert bench(f"sweep --url {gateway.url} {SWEEP} --json") == 0
    result = json.loads(capsys.readouterr().out)
    assert [point["split_share"] for point in result["points"]] == [share, share]
    assert any("not passed their probe" in each for each in result["warnings"]) is not bool(share)


@pytest.mark.parametrize(
    ("verdict", "reason", "sent"),
    [("unjudged", experiment.NOT_SPLIT, 0), ("ok", experiment.SERVED_WHOLE, 2)],
)
def test_a_split_arm_never_counts_if_it_is_served_whole(server, capsys, verdict, reason, sent):
    with Gateway(verdict, splits_load=False).in_background() as gateway:
        arms = f"--arm a/whole {server.url} --arm b/whole {server.url}"
        line = f"vs-sum {arms} --arm together/split {gateway.url} {SMALL} --repeats 1"
        assert bench(f"{line} --accuracy-prompts 0 --json") == 1
    result = json.loads(capsys.readouterr().out)
    assert result["arms"][2]["runs"][0]["reasons"] == [reason]
    assert (result["ratios"][0]["value"], len(gateway.bodies)) == (0, sent)


@pytest.mark.parametrize("out", ["", "--out out"])
@pytest.mark.usefixtures("_no_bytecode")
def test_a_full_disk_does_not_lose_a_finished_run(server, out):
    """No file may grow past a few bytes, LoadGen's logs included."""
    line = f"bench run --url {server.url} --rate 50 --duration 0.2 --output-tokens 4 --json {out}"
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (16, 16))
    ran = subprocess.run([*PDROUTER, *line.split()], capture_output=True, preexec_fn=limit)
    result = json.loads(ran.stdout)
    assert result["point"]["output_tokens"] > 0
    assert any("disk full" in warning for warning in result["warnings"])
    assert (ran.returncode, b"cannot write" in ran.stderr) == (2 * bool(out), bool(out))


@pytest.mark.parametrize("same_name", [True, False])
def test_progress_that_was_counted_the_old_way_is_not_mixed_in(server, interrupt, same_name):
    interrupt(line := f"sweep --url {server.url} {SWEEP} --out out --overwrite")
    [path] = Path("out").glob("progress-*")
    path.write_text(path.read_text().replace('"version":3', '"version":2'))
    if same_name:
        with pytest.raises(UsageError, match=r"counted the old way.*--restart"):
            bench(line)
    else:
        kept = path.rename("out/progress-0.jsonl")
        assert bench(line) == 0
        assert "counted the old way" in read_result(Path("out")).notes[-1]
        assert kept.exists()


def test_a_result_of_format_1_stays_labelled(pdrouter, server):
    pdrouter("bench", "report", SAMPLE, "--out", "copy")
    assert "counted the old way" in pdrouter("bench", "report", "copy")
    new = pdrouter("bench", "sweep", "--url", server.url, *SWEEP.split(), "--out", "new")
    assert "old way" not in new
    compared = pdrouter("bench", "compare", "copy", "new")
    assert "A is of format 1, so it was counted the old way" in compared
    assert "B is of format 1" not in compared


@pytest.mark.parametrize(
    "command", ["sweep --concurrency 4", "run --rate 100", "run --max-inflight 8"]
)
def test_a_default_run_goes_on_until_it_is_steady(server, capsys, monkeypatch, command):
    monkeypatch.setattr(drivers, "SWEEP_SECONDS", 0.15)
    monkeypatch.setattr(drivers, "LIVE_LENGTHS", Lengths(0.15, 1, 4.0, 1000, 2.0))
    monkeypatch.setattr("pdrouter.cli.workload_flags.build", lambda args: workload)
    workload = Workload("few", [Request(0, 9, 4)] * 8)
    answer = token() + token(finish="length") + usage(9, 4)
    pieces = [STREAM_HEAD + chunk(token()), 0.1, chunk(answer) + chunk("")]
    server.script = lambda path, body: pieces
    assert bench(f"{command} --url {server.url} --json") == 0
    result = json.loads(capsys.readouterr().out)
    [point] = result.get("points") or [result["point"]]
    assert point["steady"]
    assert point["window_seconds"] >= 0.35
