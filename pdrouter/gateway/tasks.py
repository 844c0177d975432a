"""Background tasks. None dies unseen."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

RESTART_SECONDS = 1.0

log = logging.getLogger(__name__)


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, name=getattr(work, "__qualname__", None))
        self._running.add(task)
        task.add_done_callback(self._note_end)
        return task

    def supervise(self, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """For work that the gateway cannot do without: it starts again after an error."""
        return self.spawn(_until_done(work))

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("the task %s died", task.get_name(), exc_info=error)


async def _until_done(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    while True:
        try:
            return await work()
        except Exception:
            log.exception("the task %s broke, and will start again", work.__qualname__)
        await asyncio.sleep(RESTART_SECONDS)
