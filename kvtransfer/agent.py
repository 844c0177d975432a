"""One pool's end of KV handoffs: it offers its own blocks and pulls those of others."""

import asyncio
import ipaddress
import logging
import math
import secrets
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

from kvtransfer.errors import BadHandle, TransferFailed, TransportUnavailable
from kvtransfer.format import MAX_RANKS, KvFormat, claim_of
from kvtransfer.handle import Handle, LeaseEnd, Transfer
from kvtransfer.leases import Lease, Leases
from kvtransfer.memory import as_memory, missing_for_conversion
from kvtransfer.messages import Grant
from kvtransfer.pool import BlockIds, Pool
from kvtransfer.reader import MAX_PULLS, Reader, ReaderOptions
from kvtransfer.renewal import GoOn, keep_alive, outcomes_of, renew
from kvtransfer.sender import MAX_CONNECTIONS, Sender
from kvtransfer.staging import MAX_CONVERSIONS
from kvtransfer.transports import TRANSPORTS, start_transports
from kvtransfer.transports.base import is_loopback

log = logging.getLogger("kvtransfer")

Handles = Handle | Sequence[Handle]  # One from each tensor-parallel rank of the sender, in order.


class KvAgent:
    """Call every method on one event loop. None of them blocks it.

    `pool` is one contiguous buffer of whole blocks: a writable bytes-like object, a numpy array or
    a torch tensor. With a list of formats it holds `blocks[0]` blocks of the first cache group,
    then those of the next. A peer that is silent for `stall_seconds` counts as gone.
    """

    def __init__(
        self,
        format: KvFormat | Sequence[KvFormat],  # noqa: A002
        pool: Any,
        *,
        blocks: Sequence[int] | None = None,
        transport: str = "auto",
        host: str = "127.0.0.1",
        port: int = 0,
        advertise_host: str | None = None,
        lease_seconds: float = 30.0,
        require_rdma: bool = False,
        checksums: bool = False,
        stall_seconds: float = 5.0,
    ) -> None:
        if transport not in TRANSPORTS:
            raise TransportUnavailable(
                f"there is no transport {transport!r}. Choose from {', '.join(TRANSPORTS)}"
            )
        if not (0 < lease_seconds < math.inf and 0 < stall_seconds < math.inf):
            raise ValueError("lease_seconds and stall_seconds must be finite and above 0")
        self.formats = (format,) if isinstance(format, KvFormat) else tuple(format)
        self._pool = Pool(self.formats, as_memory(pool), blocks)
        self.format = self.formats[0]
        self.transport_name = transport  # After `start`, what "auto" turned out to be.
        self.converts = not missing_for_conversion(self._pool.memory)
        self.claim = claim_of(self.formats, self.converts)
        self._host, self._port, self._advertise_host = host, port, advertise_host
        self._options = ReaderOptions(self.converts, require_rdma, checksums, stall_seconds)
        self._leases = Leases(lease_seconds, self._pool.rank, self._pool.ranks)
        self._resources: AsyncExitStack | None = None
        self._reader: Reader | None = None
        self._pulls: set[asyncio.Task[Transfer]] = set()

    @property
    def active_leases(self) -> int:
        return len(self._leases)

    async def start(self) -> None:
        if self._resources is not None:
            raise RuntimeError("a KvAgent starts only once")
        async with AsyncExitStack() as stack:
            # Threads are made on demand. One for each possible user, so none waits for another.
            executor = ThreadPoolExecutor(
                MAX_CONNECTIONS + MAX_PULLS + MAX_CONVERSIONS, "kvtransfer"
            )
            stack.callback(executor.shutdown, wait=False)
            listener = stack.enter_context(await self._bind())
            address, self._port = listener.getsockname()[:2]
            self._advertise_host = self._advertise_host or await _own_name(self._host, address)
            options = self._options
            transports = await start_transports(
                self.transport_name,
                self._pool.memory,
                executor,
                loopback=is_loopback(address),
                require_rdma=options.require_rdma,
            )
            for transport in transports:
                stack.push_async_callback(transport.close)
            grant = Grant(
                formats=self.formats,
                starts=self._pool.starts,
                transports={transport.name: transport.address for transport in transports},
                require_rdma=options.require_rdma,
                checksums=options.checksums,
            )
            stack.callback(self._leases.end_all)
            sender = Sender(
                listener,
                self._leases,
                self._pool.memory,
                grant,
                transports,
                executor,
                options.stall_seconds,
            )
            stack.push_async_callback(sender.close)
            self._reader = Reader(self._pool, transports, executor, options)
            stack.push_async_callback(self._reader.peers.close)
            stack.push_async_callback(self._stop_pulls)
            self._resources = stack.pop_all()
        self.transport_name = transports[0].name
        log.info(
            "KV transport: %s, control port %s:%d", self.transport_name, self._host, self._port
        )
        if missing := missing_for_conversion(self._pool.memory):
            log.warning("to convert KV of other formats, install %s", " and ".join(missing))

    async def close(self) -> None:
        """Fails running pulls and releases every lease."""
        self._reader = None
        if self._resources is not None:
            await self._resources.aclose()

    def offer(
        self,
        block_ids: BlockIds,
        num_tokens: int,
        *,
        content: bytes,
        on_end: Callable[[LeaseEnd], None],
    ) -> Handle:
        """Lends blocks, which must not change until `on_end` is called. It is called once.

        `content` is a digest of the prompt. A pull with another digest is refused.
        """
        self._running_reader()
        groups = self._pool.source(block_ids, num_tokens)
        handle = Handle(
            engine_id=self._leases.engine_id,
            host=self._advertise_host or self._host,
            port=self._port,
            lease=secrets.token_hex(16),
            block_ids=tuple(block for group in groups for block in group),
            num_tokens=num_tokens,
            group_sizes=tuple(map(len, groups)),
            first_tokens=tuple(
                kv_format.first_token(len(blocks), num_tokens)
                for kv_format, blocks in zip(self.formats, groups, strict=True)
            ),
        )
        self._leases.add(Lease(handle.lease, groups, num_tokens, content, on_end))
        return handle

    def withdraw(self, handle: Handle) -> None:
        """Ends a lease of this agent's own. Harmless if it has ended."""
        self._leases.end(handle.lease, LeaseEnd.RELEASED)

    async def pull(
        self, handle: Handles, into: BlockIds, *, content: bytes, skip_tokens: int = 0
    ) -> Transfer:
        """Fills the blocks `into` with the prompt's tokens from `skip_tokens` on.

        This uses the handle up, even if it fails or `into` is empty. After a failure the blocks
        hold nothing of use, and nothing is still writing to them.
        """
        reader, handles = self._running_reader(), _listed(handle)

        async def pull() -> Transfer:
            groups = self._pool.destination(into, skip_tokens)
            return await reader.pull(handles, groups, content, skip_tokens)

        def release_unless_read(task: asyncio.Task[Transfer]) -> None:
            if task.cancelled() or task.exception():  # A claim may not have reached each sender.
                reader.release(handles)

        task = asyncio.create_task(pull())
        task.add_done_callback(release_unless_read)
        return await self._own_task(task)

    async def renew(self, handle: Handles) -> None:
        """Restarts the lease's clock. Raises StaleHandle if it has ended."""
        reader = self._running_reader()
        await renew(reader.peers, reader.own_share(_listed(handle)))

    async def keep_alive(
        self, handle: Handles, lease_seconds: float, go_on: GoOn | None = None
    ) -> None:
        """Renews the lease until it ends, this is cancelled, or `go_on` returns False."""
        reader = self._running_reader()
        await keep_alive(reader.peers, reader.own_share(_listed(handle)), lease_seconds, go_on)

    async def release(self, handle: Handles) -> None:
        """Gives a lease up unread. Harmless if it has ended, or if a pull has claimed it."""
        await outcomes_of(self._running_reader().release(_listed(handle)))

    async def _own_task(self, task: asyncio.Task[Transfer]) -> Transfer:
        """Awaits a pull that `close` can stop without cancelling the caller."""
        self._pulls.add(task)
        task.add_done_callback(self._pulls.discard)
        try:
            return await task
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if self._reader is None and caller is not None and not caller.cancelling():
                raise TransferFailed("the KV agent was closed during the pull") from None
            raise

    async def _stop_pulls(self) -> None:
        for task in self._pulls:
            task.cancel()
        await asyncio.gather(*self._pulls, return_exceptions=True)

    def _running_reader(self) -> Reader:
        if self._reader is None:
            raise TransferFailed("the KV agent is not running: it was closed, or never started")
        return self._reader

    async def _bind(self) -> socket.socket:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                self._host or "0.0.0.0", self._port, type=socket.SOCK_STREAM
            )
            family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            listener = socket.create_server(address, family=family, backlog=MAX_CONNECTIONS)
        except (OSError, UnicodeError) as error:
            raise TransportUnavailable(
                f"cannot listen for KV readers on {self._host}:{self._port}: {error}. "
                "Choose another host or port"
            ) from error
        listener.setblocking(False)
        return listener


def _listed(handle: Handles) -> Sequence[Handle]:
    handles = [handle] if isinstance(handle, Handle) else list(handle)
    if not 1 <= len(handles) <= MAX_RANKS:
        raise BadHandle(f"give one KV handle for each of the sender's 1 to {MAX_RANKS} ranks")
    return handles


async def _own_name(host: str, bound: str) -> str:
    """Where peers find a listener. For a wildcard, that is this machine's own address."""
    if not ipaddress.ip_address(bound).is_unspecified:
        return host
    name = socket.gethostname()
    try:
        address = await asyncio.to_thread(socket.gethostbyname, name)
    except OSError:
        return name
    if is_loopback(address):
        log.warning("%s resolves to %s; set the advertised KV host for remote peers", name, address)
    return address
