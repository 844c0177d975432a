"""Work that must not outlive the coroutine that asked for it."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, TypeVar

_T = TypeVar("_T")


async def run_to_end(
    executor: Executor, work: Callable[[], _T], abort: Callable[[], None] = lambda: None
) -> _T:
    """Runs `work` on a thread. If cancelled, calls `abort` and still waits for `work` to stop.

    Otherwise the caller would free blocks that the thread is still writing.
    """
    loop, future = asyncio.get_running_loop(), executor.submit(work)
    # Unlike a wrapped future, an event outlives a cancellation, and wakes its waiter sooner.
    ended = asyncio.Event()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
    try:
        await ended.wait()
    except asyncio.CancelledError:
        abort()
        while not ended.is_set():
            with suppress(asyncio.CancelledError):
                await ended.wait()
        raise
    return future.result()


async def together(work: Sequence[Coroutine[Any, Any, _T]]) -> list[_T]:
    """Runs them at once. The first failure cancels the rest, and is raised when all have ended."""
    if len(work) == 1:
        return [await work[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one) for one in work]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    return [task.result() for task in tasks]
