"""Mock workers and checking clients in this process, with a router's process between them."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

import zmq

from bench.harness.calls import Call, Calls
from bench.harness.client import Client, Outcome, Tally
from bench.harness.pacer import LOCKSTEP, Pacer
from bench.harness.processes import BenchError, Child, wait_until
from bench.harness.routers import Launcher, Router, url_of
from bench.harness.upstream import Connection, Worker
from pdrouter.net import LOOPBACK

PATIENCE_SECONDS = 300  # For any one answer or stage.
OPENING_AT_ONCE = 32
BACKLOG = 4096
PROMPT_TOKENS = 1000

Tuning = Callable[[socket.socket], None]


@dataclass(frozen=True)
class Usage:
    seconds: float
    router_cpu: float
    own_cpu: float
    tokens: int
    reads: int

    def __sub__(self, start: "Usage") -> "Usage":
        return Usage(*(value - vars(start)[name] for name, value in vars(self).items()))


class Rig:
    def __init__(self, tune: Tuning | None = None) -> None:
        self.calls = Calls()
        self.pacer = Pacer()
        self.tally = Tally()
        self.router: Child | None = None
        self.port = 0
        self.clients: set[Client] = set()  # Those with a call.
        self._idle: list[Client] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._servers: list[tuple[asyncio.Server, Worker]] = []
        self._tune = tune
        self._loop = asyncio.get_running_loop()

    async def add_worker(self) -> int:
        worker, listener = Worker(self.calls, self.pacer), self._socket()
        listener.bind((LOOPBACK, 0))
        port: int = listener.getsockname()[1]
        accept = partial(Connection, worker)
        server = await self._loop.create_server(accept, sock=listener, backlog=BACKLOG)
        self._servers.append((server, worker))
        return port

    def close(self) -> None:
        self.pacer.stop()
        for task in self._tasks:
            task.cancel()
        for client in (*self.clients, *self._idle):
            client.transport.abort()
        for server, worker in self._servers:
            server.close()
            for connection in list(worker.connections):
                connection.transport.abort()

    def usage(self) -> Usage:
        router_cpu = self.router.cpu_seconds() if self.router else 0.0
        tally = self.tally
        return Usage(time.monotonic(), router_cpu, time.process_time(), tally.tokens, tally.reads)

    def resident_bytes(self) -> int:
        return self.router.resident_bytes() if self.router else 0

    async def ask(self, call: Call, leave_at: int | None = None) -> None:
        try:
            outcome = await self._exchange(call, leave_at)
        except OSError:
            outcome = Outcome.REFUSED
        del self.calls.open[call.name]
        if outcome is Outcome.OK and self.router and not call.handed_off:
            outcome = Outcome.NOT_SPLIT
        self.tally.outcomes[outcome] += 1

    def start(self, call: Call) -> None:
        self._tasks.append(self._loop.create_task(self.ask(call)))

    async def ask_all(self, calls: Iterable[Call], at_once: int) -> None:
        queue = iter(calls)

        async def take_turns() -> None:
            for call in queue:
                await self.ask(call)
                if self.tally.outcomes[Outcome.TIMED_OUT]:
                    return

        await asyncio.gather(*(take_turns() for _ in range(at_once)))

    def call_on(self, port: int) -> None:
        """Later calls go to another router."""
        self.port = port
        while self._idle:
            self._idle.pop().transport.close()

    async def warm_up(self, requests: int) -> None:
        calls = (self.calls.new(PROMPT_TOKENS, 4) for _ in range(requests))
        await self.ask_all(calls, OPENING_AT_ONCE)

    async def open_streams(self, streams: int, tokens: int) -> None:
        """Each is held after its first token, until the pacer is set again."""
        self.pacer.set(LOCKSTEP, hold_at=1)
        before = self.tally.tokens
        for opened in range(1, streams + 1):
            self.start(self.calls.new(PROMPT_TOKENS, tokens))
            if opened % OPENING_AT_ONCE == 0 or opened == streams:
                await self.wait_for_tokens(before + opened, step=0.002)

    async def wait_for_tokens(self, total: int, step: float = 0.01) -> None:
        tally = self.tally
        await wait_until(lambda: tally.tokens >= total or tally.failures, PATIENCE_SECONDS, step)
        if tally.tokens < total:
            raise BenchError(f"{total - tally.tokens} tokens did not arrive: {tally.failures}")

    async def finish(self) -> None:
        """Wait for the calls that `start` began."""
        await asyncio.gather(*self._tasks)
        self._tasks.clear()

    async def _exchange(self, call: Call, leave_at: int | None) -> Outcome:
        client = await self._client()
        self.clients.add(client)
        timer = self._loop.call_later(PATIENCE_SECONDS, client.end, Outcome.TIMED_OUT)
        try:
            outcome = await client.send(call, leave_at)
        finally:
            timer.cancel()
        self.clients.remove(client)
        if outcome is Outcome.OK:
            self._idle.append(client)
        return outcome

    async def _client(self) -> Client:
        while self._idle:
            if not (client := self._idle.pop()).transport.is_closing():
                return client
        sock = self._socket()
        try:
            await self._loop.sock_connect(sock, (LOOPBACK, self.port))
        except BaseException:
            sock.close()
            raise
        connect = partial(Client, self.tally, self.pacer)
        return (await self._loop.create_connection(connect, sock=sock))[1]

    def _socket(self) -> socket.socket:
        sock = socket.socket()
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tune is not None:
            self._tune(sock)
        return sock


@asynccontextmanager
async def rig_for(
    launcher: Launcher,
    router: Router,
    workers: int = 2,
    tune: Tuning | None = None,
    kv_events: bool = False,
    more: Iterable[str] = (),
) -> AsyncIterator[Rig]:
    """A fresh router before `workers` of each role. With none, clients call a decode worker."""
    async with AsyncExitStack() as stack:
        rig = Rig(tune)
        stack.callback(rig.close)
        prefill = [await rig.add_worker() for _ in range(workers)]
        decode = [await rig.add_worker() for _ in range(workers)]
        rig.port = decode[0]
        if router is not Router.NONE:
            pools = []
            if kv_events:
                pools, prefill = [_pool_with_events(prefill, stack)], []
            flags = [] if router.is_peer else _pdrouter_flags(launcher, pools)
            started = launcher.start(router, prefill, decode, *flags, *more)
            rig.router, rig.port = await stack.enter_async_context(started)
        yield rig


def _pool_with_events(workers: list[int], stack: AsyncExitStack) -> dict[str, object]:
    context, ports = zmq.Context(), []
    stack.callback(context.destroy, linger=0)
    for worker in workers:
        publisher = stack.enter_context(context.socket(zmq.PUB))
        ports.append(
            {"http_port": worker, "port": publisher.bind_to_random_port(f"tcp://{LOOPBACK}")}
        )
    urls = list(map(url_of, workers))
    return {"name": "prefill", "role": "prefill", "workers": urls, "kv_events": {"ports": ports}}


def _pdrouter_flags(launcher: Launcher, pools: list[dict[str, object]]) -> list[str]:
    # Streams are held silent or unread on purpose, and must stay open to be measured.
    held = launcher.limit_flags(
        pools, between_tokens_seconds=PATIENCE_SECONDS, client_seconds=PATIENCE_SECONDS
    )
    # The probe of new pairs is a one-time cost, and a mock has no model for it to judge.
    return [*held, "--pair-probe", "off", "--placement", "split"]
