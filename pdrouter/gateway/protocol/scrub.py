"""Removes the traces of a handoff from a decode worker's answer."""

import msgspec

from pdrouter.engines.private import REPLY_FIELDS
from pdrouter.gateway.protocol import json_text
from pdrouter.gateway.protocol.json_text import Json

UNKNOWN = -1  # For `cached_tokens`: the request was split, and the prefill gave no figure.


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
