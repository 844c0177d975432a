"""What only the leader's dispatcher knows reaches the status and the metrics."""

from msgspec import json

from pdrouter.cli.status_text import render
from pdrouter.config.settings import Targets
from pdrouter.gateway.protocol.admin import Status
from tests.gateway.replicas.support import ADMIN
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
