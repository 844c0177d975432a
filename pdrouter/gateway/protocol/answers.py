"""An answer that is not streamed, on its way from a worker to the client."""

import re

import msgspec

from pdrouter.engines.base import CHUNKED_APIS, Api
from pdrouter.gateway.protocol import json_text
from pdrouter.gateway.protocol.json_text import Buffer
from pdrouter.gateway.protocol.scrub import scrub_fields
from pdrouter.gateway.protocol.streams import ABORTED, ABORTED_STATUSES, MAX_EVENT_BYTES
from pdrouter.gateway.protocol.usage import Counts, counts_of

# Inside a string, these quotes would be escaped.
ABORTED_CHOICE = re.compile(rb'"finish_reason":\s*"(?:%b)"' % "|".join(ABORTED).encode())


class Aborted(Exception):
    """The engine cut the answer short, though it gave status 200."""


def client_body(api: Api, body: Buffer, cached_tokens: int | None) -> tuple[Buffer, Counts]:
    """With the tokens that it tells of.

    Raises Aborted, or ValueError unless the body is a JSON object, as a cut one is not.
    """
    fields = answer_fields(body)
    if _is_aborted(api, fields):
        raise Aborted
    if scrub_fields(fields, cached_tokens):
        body = msgspec.json.encode(fields)
    return body, counts_of(fields.get("usage"))


def answer_fields(body: Buffer) -> dict[str, msgspec.Raw]:
    """Its values stay undecoded, since log-probabilities can make millions of objects."""
    try:
        return json_text.fields_of(body)
    except (msgspec.DecodeError, UnicodeError):
        if len(body) > MAX_EVENT_BYTES:
            raise
    values = json_text.read_object(body)
    return {name: msgspec.Raw(json_text.write(value)) for name, value in values.items()}


def _is_aborted(api: Api, fields: dict[str, msgspec.Raw]) -> bool:
    if api in CHUNKED_APIS:
        return ABORTED_CHOICE.search(memoryview(fields.get("choices", b""))) is not None
    if api is Api.MESSAGES:
        return bytes(fields.get("stop_reason", b"null")) == b"null"
    status = bytes(fields.get("status", b"")).strip(b'"')
    return api is Api.RESPONSES and status.decode(errors="replace") in ABORTED_STATUSES
