"""An agent's own memory, divided among its cache groups, and the checks on block ids into it."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from kvtransfer.format import MAX_GROUPS, KvFormat
from kvtransfer.memory import Memory, offsets_of

BlockIds = Sequence[int] | Sequence[Sequence[int]]  # A list for each group, or the only group's.
Groups = tuple[tuple[int, ...], ...]


class Pool:
    """The blocks of the first group, then those of the second, and so on."""

    def __init__(
        self, formats: Sequence[KvFormat], memory: Memory, blocks: Sequence[int] | None
    ) -> None:
        if len(formats) > MAX_GROUPS or all(group.draft for group in formats):
            raise ValueError(f"a pool has 1 to {MAX_GROUPS} cache groups, not all of a draft model")
        if len({(group.rank, group.ranks) for group in formats}) > 1:
            raise ValueError("every cache group of a pool must have the same rank and ranks")
        sizes = [group.block_bytes for group in formats]
        counts = [memory.size // sum(sizes)] * len(sizes) if blocks is None else list(blocks)
        *starts, end = accumulate(map(operator.mul, counts, sizes), initial=0)
        if len(counts) != len(sizes) or min(counts) < 1 or end != memory.size:
            raise ValueError(
                f"the pool's {memory.size} bytes are not {blocks or 'whole'} blocks of "
                f"{' and '.join(map(str, sizes))}"
            )
        if any(start % kv.dtype.itemsize for start, kv in zip(starts, formats, strict=True)):
            raise ValueError("each cache group must begin at a multiple of its dtype's size")
        self.formats = tuple(formats)
        self.rank, self.ranks = formats[0].rank, formats[0].ranks
        self.memory = memory
        self.starts = tuple(starts)
        self._counts = counts

    def offsets(self, group: int, block_ids: Sequence[int], offset: int = 0) -> list[int]:
        return offsets_of(block_ids, self.formats[group].block_bytes, self.starts[group] + offset)

    def array(self, group: int) -> Any:
        start, size = self.starts[group], self._counts[group] * self.formats[group].block_bytes
        return self.memory.as_array()[start : start + size]

    def source(self, block_ids: BlockIds, num_tokens: int) -> Groups:
        groups = self._checked(block_ids)
        for kv_format, blocks in zip(self.formats, groups, strict=True):
            if not kv_format.can_hand_off(len(blocks), num_tokens):
                raise ValueError(
                    f"{num_tokens} tokens need {len(kv_format.needed_blocks(num_tokens))} blocks, "
                    f"not {len(blocks)}"
                )
        return groups

    def destination(self, block_ids: BlockIds, skip_tokens: int) -> Groups:
        groups = self._checked(block_ids)
        for kv_format, blocks in zip(self.formats, groups, strict=True):
            if len(set(blocks)) != len(blocks):
                raise ValueError("a pull cannot fill the same block twice")
            if blocks and (skip_tokens < 0 or skip_tokens % kv_format.block_size):
                raise ValueError(
                    f"skip_tokens must be a multiple of {kv_format.block_size}, from 0"
                )
        return groups

    def _checked(self, block_ids: Any) -> Groups:
        if not len(block_ids):
            return ((),) * len(self.formats)
        try:
            nested = iter(block_ids[0]) is not None
        except TypeError:
            nested = False
        lists = block_ids if nested else [block_ids]
        if len(lists) != len(self.formats):
            raise ValueError(f"give a list of block ids for each of {len(self.formats)} groups")
        groups = tuple(tuple(map(operator.index, blocks)) for blocks in lists)
        for blocks, count in zip(groups, self._counts, strict=True):
            if blocks and not 0 <= min(blocks) <= max(blocks) < count:
                raise ValueError(f"block ids must be from 0 to {count - 1}")
        return groups
