"""A pool's blocks, seen token by token whatever their layout."""

import math
from collections.abc import Sequence

import numpy as np

from kvtransfer.convert.arrays import arrays_for
from kvtransfer.convert.base import Array
from kvtransfer.format import KvFormat, KvLayout


class Blocks:
    """Some blocks of a pool, in the order of their tokens, of which `first_token` is the first.

    `heads` are those that the blocks hold, if fewer than their format says.
    """

    def __init__(
        self,
        pool: Array,
        kv_format: KvFormat,
        ids: Sequence[int] | None,
        first_token: int,
        heads: range | None = None,
    ) -> None:
        self._arrays = arrays_for(pool)
        self.format = kv_format
        self.first_token = first_token
        self.heads = heads or kv_format.heads
        tensors, tokens = kv_format.layers * kv_format.sides, kv_format.block_size
        self._shape = {
            KvLayout.NHD: (tensors, tokens, len(self.heads), kv_format.head_size),
            KvLayout.HND: (tensors, len(self.heads), tokens, kv_format.head_size),
            KvLayout.HLND: (len(self.heads), tensors, tokens, kv_format.head_size),
        }[kv_format.layout]
        codes = self._arrays.codes(pool, kv_format.dtype)
        block_bytes = math.prod(self._shape) * kv_format.dtype.itemsize
        count, rest = divmod(codes.nbytes, block_bytes)
        if rest or not self._arrays.is_contiguous(codes):
            raise ValueError(f"a pool must be contiguous blocks of {block_bytes} bytes")
        self.codes = codes.reshape(count, math.prod(self._shape))
        self.ids = list(range(count) if ids is None else map(int, ids))
        if self.ids and not 0 <= min(self.ids) <= max(self.ids) < count:
            raise ValueError(f"block ids must be from 0 to {count - 1}")
        self._ids = np.array(self.ids, np.int64)
        self.capacity = len(self.ids) * tokens

    def by_token(self, heads: range, codes: Array = None) -> Array:
        """Block, token, layer and K or V, head, dimension: of the pool, or of blocks like its."""
        blocks = (self.codes if codes is None else codes).reshape(-1, *self._shape)
        if self.format.layout is KvLayout.HLND:
            blocks = blocks.swapaxes(1, 3)
        elif self.format.layout is KvLayout.HND:
            blocks = blocks.swapaxes(2, 3).swapaxes(1, 2)
        else:
            blocks = blocks.swapaxes(1, 2)
        return blocks[:, :, :, _within(heads, self.heads)]

    def scales(self, heads: range) -> Array:
        held = self.format.heads
        return np.reshape(self.format.head_scales, (-1, len(held), 1))[:, _within(heads, held)]

    def places(self, tokens: Array) -> tuple[Array, Array]:
        block, offset = np.divmod(tokens - self.first_token, self.format.block_size)
        return self._arrays.from_numpy(self._ids[block]), self._arrays.from_numpy(offset)


def _within(heads: range, held: range) -> slice:
    return slice(heads.start - held.start, heads.stop - held.start)
