"""Distributions of lengths: log-normal, or the quantiles of a public data set."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from statistics import NormalDist

import msgspec

from pdrouter.workloads.request import MAX_TOKENS

QUANTILES_FILE = Path(__file__).with_name("quantiles.json")  # From bench/workload_fit.py.
# Where a quantile is kept. A long tail holds much of a mean, so they are closer there.
SHARES = (
    *(0.0, 0.001, 0.01),
    *(step / 40 for step in range(1, 40)),
    *(0.9825, 0.99, 0.993, 0.996, 0.998, 0.999, 0.9997, 0.9999, 1.0),
)


@dataclass(frozen=True)
class LogNormal:
    """Capped, with this mean after the cap."""

    mean: float
    spread: float = 0.0  # The standard deviation of the logarithm. At 0, all are the mean.
    cap: int = MAX_TOKENS

    def with_mean(self, mean: int | None) -> "LogNormal":
        if mean is None:
            return self
        return replace(self, mean=mean, cap=min(MAX_TOKENS, round(self.cap * mean / self.mean)))

    def draws(self, rng: Random) -> Iterator[int]:
        if not self.spread or self.mean >= self.cap:
            return itertools.repeat(round(self.mean))
        centre = self._centre()
        lengths = (rng.lognormvariate(centre, self.spread) for _ in itertools.count())
        return (max(1, min(self.cap, round(length))) for length in lengths)

    def _centre(self) -> float:
        below, spread = NormalDist().cdf, self.spread
        low = math.log(self.mean) - spread**2 / 2
        high = low + 10
        for _ in range(40):
            centre = (low + high) / 2
            edge = (math.log(self.cap) - centre) / spread
            uncapped = math.exp(centre + spread**2 / 2) * below(edge - spread)
            too_short = uncapped + self.cap * below(-edge) < self.mean
            low, high = (centre, high) if too_short else (low, centre)
        return low


@dataclass(frozen=True)
class Quantiles:
    """A value at each of SHARES, and straight lines between them."""

    points: Sequence[float]

    @property
    def mean(self) -> float:
        steps = itertools.pairwise(zip(SHARES, self.points, strict=True))
        return sum((end - start) * (low + high) / 2 for (start, low), (end, high) in steps)

    @property
    def median(self) -> float:
        return self.points[SHARES.index(0.5)]

    @property
    def cap(self) -> int:
        return round(self.points[-1])

    def with_mean(self, mean: float | None) -> "Quantiles":
        factor = 1.0 if mean is None else mean / self.mean
        return Quantiles([min(MAX_TOKENS, point * factor) for point in self.points])

    def draw(self, rng: Random) -> float:
        above = bisect_right(SHARES, share := rng.random())
        part = (share - SHARES[above - 1]) / (SHARES[above] - SHARES[above - 1])
        return self.points[above - 1] + part * (self.points[above] - self.points[above - 1])

    def draws(self, rng: Random) -> Iterator[int]:
        return (max(1, round(self.draw(rng))) for _ in itertools.count())


Lengths = LogNormal | Quantiles


class DataSet(msgspec.Struct):
    credit: str
    quantiles: dict[str, list[float]]


def read_quantiles() -> dict[str, Quantiles]:
    data_sets = msgspec.json.decode(QUANTILES_FILE.read_bytes(), type=list[DataSet])
    return {name: Quantiles(each) for data in data_sets for name, each in data.quantiles.items()}
