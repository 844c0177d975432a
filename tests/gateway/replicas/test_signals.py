"""What only the leader's dispatcher knows reaches the status and the metrics."""

from contextlib import ExitStack

from msgspec import json

from pdrouter.cli.status_text import render
from pdrouter.config.settings import PairProbe, Targets
from pdrouter.gateway.protocol.admin import Status
from tests.gateway.replicas.support import ADMIN, Gate
from tests.support.processes import wait_until
from tests.support.rig import chat, pool


def test_a_target_below_any_workers_step_is_flagged(rig, cluster):
    engine = rig.engine()
    engine.token_seconds = 0.01
    targets = Targets(ttft_seconds=600, tpot_seconds=0.001)
    leader, follower = cluster.start(2, pool("both", engine), targets=targets)

    def gauges(target):
        return [front.metric("target_out_of_reach", target=target) for front in (leader, follower)]

    assert gauges("tpot") == [0, 0]
    wait_until(lambda: follower.events(chat(max_tokens=20)) and gauges("tpot") == [1, 0], 60)
    assert gauges("ttft") == [0, 0]
    status = json.decode(follower.http.get("/admin/status", headers=ADMIN).content, type=Status)
    assert (status.ttft.out_of_reach, status.tpot.out_of_reach) == (False, True)
    (line,) = [line for line in render(status, "url").splitlines() if "OUT OF REACH" in line]
    assert line.startswith("The TPOT target of 1.0 ms")


def test_the_leader_counts_the_backlog_towards_its_pool_but_not_flex_work(rig, cluster):
    engine = rig.engine()
    only = pool("both", engine, max_inflight=1)
    leader, follower = cluster.start(2, only, pair_probe=PairProbe.OFF)
    Gate(rig, engine)
    with ExitStack() as socks:
        socks.enter_context(follower.open(chat()))
        wait_until(lambda: engine.open)
        for tier in ("auto", "flex", "auto"):
            socks.enter_context(follower.open(chat(service_tier=tier)))
        wait_until(lambda: leader.http.get("/admin/status", headers=ADMIN).json()["queued"] == 3)
        assert leader.metric("pool_queued", pool="both") == 2
        assert leader.metric("pool_requests", pool="both") == 3
        assert follower.metric("pool_queued", pool="both") == 0
        wait_until(lambda: leader.metric("pool_workers_wanted", pool="both") > 1, 60)
        assert "pdrouter_pool_workers_wanted{" not in follower.http.get("/metrics").text
    wait_until(lambda: leader.metric("pool_requests", pool="both") == 0)
