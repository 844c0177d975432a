"""Makes the `uuid` of each content part its tenant's own.

vLLM takes one as the key of its media cache, with no salt. Left as it is, a client could use
another's media by its `uuid` or its content's hash, or put its own in that place.
"""

import re

import msgspec
from msgspec import Raw

from pdrouter.engines.base import Body
from pdrouter.gateway.pacer import Steps
from pdrouter.gateway.protocol.json_text import SMALL_BYTES, fields_of
from pdrouter.gateway.protocol.prompt import PROMPT_FIELDS
from pdrouter.gateway.protocol.tenant import Tenant

UUID_KEY = re.compile(rb'"(?:u|\\u0075){2}(?:i|\\u0069)(?:d|\\u0064)"')
LONGEST_KEY_BYTES = len(rb'"\u0075\u0075\u0069\u0064"')
MEDIA_FIELDS = frozenset(PROMPT_FIELDS) - {"tools", "prompt"}
PART_LISTS = ("content", "output")  # Elsewhere, as in a call's arguments, a `uuid` is just data.
# Each level is read again. The deepest part, a batch's, is at 4: `messages[i][j].content[k]`.
MAX_DEPTH = 6

_LIST = msgspec.json.Decoder(list[Raw])


def scoped_fields(tenant: Tenant, body: Body) -> Steps[Body]:
    """The fields that change, to be encoded. All else in them is still a view of the body."""
    changed: Body = {}
    for name in MEDIA_FIELDS.intersection(body):
        value = body[name]
        if isinstance(value, Raw) and (new := (yield from _scoped(tenant, value))) is not value:
            changed[name] = new
    return changed


def _scoped(tenant: Tenant, value: Raw, depth: int = 0, in_parts: bool = False) -> Steps[object]:
    """The same object if nothing in it changes. Raises ValueError."""
    if depth > MAX_DEPTH:
        return value
    start = 0
    while not UUID_KEY.search(value, start, start + SMALL_BYTES + LONGEST_KEY_BYTES):
        if (start := start + SMALL_BYTES) >= len(value):
            return value
        yield
    yield
    opening = memoryview(value)[0]
    if opening == ord("["):
        items, is_changed = [], False
        for item in _LIST.decode(value):
            items.append((yield from _scoped(tenant, item, depth + 1, in_parts)))
            is_changed |= items[-1] is not item
            yield
        return items if is_changed else value
    if opening != ord("{"):
        return value
    fields = fields_of(value)
    changed: Body = {}
    if in_parts and "uuid" in fields and (given := msgspec.json.decode(fields["uuid"])) is not None:
        changed["uuid"] = tenant.media_id(str(given))
    for name in fields.keys() & PART_LISTS:
        if (new := (yield from _scoped(tenant, fields[name], depth + 1, True))) is not fields[name]:
            changed[name] = new
    return fields | changed if changed else value
