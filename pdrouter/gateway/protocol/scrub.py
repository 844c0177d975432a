"""Removes the traces of a handoff from a decode worker's answer."""

import msgspec

from pdrouter.engines.private import REPLY_FIELDS
from pdrouter.gateway.protocol.request import OBJECT
from pdrouter.gateway.protocol.streams import Json

DETAIL_FIELDS = ("prompt_tokens_details", "input_tokens_details")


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


def scrub_body(body: bytes, cached_tokens: int | None) -> bytes:
    """Raises ValueError unless the body is a JSON object, as a cut one is not."""
    fields: Json = OBJECT.decode(body)
    private = fields.keys() & REPLY_FIELDS
    for name in private:
        del fields[name]
    if cached_tokens is not None and "usage" in fields:
        usage = msgspec.json.decode(fields["usage"])
        if _restate_cached(usage, cached_tokens):
            return msgspec.json.encode(fields | {"usage": usage})
    return msgspec.json.encode(fields) if private else body


def _restate_cached(usage: object, cached_tokens: int | None) -> bool:
    """A decoder counts all that it received as cached. Only the prefill's figure is true."""
    if cached_tokens is None or not isinstance(usage, dict):
        return False
    read, rest = usage.get("cache_read_input_tokens"), usage.get("input_tokens")
    if isinstance(read, int) and isinstance(rest, int) and read != cached_tokens:
        # Anthropic's `input_tokens` leaves the cached ones out.
        rest = max(0, rest + read - cached_tokens)
        usage.update(cache_read_input_tokens=cached_tokens, input_tokens=rest)
        return True
    for name in DETAIL_FIELDS:
        details = usage.get(name)
        if isinstance(details, dict) and details.get("cached_tokens") != cached_tokens:
            details["cached_tokens"] = cached_tokens
            return True
    return False
