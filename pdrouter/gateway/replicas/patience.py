"""Waits for other processes, which leave out this one's own pauses.

A process that was starved of CPU would otherwise wake and find all the others late.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

STEPS = 20  # A pause uses up one.


async def wait(seconds: float) -> None:
    for _ in range(STEPS):
        await asyncio.sleep(seconds / STEPS)


@asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[None]:
    async with asyncio.timeout(None) as limit:

        async def expire() -> None:
            await wait(seconds)
            limit.reschedule(0)

        counting = asyncio.create_task(expire())
        try:
            yield
        finally:
            counting.cancel()
