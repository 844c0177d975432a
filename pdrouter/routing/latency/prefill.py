"""The prompts that a worker has yet to compute, and how fast it computes them.

Engines take prompts in order of arrival. So the time between two of them ending is the second
one's, whatever its wait. Work is counted in units: one for each token, more for a token that
attends to a long context, and some for being a step at all.
"""

from math import inf
from typing import Final

from pdrouter.routing.latency.fleet_stats import FleetStats
from pdrouter.routing.prefix.approximate import PrefixHash
from pdrouter.routing.types import Leg

STEP_UNITS: Final = 64.0
FIRST_BEND: Final = 1 / 40_000  # Attention about doubles a token's cost at such a context.
MEMORY_SECONDS: Final = 4.0  # Of work.
KEPT_PER_PROMPT: Final = 0.98
BEND_GAIN: Final = 0.3
MAX_BEND: Final = 1e-3
SLOW_SAMPLE_WEIGHT: Final = 0.25
WAIT_WEIGHT: Final = 0.2
LONG_PROMPT: Final = 16_000  # Tokens to compute. It spans steps, so others blur its time little.
SAME_STEP_SECONDS: Final = 0.005
MIN_STEPS_TO_TIME: Final = 4.0
SPAN_SECONDS: Final = 0.3
DISPROVED: Final = 1.1  # Times the bound. Less may be noise.
MISJUDGED_SHARE: Final = 0.25
JITTER_SECONDS: Final = 0.5  # A prompt's first moments may have gone on the way to the engine.


class Prompt:
    def __init__(
        self,
        tokens: int,
        cached: int,
        prefix: PrefixHash,
        units: float,
        heard: bool,
        opens_line: bool,
    ) -> None:
        self.tokens = tokens
        self.cached = cached
        self.prefix = prefix  # The longest that was sent to this worker before it.
        self.units = units
        self.opens_line = opens_line
        self.heard = heard  # Whether its end will be.


