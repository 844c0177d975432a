"""Replicas that die, freeze, fall behind or are cut off."""

import ssl
import time

import pytest
import trustme
from msgspec.structs import replace

from pdrouter.config.settings import PairProbe, Tls
from pdrouter.gateway.replicas import leader as leading
from pdrouter.gateway.replicas import link, wire
from pdrouter.gateway.replicas.group import Group
from pdrouter.routing.types import Mode
from tests.gateway.replicas.support import ADMIN, Gate, begin_stream, finish
from tests.support.processes import wait_until
from tests.support.rig import chat, pool


def states(front):
    return [
        row["state"] for row in front.http.get("/admin/status", headers=ADMIN).json()["replicas"]
    ]


@pytest.mark.parametrize("how", ["kill", "cut"])
def test_losing_the_leader_costs_no_request_on_another_replica(rig, cluster, how):
    prefill, decode = rig.engine(), rig.engine()
    pools = pool("prefill", prefill), pool("decode", decode, max_inflight=4)
    _, *others = cluster.start(3, *pools, placement=Mode.SPLIT)
    streams = Gate(rig, decode, midway=True)
    socks = [begin_stream(front) for front in others]
    prefills = Gate(rig, prefill)
    socks += [front.open(chat(stream=True)) for front in others]
    wait_until(lambda: prefill.open == 2)
    getattr(cluster, how)(0)
    prefills.open()
    socks += [front.open(chat(stream=True)) for front in others]
    assert cluster.wait_joined(1, 2) == 1
    wait_until(lambda: decode.open >= 4)
    assert others[1].workers()["decode-0"]["inflight"] == 4
    streams.open()
    for sock in socks:
        finish(sock)
    cluster.assert_idle()


def test_a_late_action_of_the_old_leader_starts_nothing(rig, cluster):
    prefill, decode = rig.engine(), rig.engine()
    leader, follower = cluster.start(2, pool("prefill", prefill), pool("decode", decode))
    cluster.cut(0)
    assert follower.post().status_code == 200
    cluster.mend(0)  # The old leader now reads of that request, and places it too.
    cluster.wait_joined(0, 1)
    assert leader.post().status_code == follower.post().status_code == 200
    assert (len(prefill.served), len(decode.served)) == (3, 3)
    cluster.assert_idle()


def test_the_next_leader_starts_the_decode_of_a_prefill_that_it_adopted(rig, cluster):
    prefill, decode = rig.engine(), rig.engine()
    _, follower = cluster.start(2, pool("prefill", prefill), pool("decode", decode))
    gate = Gate(rig, prefill)
    sock = follower.open(chat(stream=True))
    wait_until(lambda: prefill.open)
    cluster.kill(0)
    cluster.wait_joined(1)
    gate.open()
    finish(sock)
    assert (len(prefill.served), len(decode.served)) == (1, 1)
    cluster.assert_idle()


def test_a_follower_that_was_paused_uses_no_handle_from_before_it_woke(rig, cluster):
    prefill, decode = rig.engine(), rig.engine()
    _, follower = cluster.start(
        2, pool("prefill", prefill, lease_seconds=1.5), pool("decode", decode)
    )

    def answer_then_pause_the_gateways(call):
        call._prefill()
        time.sleep(1.6)  # The mock shares their event loop.
        rig.link.leases.clear()

    prefill.once(answer_then_pause_the_gateways)
    assert follower.post().status_code == 200
    assert (len(decode.served), follower.metric("handovers_total")) == (1, 0)
    cluster.assert_idle()


def test_a_follower_gives_up_connections_that_the_network_lost(rig, cluster):
    engine, limits = rig.engine(), {"probe_timeout_seconds": 0.6, "between_tokens_seconds": 600}
    _, follower = cluster.start(2, pool("both", engine), limits=limits)
    engine.once(lambda call: call.serve(3, "hang"))
    sock = begin_stream(follower)
    engine.health, probes = None, engine.probes
    wait_until(lambda: engine.probes > probes)
    engine.health = 200
    finish(sock)


