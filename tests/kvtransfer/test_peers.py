"""Kept connections, and what one sender's trouble may cost the pulls from another."""

import asyncio
import socket
import threading
from dataclasses import replace

import pytest

from kvtransfer import KvFormat, LeaseEnd, TransferFailed
from kvtransfer.channel import Channel
from kvtransfer.peers import PULLS_PER_PEER
from kvtransfer.reader import MAX_PULLS
from kvtransfer.staging import MAX_CONVERSIONS, Staging
from kvtransfer.transports.tcp import TcpTransport
from tests.kvtransfer import reference
from tests.kvtransfer.peers import CONTENT, until

SMALL = KvFormat("m", 2, 2, 8, 4, "NHD", "fp8_e4m3fn")
OTHER = replace(SMALL, layout="HND")
SOURCE = reference.random_pool(SMALL, 4)


def offer(agent, on_end=lambda _: None):
    return agent.offer(range(4), 16, content=CONTENT, on_end=on_end)


def pull(agent, handle):
    return asyncio.create_task(agent.pull(handle, range(4), content=CONTENT))


@pytest.fixture
def connections(monkeypatch):
    made, real = [], Channel.connect

    async def connect(*arguments):
        made.append(await real(*arguments))
        return made[-1]

    monkeypatch.setattr(Channel, "connect", connect)
    return made


@pytest.fixture
def no_heartbeat(monkeypatch):
    """On a slow machine, a pull's renewal would need a connection of its own."""
    monkeypatch.setattr("kvtransfer.renewal.FIRST_RENEWAL_SECONDS", 600)


@pytest.fixture
def hold_reads(monkeypatch):
    """Reads from that sender wait for the event that this returns."""

    def hold(handle):
        go, real = asyncio.Event(), TcpTransport.read

        async def read(transport, read):
            if read.engine_id == handle.engine_id:
                await go.wait()
            return await real(transport, read)

        monkeypatch.setattr(TcpTransport, "read", read)
        return go

    return hold


async def test_a_connection_is_kept_until_it_idles(agents, connections, no_heartbeat, monkeypatch):
    sender, reader = await agents(SMALL, SOURCE), await agents(SMALL, SOURCE.copy())
    for _ in range(3):
        await pull(reader, offer(sender))
        await reader.release(offer(sender))
    assert len(connections) == 1
    monkeypatch.setattr("kvtransfer.peers.IDLE_SECONDS", 0.01)
    await pull(reader, offer(sender))
    await until(lambda: connections[0].socket.fileno() < 0)


@pytest.mark.parametrize("noticed", [True, False], ids=["long-before", "just-as-it-is-taken"])
async def test_a_full_sender_closes_an_idle_connection(
    agents, connections, no_heartbeat, monkeypatch, noticed
):
    monkeypatch.setattr("kvtransfer.sender.MAX_CONNECTIONS", 1)
    if not noticed:
        monkeypatch.setattr(Channel, "has_input", lambda _: False)
    sender = await agents(SMALL, SOURCE)
    for reader in [await agents(SMALL, SOURCE.copy()) for _ in range(2)] * 2:
        await pull(reader, offer(sender))
    assert len(connections) == 4


async def test_a_frozen_sender_delays_no_other(agents):
    healthy, reader = await agents(SMALL, SOURCE), await agents(SMALL, SOURCE.copy())
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        handle = replace(offer(healthy), port=frozen.getsockname()[1])
        stuck = [pull(reader, handle) for _ in range(MAX_PULLS + 1)]
        await asyncio.gather(*(pull(reader, offer(healthy)) for _ in range(10)))
        assert not any(task.done() for task in stuck)
    await asyncio.gather(*stuck, return_exceptions=True)


async def test_pulls_in_line_fail_with_one_that_stalls(agents):
    reader = await agents(SMALL, SOURCE.copy(), stall_seconds=0.1)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        handle = replace(offer(reader), port=frozen.getsockname()[1])
        stuck = [pull(reader, handle) for _ in range(192)]
        errors = await asyncio.gather(*stuck, return_exceptions=True)
    assert all(isinstance(error, TransferFailed) for error in errors)
    assert sum("an earlier pull" not in str(error) for error in errors) == PULLS_PER_PEER


async def test_no_sender_holds_every_staging_buffer(agents, hold_reads, monkeypatch):
    monkeypatch.setattr("kvtransfer.peers.PULLS_PER_PEER", MAX_CONVERSIONS)
    slow, healthy = await agents(SMALL, SOURCE), await agents(SMALL, SOURCE)
    reader, go = await agents(OTHER, SOURCE.copy()), hold_reads(offer(slow))
    held = [pull(reader, offer(slow)) for _ in range(MAX_CONVERSIONS)]
    for _ in range(2):
        assert (await pull(reader, offer(healthy))).converted
    go.set()
    await asyncio.gather(*held)


async def test_a_pull_that_waits_for_its_turn_renews_its_lease(agents, hold_reads, monkeypatch):
    sender, reader = await agents(SMALL, SOURCE), await agents(SMALL, SOURCE.copy())
    handles = [offer(sender) for _ in range(PULLS_PER_PEER + 1)]
    go, renewed = hold_reads(handles[0]), []
    monkeypatch.setattr("kvtransfer.renewal.RENEWALS_PER_LEASE", 1000)
    monkeypatch.setattr(
        sender._leases, "renew", lambda lease: renewed.append((lease.token, bool(lease.claims)))
    )
    pulls = [pull(reader, handle) for handle in handles]
    await until(lambda: renewed.count((handles[-1].lease, False)) >= 2)
    go.set()
    await asyncio.gather(*pulls)


async def test_renewals_and_releases_share_a_connection(agents, connections):
    sender, reader = await agents(SMALL, SOURCE), await agents(SMALL, SOURCE.copy())
    ends, failures = [], {}
    handles = [offer(sender, ends.append) for _ in range(800)]
    sender.withdraw(handles[400])

    def renew_once(handle):
        return reader.keep_alive(handle, 2, lambda failure: failures.update({handle: failure}))

    await asyncio.gather(*map(renew_once, handles))
    assert [handle for handle in handles if failures[handle]] == [handles[400]]
    await asyncio.gather(*map(reader.release, handles))
    assert (len(connections), ends) == (1, [LeaseEnd.RELEASED] * 800)


async def test_one_part_is_read_while_the_last_is_converted(agents, monkeypatch):
    monkeypatch.setattr("kvtransfer.staging.PART_BYTES", 2 * SMALL.block_bytes)
    second_read, real_read, real_convert = threading.Event(), TcpTransport.read, Staging._convert

    async def read(transport, read):
        lane = await real_read(transport, read)
        if read.stripes[0].first:
            second_read.set()
        return lane

    def convert(*arguments):
        assert second_read.wait(60)
        return real_convert(*arguments)

    monkeypatch.setattr(TcpTransport, "read", read)
    monkeypatch.setattr(Staging, "_convert", convert)
    sender, reader = await agents(SMALL, SOURCE), await agents(OTHER, pool := SOURCE * 0)
    await pull(reader, offer(sender))
    reference.assert_same(
        reference.tokens_in(pool, OTHER, range(4)), reference.tokens_in(SOURCE, SMALL, range(4))
    )
