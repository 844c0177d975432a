"""Runs a KvAgent on a thread of its own, so that leases are served while the engine computes."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from kvtransfer.agent import KvAgent
from kvtransfer.errors import KvTransferError
from kvtransfer.handle import Handle, LeaseEnd, Transfer

_T = TypeVar("_T")
Slots = list[list[int]]  # Blocks of the pool, for each group.


class AgentThread:
    """Call it from any one other thread. `prepare` runs first on the agent's."""

    def __init__(self, agent: KvAgent, prepare: Callable[[], None] = lambda: None) -> None:
        self._agent = agent
        self._loop = asyncio.new_event_loop()
        self._loop.call_soon(prepare)
        self._thread = threading.Thread(target=self._loop.run_forever, name="kv", daemon=True)
        self._thread.start()
        try:
            self._submit(agent.start()).result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        async def close() -> None:
            await self._agent.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        if not self._loop.is_closed():
            self._submit(close()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def offer(
        self, slots: Slots, tokens: int, content: bytes, on_end: Callable[[LeaseEnd], None]
    ) -> Handle:
        async def offer() -> Handle:
            return self._agent.offer(slots, tokens, content=content, on_end=on_end)

        return self._submit(offer()).result()

    def withdraw(self, handle: Handle) -> None:
        self._loop.call_soon_threadsafe(self._agent.withdraw, handle)

    def pull(
        self, handles: Sequence[Handle], slots: Slots, content: bytes, skip: int
    ) -> Future[Transfer]:
        return self._submit(self._agent.pull(handles, slots, content=content, skip_tokens=skip))

    def keep_alive(self, handles: Sequence[Handle], lease_seconds: float) -> Future[None]:
        """Renews the leases until it is cancelled."""
        return self._submit(self._agent.keep_alive(handles, lease_seconds))

    def release(self, handles: Sequence[Handle]) -> None:
        async def release() -> None:
            with suppress(KvTransferError):  # The leases expire instead.
                await self._agent.release(handles)

        self._submit(release())

    def _submit(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)
