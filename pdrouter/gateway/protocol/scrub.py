"""Removes from an answer what its client did not ask for: a handoff's traces, and token ids."""

import re

import msgspec

from pdrouter.engines.private import REPLY_FIELDS
from pdrouter.gateway.protocol import json_text
from pdrouter.gateway.protocol.json_text import Json

UNKNOWN = -1  # For `cached_tokens`: the request was split, and the prefill gave no figure.
# Inside a string, these quotation marks would be escaped.
PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?\[')
OUTPUT_IDS = re.compile(rb'"token_ids": ?\[([0-9, ]+)')
# A chunk that vLLM sends only for its ids, while a parser holds the text back.
ONLY_IDS = re.compile(rb'"delta": ?\{\}, ?(?:"logprobs": ?null, ?)?"finish_reason": ?null')


def cut_prompt_ids(event: bytes) -> tuple[bytes, bytes]:
    """The event as vLLM writes it unasked, and the list. That can be long, so it is not decoded."""
    found = PROMPT_IDS.search(event)
    if found is None or not (end := event.find(b"]", found.end()) + 1):
        return event, b""
    start = found.end() - 1
    return b"%bnull%b" % (event[:start], event[end:]), event[start:end]


def extra_ids(event: bytes) -> int:
    """How many it has beyond the first."""
    found = OUTPUT_IDS.search(event)
    return found[1].count(b",") if found else 0


def scrub_payload(payload: Json, cached_tokens: int | None) -> bool:
    """Edit a decoded event in place, and say whether anything changed."""
    changed = False
    for part in (payload, payload.get("response"), payload.get("message")):
        if isinstance(part, dict):
            for name in part.keys() & REPLY_FIELDS:
                del part[name]
                changed = True
            changed |= _restate_cached(part.get("usage"), cached_tokens)
    return changed


def scrub_fields(fields: dict[str, msgspec.Raw], cached_tokens: int | None) -> bool:
    """The same, for the undecoded fields of a whole answer. Raises ValueError."""
    private = fields.keys() & REPLY_FIELDS
    for name in private:
        del fields[name]
    if cached_tokens is not None and (raw := bytes(fields.get("usage", b""))).startswith(b"{"):
        usage = json_text.read_object(raw)
        if _restate_cached(usage, cached_tokens):
            fields["usage"] = msgspec.Raw(json_text.write(usage))
            return True
    return bool(private)


def _restate_cached(usage: object, cached_tokens: int | None) -> bool:
    """A decoder counts all that it received as cached. Only the prefill's figure is true."""
    if cached_tokens is None or not isinstance(usage, dict):
        return False
    figure = max(0, cached_tokens)
    read, rest = usage.get("cache_read_input_tokens"), usage.get("input_tokens")
    if isinstance(read, int) and isinstance(rest, int) and read != cached_tokens:
        usage["input_tokens"] = max(0, rest + read - figure)  # It leaves the cached ones out.
        return _set(usage, "cache_read_input_tokens", cached_tokens)
    if isinstance(details := usage.get("prompt_tokens_details"), dict):
        return _set(details, "cached_tokens", cached_tokens)
    if isinstance(details := usage.get("input_tokens_details"), dict):
        return _set(details, "cached_tokens", figure)  # The Responses API requires a number.
    return False


def _set(part: Json, name: str, tokens: int) -> bool:
    if tokens == UNKNOWN:
        changed = name in part
        part.pop(name, None)
    else:
        changed, part[name] = part.get(name) != tokens, tokens
    return changed
