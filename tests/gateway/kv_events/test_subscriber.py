"""A subscriber on real ZMQ sockets, against a publisher that loses batches on demand."""

import asyncio
import contextlib

import pytest

from pdrouter.gateway.kv_events import subscriber, zmtp
from pdrouter.net import free_ports
from tests.gateway.kv_events.support import (
    FlakyPublisher,
    Followed,
    payload,
    removed,
    stored,
    until,
)

A, B, C = ([*range(start, start + 9)] for start in (10, 20, 30))
LARGE = {"type": "Padding", "bytes": bytes(100_000)}
READY = zmtp.GREETING + b"\x04\x06\x05READY"


class Stream:
    def __init__(self):
        self.ports = free_ports(3)
        self.publisher = FlakyPublisher(*self.ports[:2])
        self.followed = Followed()
        self.followed.mirror.set_heard(False)
        self.facts = self.followed.mirror.facts
        self.shared = subscriber.Shared()

    async def subscribe(self, replay="on"):
        port = {"on": self.ports[1], "silent": self.ports[2], "off": None}[replay]
        where = (f"tcp://127.0.0.1:{self.ports[0]}", port and f"tcp://127.0.0.1:{port}")
        follower = subscriber.Subscriber(self.shared, self.followed.mirror, *where)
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
    monkeypatch.setattr(zmtp, "MAX_FRAME_BYTES", 1000)
    await stream.subscribe()
    await stream.send(stored(A))
    stream.publisher.send(removed(A), stored(range(1000)))
    await until(lambda: stream.facts.state == "down")
    await until(lambda: stream.facts.state != "down")
    await stream.send(stored(B))
    assert stream.seen == ("partial", None, 8, None)


async def test_large_batches_share_the_fleets_room_and_give_it_back(stream):
    stream.shared.live = zmtp.Budget(len(payload(LARGE)))
    await stream.subscribe()
    for _ in range(3):
        await stream.send(LARGE)
    await stream.shared.live.take(1)  # As another worker's batch would.
    await stream.send(stored(A))
    assert stream.seen == ("synced", 8, 0, 0)


async def test_an_index_that_lags_says_so_until_it_has_caught_up(stream, monkeypatch, caplog):
    monkeypatch.setattr(subscriber, "LAG_SECONDS", 0.05)
    await stream.subscribe()
    await stream.send(stored(A))
    await until(lambda: stream.facts.state == "synced")
    await stream.shared.live.take(subscriber.LIVE_BYTES)
    stream.publisher.send(removed(A), LARGE)
    stream.publisher.send(stored(B))
    await until(lambda: stream.facts.state == "lagging")
    assert (stream.facts.batches, "lags behind" in caplog.text) == (1, True)
    stream.shared.live.give_back(subscriber.LIVE_BYTES)
    await until(lambda: stream.facts.state == "synced")
    assert stream.seen == ("synced", 0, 8, 0)


async def test_a_message_of_many_frames_is_never_held_whole(stream):
    stream.shared.live = zmtp.Budget(100_000)
    await stream.subscribe()
    stream.publisher.send_frames(*[bytes(100_000)] * 50)
    await stream.send(stored(A))
    assert stream.seen == ("synced", 8, 0, 0)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        pytest.param(b"HTTP/1.1 400 Bad Request\r\n" * 3, "not a ZeroMQ socket", id="http"),
        pytest.param(zmtp.GREETING + b"\x04\x06\x05ERROR", "refused", id="refusal"),
        pytest.param(READY + b"\x02" + b"\xff" * 8, "over 16777216 bytes", id="huge"),
        pytest.param(READY + b"\x02" + (1 << 20).to_bytes(8, "big"), "timed out", id="stuck"),
    ],
)
async def test_a_bad_peer_is_named_and_keeps_no_room(monkeypatch, caplog, sent, cause):
    async def talk(reader, writer):
        writer.write(sent)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await reader.read()

    monkeypatch.setattr(subscriber, "SILENCE_WARNING_SECONDS", 0)
    monkeypatch.setattr(zmtp, "FRAME_SECONDS", 0.05)
    async with await asyncio.start_server(talk, "127.0.0.1", 0) as server:
        address, shared = (
            f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}",
            subscriber.Shared(),
        )
        task = asyncio.create_task(
            subscriber.Subscriber(shared, Followed().mirror, address, None).run()
        )
        await until(lambda: cause in caplog.text)
        await asyncio.wait_for(shared.live.take(subscriber.LIVE_BYTES), 20)
        task.cancel()
        await asyncio.wait([task])
