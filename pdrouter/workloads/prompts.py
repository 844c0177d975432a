"""Reads a user's prompts: one a line, or a column of a JSONL or CSV file."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from pdrouter.workloads import records
from pdrouter.workloads.lines import HEADER_LINES, BadLine, Line, reading
from pdrouter.workloads.records import Record, first_of, token_count
from pdrouter.workloads.request import MAX_REQUESTS, MAX_TOKENS

BYTES_PER_TOKEN = 4

TEXT = ("prompt", "prompts", "text", "textinput", "question", "input", "instruction")
OUTPUT = ("outputtokens", "maxtokens", "maxcompletiontokens", "outputlength")
CODE_FENCE = re.compile(r"```\w{0,9}")  # Around a file that was copied from a page.
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")


class Prompt(Struct, frozen=True):
    text: str
    output_tokens: int | None = None

    @property
    def estimated_tokens(self) -> int:
        return max(1, len(self.text.encode()) // BYTES_PER_TOKEN)


def read_prompts(path: Path) -> list[Prompt]:
    """Raises UsageError, whose message never quotes a prompt."""
    with reading("prompt file", path) as lines:
        prompts: list[Prompt] = []
        for line, values in _records(lines, path.suffix.lower()):
            text, limit = first_of(values, TEXT) or _chat_text(values.get("messages")), None
            if not isinstance(text, str) or not text.strip():
                raise BadLine(line, "it has no text under prompt, text or messages")
            if CODE_FENCE.fullmatch(text):
                continue
            if (stated := first_of(values, OUTPUT)) is not None:
                try:
                    limit = token_count(stated, "output length", line, MAX_TOKENS) or 1
                except BadLine:  # The value may be a stray part of the prompt.
                    cause = f"the output length is not a whole number up to {MAX_TOKENS:,}"
                    raise BadLine(line, cause) from None
            if len(prompts) == MAX_REQUESTS:
                raise ValueError(f"it has more than {MAX_REQUESTS:,} prompts. Use a part of it")
            prompts.append(Prompt(text.strip(), limit))
        if not prompts:
            raise ValueError("it has no prompts")
        return prompts


def _records(lines: Iterator[Line], suffix: str) -> Iterator[Record]:
    head, lines = records.peek(lines)
    if not head:
        return iter(())
    is_table, first_line = suffix in TABLE_SUFFIXES, head[0]
    # A prompt may itself hold JSON or a header, so only its name lets a file start with a title.
    if suffix in JSON_SUFFIXES or (not is_table and records.is_json([first_line])):
        return records.json_records(lines, bare_column="prompt")
    names = [records.column_name(cell) for cell in re.split("[,;\t]", first_line[:200])]
    if is_table or set(names) <= {*TEXT, *OUTPUT, "id"}:
        rows = records.csv_records(lines, _is_header)
        if rows is None:
            raise ValueError(
                f"none of its first {HEADER_LINES} lines is a header with a prompt column. "
                "Add one, or name the file .txt if each line is a prompt"
            )
        return rows
    return ((number, {"prompt": line}) for number, line in lines if line.strip())


def _is_header(names: Sequence[str]) -> bool:
    return any(name in TEXT for name in names)


def _chat_text(messages: object) -> str:
    parts: list[object] = []
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        pieces = content if isinstance(content, list) else [content]
        parts += [piece.get("text") if isinstance(piece, dict) else piece for piece in pieces]
    return "\n\n".join(part for part in parts if isinstance(part, str))
