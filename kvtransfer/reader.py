"""The reader's side of a handoff: with each sender, claim the lease, read, and confirm."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Executor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from kvtransfer.channel import Channel
from kvtransfer.errors import (
    BadHandle,
    IncompatibleKv,
    KvTransferError,
    TransferFailed,
    TransportUnavailable,
)
from kvtransfer.format import share
from kvtransfer.handle import Handle, Transfer
from kvtransfer.memory import Memory, Piece, checksum, merge, spans_of
from kvtransfer.messages import (
    Checksum,
    Claim,
    Confirm,
    Decline,
    Digest,
    Grant,
    Ok,
    Release,
    Stripe,
)
from kvtransfer.peers import Connection, Peer, Peers
from kvtransfer.plan import Move, moves_for, routes_between
from kvtransfer.pool import Groups, Pool
from kvtransfer.renewal import kept_alive
from kvtransfer.staging import Staging
from kvtransfer.threads import run_to_end, together
from kvtransfer.transports.base import Lane, NoLane, Read, Transport

log = logging.getLogger("kvtransfer")

MAX_PULLS = 256
_MAX_REMEMBERED_SENDERS = 1024
_SLOWEST_CHECKSUM_BYTES_PER_SECOND = 100e6


@dataclass
class _Pull:
    """One sender's claimed lease, and the tally of what has been read from it."""

    handle: Handle
    peer: Peer
    connection: Connection
    grant: Grant
    transports: list[Transport]  # The one in use, then those to fall back on.
    lane: Lane = Lane.UNKNOWN
    bytes_moved: int = 0
    descriptors: int = 0
    converted: bool = False
    saturated: int = 0
    first_tokens: dict[int, int] = field(default_factory=dict)  # By the reader's group.

    @property
    def channel(self) -> Channel:
        return self.connection.channel

    @property
    def transport(self) -> Transport:
        return self.transports[0]

    def pieces(self, stripe: Stripe, offsets: Sequence[int]) -> list[Piece]:
        sources = self.grant.offsets(stripe, self.handle.groups[stripe.group])
        return merge(sources, offsets, stripe.length)


@dataclass(frozen=True)
class ReaderOptions:
    converts: bool
    require_rdma: bool
    checksums: bool
    stall_seconds: float


