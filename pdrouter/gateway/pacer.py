"""Runs long computations on the event loop, a slice at each turn, so that streams keep moving.

A thread would do worse: it holds the interpreter's lock for 5 ms at a time.
"""

import asyncio
from collections import deque
from collections.abc import Generator
from time import perf_counter
from typing import Any, TypeVar

SLICE_SECONDS = 0.0005

T = TypeVar("T")
Steps = Generator[None, None, T]


class Pacer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: deque[tuple[Steps[Any], asyncio.Future[Any]]] = deque()

    def run(self, steps: Steps[T]) -> asyncio.Future[T]:
        """All jobs share the one slice, a step each in turn. Cancelling a job stops it."""
        result: asyncio.Future[T] = self._loop.create_future()
        if not self._jobs:
            self._loop.call_soon(self._turn)
        self._jobs.append((steps, result))
        return result

    def _turn(self) -> None:
        jobs, end = self._jobs, perf_counter() + SLICE_SECONDS
        while jobs and perf_counter() < end:
            steps, result = jobs[0]
            try:
                if not result.cancelled():
                    next(steps)
            except StopIteration as stop:
                result.set_result(stop.value)
            except Exception as error:
                # This frame holds the result, so it would keep the job's data in a cycle.
                below = error.__traceback__ and error.__traceback__.tb_next
                result.set_exception(error.with_traceback(below))
            if result.done():
                jobs.popleft()
            else:
                jobs.rotate(-1)
        if jobs:
            self._loop.call_soon(self._turn)
