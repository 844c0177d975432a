"""Where a gateway keeps what must outlast it."""

from collections.abc import Mapping
from pathlib import Path


def state_folder(environment: Mapping[str, str]) -> Path:
    state = environment.get("XDG_STATE_HOME") or Path(environment.get("HOME", "/"), ".local/state")
    return Path(state, "pdrouter")