class Reader:
    def __init__(
        self,
        pool: Pool,
        transports: Sequence[Transport],
        executor: Executor,
        options: ReaderOptions,
    ) -> None:
        self.peers = Peers(options.stall_seconds)
        self._pool = pool
        self._transports = transports
        self._executor = executor
        self._options = options
        self._slots = asyncio.Semaphore(MAX_PULLS)
        self._staging = Staging(pool, executor)
        self._lanes: dict[str, tuple[Transport, Lane]] = {}  # By the sender's engine id.

    def own_share(self, handles: Sequence[Handle]) -> list[Handle]:
        """Of one handle for each of a sender's ranks, those that this rank answers for."""
        return [handles[rank] for rank in self._senders(handles)]

    def release(self, handles: Sequence[Handle]) -> list[asyncio.Future[float | KvTransferError]]:
        """The caller need not wait for a peer that may be gone."""
        rank, ranks = self._pool.rank, self._pool.ranks
        return [
            self.peers.of(handle).notify(Release(handle.engine_id, handle.lease, rank, ranks))
            for handle in self.own_share(handles)
        ]

    async def pull(
        self, handles: Sequence[Handle], into: Groups, content: bytes, skip_tokens: int
    ) -> Transfer:
        started = time.perf_counter()
        pull_from = partial(self._pull_from, handles, into, content, skip_tokens)
        pulls = await together([pull_from(rank) for rank in self._senders(handles)])
        tokens = pulls[0].handle.num_tokens
        first_tokens = tuple(
            max(pull.first_tokens.get(group, tokens) for pull in pulls)
            for group in range(len(into))
        )
        await self._zero_before(first_tokens, into, tokens)
        return Transfer(
            bytes_moved=sum(pull.bytes_moved for pull in pulls),
            descriptors=sum(pull.descriptors for pull in pulls),
            seconds=time.perf_counter() - started,
            transport=pulls[0].transport.name,
            lane=pulls[0].lane.value,
            converted=any(pull.converted for pull in pulls),
            saturated=sum(pull.saturated for pull in pulls),
            first_tokens=first_tokens,
        )

    def _senders(self, handles: Sequence[Handle]) -> range:
        return share(len(handles), self._pool.rank, self._pool.ranks)

    async def _pull_from(
        self, handles: Sequence[Handle], into: Groups, content: bytes, skip_tokens: int, rank: int
    ) -> _Pull:
        async with self._claimed(handles[rank], content) as pull:
            if any(into):
                self._check(pull, handles, rank, into, skip_tokens)
                await self._fill(pull, into)
            # Had the lease ended meanwhile, the blocks might have held another prompt.
            await pull.channel.ask(Confirm(), Ok)
        return pull

    @asynccontextmanager
    async def _claimed(self, handle: Handle, content: bytes) -> AsyncIterator[_Pull]:
        peer, pool = self.peers.of(handle), self._pool
        prompt = handle.groups, handle.num_tokens, content
        claim = Claim(handle.engine_id, handle.lease, *prompt, pool.rank, pool.ranks)
        with kept_alive(self.peers, handle):
            async with peer.turn(), self._slots:
                connection, grant = await peer.claim(claim)
                try:
                    try:
                        yield _Pull(handle, peer, connection, grant, list(self._transports))
                    except (BadHandle, IncompatibleKv, TransportUnavailable):
                        with suppress(KvTransferError):
                            await connection.channel.ask(Decline(), Ok)
                        raise
                except BaseException:
                    connection.channel.close()  # Which also ends the claim.
                    raise
                peer.keep(connection)

    def _check(
        self, pull: _Pull, handles: Sequence[Handle], rank: int, into: Groups, skip_tokens: int
    ) -> None:
        tokens, source = pull.handle.num_tokens, pull.grant.formats[0]
        if (source.rank, source.ranks, tokens) != (rank, len(handles), handles[0].num_tokens):
            raise BadHandle(
                f"the KV handle of rank {source.rank} of {source.ranks} was given as that of rank "
                f"{rank} of {len(handles)}. Pass on one prompt's handles from every rank, in order"
            )
        for kv_format, blocks in zip(self._pool.formats, into, strict=True):
            if not kv_format.can_hand_off(len(blocks), tokens, skip_tokens):
                raise BadHandle(
                    f"the KV handle holds {tokens} tokens, which after skipping {skip_tokens} "
                    f"do not fill {len(blocks)} blocks of {kv_format.block_size}"
                )

    def _choose(self, pull: _Pull) -> list[Transport]:
        """The transports to try, best first."""
        offered = pull.grant.transports
        shared = [transport for transport in self._transports if transport.name in offered]
        if not shared:
            raise TransportUnavailable(
                f"{pull.channel.peer} sends KV over {list(offered)} and this side reads over "
                f"{[transport.name for transport in self._transports]}. "
                "Give both the same transport"
            )
        # Finding out that there is no lane takes a connection, so it is done once for each sender.
        known = self._lanes.get(pull.handle.engine_id)
        return shared[shared.index(known[0]) :] if known and known[0] in shared else shared

    async def _fill(self, pull: _Pull, into: Groups) -> None:
        connection, theirs = pull.connection, pull.grant.formats
        pull.transports = self._choose(pull)
        connection.routes = connection.routes or routes_between(
            theirs, self._pool.formats, self._options.converts, pull.channel.peer
        )
        moves = moves_for(connection.routes, pull.handle, theirs, into)
        pull.first_tokens = {move.route.group: move.start for move in moves}
        stripes, pieces, staged = [], [], []
        for move in moves:
            route = move.route
            if not route.direct:
                staged.append(move)
            elif route.heads:
                (stripe,) = move.stripes()
                blocks = move.blocks[-stripe.count :]
                offsets = self._pool.offsets(route.group, blocks, route.destination_offset)
                stripes.append(stripe)
                pieces += pull.pieces(stripe, offsets)
        if stripes:
            await self._read(pull, stripes, pieces, self._pool.memory)
        if staged:
            await self._read_converting(pull, staged)
        if pull.bytes_moved:
            self._announce(pull)

    async def _read_converting(self, pull: _Pull, moves: Sequence[Move]) -> None:
        async def read(stripe: Stripe, memory: Memory, offsets: Sequence[int]) -> None:
            await self._read(pull, [stripe], pull.pieces(stripe, offsets), memory)

        pull.converted = True
        async with pull.peer.conversions:
            pull.saturated = await self._staging.convert(moves, read)

    async def _read(
        self, pull: _Pull, stripes: list[Stripe], pieces: list[Piece], memory: Memory
    ) -> None:
        while True:
            read = Read(
                channel=pull.channel,
                engine_id=pull.handle.engine_id,
                address=pull.grant.transports[pull.transport.name],
                stripes=stripes,
                pieces=pieces,
                into=memory,
                require_rdma=self._options.require_rdma or pull.grant.require_rdma,
                has_fallback=len(pull.transports) > 1,
            )
            try:
                pull.lane = await pull.transport.read(read)
                break
            except NoLane:
                if not read.has_fallback:
                    raise
                del pull.transports[0]
        pull.bytes_moved += read.size
        pull.descriptors += len(pieces)
        if self._options.checksums or pull.grant.checksums or not pull.lane.guards_its_bytes:
            await pull.channel.send(Checksum(stripes))
            ours = await run_to_end(self._executor, partial(checksum, memory, read.destination))
            patience = read.size / _SLOWEST_CHECKSUM_BYTES_PER_SECOND
            if (await pull.channel.expect(Digest, patience)).value != ours:
                raise TransferFailed(f"the KV from {pull.channel.peer} failed its checksum")

    async def _zero_before(self, first_tokens: Sequence[int], into: Groups, tokens: int) -> None:
        """Clears the blocks that no token reached, which would still hold another prompt's KV."""
        spans = []
        for group, kv_format in enumerate(self._pool.formats):
            blocks, first = into[group], first_tokens[group]
            reached = kv_format.blocks_for(tokens) - first // kv_format.block_size
            if missed := blocks if first == tokens else blocks[: len(blocks) - reached]:
                spans += spans_of(self._pool.offsets(group, missed), kv_format.block_bytes)
        if spans:
            await run_to_end(self._executor, partial(self._pool.memory.zero, spans))

    def _announce(self, pull: _Pull) -> None:
        engine_id, way = pull.handle.engine_id, (pull.transport, pull.lane)
        if self._lanes.get(engine_id) == way:
            return
        if len(self._lanes) >= _MAX_REMEMBERED_SENDERS:
            self._lanes.clear()
        self._lanes[engine_id] = way
        best = self._transports[0]
        news = f"KV from {pull.channel.peer} comes over {pull.transport.name}, lane {pull.lane}"
        if pull.transport is best:
            log.info("%s", news)
        elif best.name in pull.grant.transports:
            log.warning("%s: %s has no RDMA or shared-memory lane to it", news, best.name)
        else:
            log.warning("%s: it has no %s", news, best.name)
