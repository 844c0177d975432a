"""Listens to one worker's KV events, and asks its replay socket for what was missed."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from pdrouter.gateway.kv_events import zmtp
from pdrouter.gateway.kv_events.mirror import Batch, Mirror
from pdrouter.gateway.pacer import Pacer, Steps

LIVE_BYTES = 2 * zmtp.MAX_FRAME_BYTES
REPLAY_BYTES = zmtp.MAX_FRAME_BYTES
LAG_SECONDS = 1.0
CONNECT_SECONDS = 5.0
RECONNECT_SECONDS = (0.1, 1.0)  # The first pause and the longest.
SILENCE_WARNING_SECONDS = 30.0
REPLAY_SECONDS = 2.0  # Of silence.
REPLAY_REQUESTS = 64
END_OF_REPLAY = 256**zmtp.NUMBER_BYTES - 1
SUBSCRIBE_TO_ALL = [b"\x01"]

log = logging.getLogger(__name__)


class Shared:
    """The time and memory that all of a fleet's subscribers have between them."""

    def __init__(self) -> None:
        self.pacer = Pacer()
        # Apart, because a live batch keeps its room while the gap before it is replayed.
        self.live, self.replay = zmtp.Budget(LIVE_BYTES), zmtp.Budget(REPLAY_BYTES)


class Subscriber:
    def __init__(
        self, shared: Shared, mirror: Mirror, address: str, replay_address: str | None
    ) -> None:
        self._shared = shared
        self._pace = shared.pacer.run
        self._mirror = mirror
        self._name = mirror.holdings.name
        self._address = address
        self._replay_address = replay_address
        self._loop = asyncio.get_running_loop()
        self._last_live = -1
        self._has_lagged = False

    async def run(self) -> None:
        pause, longest = RECONNECT_SECONDS
        warn_at: float | None = self._loop.time() + SILENCE_WARNING_SECONDS
        while True:
            was_connected = False
            try:
                async with zmtp.connect(
                    self._address, b"SUB", SUBSCRIBE_TO_ALL, self._shared.live, CONNECT_SECONDS
                ) as live:
                    was_connected = True
                    await self._follow(live)
            except (OSError, UnicodeError) as error:  # The second is for a bad host name.
                cause = str(error) or "it timed out"
            if was_connected:
                log.warning("the KV events of worker %r have stopped: %s", self._name, cause)
                warn_at = self._loop.time() + SILENCE_WARNING_SECONDS
            elif warn_at is not None and self._loop.time() >= warn_at:
                text = "worker %r publishes no KV events at %s: %s. Check its flags and `kv_events`"
                log.warning(text, self._name, self._address, cause)
                warn_at = None
            await asyncio.sleep(pause)
            pause = min(2 * pause, longest)

    async def _follow(self, live: zmtp.Connection) -> NoReturn:
        log.info("following the KV events of worker %r", self._name)
        self._last_live, self._has_lagged = -1, False
        try:
            await self._resume()
            while True:
                lag = self._loop.call_later(LAG_SECONDS, self._note_lag)
                try:
                    await self._drain(live)
                finally:
                    lag.cancel()
                self._mirror.set_heard(True)
                await live.wait()
        finally:
            self._mirror.set_heard(False)

    def _note_lag(self) -> None:
        self._mirror.set_lagging()
        if not self._has_lagged:
            self._has_lagged = True
            text = "the index lags behind the KV events of worker %r, and is not used meanwhile"
            log.warning(text, self._name)

    async def _resume(self) -> None:
        """What is known still stands only if the worker can repeat the last batch that it sent."""
        mirror = self._mirror
        if not (mirror.expected and await self._replay(mirror.expected - 1, self._compare_first)):
            await self._pace(mirror.start_over())
        await self._catch_up()

    def _compare_first(self, replay: zmtp.Connection) -> Steps[bool | None]:
        first = yield from replay.receive()
        return None if first is None else self._mirror.was_last(first)

    async def _drain(self, live: zmtp.Connection) -> None:
        while True:
            if early := await self._pace(self._take_live(live)):
                await self._fill_gap(early)
                del early  # Its room is given back with the next read.
            elif live.is_drained:
                return
            else:
                await live.wait()

    def _take_live(self, live: zmtp.Connection) -> Steps[Batch | None]:
        """Returns the first batch that does not follow on."""
        while batch := (yield from live.receive()):
            restarted = batch.number <= self._last_live  # Behind a proxy, the connection stays.
            self._last_live = batch.number
            if restarted:
                yield from self._mirror.start_over()
            if batch.number > self._mirror.expected:
                return batch
            yield from self._mirror.take(batch)
            yield
        return None

    async def _fill_gap(self, early: Batch) -> None:
        mirror = self._mirror
        mirror.facts.gaps += mirror.expected > 0
        mirror.set_heard(False)
        await self._catch_up()
        await self._pace(mirror.take(early))

    async def _catch_up(self) -> None:
        """An engine drops replies that are read too slowly, so it may take several requests."""
        mirror = self._mirror
        for _ in range(REPLAY_REQUESTS):
            start = mirror.expected
            if await self._replay(start, partial(self._take_replayed, start)):
                if mirror.expected == 0:
                    mirror.confirm_start()
                return
            if mirror.expected == start:
                return

    def _take_replayed(self, start: int, replay: zmtp.Connection) -> Steps[bool | None]:
        """True at the end, and False at a hole. One at the start cannot be filled."""
        mirror = self._mirror
        while batch := (yield from replay.receive()):
            if batch.number == END_OF_REPLAY:
                return True
            if batch.number > mirror.expected > start:
                return False
            mirror.facts.replayed += batch.number >= mirror.expected
            yield from mirror.take(batch)
            yield
        return None

    async def _replay(
        self, start: int, read: Callable[[zmtp.Connection], Steps[bool | None]]
    ) -> bool:
        """Asks for the batches from `start` on, and runs `read` until it has an answer."""
        if (address := self._replay_address) is None:
            return False
        request = [b"", start.to_bytes(zmtp.NUMBER_BYTES, "big")]
        budget, batches = self._shared.replay, self._mirror.facts.batches
        try:
            async with zmtp.connect(address, b"DEALER", request, budget, REPLAY_SECONDS) as replay:
                while (answer := await self._pace(read(replay))) is None:
                    await replay.wait(REPLAY_SECONDS)
                return answer
        except OSError as error:
            if self._mirror.facts.batches == batches:
                text = "worker %r replays no KV events at %s: %s"
                log.warning(text, self._name, address, str(error) or "it timed out")
            return False
