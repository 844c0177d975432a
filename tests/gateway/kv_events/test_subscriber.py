"""A subscriber on real ZMQ sockets, against a publisher that loses batches on demand."""

import asyncio

import pytest
import zmq

from pdrouter.gateway.kv_events import subscriber
from pdrouter.gateway.pacer import Pacer
from pdrouter.net import free_ports
from tests.gateway.kv_events.support import FlakyPublisher, Followed, removed, stored, until

A, B, C = ([*range(start, start + 9)] for start in (10, 20, 30))


class Stream:
    def __init__(self):
        self.ports = free_ports(3)
        self.publisher = FlakyPublisher(*self.ports[:2])
        self.followed = Followed()
        self.followed.mirror.set_heard(False)
        self.facts = self.followed.mirror.facts
        self.context = zmq.Context()

    async def subscribe(self, replay="on"):
        port = {"on": self.ports[1], "silent": self.ports[2], "off": None}[replay]
        where = (f"tcp://127.0.0.1:{self.ports[0]}", port and f"tcp://127.0.0.1:{port}")
        follower = subscriber.Subscriber(self.context, Pacer(), self.followed.mirror, *where)
        self.task = asyncio.create_task(follower.run())
        await self.connected()

    async def connected(self):
        await asyncio.to_thread(self.publisher.wait_for_subscriber)
        await until(lambda: self.facts.state != "down")

    async def send(self, *events, **options):
        before = self.facts.batches
        self.publisher.send(*events, **options)
        count = int.from_bytes(self.publisher.kept[-1][0], "big") + 1
        mirror = self.followed.mirror
        await until(lambda: self.facts.batches > before and mirror.expected == count)
        await until(lambda: self.facts.state != "down")

    @property
    def seen(self):
        return (self.facts.state, *map(self.followed.held, (A, B, C)))


@pytest.fixture
async def stream(caplog):
    running = Stream()
    yield running
    running.task.cancel()
    await asyncio.wait([running.task])
    running.context.destroy(linger=0)
    running.publisher.close()
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.mark.parametrize(
    ("replay", "forgotten", "seen"),
    [
        pytest.param("on", 0, ("synced", 0, 8, 8), id="replayed"),
        pytest.param("on", 2, ("partial", None, 8, 8), id="replay-reaches-too-short"),
        pytest.param("off", 0, ("partial", None, None, 8), id="no-replay"),
        pytest.param("silent", 0, ("partial", None, None, 8), id="replay-never-answers"),
    ],
)
async def test_a_gap(stream, monkeypatch, replay, forgotten, seen):
    if replay == "silent":
        monkeypatch.setattr(subscriber, "REPLAY_SECONDS", 0.05)
    await stream.subscribe(replay)
    await stream.send(stored(A))
    assert stream.seen == ("synced", 8, 0, 0)
    stream.publisher.send(removed(A), lost=True)
    stream.publisher.send(stored(B), lost=True)
    del stream.publisher.kept[:forgotten]
    await stream.send(stored(C))
    assert stream.seen == seen
    assert (stream.facts.gaps, stream.facts.resets) == (1, seen[0] == "partial")


@pytest.mark.parametrize(
    ("replay", "changes", "seen"),
    [
        pytest.param("on", {}, ("synced", 8, 8, 8), id="replayed"),
        pytest.param("on", {"replays_topic": False}, ("synced", 8, 8, 8), id="older-engine"),
        pytest.param("on", {"lost_from_a_replay": {1}}, ("synced", 8, 8, 8), id="asked-twice"),
        pytest.param("off", {}, ("partial", None, None, None), id="no-replay"),
    ],
)
async def test_joining_late(stream, replay, changes, seen):
    vars(stream.publisher).update(changes)
    for tokens in (A, B, C):
        stream.publisher.send(stored(tokens))
    await stream.subscribe(replay)
    assert stream.seen == seen


@pytest.mark.parametrize(
    ("restarts", "replay", "seen"),
    [
        pytest.param(False, "on", ("synced", 8, 8, 8), id="same-worker-is-resumed"),
        pytest.param(True, "on", ("synced", 0, 8, 8), id="restarted-and-already-further"),
        pytest.param(False, "off", ("partial", None, None, None), id="cannot-tell"),
    ],
)
async def test_a_lost_connection(stream, restarts, replay, seen):
    await stream.subscribe(replay)
    await stream.send(stored(A))
    stream.publisher.drop_connection()
    await until(lambda: stream.facts.state == "down")
    if restarts:
        stream.publisher.restart_behind_a_proxy()
    for tokens in (B, C):
        stream.publisher.send(stored(tokens), lost=True)
    stream.publisher.listen_again()
    await stream.connected()
    assert stream.seen == seen


async def test_a_falling_number_is_a_restart(stream):
    await stream.subscribe("off")
    await stream.send(stored(A))
    await stream.send(stored(B))
    stream.publisher.restart_behind_a_proxy()
    await stream.send(stored(C))
    assert stream.seen == ("synced", 0, 0, 8)


async def test_bad_bytes_do_not_stop_it(stream):
    await stream.subscribe()
    await stream.send(stored(A))
    stream.publisher.send_frames(b"one frame")
    stream.publisher.send_frames(b"", b"short", b"")
    await stream.send(raw=b"\xc1")
    await stream.send(stored(B))
    assert (stream.facts.unreadable, *stream.seen) == (1, "partial", None, 8, None)


async def test_a_batch_over_the_limit_is_a_gap(stream, monkeypatch):
    monkeypatch.setitem(subscriber.OPTIONS, zmq.MAXMSGSIZE, 1000)
    monkeypatch.setattr(subscriber, "REPLAY_SECONDS", 0.2)
    await stream.subscribe()
    await stream.send(stored(A))
    stream.publisher.send(removed(A), stored(range(1000)))
    await until(lambda: stream.facts.state == "down")
    await until(lambda: stream.facts.state != "down")
    await stream.send(stored(B))
    assert stream.seen == ("partial", None, 8, None)
