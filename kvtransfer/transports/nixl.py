"""One-sided transfers through NIXL, from the sender's registered pool straight into the reader's.

The reader READs, except where UCX would emulate that in the sender's process, which it aborts if
the reader goes away in the middle. There the reader asks the sender to WRITE.

NIXL cannot cancel a transfer: a frozen peer that wakes up would write into blocks that have long
been reused. So each peer gets a NIXL agent of its own, and a transfer that has to be abandoned
takes that agent down with it. Other peers notice nothing.

UCX 1.23 crashes a process that hears, over shared memory, from a new peer that has gone since. So
a reader on the same machine has the sender connect first, which makes that a plain error.
"""

import asyncio
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from kvtransfer.channel import Channel
from kvtransfer.errors import KvTransferError, TransferFailed, TransportUnavailable
from kvtransfer.memory import Memory, Span, cut
from kvtransfer.messages import Fetch, Ok
from kvtransfer.threads import run_to_end
from kvtransfer.transports import verbs
from kvtransfer.transports.base import Lane, NoLane, Read, Transport, is_loopback
from kvtransfer.transports.nixl_agent import (
    NixlAddress,
    NixlAgent,
    Region,
    Unreachable,
    load_bindings,
)
from kvtransfer.transports.nixl_link import NixlLink

_T = TypeVar("_T")

MAX_PEERS = 32
MAX_NEIGHBOURS = 256


class _Introduction(msgspec.Struct, frozen=True, tag=True):
    reader: str
    metadata: bytes


class _WriteRequest(msgspec.Struct, frozen=True, tag=True):
    reader: str  # Outlasts `agent`, so that a reader's new link replaces its old one.
    agent: str
    address: NixlAddress
    offsets: list[Annotated[int, msgspec.Meta(ge=0)]]
    lengths: list[Annotated[int, msgspec.Meta(ge=1)]]


@dataclass
class _Peer:
    """Transfers with one peer go one at a time, in order of arrival."""

    identity: str
    link: NixlLink
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    users: int = 0
    failed_at: float = float("-inf")


