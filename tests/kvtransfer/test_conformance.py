"""What every transport must do. KVTRANSFER_TEST_TRANSPORTS chooses which ones are tried."""

import asyncio
import importlib.util
import os
import subprocess
import sys
import threading
import tracemalloc
from dataclasses import replace

import numpy as np
import psutil
import pytest

from kvtransfer import (
    BadHandle,
    IncompatibleKv,
    KvDtype,
    KvFormat,
    KvLayout,
    LeaseEnd,
    StaleHandle,
    TransferFailed,
)
from kvtransfer.transports.base import Read
from kvtransfer.transports.nixl_link import NixlLink
from tests.kvtransfer import reference
from tests.kvtransfer.peers import CONTENT, LARGE, LARGE_BLOCKS, large_pool, until

SMALL = KvFormat("m", 2, 2, 8, 4, KvLayout.NHD, KvDtype.FP8_E4M3FN)
EVERY_BLOCK = range(LARGE_BLOCKS)


def over_tcp(transport):
    return transport == "tcp" or os.environ.get("UCX_TLS") == "tcp"


class Pair:
    def __init__(self, sender, reader, source, pool):
        self.sender, self.reader, self.source, self.pool = sender, reader, source, pool
        self.ends = []

    def offer(self, blocks, tokens=None):
        tokens = tokens or len(blocks) * self.sender.format.block_size
        return self.sender.offer(blocks, tokens, content=CONTENT, on_end=self.ends.append)

    def pull(self, handle, into, content=CONTENT, **options):
        return self.reader.pull(handle, into, content=content, **options)


@pytest.fixture
def pairs(agents, transport):
    async def make(destination=SMALL, **options):
        source = reference.random_pool(SMALL, 12).reshape(12, -1)
        pool = np.zeros((12, destination.block_bytes), np.uint8)
        sender = await agents(SMALL, source, transport, **options)
        return Pair(sender, await agents(destination, pool, transport), source, pool)

    return make


def after_read(agent, action):
    """Runs `action` between the transport's read and the pull's confirmation."""
    transport = agent._reader._transports[0]
    real = transport.read

    async def read(request):
        lane = await real(request)
        await action()
        return lane

    transport.read = read


def when_bytes_are_about_to_move(monkeypatch, action):
    """Runs `action` once, when its connection is up."""
    real, pending = Read.accept, [action]

    def accept(self, lane):
        real(self, lane)
        if pending:
            pending.pop()(self)

    monkeypatch.setattr(Read, "accept", accept)


async def test_blocks_arrive_merged_and_nothing_else_is_touched(pairs, transport):
    pair = await pairs()
    for theirs, ours, skip, descriptors in [
        ([3], [0], 0, 1),
        ([2, 3, 4, 5], [6, 7, 8, 9], 0, 1),
        ([2, 3, 4, 5], [9, 8, 7, 6], 0, 4),
        ([11, 0, 1, 7, 8], [1, 2, 3, 4, 6], 0, 4),
        ([11, 0, 1, 7, 8], [4, 5], 3, 1),
    ]:
        pair.pool[:] = 0
        handle = pair.offer(theirs, len(theirs) * 4 - 1)
        transfer = await pair.pull(handle, ours, skip_tokens=skip * 4)
        want = np.zeros_like(pair.pool)
        want[ours] = pair.source[theirs[skip:]]
        np.testing.assert_array_equal(pair.pool, want)
        assert transfer.bytes_moved == len(ours) * SMALL.block_bytes
        assert (transfer.descriptors, transfer.converted) == (descriptors, False)
    assert (pair.ends, pair.sender.active_leases) == ([LeaseEnd.READ] * 5, 0)
    assert transfer.transport == transport
    # Where the kernel forbids reading another process's memory, UCX uses messages by itself.
    lanes = {"tcp"} if over_tcp(transport) else {"shared_memory", "shared_queue", "tcp", "rdma"}
    assert transfer.lane in lanes


async def test_concurrent_pulls_and_only_one_winner_for_a_handle(pairs):
    pair = await pairs()
    handles = [pair.offer([block]) for block in range(12)]
    pulls = [pair.pull(handle, [11 - at]) for at, handle in enumerate(handles) for _ in range(2)]
    results = await asyncio.gather(*pulls, return_exceptions=True)
    assert sum(isinstance(result, StaleHandle) for result in results) == 12
    assert pair.ends == [LeaseEnd.READ] * 12
    np.testing.assert_array_equal(pair.pool, pair.source[::-1])


