"""What is the same in every run of a command, and the requests that a run at a rate sends."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdrouter.measure.client.sender import Options
from pdrouter.measure.results.mlperf_rules import queries_needed
from pdrouter.measure.results.schema import Cost, LatencyLimits
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.workloads import shaping
from pdrouter.workloads.request import Request


@dataclass(frozen=True)
class RunSettings:
    scenario: Scenario
    requests: Sequence[Request]
    limits: LatencyLimits = field(default_factory=LatencyLimits)
    # Of sending. With neither this nor `until_steady`, each request is sent once.
    seconds: float | None = None
    seed: int = 0
    strict: bool = False  # Whether MLPerf's rule too must call a run valid.
    precision: float = 0.05
    options: Options = field(default_factory=Options)
    cost: Cost = field(default_factory=Cost)
    until_steady: bool = False
    count_all: bool = False  # The ramp and the drain too.
    tenant_limits: Mapping[str, LatencyLimits] = field(default_factory=dict)

    @property
    def fewest_queries(self) -> int:
        return queries_needed(0) if self.strict else 1

    def replayed(
        self, rate: float | None, until: float | None, since: float = -math.inf
    ) -> Sequence[Request]:
        """The sessions that begin in that time, each with all of its turns."""
        requests = self.requests
        if rate is not None:
            requests = shaping.at_rate(requests, rate, until or 0.0)
        if until is None:
            return requests
        kept: list[Request] = []
        places: dict[int, int] = {}
        for index, request in enumerate(requests):
            if request.follows is None:
                if not since <= request.at < until:
                    continue
            elif request.follows in places:
                request = replace(request, follows=places[request.follows])
            else:
                continue
            places[index] = len(kept)
            kept.append(request)
        return kept

    def queries(self, times: Iterator[float]) -> Iterator[Request]:
        """The requests in laps. None waits for another, and no two laps share a prefix."""
        for lap in itertools.count():
            ids: dict[int, int] = {}
            for request, at in zip(self.requests, times, strict=False):
                blocks = tuple(ids.setdefault(b, (lap << 32) + len(ids)) for b in request.blocks)
                yield replace(request, at=at, blocks=blocks, follows=None)
