"""From figures to advice: how wide a range is, and what may be said within it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from pdrouter.measure.results.schema import Basis, Point, ProfileRecord

Span = tuple[float, float]


class Verdict(Enum):
    GAIN = auto()
    LOSS = auto()
    NOT_SHOWN = auto()


class Doubt(NamedTuple):
    """Why no range can be trusted."""

    cause: str
    remedy: str


@dataclass(frozen=True)
class Grounds:
    """What the figures of a report rest on."""

    basis: Basis
    points: Sequence[Point]  # The valid runs behind the answer.
    repeats: int
    precision: float | None  # Of a search.
    profiles: Sequence[ProfileRecord]
    counted_the_old_way: bool = False
    broke_alone: bool = False

    @property
    def is_modelled(self) -> bool:
        return self.basis in (Basis.SIMULATED, Basis.EMULATED)

    @property
    def unsteady(self) -> int:
        return sum(point.steady is False for point in self.points)

    @property
    def errors(self) -> dict[str, float]:
        return {each.pool: each.p95_error for each in self.profiles if each.p95_error is not None}

    @property
    def lacks_errors(self) -> bool:
        return self.is_modelled and len(self.errors) < max(1, len(self.profiles))

    @property
    def doubt(self) -> Doubt | None:
        if self.counted_the_old_way:
            return Doubt("the runs were counted the old way", "Run it again.")
        if self.broke_alone:
            return Doubt("a pool failed when it ran alone", "Mend that, and run it again.")
        if self.unsteady:
            return Doubt("not every run was steady", "Give a longer workload or --duration.")
        if self.repeats < 2 and self.basis is not Basis.SIMULATED:
            return Doubt("one run does not show the spread", "Raise --repeats.")
        return None

    def in_words(self, low: str, high: str) -> str:
        return self.doubt.cause if self.doubt else f"range {low} to {high}"

    def span_of_speed(self, tokens_per_s: float) -> Span:
        return self._span(tokens_per_s, None, max(self.errors.values(), default=0.0))

    def span_of_ratio(self, ratio: float, repeats: Span | None, alone: Mapping[str, float]) -> Span:
        """Each pool's error moves the sum by that pool's share of it.

        Together, any one pool may be what holds the fleet back, so the worst case is taken.
        """
        total = sum(alone.values())
        moves = (
            [((p == limiting) - alone[p] / total) * self.errors.get(p, 0.0) for p in alone]
            for limiting in alone
        )
        low, high = self._span(ratio, repeats, max(math.hypot(*each) for each in moves))
        # Outwards to whole percents, so that the verdict is about the range that is shown.
        return math.floor(round(100 * low, 6)) / 100, math.ceil(round(100 * high, 6)) / 100

    def verdict(self, span: Span) -> Verdict:
        if self.doubt or span[0] <= 1 <= span[1]:
            return Verdict.NOT_SHOWN
        return Verdict.GAIN if span[0] > 1 else Verdict.LOSS

    def _span(self, value: float, repeats: Span | None, error: float) -> Span:
        """The sources of error are independent, so they add as squares."""
        margins = (value * error, value * (self.precision or 0.0))
        below, above = (math.hypot(end - value, *margins) for end in repeats or (value, value))
        return max(0.0, value - below), value + above
