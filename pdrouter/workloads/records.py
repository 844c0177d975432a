"""The rows of a JSON, JSONL or CSV file as people save it."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, dropwhile, islice

import msgspec

from pdrouter.workloads.columns import plain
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
MAX_DEPTH = 8  # Of objects in objects, and of requests in requests.
CODE_FENCE = r"(```|~~~)[`~]* ?[\w+#-]{0,12}"  # Around a file that was copied from a page.
TOTAL = r"(grand[ _]?|sub-?)?totals?\b[\d\s,.;:|']*((rows|prompts|requests|tokens)[\d\s,.;:|]*)*"
RULE = r"[\s|:]*---[\s|:-]*"  # Under the header of a Markdown table.
NOT_DATA = re.compile(f"{CODE_FENCE}|{RULE}|(?P<total>{TOTAL})", re.IGNORECASE)


class Total(BadLine):
    def __init__(self, line: int) -> None:
        super().__init__(line, "it is a total")


# A line number and the values by column, or why that line has none.
Record = tuple[int, Mapping[str, object]] | BadLine


def peek(lines: Iterator[Line]) -> tuple[list[str], Iterator[Line]]:
    """The starts of the first lines, and all the lines again. Both begin inside a code fence."""
    lines = dropwhile(lambda line: re.fullmatch(rf"\s*({CODE_FENCE}\s*)?", line[1][:99]), lines)
    head = list(islice(lines, HEADER_LINES))
    return [text[:MAX_HEADER_CHARACTERS] for _, text in head], chain(head, lines)


def is_json(head: Iterable[str]) -> bool:
    return any(re.match(r'(\[\s*)?\{\s*("|$)|\[\s*("|$)', line.lstrip()) for line in head)


def _not_data(text: str) -> re.Match[str] | None:
    return NOT_DATA.fullmatch(text) if len(text) <= MAX_HEADER_CHARACTERS else None


def text_records(lines: Iterator[Line], column: str) -> Iterator[Record]:
    """Each line is one value."""
    for number, line in lines:
        if other := _not_data(text := line.strip()):
            yield from [Total(number)] if other["total"] else []
        elif text:
            yield number, {column: text}


def json_records(lines: Iterator[Line], bare_column: str = "") -> Iterator[Record]:
    """One value a line, or arrays and objects of any layout. A string gets `bare_column`."""
    lines = dropwhile(lambda line: not re.match(r'\s*([{"]|\[\s*([\[{"]|$))', line[1]), lines)
    head = list(islice(lines, 2))
    first, second = [*(text.strip() for _, text in head), "", ""][:2]
    # A first line that was cut is followed by a whole object.
    spread = not first.endswith(("}", '"', "},", '",')) and not second.startswith('{"')
    spread |= first.startswith("{") and (first.endswith("[") or second.startswith('"'))
    read = _documents if first.startswith("[") or (spread and second) else _line_values
    for line, value in read(chain(head, lines)):
        if isinstance(value, BadLine):
            yield value
        elif isinstance(value, dict):
            yield line, flattened(value)
        elif bare_column:
            yield line, {bare_column: value}
        else:
            yield BadLine(line, "it is not a JSON object")


def flattened(values: Mapping[str, object], depth: int = 1) -> Mapping[str, object]:
    """An inner object's values become columns, such as `body.max_tokens`."""
    if depth == MAX_DEPTH or dict not in map(type, values.values()):
        return values
    flat: dict[str, object] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            inner = flattened(value, depth + 1)
            flat |= {f"{key[:40]}.{name}": item for name, item in inner.items()}
        else:
            flat[key] = value
    return flat


def _check_values(text: str, marks: str, line: int) -> None:
    if len(text) > MAX_VALUES and sum(map(text.count, marks)) > MAX_VALUES:
        raise BadLine(line, f"more than {MAX_VALUES:,} values begin there. Put one request a line")


