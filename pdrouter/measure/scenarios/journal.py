"""Keeps each finished step of a long command, so that the same command can carry on."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from pdrouter.errors import UsageError

FORMAT_VERSION = 1

T = TypeVar("T")

log = logging.getLogger(__name__)


class _Line(msgspec.Struct):
    version: int
    step: str
    value: msgspec.Raw


class Journal:
    """Without a path, it keeps nothing."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._steps: dict[str, msgspec.Raw] = {}
        self.notes: list[str] = []  # For the result.
        try:
            lines = path.read_bytes().splitlines() if path and path.exists() else []
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}.") from None
        for line in lines:
            try:
                entry = msgspec.json.decode(line, type=_Line)
            except ValueError:
                continue  # Cut short by the interruption. That step runs again.
            if entry.version == FORMAT_VERSION:
                self._steps[entry.step] = entry.value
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
        self._steps[step] = raw = msgspec.Raw(msgspec.json.encode(value))
        if self._path is not None:
            try:
                with self._path.open("ab") as file:
                    # The newline comes first, to end a line that was cut short.
                    file.write(b"\n" + msgspec.json.encode(_Line(FORMAT_VERSION, step, raw)))
            except OSError as error:
                raise UsageError(f"cannot write {self._path}: {error.strerror}.") from None
        return value

    def discard(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)
