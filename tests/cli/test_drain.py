"""`pdrouter drain` against a real gateway."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pdrouter.cli import drain as command
from pdrouter.cli.main import build_parser
from pdrouter.errors import UsageError
from tests.gateway.admin.fleets import named_pool
from tests.gateway.replicas.support import Cluster, Gate, begin_stream, finish
from tests.support.processes import wait_until
from tests.support.rig import pool


@pytest.fixture
def drain(monkeypatch):
    monkeypatch.setenv("PDROUTER_ADMIN_KEY", "root")
    monkeypatch.setattr(command, "POLL_SECONDS", 0.02)

    def run(front, *words):
        args = build_parser("drain").parse_args(["drain", "--url", front.url, *words])
        return args.run(args)

    return run


@pytest.fixture
def busy(rig):
    """A gateway whose worker `both-0` holds a request, and what lets that request end."""
    engine, go_on = rig.engine(), asyncio.Event()

    async def hold(call):
        await go_on.wait()
        await call.serve()

    front = rig.gateway(pool("both", engine), admin_key="root")
    engine.behaviour = hold
    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(front.post)
        wait_until(lambda: front.workers()["both-0"]["inflight"])
        yield front, (end := lambda: rig.loop.call_soon_threadsafe(go_on.set))
        end()
        assert answer.result().status_code == 200


@pytest.mark.parametrize("given", ["w.1", "{}", "{}/"])
def test_a_drained_worker_gets_no_request_until_the_drain_is_undone(rig, drain, given):
    engine = rig.engine()
    front = rig.gateway(named_pool("p", "both", engine, "w.1"), admin_key="root")
    assert drain(front, given.format(engine.url), "--wait") == 0
    assert front.post().status_code == 503
    assert drain(front, given.format(engine.url), "--undo") == 0
    assert front.post().status_code == 200


@pytest.mark.parametrize(("ending", "status", "words"), [(0, 0, "is idle"), (1, 1, "was undone")])
def test_it_waits_for_the_last_request(busy, drain, monkeypatch, ending, status, words):
    (front, end), said = busy, []
    monkeypatch.setattr(command, "_say", said.append)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(drain, front, "both-0", "--wait", "--timeout=60")
        wait_until(lambda: "Waiting for its requests (1) and unread KV (0)." in said)
        assert not waiting.done()
        (end, lambda: drain(front, "both-0", "--undo"))[ending]()
        assert waiting.result() == status
    assert any(words in line for line in said)


def test_through_one_follower_it_waits_for_a_stream_on_another(rig, drain, tmp_path):
    engine = rig.engine()
    with closing(Cluster(rig, tmp_path)) as cluster:
        _, second, third = cluster.start(3, pool("both", engine))
        gate = Gate(rig, engine, midway=True)
        stream = begin_stream(third)
        assert drain(second, "both-0", "--wait", "--timeout=0") == 1
        assert third.post().status_code == 503
        gate.open()
        finish(stream)
        assert drain(second, "both-0", "--wait", "--timeout=60") == 0


def test_a_wait_that_runs_out_fails_and_leaves_the_drain(busy, drain):
    front, _ = busy
    assert drain(front, "both-0", "--wait", "--timeout=0") == 1
    assert front.workers()["both-0"]["state"] == "draining"


@pytest.mark.parametrize(
    ("key", "words", "message"),
    [
        ("root", ["other"], "no worker has that name or URL. The fleet has both-0."),
        ("root", ["http://me:secret@h"], "no worker has that name"),
        ("root", ["both-0/dp1"], "Name it as both-0"),
        ("root", ["both-0", "--admin-key="], "needs a key. Pass --admin-key"),
        ("root", ["both-0", "--wait", "--undo"], "not allowed with"),
        ("other", ["both-0"], "refused the key"),
        (None, ["both-0"], "has no admin key. Start it with PDROUTER_ADMIN_KEY"),
    ],
)
def test_mistakes_change_nothing(rig, drain, key, words, message):
    front = rig.gateway(pool("both", rig.engine(), data_parallel_size=2), admin_key=key)
    with pytest.raises(UsageError, match=message) as refusal:
        drain(front, *words)
    assert "secret" not in str(refusal.value)
    assert "draining" not in str(front.workers({"x-api-key": key or "none"}))
