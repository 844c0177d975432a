"""Reads JSON that someone else wrote, within limits on the time and memory that it can take."""

import json
import re
from array import array
from collections.abc import Iterator
from itertools import accumulate, count
from typing import Any

import msgspec

Json = dict[str, Any]
Buffer = bytes | bytearray

MAX_FIELDS = 1024  # At the top level.
MAX_ITEMS = 1 << 18  # Objects, arrays and strings, keys included.
MAX_VALUES = 1 << 21  # Of any kind: a prompt may be a million token ids.
SMALL_BYTES = 2 * MAX_ITEMS  # It can break neither of those two limits.
FEW_FIELDS_BYTES = 1 << 16  # However many fields it has, they take little time.
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
DEPTH_CHANGE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
# What engines' parsers take and ours does not: half a character, and numbers that are none.
# Each has a stand-in of its length.
NOT_STRICT = (
    (re.compile(rb"\\(?:(\\|u[dD][89abAB]..\\u[dD][c-fC-F])|u[dD][89a-fA-F])"), rb"\uf0"),
    (re.compile(rb"NaN(?=\s*[,\]}])"), b"0  "),
    (re.compile(rb"Infinity(?=\s*[,\]}])"), b"0       "),
)
MASKED_PER_STEP = 1024

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_OBJECT = msgspec.json.Decoder(Json)


class TooDeep(ValueError):
    pass


class TooMany(ValueError):
    pass


class _Key(str):
    """A type of our own makes the decoder show us each key."""


def fields_of(raw: Buffer | msgspec.Raw) -> dict[str, msgspec.Raw]:
    """An object's fields, with their values undecoded. Raises ValueError."""
    if len(raw) <= FEW_FIELDS_BYTES:
        fields = _FIELDS.decode(raw)
        _check_fields(len(fields))
        return fields
    seen = count(1)

    def counted(kind: type, key: str) -> _Key:
        _check_fields(next(seen))
        return _Key(key)

    try:
        keyed = msgspec.json.decode(raw, type=dict[_Key, msgspec.Raw], dec_hook=counted)
    except msgspec.ValidationError:
        _check_fields(next(seen) - 1)
        raise
    return {str(key): value for key, value in keyed.items()}


def mask(raw: bytearray) -> Iterator[None]:
    """Makes it strict JSON in place, with each value where it was. It yields between steps."""
    for pattern, stand_in in NOT_STRICT:
        for number, found in enumerate(pattern.finditer(raw)):
            if not found.lastindex:  # Otherwise it is a backslash, or has both halves.
                raw[found.start() : found.end()] = stand_in
            if number % MASKED_PER_STEP == 0:
                yield


def _check_fields(fields: int) -> None:
    if fields > MAX_FIELDS:
        raise TooMany(f"has over {MAX_FIELDS} top-level fields")


def check_shape(raw: Buffer, max_depth: int, step_bytes: int = SMALL_BYTES) -> Iterator[None]:
    """Raises TooDeep or TooMany. It yields between steps, so that a caller can do other work."""
    if len(raw) <= step_bytes and not _opens_more_than(raw, max_depth):
        return
    depth = values = brackets = quotes = 0
    escape = b""  # A backslash that the last step ended on.
    for start in range(0, len(raw), step_bytes):
        if start:
            yield
        text = (escape + raw[start : start + step_bytes]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.translate(None, NOT_STRUCTURE).split(b'"')
        structure = b"".join(parts[quotes % 2 :: 2])  # What lies outside strings.
        quotes += len(parts) - 1
        steps = array("b", structure.translate(DEPTH_CHANGE, b","))
        depths = list(accumulate(steps, initial=depth))
        if max(depths) > max_depth:
            raise TooDeep(f"nests deeper than {max_depth} levels")
        depth, brackets = depths[-1], brackets + len(steps)
        values += len(structure) - len(steps)
        _check_counts((brackets + quotes) // 2, values)
    if len(raw) > step_bytes:
        yield


def _opens_more_than(raw: Buffer, limit: int) -> bool:
    """`find` crosses plain text many times faster than `count` does."""
    for bracket in b"[{":
        at = 0
        while at := raw.find(bracket, at) + 1:
            if (limit := limit - 1) < 0:
                return True
    return False


def _check_counts(items: int, values: int) -> None:
    if items > MAX_ITEMS:
        raise TooMany(f"has over {MAX_ITEMS} objects, arrays and strings")
    if values > MAX_VALUES:
        raise TooMany(f"has over {MAX_VALUES} values")


def read_object(raw: Buffer) -> Json:
    """As engines write it, which may be with `-Infinity` or half a character. Raises ValueError."""
    if len(raw) > SMALL_BYTES:
        _check_counts(raw.count(b"{") + raw.count(b"[") + raw.count(b":"), raw.count(b","))
    try:
        try:
            return _OBJECT.decode(raw)
        except ValueError:
            value = json.loads(raw.decode(errors="surrogateescape"))
    except RecursionError:
        raise TooDeep("nests too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("is not an object")
    return value


def write(value: object) -> bytes:
    """It keeps all that `read_object` lets through."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")
