"""Plans how another worker continues a broken stream. That attempt's legs wait for the plan."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

import msgspec

from pdrouter.engines.base import Api, Body, Message
from pdrouter.gateway.fleet.endpoint import WorkerEndpoint
from pdrouter.gateway.protocol.errors import FAULTS, ApiError
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.proxy.migration import continuation
from pdrouter.gateway.proxy.migration.transcript import Transcript
from pdrouter.http.errors import FetchFailed
from pdrouter.routing.events import StartLeg
from pdrouter.routing.types import Fault, Leg

TOKENIZE_SECONDS = 10.0


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class Owner(Protocol):
    request: ClientRequest

    def on_migration_planned(
        self, plan: continuation.Continuation | continuation.Ending, legs: Iterable[StartLeg]
    ) -> None: ...
    def on_migration_failed(self, leg: Leg, fault: Fault, detail: str) -> None: ...
    def on_migration_impossible(self, obstacle: str) -> None: ...
    def on_migration_broken(self) -> None: ...


class Migration:
    def __init__(
        self, context: Context, exchange: Owner, transcript: Transcript, first: Leg
    ) -> None:
        self.deferred: dict[Leg, StartLeg] = {}
        self._exchange = exchange
        self._endpoint: WorkerEndpoint = context.registry.endpoints[first.worker]
        self._planning = context.tasks.spawn(self._plan(transcript, first))

    def cancel(self) -> None:
        self._planning.cancel()

    async def _plan(self, transcript: Transcript, leg: Leg) -> None:
        try:
            await self._plan_and_report(transcript, leg)
        except Exception:
            self._exchange.on_migration_broken()  # Or its stream would wait for ever.
            raise

    async def _plan_and_report(self, transcript: Transcript, leg: Leg) -> None:
        exchange = self._exchange
        try:
            plan = await continuation.plan(exchange.request, transcript, self._tokenize)
        except FetchFailed as failure:
            exchange.on_migration_failed(leg, FAULTS[failure.kind], str(failure))
        except continuation.CannotContinue as obstacle:
            exchange.on_migration_impossible(str(obstacle))
        else:
            exchange.on_migration_planned(plan, self.deferred.values())

    async def _tokenize(self, body: Body) -> list[int] | None:
        server = self._endpoint.server
        headers, raw = server.encode(Message(body, {}), self._exchange.request.envelope)
        reply = await server.pool.fetch(Api.TOKENIZE, headers, raw, TOKENIZE_SECONDS)
        try:
            return msgspec.json.decode(reply.body, type=_Tokenized).tokens
        except (ValueError, RecursionError):
            return None


def cannot_continue(error: ApiError, obstacle: str) -> ApiError:
    message = f"{error.message} The answer is incomplete, and cannot be continued: {obstacle}."
    return replace(error, message=message)
