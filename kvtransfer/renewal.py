"""What a reader says about a lease without claiming it: keep it, or end it."""

import asyncio
from collections.abc import Callable
from contextlib import closing

from kvtransfer.channel import Channel
from kvtransfer.errors import KvTransferError, StaleHandle
from kvtransfer.handle import Handle
from kvtransfer.messages import Ok, Release, Renew

FIRST_RENEWAL_SECONDS = 0.1  # Soon, since an unknown part of the lease is already gone.
RENEWALS_PER_LEASE = 4
_SHORTEST_INTERVAL_SECONDS = 0.05

GoOn = Callable[[KvTransferError | None], bool]  # Hears how each renewal went.


async def tell(handle: Handle, kind: type[Renew | Release], stall_seconds: float) -> None:
    with closing(await Channel.connect(handle.host, handle.port, stall_seconds)) as channel:
        await channel.ask(kind(handle.engine_id, handle.lease), Ok)


async def keep_alive(
    handle: Handle, lease_seconds: float, stall_seconds: float, go_on: GoOn | None = None
) -> None:
    await asyncio.sleep(FIRST_RENEWAL_SECONDS)
    while True:
        failure = None
        try:
            await tell(handle, Renew, stall_seconds)
        except KvTransferError as error:
            failure = error
        if (go_on and not go_on(failure)) or isinstance(failure, StaleHandle):
            return
        await asyncio.sleep(max(lease_seconds / RENEWALS_PER_LEASE, _SHORTEST_INTERVAL_SECONDS))
