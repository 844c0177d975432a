"""Conversions that keep the bits, in host memory. numpy does them for torch's CPU tensors too."""

from collections.abc import Iterator

import numpy as np

from kvtransfer.convert.fnuz import fn_to_fnuz
from kvtransfer.convert.paged import Blocks


def move_bits(theirs: Blocks, ours: Blocks, heads: range, tokens: range, *, to_fnuz: bool) -> None:
    source, destination = np.asarray(theirs.codes), np.asarray(ours.codes)
    alike = (theirs.format.layout, theirs.heads, heads) == (
        ours.format.layout,
        ours.heads,
        ours.heads,
    )
    # A head's vector as one element, or numpy would start its inner loop anew for each.
    vector = np.dtype((np.void, ours.format.head_size * source.itemsize))
    mended, mended_block = np.empty_like(source[:1]), None
    their_tokens = theirs.by_token(heads, mended if to_fnuz else source).view(vector)
    our_tokens = ours.by_token(heads, destination).view(vector)
    for block, at, our_block, our_at, count in _runs(theirs, ours, tokens):
        if to_fnuz and alike and count == theirs.format.block_size == ours.format.block_size:
            fn_to_fnuz(source[block], destination[our_block])
            continue
        if to_fnuz and block != mended_block:
            fn_to_fnuz(source[block], mended[0])
            mended_block = block
        run = their_tokens[0 if to_fnuz else block, at : at + count]
        our_tokens[our_block, our_at : our_at + count] = run


def _runs(theirs: Blocks, ours: Blocks, tokens: range) -> Iterator[tuple[int, int, int, int, int]]:
    """Tokens that lie in one block on each side: both blocks and places, and how many."""
    token, their_size, our_size = tokens.start, theirs.format.block_size, ours.format.block_size
    while token < tokens.stop:
        block, at = divmod(token - theirs.first_token, their_size)
        our_block, our_at = divmod(token - ours.first_token, our_size)
        count = min(their_size - at, our_size - our_at, tokens.stop - token)
        yield theirs.ids[block], at, ours.ids[our_block], our_at, count
        token += count
