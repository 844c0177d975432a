"""Appends to a recording's files, and deletes the oldest. A thread does it, as a disk can block."""

import logging
import os
import re
import secrets
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from queue import SimpleQueue

OURS = re.compile(r"pdrouter-\d{8}T\d{6}Z-[0-9a-f]{8}\.jsonl")
MAX_UNWRITTEN_BYTES = 16 * 1024 * 1024
CHECKS_PER_FOLDER = 256  # As a process fills it. Each may pass its limit by one such share.

log = logging.getLogger(__name__)


def new_name() -> str:
    return f"pdrouter-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}.jsonl"


class TraceFiles:
    """Each count is changed by one thread only."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.written = 0  # Lines.
        self._refused = self._failed = 0
        self._taken = 0  # Files that went while they were in use.
        self._given_bytes = self._done_bytes = 0
        self._folder = folder
        self._max_bytes = max_bytes
        self._name, self._path = "", folder
        self._next_check = 0
        self._is_failing = self._is_behind = False
        self._batches: SimpleQueue[tuple[str, bytearray] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._keep_writing, name="record", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._refused + self._failed

    @property
    def gaps(self) -> int:
        """Rises whenever the next lines cannot count on those before them."""
        return self.dropped + self._taken

    def append(self, name: str, lines: bytearray) -> None:
        was_behind = self._is_behind
        self._is_behind = self._given_bytes - self._done_bytes > MAX_UNWRITTEN_BYTES
        if not self._is_behind:
            self._given_bytes += len(lines)
            self._batches.put((name, lines))
            return
        self._refused += lines.count(b"\n")
        if not was_behind:
            log.warning("requests are not recorded: %s is too slow", self._folder)

    def close(self, seconds: float) -> None:
        self._batches.put(None)
        self._thread.join(seconds)

    def _keep_writing(self) -> None:
        for name, lines in iter(self._batches.get, None):
            try:
                self._write(name, lines)
            except OSError as error:
                self._failed += lines.count(b"\n")
                if not self._is_failing:
                    log.warning("requests are not recorded: %s: %s", self._folder, error.strerror)
                self._is_failing = True
            else:
                self.written += lines.count(b"\n")
                if self._is_failing:
                    log.info("requests are recorded again")
                self._is_failing = False
            self._done_bytes += len(lines)

    def _write(self, name: str, lines: bytearray) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)  # It may have been deleted, to make room.
        if self._done_bytes + len(lines) > self._next_check:
            self._next_check = self._done_bytes + self._max_bytes // CHECKS_PER_FOLDER
            self._trim(self._max_bytes - len(lines))
        if name != self._name:
            self._name, self._path = name, self._folder / name
        elif not self._path.exists():  # Under its old name, the rest would replace the moved part.
            self._path = self._folder / new_name()
            self._taken += 1
        with open(self._path, "ab", buffering=0) as file:
            whole, rest = file.tell(), memoryview(lines)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(whole)  # Half a line would spoil the next one too.
                raise

    def _trim(self, room: int) -> None:
        """Other processes may be doing the same."""
        files = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if OURS.fullmatch(entry.name):
                        files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        for _, size, path in sorted(files, reverse=True):
            if (room := room - size) < 0:
                Path(path).unlink(missing_ok=True)
