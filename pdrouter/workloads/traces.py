"""Reads Mooncake and Azure traces, as JSONL or CSV. The content says which it is."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from pdrouter.workloads import records
from pdrouter.workloads.lines import HEADER_LINES, BadLine, Line, reading
from pdrouter.workloads.records import Record, first_of, shown, token_count
from pdrouter.workloads.request import BLOCK_TOKENS, MAX_REQUESTS, MAX_TOKENS, Request
from pdrouter.workloads.timestamps import DAY, Column, Note, to_seconds

MAX_HASH_IDS = 5_000_000
ID_CHARACTERS = 32  # At most, with its quotes and its separator.
MAX_DAYS = 366

TIME = ("timestamp", "timestampms", "timestamps", "time", "arrivaltime")
INPUT = ("inputlength", "contexttokens", "inputtokens", "prompttokens")
OUTPUT = ("outputlength", "generatedtokens", "outputtokens", "completiontokens")
# The unit of a time that is a plain number, by the first of these columns that the trace has.
USUAL_UNITS = {"timestampms": "ms", "timestamps": "s", "inputlength": "ms"}

log = logging.getLogger(__name__)


def read_trace(path: Path, time_unit: str | None = None, note: Note = log.info) -> list[Request]:
    """The requests in order of arrival, the first at 0. Raises UsageError.

    `note` is given a sentence for each thing that the file left open.
    """
    with reading("trace", path) as lines:
        return _parse(lines, time_unit, note)


def _parse(lines: Iterator[Line], time_unit: str | None, note: Note) -> list[Request]:
    times = Column()
    requests: list[Request] = []
    usual_unit, ids = None, 0
    for line, values in _records(lines):
        time = first_of(values, TIME)
        if _is_comment(time, values):
            continue
        if time is None:
            raise BadLine(line, "the timestamp is missing")
        if len(requests) == MAX_REQUESTS:
            raise ValueError(f"it has more than {MAX_REQUESTS:,} requests. Use a part of it")
        if not requests:
            usual_unit = next((unit for name, unit in USUAL_UNITS.items() if name in values), None)
        # No engine takes an empty prompt or gives an empty answer.
        prompt = token_count(first_of(values, INPUT), "input length", line, MAX_TOKENS) or 1
        answer = token_count(first_of(values, OUTPUT), "output length", line, MAX_TOKENS) or 1
        blocks = _blocks(values.get("hashids"), prompt, line)
        if (ids := ids + len(blocks)) > MAX_HASH_IDS:
            raise ValueError(f"it has more than {MAX_HASH_IDS:,} hash_ids. Use a part of it")
        times.append(line, time)
        requests.append(Request(0.0, prompt, answer, blocks))
    if not requests:
        raise ValueError("it has no requests")
    seconds = to_seconds(times, time_unit, usual_unit, note)
    if max(seconds) > MAX_DAYS * DAY:
        first, last = (times.lines[seconds.index(end(seconds))] for end in (min, max))
        raise BadLine(last, f"its time is over {MAX_DAYS} days after that of line {first}")
    for index, at in enumerate(seconds):
        requests[index] = replace(requests[index], at=at)
    requests.sort(key=lambda request: request.at)
    return requests


def _records(lines: Iterator[Line]) -> Iterator[Record]:
    head, lines = records.peek(lines)
    if not head:
        raise ValueError("it is empty")
    if records.is_json(head):
        return records.json_records(lines)
    rows = records.csv_records(lines, _is_header)
    if rows is None:
        raise ValueError(
            f"none of its first {HEADER_LINES} lines is a JSON object with timestamp, "
            "input_length and output_length, or a header with TIMESTAMP, ContextTokens and "
            "GeneratedTokens"
        )
    return rows


def _is_comment(time: object, values: Mapping[str, object]) -> bool:
    """A spreadsheet's error, such as #REF! or ####, is a time that was lost."""
    if not (isinstance(time, str) and time.startswith(("#", "```"))):
        return False
    return not (re.fullmatch(r"#[^\s\d]\S*", time) and first_of(values, OUTPUT))


def _is_header(names: Sequence[str]) -> bool:
    return all(set(names).intersection(spellings) for spellings in (TIME, INPUT, OUTPUT))


def _blocks(ids: object, input_tokens: int, line: int) -> tuple[int, ...]:
    if ids is None:
        return ()
    if not (isinstance(ids, list) and set(map(type, ids)) <= {int}):
        text = str(ids) if isinstance(ids, list | str) else "?"
        fits = len(text) <= ID_CHARACTERS * MAX_TOKENS // BLOCK_TOKENS
        words = re.findall(r"[^\[\]\s,;']+", text if fits else "?")
        if not all(re.fullmatch(r"-?\d{1,20}(\.0)?", word) for word in words):
            raise BadLine(line, f"hash_ids {shown(ids)} is not a list of whole numbers")
        ids = [int(word.removesuffix(".0")) for word in words]
    most = -(-input_tokens // BLOCK_TOKENS)
    if len(ids) > most + 1:
        raise BadLine(
            line,
            f"it has {len(ids)} hash_ids for {input_tokens} tokens. "
            f"Each must stand for {BLOCK_TOKENS} tokens",
        )
    return tuple(ids[:most])
