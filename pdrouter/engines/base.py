"""What a wire dialect is: a translator with no I/O, and a statement of its workers' abilities.

`pdrouter.engines.registry` names the dialects, with `ENGINES`, `CONNECTORS`, and
`find(engine, connector) -> Dialect`, which raises `ValueError` with the valid names.
`pdrouter.engines.private` has `strip(body) -> Body`, which removes the fields that no client may
set, and `REPLY_FIELDS`, the top-level fields that no client may see.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar, NamedTuple

import msgspec

from kvtransfer.format import KvClaim

# A JSON object. A value stays `msgspec.Raw` until something needs it, so a long prompt is never
# decoded. Values that a dialect adds are plain Python. Edits make a copy.
Body = dict[str, object]
Options = Mapping[str, str | int]

# Decoding is slow for some values, such as lists of very long numbers. Only prompts need more.
MAX_DECODED_BYTES = 256 * 1024
PROMPT_KEYS = ("prompt", "messages")


class Api(StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    COUNT_TOKENS = "/v1/messages/count_tokens"
    EMBEDDINGS = "/v1/embeddings"
    TOKENIZE = "/tokenize"
    DETOKENIZE = "/detokenize"
    VERSION = "/version"
    STORED = "/v1/responses/{id}"  # And the routes below it.
    TRANSCRIPTIONS = "/v1/audio/transcriptions"
    TRANSLATIONS = "/v1/audio/translations"
    CHAT_BATCH = "/v1/chat/completions/batch"
    COHERE_CHAT = "/cohere/v2/chat"
    COHERE_EMBED = "/v2/embed"
    COHERE_RERANK = "/v2/rerank"
    RERANK = "/v1/rerank"
    BARE_RERANK = "/rerank"
    SCORE = "/v1/score"
    BARE_SCORE = "/score"
    GENERATIVE_SCORING = "/generative_scoring"
    CLASSIFY = "/v1/classify"
    BARE_CLASSIFY = "/classify"
    POOLING = "/pooling"
    DECISIONS = "/v1/decisions"

    @property
    def generates(self) -> bool:
        return self in GENERATING_APIS


GENERATING_APIS = frozenset({Api.CHAT, Api.COMPLETIONS, Api.RESPONSES, Api.MESSAGES})
CHUNKED_APIS = frozenset({Api.CHAT, Api.COMPLETIONS})  # They stream chunks of `choices`.
UNNAMED_APIS = frozenset({Api.VERSION, Api.STORED})  # Their requests name no model.
LOOKUP_APIS = UNNAMED_APIS | {Api.COUNT_TOKENS, Api.TOKENIZE, Api.DETOKENIZE}  # They run none.


class NoHandoff(Exception):
    """The prefill's reply holds nothing that a decode worker may safely be given."""


@dataclass(frozen=True, slots=True)
class Abilities:
    """What the dialect's workers can do. Routing reads this, never the dialect's name."""

    # Whether a worker whose role is prefill or decode can also serve a request alone.
    whole_in_any_role: bool
    # Whether a worker whose role is `both` can take one leg of a split.
    both_can_split: bool
    # Whether the two legs start together. Otherwise decode waits for the prefill's reply.
    legs_together: bool
    # How long the prefill worker holds KV that nobody claims, by the engine's default.
    lease_seconds: float
    # Whether `Dialect.release` can free those blocks sooner.
    can_release: bool
    # Whether a decode's `cached_tokens` is the prefill's figure. If not, it counts the transfer.
    decode_reports_cached: bool = False
    # Whether it serves the model `BASE:ADAPTER`, which it does not list.
    takes_adapter_suffix: bool = False


@dataclass(frozen=True, slots=True)
class Peer:
    """One end of a handoff: a server, or one data-parallel rank of it."""

    host: str  # Of its URL; an IPv6 address has no brackets.
    rank: int | None = None  # None unless the server has several ranks.
    ranks: int = 1
    options: Options = field(default_factory=dict)  # Defaults, overlaid by the fleet's.
    discovered: Options = field(default_factory=dict)  # This rank's, from `read_discovery`.


class Handoff(msgspec.Struct, frozen=True):
    """One attempt at a split request."""

    api: Api
    body: Body  # The client's, already stripped.
    request_id: str  # May be the client's own choice, so not unique: `[A-Za-z0-9._:-]{1,128}`.
    nonce: int  # Random, below 2**63, new for each attempt.
    prefill: Peer
    decode: Peer


class Message(msgspec.Struct, frozen=True):
    body: Body
    headers: dict[str, str]  # Lower-case names. The dialect sets x-request-id and the rank.


