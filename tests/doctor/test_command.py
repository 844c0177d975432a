"""`pdrouter doctor` and `pdrouter serve` as processes, in front of emulated workers."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack

import pytest

from pdrouter.config.settings import Kubernetes, Settings
from pdrouter.doctor.fleet import check_fleet
from pdrouter.doctor.report import Report
from pdrouter.net import free_port
from pdrouter.worker.emulated.language import expected_answer
from tests.pair_probe.support import (
    doctor,
    doctor_json,
    emulated,
    fleet_flags,
    pair_verdicts,
    placements,
    running,
    verdicts,
)
from tests.support.processes import Server, wait_until


@pytest.fixture(scope="module")
def workers():
    servers = {
        "honest": emulated(),
        "decode": emulated(),
        "converting": emulated("--kv-dtype", "fp8_e4m3fnuz", "--block-size", 64),
        "encoding": emulated(lie="encoding"),
        "scales": emulated(lie="scales"),
    }
    with running(*servers.values()):
        yield servers
        for server in servers.values():
            assert server.metric("vllm:nixl_num_kv_expired_reqs_total") == 0
            wait_until(lambda server=server: server.metric("kvtransfer_leases") == 0)


def test_a_healthy_fleet(workers):
    decoders = [workers["decode"], workers["converting"]]
    report = doctor_json(*fleet_flags([workers["honest"]], decoders))
    assert report["ok"]
    assert [check["level"] for check in report["workers"]] == ["ok"] * 3
    found = [(pair["verdict"], pair["format"], pair["distance"]) for pair in report["pairs"]]
    assert found == [("ok", "direct", 0), ("ok", "convertible", 0)]
    assert all(pair["timing"]["transfer_bytes"] > 0 for pair in report["pairs"])


@pytest.mark.parametrize("lie", ["encoding", "scales"])
def test_a_lying_decode_worker_is_caught(workers, lie):
    report = doctor_json(*fleet_flags([workers["honest"]], [workers["decode"], workers[lie]]))
    assert not report["ok"]
    assert verdicts(report) == {("prefill-0", "decode-0"): "ok", ("prefill-0", "decode-1"): "wrong"}


def test_the_text_has_a_matrix_and_a_remedy_for_each_failure(workers):
    senders = [workers["encoding"], workers["honest"]]
    flags = fleet_flags(senders, [workers["decode"], workers["converting"]])
    done = doctor(*flags, f"http://127.0.0.1:{free_port()}")
    assert (done.returncode, done.stderr) == (1, "")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "prefill wrong (2 of 4 pairs)" in lines
    assert any(line.startswith("fault decode-2") and "cannot be reached" in line for line in lines)
    assert "Remedy: Start it" in done.stdout
    assert "Remedy: Give both the same weights" in done.stdout
    assert lines[-1].startswith("Faults: 3.")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "name some workers"),
        (["--host-only", "--host-root", "no-such-folder"], "not a folder"),
        (["--host-only", "--timeout", "0"], "above 0"),
    ],
)
def test_usage_errors(flags, words):
    done = doctor(*flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize(("flags", "level"), [([], "info"), (["--require-rdma"], "fault")])
def test_no_rdma_is_a_fault_only_if_asked_for(tmp_path, flags, level):
    report = doctor_json("--host-only", "--host-root", tmp_path, *flags)
    assert [check["level"] for check in report["host"]] == [level]
    assert report["ok"] == (level == "info")


def test_a_pair_that_cannot_be_judged_is_not_a_pass(rig):
    prefill, decode = rig.engine(), rig.engine()
    decode.behaviour = lambda call: call.error(401, "Unauthorized")
    report = doctor_json(*fleet_flags([prefill], [decode]))
    [pair] = report["pairs"]
    assert (report["status"], pair["level"], pair["verdict"]) == ("unchecked",) * 2 + ("unjudged",)
    assert "--worker-api-key" in pair["remedy"]


def test_workers_found_through_kubernetes_are_not_checked():
    settings = Settings(kubernetes=Kubernetes(selector="app=engine"))
    report = Report([], *asyncio.run(check_fleet(settings, 60)))
    assert report.status == "unchecked"
    assert "No request would be split" not in report.to_text()


def test_it_needs_no_torch_or_numpy():
    code = "import sys, pdrouter.cli.doctor; sys.exit(bool({'torch', 'numpy'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_gateway_bars_liars_until_they_restart_and_pass(workers):
    def assert_right_answers_from(senders):
        served = placements(gateway, 8)
        assert {prefill for prefill, *_ in served} == senders
        assert all(text == expected_answer(prompt, 2) for *_, prompt, text in served)

    with ExitStack() as stack:
        liar = stack.enter_context(emulated(lie="encoding"))
        senders = [liar, workers["scales"], workers["honest"]]
        flags = fleet_flags(senders, [workers["decode"], workers["converting"]])
        gateway = stack.enter_context(Server("serve", *flags, "--prefill-policy", "round-robin"))
        wait_until(lambda: pair_verdicts(gateway) == {"ok": 2, "wrong": 4}, 120)
        assert gateway.metric("pdrouter_pairs_barred") == 4
        assert "wrong: split answers differ" in gateway.log
        assert_right_answers_from({"prefill-2"})

        liar.kill()
        stack.enter_context(emulated(port=liar.port))
        wait_until(lambda: pair_verdicts(gateway) == {"ok": 4, "wrong": 2}, 120)
        assert_right_answers_from({"prefill-0", "prefill-2"})
