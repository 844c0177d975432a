"""Reads a stored result."""

import re
from pathlib import Path

import msgspec

from pdrouter.errors import UsageError
from pdrouter.files.text import read_text
from pdrouter.measure.results.schema import FORMAT_VERSION, Result

FILE_NAME = "result.json"
MAX_BYTES = 16 << 20
MAX_FIGURE = 1e100  # Sums of larger ones could overflow.


def read_result(path: Path) -> Result:
    """From a file, or from the folder that holds one. Raises UsageError."""
    try:
        if path.is_dir():
            path /= FILE_NAME
        return _parse(read_text(path, MAX_BYTES))
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"cannot read the result {path}: {reason}.") from None


def _parse(text: str) -> Result:
    data = text.encode()
    try:
        fields = msgspec.json.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        byte = re.search(r"byte (\d+)", str(error))
        line = data.count(b"\n", 0, int(byte[1]) if byte else len(data.rstrip())) + 1
        raise ValueError(f"line {line} is not JSON ({error}). Give a {FILE_NAME}") from None
    if not isinstance(fields, dict) or not {"format", "kind"} <= fields.keys():
        raise ValueError("it has no `format` and `kind`, so `pdrouter bench` did not write it")
    if fields["format"] not in range(1, FORMAT_VERSION + 1):
        found = repr(fields["format"])[:20]
        raise ValueError(f"this pdrouter reads formats up to {FORMAT_VERSION}, not {found}")
    result: Result = msgspec.convert(fields, Result)
    _check_sizes(msgspec.to_builtins(result))
    return result


def _check_sizes(value: object, name: str = "") -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _check_sizes(item, key)
    elif isinstance(value, list):
        for item in value:
            _check_sizes(item, name)
    elif isinstance(value, int | float) and abs(value) > MAX_FIGURE:
        raise ValueError(f"a value of {name!r} is too large to be a figure")
