"""`/v1/models`: all that the workers list and the aliases, in the shape of the client's API."""

import asyncio
from datetime import UTC, datetime

from fastapi import APIRouter, Request

from pdrouter.engines.models import MAX_MODELS_BYTES, MODELS_PATH, Card, read_cards
from pdrouter.gateway.fleet.endpoint import Server
from pdrouter.gateway.protocol import errors
from pdrouter.gateway.protocol.request import read_envelope
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.tenants.auth import Access, wrong_key
from pdrouter.http.client import Fetched
from pdrouter.http.errors import FetchFailed

LAST_TIMESTAMP = 1 << 32


def model_routes(context: Context, access: Access) -> APIRouter:
    routes = APIRouter()

    async def cards(request: Request, *asked: str) -> dict[str, Card]:
        headers = dict(request.headers.raw)
        tenant = access.check_client(headers)
        found = context.registry.model_cards
        if not access.has_api_keys:
            found = await _with_unlisted(found, context, read_envelope(headers, False).credentials)
        aliases = context.registry.aliases.cards(found, tenant, *asked)
        found = {name: card for name, card in found.items() if tenant.allows(name)} | aliases
        if b"anthropic-version" in headers:
            return {name: card | _as_anthropic(card) for name, card in found.items()}
        return found

    @routes.get(MODELS_PATH)
    async def list_models(request: Request) -> Json:
        found = await cards(request)
        listed: Json = {"object": "list", "data": list(found.values())}
        if "anthropic-version" in request.headers:
            first, last = next(iter(found), None), next(reversed(found), None)
            listed |= {"has_more": False, "first_id": first, "last_id": last}
        return listed

    @routes.get(MODELS_PATH + "/{model:path}")
    async def retrieve_model(model: str, request: Request) -> Json:
        if (card := (await cards(request, model)).get(model)) is None:
            raise errors.unknown_model(model)
        return card

    return routes


async def _with_unlisted(
    listed: dict[str, Card], context: Context, credentials: bytes
) -> dict[str, Card]:
    """Engines that check a key which the gateway lacks list their models only for the client.

    Those are not kept, since another client may have no right to see them.
    """

    async def ask(server: Server) -> Fetched:
        pool, seconds = server.pool, context.limits.probe_timeout_seconds
        try:
            return await pool.fetch(MODELS_PATH, credentials, None, seconds, MAX_MODELS_BYTES)
        except FetchFailed:
            return Fetched(0, b"")

    workers = context.dispatch.workers
    unlisted = [
        server
        for server in context.registry.servers.values()
        if not (server.model_cards or server.authorization)
        and any(each.name in workers and workers[each.name].takes_work for each in server.endpoints)
    ]
    replies = await asyncio.gather(*map(ask, unlisted))
    found = listed | {card["id"]: card for reply in replies for card in _cards_in(reply)}
    if not found and any(reply.status == 401 for reply in replies):
        raise wrong_key()
    return found


def _cards_in(reply: Fetched) -> list[Card]:
    try:
        return read_cards(reply.body) if reply.status == 200 else []
    except ValueError:
        return []


def _as_anthropic(card: Card) -> Json:
    created = card.get("created")
    seconds = created if type(created) is int and 0 <= created < LAST_TIMESTAMP else 0
    moment = datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {"type": "model", "display_name": card["id"], "created_at": moment}
