"""The paged KV pool as a table of rows, one for each block, layer, K or V, head and slot.

Addressing rows, not blocks, serves both layouts and any block size with one code path, and never
reads the unwritten end of a block.
"""

from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from kvtransfer.convert.torch_arrays import TORCH_DTYPES
from kvtransfer.format import KvDtype, KvFormat, KvLayout

# Values are clamped to these. fnuz stops at half of fn's limit, so both hold the same numbers.
LARGEST = {
    KvDtype.FP8_E4M3FN: 448.0,
    KvDtype.FP8_E4M3FNUZ: 224.0,
    KvDtype.FP8_E5M2: 57344.0,
    KvDtype.FLOAT16: 65504.0,
}
# An e4m3 code moved into float16's bits is too small by the difference of the exponent biases.
E4M3_BIAS_GAP = {KvDtype.FP8_E4M3FN: 256.0, KvDtype.FP8_E4M3FNUZ: 128.0}
WITHOUT_TOP_EXPONENT_BIT = ~0x4000


class PagedPool:
    """The blocks of one cache group."""

    def __init__(self, kv_format: KvFormat, memory: Tensor) -> None:
        self.format = kv_format
        self.memory = memory
        device, sides, layers = memory.device, kv_format.sides, kv_format.layers
        row_bytes = kv_format.head_size * kv_format.dtype.itemsize
        word = torch.int64 if row_bytes % 8 == 0 else torch.uint8  # Wide words copy faster.
        rows = self.memory.view(-1, row_bytes).view(word)
        heads, slots = kv_format.kv_heads, kv_format.block_size
        self._layers = [rows[layer * sides * heads * slots :] for layer in range(layers)]
        self._block_rows = layers * sides * heads * slots
        hnd = kv_format.layout is KvLayout.HND
        self._slot_rows, head_rows = (1, slots) if hnd else (heads, 1)
        halves = torch.arange(sides).view(-1, 1, 1, 1) * heads * slots
        self._head_offsets = (halves + torch.arange(heads).view(1, 1, -1, 1) * head_rows).to(device)

        self._stored = TORCH_DTYPES[kv_format.dtype]
        self._largest = LARGEST.get(kv_format.dtype)
        scales = torch.tensor(kv_format.scales or (1.0,) * (sides * layers)).view(-1, sides)
        self._inverse_scales = (1 / scales).view(-1, sides, 1, 1, 1).to(device).unbind()
        # What K and V from `read` must be multiplied by, for each layer.
        self.factors: list[list[float]] = (scales * E4M3_BIAS_GAP.get(kv_format.dtype, 1)).tolist()

    def slots(self, blocks: list[int], start: int, end: int) -> numpy.ndarray:
        """Where each of a sequence's tokens from `start` to `end` is."""
        size = self.format.block_size
        starts = numpy.array(blocks[start // size : -(-end // size)]) * self._block_rows
        slots: numpy.ndarray = starts[:, None] + numpy.arange(size) * self._slot_rows
        return slots.ravel()[start % size :][: end - start]

    def rows(self, slots: numpy.ndarray) -> Tensor:
        """From slots [batch, tokens] to rows [sides, batch, heads, tokens], alike in any layer."""
        on_device = torch.from_numpy(slots).to(self.memory.device)
        return self._head_offsets + on_device[None, :, None, :]

    def write(self, layer: int, rows: Tensor, sides: Sequence[Tensor]) -> None:
        """Each of K and V, or the latent, is [1, heads, tokens, head size]."""
        both = torch.cat(tuple(sides))
        if self.format.scales:
            both = both * self._inverse_scales[layer]
        if self._largest:
            both = both.float().clamp_(-self._largest, self._largest)
        table = self._layers[layer]
        encoded = both.to(self._stored).reshape(-1, self.format.head_size).view(table.dtype)
        table.index_copy_(0, rows.view(-1), encoded)

    def read(self, layer: int, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """As [sides, batch, heads, tokens, head size], still to be multiplied by `factors`."""
        raw = self._layers[layer].index_select(0, rows.view(-1))
        if self._stored.itemsize > 1:
            return raw.view(self._stored).to(dtype).view(*rows.shape, -1)
        # Several times faster on a CPU than torch's own cast from float8.
        bits = raw.view(torch.int8).to(torch.int16)
        if self.format.dtype is KvDtype.FP8_E5M2:
            bits.mul_(1 << 8)
        else:
            bits.mul_(1 << 7).bitwise_and_(WITHOUT_TOP_EXPONENT_BIT)
        return bits.view(torch.float16).to(dtype).view(*rows.shape, -1)


class KvCache:
    """A pool for each cache group, in one buffer. A block number is a block of every pool."""

    def __init__(
        self,
        formats: Sequence[KvFormat],
        windows: Sequence[int | None],
        blocks: int,
        device: torch.device,
    ) -> None:
        """`windows` has each layer's, which is that of its group."""
        sizes = [blocks * kv_format.block_bytes for kv_format in formats]
        self.memory = _zeros(sum(sizes), device)
        self.pools = list(map(PagedPool, formats, torch.split(self.memory, sizes)))
        pool_of = {pool.format.window: pool for pool in self.pools}
        # Each layer's pool, and its place there.
        self.layers = [
            (pool_of[window], windows[:layer].count(window)) for layer, window in enumerate(windows)
        ]


def _zeros(size: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        # numpy leaves the zeroing to the kernel, so a block costs no memory until it is used.
        return torch.from_numpy(numpy.zeros(size, numpy.uint8))
    return torch.zeros(size, dtype=torch.uint8, device=device)
