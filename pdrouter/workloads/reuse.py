"""Turns what a trace says of shared prefixes, as hash ids or as cached tokens, into block ids."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from xxhash import xxh3_64_intdigest

from pdrouter.errors import UsageError
from pdrouter.workloads.prefix_tree import Prompt, lay_out
from pdrouter.workloads.request import (
    BLOCK_TOKENS,
    BLOCKS_A_PROMPT,
    FINEST_BLOCK_TOKENS,
    Request,
    block_tokens_for,
)
from pdrouter.workloads.trace_file import TraceRow

MAX_BLOCKS = 20_000_000
MAX_DISTINCT_BLOCKS = 5_000_000  # A block's first use takes ten times the memory of a later one.
# The simulated gateway hashes a recorded prompt where the real one did, so blocks cost less.
BLOCKS_A_RECORDED_PROMPT = 256

Blocks = tuple[int, ...]


def block_tokens(rows: Sequence[TraceRow]) -> int:
    """One size for all the rows: the trace's own, unless that would make too many blocks."""
    sharing = [row for row in rows if row.hashes or row.prefix or row.cached_tokens is not None]
    if not sharing:
        return BLOCK_TOKENS
    tokens = sum(
        min(row.input_tokens, len(row.hashes) * row.block_tokens)
        if row.hashes
        else row.input_tokens
        for row in sharing
    )
    if tokens > MAX_BLOCKS * BLOCK_TOKENS:
        raise _too_large(MAX_BLOCKS, "in its prompts")
    finest = min(row.block_tokens if row.hashes else FINEST_BLOCK_TOKENS for row in sharing)
    most = BLOCKS_A_RECORDED_PROMPT if all(row.prefix for row in sharing) else BLOCKS_A_PROMPT
    prompts = min(len(sharing), MAX_DISTINCT_BLOCKS / most)
    return block_tokens_for(tokens / prompts, finest, most)


def _too_large(blocks: int, which: str) -> UsageError:
    most = blocks * BLOCK_TOKENS
    return UsageError(f"a trace with reuse has at most {most:,} tokens {which}. Use a part of it.")


def blocks_of(rows: Sequence[TraceRow], size: int) -> list[tuple[Blocks, tuple[int, ...]]]:
    """Each row's blocks and cuts, for rows in the order in which they are sent."""
    # All are laid out first, since a later turn adds to an earlier one's blocks.
    prompts = list(_laid_out(rows, size))
    return [(it.blocks, it.cuts) if isinstance(it, Prompt) else (it, ()) for it in prompts]


def _laid_out(rows: Sequence[TraceRow], size: int) -> Iterator[Blocks | Prompt]:
    histories: defaultdict[object, _History] = defaultdict(_History)
    turns: dict[object, Blocks] = {}
    distinct = 0
    for index, row in enumerate(rows):
        if row.hashes:
            yield _regrouped(row, row.hashes, size)
        elif row.prefix:
            lengths = row.input_tokens, row.output_tokens, row.cached_tokens or 0
            prompt, new = lay_out(row.prefix, *lengths, size, _first_id(index))
            distinct += new
            yield prompt
        elif row.cached_tokens is None:
            yield ()
        else:
            session, everyone = (row.scope, row.session), histories[row.scope]
            own = histories[session] if row.session else everyone
            # A session's first request can share only with others, as a system prompt does.
            source = turns.get((session, row.source)) or (own or everyone).find(row.cached_tokens)
            shared, first = source[: row.cached_tokens // size], _first_id(index)
            blocks = (*shared, *range(first, first + row.input_tokens // size - len(shared)))
            distinct += len(blocks) - len(shared)
            for history in (own, everyone):
                history.add(row.input_tokens + row.output_tokens, blocks)
            if row.turn is not None:
                turns[session, row.turn] = blocks
            yield blocks
        if distinct > MAX_DISTINCT_BLOCKS:
            raise _too_large(MAX_DISTINCT_BLOCKS, "that are not cached")


class _History(list[tuple[int, Blocks]]):
    """Earlier prompts with their contexts' lengths, but for those that a later one matches."""

    def add(self, tokens: int, blocks: Blocks) -> None:
        while self and self[-1][0] <= tokens:
            self.pop()
        self.append((tokens, blocks))

    def find(self, tokens: int) -> Blocks:
        """The latest that is long enough, or else the longest."""
        enough = bisect_right(self, -tokens, key=lambda entry: -entry[0])
        return self[max(0, enough - 1)][1] if self else ()


def _regrouped(row: TraceRow, hashes: "array[int]", size: int) -> Blocks:
    own = row.block_tokens
    if own == size == BLOCK_TOKENS and row.scope == (0, 0):  # As Mooncake's are.
        return tuple(hashes[: -(-row.input_tokens // size)])
    # Each id is chained to the one before, since some traces hash a block's text alone.
    blocks, block, start = [], _id(repr(row.scope).encode(), 0), 0
    for tokens in range(size, min(row.input_tokens, len(hashes) * own) + 1, size):
        end = -(-tokens // own)
        block, start = _id(hashes[start:end].tobytes(), block), end
        blocks.append(block)
    return tuple(blocks)


def _first_id(row: int) -> int:
    return _id(f"row {row}".encode(), 0)


def _id(content: bytes, before: int) -> int:
    return xxh3_64_intdigest(content, before) >> 8  # Leaves room for the ids of repeats.


def reusable_tokens(requests: Sequence[Request]) -> int:
    """The prompt tokens that an endless cache would serve."""
    seen: set[int] = set()
    total = 0
    for request in requests:
        blocks, before = request.whole_blocks, len(seen)
        seen.update(blocks)
        total += (len(blocks) - (len(seen) - before)) * request.block_tokens
        seen.update(request.kept_blocks[len(blocks) :])
    return total
