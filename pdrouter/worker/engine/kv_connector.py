"""The engine's side of kvtransfer: offering, pulling, renewing and releasing KV, all counted."""

import asyncio
import logging
from collections.abc import Callable

from kvtransfer import (
    BadHandle,
    Handle,
    KvAgent,
    KvTransferError,
    LeaseEnd,
    StaleHandle,
    TransferFailed,
)
from pdrouter.worker.engine.handoff import FIELD, Ticket, prompt_digest
from pdrouter.worker.engine.metrics import Metrics
from pdrouter.worker.engine.scheduler import Sequence
from pdrouter.worker.errors import ApiError

log = logging.getLogger(__name__)

FIRST_RENEWAL_SECONDS = 0.1  # Soon, since an unknown part of the lease is already gone.
RENEWALS_PER_LEASE = 4
RELEASE_GRACE_SECONDS = 0.5


class Link:
    def __init__(self, agent: KvAgent, metrics: Metrics, always_recompute: bool) -> None:
        self._agent = agent
        self._metrics = metrics
        self._always_recompute = always_recompute
        self._releases: set[asyncio.Task[None]] = set()

    def offer(self, sequence: Sequence, on_end: Callable[[], None]) -> Handle:
        def ended(how: LeaseEnd) -> None:
            if how is LeaseEnd.EXPIRED:
                self._metrics.expired_leases.inc()
            on_end()

        return self._agent.offer(
            sequence.blocks, sequence.prompt_length, content=prompt_digest(sequence), on_end=ended
        )

    def withdraw(self, handle: Handle) -> None:
        self._agent.withdraw(handle)

    async def pull(self, ticket: Ticket, sequence: Sequence) -> None:
        if ticket.handle.num_tokens != sequence.prompt_length:
            raise BadHandle(
                f"the handle is for another prompt: it has {ticket.handle.num_tokens} tokens "
                f"and this prompt has {sequence.prompt_length}"
            )
        skip = sequence.computed
        lacking = skip < sequence.prompt_length - 1
        into = sequence.blocks[skip // self._agent.format.block_size :] if lacking else []
        ticket.spent = True
        transfer = await self._agent.pull(
            ticket.handle, into, content=prompt_digest(sequence), skip_tokens=skip
        )
        self._metrics.transferred(transfer)

    async def keep_alive(self, ticket: Ticket, stalled: Callable[[], bool]) -> None:
        """Renew a waiting request's lease. Returns once `stalled` has held for a whole lease."""
        await asyncio.sleep(FIRST_RENEWAL_SECONDS)
        stalls = 0
        while stalls <= RENEWALS_PER_LEASE:
            try:
                await self._agent.renew(ticket.handle)
            except StaleHandle:
                ticket.spent = True
                raise
            except KvTransferError:
                self._metrics.failed_notifications.inc()  # The pull will show if it matters.
            stalls = stalls + 1 if stalled() else 0
            await asyncio.sleep(max(ticket.lease_seconds / RENEWALS_PER_LEASE, 0.05))

    def judge(self, error: BaseException) -> ApiError | None:
        """The error that a failed load gives its client, or None to compute the prompt here."""
        self._metrics.failed_transfers.inc()
        if self._always_recompute or isinstance(error, TransferFailed):
            log.warning("Computing a prompt here, as its KV did not arrive: %s", error)
            self._metrics.recomputed_prompts.inc()
            return None
        log.warning("Refusing a request whose KV cannot be loaded: %s", error)
        return ApiError(
            500, f"cannot load the prompt's KV ({type(error).__name__}): {error}", FIELD
        )

    def release(self, ticket: Ticket) -> None:
        """Give back a handle that will not be pulled. Harmless if it is spent."""
        if not ticket.spent:
            ticket.spent = True
            task = asyncio.create_task(self._release(ticket.handle))
            self._releases.add(task)
            task.add_done_callback(self._releases.discard)

    async def _release(self, handle: Handle) -> None:
        try:
            await self._agent.release(handle)
        except KvTransferError:
            self._metrics.failed_notifications.inc()  # The lease runs out instead.

    async def close(self) -> None:
        if self._releases:
            await asyncio.wait(self._releases, timeout=RELEASE_GRACE_SECONDS)
        await self._agent.close()
