"""What holds for the whole fleet, whichever replica is asked."""

import logging

from msgspec.structs import replace

from pdrouter.config.settings import PairProbe, PoolSettings, WorkerEntry
from tests.gateway.replicas.support import ADMIN, Gate, begin_stream, finish
from tests.support.processes import wait_until
from tests.support.rig import answer, chat, pool, text_in


def test_a_follower_splits_requests_over_pairs_that_only_the_leader_probed(rig, cluster):
    prefill, decode = rig.engine(), rig.engine()
    cluster.plan(2, pool("prefill", prefill), pool("decode", decode))
    cluster.add(0)
    prefill.calls.clear()
    follower = cluster.add(1)
    prefill.hides_pair_probes = False
    assert follower.http.get("/ready").status_code == 200
    assert [card["id"] for card in follower.http.get("/v1/models").json()["data"]] == ["m"]
    assert follower.post().headers["x-pdrouter-placement"] == "split"
    assert text_in(follower.events(chat())) == answer()
    assert follower.post(chat(model="other")).status_code == 404
    cluster.kill(0)
    cluster.wait_joined(1)
    assert follower.post().headers["x-pdrouter-placement"] == "split"
    assert len(prefill.served) == 3
    cluster.assert_idle()


def test_one_queue_serves_all_replicas_in_order_of_arrival(rig, cluster):
    engine = rig.engine()
    fronts = cluster.start(3, pool("both", engine, max_inflight=1))
    gate, socks = Gate(rig, engine), []
    for number in range(6):
        socks.append(fronts[-number % 3].open(chat(stream=True, seed=number)))
        wait_until(
            lambda n=number: (
                fronts[1].http.get("/admin/workers", headers=ADMIN).json()["queued"] == n
                and engine.open
            )
        )
    assert [front.metric("requests_active") for front in fronts] == [2, 2, 2]
    assert [front.metric("worker_inflight") for front in fronts] == [1, 0, 0]
    gate.open()
    for sock in socks:
        finish(sock)
    assert [call.body["seed"] for call in engine.served] == list(range(6))
    cluster.assert_idle()


def test_a_conversation_finds_its_cache_through_any_replica_and_under_the_next_leader(rig, cluster):
    engines = [rig.engine() for _ in range(4)]
    fronts = cluster.start(3, pool("both", *engines), policy="cache-aware")

    def worker_for(front, topic):
        body = chat(messages=[{"role": "user", "content": f"{topic} " * 2000}])
        worker = front.post(body).headers["x-pdrouter-decode"]
        assert not front.workers()[worker]["inflight"]  # The leader has now heard of its end.
        return worker

    first = {topic: worker_for(fronts[2], topic) for topic in "abcdef"}
    assert len(set(first.values())) > 1
    assert {topic: worker_for(fronts[0], topic) for topic in "fedcba"} == first
    cluster.kill(0)
    cluster.wait_joined(1, 2)
    assert {topic: worker_for(fronts[1], topic) for topic in "cfbead"} == first


def test_the_next_leader_starts_with_the_speeds_that_the_last_one_learned(rig, cluster):
    engine = rig.engine()
    engine.token_seconds = 0.002
    leader, follower = cluster.start(2, pool("both", engine))

    def step_seconds(front):
        return front.workers()["both-0"]["learned"]["step_seconds"]

    wait_until(lambda: follower.events(chat(max_tokens=20)) and step_seconds(leader), 60)
    wait_until(lambda: follower.metric("worker_step_seconds") > 0)
    cluster.kill(0)
    cluster.wait_joined(1)
    assert step_seconds(follower) > 0.001


def test_any_replica_explains_any_request_and_shows_all_traffic(rig, cluster):
    fronts = cluster.start(3, pool("both", rig.engine()))
    for number, front in enumerate(fronts):
        front.post(headers={"x-request-id": f"at-{number}"})
    for front in fronts:
        for number in range(3):
            found = front.http.get(f"/admin/requests/at-{number}", headers=ADMIN).json()
            assert (found["outcome"], found["decode"]) == ("ok", "both-0")
        assert front.http.get("/admin/requests/none", headers=ADMIN).status_code == 404
        assert len(front.http.get("/admin/requests", headers=ADMIN).json()["requests"]) == 3
        status = front.http.get("/admin/status", headers=ADMIN).json()
        assert status["traffic"]["outcomes"]["ok"] == len(status["decisions"]) == 3

    def states():
        rows = fronts[2].http.get("/admin/status", headers=ADMIN).json()["replicas"]
        return [(row["state"], row["processes"], row["differences"]) for row in rows]

    wait_until(lambda: states() == [("leader", 1, []), ("follower", 1, []), ("follower", 1, [])])


