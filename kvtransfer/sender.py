"""The sender's control port: it answers readers about the leases that it holds."""

import asyncio
import hmac
import logging
import socket
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial

from kvtransfer.channel import Channel
from kvtransfer.errors import BadHandle, KvTransferError, StaleHandle, TransferFailed
from kvtransfer.handle import LeaseEnd
from kvtransfer.leases import Lease, Leases
from kvtransfer.memory import Memory, Span, checksum, spans_of
from kvtransfer.messages import (
    Checksum,
    Claim,
    Confirm,
    Decline,
    Digest,
    Fetch,
    Grant,
    Message,
    Noted,
    Notices,
    Ok,
    Refusal,
    Release,
    Renew,
    Stripe,
)
from kvtransfer.threads import run_to_end
from kvtransfer.transports.base import Transport

log = logging.getLogger("kvtransfer")

MAX_CONNECTIONS = 256
IDLE_SECONDS = 60.0


class Sender:
    def __init__(
        self,
        listener: socket.socket,
        leases: Leases,
        pool: Memory,
        grant: Grant,
        transports: Sequence[Transport],
        executor: Executor,
        stall_seconds: float,
    ) -> None:
        self._listener = listener
        self._leases = leases
        self._pool = pool
        self._grant = grant
        self._transports = {transport.name: transport for transport in transports}
        self._executor = executor
        self._stall_seconds = stall_seconds
        self._connections: set[asyncio.Task[None]] = set()
        self._idle: dict[Channel, asyncio.Task[None]] = {}  # The longest idle comes first.
        self._loop = asyncio.get_running_loop()
        self._listen()

    async def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, address = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # Out of descriptors: trying again at once would only spin.
            log.warning("cannot accept a KV reader: %s", error)
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(0.5, self._listen)
            return
        try:
            channel = Channel(sock, address[0], self._stall_seconds)
        except OSError:  # It has hung up already.
            sock.close()
            return
        if len(self._connections) >= MAX_CONNECTIONS:
            if not self._idle:
                log.warning("turned a KV reader away: %d connections are busy", MAX_CONNECTIONS)
                channel.close()
                return
            self._idle.pop(next(iter(self._idle))).cancel()  # Its reader will connect again.
        task = self._loop.create_task(self._converse(channel))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: channel.close())

    async def _converse(self, channel: Channel) -> None:
        welcome: Grant | Ok = self._grant
        try:
            request = await channel.receive(self._stall_seconds)
            while True:
                match request:
                    case Claim():
                        await self._lend(channel, request, welcome)
                        welcome = Ok()
                    case Notices(notices):
                        refusals = [self._note(notice) for notice in notices]
                        await channel.send(Noted(refusals, self._leases.seconds))
                    case _:
                        raise TransferFailed(f"{type(request).__name__} needs a claimed lease")
                request = await self._next_request(channel)
        except KvTransferError as error:
            log.debug("KV reader %s: %s", channel.peer, error)
            with suppress(TransferFailed):
                await channel.send(Refusal.of(error))

    async def _next_request(self, channel: Channel) -> Message:
        if task := asyncio.current_task():
            self._idle[channel] = task
        try:
            return await channel.receive(IDLE_SECONDS)
        finally:
            self._idle.pop(channel, None)

    def _note(self, notice: Renew | Release) -> Refusal | None:
        try:
            lease = self._leases.find(notice.engine_id, notice.lease)
            if isinstance(notice, Renew):
                self._leases.renew(lease)
            else:
                # A claim belongs to its connection: a copy of the handle cannot spoil that read.
                self._leases.admit(lease, notice.rank, notice.ranks)
                self._leases.finish(lease, notice.rank, LeaseEnd.RELEASED)
        except (BadHandle, StaleHandle) as error:
            return Refusal.of(error) if isinstance(notice, Renew) else None
        return None

    def _verify(self, claim: Claim) -> Lease:
        lease = self._leases.find(claim.engine_id, claim.lease)
        self._leases.admit(lease, claim.rank, claim.ranks)
        if not hmac.compare_digest(claim.content, lease.content):
            fault = "was made for another prompt. Send both workers the same one"
        elif (claim.groups, claim.num_tokens) != (lease.groups, lease.num_tokens):
            fault = "names other blocks or tokens than were offered. Pass it on unchanged"
        else:
            return lease
        self._leases.finish(lease, claim.rank, LeaseEnd.RELEASED)
        raise BadHandle(f"the KV handle {fault}")

    async def _lend(self, channel: Channel, claim: Claim, welcome: Grant | Ok) -> None:
        """Serves a claim. However that ends, so does the reader's part in the lease."""
        lease, how = self._verify(claim), LeaseEnd.RELEASED

        def on_lease_end(grace: float) -> None:
            lease.claims[claim.rank] = lambda: limit.reschedule(self._loop.time() + grace)

        try:
            # The lease is the only clock: a one-sided reader is silent while it reads.
            async with asyncio.timeout(None) as limit:
                on_lease_end(self._stall_seconds)
                self._leases.renew(lease)
                await channel.send(welcome)
                while True:
                    request = await channel.receive(None)
                    self._leases.check(lease)
                    if isinstance(request, Confirm | Decline):
                        how = LeaseEnd.READ if isinstance(request, Confirm) else how
                        break
                    # Once the lease ends, its blocks hold another prompt: stop sending at once.
                    on_lease_end(0.0 if isinstance(request, Fetch) else self._stall_seconds)
                    await self._answer(channel, lease, request)
                    on_lease_end(self._stall_seconds)
        except TimeoutError:
            # Blocks may be half sent, so the reader could mistake a refusal for KV.
            with suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)
            raise TransferFailed("its lease ended while it was reading") from None
        finally:
            self._leases.finish(lease, claim.rank, how)
        await channel.send(Ok())

    async def _answer(self, channel: Channel, lease: Lease, request: Message) -> None:
        match request:
            case Fetch(name, stripes) if name in self._transports:
                await self._transports[name].serve(channel, request, self._spans(lease, stripes))
            case Checksum(stripes):
                work = partial(checksum, self._pool, self._spans(lease, stripes))
                digest = await run_to_end(self._executor, work)
                self._leases.check(lease)
                await channel.send(Digest(digest))
            case _:
                raise TransferFailed(f"this sender cannot answer that {type(request).__name__}")

    def _spans(self, lease: Lease, stripes: Sequence[Stripe]) -> list[Span]:
        named = [stripe.group for stripe in stripes]
        if len(set(named)) != len(named) or max(named, default=0) >= len(lease.groups):
            raise BadHandle(f"the KV lease holds {len(lease.groups)} groups, each to be named once")
        spans = []
        for stripe in stripes:
            blocks, size = lease.groups[stripe.group], self._grant.formats[stripe.group].block_bytes
            if stripe.first + stripe.count > len(blocks) or stripe.offset + stripe.length > size:
                raise BadHandle(f"the KV lease holds only {len(blocks)} blocks of {size} bytes")
            spans += spans_of(self._grant.offsets(stripe, blocks), stripe.length)
        return spans
