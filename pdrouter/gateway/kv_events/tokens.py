"""Gets a prompt's tokens: from a local tokenizer if one is ready, or else from a worker."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import msgspec

from pdrouter.config.kv_events import KvEvents
from pdrouter.engines.base import Api, Body, Message
from pdrouter.gateway.fleet.endpoint import Server
from pdrouter.gateway.kv_events import prompts
from pdrouter.gateway.kv_events.facts import Lookup
from pdrouter.gateway.kv_events.local_tokenizer import LocalTokenizer
from pdrouter.gateway.pacer import Pacer
from pdrouter.gateway.protocol.request import Envelope
from pdrouter.http.errors import Failure, FetchFailed

CALLS_A_SERVER = 32
REST_SECONDS = 2.0
# A byte of prompt is a token at most, which a reply spells in eight. A template adds its own.
REPLY_BYTES_A_BYTE = 8
TEMPLATE_REPLY_BYTES = 256 * 1024
MAX_REPLY_BYTES = 16 * 1024 * 1024


@dataclass(slots=True)
class Source:
    """A server, as a source of tokens."""

    server: Server
    settings: KvEvents
    local: LocalTokenizer | None
    calls: int = 0
    rests_until: float = 0.0


class Tokens:
    def __init__(self, pacer: Pacer) -> None:
        self._loop = asyncio.get_running_loop()
        self._pacer = pacer
        self._turns = count()

    async def of(
        self, prompt: Body | msgspec.Raw, sources: Sequence[Source], envelope: Envelope
    ) -> bytes | Lookup:
        """Packed token ids, or why there are none."""
        try:
            if isinstance(prompt, msgspec.Raw):
                return await self._pacer.run(prompts.pack(bytes(prompt)))
            for source in sources:
                if source.local and source.local.has_room:
                    async with asyncio.timeout(source.settings.tokenize_seconds):
                        tokens = await source.local.tokenize(msgspec.json.encode(prompt))
                    return tokens or Lookup.FAILED
            free = self._next_free(sources)
            return await self._ask(free, prompt, envelope) if free else Lookup.BUSY
        except TimeoutError:
            return Lookup.TIMEOUT
        except ValueError:
            return Lookup.FAILED

    def _next_free(self, sources: Sequence[Source]) -> Source | None:
        first, now = next(self._turns), self._loop.time()
        for index in range(first, first + len(sources)):
            source = sources[index % len(sources)]
            is_well = source.server.problem is None and now >= source.rests_until
            if is_well and source.calls < CALLS_A_SERVER:
                return source
        return None

    async def _ask(self, source: Source, prompt: Body, envelope: Envelope) -> bytes | Lookup:
        server, seconds = source.server, source.settings.tokenize_seconds
        headers, body = server.encode(Message(prompt, {}), envelope)
        most = min(REPLY_BYTES_A_BYTE * len(body) + TEMPLATE_REPLY_BYTES, MAX_REPLY_BYTES)
        source.calls += 1
        try:
            reply = await server.pool.fetch(Api.TOKENIZE, headers, body, seconds, most)
        except FetchFailed as failure:
            # Or every request would wait out the limit on a worker that hangs.
            source.rests_until = self._loop.time() + REST_SECONDS
            return Lookup.TIMEOUT if failure.kind is Failure.TIMEOUT else Lookup.FAILED
        finally:
            source.calls -= 1
        if reply.status != 200:
            return Lookup.FAILED
        return await self._pacer.run(prompts.pack_reply(reply.body))
