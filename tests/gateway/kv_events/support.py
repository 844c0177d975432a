"""Events as engines write them, and a publisher that can lose some."""

import asyncio
import json
import threading
import time
from array import array

import msgpack
import zmq

from pdrouter.engines.base import Api
from pdrouter.gateway.kv_events.mirror import Batch, Mirror
from pdrouter.gateway.protocol import request
from pdrouter.routing.prefix.exact import ExactIndex, root_key

SIZE = 4


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def request_of(body):
    api = Api.CHAT if "messages" in body else Api.COMPLETIONS
    envelope = request.Envelope("id", b"", False, b"", "")
    return request.parse(api, envelope, json.dumps(body).encode(), 128)


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def packed(tokens):
    return array("I", tokens).tobytes()


def block_hash(tokens):
    return hash(tuple(tokens)) % 2**64


def hashes(tokens, first=0, size=SIZE):
    return [block_hash(tokens[:end]) for end in range((first + 1) * size, len(tokens) + 1, size)]


def stored(tokens, first=0, size=SIZE, **fields):
    """The whole blocks of `tokens`, from the block numbered `first` on."""
    return {
        "type": "BlockStored",
        "block_hashes": hashes(tokens, first, size),
        "parent_block_hash": block_hash(tokens[: first * size]) if first else None,
        "token_ids": list(tokens[first * size : len(tokens) // size * size]),
        "block_size": size,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    } | fields


def removed(tokens, first=0, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes(tokens, first), "medium": "GPU"} | fields


def payload(*events):
    return msgpack.packb([time.time(), list(events), 0])


class Followed:
    """One worker's mirror, fed by hand."""

    def __init__(self, capacity=10_000):
        self.index = ExactIndex()
        self.mirror = Mirror(self.index.add_worker("w", capacity))
        self.mirror.set_heard(True)

    def take(self, data):
        finish(self.mirror.take(Batch(self.mirror.expected, data)))
        return self

    def held(self, tokens, adapter=None, salt=None):
        root, workers = root_key(adapter, salt), [self.mirror.holdings]
        return finish(self.index.search(packed(tokens), root, workers)).get("w")


class FlakyPublisher:
    def __init__(self, port, replay_port):
        self.kept = []  # What it can replay.
        self.lost_from_a_replay = set()
        self._number = 0
        self._port = port
        self._context = zmq.Context()
        self._live = self._bind(zmq.XPUB, port)
        self._replay = self._bind(zmq.ROUTER, replay_port)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve_replays)
        self._thread.start()

    def send(self, *events, lost=False, raw=None):
        batch = (self._number.to_bytes(8, "big"), payload(*events) if raw is None else raw)
        self._number += 1
        self.kept.append(batch)
        if not lost:
            self._live.send_multipart([b"topic", *batch])

    def send_frames(self, *frames):
        self._live.send_multipart(frames)

    def wait_for_subscriber(self):
        assert self._live.poll(20_000)
        self._live.recv()

    def restart_behind_a_proxy(self):
        self._number, self.kept = 0, []

    def drop_connection(self):
        self._live.close()

    def listen_again(self):
        self._live = self._bind(zmq.XPUB, self._port)

    def close(self):
        self._closing.set()
        self._thread.join()
        self._context.destroy(linger=0)

    def _bind(self, kind, port):
        socket = self._context.socket(kind)
        socket.linger, socket.ipv6 = 0, "[" in str(port)
        socket.bind(port if isinstance(port, str) else f"tcp://127.0.0.1:{port}")
        return socket

    def _serve_replays(self):
        while not self._closing.is_set():
            if not self._replay.poll(20):
                continue
            client, _, start = self._replay.recv_multipart()
            head = [client, b"", b"topic"]
            lost, self.lost_from_a_replay = self.lost_from_a_replay, set()
            for number, data in [*self.kept, (b"\xff" * 8, b"")]:
                if number >= start and int.from_bytes(number, "big") not in lost:
                    self._replay.send_multipart([*head, number, data])
