"""What a probe concludes about a pair of workers."""

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    """From best to worst. KV crosses only a pair that is OK."""

    OK = "ok"
    PENDING = "pending"
    INCOMPATIBLE = "incompatible"  # By what the workers state, so routing never pairs them.
    UNJUDGED = "unjudged"
    FAILED = "failed"  # The handoff gives an error, or moves no KV.
    WRONG = "wrong"  # The handoff succeeds, and the answer is not the model's.

    @property
    def severity(self) -> int:
        return _SEVERITIES[self]


_SEVERITIES = {verdict: place for place, verdict in enumerate(Verdict)}


@dataclass(frozen=True)
class ProbeTimes:
    whole_seconds: float | None  # None if no worker serves whole.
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
    timing: ProbeTimes | None = None

    def __str__(self) -> str:
        return f"{self.detail}. {self.remedy}" if self.remedy else self.detail
