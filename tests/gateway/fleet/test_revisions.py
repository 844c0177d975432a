"""Pairs stay within a revision, unless the probe passes across. The engines are mocks."""

import asyncio

import pytest

from pdrouter.config.settings import PairProbe, PoolSettings, WorkerEntry
from pdrouter.engines.version import read_version
from pdrouter.pair_probe import verdicts
from pdrouter.routing.types import Mode, Role
from tests.pair_probe.gateways import pairs_of, probing, wait_for
from tests.support.mock_engine import Link
from tests.support.processes import wait_until
from tests.support.rig import answer, chat, pool

IDLE = "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"


def run_as(engine, version, link=None):
    """It can read only the KV of the engines that share its link."""
    engine.link = link or engine.link
    path = "/server_info" if engine.sglang_role else "/version"
    engine.routes[path] = lambda call: call.reply(200, {"version": version})
    serve = engine.behaviour

    def check_handle(call):
        handle = call.handoff.get("remote_request_id")
        if handle and handle not in engine.link.leases:
            return call.error(500, "Internal server error")
        return serve(call)

    engine.behaviour = check_handle
    return engine


def pairs_used(front, requests=24):
    replies = [front.post(chat(messages=said(n))) for n in range(requests)]
    for n, reply in enumerate(replies):
        assert reply.json()["choices"][0]["message"]["content"] == answer(prompt=said(n))
    return {(it.headers["x-pdrouter-prefill"], it.headers["x-pdrouter-decode"]) for it in replies}


def said(number):
    return [{"role": "user", "content": f"{number} herons"}]


def assert_no_faults(front):
    assert "pdrouter_leg_faults_total{" not in front.http.get("/metrics").text


@pytest.mark.parametrize(
    ("reply", "version"),
    [
        (b'{"version":"0.35.0"}', "0.35.0"),
        (b'{"version":"0.35.0+rocm700"}', "0.35.0"),
        (b'{"api_key":"k","version":"0.36.0rc1.dev5+g1a2b3c"}', "0.36.0rc1.dev5"),
        *((reply, "") for reply in (b"", b"[]", b"\xff", b'{"version":3}', b'{"version":""}')),
        (b'{"version":"\\u001b[2J"}', ""),
        (b'{"version":"%b"}' % (b"9" * 65), ""),
    ],
)
def test_a_version_is_read_without_its_build(reply, version):
    assert read_version(reply) == version


def test_a_workers_label_comes_before_its_pools_and_that_before_its_version(rig):
    own, pooled, plain = (run_as(rig.engine(), "0.35.0") for _ in range(3))
    sglang, silent = run_as(rig.engine(sglang_role="decode"), "0.5.23"), rig.engine()
    labelled = PoolSettings("a", [WorkerEntry(own.url, revision="x"), pooled.url], revision="y")
    pools = labelled, pool("both", plain, silent), pool("decode", sglang)
    front = rig.gateway(*pools, placement=Mode.WHOLE)
    revisions = [worker["revision"] for worker in front.workers().values()]
    assert revisions == ["x", "y", "0.35.0", None, "0.5.23"]
    assert front.metric("revision_workers_up", pool="a", model="m", revision="x") == 1


def test_a_version_that_could_not_be_read_after_an_outage_is_asked_for_again(rig):
    front = rig.gateway(pool("both", engine := run_as(rig.engine(), "old")))
    engine.health = 503
    front.wait_state("both-0", "down")

    def fail_once(call):
        run_as(engine, "new")
        call.error(503, "Starting.")

    engine.routes["/version"], engine.health = fail_once, 200
    wait_until(lambda: front.workers()["both-0"]["revision"] == "new")


@pytest.mark.parametrize("probe", PairProbe)
def test_two_revisions_that_cannot_hand_off_each_keep_to_their_own(rig, probe):
    links = {"old": Link(), "new": Link()}
    prefills, decodes = ([run_as(rig.engine(), *it) for it in links.items()] for _ in range(2))
    pools = pool("prefill", *prefills), pool("decode", *decodes)
    settings = {"placement": Mode.SPLIT, "policy": "round-robin", "pair_probe": probe}
    with probing(rig, *pools, **settings) as front:
        if probe is PairProbe.ON:
            wait_for(front, ok=2, incompatible=2)
            details = {row["detail"].partition(":")[0] for row in pairs_of(front)["flagged"]}
            assert "revision old does not hand KV to revision new" in details
        assert pairs_used(front) == {("prefill-0", "decode-0"), ("prefill-1", "decode-1")}
        assert_no_faults(front)


@pytest.mark.parametrize(
    ("probe", "version", "placement"),
    [(PairProbe.ON, "2", "split"), (PairProbe.OFF, "2", "whole"), (PairProbe.OFF, "", "split")],
)
def test_only_the_probe_pairs_two_revisions_that_can_hand_off(rig, probe, version, placement):
    pools = (
        pool("prefill", run_as(rig.engine(), "1")),
        pool("decode", run_as(rig.engine(), version)),
    )
    front = rig.gateway(*pools, placement=Mode.SPLIT, pair_probe=probe)
    assert front.post().headers["x-pdrouter-placement"] == placement


def test_one_failed_probe_speaks_for_all_pairs_of_two_revisions(rig, monkeypatch):
    monkeypatch.setattr(verdicts, "RETRY_DELAYS_SECONDS", (3600,))
    prefills = [run_as(rig.engine(), "new", Link()) for _ in range(4)]
    decodes = [run_as(rig.engine(), "old") for _ in range(4)]
    with probing(rig, pool("prefill", *prefills), pool("decode", *decodes)) as front:
        wait_for(front, incompatible=16)
    assert sum(len(prefill.served) for prefill in prefills) == 1


def test_one_broken_worker_does_not_keep_two_revisions_apart(rig, monkeypatch):
    monkeypatch.setattr(verdicts, "RETRY_DELAYS_SECONDS", (0.02,))
    prefills = [run_as(rig.engine(), "1", Link()), run_as(rig.engine(), "1")]
    with probing(
        rig, pool("prefill", *prefills), pool("decode", run_as(rig.engine(), "2"))
    ) as front:
        wait_for(front, ok=1, failed=1)


@pytest.mark.parametrize("probe", PairProbe)
def test_a_worker_replaced_at_its_address_gets_no_kv_from_the_old_revision(rig, probe):
    """Even that of a prefill which began before. No health check sees the worker down."""
    prefill, decode = run_as(rig.engine(), "old"), run_as(rig.engine(), "old")
    pools = PoolSettings("p", [prefill.url], Role.PREFILL), pool("decode", decode)
    decode.metrics = IDLE + "process_start_time_seconds 1\n"
    front = rig.gateway(*pools, placement=Mode.SPLIT, pair_probe=probe)
    assert pairs_used(front, 1) == {("p-0", "decode-0")}

    async def replace_decode(call):
        run_as(decode, "new", Link())
        decode.metrics = decode.metrics.replace("seconds 1", "seconds 2")
        await asyncio.Event().wait()

    prefill.once(replace_decode)
    decode.calls.clear()
    assert pairs_used(front, 3) == {("decode-0", "decode-0")}
    wait_until(lambda: front.workers()["decode-0"]["revision"] == "new")
    assert not any(call.handoff for call in decode.served)
    assert_no_faults(front)
