"""Reads the few things that the gateway needs from a request, and leaves the rest undecoded."""

import codecs
import re
import secrets
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import msgspec
import xxhash

from pdrouter.config.settings import MAX_MODEL_CHARS, MAX_PRIORITY
from pdrouter.engines.base import CHUNKED_APIS, GENERATING_APIS, LOOKUP_APIS, Api, Body, value_of
from pdrouter.engines.private import strip
from pdrouter.engines.wire import dig
from pdrouter.gateway.pacer import Steps
from pdrouter.gateway.protocol import json_text
from pdrouter.gateway.protocol.admin import REQUEST_ID_PATTERN
from pdrouter.gateway.protocol.confine import confine
from pdrouter.gateway.protocol.errors import ApiError, unknown_model
from pdrouter.gateway.protocol.json_text import Json
from pdrouter.gateway.protocol.media_ids import scoped_fields
from pdrouter.gateway.protocol.prompt import pieces_in_steps, pieces_of
from pdrouter.gateway.protocol.tenant import NOBODY, Tenant
from pdrouter.routing.prefix.approximate import BYTES_PER_TOKEN, PrefixHash, hash_prefixes

MAX_SESSION_CHARS = 256
WHOLE_NUMBER = re.compile(rb"[+-]?[0-9]{1,18}")
REQUEST_ID = re.compile(REQUEST_ID_PATTERN.encode())
BATCH = re.compile(rb'\[\s*["\[]')
SEQUENCE_FIELDS = frozenset({"n", "best_of", "prompt"})
SESSION_FIELDS = ("session_id", "prompt_cache_key", "metadata", "user")  # The narrowest first.
RARE_FIELDS = frozenset({*SESSION_FIELDS, "previous_response_id", "service_tier"})
USAGE_OPTIONS = ("include_usage", "continuous_usage_stats")
# The narrowest first: a sub-agent has a context of its own.
SESSION_HEADERS = (
    b"x-claude-code-agent-id",
    b"x-claude-code-session-id",
    b"thread-id",  # Codex.
    b"x-session-id",
    b"x-opencode-session-id",
    b"x-session-affinity",
    b"session-id",
    b"session_id",
    b"x-deepseek-harness-session-id",
    b"x-dynamo-session-id",
    b"x-aibrix-session-key",
    b"x-smg-routing-key",
    b"x-user-id",
    b"x-tenant-id",
)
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
    fingerprint: int = 0  # A hash of the body, once that has come.
    tenant: Tenant = NOBODY


class Verbatim(NamedTuple):
    """What to send a worker, for a request that is not a JSON object posted to its route."""

    method: bytes
    target: str
    body: bytes | None
    content_type: bytes = b"application/json"


