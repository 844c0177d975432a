"""The reader's side of a handoff: claim the lease, read, convert if needed, confirm."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Executor
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial

from kvtransfer.channel import Channel
from kvtransfer.errors import (
    BadHandle,
    IncompatibleKv,
    KvTransferError,
    TransferFailed,
    TransportUnavailable,
)
from kvtransfer.format import Fit, KvFormat, negotiate
from kvtransfer.handle import Handle, Transfer
from kvtransfer.memory import Memory, checksum, merge_blocks, spans_of
from kvtransfer.messages import Checksum, Claim, Confirm, Digest, Grant, Ok, Release
from kvtransfer.renewal import keep_alive, tell
from kvtransfer.threads import run_to_end
from kvtransfer.transports.base import Lane, NoLane, Read, Transport

log = logging.getLogger("kvtransfer")

MAX_PULLS = 64
MAX_CONVERSIONS = 4
STAGING_BYTES = 64 << 20
_MAX_REMEMBERED_ROUTES = 1024
_SLOWEST_CHECKSUM_BYTES_PER_SECOND = 100e6


@dataclass
class _Pull:
    """A claimed lease, and the tally of what has been read from it."""

    handle: Handle
    channel: Channel
    grant: Grant
    transports: list[Transport]  # The one in use, then those to fall back on.
    lane: Lane = Lane.UNKNOWN
    bytes_moved: int = 0
    descriptors: int = 0
    converted: bool = False
    saturated: int = 0

    @property
    def transport(self) -> Transport:
        return self.transports[0]


@dataclass(frozen=True)
class ReaderOptions:
    converts: bool
    require_rdma: bool
    checksums: bool
    stall_seconds: float


class Reader:
    def __init__(
        self,
        kv_format: KvFormat,
        pool: Memory,
        transports: Sequence[Transport],
        executor: Executor,
        options: ReaderOptions,
    ) -> None:
        self._format = kv_format
        self._claim = kv_format.claim(options.converts)
        self._pool = pool
        self._transports = transports
        self._executor = executor
        self._options = options
        self._pull_slots = asyncio.Semaphore(MAX_PULLS)
        self._staging_slots = asyncio.Semaphore(MAX_CONVERSIONS)
        # Kept for reuse, because a transport registers each buffer with its device once.
        self._idle_staging: list[Memory] = []
        self._farewells: set[asyncio.Task[None]] = set()
        self._routes: dict[str, tuple[Transport, Lane]] = {}  # By the sender's engine id.

    async def close(self) -> None:
        await asyncio.gather(*self._farewells, return_exceptions=True)

    async def pull(
        self, handle: Handle, into: Sequence[int], content: bytes, skip_tokens: int
    ) -> Transfer:
        started = time.perf_counter()
        async with self._claimed(handle, content) as (channel, grant):
            if into:
                pull = _Pull(handle, channel, grant, self._choose(channel, grant, handle.engine_id))
                await self._fill(pull, into, skip_tokens)
                self._announce(pull)
            else:
                pull = _Pull(handle, channel, grant, list(self._transports))
            # Had the lease ended meanwhile, the blocks might have held another prompt.
            await channel.ask(Confirm(), Ok)
        return Transfer(
            bytes_moved=pull.bytes_moved,
            descriptors=pull.descriptors,
            seconds=time.perf_counter() - started,
            transport=pull.transport.name,
            lane=pull.lane.value,
            converted=pull.converted,
            saturated=pull.saturated,
        )

    def release_later(self, handle: Handle) -> None:
        """Gives a lease up without making the caller wait for a peer that may be gone."""

        async def release() -> None:
            with suppress(KvTransferError):
                await tell(handle, Release, self._options.stall_seconds)

        if len(self._farewells) < MAX_PULLS:  # Beyond that, expiry does the job.
            task = asyncio.create_task(release())
            self._farewells.add(task)
            task.add_done_callback(self._farewells.discard)

    @asynccontextmanager
    async def _claimed(
        self, handle: Handle, content: bytes
    ) -> AsyncIterator[tuple[Channel, Grant]]:
        claim = Claim(handle.engine_id, handle.lease, handle.block_ids, handle.num_tokens, content)
        async with self._pull_slots:
            channel = await Channel.connect(handle.host, handle.port, self._options.stall_seconds)
            with closing(channel):  # Which also tells the sender to release a claimed lease.
                grant = await channel.ask(claim, Grant)
                heartbeat = asyncio.create_task(
                    keep_alive(handle, grant.lease_seconds, channel.stall_seconds)
                )
                try:
                    yield channel, grant
                except (BadHandle, IncompatibleKv, TransportUnavailable):
                    with suppress(KvTransferError):
                        await channel.ask(Release(handle.engine_id, handle.lease), Ok)
                    raise
                finally:
                    heartbeat.cancel()

    def _choose(self, channel: Channel, grant: Grant, engine_id: str) -> list[Transport]:
        """The transports to try, best first."""
        shared = [transport for transport in self._transports if transport.name in grant.transports]
        if not shared:
            raise TransportUnavailable(
                f"{channel.peer} sends KV over {list(grant.transports)} and this side reads over "
                f"{[transport.name for transport in self._transports]}. "
                "Give both the same transport"
            )
        # Finding out that there is no lane takes a connection, so it is done once for each sender.
        known = self._routes.get(engine_id)
        return shared[shared.index(known[0]) :] if known and known[0] in shared else shared

    async def _fill(self, pull: _Pull, into: Sequence[int], skip_tokens: int) -> None:
        source, handle = pull.grant.format, pull.handle
        if len(into) != self._format.blocks_for(handle.num_tokens - skip_tokens):
            raise BadHandle(
                f"the KV handle holds {handle.num_tokens} tokens, which after skipping "
                f"{skip_tokens} do not fill {len(into)} blocks of {self._format.block_size}"
            )
        if len(handle.block_ids) != source.blocks_for(handle.num_tokens):
            raise BadHandle(f"the KV handle's blocks do not hold its {handle.num_tokens} tokens")
        fit = Fit.DIRECT if source == self._format else self._negotiate(pull)
        if fit is Fit.DIRECT:
            await self._read(pull, skip_tokens // source.block_size, self._pool, into)
        else:
            await self._read_converting(pull, into, skip_tokens)

    def _negotiate(self, pull: _Pull) -> Fit:
        source = pull.grant.format
        # Checked first, because a claim holds a scale for every head of whatever shape is given.
        if source.layers * source.kv_heads > 1 << 20:
            raise IncompatibleKv(f"{pull.channel.peer} describes an impossibly large KV format")
        outcome = negotiate(source.claim(), self._claim)
        if outcome.fit not in (Fit.DIRECT, Fit.CONVERTIBLE):
            raise IncompatibleKv(f"cannot use the KV of {pull.channel.peer}: {outcome.reason}")
        return outcome.fit

    async def _read_converting(self, pull: _Pull, into: Sequence[int], skip_tokens: int) -> None:
        """Goes window by window, so the second copy stays small however long the prompt is."""
        source, size = pull.grant.format, self._format.block_size
        # A window that starts inside a source block touches one more.
        room = max(STAGING_BYTES // source.block_bytes, source.blocks_for(size) + 1)
        window = (room - 1) * source.block_size // size
        pull.converted = True
        async with self._staging(max(STAGING_BYTES, room * source.block_bytes)) as staging:
            for index in range(0, len(into), window):
                start = skip_tokens + index * size
                end = min(start + window * size, pull.handle.num_tokens)
                first, lead = divmod(start, source.block_size)
                await self._read(pull, first, staging, range(source.blocks_for(end) - first))
                blocks = into[index : index + window]
                work = partial(self._convert, staging, source, blocks, lead, lead + end - start)
                pull.saturated += await run_to_end(self._executor, work)

    @asynccontextmanager
    async def _staging(self, size: int) -> AsyncIterator[Memory]:
        async with self._staging_slots:
            staging = self._idle_staging.pop() if self._idle_staging else None
            if staging is None or staging.size < size:
                try:
                    staging = await run_to_end(self._executor, partial(self._pool.allocate, size))
                except (MemoryError, RuntimeError) as error:  # The second is torch's.
                    raise TransferFailed(f"no room to stage {size} bytes of KV: {error}") from error
            try:
                yield staging
            finally:
                self._idle_staging.append(staging)

    def _convert(
        self, staging: Memory, source: KvFormat, blocks: Sequence[int], start: int, end: int
    ) -> int:
        from kvtransfer.convert import convert_blocks

        return convert_blocks(
            staging.as_array()[: source.blocks_for(end) * source.block_bytes],
            source,
            self._pool.as_array(),
            self._format,
            destination_blocks=blocks,
            skip_tokens=start,
            num_tokens=end,
        )

    async def _read(self, pull: _Pull, first: int, memory: Memory, blocks: Sequence[int]) -> None:
        handle, grant, count = pull.handle, pull.grant, len(blocks)
        size = grant.format.block_bytes
        pieces = merge_blocks(handle.block_ids[first : first + count], blocks, size)
        while True:
            read = Read(
                channel=pull.channel,
                engine_id=handle.engine_id,
                address=grant.transports[pull.transport.name],
                first=first,
                count=count,
                pieces=pieces,
                into=memory,
                require_rdma=self._options.require_rdma or grant.require_rdma,
                has_fallback=len(pull.transports) > 1,
            )
            try:
                pull.lane = await pull.transport.read(read)
                break
            except NoLane:
                if not read.has_fallback:
                    raise
                del pull.transports[0]
        pull.bytes_moved += count * size
        pull.descriptors += len(pieces)
        if self._options.checksums or grant.checksums or not pull.lane.guards_its_bytes:
            await pull.channel.send(Checksum(first, count))
            work = partial(checksum, memory, spans_of(blocks, size))
            ours = await run_to_end(self._executor, work)
            patience = count * size / _SLOWEST_CHECKSUM_BYTES_PER_SECOND
            if (await pull.channel.expect(Digest, patience)).value != ours:
                raise TransferFailed(f"the KV from {pull.channel.peer} failed its checksum")

    def _announce(self, pull: _Pull) -> None:
        engine_id, route = pull.handle.engine_id, (pull.transport, pull.lane)
        if self._routes.get(engine_id) == route:
            return
        if len(self._routes) >= _MAX_REMEMBERED_ROUTES:
            self._routes.clear()
        self._routes[engine_id] = route
        best = self._transports[0]
        news = f"KV from {pull.channel.peer} comes over {pull.transport.name}, lane {pull.lane}"
        if pull.transport is best:
            log.info("%s", news)
        elif best.name in pull.grant.transports:
            log.warning("%s: %s has no RDMA or shared-memory lane to it", news, best.name)
        else:
            log.warning("%s: it has no %s", news, best.name)
