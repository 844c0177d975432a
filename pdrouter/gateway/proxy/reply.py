"""The two ends of an answer on its way to the client."""

import asyncio
from typing import Protocol

from pdrouter.gateway.protocol.errors import ApiError

Headers = bytes  # Lines as they are sent, with lower-case names.

KEEP_ALIVE = b": keep-alive\n\n"
JSON_HEADERS = b"content-type: application/json\r\n"
STREAM_HEADERS = (
    b"content-type: text/event-stream; charset=utf-8\r\n"
    b"cache-control: no-cache\r\n"
    b"x-accel-buffering: no\r\n"  # Or nginx would hold tokens back.
)


class Work(Protocol):
    """Whatever is producing an answer."""

    def start(self) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def abandon(self) -> None: ...


class Reply(Protocol):
    """Either `respond`, or `begin`, whole events and `end`. `fail` and `drop` fit any point."""

    @property
    def chunked_transport(self) -> asyncio.WriteTransport | None:
        """Takes whole HTTP chunks, if the client is being sent such."""

    def respond(self, headers: Headers, body: bytes | bytearray) -> None: ...
    def begin(self, headers: Headers) -> None: ...
    def write(self, events: bytes) -> None: ...
    def end(self, last: bytes) -> None: ...
    def fail(self, error: ApiError, headers: Headers) -> None: ...
    def drop(self) -> None: ...


def error_headers(error: ApiError) -> Headers:
    return b"".join([b"%b: %b\r\n" % header for header in error.headers()])
