"""Lets an admin route run a function in the process that leads, or in each that follows it.

A lone gateway leads itself, so its calls are plain ones.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from msgspec import Raw, msgpack

from pdrouter.gateway.protocol.errors import ApiError, internal_error
from pdrouter.gateway.replicas.link import Link, no_leader
from pdrouter.gateway.replicas.wire import Answer, Ask
from pdrouter.gateway.tasks import Tasks

CALL_SECONDS = 30.0
GATHER_SECONDS = 5.0

_Given = TypeVar("_Given")
_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


class Calls:
    def __init__(self, tasks: Tasks) -> None:
        self.node = secrets.token_hex(8)  # This process's name among the others.
        self.leader: Link | None = None
        self.followers: Collection[Link] = ()
        self.settled = asyncio.Event()  # Not during a handover, when counts are incomplete.
        self.settled.set()
        self._tasks = tasks
        self._offered: dict[str, Call[Any, Any]] = {}

    def offer(
        self,
        name: str,
        function: Callable[[_Given], Awaitable[_Result]],
        types: tuple[Any, Any],
        repeatable: bool = True,
    ) -> "Call[_Given, _Result]":
        """`types` are those of its argument and its result. It may raise ApiError."""
        call = self._offered[name] = Call(self, name, function, *types, repeatable)
        return call

    def answer(self, link: Link, ask: Ask, as_leader: bool = False) -> None:
        self._tasks.spawn(self._answer(link, ask, as_leader))

    async def _answer(self, link: Link, ask: Ask, as_leader: bool) -> None:
        if as_leader:
            await self.settled.wait()
        if not link.is_open:
            return
        try:
            if (call := self._offered.get(ask.name)) is None:
                raise ApiError(501, "older_replica", "Another replica's release cannot do this.")
            result = await call.here(msgpack.decode(ask.body, type=call.takes))
            link.send(Answer(ask.number, Raw(msgpack.encode(result))))
        except Exception as error:
            if not isinstance(error, ApiError):
                log.exception("the call %r broke the gateway", ask.name)
                error = internal_error()
            refusal = (error.status, error.code, error.message)
            link.send(Answer(ask.number, Raw(msgpack.encode(None)), refusal))


@dataclass(frozen=True)
class Call(Generic[_Given, _Result]):
    calls: Calls
    name: str
    here: Callable[[_Given], Awaitable[_Result]]
    takes: Any
    gives: Any
    repeatable: bool  # Whether the next leader may be asked too, if the answer is lost.

    async def at_leader(self, given: _Given) -> _Result:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await self._at_leader(given)
        except TimeoutError:
            raise no_leader() from None

    async def at_each(self, given: _Given, seconds: float) -> list[_Result | ApiError]:
        """In this process, and then in each that follows it."""

        async def result_of(work: Awaitable[_Result]) -> _Result | ApiError:
            try:
                return await asyncio.wait_for(work, seconds)
            except ApiError as error:
                return error
            except TimeoutError:
                return ApiError(504, "silent_replica", f"It did not answer in {seconds:g} s.")

        works = [self.here(given), *(self.over(link, given) for link in self.calls.followers)]
        return await asyncio.gather(*map(result_of, works))

    async def gather(self, given: _Given) -> list[_Result]:
        """For a read, which does without those that do not answer."""
        results = await self.at_each(given, GATHER_SECONDS)
        return [result for result in results if not isinstance(result, ApiError)]

    async def over(self, link: Link, given: _Given) -> _Result:
        body = await link.ask(self.name, msgpack.encode(given))
        result: _Result = msgpack.decode(body, type=self.gives)
        return result

    async def _at_leader(self, given: _Given) -> _Result:
        while True:
            await self.calls.settled.wait()
            if (link := self.calls.leader) is None:
                if self.calls.settled.is_set():
                    return await self.here(given)
                continue
            try:
                return await self.over(link, given)
            except ApiError:
                if link.is_open or not self.repeatable:
                    raise
            await asyncio.sleep(0)  # For the link's end to be noted.
