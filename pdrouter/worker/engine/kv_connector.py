"""The engine's side of kvtransfer: offering, pulling, renewing and releasing KV, all counted."""

import asyncio
import logging
from collections.abc import Callable

from kvtransfer import (
    BadHandle,
    Handle,
    IncompatibleKv,
    KvAgent,
    KvTransferError,
    LeaseEnd,
    StaleHandle,
)
from kvtransfer.renewal import RENEWALS_PER_LEASE
from pdrouter.worker.engine.handoff import FIELD, IncomingKv, prompt_digest
from pdrouter.worker.engine.metrics import Metrics
from pdrouter.worker.engine.scheduler import Sequence
from pdrouter.worker.errors import ApiError

log = logging.getLogger(__name__)

RELEASE_GRACE_SECONDS = 0.5


class KvConnector:
    def __init__(
        self, agent: KvAgent, metrics: Metrics, recomputes: bool, engine_version: str | None
    ) -> None:
        self.engine_version = engine_version
        self._agent = agent
        self._metrics = metrics
        self._recomputes = recomputes
        self._releases: set[asyncio.Task[None]] = set()

    def offer(self, sequence: Sequence, on_end: Callable[[], None]) -> Handle:
        def ended(how: LeaseEnd) -> None:
            if how is LeaseEnd.EXPIRED:
                self._metrics.expired_leases.inc()
            on_end()

        blocks, content = self._needed_blocks(sequence), prompt_digest(sequence)
        return self._agent.offer(blocks, sequence.prompt_length, content=content, on_end=ended)

    def withdraw(self, handle: Handle) -> None:
        self._agent.withdraw(handle)

    async def pull(self, incoming: IncomingKv, sequence: Sequence) -> None:
        # As in vLLM, whose handshake hashes its version: nothing shows this before a handoff.
        if incoming.engine_version != self.engine_version:
            raise IncompatibleKv("its sender has another --engine-version. Upgrade both pools")
        if incoming.handle.num_tokens != sequence.prompt_length:
            raise BadHandle(
                f"the handle is for another prompt: it has {incoming.handle.num_tokens} tokens "
                f"and this prompt has {sequence.prompt_length}"
            )
        skip = sequence.computed
        lacking = skip < sequence.prompt_length - 1
        into = self._needed_blocks(sequence, skip) if lacking else []
        incoming.spent = True
        transfer = await self._agent.pull(
            incoming.handle, into, content=prompt_digest(sequence), skip_tokens=skip
        )
        self._metrics.transferred(transfer)

    def _needed_blocks(self, sequence: Sequence, skip: int = 0) -> list[list[int]]:
        """By cache group. Of sliding-window layers, only the window."""
        places = (each.needed_blocks(sequence.prompt_length, skip) for each in self._agent.formats)
        return [sequence.blocks[own.start : own.stop] for own in places]

    async def keep_alive(self, incoming: IncomingKv, stalled: Callable[[], bool]) -> None:
        """Renew a waiting request's lease. Returns once `stalled` has held for a whole lease."""
        stalls = 0

        def go_on(failure: KvTransferError | None) -> bool:
            nonlocal stalls
            if isinstance(failure, StaleHandle):
                incoming.spent = True
                raise failure
            if failure:
                self._metrics.failed_notifications.inc()  # The pull will show if it matters.
            stalls = stalls + 1 if stalled() else 0
            return stalls <= RENEWALS_PER_LEASE

        await self._agent.keep_alive(incoming.handle, incoming.lease_seconds, go_on)

    def judge(self, error: BaseException) -> ApiError | None:
        """The error that a failed load gives its client, or None to compute the prompt here."""
        self._metrics.failed_transfers.inc()
        if self._recomputes:
            log.warning("Computing a prompt here, as its KV did not arrive: %s", error)
            self._metrics.recomputed_prompts.inc()
            return None
        log.warning("Refusing a request whose KV cannot be loaded: %s", error)
        return ApiError(
            500, f"cannot load the prompt's KV ({type(error).__name__}): {error}", FIELD
        )

    def release(self, incoming: IncomingKv) -> None:
        """Give back a handle that will not be pulled. Harmless if it is spent."""
        if not incoming.spent:
            incoming.spent = True
            task = asyncio.create_task(self._release(incoming.handle))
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
