"""Conversions that keep the bits, in host memory, where a few passes over a cached chunk are all
that one may spend. numpy does them for torch's CPU tensors too."""

from collections.abc import Iterator

import numpy as np

from kvtransfer.convert.base import Array
from kvtransfer.convert.paged import Blocks

_SIGN = 0x80
_CHUNK = 1 << 18


def fn_to_fnuz(codes: Array, out: Array, scratch: Array) -> None:
    """Keeps the bits, except that minus zero becomes zero and both NaNs become 0x80."""
    np.not_equal(codes, _SIGN, out=scratch.view(np.bool_))
    np.multiply(codes, scratch, out=out)
    if out.max(initial=0) == 0xFF or out.view(np.int8).max(initial=0) == 0x7F:
        out[out & 0x7F == 0x7F] = _SIGN


def move_bits(theirs: Blocks, ours: Blocks, heads: range, tokens: range, *, to_fnuz: bool) -> None:
    source = np.asarray(theirs.codes)
    destination = ours.by_token(heads, np.asarray(ours.codes))
    mended = np.empty_like(source[0])
    for block, at, our_block, our_at, count in _runs(theirs, ours, tokens):
        codes = source[block]
        if to_fnuz:
            fn_to_fnuz(codes, mended, mended)
            codes = mended
        destination[our_block, our_at : our_at + count] = theirs.by_token(heads, codes)[
            0, at : at + count
        ]


def _runs(theirs: Blocks, ours: Blocks, tokens: range) -> Iterator[tuple[int, int, int, int, int]]:
    """Tokens that lie in one block on each side: both blocks and places, and how many."""
    token, their_size, our_size = tokens.start, theirs.format.block_size, ours.format.block_size
    while token < tokens.stop:
        block, at = divmod(token - theirs.first_token, their_size)
        our_block, our_at = divmod(token - ours.first_token, our_size)
        count = min(their_size - at, our_size - our_at, tokens.stop - token)
        yield theirs.ids[block], at, ours.ids[our_block], our_at, count
        token += count
