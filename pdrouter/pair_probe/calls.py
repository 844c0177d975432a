"""HTTP calls to workers, each with a limit on its time and its size."""

import json
from collections.abc import Mapping
from urllib.parse import urlsplit

import msgspec

from pdrouter.config.workers import ServerConfig
from pdrouter.engines.base import Message
from pdrouter.engines.wire import dig
from pdrouter.http.client import Pool
from pdrouter.http.errors import FetchFailed

MAX_REPLY_BYTES = 16 * 1024 * 1024
MAX_ANSWER_BYTES = 256 * 1024  # A few tokens, or a handle.
MAX_QUOTE_CHARACTERS = 200


class CallFailed(Exception):
    """Its text reads on from the worker's name."""

    def __init__(self, detail: str, status: int | None = None) -> None:
        super().__init__(detail)
        self.status = status


async def get(server: ServerConfig, path: str, seconds: float) -> bytes:
    return await _call(server, server.url, path, _authorization(server), None, seconds)


async def get_load(server: ServerConfig, seconds: float) -> bytes:
    path, limit = server.dialect.load_path, server.dialect.max_load_bytes
    return await _call(server, server.url, path, _authorization(server), None, seconds, limit)


async def get_elsewhere(server: ServerConfig, url: str, seconds: float) -> bytes:
    """From a side service of this server, which is not shown the key."""
    parts = urlsplit(url)
    return await _call(server, f"{parts.scheme}://{parts.netloc}", parts.path, {}, None, seconds)


async def post(server: ServerConfig, path: str, message: Message, seconds: float) -> bytes:
    headers, body = message.headers | _authorization(server), msgspec.json.encode(message.body)
    return await _call(server, server.url, path, headers, body, seconds, MAX_ANSWER_BYTES)


def _authorization(server: ServerConfig) -> dict[str, str]:
    key = server.pool.api_key
    return {"authorization": f"Bearer {key}"} if key else {}


async def _call(
    server: ServerConfig,
    url: str,
    path: str,
    headers: Mapping[str, str],
    body: bytes | None,
    seconds: float,
    limit: int = MAX_REPLY_BYTES,
) -> bytes:
    """The body of a 200 reply. Calls are rare, so each has a connection of its own."""
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
    pool = Pool(url, server.tls, seconds)
    try:
        reply = await pool.fetch(path, lines, body, seconds, limit)
    except FetchFailed as failure:
        raise CallFailed(str(failure)) from None
    finally:
        pool.close_idle(0)
    if reply.status != 200:
        raise CallFailed(f"answered {reply.status}{_quote(reply.body)}", reply.status)
    return reply.body


def _quote(reply: bytes) -> str:
    """The worker's own words. They can hold no prompt but the probe's."""
    try:
        found = json.loads(reply[:MAX_ANSWER_BYTES])
    except (ValueError, RecursionError):
        return ""
    words = dig(found, "error", "message") or dig(found, "message")
    return f" ({words[:MAX_QUOTE_CHARACTERS]!r})" if isinstance(words, str) else ""
