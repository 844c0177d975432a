"""How long a run goes on: until it is steady, or until it can no longer be valid."""

import math
from typing import NamedTuple

from pdrouter.measure.results.mlperf_rules import LATE_SHARE
from pdrouter.measure.results.stats import misses
from pdrouter.measure.results.window import RAMP_SHARE, Window
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.workloads.request import Timing

HOPELESS_GROWTH = 0.1  # A wait that grows this fast will not level off.
MARGIN = 1.1
RAMP_ALLOWANCE = 10  # Times the misses that are allowed: half of a ramp, which is no cold start.


class Lengths(NamedTuple):
    """The bounds of a run that goes on until it is steady."""

    least_seconds: float
    least_requests: int
    most_seconds: float
    most_requests: int
    step: float  # It is lengthened by this factor, at least.
    # For a router that starts cold in each run: no run fails with a ramp that is shorter.
    learning_seconds: float = 0.0

    def first(self, settings: RunSettings, rate: float) -> float:
        requests = max(self.least_requests, settings.fewest_queries)
        wanted = max(self.least_seconds, requests / rate)
        seconds = min(wanted, self.most_seconds, self.most_requests / rate)
        if settings.scenario is Scenario.REPLAY:  # A whole lap is counted, wherever its peak is.
            return max(seconds, len(settings.requests) / rate / (1 - RAMP_SHARE))
        return seconds

    def lengthening(self, window: Window, requests: int) -> float:
        """How many times as long the run has to be. 1 if it is to end."""
        if window.steady or window.waiting.growth > HOPELESS_GROWTH:
            return 1.0
        filled = window.lifetime / (RAMP_SHARE * window.sending) if window.sending else 0.0
        seconds = max(window.sending, window.end - window.start, 1e-9)
        room = min(self.most_seconds / seconds, self.most_requests / max(1, requests))
        return min(room, max(self.step, MARGIN * filled)) if room > MARGIN else 1.0


class Watch:
    """Over one run. A driver asks it when to stop, and whether to send for longer."""

    def __init__(
        self, settings: RunSettings, lengths: Lengths, rate: float | None, gives_up: bool
    ) -> None:
        self.seconds = settings.seconds  # Of sending, as now planned.
        self.gave_up = False
        self._settings = settings
        self._lengths = lengths
        self._rate = rate
        self._gives_up = gives_up
        self._is_open = settings.until_steady  # Whether it may still be lengthened.
        self._missed: list[Timing] = []
        self._counts_from = 0.0
        self._allowed = math.inf  # Misses of each limit.
        self._late_ttft = self._late_tpot = 0
        self.plan(lengths.first(settings, rate) if rate and settings.until_steady else self.seconds)

    def plan(self, seconds: float | None, anew: bool = False) -> None:
        """`anew` is for a run that starts again, in place of one that goes on."""
        self.seconds = seconds
        if not self._gives_up:
            return
        settings = self._settings
        ramp = RAMP_SHARE if seconds and not settings.count_all else 0.0
        if settings.scenario is Scenario.REPLAY:
            sent = settings.replayed(self._rate, seconds)
            self._counts_from = ramp * max((r.at for r in sent if r.follows is None), default=0.0)
            most: float = sum(r.follows is not None or r.at >= self._counts_from for r in sent)
        elif self._rate:
            self._counts_from = ramp * (seconds or 0.0)
            most = (1 - ramp) * max(self._rate * (seconds or 0.0), settings.fewest_queries)
            most += 4 * math.sqrt(most)  # The number of Poisson arrivals varies.
        else:
            return
        self._allowed = LATE_SHARE * most
        self._late_ttft = self._late_tpot = 0
        if anew:
            self._missed.clear()
        for timing in self._missed:
            self._count(timing)

    def stop(self, index: int, timing: Timing) -> bool:
        """Sees each request as it ends. True once too many have missed for the run to be valid."""
        if self._allowed < math.inf and any(misses(timing, self._settings.limits)):
            self._missed.append(timing)
            self._count(timing)
            late = max(self._late_ttft, self._late_tpot, len(self._missed) / RAMP_ALLOWANCE)
            if late > self._allowed:
                self._end_or_lengthen()
        return self.gave_up

    def _count(self, timing: Timing) -> None:
        if self._counts_from <= timing.due <= (self.seconds or math.inf):
            ttft, tpot = misses(timing, self._settings.limits)
            self._late_ttft += ttft
            self._late_tpot += tpot

    def _end_or_lengthen(self) -> None:
        lengths = self._lengths
        fair = min(lengths.learning_seconds / RAMP_SHARE, lengths.most_requests / (self._rate or 1))
        if self._is_open and (self.seconds or 0.0) < fair:
            self.plan(fair)
        else:
            self.gave_up = True

    def close(self) -> None:
        """Nothing more will be sent."""
        self._is_open = False

    def lengthening(self, window: Window, requests: int) -> float:
        goes_on = self._is_open and not self.gave_up
        return self._lengths.lengthening(window, requests) if goes_on else 1.0
