"""Reads Mooncake and Azure traces, as JSONL or CSV. The content says which it is."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pdrouter.files.text import read_verbatim
from pdrouter.workloads import records
from pdrouter.workloads.records import BadLine, Record, first_of, shown, token_count
from pdrouter.workloads.request import BLOCK_TOKENS, MAX_REQUESTS, MAX_TOKENS, Request
from pdrouter.workloads.timestamps import DAY, to_seconds

MAX_BYTES = 256 << 20
MAX_DAYS = 366

TIME = ("timestamp", "timestampms", "timestamps", "time", "arrivaltime")
INPUT = ("inputlength", "contexttokens", "inputtokens", "prompttokens")
OUTPUT = ("outputlength", "generatedtokens", "outputtokens", "completiontokens")
# The unit of a time that is a plain number, by the first of these columns that the trace has.
UNIT_SECONDS = {"timestampms": 1e-3, "timestamps": 1.0, "inputlength": 1e-3}


def read_trace(path: Path) -> list[Request]:
    """The requests in order of arrival, the first at 0. Raises UsageError."""
    with records.reading("trace", path):
        return _parse(read_verbatim(path, MAX_BYTES))


def _parse(text: str) -> list[Request]:
    times: list[tuple[int, object]] = []
    sizes: list[tuple[int, int, tuple[int, ...]]] = []
    unit = None
    for line, values in _records(text):
        time = first_of(values, TIME)
        if isinstance(time, str) and time.startswith(("#", "```")):
            continue
        if time is None:
            raise BadLine(line, "the timestamp is missing")
        if len(times) == MAX_REQUESTS:
            raise ValueError(f"it has more than {MAX_REQUESTS:,} requests. Use a part of it")
        if not times:
            unit = next((UNIT_SECONDS[name] for name in UNIT_SECONDS if name in values), None)
        # No engine takes an empty prompt or gives an empty answer.
        prompt = token_count(first_of(values, INPUT), "input length", line, MAX_TOKENS) or 1
        answer = token_count(first_of(values, OUTPUT), "output length", line, MAX_TOKENS) or 1
        times.append((line, time))
        sizes.append((prompt, answer, _blocks(values.get("hashids"), prompt, line)))
    if not times:
        raise ValueError("it has no requests")
    seconds = to_seconds(times, unit)
    if max(seconds) > MAX_DAYS * DAY:
        first, last = (times[seconds.index(end(seconds))][0] for end in (min, max))
        raise BadLine(last, f"its time is over {MAX_DAYS} days after that of line {first}")
    requests = [Request(at, *size) for at, size in zip(seconds, sizes, strict=True)]
    return sorted(requests, key=lambda request: request.at)


def _records(text: str) -> Iterator[Record]:
    if not text.strip():
        raise ValueError("it is empty")
    if records.is_json(text):
        return records.json_records(text)
    rows = records.csv_records(text, _is_header)
    if rows is None:
        raise ValueError(
            f"none of its first {records.HEADER_LINES} lines is a JSON object with timestamp, "
            "input_length and output_length, or a header with TIMESTAMP, ContextTokens and "
            "GeneratedTokens"
        )
    return rows


def _is_header(names: Sequence[str]) -> bool:
    return all(set(names).intersection(spellings) for spellings in (TIME, INPUT, OUTPUT))


def _blocks(ids: object, input_tokens: int, line: int) -> tuple[int, ...]:
    if ids is None:
        return ()
    if not (isinstance(ids, list) and set(map(type, ids)) <= {int}):
        words = re.findall(r"[^\[\]\s,;']+", str(ids)) if isinstance(ids, list | str) else ["?"]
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
