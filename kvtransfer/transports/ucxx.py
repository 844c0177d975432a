"""Tagged sends and receives through UCXX, the maintained ucx-py.

It is two-sided, so a reader gets the blocks of its lease and can reach nothing else. Each fetch has
a UCX worker of its own at both ends. That costs a connection set-up, and in return nothing outlives
the fetch: no progress thread, no state about peers, and no receive that could complete late.
"""

import ctypes
import importlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec

from kvtransfer.channel import Channel
from kvtransfer.errors import KvTransferError, TransferFailed, TransportUnavailable
from kvtransfer.memory import HostMemory, Memory, Span, cut, split
from kvtransfer.messages import Fetch, Ok
from kvtransfer.threads import run_to_end
from kvtransfer.transports import lanes
from kvtransfer.transports.base import Lane, Read, Transport, is_loopback, poll_until

_T = TypeVar("_T")

_MESSAGE_BYTES = 4 << 20
_MESSAGES_IN_FLIGHT = 16
_HELLO_TAG = 0
_SETTLE_SECONDS = 0.5


class _Details(msgspec.Struct, frozen=True):
    worker: bytes
    lengths: list[Annotated[int, msgspec.Meta(ge=1)]]


class _PeerSpoke(Exception):
    """The control connection has a message, or was closed."""


class UcxxTransport(Transport):
    name = "ucxx"

    def __init__(self, pool: Memory, executor: Executor, *, require_rdma: bool) -> None:
        self._pool = pool
        self._executor = executor
        self._require_rdma = require_rdma
        self._contexts: dict[bool, Any] = {}

    async def start(self) -> None:
        try:
            await run_to_end(self._executor, self._load)
        except Exception as error:  # Its loader and UCX fail in many ways.
            raise TransportUnavailable(
                f"UCXX does not load: {error}. Install the extra `ucxx`, or use another transport"
            ) from error

    async def close(self) -> None:
        self._contexts.clear()

    async def read(self, read: Read) -> Lane:
        channel = read.channel
        messages = list(split(read.destination, _MESSAGE_BYTES))
        session = self._session(channel)
        try:
            ours = await self._run(session, session.open)
            details = msgspec.msgpack.encode(_Details(ours, [length for _, length in messages]))
            theirs = await channel.ask(Fetch(self.name, read.stripes, details), Ok)
            return await self._run(
                session, partial(session.receive, theirs.details, read, messages)
            )
        finally:
            await session.finish(self._executor)

    async def serve(self, channel: Channel, fetch: Fetch, spans: Sequence[Span]) -> None:
        try:
            details = msgspec.msgpack.decode(fetch.details, type=_Details)
            messages = list(cut(spans, details.lengths))
        except (msgspec.DecodeError, ValueError) as error:
            raise TransferFailed(f"malformed UCXX fetch: {error}") from None
        session = self._session(channel)
        try:
            await channel.send(Ok(await self._run(session, session.open)))
            await self._run(session, partial(session.send, details.worker, self._pool, messages))
        finally:
            await session.finish(self._executor)

    def _load(self) -> None:
        self._api = importlib.import_module("ucxx._lib.libucxx")
        self._array = importlib.import_module("ucxx._lib.arr").Array
        features = (self._api.Feature.TAG,)
        self._contexts[False] = self._contexts[True] = self._api.UCXContext({}, features)
        if not self._require_rdma and "UCX_NET_DEVICES" not in os.environ:
            self._contexts[True] = self._api.UCXContext({"NET_DEVICES": "lo"}, features)

    def _session(self, channel: Channel) -> "_Session":
        context = self._contexts[is_loopback(channel.peer_address)]
        return _Session(self._api, self._array, context, channel)

    async def _run(self, session: "_Session", work: Callable[[], _T]) -> _T:
        try:
            return await run_to_end(self._executor, work, session.cancelled.set)
        except KvTransferError:
            raise
        except Exception as error:  # UCXX's errors share no base with the built-in ones it raises.
            raise TransferFailed(
                f"the KV transfer with {session.channel.peer} broke: {error}"
            ) from error


