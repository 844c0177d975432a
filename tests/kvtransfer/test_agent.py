"""Leases, the choice of transport, kinds of pool, and what arrives on the control port."""

import asyncio
import json
import logging
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, closing
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
import uvloop

from kvtransfer import (
    BadHandle,
    KvAgent,
    KvFormat,
    LeaseEnd,
    StaleHandle,
    TransferFailed,
    TransportUnavailable,
    messages,
)
from kvtransfer.channel import Channel
from kvtransfer.memory import DeviceMemory
from kvtransfer.transports.nixl import NixlTransport
from kvtransfer.transports.nixl_agent import NixlAddress
from kvtransfer.transports.tcp import TcpTransport
from tests.kvtransfer import reference
from tests.kvtransfer.peers import CONTENT, LARGE, LARGE_BLOCKS, large_pool, until
from tests.kvtransfer.proxy import flip_at, proxy_to

SMALL = KvFormat("m", 2, 2, 8, 4, "NHD", "fp8_e4m3fn")
SOURCE = reference.random_pool(SMALL, 4)


def empty():
    return bytearray(len(SOURCE))


def offer(agent, ends=None):
    return agent.offer(range(4), 16, content=CONTENT, on_end=([] if ends is None else ends).append)


def pull(agent, handle):
    return agent.pull(handle, range(4), content=CONTENT)


def listening():
    return {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def fetch(*stripe):
    return messages.Fetch("tcp", [messages.Stripe(*stripe)])


async def claim(handle):
    channel = await Channel.connect(handle.host, handle.port, 60)
    request = messages.Claim(handle.engine_id, handle.lease, handle.groups, 16, CONTENT)
    await channel.ask(request, messages.Grant)
    return channel


async def test_each_way_for_a_lease_to_end(agents):
    sender, reader, ends = await agents(SMALL, SOURCE), await agents(SMALL, empty()), []
    released, withdrawn, _left_open = (offer(sender, ends) for _ in range(3))
    for _ in range(2):
        await reader.release(released)
        sender.withdraw(withdrawn)
    assert (ends, sender.active_leases) == ([LeaseEnd.RELEASED] * 2, 1)
    with pytest.raises(StaleHandle):
        await reader.renew(released)
    await sender.close()
    assert (ends, sender.active_leases) == ([LeaseEnd.RELEASED] * 3, 0)
    with pytest.raises(TransferFailed, match="cannot talk"):
        await reader.release(released)
    with pytest.raises(TransferFailed, match="not running"):
        offer(sender)


async def test_expiry_even_when_a_silent_reader_holds_the_claim(agents):
    sender, ends = await agents(SMALL, SOURCE), []
    claimed = offer(sender, ends)
    with closing(await claim(claimed)) as channel:
        sender._leases.seconds = 0.01
        await sender.renew(claimed)
        unclaimed = offer(sender, ends)
        await until(lambda: ends == [LeaseEnd.EXPIRED] * 2)
        with pytest.raises(StaleHandle, match="while its blocks were being read"):
            await channel.ask(messages.Confirm(), messages.Ok)
    with pytest.raises(StaleHandle, match="expired"):
        await pull(await agents(SMALL, empty()), unclaimed)


async def test_a_slow_pull_keeps_its_lease(agents, monkeypatch):
    sender, ends = await agents(SMALL, SOURCE), []
    reader, renewals = await agents(SMALL, empty()), []
    real_renew, real_read = sender._leases.renew, TcpTransport.read

    async def read_slowly(*arguments):
        await until(lambda: len(renewals) > 4)
        return await real_read(*arguments)

    monkeypatch.setattr(sender._leases, "renew", lambda lease: renewals.append(real_renew(lease)))
    monkeypatch.setattr("kvtransfer.renewal.RENEWALS_PER_LEASE", 1000)
    monkeypatch.setattr(TcpTransport, "read", read_slowly)
    await pull(reader, offer(sender, ends))
    assert ends == [LeaseEnd.READ]


async def test_a_claim_belongs_to_its_connection(agents):
    sender, ends = await agents(SMALL, SOURCE), []
    handle = offer(sender, ends)
    with closing(await claim(handle)):
        await sender.release(handle)
        assert ends == []
    await until(lambda: ends == [LeaseEnd.RELEASED])


async def start_large_fetch(sender, on_end):
    handle = sender.offer(range(LARGE_BLOCKS), LARGE_BLOCKS * 16, content=CONTENT, on_end=on_end)
    channel = await Channel.connect(handle.host, handle.port, 60)
    fields = (handle.engine_id, handle.lease, handle.groups, handle.num_tokens, CONTENT)
    await channel.ask(messages.Claim(*fields), messages.Grant)
    await channel.ask(fetch(0, 0, LARGE_BLOCKS, 0, LARGE.block_bytes), messages.Ok)
    return handle, channel


async def test_sending_stops_when_the_lease_ends(agents):
    sender = await agents(LARGE, large_pool(7))
    handle, channel = await start_large_fetch(sender, lambda _: None)
    with closing(channel):
        sender.withdraw(handle)
        received = 0
        while chunk := await asyncio.get_running_loop().sock_recv(channel.socket, 1 << 16):
            received += len(chunk)
            await asyncio.sleep(0)
    assert received < LARGE_BLOCKS * LARGE.block_bytes


async def test_a_reader_that_hangs_up_without_a_reset_frees_the_blocks(agents):
    sender, ends = await agents(LARGE, large_pool(7)), []
    _, channel = await start_large_fetch(sender, ends.append)
    with closing(channel):
        channel.socket.shutdown(socket.SHUT_WR)
        await until(lambda: ends)
    assert ends == [LeaseEnd.RELEASED]


@pytest.mark.parametrize("stripe", [(0, 3, 2, 0, 256), (0, 0, 1, 1, 256), (1, 0, 1, 0, 1)], ids=str)
async def test_only_leased_bytes_can_be_fetched(agents, stripe):
    sender = await agents(SMALL, SOURCE)
    with closing(await claim(offer(sender))) as channel, pytest.raises(BadHandle, match="holds"):
        await channel.ask(fetch(*stripe), messages.Ok)


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (b"GET / HT", "does not speak kvtransfer"),
        (b"KVT\x02\x00\x00\x00\x00", "versions 2 and 3"),
        (b"KVT\x03\xff\xff\xff\xff", "the limit is"),
        (b"KVT\x03\x00\x00\x00\x01\xc1", "checksum"),
        (b"KVT\x03\x00\x00\x00\x09" + messages.seal(b"\xc1"), "malformed"),
        (messages.encode(fetch(0, 0, 1, 0, 1)), "needs a claimed lease"),
    ],
)
async def test_bad_messages_are_refused_and_harm_nothing(agents, sent, words):
    sender = await agents(SMALL, SOURCE)
    handle = offer(sender)
    with closing(await Channel.connect(handle.host, handle.port, 60)) as channel:
        channel.socket.sendall(sent)
        with pytest.raises(TransferFailed, match=words):
            await channel.expect(messages.Ok)
    await pull(await agents(SMALL, empty()), handle)


