"""The worker's routes, as an ASGI application."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from pdrouter.worker.api.access import check_caller
from pdrouter.worker.api.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    GenerationBody,
    decode_fields,
    read_body,
)
from pdrouter.worker.api.delivery import Delivery
from pdrouter.worker.api.exchange import AsgiMessage, ClientLeft, Exchange, Receive, Send
from pdrouter.worker.api.generation import Generation
from pdrouter.worker.api.prompts import tokenize
from pdrouter.worker.api.replies import DONE, ChatReply, CompletionReply, Reply, event
from pdrouter.worker.engine import handoff
from pdrouter.worker.engine.core import Engine
from pdrouter.worker.engine.metrics import Metrics
from pdrouter.worker.engine.model import Model
from pdrouter.worker.errors import ApiError
from pdrouter.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

INLINE_BODY_BYTES = 8192  # Larger bodies are tokenized off the event loop.
MAX_REQUEST_ID = 256


class Api:
    def __init__(
        self, settings: WorkerSettings, model: Model, engine: Engine, metrics: Metrics
    ) -> None:
        self._settings = settings
        self._model = model
        self._engine = engine
        self._metrics = metrics
        self._created = int(time.time())
        self._version = version("pdrouter")
        self._fingerprint = f"pdrouter-{self._version}" + ("-emulated" if model.emulates else "")
        self._routes: dict[str, tuple[str, Callable[[Exchange], Awaitable[None]]]] = {
            "/v1/chat/completions": ("POST", partial(self._generate, ChatBody, ChatReply)),
            "/v1/completions": ("POST", partial(self._generate, CompletionBody, CompletionReply)),
            "/tokenize": ("POST", self._tokenize),
            "/v1/models": ("GET", self._models),
            "/health": ("GET", self._health),
            "/version": ("GET", self._show_version),
            "/metrics": ("GET", self._show_metrics),
        }

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await self._route(exchange)
        except ClientLeft:
            pass
        except ApiError as error:
            await _refuse(exchange, error)
        except Exception:
            log.exception("A request failed")
            await _refuse(exchange, ApiError(500, "the request failed. See the worker's log."))

    async def _route(self, exchange: Exchange) -> None:
        check_caller(exchange, self._settings.api_key)
        method, handler = self._routes.get(exchange.path, (None, None))
        if handler is not None and exchange.method.replace("HEAD", "GET") == method:
            await handler(exchange)
            return
        await self._release_stray_handle(exchange)
        if method:
            raise ApiError(405, f"{exchange.path} takes {method}, not {exchange.method}.")
        raise ApiError(
            404,
            f"the built-in worker has no route {exchange.path[:200]!r}. "
            f"It serves {', '.join(self._routes)}.",
        )

    async def _release_stray_handle(self, exchange: Exchange) -> None:
        try:
            incoming, _ = handoff.read_legs(decode_fields(await exchange.body()).get(handoff.FIELD))
        except ApiError:
            return
        if incoming:
            self._engine.connector.release(incoming)

    async def _generate(
        self, body_kind: type[GenerationBody], reply_kind: type[Reply], exchange: Exchange
    ) -> None:
        data = await exchange.body()
        fields = decode_fields(data)
        # Read before anything else can refuse the request, so that every exit gives it back.
        incoming, holds_kv = handoff.read_legs(fields.get(handoff.FIELD))
        try:
            self._check_model(fields)
            body = read_body(fields, body_kind)
            async with exchange.while_connected():
                prompts = await self._prompts(body, len(data))
                generation = Generation(body, prompts, self._model, self._engine)
                reply = reply_kind(
                    generation,
                    self._model.tokenizer,
                    _request_id(exchange, body),
                    self._settings.served_name,
                    self._fingerprint,
                )
                delivery = Delivery(exchange, generation, reply, self._engine)
                await delivery.run(incoming, holds_kv, self._settings.lease_seconds)
        finally:
            if incoming:
                self._engine.connector.release(incoming)

    async def _tokenize(self, exchange: Exchange) -> None:
        data = await exchange.body()
        fields = decode_fields(data)
        self._check_model(fields)
        body = read_body(fields, Body)
        if isinstance(body.prompt, list):
            raise ApiError(400, "`prompt` must be one text.", "prompt")
        empty = body.prompt == "" and body.messages is None
        (tokens,) = [[]] if empty else await self._prompts(body, len(data))
        limit = self._model.max_length
        await exchange.respond_json(
            {"count": len(tokens), "max_model_len": limit, "tokens": tokens}
        )

    async def _models(self, exchange: Exchange) -> None:
        card = {
            "id": self._settings.served_name,
            "object": "model",
            "created": self._created,
            "owned_by": "pdrouter",
            "root": self._settings.model,
            "parent": None,
            "max_model_len": self._model.max_length,
            "emulated": self._model.emulates is not None,
        }
        await exchange.respond_json({"object": "list", "data": [card]})

    async def _health(self, exchange: Exchange) -> None:
        if self._engine.failure:
            raise ApiError(503, self._engine.failure)
        await exchange.respond(200, b"text/plain", b"")

    async def _show_version(self, exchange: Exchange) -> None:
        await exchange.respond_json({"version": self._version})

    async def _show_metrics(self, exchange: Exchange) -> None:
        await exchange.respond(200, CONTENT_TYPE_PLAIN_0_0_4.encode(), self._metrics.render())

    def _check_model(self, fields: dict[str, Any]) -> None:
        name = fields.get("model", "")
        if not isinstance(name, str):
            raise ApiError(400, "`model` must be text.", "model")
        if name not in ("", self._settings.served_name):
            raise ApiError(
                404, f"The model `{name[:200]}` does not exist. See /v1/models.", "model"
            )

    async def _prompts(self, body: Body, body_bytes: int) -> list[list[int]]:
        if body_bytes <= INLINE_BODY_BYTES:
            return tokenize(body, self._model)
        return await asyncio.to_thread(tokenize, body, self._model)


def _request_id(exchange: Exchange, body: GenerationBody) -> str:
    return (exchange.request_id or body.request_id or secrets.token_hex(8))[:MAX_REQUEST_ID]


async def _refuse(exchange: Exchange, error: ApiError) -> None:
    if exchange.started:
        await exchange.end(event(error.body()) + DONE)
    else:
        await exchange.respond_json(error.body(), error.status)
