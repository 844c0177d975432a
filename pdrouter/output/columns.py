"""Text in columns, safe to print on a terminal."""

import unicodedata
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey rather than show."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def table(
    titles: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int | None = None
) -> list[str]:
    """No lines when there are no rows. Columns after `text_columns` are aligned right."""
    cells = [[printable(cell) for cell in row] for row in (titles, *rows)]
    if len(cells) == 1:
        return []
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    right = [text_columns is not None and index >= text_columns for index in range(len(titles))]
    return ["  ".join(map(_pad, row, widths, right)).rstrip() for row in cells]


def _pad(text: str, width: int, right: bool) -> str:
    gap = " " * (width - _width(text))
    return gap + text if right else text + gap


def _width(text: str) -> int:
    spacing = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)
