"""Goodputs on disk, one line each, so that a long search resumes and can be shared out."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from pdrouter.errors import UsageError

VERSION = 1


@dataclass(frozen=True)
class Found:
    case: str
    contender: str  # A group of baselines, or one of pdrouter's set-ups.
    rate: float
    detail: str
    key: str  # Of all that the rate depends on. Under another key, it is only a guess.
    version: int = VERSION


Known = dict[tuple[str, str], Found]


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, key: str | None = None) -> Known:
        """The latest for each case and contender, of those with the key if one is given."""
        known = {}
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                found = Found(**json.loads(line))
            except (TypeError, ValueError):
                found = None
            if found is None or found.version != VERSION:
                raise UsageError(f"{self._path}, line {number}: not a ledger of version {VERSION}.")
            if key in (None, found.key):
                known[found.case, found.contender] = found
        return known

    def add(self, found: Found) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(asdict(found)) + "\n")
