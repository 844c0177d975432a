"""Carries a generation to its client, and leaves a lease only if the client was sent the handle."""

import asyncio

from kvtransfer import Handle
from kvtransfer.params import RemoteKv, write_params
from pdrouter.worker.api.apis import Chat
from pdrouter.worker.api.exchange import EVENT_STREAM, JSON, Exchange
from pdrouter.worker.api.generation import Generation
from pdrouter.worker.api.replies import Json, Reply
from pdrouter.worker.engine.core import Engine
from pdrouter.worker.engine.handoff import VERSION_KEY, IncomingKv

WRITE_BYTES = 1 << 20


class Delivery:
    def __init__(
        self, exchange: Exchange, generation: Generation, reply: Reply, api: Chat, engine: Engine
    ) -> None:
        self._exchange = exchange
        self._generation = generation
        self._reply = reply
        self._api = api
        self._engine = engine
        self._handle: Handle | None = None

    async def run(self, incoming: IncomingKv | None, holds_kv: bool, lease_seconds: float) -> None:
        delivered = False
        try:
            self._generation.start(incoming, holds_kv)
            send = self._stream if self._generation.body.stream else self._whole
            delivered = await send(lease_seconds)
        finally:
            self._generation.close(leased=self._handle is not None)
            if self._handle and not delivered:
                self._engine.connector.withdraw(self._handle)
        await self._exchange.end()

    async def _whole(self, lease_seconds: float) -> bool:
        while not self._generation.finished:
            for delta in await self._generation.next_deltas():
                self._generation.note(delta)
                self._reply.collect(delta)
        data = self._api.whole(self._reply.whole(self._offer(lease_seconds)))
        await self._exchange.start(200, JSON, len(data))
        return await self._exchange.write(data)

    async def _stream(self, lease_seconds: float) -> bool:
        generation = self._generation
        while True:
            data = bytearray()
            for delta in await generation.next_deltas():
                if len(data) > WRITE_BYTES:  # Each choice's first event may repeat the prompt.
                    await self._write(data)
                    await asyncio.sleep(0)
                generation.note(delta)
                params = self._offer(lease_seconds) if generation.finished else None
                data += self._api.events(self._reply.chunks(delta, params))
            if generation.finished:
                data += self._api.events(self._reply.closing()) + self._api.end()
                return await self._write(data)
            if data:
                await self._write(data)

    async def _write(self, data: bytearray) -> bool:
        # The status waits for the first token, so that an early failure gets a real one.
        if not self._exchange.started:
            await self._exchange.start(200, EVENT_STREAM)
        body = bytes(data)
        data.clear()
        return await self._exchange.write(body)

    def _offer(self, lease_seconds: float) -> Json | None:
        first = self._generation.choices[0]
        if not first.holds_kv:
            return None
        self._handle = self._engine.offer(first)
        params = write_params(
            RemoteKv((self._handle,), lease_seconds, self._generation.cached_tokens)
        )
        version = self._engine.connector.engine_version
        return params | {VERSION_KEY: version} if version else params