def test_admin_changes_hold_for_all_and_outlive_a_restart_of_each_in_turn(rig, cluster, caplog):
    caplog.set_level(logging.INFO)
    drained, removed, added = rig.engine(), rig.engine(), rig.engine()
    fronts = cluster.start(2, pool("both", drained, removed), pair_probe=PairProbe.OFF)
    admin = fronts[1].http
    assert admin.patch("/admin/workers/both-0", json={"draining": True}).status_code == 401
    assert admin.patch("/admin/workers/none", json={}, headers=ADMIN).status_code == 200
    assert admin.delete("/admin/workers/none", headers=ADMIN).status_code == 404
    new = {"pool": "both", "url": added.url}
    assert admin.post("/admin/workers", json=new, headers=ADMIN).status_code == 201
    assert admin.post("/admin/workers", json=new, headers=ADMIN).status_code == 400
    admin.patch("/admin/workers/both-0", json={"draining": True}, headers=ADMIN)
    admin.delete("/admin/workers/both-1", headers=ADMIN)
    assert f"worker 'both-0' at {drained.url} is draining, by the admin API" in caplog.text
    for number in (0, 1):
        cluster.kill(number)
        cluster.wait_joined(1 - number)
        cluster.add(number)
        cluster.wait_joined(0, 1)
    for front in cluster.fronts.values():
        states = {name: worker["state"] for name, worker in front.workers().items()}
        assert states == {"both-0": "draining", "both-2": "healthy"}
        assert {front.post().headers["x-pdrouter-decode"] for _ in range(3)} == {"both-2"}
    assert len(added.served) == 6


def test_a_drained_worker_shows_the_requests_of_every_replica_until_they_end(rig, cluster):
    engine = rig.engine()
    fronts = cluster.start(3, pool("both", engine))
    gate = Gate(rig, engine, midway=True)
    socks = [begin_stream(front) for front in fronts]
    reply = fronts[1].http.patch("/admin/workers/both-0", json={"draining": True}, headers=ADMIN)
    assert reply.json()["workers"][0]["inflight"] == 3
    assert [front.post().status_code for front in fronts] == [503] * 3
    gate.open()
    for sock in socks:
        finish(sock)
    cluster.assert_idle()


def test_where_fleet_files_differ_the_leaders_holds_and_the_status_says_so(rig, cluster):
    only_leader, shared, only_follower = rig.engine(), rig.engine(), rig.engine()
    cluster.plan(2, pair_probe=PairProbe.OFF)
    leader = cluster.add(0, pool("both", only_leader, shared, max_inflight=1), policy="round-robin")
    entries = [WorkerEntry(shared.url, "both-0"), WorkerEntry(only_follower.url, "both-1")]
    follower = cluster.add(1, PoolSettings("both", entries))
    assert {follower.post().headers["x-pdrouter-decode"] for _ in range(4)} == {"both-0"}
    assert (len(only_leader.served), len(shared.served), len(only_follower.served)) == (0, 4, 0)
    assert leader.http.get("/admin/status", headers=ADMIN).json()["replicas"][-1][
        "differences"
    ] == [
        '`policy` is "least-time", and the leader\'s is "round-robin"',
        "`both.max_inflight` is 16384, and the leader's is 1",
        f"it lists {only_follower.url}, which the leader does not",
        "it does not list both-0",
    ]
    gate = Gate(rig, shared)
    socks = [follower.open(chat(stream=True)) for _ in range(2)]
    wait_until(lambda: follower.metric("requests_queued") == 1 and shared.open)
    gate.open()
    for sock in socks:
        finish(sock)
    cluster.assert_idle()


def test_a_stream_on_a_worker_that_the_next_leader_does_not_list_is_still_looked_after(
    rig, cluster
):
    shared, extra = rig.engine(), rig.engine()
    both = pool("both", shared, extra)
    cluster.plan(3, both, pair_probe=PairProbe.OFF, drain=[shared.url])
    cluster.add(0)
    cluster.add(1, replace(both, workers=[shared.url]), drain=[])
    follower = cluster.add(2, drain=[])
    gate = Gate(rig, extra, midway=True)
    sock = begin_stream(follower)
    cluster.kill(0)
    assert cluster.wait_joined(1, 2) == 1
    rig.run(extra.kill())
    finish(sock)
    gate.open()
    assert len(shared.served) == 1
    cluster.assert_idle()
