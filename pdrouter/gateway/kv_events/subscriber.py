"""Listens to one worker's KV events over ZMQ, and asks its replay socket for what was missed."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

import zmq

from pdrouter.gateway.kv_events.mirror import Batch, Mirror
from pdrouter.gateway.pacer import Pacer, Steps

Socket = zmq.Socket[bytes]

MAX_BATCH_BYTES = 16 * 1024 * 1024
QUEUED_BATCHES = 2000
BATCHES_A_ROUND = 256
SILENCE_WARNING_SECONDS = 30.0
RECONNECT_SECONDS = 0.25
REPLAY_SECONDS = 2.0  # Of silence.
REPLAY_REQUESTS = 16
NUMBER_BYTES = 8
END_OF_REPLAY = 256**NUMBER_BYTES - 1
OPTIONS = {
    zmq.LINGER: 0,
    zmq.MAXMSGSIZE: MAX_BATCH_BYTES,
    zmq.RCVHWM: QUEUED_BATCHES,
    zmq.RECONNECT_IVL_MAX: 1000,
    zmq.CONNECT_TIMEOUT: 5000,
    # A subscriber sends nothing, so only these would find that a worker's host has gone.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 2,
    zmq.TCP_KEEPALIVE_INTVL: 2,
    zmq.TCP_KEEPALIVE_CNT: 4,
}

log = logging.getLogger(__name__)


class Subscriber:
    def __init__(
        self,
        context: zmq.Context[Socket],
        pacer: Pacer,
        mirror: Mirror,
        address: str,
        replay_address: str | None,
    ) -> None:
        self._context = context
        self._pacer = pacer
        self._mirror = mirror
        self._name = mirror.holdings.name
        self._address = address
        self._replay_address = replay_address
        self._last_live = -1

    async def run(self) -> None:
        while True:
            try:
                await self._follow_one_connection()
                log.warning("the KV events of worker %r have stopped", self._name)
            except Exception:
                log.exception("following the KV events of worker %r broke", self._name)
                await asyncio.sleep(SILENCE_WARNING_SECONDS)
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _follow_one_connection(self) -> None:
        """ZMQ would reconnect unseen, and hide a restart."""
        changes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with self._socket(zmq.SUB) as live, live.get_monitor_socket(changes) as monitor:
            try:
                live.subscribe(b"")
                live.connect(self._address)
                await self._connected(monitor)
                await self._resume()
                while not _has_input(monitor):
                    self._mirror.set_heard(True)
                    if early := await self._pacer.run(self._take_live(live, monitor)):
                        await self._fill_gap(early)
                    else:
                        await _input_on(live, monitor)
            finally:
                self._mirror.set_heard(False)
                live.disable_monitor()

    async def _connected(self, monitor: Socket) -> None:
        message = "worker %r publishes no KV events at %s. Check its flags and `kv_events`"
        warning = asyncio.get_running_loop().call_later(
            SILENCE_WARNING_SECONDS, log.warning, message, self._name, self._address
        )
        try:
            change = 0
            while change != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                await _input_on(monitor)
                change = memoryview(monitor.recv_multipart()[0])[:2].cast("H")[0]
        finally:
            warning.cancel()
        self._last_live = -1
        log.info("following the KV events of worker %r", self._name)

    async def _resume(self) -> None:
        """What is known still stands only if the worker can repeat the last batch that it sent."""
        mirror, is_same = self._mirror, False
        if mirror.expected:
            async with aclosing(self._replay(mirror.expected - 1)) as rounds:
                first = await anext(rounds, None)
                is_same = first is not None and mirror.was_last(first[0])
        if not is_same:
            await self._pacer.run(mirror.start_over())
        await self._catch_up()

    def _take_live(self, live: Socket, monitor: Socket) -> Steps[Batch | None]:
        """Returns the first batch that does not follow on."""
        while not _has_input(monitor) and (batch := _receive(live)):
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
        await self._pacer.run(mirror.take(early))

    async def _catch_up(self) -> None:
        """An engine drops replies that are read too slowly, so it may take several requests."""
        mirror = self._mirror
        for _ in range(REPLAY_REQUESTS):
            start = mirror.expected
            async with aclosing(self._replay(start)) as rounds:
                async for batches in rounds:
                    if stop := await self._pacer.run(self._take_replayed(batches, start)):
                        if stop.number != END_OF_REPLAY:
                            break
                        if mirror.expected == 0:
                            mirror.confirm_start()
                        return
            if mirror.expected == start:
                return

    def _take_replayed(self, batches: list[Batch], start: int) -> Steps[Batch | None]:
        """Returns the end mark, or the batch after a hole. One at the start cannot be filled."""
        mirror = self._mirror
        for batch in batches:
            if batch.number == END_OF_REPLAY or batch.number > mirror.expected > start:
                return batch
            mirror.facts.replayed += batch.number >= mirror.expected
            yield from mirror.take(batch)
            yield
        return None

    async def _replay(self, start: int) -> AsyncGenerator[list[Batch], None]:
        """Batches from `start` on, some at a time, until the worker falls silent."""
        if self._replay_address is None:
            return
        with self._socket(zmq.DEALER) as replay:
            address, answered = self._replay_address, False
            replay.connect(address)
            replay.send_multipart([b"", start.to_bytes(NUMBER_BYTES, "big")], zmq.NOBLOCK)
            try:
                while True:
                    async with asyncio.timeout(REPLAY_SECONDS):
                        await _input_on(replay)
                    if not (batches := await self._pacer.run(_receive_some(replay))):
                        return
                    answered = True
                    yield batches
            except TimeoutError:
                if not answered:
                    log.warning("worker %r replays no KV events at %s", self._name, address)

    @contextmanager
    def _socket(self, kind: int) -> Iterator[Socket]:
        with self._context.socket(kind) as socket:
            for option, value in {**OPTIONS, zmq.IPV6: "//[" in self._address}.items():
                socket.set(option, value)
            yield socket


def _receive(socket: Socket) -> Batch | None:
    """A number and a payload end each message. Whether a topic comes before them varies."""
    try:
        frames = socket.recv_multipart(zmq.NOBLOCK)
    except zmq.Again:
        return None
    if len(frames) < 2 or len(frames[-2]) != NUMBER_BYTES:
        return None
    return Batch(int.from_bytes(frames[-2], "big"), frames[-1])


def _receive_some(socket: Socket) -> Steps[list[Batch]]:
    batches: list[Batch] = []
    while len(batches) < BATCHES_A_ROUND and (batch := _receive(socket)):
        batches.append(batch)
        yield
    return batches


def _has_input(socket: Socket) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & zmq.POLLIN)


async def _input_on(*sockets: Socket) -> None:
    """A socket's descriptor tells only that something changed, and only once."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()
    try:
        for socket in sockets:
            loop.add_reader(socket.fileno(), changed.set)
        while not any(map(_has_input, sockets)):
            changed.clear()
            await changed.wait()
    finally:
        for socket in sockets:
            loop.remove_reader(socket.fileno())