@pytest.mark.parametrize("direction", ["there", "back"])
async def test_a_bit_flipped_anywhere_on_the_link_is_an_error(agents, direction):
    """The sender's scales cross the link too, and the reader converts by them."""
    sender = await agents(replace(SMALL, scales=(0.5, 2, 0.25, 4)), SOURCE)
    patient, hasty = [await agents(SMALL, empty(), stall_seconds=wait) for wait in (60, 0.3)]
    seen = bytearray()

    async def pull_through(reader, change):
        handle = offer(sender)
        async with proxy_to(handle.port, **{direction: change}) as port:
            await pull(reader, replace(handle, port=port))

    with pytest.MonkeyPatch.context() as patch:  # A renewal would add bytes of its own.
        patch.setattr("kvtransfer.renewal.FIRST_RENEWAL_SECONDS", 60)
        await pull_through(patient, lambda data: seen.extend(data) or data)
        assert (SOURCE.tobytes() in seen) == (direction == "back")
        for position in range(0, len(seen), 5):  # A flipped length is waited for.
            with pytest.raises(TransferFailed):
                await pull_through(hasty, flip_at(position))


@pytest.mark.parametrize(
    ("into", "skip"), [([0, 1, 2, 4], 0), ([0, 1, 2, -1], 0), ([0, 0, 1, 2], 0), ([0, 1, 2, 3], 1)]
)
async def test_a_bad_destination_releases_the_lease(agents, into, skip):
    sender, ends = await agents(SMALL, SOURCE), []
    with pytest.raises(ValueError, match=r"block|skip_tokens"):
        await sender.pull(offer(sender, ends), into, content=CONTENT, skip_tokens=skip)
    await until(lambda: ends == [LeaseEnd.RELEASED])


@pytest.mark.parametrize(
    "pool",
    [bytes(512), bytearray(), bytearray(100), np.zeros(1024, np.uint8)[::2], torch.zeros(8, 16).T],
    ids=["read-only", "empty", "part-block", "strided-array", "strided-tensor"],
)
def test_bad_pools(pool):
    with pytest.raises(ValueError, match="pool"):
        KvAgent(SMALL, pool)


