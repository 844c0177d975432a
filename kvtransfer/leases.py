"""The sender's record of offered blocks. Each lease ends exactly once."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from kvtransfer.errors import BadHandle, StaleHandle
from kvtransfer.format import share
from kvtransfer.handle import LeaseEnd

log = logging.getLogger("kvtransfer")


@dataclass(eq=False)
class Lease:
    """Each reader rank that shares this sender's heads has a part in it."""

    token: str
    groups: tuple[tuple[int, ...], ...]
    num_tokens: int
    content: bytes
    on_end: Callable[[LeaseEnd], None]
    ranks: int | None = None  # The reader's width, from the first rank to speak.
    claims: dict[int, Callable[[], None]] = field(default_factory=dict)  # Told when it ends.
    finished: dict[int, LeaseEnd] = field(default_factory=dict)


class Leases:
    def __init__(self, seconds: float, rank: int, ranks: int) -> None:
        self.seconds = seconds
        self._rank, self._ranks = rank, ranks
        # New for each start, so a handle from before a restart is told apart.
        self.engine_id = secrets.token_hex(16)
        self._held: dict[str, Lease] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return len(self._held)

    def add(self, lease: Lease) -> None:
        self._held[lease.token] = lease
        self.renew(lease)

    def find(self, engine_id: str, token: str) -> Lease:
        if engine_id != self.engine_id:
            raise StaleHandle("the sender has restarted since it made the KV handle. Prefill again")
        if (lease := self._held.get(token)) is None:
            raise StaleHandle("the KV handle was used, has expired or is unknown. Prefill again")
        return lease

    def check(self, lease: Lease) -> None:
        if lease.token not in self._held:
            raise StaleHandle("the KV lease ended while its blocks were being read. Prefill again")

    def renew(self, lease: Lease) -> None:
        if timer := self._timers.get(lease.token):
            timer.cancel()
        self._timers[lease.token] = asyncio.get_running_loop().call_later(
            self.seconds, self.end, lease.token, LeaseEnd.EXPIRED
        )

    def admit(self, lease: Lease, rank: int, ranks: int) -> None:
        """Raises unless that reader rank has a part in the lease that is still open."""
        if lease.ranks not in (None, ranks) or rank in lease.claims or rank in lease.finished:
            raise StaleHandle("the KV handle is used by another read. Prefill again")
        if rank not in share(ranks, self._rank, self._ranks):
            raise BadHandle(
                f"rank {rank} of {ranks} has no part in the KV of rank {self._rank} of "
                f"{self._ranks}. Pass on the handles of every rank, in order"
            )
        lease.ranks = ranks

    def finish(self, lease: Lease, rank: int, how: LeaseEnd) -> None:
        """An admitted rank is done. The last one ends the lease."""
        lease.claims.pop(rank, None)
        lease.finished[rank] = how
        if len(lease.finished) == len(share(lease.ranks or 1, self._rank, self._ranks)):
            read = set(lease.finished.values()) == {LeaseEnd.READ}
            self.end(lease.token, LeaseEnd.READ if read else LeaseEnd.RELEASED)

    def end(self, token: str, how: LeaseEnd) -> None:
        if (lease := self._held.pop(token, None)) is None:
            return
        self._timers.pop(token).cancel()
        for notify in lease.claims.values():
            notify()
        try:
            lease.on_end(how)
        except Exception:
            log.exception("the on_end callback of a KV lease failed")

    def end_all(self) -> None:
        for token in list(self._held):
            self.end(token, LeaseEnd.RELEASED)
