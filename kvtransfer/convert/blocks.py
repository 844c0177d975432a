"""Moves a run of tokens from the blocks of one format into the blocks of another."""

import math
from collections.abc import Sequence

import numpy as np

from kvtransfer.convert.arrays import arrays_for
from kvtransfer.convert.base import Array
from kvtransfer.convert.bits import move_bits
from kvtransfer.convert.paged import Blocks
from kvtransfer.convert.values import Method, Recoder
from kvtransfer.errors import IncompatibleKv
from kvtransfer.format import Fit, KvFormat, negotiate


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
    written is set to zero. Between ranks, only the heads that both hold are written. Returns how
    many values were clipped to the destination's range.
    """
    outcome = negotiate(source_format.claim(), destination_format.claim(converts=True))
    if outcome.fit is Fit.INCOMPATIBLE:
        raise IncompatibleKv(f"cannot convert this KV: {outcome.reason}")
    if _device(source) != _device(destination):
        raise ValueError("both sides of a conversion must be tensors on one device, or neither")
    theirs = Blocks(source, source_format, source_blocks, 0)
    ours = Blocks(destination, destination_format, destination_blocks, skip_tokens)
    end = theirs.capacity if num_tokens is None else num_tokens
    if not 0 <= skip_tokens <= end <= theirs.capacity or end - skip_tokens > ours.capacity:
        raise ValueError(
            f"cannot move tokens {skip_tokens} to {end} from blocks that hold {theirs.capacity} "
            f"into blocks that hold {ours.capacity}"
        )
    heads = range(
        max(theirs.heads.start, ours.heads.start), min(theirs.heads.stop, ours.heads.stop)
    )
    if not heads:
        raise IncompatibleKv("cannot convert this KV: the two ranks hold no head in common")
    tokens = range(skip_tokens, end)
    return convert_tokens(theirs, ours, heads, tokens, tokens)


def _device(pool: Array) -> object:
    return pool.device if hasattr(pool, "data_ptr") else None


def convert_tokens(theirs: Blocks, ours: Blocks, heads: range, tokens: range, whole: range) -> int:
    """`tokens` is a part of `whole`. The rest of its first and last block is zeroed."""
    arrays = arrays_for(ours.codes)
    scales = theirs.scales(heads), ours.scales(heads)
    recoder = Recoder(arrays, theirs.format.dtype, ours.format.dtype, *scales)
    source, destination = theirs.by_token(heads), ours.by_token(heads)
    saturated = 0
    if recoder.method is not Method.REQUANTIZE and getattr(ours.codes, "is_cpu", True):
        move_bits(theirs, ours, heads, tokens, to_fnuz=recoder.method is Method.REINTERPRET)
    else:
        step = max(1, arrays.chunk // math.prod(destination.shape[2:]))
        for start in tokens[::step]:
            some = np.arange(start, min(start + step, tokens.stop))
            codes, clipped = recoder.recode(source[theirs.places(some)])
            destination[ours.places(some)] = codes
            saturated += clipped
    block, offset = divmod(tokens.start - ours.first_token, ours.format.block_size)
    if offset and tokens.start == whole.start:
        destination[ours.ids[block], :offset] = 0
    block, offset = divmod(tokens.stop - ours.first_token, ours.format.block_size)
    if offset and tokens.stop == whole.stop:
        destination[ours.ids[block], offset:] = 0
    arrays.wait()
    return saturated
