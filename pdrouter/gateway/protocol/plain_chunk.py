"""The usual events of a chat or completions stream, as types that nothing else fits.

An event that decodes as one needs no edit and is no error, which the decoder checks far sooner than
Python could. Any other is read in full.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from pdrouter.engines.private import REPLY_FIELDS
from pdrouter.gateway.protocol.usage import MAX_TOKENS

Count = Annotated[int, Meta(ge=0, lt=MAX_TOKENS)]


class Delta(Struct, gc=False, forbid_unknown_fields=True):
    role: str | None = None
    content: str | None = None
    reasoning: None = None
    reasoning_content: None = None
    tool_calls: None = None


class Choice(Struct, gc=False):
    delta: Delta | None = None
    text: str | None = None
    token_ids: None = None
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None


class Details(Struct, gc=False):
    cached_tokens: Count | None = None


class Usage(Struct, gc=False):
    prompt_tokens: Count
    completion_tokens: Count
    prompt_tokens_details: Details | None = None
    input_tokens_details: None = None
    cache_read_input_tokens: None = None
    cache_creation_input_tokens: None = None
    tokens: None = None
    billed_units: None = None


class Chunk(Struct, gc=False):
    choices: Annotated[list[Choice], Meta(max_length=1)]
    usage: Usage | None = None
    object: Literal["chat.completion.chunk", "text_completion"] | None = None
    system_fingerprint: str | None = None
    error: None = None
    message: None = None
    response: None = None


# No value fits these fields, not even null.
_ABSENT = [(name, UnsetType, UNSET) for name in sorted(REPLY_FIELDS)]
PLAIN_CHUNK: msgspec.json.Decoder[Chunk] = msgspec.json.Decoder(
    msgspec.defstruct("PlainChunk", _ABSENT, bases=(Chunk,))
)