def test_the_jobs_of_a_follower_that_dies_free_their_room(rig, cluster):
    engine = rig.engine()
    leader, follower = cluster.start(2, pool("both", engine, max_inflight=1))
    gate = Gate(rig, engine)
    with follower.open(chat(stream=True)), follower.open(chat(stream=True)):
        wait_until(lambda: follower.metric("requests_queued") == engine.open == 1)
        waiting = leader.open(chat(stream=True))
        cluster.kill(1)
        gate.open()
        finish(waiting)
    wait_until(lambda: states(leader) == ["leader", "absent"])
    cluster.assert_idle()


def test_each_side_of_a_partition_serves_its_share_and_says_so(rig, cluster, monkeypatch):
    monkeypatch.setattr(leading, "SHARE_SECONDS", 600)
    engine, other = rig.engine(), rig.engine()
    fronts = cluster.start(3, pool("both", engine, other, max_inflight=3), pair_probe=PairProbe.OFF)
    cluster.cut(2)
    cluster.wait_joined(2)
    cluster.wait_joined(0, 1)
    assert (fronts[2].metric("replicas_listed"), fronts[2].http.get("/ready").status_code) == (
        3,
        200,
    )
    wait_until(lambda: states(fronts[1]) == ["leader", "follower", "apart"])
    wait_until(lambda: states(fronts[2]) == ["apart", "apart", "leader"])
    fronts[2].http.patch("/admin/workers/both-1", json={"draining": True}, headers=ADMIN)
    gates = Gate(rig, engine), Gate(rig, other)
    socks = [front.open(chat(stream=True)) for front in fronts[1:] for _ in range(5)]
    wait_until(lambda: [front.metric("requests_queued") for front in fronts[1:]] == [1, 4])
    wait_until(lambda: (engine.open, other.open) == (3, 2))
    cluster.mend(2)
    assert cluster.wait_joined(0, 1, 2) == 0
    fronts[0].wait_state("both-1", "draining")
    assert (engine.open, other.open) == (3, 2)
    for gate in gates:
        gate.open()
    for sock in socks:
        finish(sock)
    cluster.assert_idle()


def test_a_replica_that_is_silent_and_sends_the_workers_nothing_loses_its_share(
    rig, cluster, monkeypatch
):
    monkeypatch.setattr(leading, "SHARE_SECONDS", 0.2)
    engine = rig.engine()
    leader, _ = cluster.start(2, pool("both", engine, max_inflight=2))
    cluster.cut(1)
    wait_until(lambda: states(leader) == ["leader", "apart"])
    gate = Gate(rig, engine)
    socks = [leader.open(chat(stream=True)) for _ in range(2)]
    wait_until(lambda: engine.open == 2)
    gate.open()
    for sock in socks:
        finish(sock)


class Guarded:
    """A worker that only some replicas can reach: the others do not trust its certificate."""

    def __init__(self, rig, folder):
        self._authority, self._folder = trustme.CA(), folder
        self._context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._authority.issue_cert("127.0.0.1").configure_cert(self._context)
        self.engine = rig.engine(tls=self._context)

    def pool(self, reachable):
        path = self._folder / f"{reachable}.pem"
        (self._authority if reachable else trustme.CA()).cert_pem.write_to_path(path)
        return pool("both", self.engine, name="guarded", tls=Tls(ca_file=str(path)))


def test_only_the_replica_that_cannot_reach_a_worker_avoids_it(rig, cluster, tmp_path):
    guarded, plain = Guarded(rig, tmp_path), pool("both", rig.engine())
    cluster.plan(2, policy="round-robin", pair_probe=PairProbe.OFF)
    leader = cluster.add(0, guarded.pool(True), plain)
    follower = cluster.add(1, guarded.pool(False), plain)
    assert {follower.post().headers["x-pdrouter-decode"] for _ in range(6)} == {"both-0"}
    assert follower.metric("leg_faults_total", fault="unreachable") == 1
    assert {leader.post().headers["x-pdrouter-decode"] for _ in range(4)} == {"both-0", "guarded-0"}
    rows = leader.http.get("/admin/status", headers=ADMIN).json()["replicas"]
    assert rows[-1]["differences"] == ["it cannot reach guarded-0"]


