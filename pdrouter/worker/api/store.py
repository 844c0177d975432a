"""Stored responses, for `previous_response_id` and for reading by id. They end with the worker."""

from collections import OrderedDict
from typing import NamedTuple

import msgspec

from pdrouter.translate import Json
from pdrouter.worker.errors import ApiError

MAX_RESPONSES = 4096
MAX_BYTES = 256 * 1024 * 1024


class Stored(NamedTuple):
    response: bytes
    items: bytes  # Every input and output item so far, so that it outlives those before it.

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items)


class ResponseStore:
    def __init__(self) -> None:
        self._stored: OrderedDict[str, Stored] = OrderedDict()  # Least recently used first.
        self._bytes = 0

    def put(self, response: Json, inputs: list[Json]) -> None:
        self._drop(response["id"])
        encode = msgspec.json.encode
        stored = Stored(encode(response), encode(inputs + response["output"]))
        self._stored[response["id"]] = stored
        self._bytes += stored.size
        while len(self._stored) > MAX_RESPONSES or self._bytes > MAX_BYTES:
            self._drop(next(iter(self._stored)))

    def get(self, response_id: str, param: str = "response_id") -> Stored:
        if response_id not in self._stored:
            raise ApiError(
                404,
                f"Response with id {response_id[:200]!r} not found. It was not stored on this "
                "worker, or has made room for newer ones. Send the whole conversation as `input`.",
                param,
            )
        self._stored.move_to_end(response_id)
        return self._stored[response_id]

    def delete(self, response_id: str) -> None:
        self.get(response_id)
        self._drop(response_id)

    def _drop(self, response_id: str) -> None:
        if stored := self._stored.pop(response_id, None):
            self._bytes -= stored.size
