"""The admin API's drains, in a file that outlives the gateway."""

import logging
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec

from pdrouter.errors import UsageError
from pdrouter.files.state import state_folder
from pdrouter.files.write import write_whole
from pdrouter.gateway.fleet.edits import Edit, Edits

log = logging.getLogger(__name__)


class _Saved(msgspec.Struct):
    version: Literal[1]
    workers: Edits  # Drains that have ended are here too, to outrank a replica's older file.


def drains_file(host: str, port: int, environment: Mapping[str, str]) -> Path:
    """Named for the machine too, since machines often share a home folder."""
    return state_folder(environment) / f"drains-{socket.gethostname()}-{host}-{port}.json"


class SavedDrains:
    """A file that cannot be read or written costs only the drains that it would have kept."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.edits: Edits = {}
        try:
            self.edits = msgspec.json.decode(path.read_bytes(), type=_Saved).workers
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            log.warning("no drain is restored from %s: %s", path, error)

    def save(self, edits: Edits) -> None:
        drains = {url: Edit(it.version, draining=it.draining or None) for url, it in edits.items()}
        if drains != self.edits and (self.edits or any(it.draining for it in drains.values())):
            try:
                text = msgspec.json.encode(_Saved(1, drains)).decode()
                write_whole(self._path, text, overwrite=True)
                self.edits = drains
            except UsageError as error:
                log.warning("drains will not outlive this gateway: %s Set XDG_STATE_HOME.", error)
