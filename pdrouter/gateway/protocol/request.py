"""Reads the few things that the gateway needs from a request, and leaves the rest undecoded."""

import codecs
import re
import secrets
from collections.abc import Callable, Iterable
from typing import cast

import msgspec

from pdrouter.engines.base import GENERATING_APIS, Api, Body, value_of
from pdrouter.engines.private import strip
from pdrouter.gateway.pacer import Steps
from pdrouter.gateway.protocol import json_text
from pdrouter.gateway.protocol.admin import REQUEST_ID_PATTERN
from pdrouter.gateway.protocol.errors import ApiError, unknown_model
from pdrouter.routing.prefix.approximate import PrefixHash, hash_prefixes

MAX_HASHED_MESSAGES = 8192  # A longer list is hashed as one piece.
MAX_MODEL_CHARS = 1024
MAX_SESSION_CHARS = 256
MAX_PRIORITY = 1_000_000
WHOLE_NUMBER = re.compile(rb"[+-]?[0-9]{1,18}")
REQUEST_ID = re.compile(REQUEST_ID_PATTERN.encode())
BATCH = re.compile(rb'\[\s*["\[]')
OBJECTS = re.compile(rb"\[\s*\{")
PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")
SEQUENCE_FIELDS = frozenset({"n", "best_of", "prompt"})
SESSION_HEADERS = (b"x-session-id", b"x-user-id", b"x-tenant-id")
CREDENTIAL_HEADERS = (b"authorization", b"x-api-key")
FORWARDED_HEADERS = frozenset(
    {
        b"anthropic-beta",
        b"anthropic-version",
        b"baggage",
        b"traceparent",
        b"tracestate",
        b"user-agent",
        b"x-session-id",
        b"x-vllm-priority",
    }
)
READ_HEADERS = FORWARDED_HEADERS.union(
    SESSION_HEADERS, CREDENTIAL_HEADERS, (b"x-request-id", b"x-pdrouter-priority")
)

LIST = msgspec.json.Decoder(list[msgspec.Raw])


class Envelope(msgspec.Struct):
    """What a request's headers say."""

    request_id: str
    forwarded: bytes  # Header lines for the workers.
    vetted: bool  # Whether the gateway has checked the client's key.
    credentials: bytes  # If it has not, that key as header lines, for the workers to check.
    session: str
    priority: bytes | None = None  # Ours, as it was given.
    engine_priority: bytes = b""


