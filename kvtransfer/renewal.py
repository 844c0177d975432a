"""What a reader says about leases without claiming them: keep them, or end them."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kvtransfer.errors import KvTransferError, StaleHandle
from kvtransfer.handle import Handle
from kvtransfer.messages import Renew
from kvtransfer.peers import Peers

FIRST_RENEWAL_SECONDS = 0.1  # Soon, since an unknown part of the lease is already gone.
RENEWALS_PER_LEASE = 4
_SHORTEST_INTERVAL_SECONDS = 0.05

GoOn = Callable[[KvTransferError | None], bool]  # Hears how each renewal went.


async def renew(peers: Peers, handles: Sequence[Handle]) -> float:
    """Returns the shortest of the senders' lease periods."""
    asked = [peers.of(handle).notify(Renew(handle.engine_id, handle.lease)) for handle in handles]
    return min(await outcomes_of(asked))


async def outcomes_of(notices: Sequence[asyncio.Future[float | KvTransferError]]) -> list[float]:
    periods = []
    for notice in notices:
        if isinstance(outcome := await notice, KvTransferError):
            raise outcome
        periods.append(outcome)
    return periods


async def keep_alive(
    peers: Peers, handles: Sequence[Handle], lease_seconds: float, go_on: GoOn | None = None
) -> None:
    await asyncio.sleep(FIRST_RENEWAL_SECONDS)
    await _keep_renewing(peers, handles, lease_seconds, go_on)


@contextmanager
def kept_alive(peers: Peers, handle: Handle) -> Iterator[None]:
    """For a pull, which is mostly over before it needs a task for this."""
    pending: asyncio.TimerHandle | asyncio.Task[None]

    def start() -> None:
        nonlocal pending
        pending = asyncio.create_task(_keep_renewing(peers, [handle], 0.0, None))

    pending = asyncio.get_running_loop().call_later(FIRST_RENEWAL_SECONDS, start)
    try:
        yield
    finally:
        pending.cancel()


async def _keep_renewing(
    peers: Peers, handles: Sequence[Handle], lease_seconds: float, go_on: GoOn | None
) -> None:
    """`lease_seconds` sets the pace until a sender has said how long its leases last."""
    while True:
        failure = None
        try:
            lease_seconds = await renew(peers, handles)
        except KvTransferError as error:
            failure = error
        if (go_on and not go_on(failure)) or isinstance(failure, StaleHandle):
            return
        await asyncio.sleep(max(lease_seconds / RENEWALS_PER_LEASE, _SHORTEST_INTERVAL_SECONDS))
