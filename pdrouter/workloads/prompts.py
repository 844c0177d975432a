"""Reads a user's prompts: one a line, or from a table, a batch of requests or conversations."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from pdrouter.workloads import records
from pdrouter.workloads.columns import PROMPTS, Columns, plain
from pdrouter.workloads.lines import HEADER_LINES, MAX_BYTES, BadLine, Line, Note, reading
from pdrouter.workloads.records import Record, token_count
from pdrouter.workloads.request import MAX_TOKENS
from pdrouter.workloads.tally import Tally

BYTES_PER_TOKEN = 4
ANSWERERS = ("gpt", "assistant", "chatgpt", "bing", "bard", "model")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")

log = logging.getLogger(__name__)


class Prompt(Struct, frozen=True):
    text: str
    output_tokens: int | None = None

    @property
    def estimated_tokens(self) -> int:
        return _tokens_in(self.text)


def _tokens_in(text: str) -> int:
    return max(1, len(text.encode(errors="replace")) // BYTES_PER_TOKEN)


def read_prompts(
    path: Path, note: Note = log.info, named: Mapping[str, str] | None = None
) -> list[Prompt]:
    """`named` gives the column of a role. Raises UsageError. No message quotes a prompt."""
    with reading("prompt file", path, note) as lines:
        reader = _Reader(Columns(PROMPTS, named or {}))
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        rows = _records(lines, suffix, reader.columns, bool(named))
        prompts = reader.tally.read(rows, reader.prompts)
        for role in reader.columns.absent():
            raise ValueError(f"it has no column of the name that --column gives for {role}")
        reader.tally.check(len(prompts))
        if not prompts:
            raise ValueError(
                "it has no prompts, or no conversation in which gpt or assistant answers"
            )
    reader.tally.tell(note)
    if ignored := reader.columns.ignored():
        note(f"Columns of the prompt file that are ignored: {ignored}.")
    return prompts


class _Reader:
    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.tally = Tally()
        self._characters = 0  # Of histories, which repeat the text of the file.

    def prompts(self, line: int, values: Mapping[str, object]) -> Iterator[Prompt]:
        row = self.columns.pick(values)
        if "prompt" not in row and isinstance(turns := row.get("conversation"), list):
            return self._answered(turns)
        text, limit = row.get("prompt"), None
        is_input = isinstance(text, str) and text == values.get("input")
        if is_input and values.get("instruction") and "prompt" not in self.columns.named.values():
            text = f"{values['instruction']}\n\n{text}"  # As in Alpaca's files.
            self.columns.used["instruction"] = "prompt"
        if isinstance(text, list):
            text = "\n\n".join(filter(None, (_turn(message)[1] for message in text)))
        if not isinstance(text, str) or not text.strip():
            cause = "it has no text under prompt, text, messages or conversations"
            raise BadLine(line, f"{cause}. For another name, pass --column prompt=NAME")
        if "output" in row:
            try:
                limit = token_count(row["output"], "output length", line, MAX_TOKENS) or 1
            except BadLine as fault:  # The value may be a stray part of the prompt.
                raise BadLine(line, fault.cause) from None
        return iter([Prompt(_encodable(text.strip()), limit)])

    def _answered(self, turns: list[object]) -> Iterator[Prompt]:
        """One for each answer to a question, with all that came before it."""
        history: list[str] = []
        asked = answered = False
        for speaker, text in map(_turn, turns):
            if not (text := _encodable(text.strip())):
                continue
            if speaker in ANSWERERS and asked:
                prompt, answered = "\n\n".join(history), True
                self._characters += len(prompt)
                if self._characters > MAX_BYTES:
                    raise ValueError(
                        f"its histories come to over {MAX_BYTES:,} characters. Use a part of it"
                    )
                yield Prompt(prompt, min(MAX_TOKENS, _tokens_in(text)))
            asked = speaker not in (*ANSWERERS, "system")
            history.append(text)
        if not answered:
            self.tally.remark("Conversations with no answered turn, which are skipped")


def _encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, where a program cut a string."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _turn(message: object) -> tuple[str, str]:
    """The speaker and the text."""
    if not isinstance(message, dict):
        return "", ""
    fields = {plain(key): value for key, value in message.items()}
    content = fields.get("content", fields.get("value"))
    pieces = content if isinstance(content, list) else [content]
    parts = (piece.get("text") if isinstance(piece, dict) else piece for piece in pieces)
    speaker = fields.get("role", fields.get("from"))
    text = "\n\n".join(part for part in parts if isinstance(part, str))
    return plain(speaker) if isinstance(speaker, str) else "", text


def _records(lines: Iterator[Line], suffix: str, columns: Columns, named: bool) -> Iterator[Record]:
    head, lines = records.peek(lines)
    if not head:
        return iter(())
    is_table, first_line = suffix in TABLE_SUFFIXES, head[0]
    # A prompt may itself hold JSON or a header, so only its name lets a file start with a title.
    if suffix in JSON_SUFFIXES or (not is_table and records.is_json([first_line])):
        return records.json_records(lines, bare_column="prompt")
    names = records.header(first_line, max(records.SEPARATORS, key=first_line.count))
    names = [name for name in names if plain(name) != "id"]
    if not (is_table or named or 0 < len(columns.roles(names)) == len(names)):
        return records.text_records(lines, "prompt")
    rows = records.csv_records(lines, lambda names: "prompt" in dict(columns.roles(names)))
    if rows is None:
        raise ValueError(
            f"none of its first {HEADER_LINES} lines is a header with a prompt column. Pass "
            "--column prompt=NAME, or name the file .txt if each line is a prompt"
        )
    return rows
