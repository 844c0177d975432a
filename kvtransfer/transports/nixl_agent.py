"""NIXL's blocking calls, for one thread at a time.

These use NIXL's bindings and not its `nixl_agent` class, which fixes the progress thread's poll
timeout at 0: that thread then spins on a core for as long as the process lives.
"""

import importlib
import secrets
from collections.abc import Sequence
from enum import Enum, auto
from types import ModuleType
from typing import Any

import msgspec

from kvtransfer.errors import TransportUnavailable
from kvtransfer.memory import DeviceMemory, Memory, Piece

_PACKAGES = ("nixl", "nixl_cu12", "nixl_cu13", "nixl_rocm")
# The thread sleeps on UCX's event descriptor. This only bounds the cost of a missed wake-up.
_PROGRESS_TIMEOUT_MICROSECONDS = 10_000
_SOURCE, _DESTINATION = 0, 1  # Places in a Piece.


class Region(msgspec.Struct, frozen=True):
    address: int
    size: int
    device: int | None

    @classmethod
    def of(cls, memory: Memory) -> "Region":
        device = memory.device_index if isinstance(memory, DeviceMemory) else None
        return cls(memory.address, memory.size, device)


class NixlAddress(msgspec.Struct, frozen=True):
    metadata: bytes
    region: Region
    machine: str = ""


class Operation(Enum):
    READ = auto()
    WRITE = auto()


class Unreachable(ConnectionError):
    pass


def load_bindings() -> ModuleType:
    faults = []
    for package in _PACKAGES:
        try:
            return importlib.import_module(f"{package}._bindings")
        except (ImportError, OSError) as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == package):
                faults.append(f"{package}: {error}")
    cause = f"NIXL does not load ({'; '.join(faults)})" if faults else "NIXL is not installed"
    raise TransportUnavailable(f"{cause}. Install the extra `ucx`, or use the transport tcp")


class NixlAgent:
    """One backend. `serves` starts the thread that answers peers."""

    def __init__(
        self, nixl: ModuleType, backend: str, *, serves: bool, loopback: bool, tcp: bool
    ) -> None:
        self.name = secrets.token_hex(12)
        self._nixl = nixl
        self._requests: list[Any] = []
        self._registered: list[Memory] = []
        config = nixl.nixlAgentConfig()
        config.useProgThread = serves
        config.useListenThread = False
        config.pthrDelay = _PROGRESS_TIMEOUT_MICROSECONDS
        # Never bound to a local name: a traceback would keep it, and its connections, alive.
        self._agent = nixl.nixlAgent(self.name, config)
        try:
            if backend not in (plugins := self._agent.getAvailPlugins()):
                raise TransportUnavailable(
                    f"this NIXL has no {backend} plugin, only {', '.join(plugins) or 'none'}. "
                    "Install a build that has it, or use another transport"
                )
            self._backends = [
                self._agent.createBackend(backend, _parameters(backend, loopback, tcp))
            ]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Destroys the backend and its connections. Only this is sure to stop a transfer."""
        try:
            for request in self._requests:
                self._agent.releaseXferReq(request)
        finally:
            self._requests.clear()
            self._agent = None

    def metadata(self) -> bytes:
        return bytes(self._agent.getLocalMD())

    def connect(self, metadata: bytes) -> bytes:
        try:
            return bytes(self._agent.loadRemoteMD(metadata))
        except self._nixl.nixlBackendError as error:
            raise Unreachable(f"no lane reaches it: {error}") from None

    def disconnect(self, peer: bytes) -> None:
        self._agent.invalidateRemoteMD(peer)

    def has_registered(self, memory: Memory) -> bool:
        return memory in self._registered

    def register(self, memory: Memory) -> None:
        """Lasts as long as the agent does. Registering again does nothing."""
        if not self.has_registered(memory):
            region = Region.of(memory)
            entry = (region.address, region.size, region.device or 0, "")
            entries = self._nixl.nixlRegDList(self._segment(region), [entry])
            self._agent.registerMem(entries, self._backends)
            self._registered.append(memory)

    @property
    def in_flight(self) -> int:
        return len(self._requests)

    def post(
        self,
        operation: Operation,
        peer: bytes,
        local: Region,
        remote: Region,
        pieces: Sequence[Piece],
    ) -> None:
        if operation is Operation.READ:
            kind, ours, theirs, note = self._nixl.NIXL_READ, _DESTINATION, _SOURCE, b""
        else:
            kind, ours, theirs, note = self._nixl.NIXL_WRITE, _SOURCE, _DESTINATION, b"."
        ends = self._descriptors(local, pieces, ours), self._descriptors(remote, pieces, theirs)
        self._requests.append(self._agent.createXferReq(kind, *ends, peer, note, self._backends))
        self._agent.postXferReq(self._requests[-1], b"")

    def finish_oldest(self) -> bool:
        """Makes progress, and says whether that request is done. NIXL raises if it failed."""
        if self._agent.getXferStatus(self._requests[0]) != self._nixl.NIXL_SUCCESS:
            return False
        self._agent.releaseXferReq(self._requests.pop(0))
        return True

    def take_notes(self) -> bool:
        """Makes progress, and says whether a peer has finished a WRITE since the last call."""
        return bool(self._agent.getNotifs({}, self._backends))

    def _segment(self, region: Region) -> Any:
        return self._nixl.DRAM_SEG if region.device is None else self._nixl.VRAM_SEG

    def _descriptors(self, region: Region, pieces: Sequence[Piece], end: int) -> Any:
        base, device = region.address, region.device or 0
        entries = [(base + piece[end], piece[2], device) for piece in pieces]
        return self._nixl.nixlXferDList(self._segment(region), entries)


def _parameters(backend: str, loopback: bool, tcp: bool) -> dict[str, str]:
    if backend != "UCX":
        return {}
    # NIXL lets a UCX_* variable override each of these.
    config = ["POSIX_ERROR_HANDLING=y"]  # Or neighbours would need TCP for UCX's own messages.
    if loopback:
        config.append("NET_DEVICES=lo")
    if not tcp:
        config.append("TLS=^tcp")
    # A graceful close would wait for a peer that may be frozen.
    return {"ucx_ep_close_force": "true", "engine_config": ",".join(config)}
