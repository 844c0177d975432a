"""kvtransfer between two devices: the bytes on the wire, and what can go wrong there."""

import asyncio
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from kvtransfer import KvLayout, LeaseEnd, TransferFailed, TransportUnavailable
from kvtransfer.transports.verbs import BUFFER_BYTES_PER_DEVICE
from tests.kvtransfer.peers import CONTENT, LARGE, until
from tests.rdma.wire import PACKET_BYTES, SENDER

BLOCKS = 32  # 8 MiB.
ALL = range(BLOCKS)


def empty_pool():
    return np.zeros((BLOCKS, LARGE.block_bytes), np.uint8)


class Pair:
    async def start(self, agents, destination=LARGE, **options):
        self.pool, self.ends = empty_pool(), []
        self.source = np.random.default_rng(0).integers(1, 127, self.pool.shape, np.uint8)
        with mock.patch.dict(os.environ, SENDER):
            self.sender = await agents(LARGE, self.source, "ucx", require_rdma=True)
        self.reader = await agents(destination, self.pool, "ucx", **options)
        return self

    def pull(self, blocks=ALL):
        tokens = len(blocks) * LARGE.block_size
        handle = self.sender.offer(blocks, tokens, content=CONTENT, on_end=self.ends.append)
        return self.reader.pull(handle, blocks, content=CONTENT)

    async def assert_works(self, after=lambda: None):
        """For one block, and nothing from before lands in the others."""
        self.pool[:] = 0
        after()
        await self.pull([0])
        assert np.array_equal(self.pool[0], self.source[0])
        assert not self.pool[1:].any()


@pytest.mark.parametrize("layout", [KvLayout.NHD, KvLayout.HND], ids=["direct", "converted"])
async def test_the_devices_counters_show_the_bytes(agents, wire, report, layout):
    pair = await Pair().start(agents, replace(LARGE, layout=layout))
    transfer = await pair.pull()
    size = pair.source.nbytes
    assert (transfer.lane, transfer.bytes_moved) == ("rdma", size)
    want = pair.source.reshape(BLOCKS, *LARGE.block_shape)
    want = want if layout is KvLayout.NHD else want.swapaxes(3, 4)
    assert np.array_equal(pair.pool.reshape(want.shape), want)
    report(f"{size:,} bytes of KV: {wire.packets:,} packets on rxe0, {wire.bytes:,} on its link")
    assert wire.bytes > size
    assert wire.packets >= size / PACKET_BYTES


async def test_a_link_that_goes_down_in_mid_read(agents, wire, report):
    pair = await Pair().start(agents, stall_seconds=10)
    await pair.assert_works()
    pair.pool[:] = 0
    wire.slow()
    pull = asyncio.create_task(pair.pull())
    await until(wire.is_in_mid_read)
    wire.cut()
    with pytest.raises(TransferFailed, match=r"127\.0\.0\.1") as failure:
        await pull
    report(failure.value)
    assert 0 < np.count_nonzero(pair.pool) < pair.pool.size
    await until(lambda: pair.ends == [LeaseEnd.READ, LeaseEnd.RELEASED])
    await pair.assert_works(after=wire.mend)


async def test_a_peer_that_dies_in_mid_read(agents, remote_senders, wire, report):
    with mock.patch.dict(os.environ, SENDER):
        sender = await remote_senders("ucx")
    pair = await Pair().start(agents, stall_seconds=10)
    await pair.reader.pull(await sender.offer(1), [0], content=CONTENT)
    pair.pool[:] = 0
    wire.slow()
    pull = asyncio.create_task(pair.reader.pull(await sender.offer(BLOCKS), ALL, content=CONTENT))
    await until(wire.is_in_mid_read)
    await sender.kill()
    wire.mend()
    with pytest.raises(TransferFailed, match=r"127\.0\.0\.1") as failure:
        await pull
    report(failure.value)
    assert 0 < np.count_nonzero(pair.pool) < pair.pool.size
    await pair.assert_works()


@contextmanager
def lockable(size):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (size, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)


def pinned():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmPin"))


@pytest.mark.parametrize("size", [64 << 10, 192 << 20], ids=["for-ucx", "for-the-pool"])
async def test_too_little_lockable_memory_at_the_start(agents, report, size):
    pool = np.zeros(128 << 20, np.uint8)
    with lockable(size), pytest.raises(TransportUnavailable, match="ulimit -l") as failure:
        await agents(LARGE, pool, "ucx", require_rdma=True)
    report(failure.value)


async def test_too_little_lockable_memory_for_a_peer(agents, report):
    before = pinned()
    pair = await Pair().start(agents)
    with lockable(pinned()), pytest.raises(TransportUnavailable, match="ulimit -l") as failure:
        await pair.pull()
    report(failure.value)
    assert not pair.pool.any()
    await pair.assert_works()
    # What the check sets aside for each agent is enough.
    assert pinned() - before < 3 * (pair.pool.nbytes + BUFFER_BYTES_PER_DEVICE)


START = """
import asyncio, kvtransfer as k
kv = k.KvFormat("m", 1, 1, 8, 16, k.KvLayout.NHD, k.KvDtype.FLOAT16)
asyncio.run(k.KvAgent(kv, bytearray(kv.block_bytes), require_rdma=True).start())
"""


@pytest.mark.parametrize("unset", [(), ("UCX_TLS", "UCX_NET_DEVICES")], ids=["named", "any"])
def test_a_device_whose_provider_nixl_cannot_load(report, unset):
    environment = {k: v for k, v in os.environ.items() if k not in ("LD_PRELOAD", *unset)}
    command = [sys.executable, "-c", START]
    said = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    errors = [line for line in said.splitlines() if "TransportUnavailable: " in line]
    assert errors, said
    report(errors[-1])
    assert "LD_PRELOAD" in errors[-1]