class NixlTransport(Transport):
    def __init__(
        self, name: str, pool: Memory, executor: Executor, *, loopback: bool, tcp: bool
    ) -> None:
        self.name = name
        self._tcp = tcp
        self._pool = pool
        self._executor = executor
        self._loopback = loopback
        self._identity = secrets.token_hex(16)
        self._machine = ""
        self._server: NixlAgent | None = None
        self._peers: OrderedDict[str, _Peer] = OrderedDict()
        self._neighbours: dict[str, bytes] = {}  # The server's peers, by reader.
        self._server_turn = asyncio.Lock()

    async def start(self) -> None:
        try:
            await run_to_end(self._executor, self._start_serving)
        except TransportUnavailable:
            raise
        except Exception as error:  # NIXL's errors share no narrower base.
            cause = verbs.why_unusable() or error
            raise TransportUnavailable(
                f"NIXL could not start {self.name} on this pool: {cause}. "
                "Check the UCX_* settings and `ulimit -l`, or use the transport tcp"
            ) from error

    async def close(self) -> None:
        while self._peers:
            await run_to_end(self._executor, self._peers.popitem()[1].link.close)
        if self._server is not None:
            await run_to_end(self._executor, self._server.close)

    async def read(self, read: Read) -> Lane:
        channel = read.channel
        loopback = is_loopback(channel.peer_address) and not read.require_rdma
        async with self._link(f"from {channel.peer}", read.engine_id, channel, loopback) as link:
            source = msgspec.msgpack.decode(read.address, type=NixlAddress)
            if not link.is_open and source.machine == self._machine:
                await self._introduce(link, channel)
            lane = await self._usable_lane(link, source, read)
            read.accept(lane)
            if lane.is_emulated:
                await self._be_written(link, read)
            elif not link.is_small(read):
                await self._run(partial(link.read, read.into, read.pieces, channel))
            elif not link.read_at_once(read.into, read.pieces):
                await self._run(partial(link.read, read.into, [], channel))
            return lane

    async def serve(self, channel: Channel, fetch: Fetch, spans: Sequence[Span]) -> None:
        try:
            request = msgspec.msgpack.decode(fetch.details, type=_WriteRequest | _Introduction)
            if isinstance(request, _Introduction):
                await self._meet(request, channel)
                return
            places = zip(cut(spans, request.lengths), request.offsets, strict=True)
            pieces = [(source, destination, length) for (source, length), destination in places]
        except (msgspec.DecodeError, ValueError) as error:
            raise TransferFailed(f"malformed {self.name} fetch: {error}") from None
        loopback = is_loopback(channel.peer_address)
        async with self._link(f"to {request.reader}", request.agent, channel, loopback) as link:
            await self._prepare(link, request.address, self._pool)
            await self._run(partial(link.write, self._pool, pieces, channel))
        await channel.send(Ok())

    async def _introduce(self, link: NixlLink, channel: Channel) -> None:
        introduction = _Introduction(self._identity, await self._run(lambda _: link.open()))
        try:
            await channel.ask(Fetch(self.name, [], msgspec.msgpack.encode(introduction)), Ok)
        except BaseException:
            await run_to_end(self._executor, link.close)
            raise

    async def _meet(self, introduction: _Introduction, channel: Channel) -> None:
        def connect(server: NixlAgent) -> None:
            known, reader = self._neighbours, introduction.reader
            if reader in known or len(known) >= MAX_NEIGHBOURS:
                server.disconnect(known.pop(reader if reader in known else next(iter(known))))
            with suppress(Unreachable):  # The reader finds that out for itself.
                known[reader] = server.connect(introduction.metadata)

        async with self._server_turn:
            try:
                if self._server is not None:
                    await run_to_end(self._executor, partial(connect, self._server))
            except Exception as error:  # NIXL's errors share no narrower base.
                raise TransferFailed(f"cannot connect to the reader: {error}") from error
        await channel.send(Ok())

    async def _usable_lane(self, link: NixlLink, source: NixlAddress, read: Read) -> Lane:
        try:
            lane = await self._prepare(link, source, read.into)
            if not (lane.is_emulated and read.has_fallback):
                return lane
        except Unreachable:
            if self._tcp:  # TCP reaches any peer that is alive.
                raise
        await run_to_end(self._executor, link.close)
        raise NoLane(
            f"UCX has no RDMA or shared-memory lane to {read.channel.peer}. Check the RDMA "
            "devices, UCX_TLS and UCX_NET_DEVICES, and give both sides the same transport"
        )

    async def _prepare(self, link: NixlLink, remote: NixlAddress, local: Memory) -> Lane:
        lane = link.lane_if_prepared(remote, local)
        return lane or await self._run(lambda _: link.prepare(remote, local))

    async def _be_written(self, link: NixlLink, read: Read) -> None:
        agent, address = await self._run(lambda _: link.address_of(read.into))
        offsets = [offset for _, offset, _ in read.pieces]
        lengths = [length for _, _, length in read.pieces]
        reader = f"{self._identity} via {read.channel.peer}"
        details = msgspec.msgpack.encode(_WriteRequest(reader, agent, address, offsets, lengths))
        link.exposed = True
        await read.channel.send(Fetch(self.name, read.stripes, details))
        await self._run(partial(link.take_writes, read.channel))
        await read.channel.expect(Ok)
        link.exposed = False

    async def _run(self, work: Callable[[threading.Event], _T]) -> _T:
        cancelled = threading.Event()
        return await run_to_end(self._executor, partial(work, cancelled), cancelled.set)

    @asynccontextmanager
    async def _link(
        self, key: str, identity: str, channel: Channel, loopback: bool
    ) -> AsyncIterator[NixlLink]:
        """Lends the link to a peer, and takes it down if a transfer may still be under way."""
        if key not in self._peers:
            new_agent = partial(self._new_agent, serves=False, loopback=loopback)
            self._peers[key] = _Peer(identity, NixlLink(new_agent))
        self._peers.move_to_end(key)
        peer, queued_at = self._peers[key], time.monotonic()
        peer.users += 1
        try:
            await self._evict()
            async with peer.turn:
                if peer.identity != identity:  # It has restarted.
                    await run_to_end(self._executor, peer.link.close)
                    peer.identity = identity
                elif queued_at < peer.failed_at:  # Or each would sit out the same stall.
                    raise TransferFailed(f"the link to {channel.peer} broke in the previous read")
                async with self._guarded(peer, channel):
                    yield peer.link
        finally:
            peer.users -= 1

    @asynccontextmanager
    async def _guarded(self, peer: _Peer, channel: Channel) -> AsyncIterator[None]:
        broken = False
        try:
            yield
        except KvTransferError:
            raise
        except Exception as error:  # NIXL's errors share no narrower base.
            broken, peer.failed_at = True, time.monotonic()
            raise TransferFailed(f"the KV transfer with {channel.peer} broke: {error}") from error
        finally:
            if broken or peer.link.exposed:
                await run_to_end(self._executor, peer.link.close)

    async def _evict(self) -> None:
        while len(self._peers) > MAX_PEERS:
            idle = next((key for key, peer in self._peers.items() if not peer.users), None)
            if idle is None:
                return
            await run_to_end(self._executor, self._peers.pop(idle).link.close)

    def _new_agent(self, *, serves: bool, loopback: bool) -> NixlAgent:
        on_host = Region.of(self._pool).device is None
        verbs.require_lockable(self._pool.size if on_host else 0, loopback)
        return NixlAgent(
            load_bindings(), self.name.upper(), serves=serves, loopback=loopback, tcp=self._tcp
        )

    def _start_serving(self) -> None:
        self._server = self._new_agent(serves=True, loopback=self._loopback)
        self._server.register(self._pool)
        self._machine = _machine()
        address = NixlAddress(self._server.metadata(), Region.of(self._pool), self._machine)
        self.address = msgspec.msgpack.encode(address)


def _machine() -> str:
    """The same for processes that UCX's POSIX shared memory can join."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
