"""A multipart form, as the audio routes take.

It is written again with headers of our own, so that an engine's parser can find no field that this
one did not see.
"""

import re
from typing import NamedTuple

import msgspec

from pdrouter.engines.private import strip
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.protocol.json_text import MAX_FIELDS, Buffer

MAX_PART_HEAD_BYTES = 4096
BOUNDARY = re.compile(
    rb'multipart/form-data\s*;(?:.*?;)?\s*boundary="?([\w\'()+,./:=?-]{1,70})', re.I
)
NAME = re.compile(rb';\s*name="?([\w.\[\]-]+)["\s;]', re.I)
FILE_NAME = re.compile(rb';\s*filename="([^"\r\n]*)"', re.I)
TYPE = re.compile(rb"\ncontent-type:\s*([\w.+-]+/[\w.+-]+)", re.I)


class Form(NamedTuple):
    model: bytes
    content_type: bytes
    body: bytes


def read_form(content_type: bytes, raw: Buffer, renamed: str | None = None) -> Form:
    """Without the fields that no client may set, and with its model `renamed`. Raises ApiError."""
    if (found := BOUNDARY.match(content_type[:MAX_PART_HEAD_BYTES])) is None:
        raise _invalid("its Content-Type is not multipart/form-data with a boundary")
    delimiter = b"\r\n--" + found[1]
    *parts, end = (b"\r\n" + raw).split(delimiter, MAX_FIELDS + 1)
    if not (parts and end.startswith(b"--")):
        raise _invalid(f"it is cut short, or has over {MAX_FIELDS} fields")
    model = b""
    written: list[bytes] = []
    for part in parts[1:]:
        head_bytes = part.find(b"\r\n\r\n", 0, MAX_PART_HEAD_BYTES) + 4
        head, value = part[:head_bytes], part[head_bytes:]
        if (name := NAME.search(head)) is None:
            raise _invalid("a field has no name")
        if (key := name[1].decode()) == "model" and renamed is not None:
            value = renamed.encode()
        if (kept := strip({key: msgspec.Raw(value)}).get(key)) is not None:
            value = bytes(kept) if isinstance(kept, msgspec.Raw) else msgspec.json.encode(kept)
            written += (delimiter, _head(name[1], head), value)
        if key == "model":
            model = value
    body = b"".join([*written, delimiter, b"--\r\n"])[2:]
    return Form(model, b'multipart/form-data; boundary="%b"' % found[1], body)


def _head(name: bytes, given: bytes) -> bytes:
    head = b'\r\ncontent-disposition: form-data; name="%b"' % name
    if file_name := FILE_NAME.search(given):
        head += b'; filename="%b"' % file_name[1].translate(None, b"\\;")
    if content_type := TYPE.search(given):
        head += b"\r\ncontent-type: " + content_type[1]
    return head + b"\r\n\r\n"


def _invalid(cause: str) -> ApiError:
    return ApiError(400, "invalid_form", f"The body is not a form: {cause}.")