async def test_refused_handles_move_nothing(pairs):
    pair = await pairs()
    handle = pair.offer([1])
    with pytest.raises(StaleHandle, match="unknown"):
        await pair.pull(replace(handle, lease="0" * 32), [0])
    assert pair.ends == []
    assert (await pair.pull(handle, [], skip_tokens=4)).bytes_moved == 0
    with pytest.raises(StaleHandle, match="used"):
        await pair.pull(handle, [0])
    with pytest.raises(BadHandle, match="another prompt"):
        await pair.pull(pair.offer([1]), [0], content=b"other")
    with pytest.raises(BadHandle, match="other blocks"):
        await pair.pull(replace(pair.offer([1]), block_ids=(2,)), [0])
    with pytest.raises(BadHandle, match="do not fill"):
        await pair.pull(pair.offer([1]), [0, 1])
    assert pair.ends == [LeaseEnd.READ] + [LeaseEnd.RELEASED] * 3
    assert not pair.pool.any()


async def test_another_model_is_refused_and_its_lease_released(pairs):
    pair = await pairs(replace(SMALL, model="other"))
    with pytest.raises(IncompatibleKv, match="model: m at the source, other at the destination"):
        await pair.pull(pair.offer([1]), [0])
    assert pair.ends == [LeaseEnd.RELEASED]


async def test_a_lease_that_ends_during_the_read_voids_it(pairs):
    pair = await pairs()
    handle = pair.offer([1])

    async def withdraw():
        pair.sender.withdraw(handle)

    after_read(pair.reader, withdraw)
    with pytest.raises((StaleHandle, TransferFailed)):
        await pair.pull(handle, [0])
    assert pair.ends == [LeaseEnd.RELEASED]


async def test_checksums_catch_damage(pairs, transport):
    pair = await pairs(checksums=not over_tcp(transport))  # Which needs no asking.
    await pair.pull(pair.offer([5, 1, 2]), [0, 1, 7])

    async def flip_a_bit():
        pair.pool[7, -1] ^= 1

    after_read(pair.reader, flip_a_bit)
    with pytest.raises(TransferFailed, match="checksum"):
        await pair.pull(pair.offer([5, 1, 2]), [0, 1, 7])
    await until(lambda: pair.ends == [LeaseEnd.READ, LeaseEnd.RELEASED])


async def test_unlike_formats_are_converted_window_by_window(pairs, monkeypatch):
    monkeypatch.setattr("kvtransfer.staging.PART_BYTES", 3 * SMALL.block_bytes)
    other = replace(SMALL, block_size=5, layout=KvLayout.HND, dtype=KvDtype.FP8_E4M3FNUZ)
    pair = await pairs(other, checksums=True)
    theirs, ours = [9, 2, 3, 4, 0, 11, 7, 6], [8, 1, 2, 5, 4]
    transfer = await pair.pull(pair.offer(theirs, 29), ours, skip_tokens=5)
    tokens = reference.tokens_in(pair.source, SMALL, theirs)[5:29]
    want, clipped = reference.converted(tokens, SMALL, other)
    reference.assert_same(reference.tokens_in(pair.pool, other, ours)[:24], want)
    assert (transfer.converted, transfer.saturated) == (True, clipped)
    assert clipped > 0


async def test_a_direct_handoff_holds_no_second_copy(agents, transport):
    pool = large_pool(0)
    sender = await agents(LARGE, large_pool(7), transport)
    reader = await agents(LARGE, pool, transport)
    handle = sender.offer(EVERY_BLOCK, LARGE_BLOCKS * 16, content=CONTENT, on_end=lambda _: None)
    tracemalloc.start()
    try:
        await reader.pull(handle, EVERY_BLOCK[::-1], content=CONTENT)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < pool.nbytes / 50
    assert pool.min() == pool.max() == 7


async def test_a_peer_that_dies_and_restarts(agents, remote_senders, transport, monkeypatch):
    pool = large_pool(0)
    sender = await remote_senders(transport)
    reader = await agents(LARGE, pool, transport)
    await reader.pull(await sender.offer(1), [0], content=CONTENT)
    old, doomed = await sender.offer(1), await sender.offer()

    when_bytes_are_about_to_move(monkeypatch, lambda _: sender.stats.kill())
    with pytest.raises(TransferFailed):
        await reader.pull(doomed, EVERY_BLOCK, content=CONTENT)
    await sender.process.wait()
    with pytest.raises(TransferFailed, match="cannot talk"):
        await reader.pull(old, [0], content=CONTENT)

    for fill in (8, 9):  # The second restart finds the reader still connected to the first.
        await sender.kill()
        sender = await remote_senders(transport, port=old.port, fill=fill)
        await reader.pull(await sender.offer(), EVERY_BLOCK, content=CONTENT)
        assert pool.min() == pool.max() == fill
    with pytest.raises(StaleHandle, match="restarted"):
        await reader.pull(old, [0], content=CONTENT)


