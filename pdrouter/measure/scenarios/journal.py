"""Keeps each finished step of a long command, so that the same command can carry on."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec

from pdrouter.errors import UsageError
from pdrouter.files.text import read_verbatim
from pdrouter.files.write import write_whole

FORMAT_VERSION = 3
OLD_COUNTING = "its runs were counted the old way, with their ramp and their drain"
UNSAVED = "Its progress could not be saved."
MAX_BYTES = 64 << 20

T = TypeVar("T")

log = logging.getLogger(__name__)


class _Header(msgspec.Struct):
    version: int = FORMAT_VERSION
    facts: dict[str, dict[str, str]] = {}  # What each endpoint told when its steps ran.
    files: list[str] = []  # Digests of what the command has written beside the journal.


class _Step(msgspec.Struct):
    step: str
    value: msgspec.Raw


class Journal:
    """Without a path, it keeps nothing. `restart` forgets the steps, but not the files."""

    def __init__(self, path: Path | None = None, restart: bool = False) -> None:
        self._path = path
        self._header = _Header()
        self._steps: dict[str, msgspec.Raw] = {}
        self.notes: list[str] = []  # For the result.
        if path is not None and os.path.lexists(path):
            self._read(path, restart)
        if self._steps:
            self.notes.append("It was interrupted and resumed, so some runs are older than others.")
            log.info("resuming from %s; --restart discards it", path)

    def once(self, step: str, kind: type[T], work: Callable[[], T]) -> T:
        if step in self._steps:
            try:
                return msgspec.json.decode(self._steps[step], type=kind)
            except ValueError:
                raise UsageError(f"{self._path} is damaged. Pass --restart.") from None
        value = work()
        self._steps[step] = msgspec.Raw(msgspec.json.encode(value))
        self._save()
        return value

    def check_same(self, subject: str, facts: Mapping[str, str]) -> None:
        """Raises UsageError if a fact is not what it was, since figures must not be mixed."""
        known = self._header.facts.setdefault(subject, {})
        for name, now in facts.items():
            if (before := known.setdefault(name, now)) != now:
                raise UsageError(
                    f"{subject} has changed since its earlier runs: its {name} was {before!r}, "
                    f"and is {now!r}. Put it back, or start again with --restart."
                )

    def will_write(self, texts: Iterable[str]) -> None:
        self._header.files += [hashlib.sha256(text.encode()).hexdigest() for text in texts]
        self._save()

    def wrote(self, path: Path) -> bool:
        """Whether the file is one that this command wrote, perhaps before an interruption."""
        if not (self._header.files and os.path.isfile(path) and os.access(path, os.R_OK)):
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() in self._header.files

    def discard(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _read(self, path: Path, restart: bool) -> None:
        try:
            first, _, rest = read_verbatim(path, MAX_BYTES).partition("\n")
            header = msgspec.json.decode(first, type=_Header)
            self._header = _Header(files=header.files) if restart else header
            if header.version != FORMAT_VERSION:
                raise ValueError(OLD_COUNTING if is_old(path) else "a later pdrouter wrote it")
            if not restart:
                steps = msgspec.json.Decoder(_Step).decode_lines(rest)
                self._steps = {each.step: each.value for each in steps}
        except (OSError, ValueError, RecursionError) as error:
            if not restart:
                reason = error.strerror if isinstance(error, OSError) else error
                raise UsageError(f"cannot resume from {path}: {reason}. Pass --restart.") from None

    def _save(self) -> None:
        if self._path is not None:
            lines = [self._header, *(_Step(*each) for each in self._steps.items())]
            text = msgspec.json.Encoder().encode_lines(lines).decode()
            try:
                write_whole(self._path, text, overwrite=True)
            except UsageError as error:  # What has been measured is still to be reported.
                if UNSAVED not in self.notes:
                    log.warning("%s", error)
                    self.notes.append(UNSAVED)


def is_old(path: Path) -> bool:
    """Whether it holds runs that a result of today's format cannot take."""
    try:
        first = read_verbatim(path, MAX_BYTES).partition("\n")[0]
        return msgspec.json.decode(first, type=_Header).version < FORMAT_VERSION
    except (OSError, ValueError, RecursionError):
        return False
