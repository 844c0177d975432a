"""Plans how another worker continues a broken stream. That attempt's legs wait for the plan."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

from pdrouter.engines.base import Api, Body, Message
from pdrouter.gateway.fleet.endpoint import WorkerEndpoint
from pdrouter.gateway.protocol.errors import FAULTS, ApiError
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.proxy.migration.answer import CannotContinue
from pdrouter.gateway.proxy.migration.continuation import Plan, Planner
from pdrouter.gateway.proxy.migration.tokenizer import Tokenizer
from pdrouter.gateway.proxy.migration.transcript import Transcript
from pdrouter.http.errors import FetchFailed
from pdrouter.routing.events import StartLeg
from pdrouter.routing.types import Fault, Leg

TOKENIZE_SECONDS = 10.0


class Owner(Protocol):
    request: ClientRequest
    failed_ways: frozenset[str]

    def on_migration_planned(self, plan: Plan, legs: Iterable[StartLeg]) -> None: ...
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
        tokenizer = Tokenizer(exchange.request.model, self._post)
        takes_ids = self._endpoint.server.dialect.streams_token_ids
        try:
            plan = await Planner(transcript, tokenizer, takes_ids).plan(exchange.failed_ways)
        except FetchFailed as failure:
            exchange.on_migration_failed(leg, FAULTS[failure.kind], str(failure))
        except CannotContinue as obstacle:
            exchange.on_migration_impossible(str(obstacle))
        else:
            exchange.on_migration_planned(plan, self.deferred.values())

    async def _post(self, api: Api, body: Body) -> bytes:
        server = self._endpoint.server
        headers, raw = server.encode(Message(body, {}), self._exchange.request.envelope)
        return bytes((await server.pool.fetch(api, headers, raw, TOKENIZE_SECONDS)).body)


def cannot_continue(error: ApiError, obstacle: str) -> ApiError:
    message = f"{error.message} The answer is incomplete, and cannot be continued: {obstacle}."
    return replace(error, message=message)