@pytest.mark.parametrize("ending", ["stall", "cancel", "close"])
async def test_a_frozen_peer_writes_nothing_once_the_pull_is_over(
    agents, remote_senders, transport, monkeypatch, ending
):
    pool = large_pool(0)
    sender = await remote_senders(transport)
    reader = await agents(LARGE, pool, transport)
    frozen = threading.Event()

    def freeze(read):
        sender.stats.suspend()
        if ending == "stall":
            read.channel.stall_seconds = 0.3
        frozen.set()

    when_bytes_are_about_to_move(monkeypatch, freeze)
    pull = asyncio.create_task(reader.pull(await sender.offer(), EVERY_BLOCK, content=CONTENT))
    await until(frozen.is_set)
    await asyncio.sleep(0.05)  # Any moment must do, but the hardest is with reads posted.
    if ending == "cancel":
        pull.cancel()
        await asyncio.sleep(0)
        pull.cancel()
    closing = asyncio.create_task(reader.close() if ending == "close" else asyncio.sleep(0))
    with pytest.raises(asyncio.CancelledError if ending == "cancel" else TransferFailed):
        await pull

    pool[:] = 0
    sender.stats.resume()
    await closing

    async def released():
        return await sender.active_leases() == 0

    await until(released)
    if ending != "close":  # This also drives whatever connection is left.
        await reader.pull(await sender.offer(1), [0], content=CONTENT)
        assert pool[: LARGE.block_bytes].all()
    assert not pool[LARGE.block_bytes :].any()


@pytest.mark.parametrize("leaver", ["reader", "sender"])
async def test_a_peer_that_leaves_while_connecting_crashes_nobody(
    agents, remote_senders, monkeypatch, leaver
):
    """The one who stays hears of the connection only when the other has gone."""
    sender, real = await remote_senders("auto"), NixlLink.prepare
    reader = await agents(LARGE, bytearray(LARGE.block_bytes), "auto")

    def prepare(link, *arguments):
        monkeypatch.undo()
        if leaver == "sender":
            sender.stats.kill()
            block_until(lambda: sender.process.returncode is not None)
            return real(link, *arguments)
        sender.stats.suspend()
        block_until(lambda: all(is_stopped(thread.id) for thread in sender.stats.threads()))
        real(link, *arguments)
        raise InterruptedError("given up")

    monkeypatch.setattr(NixlLink, "prepare", prepare)
    with pytest.raises(TransferFailed):
        await reader.pull(await sender.offer(1), [0], content=CONTENT)
    if leaver == "sender":
        sender = await remote_senders("auto")
    sender.stats.resume()
    await reader.pull(await sender.offer(1), [0], content=CONTENT)


def block_until(condition):
    asyncio.run(until(condition))


def is_stopped(thread_id):
    return psutil.Process(thread_id).status() == psutil.STATUS_STOPPED


async def test_cancelling_at_any_moment_leaks_nothing(agents, transport, monkeypatch):
    monkeypatch.setattr("kvtransfer.peers.IDLE_SECONDS", 0.1)  # Kept connections are no leak.
    pool = large_pool(0)[: 80 * LARGE.block_bytes]
    sender = await agents(LARGE, large_pool(7), transport)
    reader = await agents(LARGE, pool, transport)
    ends = []

    def start_pull():
        handle = sender.offer(range(80), 80 * 16, content=CONTENT, on_end=ends.append)
        return asyncio.create_task(reader.pull(handle, range(80), content=CONTENT))

    await start_pull()
    descriptors = psutil.Process().num_fds()
    for delay in np.geomspace(1e-5, 0.05, 12):
        pull = start_pull()
        await asyncio.sleep(delay)
        pull.cancel()
        await asyncio.wait([pull])
        assert pull.cancelled() or pull.result()
        pool[:] = 0
        await until(lambda: sender.active_leases == 0)
        assert not pool.any()
    await start_pull()
    assert pool.all()
    assert len(ends) == 14
    assert LeaseEnd.EXPIRED not in ends
    await until(lambda: psutil.Process().num_fds() <= descriptors)


async def test_an_idle_sender_sleeps_and_listens_only_on_loopback(
    agents, remote_senders, transport
):
    sender = await remote_senders(transport)
    reader = await agents(LARGE, large_pool(0), transport)
    await reader.pull(await sender.offer(1), [0], content=CONTENT)
    for process in (sender.stats, psutil.Process()):
        listening = {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::1"}
    before = sum(sender.stats.cpu_times()[:2])
    await asyncio.sleep(0.5)
    assert sum(sender.stats.cpu_times()[:2]) - before < 0.1


@pytest.mark.skipif(
    "KVTRANSFER_TEST_TRANSPORTS" in os.environ or importlib.util.find_spec("ucxx") is None,
    reason="needs the ucxx extra",
)
def test_ucxx_conforms():
    # In a process of its own: UCXX brings another copy of UCX, and changes the UCX_* variables.
    environment = {**os.environ, "KVTRANSFER_TEST_TRANSPORTS": "ucxx,ucxx/tcp"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], env=environment, check=True)
