"""Writes a command's files: whole or not at all, and never over another's unless told to."""

import os
import secrets
import shutil
from pathlib import Path

from pdrouter.errors import UsageError


def check_target(path: Path, overwrite: bool) -> None:
    """Raises the UsageError that `write_whole` would. Call it before a long run."""
    nearest = next(each for each in path.absolute().parents if os.path.lexists(each))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write {path}: {nearest} is not a folder that can be written to.")
    if os.path.lexists(path):
        if not os.path.isfile(path):
            raise UsageError(f"cannot write {path}: it exists, and is not a plain file.")
        if not overwrite:
            raise UsageError(f"{path} exists. Write somewhere else, or pass --overwrite.")


def write_whole(path: Path, text: str, overwrite: bool = False) -> None:
    """A reader finds the old file or the new one, even after a crash. Raises UsageError."""
    check_target(path, overwrite)
    target = path.resolve()
    draft = target.with_name(f".pdrouter-{secrets.token_hex(8)}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if not overwrite:
                target.touch(exist_ok=False)  # Fails if another command has taken the name since.
            elif target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
