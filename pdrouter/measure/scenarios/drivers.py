"""The two things that a scenario runs on: an endpoint, and the simulator."""

import asyncio
import bisect
import contextlib
import itertools
import math
import re
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from statistics import fmean

from pdrouter.hardware.profile import StepLoad
from pdrouter.host.facts import processor_ticks
from pdrouter.measure.client import mlperf
from pdrouter.measure.client.endpoint import Client, Endpoint, is_loopback
from pdrouter.measure.client.loops import closed_loop, open_loop
from pdrouter.measure.client.sender import Outcome
from pdrouter.measure.results.stats import summarize
from pdrouter.measure.results.window import LIFETIME_RANK, RAMP_SHARE, under_backlog, under_load
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.watch import MARGIN, Lengths, Watch
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads import shaping
from pdrouter.workloads.percentiles import percentile
from pdrouter.workloads.request import MAX_REQUESTS, UNFINISHED, Request, Timing

FEW_USERS = 32  # For a warm-up, and for a first guess.
BUSY_SHARE = 0.9
USUAL_LOAD = 0.9  # Of capacity, at the goodput.
SWEEP_SECONDS = 30.0
REQUESTS_A_USER = 10  # As in published closed-loop runs.
LIVE_LENGTHS = Lengths(60.0, 100, 1200.0, MAX_REQUESTS // 2, step=2.0)


@dataclass
class Live:
    """LoadGen fixes its schedule at the start, so a run that was too short is made again."""

    runner: asyncio.Runner
    client: Client
    logs: Path
    lengths: Lengths

    def scenario(
        self, settings: RunSettings, rate: float | None, step: str, watch: Watch
    ) -> Outcome:
        if settings.scenario is Scenario.OFFLINE:
            return _offline(
                lambda n: self._loadgen(settings, mlperf.LoadGenSettings(n), step, watch),
                len(settings.requests),
                watch,
            )
        while True:
            outcome = self._at_rate(settings, rate, step, watch)
            window = under_load(outcome.timings, outcome.sent)
            if not watch.seconds or (times := watch.lengthening(window, len(outcome.timings))) == 1:
                return outcome
            watch.plan(watch.seconds * times, anew=True)
            # The next rate of a search would need as long.
            self.lengths = self.lengths._replace(least_seconds=watch.seconds)

    def users(self, settings: RunSettings, users: int, step: str, watch: Watch) -> Outcome:
        seconds = SWEEP_SECONDS if settings.until_steady else settings.seconds

        def lengthening(timings: Sequence[Timing]) -> float:
            return watch.lengthening(under_load(timings), len(timings))

        options = replace(settings.options, label=step)
        return self._watched(
            closed_loop(self.client, settings.requests, options, users, seconds, lengthening)
        )

    def guess_rate(self, settings: RunSettings, step: str) -> float:
        return summarize(self._few(settings, 2 * FEW_USERS, step).timings).requests_per_s or 1.0

    def warm_up(self, settings: RunSettings, count: int) -> None:
        if count:
            self._few(settings, count, "warm-up")

    def _few(self, settings: RunSettings, count: int, step: str) -> Outcome:
        options = replace(settings.options, label=step)
        return self._watched(
            closed_loop(self.client, settings.requests[:count], options, FEW_USERS)
        )

    def _at_rate(
        self, settings: RunSettings, rate: float | None, step: str, watch: Watch
    ) -> Outcome:
        if settings.scenario is Scenario.REPLAY:
            sent = settings.replayed(rate, watch.seconds)
            options = replace(settings.options, label=step)
            outcome = self._watched(open_loop(self.client, sent, options, watch.stop))
            return replace(outcome, sent=sent)
        limits, seconds = settings.limits, watch.seconds or 0.0
        plan = mlperf.LoadGenSettings(
            settings.fewest_queries, rate, seconds, limits.ttft_ms, limits.tpot_ms
        )
        return self._loadgen(settings, plan, step, watch)

    def _loadgen(
        self, settings: RunSettings, plan: mlperf.LoadGenSettings, step: str, watch: Watch
    ) -> Outcome:
        name = re.sub(r"[^\w.]+", "-", step).strip(".-")[:200]
        # LoadGen would replace the logs of an earlier run.
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
        folder = self.logs / next(each for each in names if not (self.logs / each).exists())
        plan = replace(plan, seed=settings.seed % 2**32)
        options = replace(settings.options, label=step)
        return self._watched(
            mlperf.run(self.client, settings.requests, options, plan, folder, watch.stop)
        )

    def _watched(self, run: Coroutine[None, None, Outcome]) -> Outcome:
        idle_before, total_before = processor_ticks()
        outcome = self.runner.run(run)
        idle, total = processor_ticks()
        self.runner.run(self.client.check_model())
        busy = idle - idle_before < (1 - BUSY_SHARE) * (total - total_before)
        if outcome.emulated and is_loopback(self.client.url) and busy:
            outcome.warnings.append(
                "This machine's cores were full, so emulated workers may have fallen behind "
                "their profiles."
            )
        return outcome


@contextlib.contextmanager
def live(runner: asyncio.Runner, endpoint: Endpoint, logs: Path) -> Iterator[Live]:
    async def create() -> Client:
        return Client(endpoint)

    with contextlib.closing(runner.run(create())) as client:
        runner.run(client.learn())
        yield Live(runner, client, logs, LIVE_LENGTHS)


@dataclass(frozen=True)
class Simulated:
    """Draws its own Poisson arrivals, since LoadGen knows no virtual clock."""

    setup: Setup
    least_requests: int = 4000  # So that a run's worst hundredth is more than a few.
    most_requests: int = 200_000

    @property
    def lengths(self) -> Lengths:
        return Lengths(30.0, self.least_requests, 4 * 3600.0, self.most_requests, 1.5, 15.0)

    def scenario(
        self, settings: RunSettings, rate: float | None, step: str, watch: Watch
    ) -> Outcome:
        setup = replace(self.setup, seed=settings.seed)
        if settings.scenario is Scenario.OFFLINE:
            at_once = itertools.repeat(0.0)
            return _offline(
                lambda n: Outcome(
                    simulate(setup, list(itertools.islice(settings.queries(at_once), n)))
                ),
                self._backlog(settings.requests)
                if settings.until_steady
                else len(settings.requests),
                watch,
            )
        return _OpenLoop(settings, rate, watch).play(setup)

    def _backlog(self, requests: Sequence[Request]) -> int:
        """What is likely to be steady, so that it is simulated once."""
        prompt, answer = _mean_lengths(requests)
        seats = sum(_seats(machine, prompt + answer / 2) for machine in self.setup.machines)
        long = percentile(sorted(request.output_tokens for request in requests), LIFETIME_RANK)
        wanted = min(round(MARGIN * seats * long / answer / RAMP_SHARE), self.most_requests)
        return max(len(requests), self.least_requests, wanted)

    def users(self, settings: RunSettings, users: int, step: str, watch: Watch) -> Outcome:
        count = len(settings.requests)
        if settings.until_steady:
            sessions = sum(request.follows is None for request in settings.requests)
            count = min(max(count, REQUESTS_A_USER * users * count // sessions), MAX_REQUESTS)
        # At one request a second, a time is a count. A closed loop ignores the times.
        planned = float(count)

        def more(timings: Sequence[Timing]) -> Sequence[Request]:
            nonlocal planned
            sent = [timing for timing in timings if timing.due < math.inf]
            since = planned
            planned = min(planned * watch.lengthening(under_load(sent), len(sent)), MAX_REQUESTS)
            return settings.replayed(1.0, planned, since) if planned > since else ()

        first = settings.replayed(1.0, planned)
        return Outcome(simulate(replace(self.setup, seed=settings.seed), first, users, more=more))

    def guess_rate(self, settings: RunSettings, step: str = "") -> float:
        prompt, answer = _mean_lengths(settings.requests)
        tpot = (settings.limits.tpot_ms or math.inf) / 1000
        return sum(_rough_rate(machine, prompt, answer, tpot) for machine in self.setup.machines)


def _mean_lengths(requests: Sequence[Request]) -> tuple[int, float]:
    prompt = round(fmean(request.input_tokens for request in requests))
    return prompt, max(1.0, fmean(request.output_tokens for request in requests))


def _seats(machine: Machine, context: float) -> int:
    return min(machine.max_running, int(machine.profile.kv_tokens / context))


def _rough_rate(machine: Machine, prompt: int, answer: float, tpot: float) -> float:
    """Served whole, in the largest batch that fits in memory and keeps to the TPOT."""
    profile, context = machine.profile, round(prompt + answer / 2)
    prefill = profile.step_seconds(StepLoad(prompt, 0, prompt, prompt * prompt // 2))
    prefill -= profile.step_seconds(StepLoad(0, 1, 1, 1))  # It shares a step with the batch.

    def seconds(batch: int) -> float:
        step = profile.step_seconds(StepLoad(0, batch, batch * context, batch * context))
        return max(1e-3, prefill + answer * step / batch)

    larger = range(2, _seats(machine, context) + 1)
    batch = 1 + bisect.bisect(larger, tpot * answer, key=lambda size: size * seconds(size))
    return USUAL_LOAD / seconds(batch)


class _OpenLoop:
    """One simulation, which is given more requests for as long as the watch wants them."""

    def __init__(self, settings: RunSettings, rate: float | None, watch: Watch) -> None:
        self._settings, self._rate, self._watch = settings, rate, watch
        self._sent: list[Request] = []
        self._until = -math.inf  # How far they reach.
        self._awaited: set[int] | None = None  # Once sending is over, those that still count.
        rng = Random(settings.seed)
        gaps = (rng.expovariate(1.0) / (rate or 1.0) for _ in itertools.count())
        self._queries = settings.queries(itertools.accumulate(gaps, initial=0.0))

    def play(self, setup: Setup) -> Outcome:
        first = self._stretch()
        more = self._more if self._watch.seconds else None
        return Outcome(simulate(setup, first, stop=self._stop, more=more), sent=self._sent)

    def _stretch(self) -> Sequence[Request]:
        settings, until, before = self._settings, self._watch.seconds, len(self._sent)
        since, self._until = self._until, until or 0.0
        if settings.scenario is Scenario.REPLAY:
            stretch = settings.replayed(self._rate, until, since)
            self._sent += shaping.numbered_from(stretch, before)
            return stretch
        for query in self._queries:  # As in LoadGen, the first one past the time is the last.
            self._sent.append(query)
            if query.at >= (until or 0.0) and len(self._sent) >= settings.fewest_queries:
                break
        return self._sent[before:]

    def _more(self, timings: Sequence[Timing]) -> Sequence[Request]:
        watch = self._watch
        if self._settings.until_steady and watch.seconds == self._until:
            times = watch.lengthening(under_load(timings, self._sent), len(timings))
            if times > 1:
                watch.plan(self._until * times)
        if (watch.seconds or 0.0) > self._until and (stretch := self._stretch()):
            return stretch
        watch.close()
        if not self._settings.count_all:
            sent = ((index, t) for index, t in enumerate(timings) if t.due < math.inf)
            self._awaited = {index for index, timing in sent if timing.error == UNFINISHED}
        return ()

    def _stop(self, index: int, timing: Timing) -> bool:
        if self._awaited is not None:
            self._awaited.discard(index)
        return self._watch.stop(index, timing) or self._awaited == set()


def _offline(run: Callable[[int], Outcome], count: int, watch: Watch) -> Outcome:
    """A backlog cannot be added to, so one that was too short is made again, longer."""
    outcome = run(count)
    while not _has_failures(outcome):
        if (times := watch.lengthening(under_backlog(outcome.timings), count)) == 1:
            break
        count = math.ceil(count * times)
        if _has_failures(longer := run(count)):
            outcome.warnings.append(f"A backlog of {count:,} was also tried, and some failed.")
            break
        outcome = longer
    return outcome


def _has_failures(outcome: Outcome) -> bool:
    return summarize(outcome.timings).valid is False
