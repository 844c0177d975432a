"""A batch's output, which is also all of its state: a request is done if its line is there."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pdrouter.batch.input_file import ID_PREFIX, Request
from pdrouter.errors import UsageError
from pdrouter.files.write import check_target

LINE_START = f'{{"id":"{ID_PREFIX}'.encode()
OTHERWISE = "write somewhere else, or pass --overwrite to start afresh"


class Result(NamedTuple):
    """As in OpenAI's format: the HTTP response, or else why there was none."""

    response: dict[str, object] | None = None
    error: dict[str, str] | None = None

    @property
    def succeeded(self) -> bool:
        return self.response is not None and self.response["status_code"] == 200


class Output:
    def __init__(self, file: BinaryIO, answered: set[str]) -> None:
        self.answered = answered  # By earlier runs.
        self._descriptor = file.fileno()

    def append(self, request: Request, result: Result) -> None:
        """Raises OSError, and then leaves no part of the line."""
        row = {"id": request.id, "custom_id": request.custom_id, **result._asdict()}
        rest = memoryview(json.dumps(row, separators=(",", ":")).encode() + b"\n")
        size = os.lseek(self._descriptor, 0, os.SEEK_END)
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        finally:
            if rest:
                os.ftruncate(self._descriptor, size)


@contextmanager
def opened(path: Path, requests: Mapping[str, Request], overwrite: bool) -> Iterator[Output]:
    """Locked, and with only its sound answers left in it. An OSError becomes a UsageError."""
    check_target(path, overwrite=True)
    try:
        with ExitStack() as files:
            target = path.resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            file = files.enter_context(_locked(target))
            kept = {} if overwrite else _answers(file, requests, path)
            size = sum(length for _, length in kept.values())
            if any(start + length > size for start, length in kept.values()):
                draft = target.with_name(f".{target.name}.draft")
                files.callback(draft.unlink, missing_ok=True)
                old, file = file, files.enter_context(_locked(draft))
                shutil.copymode(target, draft)
                _copy(old, file, kept)
                draft.replace(target)
            file.truncate(size)
            yield Output(file, set(kept))
            os.fsync(file.fileno())
    except OSError as error:
        remedy = "The answers so far are kept, and the same command goes on from them"
        raise UsageError(f"cannot write {path}: {error.strerror}. {remedy}.") from None


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The run that held the lock may have put another file in this one's place.
            ours = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except BlockingIOError:
            ours = False
        if not ours:
            raise UsageError(f"another run is writing {path}. Wait for it, or stop it.")
        yield file


def _answers(
    file: BinaryIO, requests: Mapping[str, Request], path: Path
) -> dict[str, tuple[int, int]]:
    """The start and length of each successful request's line, by its `custom_id`."""
    kept: dict[str, tuple[int, int]] = {}
    end = file.seek(0)
    for number, line in enumerate(file, 1):
        end += len(line)
        try:
            row = json.loads(line)
            asked, custom_id, response = row["id"], row["custom_id"], row["response"]
            request, succeeded = requests.get(custom_id), Result(response).succeeded
        except (ValueError, RecursionError, LookupError, TypeError):
            if _is_debris(line):
                continue
            cause = f"line {number} of {path} is not a batch's output"
            raise UsageError(f"{cause}. Check --out, {OTHERWISE}.") from None
        if succeeded and (request is None or request.id != asked):
            change = "is not in the input" if request is None else "has changed since"
            raise UsageError(
                f"line {number} of {path} answers the request {custom_id!r:.100}, which {change}. "
                f"Remove that line, {OTHERWISE}."
            )
        if succeeded and line.endswith(b"\n"):
            kept.setdefault(custom_id, (end - len(line), len(line)))
    return kept


def _is_debris(line: bytes) -> bool:
    """What a kill leaves of a line, or the zeros that a power cut leaves in place of some."""
    start = line[: len(LINE_START)]
    if not line.strip() or not start.strip(b"\0"):
        return True
    return start[:1] == b"{" and LINE_START.startswith(start.partition(b"\0")[0])


def _copy(source: BinaryIO, sink: BinaryIO, lines: Mapping[str, tuple[int, int]]) -> None:
    sink.truncate(0)
    for start, length in lines.values():
        source.seek(start)
        sink.write(source.read(length))
    sink.flush()
    os.fsync(sink.fileno())
