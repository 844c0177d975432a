"""The tokens that a request used, and how each API tells of them."""

from typing import NamedTuple

import msgspec

from pdrouter.http.sse import DONE, split_event

MAX_TOKENS = 1 << 32
MAX_USAGE_BYTES = 64 * 1024
CACHE_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")


class Usage(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: int  # The cached ones included.
    cached_tokens: int
    completion_tokens: int
    estimated: bool = False  # Whether the engine left any of them for the gateway to estimate.

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.completion_tokens + other.completion_tokens,
            self.estimated or other.estimated,
        )


class Counts(NamedTuple):
    """None for each that the engine did not tell."""

    prompt: int | None = None
    cached: int | None = None
    output: int | None = None


class _Answer(msgspec.Struct, gc=False):
    usage: msgspec.Raw = msgspec.Raw(b"null")
    response: "_Answer | None" = None  # In the last event of Responses.


_ANSWER = msgspec.json.Decoder(_Answer)


def counts_in(usage: object) -> Counts:
    """By the `usage` of any API."""
    if not isinstance(usage, dict):
        return Counts()
    if isinstance(cohere := usage.get("tokens") or usage.get("billed_units"), dict):
        usage = usage | cohere
    prompt = _count(usage.get("prompt_tokens", usage.get("input_tokens")))
    output = _count(usage.get("completion_tokens", usage.get("output_tokens")))
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    if isinstance(details, dict):
        return Counts(prompt, _count(details.get("cached_tokens")), output)
    if prompt is None:  # A reranker gives only the total.
        return Counts(None if output else _count(usage.get("total_tokens")), None, output)
    read, created = [_count(usage.get(name)) for name in CACHE_COUNTS]
    return Counts(prompt + (read or 0) + (created or 0), read, output)  # Messages lists them apart.


def counts_of(usage: msgspec.Raw | None) -> Counts:
    if usage is None or len(usage) > MAX_USAGE_BYTES:
        return Counts()
    try:
        return counts_in(msgspec.json.decode(usage))
    except (ValueError, RecursionError):
        return Counts()


def prompt_tokens_in(answer: bytes) -> int | None:
    """Of a whole answer, or of a whole stream."""
    try:
        if not answer.startswith(b"{"):
            last = answer.removesuffix(DONE).rstrip().rpartition(b"\n\n")[2]
            answer = split_event(last)[1] or b""
        found = _ANSWER.decode(answer)
        return counts_of((found.response or found).usage).prompt
    except (ValueError, RecursionError):
        return None


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, (int, float)) and 0 <= value < MAX_TOKENS else None
