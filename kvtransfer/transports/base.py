"""What a transport does: move bytes from a peer's pool into local memory."""

import ipaddress
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from kvtransfer.channel import Channel
from kvtransfer.errors import TransportUnavailable
from kvtransfer.memory import Memory, Piece, Span
from kvtransfer.messages import Fetch, Stripe


class Lane(StrEnum):
    RDMA = "rdma"
    DEVICE_IPC = "device_ipc"  # Between the GPUs of one machine.
    SHARED_MEMORY = "shared_memory"
    SHARED_QUEUE = "shared_queue"  # UCX's messages in shared memory, which the peer must copy.
    TCP = "tcp"
    UNKNOWN = "unknown"

    @property
    def guards_its_bytes(self) -> bool:
        """RDMA has a 32-bit CRC from end to end. TCP's own sum has 16 bits, and proxies redo it."""
        return self not in (Lane.TCP, Lane.UNKNOWN)

    @property
    def is_emulated(self) -> bool:
        """Whether the sender's process has to answer each READ."""
        return self in (Lane.TCP, Lane.SHARED_QUEUE)


class NoLane(TransportUnavailable):
    """Raised before any byte moves, so another transport may take the read over."""


@dataclass(frozen=True)
class Read:
    """Bytes of a claimed lease: as `stripes` of its blocks, and as `pieces` of the two memories."""

    channel: Channel
    engine_id: str
    address: bytes  # The sender's `Transport.address`.
    stripes: list[Stripe]
    pieces: Sequence[Piece]
    into: Memory
    require_rdma: bool
    has_fallback: bool

    @property
    def size(self) -> int:
        return sum(stripe.count * stripe.length for stripe in self.stripes)

    @property
    def destination(self) -> list[Span]:
        return [(offset, length) for _, offset, length in self.pieces]

    def accept(self, lane: Lane) -> None:
        if self.require_rdma and lane not in (Lane.RDMA, Lane.DEVICE_IPC):
            raise TransportUnavailable(
                f"RDMA is required, but the lane to {self.channel.peer} is {lane}. "
                "Check the RDMA devices, UCX_TLS and UCX_NET_DEVICES on both hosts"
            )


class Transport(ABC):
    name: str
    address: bytes = b""  # Known after `start`. Given only to a reader that holds a lease.

    @abstractmethod
    async def start(self) -> None:
        """Raises TransportUnavailable."""

    @abstractmethod
    async def close(self) -> None:
        """Called when no `read` or `serve` is running."""

    @abstractmethod
    async def read(self, read: Read) -> Lane:
        """However this ends, cancellation included, nothing writes to `read.into` afterwards."""

    @abstractmethod
    async def serve(self, channel: Channel, fetch: Fetch, spans: Sequence[Span]) -> None:
        """Answers a `Fetch` that `read` sent. `spans` are the bytes that it may be given."""


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def poll_until(
    done: Callable[[], bool], stall_seconds: float, check: Callable[[float], None] = lambda _: None
) -> None:
    """Blocks while a transfer is under way. `check` gets the time so far, and may raise."""
    started = time.monotonic()
    while not done():
        waited = time.monotonic() - started
        check(waited)
        if waited > stall_seconds:
            raise TimeoutError(f"no progress for {waited:.1f} s: it is frozen or cut off")
        time.sleep(min(waited / 100, 0.002))  # Adds 1% to the wait, and leaves the core free.