def _line_values(lines: Iterator[Line]) -> Iterator[tuple[int, object]]:
    for number, raw in lines:
        line = raw.strip().lstrip("\ufeff")  # Files that were joined have a mark each.
        if not line or line.startswith(("#", "//", "```", "~~~")):
            continue
        _check_values(line, ",[{", number)
        try:
            value = _decode(line.removesuffix(","))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deep or too long")
            value = BadLine(number, f"each line must be one whole JSON object ({cause})")
        yield number, value


def _decode(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # It is faster, but refuses the NaN that Python's logs hold.
        return json.loads(text)


def _documents(lines: Iterator[Line]) -> Iterator[tuple[int, object]]:
    """Values that may run over many lines. The items of an array come one by one."""
    texts, size, top = [], 0, 0
    for number, more in lines:
        top = top or number
        check_length(size := size + len(more) + 1, top, "the JSON array or object")
        texts.append("" if more.startswith(("```", "~~~", "#", "//")) else more)
    _check_values(text := "\n".join(texts), ",[{", top)
    decode, between = json.JSONDecoder().raw_decode, re.compile(r"[\s,\[\]\ufeff]*")
    line, start, end = top, 0, 0
    while (gap := between.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            at, cause = getattr(error, "pos", start), getattr(error, "msg", "too deep or too long")
            fault = BadLine(line + text.count("\n", start, at), f"it is not JSON ({cause})")
            if "\n" in text[at:].strip() or "\n" not in text[:start]:
                raise fault from None  # Only a cut at the end leaves the rest trustworthy.
            yield line, fault
            return
        yield line, value
    if text.lstrip().startswith("[") and "]" not in text[end:]:
        yield line, BadLine(top + len(texts) - 1, "the JSON array is cut off")


def csv_records(
    lines: Iterator[Line], is_header: Callable[[Sequence[str]], bool]
) -> Iterator[Record] | None:
    """None where no line near the top is a header."""
    for number, line in islice(lines, HEADER_LINES):
        # The commonest separator goes first, since a header of one column fits them all.
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            names = header(line, separator)
            if is_header(names):
                if len(names) == 1:  # Nothing separates columns, so a comma is text.
                    separator = "\x1f"
                return _rows(lines, separator, names, number)
    return None


def header(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:MAX_HEADER_CHARACTERS]], delimiter=separator), [])
    return [cell.strip().strip('"') for cell in cells]


def _rows(lines: Iterator[Line], separator: str, names: list[str], top: int) -> Iterator[Record]:
    spellings, initial = list(map(plain, names)), " ".join(names).strip()[:1].lower()
    for row in _cells(lines, separator, top):
        if isinstance(row, BadLine):
            yield row
            continue
        number, cells = row
        if not (text := " ".join(cells).strip()):
            continue
        if other := _not_data(text):
            yield from [Total(number)] if other["total"] else []
        elif text.lstrip('\ufeff"')[:1].lower() == initial and list(map(plain, cells)) == spellings:
            continue  # Files that were joined have a header each, and maybe a mark.
        elif "".join(cells[len(names) :]).strip():
            yield BadLine(
                number,
                f"it has {len(cells)} values and the header has {len(names)}. "
                f"Put quotes around a value that holds {separator!r}",
            )
        else:
            yield number, dict(zip(names, cells, strict=False))


def _cells(
    lines: Iterator[Line], separator: str, top: int
) -> Iterator[tuple[int, list[str]] | BadLine]:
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
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            fault = BadLine(number, f"its quotes do not pair up ({error})")
            if top + reader.line_num > number:  # It may have swallowed other rows.
                raise fault from None
            yield fault


def token_count(value: object, what: str, line: int, most: int) -> int:
    count = value
    if isinstance(value, str) and len(value) < 19 and value.isdecimal():
        count = int(value)
    elif isinstance(value, str):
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
        raise BadLine(line, f"the {what} {{}} is not a whole number from 0 to {most:,}", value)
    return count
