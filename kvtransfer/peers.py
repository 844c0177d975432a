"""What a reader keeps for each sender: its connections, its turns, and the notices due to it."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from kvtransfer.channel import Channel
from kvtransfer.errors import KvTransferError, TransferFailed
from kvtransfer.handle import Handle
from kvtransfer.messages import MAX_NOTICES, Claim, Grant, Noted, Notices, Ok, Release, Renew
from kvtransfer.plan import Route
from kvtransfer.sender import IDLE_SECONDS

_Outcome = float | KvTransferError  # The sender's lease period, or why it did not say.

PULLS_PER_PEER = 4
CONVERSIONS_PER_PEER = 2
MAX_WAITING_NOTICES = 1 << 16
_FAREWELL_SECONDS = 0.5


@dataclass(eq=False)
class Connection:
    """A sender describes itself once on each. A restart ends the connection, so that holds."""

    channel: Channel
    grant: Grant | None = None
    routes: list[Route] | None = None


class Peer:
    def __init__(self, host: str, port: int, stall_seconds: float) -> None:
        self.conversions = asyncio.Semaphore(CONVERSIONS_PER_PEER)
        self._address = host, port
        self._stall_seconds = stall_seconds
        self._turns = asyncio.Semaphore(PULLS_PER_PEER)
        self._stall: tuple[float, str] = float("-inf"), ""
        self._idle: dict[Connection, asyncio.TimerHandle] = {}
        self._notices: deque[tuple[Renew | Release, asyncio.Future[_Outcome]]] = deque()
        self._messenger: asyncio.Task[None] | None = None

    async def close(self) -> None:
        if self._messenger:
            await asyncio.wait([self._messenger], timeout=_FAREWELL_SECONDS)
        if self._messenger:
            self._messenger.cancel()
            await asyncio.wait([self._messenger])
        self._drop_idle()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """When a pull stalls, those in line fail with it. Or each would sit out the same stall."""
        queued_at = time.monotonic()
        async with self._turns:
            stalled_at, reason = self._stall
            if queued_at < stalled_at:
                raise TransferFailed(f"an earlier pull from the same sender failed: {reason}")
            try:
                yield
            except TransferFailed as error:
                if isinstance(error.__cause__, TimeoutError):
                    self._stall = time.monotonic(), str(error)
                    self._drop_idle()
                raise

    async def claim(self, claim: Claim) -> tuple[Connection, Grant]:
        """The caller closes the connection, or gives it to `keep`."""
        connection, reply = await self._ask(claim)
        connection.grant = connection.grant or reply
        return connection, connection.grant

    def keep(self, connection: Connection) -> None:
        # Well before the sender would close it, so that the two seldom cross.
        timer = asyncio.get_running_loop().call_later(IDLE_SECONDS / 2, self._drop, connection)
        self._idle[connection] = timer

    def notify(self, notice: Renew | Release) -> asyncio.Future[_Outcome]:
        """Sends it with all the others that gather while one batch is on its way."""
        outcome: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        if len(self._notices) >= MAX_WAITING_NOTICES:
            outcome.set_result(TransferFailed(f"{MAX_WAITING_NOTICES} notices wait for the sender"))
            return outcome
        self._notices.append((notice, outcome))
        self._messenger = self._messenger or asyncio.create_task(self._send_notices())
        return outcome

    async def _send_notices(self) -> None:
        try:
            while self._notices:
                batch = [self._notices[at] for at in range(min(len(self._notices), MAX_NOTICES))]
                for outcome in await self._deliver([notice for notice, _ in batch]):
                    self._settle(outcome)
        finally:
            self._messenger = None
            while self._notices:
                self._settle(TransferFailed("the KV agent was closed"))

    def _settle(self, outcome: _Outcome) -> None:
        if not (waiter := self._notices.popleft()[1]).done():
            waiter.set_result(outcome)

    async def _deliver(self, notices: list[Renew | Release]) -> list[_Outcome]:
        try:
            connection, noted = await self._ask(Notices(notices))
            self.keep(connection)
            if len(noted.refusals) != len(notices):
                raise TransferFailed(f"{connection.channel.peer} did not answer every notice")
        except KvTransferError as error:
            return [type(error)(str(error)) for _ in notices]
        return [one.as_error() if one else noted.lease_seconds for one in noted.refusals]

    async def _ask(self, request: Claim | Notices) -> tuple[Connection, Any]:
        while True:
            kept = self._take_idle()
            connection = kept or Connection(
                await Channel.connect(*self._address, self._stall_seconds)
            )
            kind = Noted if isinstance(request, Notices) else Ok if connection.grant else Grant
            try:
                return connection, await connection.channel.ask(request, kind)
            except BaseException as error:
                connection.channel.close()
                # The sender may have closed a kept connection just as it was taken.
                if not (kept and isinstance(error.__cause__, ConnectionError)):
                    raise

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if not connection.channel.has_input():
                return connection
            connection.channel.close()
        return None

    def _drop(self, connection: Connection) -> None:
        self._idle.pop(connection).cancel()
        connection.channel.close()

    def _drop_idle(self) -> None:
        for connection in list(self._idle):
            self._drop(connection)


class Peers:
    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        # A peer lasts while a pull, a notice or the timer of an idle connection refers to it.
        self._peers: WeakValueDictionary[tuple[str, int], Peer] = WeakValueDictionary()

    def of(self, handle: Handle) -> Peer:
        address = handle.host, handle.port
        if (peer := self._peers.get(address)) is None:
            peer = self._peers[address] = Peer(*address, self._stall_seconds)
        return peer

    async def close(self) -> None:
        await asyncio.gather(*(peer.close() for peer in self._peers.values()))
