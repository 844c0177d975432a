"""The four APIs that generate: how each reads a request, and words its reply and its errors."""

import secrets
from typing import ClassVar

import msgspec

from pdrouter import translate
from pdrouter.translate import Json, messages, responses
from pdrouter.worker.api.bodies import ChatBody, CompletionBody, GenerationBody, read_body
from pdrouter.worker.api.replies import DONE, ChatReply, CompletionReply, Reply, event
from pdrouter.worker.api.store import ResponseStore
from pdrouter.worker.errors import ApiError


class Chat:
    """One request's. A reply is made as chat chunks, and a subclass may translate those."""

    body_kind: ClassVar[type[GenerationBody]] = ChatBody
    reply_kind: ClassVar[type[Reply]] = ChatReply
    streams_handles: ClassVar[bool] = True
    history_bytes = 0  # Of the prompt, beyond what the body has.

    def read(self, fields: Json) -> GenerationBody:
        return read_body(fields, self.body_kind)

    def whole(self, reply: bytes) -> bytes:
        return reply

    def events(self, chunks: list[Json]) -> bytes:
        return b"".join(map(event, chunks))

    def end(self) -> bytes:
        return DONE

    def error_body(self, error: ApiError) -> Json:
        return error.body()

    def error_events(self, error: ApiError) -> bytes:
        return event(error.body()) + DONE


class Completions(Chat):
    body_kind = CompletionBody
    reply_kind = CompletionReply


class Translated(Chat):
    streams_handles = False
    _writer: translate.Writer

    def read(self, fields: Json) -> GenerationBody:
        try:
            return super().read(self._translate(fields))
        except translate.Untranslatable as error:
            raise ApiError(400, f"{error}.", error.param) from None

    def whole(self, reply: bytes) -> bytes:
        answer = self._writer.whole(msgspec.json.decode(reply))
        self._finished()
        return msgspec.json.encode(answer)

    def events(self, chunks: list[Json]) -> bytes:
        return translate.encode(each for chunk in chunks for each in self._writer.write(chunk))

    def end(self) -> bytes:
        events = self._writer.end()
        self._finished()
        return translate.encode(events)

    def error_events(self, error: ApiError) -> bytes:
        return translate.encode(self._writer.fail(error.status, str(error)))

    def _translate(self, fields: Json) -> Json:
        """The chat request. It also makes the writer."""
        raise NotImplementedError

    def _finished(self) -> None:
        """The answer is whole, and the client has yet to hear of it."""


class CountTokens(Translated):
    def _translate(self, fields: Json) -> Json:
        self._writer = messages.Writer(fields, _new_id)
        return messages.to_chat(fields)

    def error_body(self, error: ApiError) -> Json:
        return messages.error(error.status, str(error))


class Messages(CountTokens):
    def _translate(self, fields: Json) -> Json:
        if "max_tokens" not in fields:
            raise ApiError(400, "`max_tokens` is required.", "max_tokens")
        return super()._translate(fields)


class Responses(Translated):
    def __init__(self, store: ResponseStore) -> None:
        self._store = store
        self._inputs: list[Json] | None = None  # None if the response is not to be stored.

    def _translate(self, fields: Json) -> Json:
        previous, history = fields.get("previous_response_id"), []
        if previous and isinstance(previous, str):
            items = self._store.get(previous, "previous_response_id").items
            history, self.history_bytes = msgspec.json.decode(items), len(items)
        chat = responses.to_chat(fields, history)
        self._writer = responses.Writer(fields, _new_id)
        if fields.get("store") is not False:
            self._inputs = history + responses.input_items(fields)
        return chat

    def _finished(self) -> None:
        if self._inputs is not None:
            self._store.put(self._writer.answer(), self._inputs)


def _new_id() -> str:
    return secrets.token_hex(16)