class Prompts:
    def __init__(self, stats: FleetStats) -> None:
        self.line: dict[Leg, Prompt] = {}
        self.sharing: dict[PrefixHash, int] = {}  # How many in line build on each prefix.
        self.timed = False
        self.unit_seconds = stats.unit_seconds
        self.last_timed = inf  # The same, before any `decay`.
        self.bend = FIRST_BEND
        self.unseen_wait = 0.0  # Behind other gateways' prompts.
        self.since = 0.0  # When the first in line began, or the last one ended.
        self._stats = stats
        self._timings = 0
        self._units = 0.0
        self._passed_over = False
        self._seconds_seen = 0.0
        self._units_seen = 0.0
        self._span_seconds = self._span_units = self._last_seconds = 0.0

    def units(self, tokens: int, cached: int) -> float:
        return STEP_UNITS + (tokens - cached) * (1 + self.bend * (tokens + cached) / 2)

    def seconds(self, tokens: int, cached: int) -> float:
        """Expected of a new prompt, once it has begun. One timing may have been of a warm-up."""
        unit_seconds = self.unit_seconds if self._timings > 1 else self._stats.unit_seconds
        return self.units(tokens, cached) * unit_seconds

    def backlog(self, now: float) -> float:
        """Seconds until the line is empty. Overdue work is taken to need as long again."""
        if not self.line:
            return 0.0
        work, spent = self._units * self.unit_seconds, now - self.since
        if self._stats.gateways > 1:  # It may not have begun.
            return max(work, spent - self.unseen_wait)
        rest = work - next(iter(self.line.values())).units * self.unit_seconds
        if self._stats.ttft == inf:  # Nothing closes an overdue line, so its length must count.
            return work if spent < JITTER_SECONDS else rest + abs(work - rest - spent)
        # Those behind the first may share its step, but nothing shows that they have begun.
        unproven = rest / 2
        if spent > work:
            return unproven + spent - work
        return work - spent if work - spent > unproven else unproven

    def add(
        self, leg: Leg, tokens: int, cached: int, prefix: PrefixHash, heard: bool, now: float
    ) -> None:
        if not self.timed:
            self.unit_seconds = self._stats.unit_seconds
        if not self.line:
            self.since, self._units = now, 0.0
        units = self.units(tokens, cached)
        self.line[leg] = Prompt(tokens, cached, prefix, units, heard, opens_line=not self.line)
        self._units += units
        self.sharing[prefix] = self.sharing.get(prefix, 0) + 1

    def drop(self, leg: Leg) -> None:
        prompt = self.line.pop(leg, None)
        if prompt is not None:
            self._units -= prompt.units
            if left := self.sharing.pop(prompt.prefix) - 1:
                self.sharing[prompt.prefix] = left

    def end(self, leg: Leg, cached: int | None, step_seconds: float, now: float) -> None:
        """`step_seconds` is that of the answers on the worker, if there are any."""
        prompt = self.line.get(leg)
        if prompt is None:
            return
        self.drop(leg)
        seconds, self.since = now - self.since, now
        self._bound_speed(prompt, cached, seconds)
        # Prompts that end in one step share its time, so none of them counts unless the first did.
        if self._passed_over and seconds < SAME_STEP_SECONDS and not prompt.opens_line:
            return
        self._passed_over = True
        if cached is None and prompt.cached > prompt.tokens / 2:
            return  # Its time says more of the cache than of the speed.
        # The two counts of tokens differ a little even when the cache was as expected.
        if cached is None or abs(cached - prompt.cached) <= MISJUDGED_SHARE * prompt.tokens:
            cached, units = prompt.cached, prompt.units
        else:
            cached = min(cached, prompt.tokens)
            units = self.units(prompt.tokens, cached)
        if self._stats.gateways > 1:
            if prompt.opens_line and not step_seconds:
                self._learn_with_replicas(units, seconds)
        # Beside answers, a short prompt's time is mostly that of their step.
        elif prompt.units * self.unit_seconds >= MIN_STEPS_TO_TIME * step_seconds or (
            not self._stats.longest_timed
        ):
            self._learn(prompt.tokens - cached, units, max(seconds - step_seconds, seconds / 4))

    def _bound_speed(self, prompt: Prompt, cached: int | None, seconds: float) -> None:
        """Prompts took at most the time in which they ended, whatever else it held. That corrects a
        speed which took in a request's fixed delay, where each prompt is too short to time."""
        if seconds >= SAME_STEP_SECONDS:
            if self._span_seconds >= SPAN_SECONDS:
                if self._span_units * self.unit_seconds > DISPROVED * self._span_seconds:
                    self._seconds_seen, self._units_seen = self._span_seconds, self._span_units
                    self._set_speed(self._span_seconds / self._span_units, prompt.units)
                # This prompt may have begun in the step that ended the one before it.
                self._span_seconds = 0.0 if prompt.opens_line else self._last_seconds
                self._span_units = 0.0
            self._last_seconds = seconds
        self._span_seconds += seconds
        if max(prompt.cached, cached or 0) <= MISJUDGED_SHARE * prompt.tokens:
            self._span_units += prompt.units

    def _learn(self, tokens: int, units: float, seconds: float) -> None:
        if self.timed and tokens > LONG_PROMPT:
            surprise = min(2.0, seconds / (units * self.unit_seconds)) - 1
            attention = 1 - tokens / units
            self.bend = min(MAX_BEND, self.bend * (1 + BEND_GAIN * attention * surprise))
        kept = KEPT_PER_PROMPT * MEMORY_SECONDS / (MEMORY_SECONDS + seconds)
        self._seconds_seen = self._seconds_seen * kept + seconds
        self._units_seen = self._units_seen * kept + units
        self.unseen_wait = 0.0
        self._set_speed(self._seconds_seen / self._units_seen, units)

    def _learn_with_replicas(self, units: float, seconds: float) -> None:
        """Other gateways' prompts come in between, unseen. They can only add to a time, so the
        quicker times tell the speed, and the rest is a wait."""
        own = units * self.unit_seconds
        surprise = min(1.0, seconds / own - 1)
        weight = own / (own + MEMORY_SECONDS / 2) * (SLOW_SAMPLE_WEIGHT if surprise > 0 else 1.0)
        unit_seconds = (
            self.unit_seconds * (1 + weight * surprise) if self.timed else seconds / units
        )
        self._set_speed(unit_seconds, units)
        self._seconds_seen = self._units_seen = 0.0
        wait = max(0.0, seconds - units * self.unit_seconds)
        self.unseen_wait += (wait - self.unseen_wait) * WAIT_WEIGHT

    def _set_speed(self, unit_seconds: float, units: float) -> None:
        self.timed, self.unit_seconds = True, unit_seconds + 1e-12  # A coarse clock can give 0.
        self._timings += 1
        self.last_timed, self._passed_over = self.unit_seconds, False
        if not self._stats.longest_timed:
            self._stats.unit_seconds = self.unit_seconds
        if units > self._stats.longest_timed:
            self._stats.longest_timed = units

    def take_unheard(self, now: float) -> Leg | None:
        """The first in line, if it should have ended by now and nothing will say so."""
        for leg, prompt in self.line.items():
            ends = self.since + prompt.units * self.unit_seconds
            if prompt.heard or ends > now:
                break
            self.drop(leg)
            self.since = ends
            return leg
        return None

    def decay(self, share: float) -> None:
        """Move a stale belief towards the fleet's best, so that the worker is tried again."""
        self.unit_seconds += (self._stats.unit_seconds - self.unit_seconds) * share
        self.unseen_wait *= 1 - share
        self._seconds_seen *= 1 - share
        self._units_seen *= 1 - share
