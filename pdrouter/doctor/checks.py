"""What the doctor says of a host or a worker."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    """From best to worst."""

    OK = "ok"
    INFO = "info"
    WARNING = "warning"
    UNCHECKED = "unchecked"  # Traffic needs it, and nothing shows whether it works.
    FAULT = "fault"


@dataclass(frozen=True)
class Check:
    """One fact about a worker or a host."""

    subject: str
    level: Level
    detail: str
    remedy: str | None = None