class _Session:
    """One fetch's worker and endpoint. They are never bound to a local name, so that no traceback
    keeps them alive after `close`."""

    def __init__(self, api: Any, array: Any, context: Any, channel: Channel) -> None:
        self.channel = channel
        self.cancelled = threading.Event()
        self._api, self._array, self._context = api, array, context
        self._worker: Any = None
        self._endpoint: Any = None
        self._requests: deque[Any] = deque()

    def open(self) -> bytes:
        self._worker = self._api.UCXWorker(self._context)
        return bytes(self._worker.address)

    def close(self) -> None:
        """An unfinished request keeps the worker alive, so each gets its chance to finish."""
        if self._worker is None:
            return
        self._settle()
        # Not `close_blocking`, which holds on to the requests that it cuts short.
        if self._endpoint is not None and self._endpoint.alive:
            self._requests.append(self._endpoint.close())
            self._settle()
        self._requests.clear()  # Which cancels receives that nothing has matched.
        self._worker.progress()
        self._endpoint = self._worker = None

    def _settle(self) -> None:
        def settled() -> bool:
            self._worker.progress()
            return all(request.completed for request in self._requests)

        with suppress(TimeoutError):
            poll_until(settled, _SETTLE_SECONDS)

    async def finish(self, executor: Executor) -> None:
        if self._worker is not None:
            await run_to_end(executor, self.close)

    def send(self, reader: bytes, pool: Memory, messages: Sequence[Span]) -> None:
        with closing(self):
            try:
                self._meet(reader)
                self._exchange("tag_send", pool, messages)
                # A send is complete once it is buffered. Only the reader knows that it arrived.
                self._wait(lambda: False)
            except _PeerSpoke:
                return

    def receive(self, sender: bytes, read: Read, messages: Sequence[Span]) -> Lane:
        with closing(self):
            self._meet(sender)
            # The sender does not say where its pool is, so it is taken to be like ours.
            gpu_ends = 0 if isinstance(read.into, HostMemory) else 2
            ucp = ctypes.CDLL(self._api.__file__)  # Its symbols include those of its own UCX.
            lane = lanes.endpoint_lane(ucp, self._endpoint.handle, gpu_ends=gpu_ends)
            read.accept(lane)
            self._exchange("tag_recv", read.into, messages)
            return lane

    def _meet(self, address: bytes) -> None:
        peer = self._api.UCXAddress.create_from_buffer(address)
        self._endpoint = self._worker.create_endpoint_from_worker_address(peer, True)
        self._hello = (bytearray(1), bytearray(1))
        self._post("tag_recv", self._hello[0], _HELLO_TAG)
        self._post("tag_send", self._hello[1], _HELLO_TAG)
        self._drain(0)

    def _exchange(self, operation: str, memory: Memory, messages: Iterable[Span]) -> None:
        for tag, (offset, length) in enumerate(messages, _HELLO_TAG + 1):
            whole = memory.view if isinstance(memory, HostMemory) else memory.tensor
            self._post(operation, whole[offset : offset + length], tag)
            self._drain(_MESSAGES_IN_FLIGHT - 1)
        self._drain(0)

    def _post(self, operation: str, buffer: Any, tag: int) -> None:
        self._requests.append(
            getattr(self._endpoint, operation)(self._array(buffer), self._api.UCXXTag(tag))
        )

    def _drain(self, leave: int) -> None:
        while len(self._requests) > leave:
            self._wait(lambda: self._requests[0].completed)
            self._requests.popleft().check_error()

    def _wait(self, done: Callable[[], bool]) -> None:
        def progress() -> bool:
            if self.cancelled.is_set():
                raise InterruptedError("cancelled")
            self._worker.progress()
            return done()

        def check(_: float) -> None:
            if self.channel.has_input():
                raise _PeerSpoke("the peer gave up")

        poll_until(progress, self.channel.stall_seconds, check)
