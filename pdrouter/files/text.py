"""Reads a file that a person wrote, however their editor saved it."""

from pathlib import Path

import webencodings


def read_verbatim(path: Path, max_bytes: int) -> str:
    """Decodes, and changes only line ends. Raises OSError, or ValueError with the cause."""
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than {max_bytes} bytes")
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8") from None
    return text.rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, max_bytes: int) -> str:
    """Line numbers are kept. Raises OSError, or ValueError with the cause."""
    # Editors and web pages leave these behind, and YAML gives them meaning.
    lines = read_verbatim(path, max_bytes).replace("\u00a0", " ").split("\n")
    return "\n".join("" if line.startswith("```") else line.rstrip() for line in lines)
