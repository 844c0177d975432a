"""A pool or a staging buffer as plain bytes, on the host or on a device."""

import ctypes
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import xxhash

# The most that passes through the host at once on its way to or from a device.
BOUNCE_BYTES = 8 << 20


# Plain tuples: a pull makes thousands, and named ones showed in its latency.
Span = tuple[int, int]  # Offset, length.
Piece = tuple[int, int, int]  # Source offset, destination offset, length: contiguous at both ends.


def merge(sources: Iterable[int], destinations: Iterable[int], length: int) -> list[Piece]:
    """Pairs the offsets of equal runs in order, joining those that are neighbours on both sides."""
    pieces = []
    start = at = size = 0
    for source, destination in zip(sources, destinations, strict=True):
        if source == start + size and destination == at + size:
            size += length
            continue
        if size:
            pieces.append((start, at, size))
        start, at, size = source, destination, length
    return [*pieces, (start, at, size)] if size else pieces


def offsets_of(block_ids: Iterable[int], block_bytes: int, start: int = 0) -> list[int]:
    return [start + block * block_bytes for block in block_ids]


def spans_of(offsets: Sequence[int], length: int) -> list[Span]:
    return [(offset, size) for offset, _, size in merge(offsets, offsets, length)]


def split(spans: Iterable[Span], limit: int) -> Iterator[Span]:
    for offset, length in spans:
        for done in range(0, length, limit):
            yield offset + done, min(limit, length - done)


def cut(spans: Iterable[Span], lengths: Iterable[int]) -> Iterator[Span]:
    """Divides `spans` as a reader asks. No part may reach beyond its span."""
    left = deque(spans)
    for length in lengths:
        if not left or length > left[0][1]:
            raise ValueError("it asks for bytes outside its lease")
        offset, room = left.popleft()
        yield offset, length
        if room > length:
            left.appendleft((offset + length, room - length))


def batches(pieces: Iterable[Piece], limit: int) -> Iterator[list[Piece]]:
    """The same bytes in the same order, `limit` at a time."""
    batch: list[Piece] = []
    room = limit
    for source, destination, length in pieces:
        while length >= room:
            yield [*batch, (source, destination, room)]
            source, destination, length = source + room, destination + room, length - room
            batch, room = [], limit
        if length:
            batch.append((source, destination, length))
            room -= length
    if batch:
        yield batch


class HostMemory:
    def __init__(self, owner: object, address: int, size: int) -> None:
        self.address = address
        self.size = size
        array: Any = (ctypes.c_ubyte * size).from_address(address)
        array.owner = owner  # Every slice of the view keeps the memory alive.
        self.view = memoryview(array).cast("B")

    def load(self, span: Span) -> memoryview:
        offset, length = span
        return self.view[offset : offset + length]

    def zero(self, spans: Iterable[Span]) -> None:
        for offset, length in spans:
            ctypes.memset(self.address + offset, 0, length)

    def allocate(self, size: int) -> "Memory":
        import numpy  # Only conversion stages, and it needs numpy. Unlike bytearray, no zeroing.

        return as_memory(numpy.empty(size, numpy.uint8))

    def as_array(self) -> Any:
        """Its bytes, as `kvtransfer.convert` takes them."""
        return self.view


class HostTensor(HostMemory):
    """Converted by torch, so that an engine's environment needs no other library."""

    def allocate(self, size: int) -> "Memory":
        return as_memory(self.as_array().new_empty(size))

    def as_array(self) -> Any:
        import torch

        return torch.frombuffer(self.view, dtype=torch.uint8)


class DeviceMemory:
    """A flat uint8 torch tensor that the host cannot address."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.address: int = tensor.data_ptr()
        self.size: int = tensor.numel()
        self.device_index: int = tensor.device.index or 0

    def load(self, span: Span) -> memoryview:
        offset, length = span
        copy = self.tensor[offset : offset + length].cpu()
        return HostMemory(copy, copy.data_ptr(), length).view

    def store(self, offset: int, data: memoryview) -> None:
        import torch

        self.tensor[offset : offset + len(data)].copy_(torch.frombuffer(data, dtype=torch.uint8))

    def zero(self, spans: Iterable[Span]) -> None:
        for offset, length in spans:
            self.tensor[offset : offset + length] = 0
        self._wait()

    def allocate(self, size: int) -> "Memory":
        tensor = self.tensor.new_empty(size)
        # torch reuses memory that queued kernels still work on, and a transport would not wait.
        self._wait()
        return DeviceMemory(tensor)

    def as_array(self) -> Any:
        return self.tensor

    def _wait(self) -> None:
        from kvtransfer.convert.torch_arrays import TorchArrays

        TorchArrays(self.tensor.device).wait()


Memory = HostMemory | DeviceMemory


def missing_for_conversion(memory: Memory) -> list[str]:
    needed = ["numpy"] if isinstance(memory, HostTensor | DeviceMemory) else ["numpy", "ml_dtypes"]
    return [name for name in needed if find_spec(name) is None]


def as_memory(pool: Any) -> Memory:
    if isinstance(pool, HostMemory | DeviceMemory):
        return pool
    if hasattr(pool, "data_ptr"):
        return _tensor_memory(pool)
    if hasattr(pool, "__array_interface__"):  # The buffer protocol has no FP8 or bfloat16.
        address, read_only = pool.__array_interface__["data"]
        _require(pool.flags.c_contiguous and not read_only and pool.nbytes > 0)
        return HostMemory(pool, address, pool.nbytes)
    view = memoryview(pool)
    _require(view.c_contiguous and not view.readonly and view.nbytes > 0)
    return HostMemory(view, ctypes.addressof(ctypes.c_ubyte.from_buffer(view)), view.nbytes)


def _tensor_memory(tensor: Any) -> Memory:
    import torch  # Already loaded by whoever made the tensor.

    _require(tensor.is_contiguous() and tensor.numel() > 0)
    if tensor.device.type == "cpu":
        return HostTensor(tensor, tensor.data_ptr(), tensor.nbytes)
    return DeviceMemory(tensor.view(-1).view(torch.uint8))


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("a KV pool must be one contiguous, writable buffer, and not empty")


def checksum(memory: Memory, spans: Iterable[Span]) -> bytes:
    digest = xxhash.xxh3_128()
    for span in split(spans, BOUNCE_BYTES):
        digest.update(memory.load(span))
    return digest.digest()
