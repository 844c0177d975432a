"""Where traffic is recorded, and the key that its ids are made with."""

import errno
import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from pdrouter.config.access import check_key
from pdrouter.config.settings import BadSetting, Recording, Settings
from pdrouter.errors import UsageError
from pdrouter.files.state import state_folder

MIN_KEY_CHARACTERS = 16
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_recording(recording: Recording) -> None:
    check_key(recording.key, "record", "key")
    if recording.key is not None and len(recording.key) < MIN_KEY_CHARACTERS:
        raise BadSetting(
            ("record", "key"),
            f"the recording's key needs {MIN_KEY_CHARACTERS} characters, or it could be guessed",
        )


def prepare(settings: Settings) -> tuple[Path, bytes] | None:
    """The folder and the key, if anything is to be recorded. Raises UsageError."""
    if not settings.record.dir:
        return None
    folder = _folder(settings.record.dir)
    return folder, _key(settings, folder)


def _folder(folder: str) -> Path:
    """A full disk must not keep a gateway from starting."""
    path = Path(os.path.expanduser(folder)).absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        if error.errno not in DISK_FULL:
            cause = "it is not a folder" if error.errno == errno.EEXIST else error.strerror
            raise UsageError(f"cannot record in {folder}: {cause}.") from None
    except ValueError:
        raise UsageError(f"cannot record in {folder!r}: it is not a path.") from None
    return path


def _key(settings: Settings, folder: Path) -> bytes:
    """From the one given, a secret that the replicas share, or this user's."""
    link = settings.replicas.tls if settings.replicas else None
    try:
        if settings.record.key is not None:
            secret = settings.record.key.encode()
        elif link and (private := link.key_file or link.cert_file):
            secret = Path(private).read_bytes()
        else:
            secret = _own_secret(folder)
    except OSError as error:
        raise UsageError(
            f"cannot keep the recording's key in {error.filename or 'its file'}: {error.strerror}. "
            "Give one in PDROUTER_RECORD_KEY."
        ) from None
    return hashlib.blake2b(secret, person=b"pdrouter record").digest()


def _own_secret(folder: Path) -> bytes:
    """It is kept apart from the recording, which people copy and pass on."""
    path = state_folder(os.environ) / "record.key"
    if path.resolve().is_relative_to(folder.resolve()):
        raise UsageError(f"{folder} would hold the recording's own key. Name a folder below it.")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Only its owner reads it.
            draft.write(secrets.token_hex())
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):  # Another gateway came first.
                os.link(draft.name, path)
    if len(secret := path.read_bytes().strip()) < MIN_KEY_CHARACTERS:
        raise UsageError(f"{path} is too short to be the recording's key. Delete it for a new one.")
    return secret
