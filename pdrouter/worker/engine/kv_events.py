"""Publishes what enters and leaves the prefix cache, as vLLM's ZMQ KV events."""

import asyncio
import time
from collections import deque
from itertools import count
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from pdrouter.errors import UsageError
from pdrouter.worker.engine.scheduler import Sequence

REPLAY_BATCHES = 10_000
REPLAY_BYTES = 64 * 1024 * 1024
REPLIES_A_TURN = 64
NUMBER_BYTES = 8
END_OF_REPLAY = b"\xff" * NUMBER_BYTES
TOPIC = b""
MAX_REQUEST_BYTES = 1024


class Publisher:
    def __init__(self, endpoint: str, replay_endpoint: str | None, block_size: int) -> None:
        self._block_size = block_size
        self._loop = asyncio.get_running_loop()
        self._events: list[dict[str, Any]] = []
        self._numbers = count()
        self._sent: deque[tuple[bytes, bytes]] = deque()
        self._sent_bytes = 0
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._replaying: asyncio.Task[None] | None = None
        try:
            self._live = self._bind(zmq.PUB, endpoint, "--kv-events-port")
            if replay_endpoint is not None:
                self._replay = self._bind(zmq.ROUTER, replay_endpoint, "--kv-replay-port")
                self._replaying = asyncio.create_task(self._serve_replays())
        except UsageError:
            self._context.destroy(linger=0)
            raise

    def stored(self, sequence: Sequence, index: int) -> None:
        size, last = self._block_size, self._events[-1] if self._events else {}
        parent = _wire_hash(sequence.hashes[index - 1]) if index else None
        if last.get("type") != "BlockStored" or last["block_hashes"][-1] != parent:
            last = self._add(
                type="BlockStored",
                block_hashes=[],
                parent_block_hash=parent,
                token_ids=[],
                block_size=size,
                lora_id=None,
                medium="GPU",
                lora_name=None,
                extra_keys=[],
            )
        last["block_hashes"].append(_wire_hash(sequence.hashes[index]))
        last["token_ids"] += sequence.tokens[index * size : (index + 1) * size]
        last["extra_keys"].append([sequence.salt] if sequence.salt and not index else None)

    def evicted(self, digest: bytes) -> None:
        last = self._events[-1] if self._events else {}
        if last.get("type") != "BlockRemoved":
            last = self._add(type="BlockRemoved", block_hashes=[], medium="GPU")
        last["block_hashes"].append(_wire_hash(digest))

    async def close(self) -> None:
        if self._replaying is not None:
            self._replaying.cancel()
            await asyncio.wait([self._replaying])
        self._context.destroy(linger=0)

    def _add(self, **event: Any) -> dict[str, Any]:
        if not self._events:
            self._loop.call_soon(self._send)
        self._events.append(event)
        return event

    def _send(self) -> None:
        events, self._events = self._events, []
        number = next(self._numbers).to_bytes(NUMBER_BYTES, "big")
        payload = msgspec.msgpack.encode([time.time(), events, 0])
        if not self._live.closed:
            self._live.send_multipart([TOPIC, number, payload])
        if self._replaying is not None:
            self._sent.append((number, payload))
            self._sent_bytes += len(payload)
            while len(self._sent) > REPLAY_BATCHES or self._sent_bytes > REPLAY_BYTES:
                self._sent_bytes -= len(self._sent.popleft()[1])

    async def _serve_replays(self) -> None:
        with zmq.asyncio.Socket.from_socket(self._replay) as socket:
            while True:
                client, *request = await socket.recv_multipart()
                if len(request) != 2 or len(request[1]) != NUMBER_BYTES:
                    continue
                wanted = [batch for batch in self._sent if batch[0] >= request[1]]
                for sent, (number, payload) in enumerate([*wanted, (END_OF_REPLAY, b"")]):
                    await socket.send_multipart([client, b"", TOPIC, number, payload])
                    if sent % REPLIES_A_TURN == 0:
                        await asyncio.sleep(0)

    def _bind(self, kind: int, endpoint: str, flag: str) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.set(zmq.SNDHWM, REPLAY_BATCHES + 1)
        socket.set(zmq.MAXMSGSIZE, MAX_REQUEST_BYTES)
        socket.set(zmq.IPV6, endpoint.startswith("tcp://["))
        socket.set(zmq.LINGER, 0)
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as error:
            socket.close()
            flag = "--kv-events-folder" if endpoint.startswith("ipc") else flag
            reason = zmq.strerror(error.errno or 0)
            raise UsageError(
                f"cannot listen on {endpoint}: {reason}. Pass another {flag}."
            ) from None
        return socket


def _wire_hash(digest: bytes) -> int:
    return int.from_bytes(digest[-8:], "big")