def test_a_follower_uses_a_worker_again_once_it_is_back(rig, cluster):
    engine = rig.engine()
    _, follower = cluster.start(2, pool("both", engine), limits={"probe_interval_seconds": 0.5})
    rig.run(engine.kill())
    assert follower.post().status_code >= 500
    rig.run(engine.start())
    wait_until(lambda: follower.post().status_code == 200)


def test_a_leader_that_reaches_no_worker_is_left_by_those_that_do(rig, cluster, tmp_path):
    guarded = Guarded(rig, tmp_path)
    cluster.plan(3, guarded.pool(True))
    blind, *others = cluster.add(0, guarded.pool(False)), cluster.add(1), cluster.add(2)
    for front in others:
        wait_until(lambda front=front: front.post().status_code == 200, 60)
    cluster.wait_joined(1, 2)
    assert (blind.metric("replicas_joined"), blind.http.get("/ready").status_code) == (1, 503)


def test_a_stopping_leader_hands_over_and_finishes_its_streams_as_a_follower(rig, cluster):
    engine = rig.engine()
    old, new = cluster.start(2, pool("both", engine), limits={"drain_delay_seconds": 600})
    gate = Gate(rig, engine, midway=True)
    socks = [begin_stream(old), begin_stream(new)]
    rig.loop.call_soon_threadsafe(old.gateway.drain)
    wait_until(lambda: new.metric("leader"))
    assert cluster.wait_joined(0, 1) == 1
    assert new.workers()["both-0"]["inflight"] == 2
    gate.open()
    for sock in socks:
        finish(sock)
    assert old.post().status_code == 200
    cluster.assert_idle()


def test_a_replica_that_comes_back_follows_the_one_that_took_over(rig, cluster):
    cluster.start(2, pool("both", rig.engine()))
    cluster.kill(0)
    cluster.wait_joined(1)
    cluster.add(0)
    assert cluster.wait_joined(0, 1) == 1


def test_releases_with_unlike_protocols_serve_side_by_side(rig, cluster, monkeypatch, caplog):
    cluster.plan(2, pool("both", rig.engine()))
    ours = cluster.add(0)
    standing = Group.standing.fget

    def as_the_next_release(group):
        newer = wire.PROTOCOL + (group is ours.gateway._group)
        return replace(standing(group), protocol=newer)

    monkeypatch.setattr(Group, "standing", property(as_the_next_release))
    theirs = cluster.add(1)
    assert ours.post().status_code == theirs.post().status_code == 200
    assert states(theirs) == ["apart", "leader"]
    assert (
        f"it speaks protocol {wire.PROTOCOL + 1}, and this release {wire.PROTOCOL}" in caplog.text
    )


def test_a_replica_whose_frames_the_leader_cannot_read_serves_alone(rig, cluster, monkeypatch):
    _, follower = cluster.start(2, pool("both", rig.engine()))
    decode = link._decode
    monkeypatch.setattr(link, "_decode", lambda raw: decode(b"\xc1" if b"job" in raw else raw))
    assert follower.post().status_code == 200


def test_a_follower_leaves_a_leader_that_has_fallen_behind_and_comes_back_later(rig, cluster):
    _, follower = cluster.start(2, pool("both", rig.engine()))
    for slow in cluster.wires(0):
        slow.delay = 1.5
    cluster.wait_joined(1)
    assert follower.post().status_code == 200
    for slow in cluster.wires(0):
        slow.delay = 0
    assert cluster.wait_joined(0, 1) == 0
    cluster.assert_idle()