@pytest.mark.parametrize("change", [{}, {"layout": "HND", "dtype": "fp8_e5m2"}], ids=str)
@pytest.mark.parametrize("kind", ["ml_dtypes", "tensor", "device"])
async def test_kinds_of_pool(agents, kind, change):
    """A CPU tensor stands in for device memory, which is reached only through tensor copies."""
    wrap = {
        "ml_dtypes": lambda array: array.view(reference.TYPES[SMALL.dtype]),
        "tensor": lambda array: torch.from_numpy(array).view(torch.float8_e4m3fn),
        "device": lambda array: DeviceMemory(torch.from_numpy(array)),
    }[kind]
    other, pool = replace(SMALL, **change), np.zeros_like(SOURCE)
    sender = await agents(SMALL, wrap(SOURCE))
    await pull(await agents(other, wrap(pool)), offer(sender))
    want, _ = reference.converted(reference.tokens_in(SOURCE, SMALL, range(4)), SMALL, other)
    reference.assert_same(reference.tokens_in(pool, other, range(4)), want)


@pytest.mark.parametrize(
    ("sends", "reads", "used"),
    [
        ("auto", "auto", "ucx"),
        ("ucx", "auto", "ucx"),
        ("tcp", "auto", "tcp"),
        ("auto", "tcp", "tcp"),
        ("tcp", "ucx", None),
        ("ucx", "tcp", None),
    ],
)
async def test_only_auto_falls_back_and_it_says_so(agents, caplog, sends, reads, used):
    caplog.set_level(logging.INFO, "kvtransfer")
    sender, reader = await agents(SMALL, SOURCE, sends), await agents(SMALL, empty(), reads)
    if used is None:
        with pytest.raises(TransportUnavailable, match="same transport"):
            await pull(reader, offer(sender))
    else:
        transfer = await pull(reader, offer(sender))
        assert transfer.transport == used
        assert f"over {used}, lane {transfer.lane}" in caplog.text
        assert ("it has no ucx" in caplog.text) == ((sends, reads) == ("tcp", "auto"))
    assert sender.active_leases == 0


async def test_auto_opens_no_port_but_its_own(agents):
    before = listening()
    sender, reader = [await agents(SMALL, pool, "auto") for pool in (SOURCE, empty())]
    assert (await pull(reader, offer(sender))).transport == "ucx"
    assert listening() - before == {offer(sender).port, offer(reader).port}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("tcp", "tcp"), ("posix", "posix"), ("tcp", "^tcp")],
    ids=["tcp-lane", "no-bulk-lane", "no-lane"],
)
async def test_auto_takes_tcp_where_ucx_has_no_fast_lane(agents, monkeypatch, caplog, theirs, ours):
    """With no lane in common, the two are as two hosts without RDMA."""
    monkeypatch.setenv("UCX_TLS", theirs)
    sender = await agents(SMALL, SOURCE, "auto")
    monkeypatch.setenv("UCX_TLS", ours)
    reader = await agents(SMALL, pool := empty(), "auto")
    assert (sender.transport_name, reader.transport_name) == ("ucx", "ucx")
    for _ in range(2):
        pool[:] = empty()
        assert (await pull(reader, offer(sender))).transport == "tcp"
        assert pool == SOURCE.tobytes()
        monkeypatch.setattr(reader._reader._transports[0], "read", None)  # It is not asked again.
    assert caplog.text.count("ucx has no RDMA or shared-memory lane") == 1


