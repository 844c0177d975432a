"""Moves a run of tokens from the blocks of one format into the blocks of another."""

import math
from collections.abc import Sequence

import numpy as np

from kvtransfer.convert.arrays import arrays_for
from kvtransfer.convert.base import Array, Arrays
from kvtransfer.convert.values import Method, Recoder
from kvtransfer.errors import IncompatibleKv
from kvtransfer.format import Fit, KvFormat, KvLayout, negotiate
from kvtransfer.memory import merge_blocks

# Keeping bits makes one narrow temporary where requantizing makes many wide ones.
_BIT_CHUNK = 1 << 20


def convert_blocks(
    source: Array,
    source_format: KvFormat,
    destination: Array,
    destination_format: KvFormat,
    *,
    source_blocks: Sequence[int] | None = None,
    destination_blocks: Sequence[int] | None = None,
    skip_tokens: int = 0,
    num_tokens: int | None = None,
) -> int:
    """Writes tokens `skip_tokens` to `num_tokens` of the source to the start of the destination.

    Both are contiguous pools of whole blocks that do not overlap: numpy arrays or bytes-like
    objects, or else torch tensors on one device. The block lists default to the whole pool, in
    order, and `num_tokens` to all that the source blocks hold. The rest of the last block that is
    written is set to zero. Returns how many values were clipped to the destination's range.
    """
    outcome = negotiate(source_format.claim(), destination_format.claim(converts=True))
    if outcome.fit is Fit.INCOMPATIBLE:
        raise IncompatibleKv(f"cannot convert this KV: {outcome.reason}")
    arrays = arrays_for(source if hasattr(source, "data_ptr") else destination)
    theirs = _Blocks(arrays, source, source_format, source_blocks)
    ours = _Blocks(arrays, destination, destination_format, destination_blocks)
    end = theirs.capacity if num_tokens is None else num_tokens
    if not 0 <= skip_tokens <= end <= theirs.capacity or end - skip_tokens > ours.capacity:
        raise ValueError(
            f"cannot move tokens {skip_tokens} to {end} from blocks that hold {theirs.capacity} "
            f"into blocks that hold {ours.capacity}"
        )
    recoder = Recoder(
        arrays, source_format.dtype, destination_format.dtype, theirs.scales, ours.scales
    )

    done = _move_whole_blocks(arrays, recoder, theirs, ours, skip_tokens, end)
    saturated = 0
    step = max(1, arrays.chunk // math.prod(ours.by_token.shape[2:]))
    for start in range(skip_tokens + done, end, step):
        tokens = np.arange(start, min(start + step, end))
        codes, clipped = recoder.recode(theirs.by_token[theirs.places(tokens)])
        ours.by_token[ours.places(tokens - skip_tokens)] = codes
        saturated += clipped
    last, used = divmod(end - skip_tokens, destination_format.block_size)
    if used:
        ours.by_token[int(ours.ids[last]), used:] = 0
    arrays.wait()
    return saturated


class _Blocks:
    """Some blocks of a pool, in the order of their tokens."""

    def __init__(
        self, arrays: Arrays, pool: Array, kv_format: KvFormat, ids: Sequence[int] | None
    ) -> None:
        codes = arrays.codes(pool, kv_format.dtype)
        count, rest = divmod(codes.nbytes, kv_format.block_bytes)
        if rest or not arrays.is_contiguous(codes):
            raise ValueError(f"a pool must be contiguous blocks of {kv_format.block_bytes} bytes")
        self.ids = np.arange(count) if ids is None else np.array(ids, np.int64)
        if not ((self.ids >= 0) & (self.ids < count)).all():
            raise ValueError(f"block ids must be from 0 to {count - 1}")
        self.format = kv_format
        self.capacity = len(self.ids) * kv_format.block_size
        self.scales = np.reshape(kv_format.head_scales, (-1, kv_format.kv_heads, 1))
        self.flat = codes.reshape(-1)
        blocks = codes.reshape(count, kv_format.layers * 2, *kv_format.block_shape[2:])
        if kv_format.layout is KvLayout.HND:
            blocks = blocks.swapaxes(2, 3)
        self.by_token = blocks.swapaxes(1, 2)  # Block, token, layer and K or V, head, dimension.
        self._arrays = arrays

    def places(self, tokens: Array) -> tuple[Array, Array]:
        block, offset = np.divmod(tokens, self.format.block_size)
        return self._arrays.from_numpy(self.ids[block]), self._arrays.from_numpy(offset)


def _move_whole_blocks(
    arrays: Arrays, recoder: Recoder, theirs: _Blocks, ours: _Blocks, start: int, end: int
) -> int:
    """Where blocks line up and keep their bits, skips the gathering. Returns the tokens moved."""
    size, shape = theirs.format.block_size, theirs.format.block_shape
    same_order = (theirs.format.layout, shape) == (ours.format.layout, ours.format.block_shape)
    if recoder.method is Method.REQUANTIZE or not same_order or start % size:
        return 0
    source_ids = theirs.ids[start // size : end // size].tolist()
    pieces = merge_blocks(source_ids, ours.ids[: len(source_ids)].tolist(), math.prod(shape))
    step = max(arrays.chunk, _BIT_CHUNK)
    for source, destination, length in pieces:
        codes = theirs.flat[source : source + length]
        out = ours.flat[destination : destination + length]
        for at in range(0, length, step):
            recoder.keep_bits(codes[at : at + step], out[at : at + step])
    return len(source_ids) * size
