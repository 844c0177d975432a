"""KV that needs converting: one part is read into a buffer while the part before is converted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from functools import partial

from kvtransfer.errors import TransferFailed
from kvtransfer.memory import Memory
from kvtransfer.messages import Stripe
from kvtransfer.plan import Move
from kvtransfer.pool import Pool
from kvtransfer.threads import run_to_end, together

MAX_CONVERSIONS = 8
PART_BYTES = 16 << 20  # A buffer holds two.

ReadInto = Callable[[Stripe, Memory, Sequence[int]], Awaitable[None]]  # The offset of each block.


class Staging:
    def __init__(self, pool: Pool, executor: Executor) -> None:
        self._pool = pool
        self._executor = executor
        self._slots = asyncio.Semaphore(MAX_CONVERSIONS)
        # Kept for reuse, because a transport registers each buffer with its device once.
        self._idle: list[Memory] = []

    async def convert(self, moves: Sequence[Move], read: ReadInto) -> int:
        """Returns how many values were clipped."""
        parts = [(move, stripe) for move in moves for stripe in move.stripes(PART_BYTES)]
        half = max(PART_BYTES, *(stripe.length for _, stripe in parts))
        half += -half % 4  # So that the second half is aligned for any dtype.
        saturated = 0

        async def fetch(at: int) -> None:
            if at < len(parts):
                stripe, start = parts[at][1], at % 2 * half
                offsets = range(start, start + stripe.count * stripe.length, stripe.length)
                await read(stripe, buffer, offsets)

        async def convert(at: int) -> None:
            nonlocal saturated
            work = partial(self._convert, *parts[at], buffer, at % 2 * half)
            saturated += await run_to_end(self._executor, work)

        async with self._buffer(2 * half) as buffer:
            await fetch(0)
            for at in range(len(parts)):
                await together([convert(at), fetch(at + 1)])
        return saturated

    @asynccontextmanager
    async def _buffer(self, size: int) -> AsyncIterator[Memory]:
        async with self._slots:
            buffer = self._idle.pop() if self._idle else None
            if buffer is None or buffer.size < size:
                allocate = partial(self._pool.memory.allocate, size)
                try:
                    buffer = await run_to_end(self._executor, allocate)
                except (MemoryError, RuntimeError) as error:  # The second is torch's.
                    raise TransferFailed(f"no room to stage {size} bytes of KV: {error}") from error
            try:
                yield buffer
            finally:
                self._idle.append(buffer)

    def _convert(self, move: Move, stripe: Stripe, buffer: Memory, offset: int) -> int:
        from kvtransfer.convert.blocks import convert_tokens
        from kvtransfer.convert.paged import Blocks

        route, size = move.route, move.route.source.block_size
        staged = buffer.as_array()[offset : offset + stripe.count * stripe.length]
        first = move.source_start + stripe.first * size
        tokens = range(max(first, move.start), min(first + stripe.count * size, move.num_tokens))
        source = Blocks(staged, route.source, None, first, route.heads_sent)
        pool = self._pool.array(route.group)
        destination = Blocks(pool, route.destination, move.blocks, move.destination_start)
        whole = range(move.start, move.num_tokens)
        return convert_tokens(source, destination, route.heads, tokens, whole)