class ClientRequest(msgspec.Struct):
    api: Api
    envelope: Envelope
    body: Body
    model: str | None
    streamed: bool
    sequences: int | None  # Prompts times samples. None where only the engine can tell.
    prefix_hashes: tuple[PrefixHash, ...]
    priority: int = 0  # Lower is more urgent.

    @property
    def wants_usage(self) -> bool:
        options = value_of(self.body, "stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))


def read_envelope(
    headers: dict[bytes, bytes], vetted: bool, new_id: Callable[[], str] = secrets.token_hex
) -> Envelope:
    if READ_HEADERS.isdisjoint(headers):
        return Envelope(new_id(), b"", vetted, b"", "")
    given = headers.get(b"x-request-id", b"")
    session = next(filter(None, map(headers.get, SESSION_HEADERS)), b"")
    return Envelope(
        request_id=given.decode() if REQUEST_ID.fullmatch(given) else new_id(),
        forwarded=_lines(headers, FORWARDED_HEADERS.intersection(headers)),
        vetted=vetted,
        credentials=b"" if vetted else _lines(headers, CREDENTIAL_HEADERS),
        session=session[:MAX_SESSION_CHARS].decode("latin-1"),
        priority=headers.get(b"x-pdrouter-priority"),
        engine_priority=headers.get(b"x-vllm-priority", b""),
    )


def _lines(headers: dict[bytes, bytes], names: Iterable[bytes]) -> bytes:
    return b"".join([b"%b: %b\r\n" % (name, headers[name]) for name in names if name in headers])


def parse(api: Api, envelope: Envelope, raw: bytes, max_depth: int) -> ClientRequest:
    """All steps at once, for a caller with no streams to keep moving."""
    steps = parse_in_steps(api, envelope, bytearray(raw), max_depth)
    while True:
        try:
            next(steps)
        except StopIteration as done:
            return cast(ClientRequest, done.value)


def parse_in_steps(
    api: Api, envelope: Envelope, raw: bytearray, max_depth: int
) -> Steps[ClientRequest]:
    """It takes more than one step only for a large body."""
    if raw.startswith(codecs.BOM_UTF8):
        del raw[: len(codecs.BOM_UTF8)]
    try:
        yield from json_text.check_shape(raw, max_depth)
        body = cast(Body, json_text.fields_of(raw))
    except json_text.TooDeep as error:
        raise ApiError(400, "json_too_deep", f"The JSON body {error}.") from None
    except json_text.TooMany as error:
        raise ApiError(400, "json_too_large", f"The JSON body {error}.") from None
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body is not a JSON object: {error}.") from None
    return describe(api, envelope, strip(body))


def describe(api: Api, envelope: Envelope, body: Body) -> ClientRequest:
    model = value_of(body, "model")
    if not (model is None or isinstance(model, str)):
        raise ApiError(400, "invalid_type", "`model` must be a string.", "model")
    if model and len(model) > MAX_MODEL_CHARS:
        raise unknown_model(model)
    if "user" in body and not envelope.session and isinstance(user := value_of(body, "user"), str):
        envelope.session = user[:MAX_SESSION_CHARS]
    prefix_hashes: tuple[PrefixHash, ...] = ()
    if api in GENERATING_APIS:
        scope = msgspec.json.encode((model, body.get("cache_salt")))
        prefix_hashes = hash_prefixes(scope, _prompt_pieces(body))
    streamed = value_of(body, "stream") is True
    sequences, priority = _sequences(api, body), _priority(envelope, body)
    return ClientRequest(
        api, envelope, body, model or None, streamed, sequences, prefix_hashes, priority
    )


def _priority(envelope: Envelope, body: Body) -> int:
    if (ours := envelope.priority) is not None:
        if WHOLE_NUMBER.fullmatch(ours) and abs(int(ours)) <= MAX_PRIORITY:
            return int(ours)
        message = (
            f"x-pdrouter-priority must be a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}. "
            "Lower is more urgent."
        )
        raise ApiError(400, "invalid_priority", message)
    # These two are the engine's, so whether they are valid is for it to say.
    header = envelope.engine_priority
    if not header and "priority" not in body:
        return 0
    given = int(header) if header and WHOLE_NUMBER.fullmatch(header) else value_of(body, "priority")
    return max(-MAX_PRIORITY, min(given, MAX_PRIORITY)) if type(given) is int else 0


def batched_prompts(api: Api, body: Body) -> list[msgspec.Raw] | None:
    """The prompts of a completions call that gives a list of them."""
    prompt = body.get("prompt")
    if api is Api.COMPLETIONS and isinstance(prompt, msgspec.Raw) and BATCH.match(prompt):
        return LIST.decode(prompt)
    return None


def _sequences(api: Api, body: Body) -> int | None:
    if SEQUENCE_FIELDS.isdisjoint(body):
        return 1
    samples = value_of(body, "n")
    if samples is None:
        samples = 1
    if type(samples) is not int or samples < 1 or value_of(body, "best_of") not in (None, 1):
        return None
    prompts = batched_prompts(api, body)
    return samples * (len(prompts) if prompts else 1)


def _prompt_pieces(body: Body) -> list[memoryview]:
    pieces: list[memoryview] = []
    for name in PROMPT_FIELDS:
        if name not in body or not isinstance(value := body[name], msgspec.Raw):
            continue
        text = memoryview(value)
        messages = (
            LIST.decode(value) if name in ("messages", "input") and OBJECTS.match(text) else []
        )
        if 0 < len(messages) <= MAX_HASHED_MESSAGES:
            pieces += map(memoryview, messages)
        else:  # Without the closing quote or bracket, a longer one extends it.
            pieces.append(text[:-1])
    return pieces
