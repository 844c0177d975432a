"""What the checks conclude."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    INFO = "info"
    WARNING = "warning"
    FAULT = "fault"


@dataclass(frozen=True)
class Check:
    """One fact about a worker or a host."""

    subject: str
    level: Level
    detail: str
    remedy: str | None = None


class Verdict(StrEnum):
    """About a pair of workers, from best to worst."""

    OK = "ok"
    PENDING = "pending"
    INCOMPATIBLE = "incompatible"  # By what the workers state, so routing never pairs them.
    UNJUDGED = "unjudged"
    FAILED = "failed"  # The handoff gives an error, or moves no KV.
    WRONG = "wrong"  # The handoff succeeds, and the answer is not the model's.

    @property
    def gravity(self) -> int:
        return list(Verdict).index(self)


@dataclass(frozen=True)
class Timing:
    whole_seconds: float
    split_seconds: float
    # By the decode worker's metrics, where it keeps them.
    transfer_seconds: float | None
    transfer_bytes: float | None


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    detail: str
    remedy: str | None = None
    distance: float | None = None
    tolerance: float | None = None
    timing: Timing | None = None
