"""The rows of a JSONL or CSV file as people save it, under column names in one spelling."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice

import msgspec

from pdrouter.workloads.lines import (
    HEADER_LINES,
    MAX_RECORD_CHARACTERS,
    BadLine,
    Line,
    check_length,
)

SEPARATORS = ",;\t|"
MAX_VALUES = 2_000_000  # In one record. Each takes about 100 bytes, however short its text.
MAX_HEADER_CHARACTERS = 10_000

Record = tuple[int, Mapping[str, object]]  # A line number, and the values by column.


def peek(lines: Iterator[Line]) -> tuple[list[str], Iterator[Line]]:
    """The starts of the first lines, and all the lines again."""
    head = list(islice(lines, HEADER_LINES))
    return [text[:MAX_HEADER_CHARACTERS] for _, text in head], chain(head, lines)


def column_name(spelling: str) -> str:
    return _plain(spelling[:200])


@lru_cache(maxsize=1024)
def _plain(spelling: str) -> str:
    return re.sub(r"[\W_]+", "", spelling).lower()


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:40]}..."


def is_json(head: Iterable[str]) -> bool:
    return any(re.match(r'(\[\s*)?\{\s*("|$)|\[\s*("|$)', line.lstrip()) for line in head)


def json_records(lines: Iterator[Line], bare_column: str = "") -> Iterator[Record]:
    """One value a line, or one array of them. A value that is no object gets `bare_column`."""
    head, lines = peek(lines)
    is_array = bool(head) and head[0].lstrip().startswith("[")
    for line, value in _array_items(lines) if is_array else _line_values(lines):
        if isinstance(value, dict):
            yield line, {column_name(key): item for key, item in value.items()}
        elif bare_column:
            yield line, {bare_column: value}
        else:
            raise BadLine(line, "it is not a JSON object")


def _check_values(text: str, marks: str, line: int) -> None:
    if len(text) > MAX_VALUES and sum(map(text.count, marks)) > MAX_VALUES:
        raise BadLine(line, f"more than {MAX_VALUES:,} values begin there. Put one request a line")


def _line_values(lines: Iterator[Line]) -> Iterator[tuple[int, object]]:
    started = False
    for number, raw in lines:
        line = raw.strip().lstrip("\ufeff")  # Files that were joined have a mark each.
        started = started or line.startswith(("{", '"'))
        if not started or not line or line.startswith(("#", "//", "```")):
            continue
        _check_values(line, ",[{", number)
        try:
            yield number, msgspec.json.decode(line.removesuffix(","))
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadLine(number, f"each line must be one whole JSON object ({error})") from None


def _array_items(lines: Iterator[Line]) -> Iterator[tuple[int, object]]:
    top, first = next(lines)
    texts, size = [first], len(first)
    for _, more in lines:
        check_length(size := size + len(more) + 1, top, "the JSON array")
        texts.append(more)
    _check_values(text := "\n".join(texts), ",[{", top)
    data, line, position = text.encode(), top, 0
    try:
        for item in msgspec.json.decode(data, type=list[msgspec.Raw]):
            start = data.index(bytes(item), position)
            line += data.count(b"\n", position, start)
            yield line, msgspec.json.decode(item)
            position = start + len(item)
            line += data.count(b"\n", start, position)
    except (msgspec.DecodeError, RecursionError) as error:
        byte = re.search(r"byte (\d+)", str(error))
        line = top + data.count(b"\n", 0, int(byte[1]) if byte else len(data.rstrip()))
        raise BadLine(line, f"it is not one JSON array ({error})") from None


def csv_records(
    lines: Iterator[Line], is_header: Callable[[Sequence[str]], bool]
) -> Iterator[Record] | None:
    """None where no line near the top is a header."""
    for number, line in islice(lines, HEADER_LINES):
        # The commonest separator goes first, since a header of one column fits them all.
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            names = list(map(column_name, line[:MAX_HEADER_CHARACTERS].split(separator)))
            if is_header(names):
                if len(names) == 1:  # Nothing separates columns, so a comma is text.
                    separator = "\x1f"
                return _rows(lines, separator, names, number)
    return None


def _rows(lines: Iterator[Line], separator: str, names: list[str], top: int) -> Iterator[Record]:
    number = size = values = 0  # Of the row that is being read.

    def limited() -> Iterator[str]:
        nonlocal size, values
        for _, text in lines:  # A row with quotes can run over many.
            size, values = size + len(text) + 1, values + text.count(separator)
            check_length(size - 1, number, "its row, or a quote that is left open,")
            if values > MAX_VALUES:
                raise BadLine(number, f"more than {MAX_VALUES:,} values begin there")
            yield f"{text}\n"

    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    reader = csv.reader(limited(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number, size, values = top + reader.line_num + 1, 0, 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise BadLine(number, f"its quotes do not pair up ({error})") from None
        if not "".join(cells).strip():
            continue
        if column_name(cells[0]) == names[0] and list(map(column_name, cells)) == names:
            continue  # Files that were joined have a header each.
        if "".join(cells[len(names) :]).strip():
            raise BadLine(
                number,
                f"it has {len(cells)} values and the header has {len(names)}. "
                f"Put quotes around a value that holds {separator!r}",
            )
        yield number, dict(zip(names, cells, strict=False))


def first_of(values: Mapping[str, object], columns: Sequence[str]) -> object:
    """The value in the first of these columns that has one, or None."""
    for column in columns:
        value = values.get(column)
        if value is not None and value != "":
            return value
    return None


def token_count(value: object, what: str, line: int, most: int) -> int:
    count = value
    if isinstance(value, str):
        text = value.strip().lstrip("'")[:100]
        if re.fullmatch(r"[1-9]\d{0,2}([,.'\u2019\s]\d{3})+([.,]00?)?", text):
            text = re.sub(r"[.,]00?$|\D", "", text)
        whole = re.fullmatch(r"\+?(\d{1,18})([.,]0*)?", text)
        count = int(whole[1]) if whole else None
        if re.fullmatch(r"\d([.,]\d+)?[eE]\+?\d\d?", text):
            count = float(text.replace(",", "."))
    if isinstance(count, float) and count.is_integer():
        count = int(count)
    if value is None:
        raise BadLine(line, f"the {what} is missing")
    if type(count) is not int or not 0 <= count <= most:
        raise BadLine(line, f"the {what} {shown(value)} is not a whole number from 0 to {most:,}")
    return count
