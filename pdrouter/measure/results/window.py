"""The part of a run that counts, between its ramp and its drain, and whether it was steady."""

import math
from collections.abc import Sequence
from statistics import fmean, linear_regression, pvariance
from typing import NamedTuple

from pdrouter.workloads.percentiles import percentile
from pdrouter.workloads.request import UNFINISHED, Request, Timing

RAMP_SHARE = 0.2  # Of the time for which load was sent.
LIFETIME_RANK = 0.9
# Latency that grows by this share of the time that passes means as much load over capacity.
STEADY_GROWTH = 0.02
RUNAWAY_RISE = 0.2  # A batch that is only filling slows its answers by less.
FEWEST_ENDS = 4
BATCHES = 8
FEWEST_IN_A_BATCH = 3
STANDARD_ERRORS = 3


class Trend(NamedTuple):
    """Of the answers that ended in a window."""

    growth: float = 0.0  # Seconds gained for each second that passed.
    rise: float = 0.0  # Of the later half's mean over the earlier's.


class Window(NamedTuple):
    start: float
    end: float
    sending: float  # Seconds for which the load was on.
    lifetime: float  # How long load takes to build: most answers, or sessions, are younger.
    waiting: Trend = Trend()  # For the first token.
    latency: Trend = Trend()
    is_whole: bool = False  # The run was too short to leave anything out.
    times_all: bool = False  # Whether the latencies of requests outside it count too.
    load_rose: bool = False  # As a trace's does towards its peak. Latency then rises on any fleet.

    @property
    def steady(self) -> bool:
        filled = not self.is_whole and self.lifetime <= RAMP_SHARE * self.sending
        return filled and max(self.waiting.growth, self.latency.growth) <= STEADY_GROWTH

    @property
    def overloaded(self) -> bool:
        """Whether a queue grew. An engine with room in its batch queues there, as slower tokens."""
        slowing = self.latency.growth > STEADY_GROWTH and self.latency.rise > RUNAWAY_RISE
        return slowing or self.waiting.growth > STEADY_GROWTH

    def timed(self, timings: Sequence[Timing]) -> Sequence[Timing]:
        """The requests whose latencies count. One that ends in the drain does, or none would
        that is very late."""
        if self.is_whole or self.times_all:
            return timings
        return [timing for timing in timings if self.start <= timing.due <= self.end]


def under_load(
    timings: Sequence[Timing], sent: Sequence[Request] = (), once: bool = False
) -> Window:
    """Of a rate or a concurrency. It reads nothing that happened after the last session began,
    so it is the same before the drain as after it.

    `sent` tells the sessions, where there are any. A workload that is played `once` loses only
    the ramp that it needs, and no latency.
    """
    born = [timing.due for timing in timings]
    begun = born
    if sent:
        begun = [at for at, request in zip(born, sent, strict=True) if request.follows is None]
        for index, request in enumerate(sent):
            if request.follows is not None:
                born[index] = born[request.follows]
    first, end = min(born, default=0.0), max(begun, default=0.0)
    ages = [_end_by(t, end) - at for t, at in zip(timings, born, strict=True) if t.due <= end]
    lifetime = percentile(sorted(ages), LIFETIME_RANK) if ages else 0.0
    start = first + min(RAMP_SHARE * (end - first), lifetime if once else math.inf)
    ended = [t for t in timings if t.error != UNFINISHED and start < t.ended <= end]
    if len(ended) < FEWEST_ENDS:
        return Window(*_span(timings), end - first, lifetime, is_whole=True)
    done = sorted(
        (timing for timing in ended if not (timing.error or timing.flex)), key=lambda t: t.ended
    )
    # At one length for all, since the spread of lengths would hide a trend.
    tokens = fmean(timing.output_tokens for timing in done) if done else 0.0
    ends = [timing.ended for timing in done]
    waits = [timing.ttft or 0.0 for timing in done]
    latencies = [wait + tokens * (t.tpot or 0.0) for wait, t in zip(waits, done, strict=True)]
    trends = _trend(ends, waits), _trend(ends, latencies)
    load_rose = once and _comes_faster(begun, start, end)
    return Window(start, end, end - first, lifetime, *trends, times_all=once, load_rose=load_rose)


def under_backlog(timings: Sequence[Timing]) -> Window:
    """Of requests that came all at once. The load is on until the last of them has begun.

    They fill the fleet at once. To leave out a ramp would give too much weight to the end, where
    a worker that was given too much works alone.
    """
    first, last = _span(timings)
    begun = [(t.first_token, t.ended) for t in timings if t.first_token is not None]
    end = max((at for at, _ in begun), default=first)
    ages = sorted(min(ended, end) - at for at, ended in begun)
    lifetime = percentile(ages, LIFETIME_RANK) if ages else 0.0
    if sum(ended <= end for _, ended in begun) < max(FEWEST_ENDS, len(begun) / 2):
        return Window(first, last, end - first, lifetime, is_whole=True)
    return Window(first, end, end - first, lifetime, times_all=True)


def whole(timings: Sequence[Timing]) -> Window:
    first, last = _span(timings)
    return Window(first, last, last - first, 0.0, is_whole=True)


def delivered(timings: Sequence[Timing], window: Window, paced: bool) -> tuple[float, float]:
    """The complete answers and their tokens, each by the share of it that came in the window.

    Where users set the pace, their answers come in waves, so each is spread over its wait too.
    """
    start, end = window.start, window.end
    answers = tokens = 0.0
    for timing in timings:
        first, last = timing.due if paced else timing.first_token, timing.ended
        if timing.error or first is None or last < start or first > end:
            continue
        inside = (min(last, end) - max(first, start)) / (last - first) if last > first else 1.0
        answers += inside
        tokens += timing.output_tokens * inside
    return answers, tokens


def _span(timings: Sequence[Timing]) -> tuple[float, float]:
    first = min((timing.due for timing in timings), default=0.0)
    return first, max([first, *(timing.ended for timing in timings)])


def _end_by(timing: Timing, end: float) -> float:
    return end if timing.error == UNFINISHED else min(timing.ended, end)


def _comes_faster(arrivals: Sequence[float], start: float, end: float) -> bool:
    """Whether the later half has more of them than chance would explain."""
    is_later = [at > (start + end) / 2 for at in arrivals if at >= start]
    return 2 * sum(is_later) - len(is_later) > STANDARD_ERRORS * math.sqrt(len(is_later))


def _trend(times: Sequence[float], values: Sequence[float]) -> Trend:
    """A line through the means of a few batches, since neighbours wait alike and are no
    independent samples. None is found where chance would explain its slope."""
    size = len(times) // BATCHES
    if size < FEWEST_IN_A_BATCH:
        return Trend()
    starts = range(len(times) % BATCHES, len(times), size)
    xs, ys = ([fmean(each[at : at + size]) for at in starts] for each in (times, values))
    if xs[0] == xs[-1]:
        return Trend()
    slope, intercept = linear_regression(xs, ys)
    scatter = sum((y - intercept - slope * x) ** 2 for x, y in zip(xs, ys, strict=True))
    error = math.sqrt(scatter / (BATCHES - 2) / (BATCHES * pvariance(xs)))
    if slope <= STANDARD_ERRORS * error:
        return Trend()
    before, after = fmean(ys[: BATCHES // 2]), fmean(ys[BATCHES // 2 :])
    return Trend(slope, after / before - 1 if before > 0 else math.inf)
