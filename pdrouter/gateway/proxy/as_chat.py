"""Serves a Messages request as chat, for an engine whose Messages route drops the cache salt."""

import secrets
from dataclasses import replace

import msgspec

from pdrouter import translate
from pdrouter.engines.base import Api, Body
from pdrouter.gateway.protocol import json_text
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.protocol.request import ClientRequest
from pdrouter.gateway.proxy.reply import KEEP_ALIVE, Headers, Reply
from pdrouter.http.sse import split_event
from pdrouter.translate import messages


def as_chat(request: ClientRequest, reply: Reply) -> tuple[ClientRequest, Reply]:
    """Raises ApiError."""
    try:
        asked = json_text.read_object(msgspec.json.encode(request.body))
        chat = messages.to_chat(asked)
        writer = messages.Writer(asked, lambda: secrets.token_hex(8))
    except ValueError as error:
        raise ApiError(400, "invalid_request", f"The request cannot be served: {error}.") from None
    body: Body = {name: msgspec.Raw(json_text.write(value)) for name, value in chat.items()}
    return msgspec.structs.replace(request, api=Api.CHAT, body=body), _Translated(reply, writer)


class _Translated:
    chunked_transport = None

    def __init__(self, reply: Reply, writer: translate.Writer) -> None:
        self._reply = reply
        self._writer = writer

    def begin(self, headers: Headers) -> None:
        self._reply.begin(headers)

    def drop(self) -> None:
        self._reply.drop()

    def respond(self, headers: Headers, body: json_text.Buffer) -> None:
        try:
            answer = self._writer.whole(json_text.read_object(body))
        except ValueError as error:
            self._fail_for(error)
        else:
            self._reply.respond(headers, json_text.write(answer))

    def write(self, events: bytes) -> None:
        try:
            if sent := events if events == KEEP_ALIVE else self._translated(events):
                self._reply.write(sent)
        except ValueError as error:
            self._fail_for(error)

    def end(self, last: bytes) -> None:
        try:
            self._reply.end(self._translated(last) + translate.encode(self._writer.end()))
        except ValueError as error:
            self._fail_for(error)

    def fail(self, error: ApiError, headers: Headers) -> None:
        self._reply.fail(replace(error, verbatim=None), headers)  # That has chat's shape.

    def _translated(self, events: bytes) -> bytes:
        found = (split_event(event)[1] for event in events.split(b"\n\n"))
        chunks = (json_text.read_object(data) for data in found if data and data != b"[DONE]")
        return translate.encode(event for chunk in chunks for event in self._writer.write(chunk))

    def _fail_for(self, error: ValueError) -> None:
        self.fail(ApiError(502, "worker_error", f"The worker's answer is broken: {error}."), b"")
