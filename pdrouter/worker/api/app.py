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
from pdrouter.worker.api.apis import Chat, Completions, CountTokens, Messages, Responses
from pdrouter.worker.api.bodies import Body, GenerationBody, Tokens, decode_fields, read_body
from pdrouter.worker.api.delivery import Delivery
from pdrouter.worker.api.exchange import JSON, AsgiMessage, ClientLeft, Exchange, Receive, Send
from pdrouter.worker.api.generation import Generation
from pdrouter.worker.api.prompts import check_token_ids, tokenize
from pdrouter.worker.api.store import ResponseStore
from pdrouter.worker.engine import handoff
from pdrouter.worker.engine.core import Engine
from pdrouter.worker.engine.metrics import Metrics
from pdrouter.worker.engine.model import Model
from pdrouter.worker.errors import ApiError
from pdrouter.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

INLINE_BODY_BYTES = 8192  # Larger bodies are tokenized off the event loop.
MAX_REQUEST_ID = 256
STORED = "/v1/responses/"

Handler = Callable[[Exchange, Chat], Awaitable[None]]


class Api:
    def __init__(
        self, settings: WorkerSettings, model: Model, engine: Engine, metrics: Metrics
    ) -> None:
        self._settings = settings
        self._model = model
        self._engine = engine
        self._metrics = metrics
        self._created = int(time.time())
        self._version = settings.engine_version or version("pdrouter")
        self._fingerprint = f"pdrouter-{self._version}" + ("-emulated" if model.emulates else "")
        self._store = ResponseStore()
        # A path's API, which words its errors too, and its handlers by method.
        self._routes: dict[str, tuple[Callable[[], Chat], dict[str, Handler]]] = {
            "/v1/chat/completions": (Chat, {"POST": self._generate}),
            "/v1/completions": (Completions, {"POST": self._generate}),
            "/v1/responses": (partial(Responses, self._store), {"POST": self._generate}),
            f"{STORED}ID": (Chat, {"GET": self._show_response, "DELETE": self._delete_response}),
            "/v1/messages": (Messages, {"POST": self._generate}),
            "/v1/messages/count_tokens": (CountTokens, {"POST": self._count_tokens}),
            "/tokenize": (Chat, {"POST": self._tokenize}),
            "/detokenize": (Chat, {"POST": self._detokenize}),
            "/v1/models": (Chat, {"GET": self._models}),
            "/health": (Chat, {"GET": self._health}),
            "/version": (Chat, {"GET": self._show_version}),
            "/metrics": (Chat, {"GET": self._show_metrics}),
        }

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        is_stored = exchange.path.rpartition("/")[0] + "/" == STORED
        new_api, handlers = self._routes.get(
            f"{STORED}ID" if is_stored else exchange.path, (Chat, {})
        )
        api = new_api()
        try:
            await self._route(exchange, api, handlers)
        except ClientLeft:
            pass
        except ApiError as error:
            await _refuse(exchange, api, error)
        except RecursionError:  # A reply repeats the request's tools, a few levels further in.
            await _refuse(exchange, api, ApiError(400, "the body nests too deeply."))
        except Exception:
            log.exception("A request failed")
            await _refuse(exchange, api, ApiError(500, "the request failed. See the worker's log."))

    async def _route(self, exchange: Exchange, api: Chat, handlers: dict[str, Handler]) -> None:
        check_caller(exchange, self._settings.api_key)
        if handler := handlers.get(exchange.method.replace("HEAD", "GET")):
            await handler(exchange, api)
            return
        await self._release_stray_handle(exchange)
        if handlers:
            methods = " or ".join(handlers)
            raise ApiError(405, f"{exchange.path[:200]} takes {methods}, not {exchange.method}.")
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

    async def _generate(self, exchange: Exchange, api: Chat) -> None:
        data = await exchange.body()
        fields = decode_fields(data)
        # Read before anything else can refuse the request, so that every exit gives it back.
        incoming, holds_kv = handoff.read_legs(fields.get(handoff.FIELD))
        try:
            self._check_model(fields)
            body = api.read(fields)
            if holds_kv and body.stream and not api.streams_handles:
                message = "this API's stream has no place for a KV handle. Send `stream: false`."
                raise ApiError(400, message, handoff.FIELD)
            async with exchange.while_connected():
                prompts = await self._prompts(body, len(data) + api.history_bytes)
                request_id = _request_id(exchange, body)
                generation = Generation(request_id, body, prompts, self._model, self._engine)
                await generation.compile_grammar()
                reply = api.reply_kind(
                    generation, self._model.tokenizer, self._settings.served_name, self._fingerprint
                )
                delivery = Delivery(exchange, generation, reply, api, self._engine)
                await delivery.run(incoming, holds_kv, self._settings.lease_seconds)
        finally:
            if incoming:
                self._engine.connector.release(incoming)

    async def _tokenize(self, exchange: Exchange, api: Chat) -> None:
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

    async def _detokenize(self, exchange: Exchange, api: Chat) -> None:
        fields = decode_fields(await exchange.body())
        self._check_model(fields)
        tokens = read_body(fields, Tokens).tokens
        if len(tokens) > self._model.max_length:
            raise ApiError(
                400, f"`tokens` may have {self._model.max_length} ids at most.", "tokens"
            )
        check_token_ids(tokens, self._model, "tokens")
        text = await asyncio.to_thread(self._model.tokenizer.decode, tokens, False)
        await exchange.respond_json({"prompt": text})

    async def _count_tokens(self, exchange: Exchange, api: Chat) -> None:
        data = await exchange.body()
        fields = decode_fields(data)
        self._check_model(fields)
        (tokens,) = await self._prompts(api.read(fields), len(data))
        await exchange.respond_json({"input_tokens": len(tokens)})

    async def _show_response(self, exchange: Exchange, api: Chat) -> None:
        stored = self._store.get(exchange.path.removeprefix(STORED))
        await exchange.respond(200, JSON, stored.response)

    async def _delete_response(self, exchange: Exchange, api: Chat) -> None:
        self._store.delete(response_id := exchange.path.removeprefix(STORED))
        await exchange.respond_json({"id": response_id, "object": "response", "deleted": True})

    async def _models(self, exchange: Exchange, api: Chat) -> None:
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

    async def _health(self, exchange: Exchange, api: Chat) -> None:
        if self._engine.failure:
            raise ApiError(503, self._engine.failure)
        await exchange.respond(200, b"text/plain", b"")

    async def _show_version(self, exchange: Exchange, api: Chat) -> None:
        await exchange.respond_json({"version": self._version})

    async def _show_metrics(self, exchange: Exchange, api: Chat) -> None:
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


async def _refuse(exchange: Exchange, api: Chat, error: ApiError) -> None:
    if exchange.started:
        await exchange.end(api.error_events(error))
    else:
        await exchange.respond_json(api.error_body(error), error.status)