async def test_what_conversion_lacks_is_named_and_tensors_need_only_torch(
    agents, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    monkeypatch.setitem(sys.modules, "kvtransfer.convert.numpy_arrays", None)
    sender, other = await agents(SMALL, torch.from_numpy(SOURCE)), replace(SMALL, dtype="fp8_e5m2")
    tensor_reader = await agents(other, torch.zeros(len(SOURCE), dtype=torch.uint8))
    assert (await pull(tensor_reader, offer(sender))).converted
    assert "install" not in caplog.text
    assert not (await agents(other, empty())).converts
    assert "install ml_dtypes" in caplog.text


async def test_a_bit_flipped_on_the_tcp_lane_of_ucx_is_an_error(agents, monkeypatch):
    """The sender WRITEs to the port in the reader's UCX address, so that is made a proxy's."""
    monkeypatch.setenv("UCX_TLS", "tcp")
    pool, armed = large_pool(0)[: LARGE.block_bytes], []
    sender = await agents(LARGE, large_pool(7)[: LARGE.block_bytes], "ucx")
    reader = await agents(LARGE, pool, "ucx")
    before, real = listening(), NixlTransport._be_written

    def damage(data):
        return (
            data.replace(b"\7" * 64, b"\7" * 63 + armed.pop(), 1)
            if armed and b"\7" * 64 in data
            else data
        )

    async def be_written(transport, link, read):
        if "address_of" not in vars(link):
            (port,) = listening() - before
            proxy = await proxies.enter_async_context(proxy_to(port, there=damage))
            name, address = link.address_of(read.into)
            ours, theirs = (b"\x82" + number.to_bytes(2) for number in (port, proxy))
            assert address.metadata.count(ours) == 1, (port, address.metadata.hex())
            changed = NixlAddress(address.metadata.replace(ours, theirs), address.region)
            link.address_of = lambda _: (name, changed)
        await real(transport, link, read)

    def pull_one():
        handle = sender.offer([0], 16, content=CONTENT, on_end=lambda _: None)
        return reader.pull(handle, [0], content=CONTENT)

    monkeypatch.setattr(NixlTransport, "_be_written", be_written)
    async with AsyncExitStack() as proxies:
        assert (await pull_one()).lane == "tcp"
        armed.append(b"\6")
        with pytest.raises(TransferFailed, match="checksum"):
            await pull_one()
        assert np.count_nonzero(pool != 7) == 1
        await asyncio.gather(reader.close(), sender.close())


async def test_without_nixl(agents, monkeypatch, caplog):
    monkeypatch.setattr("kvtransfer.transports.nixl_agent._PACKAGES", ("no_such_nixl",))
    assert (await agents(SMALL, SOURCE, "auto")).transport_name == "tcp"
    assert "plain TCP" in caplog.text
    with pytest.raises(TransportUnavailable, match=r"not installed. Install the extra `ucx`"):
        await agents(SMALL, SOURCE, "ucx")


async def test_what_cannot_start(agents, monkeypatch):
    monkeypatch.setattr("kvtransfer.transports.has_rdma_device", lambda: False)
    monkeypatch.setitem(sys.modules, "ucxx", None)
    busy = offer(await agents(SMALL, SOURCE)).port
    for options, words in [
        ({"transport": "pigeon"}, "Choose from auto, ucx"),
        ({"transport": "uccl"}, "no UCCL plugin"),
        ({"transport": "ucxx"}, "the extra `ucxx`"),
        ({"transport": "tcp", "require_rdma": True}, "the transport is tcp"),
        ({"transport": "auto", "require_rdma": True}, "lists no device"),
        ({"port": busy}, "cannot listen"),
    ]:
        with pytest.raises(TransportUnavailable, match=words):
            await agents(SMALL, SOURCE, **options)


@pytest.mark.parametrize("strict", ["sender", "reader"])
async def test_require_rdma_refuses_a_slower_lane(agents, monkeypatch, strict):
    monkeypatch.setattr("kvtransfer.transports.has_rdma_device", lambda: True)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    pool, ends = empty(), []
    sender = await agents(SMALL, SOURCE, "auto", require_rdma=strict == "sender")
    reader = await agents(SMALL, pool, "auto", require_rdma=strict == "reader")
    with pytest.raises(TransportUnavailable, match=r"lane to .* is (shared_memory|tcp)"):
        await pull(reader, offer(sender, ends))
    assert (ends, any(pool)) == ([LeaseEnd.RELEASED], False)


async def test_state_about_peers_is_bounded(agents, monkeypatch):
    monkeypatch.setattr("kvtransfer.transports.nixl.MAX_PEERS", 1)
    reader, counts = await agents(SMALL, empty(), "ucx"), []
    for _ in range(4):
        sender = await agents(SMALL, SOURCE, "ucx")
        await pull(reader, offer(sender))
        await sender.close()
        counts.append(psutil.Process().num_fds())
    assert len(reader._reader._transports[0]._peers) == 1
    assert counts[-1] < counts[0] + 9  # Three more links would hold about 27.


def test_on_uvloop_and_ipv6():
    async def hand_over():
        pool = empty()
        sender = KvAgent(SMALL, SOURCE, transport="tcp", host="::1", stall_seconds=60)
        reader = KvAgent(SMALL, pool, transport="tcp", stall_seconds=60)
        try:
            await sender.start()
        except TransportUnavailable:
            pytest.skip("this machine has no IPv6 loopback")
        await reader.start()
        await pull(reader, offer(sender))
        await asyncio.gather(sender.close(), reader.close())
        return pool

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        assert runner.run(hand_over()) == SOURCE.tobytes()


def test_the_benchmark_reports_each_path_beside_its_baseline():
    command = [sys.executable, "-m", "kvtransfer", "bench", "--mib", "8", "--repeats", "1"]
    report = json.loads(subprocess.check_output([*command, "--json"]))
    links = [(link["transport"], link["baseline"]) for link in report["links"]]
    assert links == [("ucx", "raw NIXL"), ("tcp", "bare socket")]
    assert all(row["share_of_baseline"] > 0 for row in report["links"] + report["conversions"])
