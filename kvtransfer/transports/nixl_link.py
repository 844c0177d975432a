"""A NIXL connection to one peer. Its methods block, and one thread at a time may call them."""

import threading
import time
from collections.abc import Callable, Sequence

from kvtransfer.channel import Channel
from kvtransfer.memory import Memory, Piece, batches
from kvtransfer.transports import lanes
from kvtransfer.transports.base import Lane, Read, poll_until
from kvtransfer.transports.nixl_agent import NixlAddress, NixlAgent, Operation, Region

# NIXL reports only whole requests, so a batch is the unit in which progress and stalls are seen.
# WRITEs cross TCP, which may be slow.
_BATCH_BYTES = {Operation.READ: 64 << 20, Operation.WRITE: 16 << 20}
_BATCHES_IN_FLIGHT = 2
# A healthy link finishes its batches within this, and so survives a cancelled read.
_CANCEL_GRACE_SECONDS = 0.25
# A READ this small is over in about the time that waking a thread and hearing from it would take.
_SMALL_BYTES, _SMALL_PIECES, _SMALL_SECONDS = 2 << 20, 64, 0.0002


class NixlLink:
    def __init__(self, new_agent: Callable[[], NixlAgent]) -> None:
        self.exposed = False  # Bytes may still be moving, until `close`.
        self._new_agent = new_agent
        self._agent: NixlAgent | None = None
        self._metadata = b""
        self._lane = Lane.UNKNOWN

    def close(self) -> None:
        """The next `prepare` connects afresh."""
        agent, self._agent, self._metadata, self.exposed = self._agent, None, b"", False
        if agent is not None:
            agent.close()

    @property
    def is_open(self) -> bool:
        return self._agent is not None

    def open(self) -> bytes:
        """Returns what a peer needs to connect, which as yet holds no key to any memory."""
        self._agent = self._new_agent()
        # NIXL also connects to itself. Over RDMA, a peer's endpoint can appear at any later time.
        self._ucp = lanes.owner_of(self._agent.name)
        self._own_endpoints = lanes.endpoints(self._ucp, self._agent.name)
        return self._agent.metadata()

    def lane_if_prepared(self, remote: NixlAddress, local: Memory) -> Lane | None:
        """Does not block."""
        prepared = bool(self._metadata) and remote.metadata == self._metadata
        if prepared and remote.region == self._remote and self._open.has_registered(local):
            return self._lane
        return None

    def prepare(self, remote: NixlAddress, local: Memory) -> Lane:
        if self._agent is None:
            self.open()
        self._open.register(local)
        self._remote = remote.region
        if not self._metadata:
            self._connect(remote, local)
        elif remote.metadata != self._metadata:  # It has registered more memory.
            self._open.connect(remote.metadata)
        self._metadata = remote.metadata
        return self._lane

    def address_of(self, local: Memory) -> tuple[str, NixlAddress]:
        return self._open.name, NixlAddress(self._open.metadata(), Region.of(local))

    @staticmethod
    def is_small(read: Read) -> bool:
        return read.size <= _SMALL_BYTES and len(read.pieces) <= _SMALL_PIECES

    def read_at_once(self, into: Memory, pieces: Sequence[Piece]) -> bool:
        """Blocks only for a moment. If that was too short, a `read` of no pieces finishes it."""
        self.exposed = True
        self._open.post(Operation.READ, self._peer, Region.of(into), self._remote, pieces)
        deadline = time.monotonic() + _SMALL_SECONDS
        while not self._open.finish_oldest():
            if time.monotonic() > deadline:
                return False
        self.exposed = False
        return True

    def read(
        self, into: Memory, pieces: Sequence[Piece], channel: Channel, stop: threading.Event
    ) -> None:
        def check(waited: float) -> None:
            if stop.is_set() and waited > _CANCEL_GRACE_SECONDS:
                raise InterruptedError("cancelled")
            if channel.has_input():  # RDMA would retry for longer.
                raise ConnectionError("the sender has gone, or has ended the lease")

        def finish_batch() -> None:
            poll_until(self._open.finish_oldest, channel.stall_seconds, check)

        self._move(Operation.READ, into, pieces, finish_batch, stop)

    def write(
        self, pool: Memory, pieces: Sequence[Piece], channel: Channel, stop: threading.Event
    ) -> None:
        def check(_: float) -> None:
            if stop.is_set() or channel.has_input():
                raise InterruptedError("the transfer was given up")

        def finish_batch() -> None:
            poll_until(self._open.finish_oldest, channel.stall_seconds, check)

        self._move(Operation.WRITE, pool, pieces, finish_batch, stop)

    def take_writes(self, channel: Channel, stop: threading.Event) -> None:
        """Lets the peer's WRITEs land until it has something to say. Each batch ends in a note."""

        def news() -> bool:
            return self._open.take_notes() or channel.has_input() or stop.is_set()

        while not (channel.has_input() or stop.is_set()):
            poll_until(news, channel.stall_seconds)

    @property
    def _open(self) -> NixlAgent:
        if self._agent is None:
            raise ConnectionError("the link is closed")
        return self._agent

    def _connect(self, remote: NixlAddress, local: Memory) -> None:
        self._peer = self._open.connect(remote.metadata)
        new = lanes.endpoints(self._ucp, self._open.name) - self._own_endpoints
        gpu_ends = sum(end.device is not None for end in (remote.region, Region.of(local)))
        self._lane = Lane.UNKNOWN
        if len(new) == 1:
            self._lane = lanes.endpoint_lane(self._ucp, new.pop(), gpu_ends=gpu_ends)

    def _move(
        self,
        operation: Operation,
        local: Memory,
        pieces: Sequence[Piece],
        finish_batch: Callable[[], None],
        stop: threading.Event,
    ) -> None:
        self.exposed = True
        for batch in batches(pieces, _BATCH_BYTES[operation]):
            if stop.is_set():
                break
            self._open.post(operation, self._peer, Region.of(local), self._remote, batch)
            if self._open.in_flight == _BATCHES_IN_FLIGHT:
                finish_batch()
        while self._open.in_flight:
            finish_batch()
        self.exposed = False
