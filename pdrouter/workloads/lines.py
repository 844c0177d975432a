"""The lines of a large text file. Its size is checked in full before a line is handed out."""

import io
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import webencodings

from pdrouter.errors import UsageError
from pdrouter.workloads.request import MAX_REQUESTS

MAX_BYTES = 256 << 20
MAX_RECORD_CHARACTERS = 32 << 20  # Of a line, a CSV row or a JSON array.
HEADER_LINES = 50  # How far down the header, or the first object, may be.
LINES_A_ROW = 4  # At most, with blank ones.
READ_BYTES = 1 << 20
NOT_TEXT = {
    b"PK\x03\x04": "it is a spreadsheet or a zip archive. Save it as CSV",
    b"\xd0\xcf\x11\xe0": "it is a spreadsheet. Save it as CSV",
    b"\x1f\x8b": "it is compressed. Unpack it with gunzip",
    b"PAR1": "it is a Parquet file. Convert it to CSV or JSONL",
}

Line = tuple[int, str]  # Its number, and its text without the line end.


class BadLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@contextmanager
def reading(kind: str, path: Path) -> Iterator[Iterator[Line]]:
    """From the first line that is not blank. A fault in the file becomes one message."""
    try:
        with path.open("rb") as file:
            blocks = _checked_blocks(file)
        yield _lines(blocks)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"cannot read the {kind} {path}: {reason}.") from None


def check_length(characters: int, line: int, what: str) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise BadLine(line, f"{what} has more than {MAX_RECORD_CHARACTERS:,} characters")


def _checked_blocks(file: io.BufferedReader) -> deque[bytes]:
    """Runs of whole lines. They are kept as UTF-8, since text can take four times the memory."""
    blocks: deque[bytes] = deque()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    rest, count, rows = "", 0, 0
    try:
        for piece in webencodings.iter_decode(_chunks(file), "utf-8", errors="strict")[0]:
            text = rest + line_ends.decode(piece)
            if "\0" in text:
                line = count + text.count("\n", 0, text.index("\0")) + 1
                raise BadLine(line, "it is not text. Save it as UTF-8")
            lines = text.split("\n")
            check_length(len(lines[0]), count + 1, "it")  # The others lie within one read.
            rest = lines.pop()
            count += len(lines)
            rows += len(lines) - lines.count("")
            if max(rows, count // LINES_A_ROW) > MAX_REQUESTS + HEADER_LINES:
                raise ValueError(f"it has more than {MAX_REQUESTS:,} lines. Use a part of it")
            if lines:
                blocks.append("\n".join(lines).encode())
    except UnicodeDecodeError as error:
        line = count + error.object.count(b"\n", 0, error.start) + 1
        raise BadLine(line, "it is not UTF-8. Save the file as UTF-8") from None
    blocks.append(rest.rstrip("\x1a").encode())
    return blocks


def _chunks(file: io.BufferedReader) -> Iterator[bytes]:
    size = 0
    while chunk := file.read(READ_BYTES):
        for magic, cause in NOT_TEXT.items() if size == 0 else ():
            if chunk.startswith(magic):
                raise ValueError(cause)
        if (size := size + len(chunk)) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
        yield chunk


def _lines(blocks: deque[bytes]) -> Iterator[Line]:
    number, begun = 0, False
    while blocks:
        for text in blocks.popleft().decode().split("\n"):
            number += 1
            if begun := begun or bool(text.strip()):
                yield number, text
