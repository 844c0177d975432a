"""Reads one trace file into rows. The names of its columns say what it holds, not a format."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from pdrouter.workloads import records
from pdrouter.workloads.columns import TRACE, Columns, Row, listed, plain, unit_in
from pdrouter.workloads.lines import HEADER_LINES, BadLine, Line, Note, reading
from pdrouter.workloads.prefix_tree import Prefix
from pdrouter.workloads.records import MAX_DEPTH, Record, token_count
from pdrouter.workloads.request import BLOCK_TOKENS, MAX_PRIORITY, MAX_TOKENS
from pdrouter.workloads.tally import Tally
from pdrouter.workloads.timestamps import SAMPLE, SINCE_1970, Column, to_seconds

MAX_HASH_IDS = 5_000_000  # Of BLOCK_TOKENS each. The file's size bounds finer ones.
ID_CHARACTERS = 32  # At most, with its quotes and its separator.
MAX_TIME_CHARACTERS = 100
NEEDED = ("time", "input", "output")
FAILED_AT_ZERO = "responsetokens"  # BurstGPT's column. Elsewhere 0 is an empty answer.


class TraceRow(Struct, gc=False):
    line: int
    input_tokens: int
    output_tokens: int
    at: float = 0.0
    priority: int = 0
    flex: bool = False
    streamed: bool = True
    tenant: str = ""
    # Ids and sessions mean nothing outside their scope: a file, or an object that nests requests.
    scope: tuple[int, int] = (0, 0)
    hashes: "array[int] | None" = None
    block_tokens: int = 0
    session: str = ""
    cached_tokens: int | None = None
    turn: int | None = None
    source: int | None = None  # The turn whose prefix it reuses.
    think: float | None = None
    prefix: Prefix | None = None  # Its whole prompt, in a recording.


class TraceFile(NamedTuple):
    rows: list[TraceRow]  # Timed from the earliest.
    start: float  # The earliest time, in seconds on the file's clock.
    clock: tuple[str, ...]  # Files with the same one have times that compare.
    columns: Columns


def read_file(
    path: Path, number: int, time_unit: str | None, named: Mapping[str, str], note: Note
) -> TraceFile:
    """`number` is the file's place among those that are merged. Raises UsageError."""
    with reading("trace", path, note) as lines:
        reader = _Reader(number, Columns(TRACE, named))
        columns, tally = reader.columns, reader.tally
        rows = tally.read(_records(lines, columns), reader.rows)
        tally.check(len(rows))
        if not rows:
            raise ValueError("it has no requests")
        name, times = columns.column_of("time"), reader.times
        seconds, start = to_seconds(times, time_unit, unit_in(name), _usual_unit(columns), note)
        usual, kept = _block_tokens(rows), []
        for index, row in enumerate(rows):
            row.at, row.block_tokens = seconds[index], row.block_tokens or usual
            if index in times.faults:
                tally.skip(BadLine(row.line, times.faults[index], times.values[index]))
            elif row.hashes and len(row.hashes) > -(-row.input_tokens // row.block_tokens) + 1:
                cause = f"it has {len(row.hashes)} hash_ids for {row.input_tokens} tokens"
                tally.skip(BadLine(row.line, f"{cause}, at {row.block_tokens} tokens each"))
            else:
                kept.append(row)
        tally.check(len(kept))
    if columns.column_of("cached"):
        for row in kept:
            row.cached_tokens = row.cached_tokens or 0
    if usual != BLOCK_TOKENS and not columns.column_of("block"):
        note(f"Each of the trace's hash_ids is taken as {usual} tokens, by their number.")
    tally.tell(note)
    return TraceFile(kept, start, () if start >= SINCE_1970 else tuple(columns.seen), columns)


class _Reader:
    def __init__(self, number: int, columns: Columns) -> None:
        self.columns = columns
        self.tally = Tally()
        self.times = Column()
        self._scope = (number, 0)
        self._groups = 0
        self._hash_ids = 0

    def rows(self, line: int, values: Mapping[str, object]) -> Iterator[TraceRow]:
        row = self.columns.pick(values)
        if not isinstance(row.get("requests"), list):
            return iter(self._row(line, row, self._scope))
        self._groups += 1
        row.setdefault("session", "nested")
        return self._nested(line, row, (self._scope[0], self._groups), MAX_DEPTH)

    def _nested(self, line: int, row: Row, scope: tuple[int, int], room: int) -> Iterator[TraceRow]:
        """Inner requests are timed from the outer entry, and have its session and block size."""
        if not isinstance(inner := row.get("requests"), list):
            yield from self._row(line, row, scope)
            return
        if not room:
            raise ValueError(f"line {line}: its requests are nested over {MAX_DEPTH} deep")
        inherited = {role: row[role] for role in ("session", "block") if role in row}
        for entry in inner:
            values = records.flattened(entry) if isinstance(entry, dict) else {}
            child = inherited | self.columns.pick(values)
            if None not in (times := [_plain_number(each.get("time")) for each in (row, child)]):
                child["time"] = sum(filter(None, times))
            try:
                yield from self._nested(line, child, scope, room - 1)
            except BadLine as fault:
                self.tally.skip(fault)

    def _row(self, line: int, row: Row, scope: tuple[int, int]) -> list[TraceRow]:
        if _is_comment(row):
            return []
        for role in NEEDED:
            if role not in row:
                raise BadLine(line, self._missing(role))
        time = row["time"]
        text = _word(time)
        if not 0 < len(text) <= MAX_TIME_CHARACTERS:
            raise BadLine(line, "the time {} is neither a number nor a date", time)
        prompt = token_count(row["input"], "input length", line, MAX_TOKENS)
        answer = token_count(row["output"], "output length", line, MAX_TOKENS)
        if not answer and plain(self.columns.column_of("output")) == FAILED_AT_ZERO:
            self.tally.remark("Requests that failed, with no response tokens, and are skipped")
            return []
        # No engine takes an empty prompt or gives an empty answer.
        result = TraceRow(line, prompt or 1, answer or 1, scope=scope)
        if len(row) > len(NEEDED):
            self._add_optional(result, row)
        self.times.values.append(time if isinstance(time, int | float) else text)
        return [result]

    def _missing(self, role: str) -> str:
        cause = f"the {'timestamp' if role == 'time' else f'{role} length'} is missing"
        if self.tally.faults or role in dict(self.columns.roles(self.columns.seen)):
            return cause
        if set(map(plain, self.columns.seen)) & {"conversations", "messages", "bodymodel"}:
            return f"{cause}. A file of texts is for --prompts"
        return f"{cause}. Pass --column {role}=NAME, with one of {listed([*self.columns.seen])}"

    def _add_optional(self, result: TraceRow, row: Row) -> None:
        if "hashes" in row:
            result.hashes = _hashes(row["hashes"], result.line)
            self._hash_ids += min(len(result.hashes), -(-result.input_tokens // BLOCK_TOKENS))
            if self._hash_ids > MAX_HASH_IDS:
                raise ValueError(f"it has more than {MAX_HASH_IDS:,} hash_ids. Use a part of it")
            if len(row) == len(NEEDED) + 1:
                return
        result.session, result.tenant = _word(row.get("session")), _word(row.get("tenant"))
        result.flex = _word(row.get("tier")).lower() == "flex"
        result.block_tokens = self._whole(row, "block", 1, MAX_TOKENS) or 0
        result.cached_tokens = self._whole(row, "cached", 0, result.input_tokens)
        result.priority = self._whole(row, "priority", -MAX_PRIORITY, MAX_PRIORITY) or 0
        result.turn = self._whole(row, "turn", 0, MAX_TOKENS)
        result.source = self._whole(row, "source", 0, MAX_TOKENS)
        result.think = _plain_number(row.get("think"))

    def _whole(self, row: Row, role: str, low: int, high: int) -> int | None:
        """A request is still worth sending without this value."""
        if (value := row.get(role)) is None:
            return None
        try:
            negative = isinstance(value, str | int | float) and str(value).strip()[:1] == "-"
            size = token_count(str(value).strip()[1:] if negative else value, role, 0, high)
            if (number := -size if negative else size) >= low:
                return number
        except BadLine:
            pass
        name = listed([self.columns.column_of(role)])
        self.tally.remark(f"Values of {name} that are no whole number in range, and are ignored")
        return None


def _word(value: object) -> str:
    return str(value).strip() if type(value) in (str, int, float) else ""


def _plain_number(value: object) -> float | None:
    try:
        number = float(str(value)[:MAX_TIME_CHARACTERS].replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _records(lines: Iterator[Line], columns: Columns) -> Iterator[Record]:
    head, lines = records.peek(lines)
    if not head:
        raise ValueError("it is empty")
    if records.is_json(head):
        return records.json_records(lines)

    def lacks(names: Sequence[str]) -> list[str]:
        roles = dict(columns.roles(names))
        return [role for role in NEEDED if role not in roles]

    def is_header(names: Sequence[str]) -> bool:
        if found := not lacks(names):
            columns.seen |= dict.fromkeys(names)  # A short row does not show them all.
        return found

    if (rows := records.csv_records(lines, is_header)) is not None:
        return rows
    headers = (records.header(line, mark) for line in head for mark in records.SEPARATORS)
    names = min(headers, key=lambda names: len(lacks(names)))
    flags = " ".join(f"--column {role}=NAME" for role in lacks(names))
    if len(lacks(names)) < len(NEEDED):
        raise ValueError(
            f"its header has no {' or '.join(lacks(names))} column. "
            f"Pass {flags}, with one of {listed(names)}"
        )
    raise ValueError(
        f"none of its first {HEADER_LINES} lines is a JSON object, or a header with TIMESTAMP, "
        f"input_tokens and output_tokens. For other names, pass {flags}"
    )


def _is_comment(row: Row) -> bool:
    """A spreadsheet's error, such as #REF! or ####, is a time that was lost."""
    first = next(iter(row.values())) if len(row) == 1 else row.get("time")
    if not (isinstance(first, str) and first.startswith("#")):
        return False
    return not (re.fullmatch(r"#[^\s\d]\S*", first) and "output" in row)


def _usual_unit(columns: Columns) -> str:
    """Mooncake's times are in ms. Bailian's, in s, have the same columns and a chat's id."""
    if "chatid" in map(plain, columns.seen):
        return "s"
    return "ms" if plain(columns.column_of("input")) == "inputlength" else ""


def _hashes(ids: object, line: int) -> "array[int]":
    if not (isinstance(ids, list) and set(map(type, ids)) <= {int}):
        text = str(ids) if isinstance(ids, list | str) else "?"
        fits = len(text) <= ID_CHARACTERS * MAX_TOKENS // BLOCK_TOKENS
        words = re.findall(r"[^\[\]\s,;']+", text if fits else "?")
        if not all(re.fullmatch(r"-?\d{1,20}(\.0)?", word) for word in words):
            raise BadLine(line, "hash_ids {} is not a list of whole numbers", ids)
        ids = [int(word.removesuffix(".0")) for word in words]
    return array("q", map(hash, ids))  # A small number is its own hash, and any hash fits.


def _block_tokens(rows: Sequence[TraceRow]) -> int:
    """The power of two that most rows' ids fit, with or without one for a last, partial block."""
    fits = Counter({BLOCK_TOKENS >> halvings: 0 for halvings in range(BLOCK_TOKENS.bit_length())})
    for row in islice((row for row in rows if row.hashes), SAMPLE):
        for size in fits:
            fits[size] += abs(len(row.hashes or ()) * size - row.input_tokens) < size
    return fits.most_common(1)[0][0]
