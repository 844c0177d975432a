"""The lines of a large text file. Its size is checked in full before a line is handed out."""

import gzip
import io
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import webencodings

from pdrouter.errors import UsageError
from pdrouter.workloads.request import MAX_REQUESTS

MAX_BYTES = 256 << 20  # Before and after gzip.
MAX_RECORD_CHARACTERS = 32 << 20  # Of a line, a CSV row or a JSON array.
HEADER_LINES = 50  # How far down the header, or the first object, may be.
LINES_A_ROW = 4  # At most, with blank ones.
READ_BYTES = 1 << 20
CUT_CHARACTER = ("unexpected end of data", "truncated data")  # As Python's decoders say it.
GZIP = b"\x1f\x8b"
NOT_TEXT = {
    b"PK\x03\x04": "it is a spreadsheet or a zip archive. Save it as CSV",
    b"\xd0\xcf\x11\xe0": "it is a spreadsheet. Save it as CSV",
    GZIP: "it is compressed twice. Unpack it with gunzip",
    b"\x28\xb5\x2f\xfd": "it is compressed. Unpack it with unzstd",
    b"\xfd7zXZ": "it is compressed. Unpack it with unxz",
    b"PAR1": "it is a Parquet file. Convert it to CSV or JSONL",
}

Line = tuple[int, str]  # Its number, and its text without the line end.
Note = Callable[[str], None]  # Hears a sentence for each thing that was assumed or left out.


class BadLine(ValueError):
    """`value` fills the {} in `cause`. It may be a stray part of a prompt, so notes omit it."""

    def __init__(self, line: int, cause: str, value: object = None) -> None:
        text = repr(value)
        text = text if len(text) <= 40 else f"{text[:40]}..."
        super().__init__(f"line {line}: {cause.replace('{}', text)}")
        self.line = line
        self.cause = cause.replace(" {}", "")


@contextmanager
def reading(kind: str, path: Path, note: Note, holes: bool = False) -> Iterator[Iterator[Line]]:
    """From the first line that is not blank. A fault in the file becomes one message.

    With `holes`, zero bytes are passed over. A crash leaves them in a file that was growing.
    """
    try:
        with path.open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size)
            packed = file.peek().startswith(GZIP)
            blocks = _checked_blocks(gzip.GzipFile(fileobj=file) if packed else file, note, holes)
        yield _lines(blocks)
    except (gzip.BadGzipFile, zlib.error):
        raise UsageError(f"cannot read the {kind} {path}: its gzip data is damaged.") from None
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"cannot read the {kind} {path}: {reason}.") from None


def about(path: Path, paths: Sequence[Path], note: Note) -> Note:
    """Says which file a note is about, where there are several."""
    return note if len(paths) == 1 else lambda sentence: note(f"{path.name}: {sentence}")


def check_length(characters: int, line: int, what: str) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise BadLine(line, f"{what} has more than {MAX_RECORD_CHARACTERS:,} characters")


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES:,} bytes. Use a part of it")


def _checked_blocks(file: io.BufferedIOBase, note: Note, holes: bool) -> deque[bytes]:
    """Runs of whole lines. They are kept as UTF-8, since text can take four times the memory."""
    blocks: deque[bytes] = deque()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    rest, count, rows = "", 0, 0
    try:
        for piece in webencodings.iter_decode(_chunks(file), "utf-8", errors="strict")[0]:
            text = rest + line_ends.decode(piece.replace("\0", "") if holes else piece)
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
    except (UnicodeDecodeError, EOFError) as error:
        if isinstance(error, UnicodeDecodeError) and error.reason not in CUT_CHARACTER:
            line = count + error.object.count(b"\n", 0, error.start) + 1
            raise BadLine(line, "it is not UTF-8. Save the file as UTF-8") from None
        note(f"The file is cut off in line {count + 1:,}, which is skipped.")
        return blocks
    if rest := rest.rstrip("\x1a"):
        blocks.append(rest.encode())
    return blocks


def _chunks(file: io.BufferedIOBase) -> Iterator[bytes]:
    size, chunk = 0, bytearray()
    try:
        while piece := file.read1(READ_BYTES):  # `read` would lose what precedes a cut in gzip.
            for magic, cause in NOT_TEXT.items() if size == 0 else ():
                if piece.startswith(magic):
                    raise ValueError(cause)
            _check_size(size := size + len(piece))
            chunk += piece
            if len(chunk) >= READ_BYTES:
                yield bytes(chunk)
                chunk.clear()
    except EOFError:
        yield bytes(chunk)
        raise
    yield bytes(chunk)


def _lines(blocks: deque[bytes]) -> Iterator[Line]:
    number, begun = 0, False
    while blocks:
        for text in blocks.popleft().decode().split("\n"):
            number += 1
            if begun := begun or bool(text.strip()):
                yield number, text
