"""HTTP calls to workers, each with a limit on its time and its size."""

import asyncio
import json
from collections.abc import Mapping

import httpx
import msgspec

from pdrouter.config.workers import ServerConfig
from pdrouter.engines.base import Message
from pdrouter.engines.wire import dig

MAX_REPLY_BYTES = 16 * 1024 * 1024
MAX_QUOTE_CHARACTERS = 200


class CallFailed(Exception):
    """Its text reads on from the worker's name."""

    def __init__(self, detail: str, status: int | None = None) -> None:
        super().__init__(detail)
        self.status = status


async def get(server: ServerConfig, path: str, seconds: float) -> bytes:
    return await _call(server, server.url + path, _authorization(server), None, seconds)


async def get_elsewhere(server: ServerConfig, url: str, seconds: float) -> bytes:
    """From a side service of this server, which is not shown the key."""
    return await _call(server, url, {}, None, seconds)


async def post(server: ServerConfig, path: str, message: Message, seconds: float) -> bytes:
    headers = message.headers | _authorization(server) | {"content-type": "application/json"}
    body = msgspec.json.encode(message.body)
    return await _call(server, server.url + path, headers, body, seconds)


def _authorization(server: ServerConfig) -> dict[str, str]:
    key = server.pool.api_key
    return {"authorization": f"Bearer {key}"} if key else {}


async def _call(
    server: ServerConfig, url: str, headers: Mapping[str, str], body: bytes | None, seconds: float
) -> bytes:
    """The body of a 200 reply. Calls are rare, so each has a connection of its own."""
    reply = bytearray()
    try:
        # Every https server has a context. For the others, False saves loading the authorities.
        async with (
            asyncio.timeout(seconds),
            httpx.AsyncClient(verify=server.tls or False, trust_env=False, timeout=None) as client,
            client.stream(
                "POST" if body else "GET", url, headers=headers, content=body
            ) as response,
        ):
            async for piece in response.aiter_bytes():
                reply += piece
                if len(reply) > MAX_REPLY_BYTES:
                    raise CallFailed(f"sent a reply of over {MAX_REPLY_BYTES} bytes")
    except TimeoutError:
        raise CallFailed(f"did not answer within {seconds:g} s") from None
    except httpx.ConnectError as error:
        raise CallFailed(f"cannot be reached ({error})") from None
    except (httpx.HTTPError, OSError) as error:
        raise CallFailed(f"gave no HTTP reply ({type(error).__name__})") from None
    if (status := response.status_code) != 200:
        raise CallFailed(f"answered {status}{_quote(reply)}", status)
    return bytes(reply)


def _quote(reply: bytearray) -> str:
    """The worker's own words. They can hold no prompt but the probe's."""
    try:
        found = json.loads(reply)
    except (ValueError, RecursionError):
        return ""
    words = dig(found, "error", "message") or dig(found, "message")
    return f" ({words[:MAX_QUOTE_CHARACTERS]!r})" if isinstance(words, str) else ""