class ClientRequest(msgspec.Struct):
    api: Api
    envelope: Envelope
    body: Body
    model: str | None
    streamed: bool
    sequences: int | None  # Prompts times samples. None where only the engine can tell.
    prefix_hashes: tuple[PrefixHash, ...]
    priority: int = 0  # Lower is more urgent.
    flex: bool = False
    stored: int = 0  # The `stored_key` of the response that it needs, if any.
    verbatim: Verbatim | None = None
    alias: str | None = None  # That it asked for, as the fleet file names it.
    response_mark: str = ""  # For the end of its response's id.
    tokens: int = 0  # An estimate of its prompt or inputs, if it runs the model.
    is_further: bool = False  # Whether it is a sequence of another, after the first.

    @property
    def may_be_stored(self) -> bool:
        return self.api is Api.RESPONSES and value_of(self.body, "store") is not False

    @property
    def wants_usage(self) -> bool:
        options = value_of(self.body, "stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    def options_for_usage(self) -> Json | None:
        """The `stream_options` that add a last event with the usage, and change nothing else.
        None if it has that event, or if what it sets is for the engine to judge."""
        if not (self.streamed and self.api in CHUNKED_APIS):
            return None
        if (options := value_of(self.body, "stream_options")) is None:
            return {"include_usage": True}
        if isinstance(options, dict) and all(
            options.get(k) in (None, False) for k in USAGE_OPTIONS
        ):
            return options | {"include_usage": True}
        return None


# It puts a model in place of an alias. It is given the prompt's pieces.
Resolver = Callable[[ClientRequest, list[bytes]], None]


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


def parse(
    api: Api, envelope: Envelope, raw: bytes, max_depth: int, resolve: Resolver | None = None
) -> ClientRequest:
    """All steps at once, for a caller with no streams to keep moving."""
    steps = parse_in_steps(api, envelope, bytearray(raw), max_depth, resolve)
    while True:
        try:
            next(steps)
        except StopIteration as done:
            return cast(ClientRequest, done.value)


def parse_in_steps(
    api: Api, envelope: Envelope, raw: bytearray, max_depth: int, resolve: Resolver | None = None
) -> Steps[ClientRequest]:
    """It takes more than one step only for a large body."""
    tenant = envelope.tenant
    if raw.startswith(codecs.BOM_UTF8):
        del raw[: len(codecs.BOM_UTF8)]
    try:
        yield from json_text.check_shape(raw, max_depth)
        try:
            fields, as_sent = json_text.fields_of(raw), b""
        except msgspec.DecodeError:  # The engine is to judge it.
            as_sent = bytes(raw)
            yield from json_text.mask(raw)
            fields = json_text.fields_of(raw)
        scoped = (yield from scoped_fields(tenant, cast(Body, fields))) if tenant.salt else None
    except json_text.TooDeep as error:
        raise ApiError(400, "json_too_deep", f"The JSON body {error}.") from None
    except json_text.TooMany as error:
        raise ApiError(400, "json_too_large", f"The JSON body {error}.") from None
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body is not a JSON object: {error}.") from None
    body, pieces = confine(api, tenant, strip(cast(Body, fields))), None
    if envelope.engine_priority or tenant.priority > 0:
        _cap_engine_priority(envelope, body)
    if len(raw) > json_text.SMALL_BYTES and api not in LOOKUP_APIS:
        pieces = yield from pieces_in_steps(body)
    request = describe(api, envelope, body, pieces, resolve)
    envelope.session = envelope.session and tenant.tag + envelope.session
    if as_sent:
        raw[:] = as_sent  # The fields are views of it.
    if scoped:
        encoded = {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in scoped.items()}
        request.body = request.body | encoded
    return request


def describe(
    api: Api,
    envelope: Envelope,
    body: Body,
    pieces: list[bytes] | None = None,
    resolve: Resolver | None = None,
) -> ClientRequest:
    model = value_of(body, "model")
    if not (model is None or isinstance(model, str)):
        raise ApiError(400, "invalid_type", "`model` must be a string.", "model")
    if model and len(model) > MAX_MODEL_CHARS:
        raise unknown_model(model)
    streamed = value_of(body, "stream") is True
    sequences = _sequences(api, body)
    priority = max(_priority(envelope, body), envelope.tenant.priority)
    request = ClientRequest(api, envelope, body, model or None, streamed, sequences, (), priority)
    if not RARE_FIELDS.isdisjoint(body):
        _read_rare_fields(request)
    if pieces is None:
        pieces = [] if api in LOOKUP_APIS else pieces_of(body)
    if resolve is not None:
        resolve(request, pieces)
    if api in GENERATING_APIS:
        scope = msgspec.json.encode((request.model, body.get("cache_salt")))
        hashes = request.prefix_hashes = hash_prefixes(scope, pieces)
        request.tokens = hashes[-1][1] if hashes else 0
    else:
        request.tokens = sum(map(len, pieces)) // BYTES_PER_TOKEN
    return request


def stored_key(response_id: bytes) -> int:
    return xxhash.xxh3_64_intdigest(response_id)


def _read_rare_fields(request: ClientRequest) -> None:
    body, envelope = request.body, request.envelope
    if not envelope.session:
        values = ((key, value_of(body, key)) for key in SESSION_FIELDS if key in body)
        names = (dig(value, "user_id") if key == "metadata" else value for key, value in values)
        envelope.session = next((n for n in names if n and type(n) is str), "")[:MAX_SESSION_CHARS]
    if request.api is Api.RESPONSES and type(last := value_of(body, "previous_response_id")) is str:
        request.stored = stored_key(last.encode())
    request.flex = value_of(body, "service_tier") == "flex"
    if request.flex and request.api is Api.MESSAGES:  # That API has no such tier.
        request.body = {name: value for name, value in body.items() if name != "service_tier"}


def _cap_engine_priority(envelope: Envelope, body: Body) -> None:
    """The header's, which vLLM prefers to the body's. With neither, it takes 0."""
    given, highest = envelope.engine_priority, envelope.tenant.priority
    if not envelope.tenant.is_capped:
        return
    sent = b""
    if WHOLE_NUMBER.fullmatch(given):
        sent = b"%d" % max(int(given), highest)
    elif highest > 0 and "priority" not in body:
        sent = b"%d" % highest
    lines = envelope.forwarded.splitlines(keepends=True)
    kept = b"".join([line for line in lines if not line.startswith(b"x-vllm-priority:")])
    envelope.forwarded = kept + (b"x-vllm-priority: %b\r\n" % sent if sent else b"")
    envelope.engine_priority = sent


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
        try:
            return LIST.decode(prompt)
        except msgspec.DecodeError:
            raw = bytearray(prompt)
            deque(json_text.mask(raw), maxlen=0)
            prompts, raw[:] = LIST.decode(raw), memoryview(prompt)
            return prompts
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