class PrefillReply(NamedTuple):
    handle: object  # For `decode` and `release`. None when the legs run together.
    cached_tokens: int | None


@dataclass(frozen=True, slots=True)
class Load:
    running: int
    waiting: int
    kv_usage: float  # 0 to 1.
    kv: KvClaim | None = None  # What the worker tells of its KV format.
    started: float | None = None  # Changes when the server restarts, where the engine tells.
    # Running totals, where the engine keeps them.
    cache_hits: float = 0.0
    cache_queries: float = 0.0
    transfer_seconds: float = 0.0
    transfers: float = 0.0
    computed_tokens: float | None = None  # Of prompts: neither found in its cache nor received.
    output_tokens: float | None = None
    kv_tokens: int | None = None  # The size of its KV memory.
    asleep: bool = False
    caches_prefixes: bool | None = None  # Where the engine tells.


class Dialect(ABC):
    name: ClassVar[str]  # Workers pair only within one name, such as "vllm/nixl".
    abilities: ClassVar[Abilities]
    health_path: ClassVar[str]  # Must answer at once.
    # Answers 503 if the engine takes no step in about `{seconds}`. Older ones lack it.
    progress_path: ClassVar[str] = "/health_generate?timeout_s={seconds:g}"
    version_path: ClassVar[str] = "/version"
    load_path: ClassVar[str]
    max_load_bytes: ClassVar[int]  # Of the reply from there.
    # Whether streams take `return_token_ids`, and chat takes ids in place of its messages.
    streams_token_ids: ClassVar[bool] = False
    # Whether a lower `priority` is more urgent, as it is in the gateway.
    low_priority_first: ClassVar[bool] = True
    salts_messages: ClassVar[bool] = True  # Whether that route takes `cache_salt`.
    # The routes that use its prefix cache with no salt, and the flag that turns that cache off.
    unsalted_apis: ClassVar[frozenset[Api]] = frozenset({Api.TRANSCRIPTIONS, Api.TRANSLATIONS})
    no_cache_flag: ClassVar[str] = "--no-enable-prefix-caching"
    # The keys that a fleet file may put under `options`, with their defaults.
    option_defaults: ClassVar[Mapping[str, str | int | None]] = {}

    def missing_options(self, role: str, options: Options) -> list[str]:
        """The options that a worker in this role must be given, and was not."""
        return []

    def can_split(self, api: Api, body: Body) -> bool:
        """Whether one handoff can serve this request, which has one prompt and one sample."""
        return api in GENERATING_APIS and self.split_barred_by(api, body) is None

    @abstractmethod
    def split_barred_by(self, api: Api, body: Body) -> str | None:
        """The name of a field of this generating request that one handoff could not honour."""

    @abstractmethod
    def whole(self, api: Api, body: Body, request_id: str, worker: Peer) -> Message: ...

    @abstractmethod
    def prefill(self, handoff: Handoff) -> Message: ...

    @abstractmethod
    def read_prefill(self, handoff: Handoff, reply: bytes) -> PrefillReply:
        """Read a 200 reply, JSON or a whole event stream. Raises only `NoHandoff`."""

    @abstractmethod
    def decode(self, handoff: Handoff, handle: object) -> Message: ...

    def release(self, handoff: Handoff, handle: object) -> tuple[Api, Message]:
        """A request to `handoff.decode` that frees the blocks. A 404 reply means that it did."""
        raise NotImplementedError(f"{self.name} cannot release a handle")

    @abstractmethod
    def read_load(self, reply: bytes) -> dict[int, Load]:
        """Load by data-parallel rank, from `load_path`. Empty if unreadable; never raises."""

    def discovery_url(self, prefill: Peer) -> str | None:
        """Where to ask for facts that a handoff from this server needs, if it needs any."""
        return None

    def read_discovery(self, reply: bytes) -> dict[int, Options]:
        """Those facts by rank. Raises only `ValueError`."""
        return {}


def value_of(body: Body, key: str) -> object:
    """Decode one field. One that is too large or too odd stays `Raw`, which is set and fits no
    type, so that it never passes for absent."""
    value = body.get(key)
    if not isinstance(value, msgspec.Raw):
        return value
    if len(value) > MAX_DECODED_BYTES and key not in PROMPT_KEYS and not _is_plain(bytes(value)):
        return value
    try:
        return msgspec.json.decode(value)
    except (ValueError, RecursionError):
        return value


def _is_plain(value: bytes) -> bool:
    """Whether it is text that decodes as fast as it is copied."""
    return value.startswith(b'"') and value.isascii() and b"\\" not in value
