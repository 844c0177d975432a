"""The two things that a scenario runs on: an endpoint, and the simulator."""

import asyncio
import contextlib
import itertools
import re
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from pdrouter.host.facts import processor_ticks
from pdrouter.measure.client import mlperf
from pdrouter.measure.client.endpoint import Client, Endpoint, is_loopback
from pdrouter.measure.client.loops import closed_loop, open_loop
from pdrouter.measure.client.sender import Outcome
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.trial import RunSettings
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import Request, Stop

WARM_UP_CONCURRENCY = 32
BUSY_SHARE = 0.9


@dataclass(frozen=True)
class Live:
    runner: asyncio.Runner
    client: Client
    logs: Path

    def scenario(
        self, settings: RunSettings, rate: float | None, step: str, stop: Stop | None
    ) -> Outcome:
        options = replace(settings.options, label=step)
        if settings.scenario is Scenario.REPLAY:
            return self._watched(open_loop(self.client, settings.replayed(rate), options, stop))
        plan = mlperf.LoadGenSettings(len(settings.requests), seed=settings.seed % 2**32)
        if settings.scenario is not Scenario.OFFLINE:
            plan = replace(
                plan,
                queries=settings.fewest_queries,
                rate=rate,
                seconds=settings.seconds or 0.0,
                ttft_ms=settings.limits.ttft_ms,
                tpot_ms=settings.limits.tpot_ms,
            )
        name = re.sub(r"[^\w.]+", "-", step).strip(".-")[:200]
        # LoadGen would replace the logs of an earlier run.
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
        folder = self.logs / next(each for each in names if not (self.logs / each).exists())
        return self._watched(
            mlperf.run(self.client, settings.requests, options, plan, folder, stop)
        )

    def users(
        self, settings: RunSettings, concurrency: int, seconds: float | None, step: str
    ) -> Outcome:
        options = replace(settings.options, label=step)
        return self._watched(
            closed_loop(self.client, settings.requests, options, concurrency, seconds)
        )

    def warm_up(self, settings: RunSettings, count: int) -> None:
        if count:
            some = replace(settings, requests=settings.requests[:count])
            self.users(some, WARM_UP_CONCURRENCY, None, "warm-up")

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
        yield Live(runner, client, logs)


@dataclass(frozen=True)
class Simulated:
    """Draws its own Poisson arrivals, since LoadGen knows no virtual clock."""

    setup: Setup

    def scenario(
        self, settings: RunSettings, rate: float | None, step: str, stop: Stop | None
    ) -> Outcome:
        rng = Random(settings.seed)
        requests: Sequence[Request]
        if settings.scenario is Scenario.REPLAY:
            requests = settings.replayed(rate)
        elif rate is None:
            requests = _as_queries(settings.requests, [0.0] * len(settings.requests))
        else:
            times = [0.0]
            while times[-1] < (settings.seconds or 0.0):
                times.append(times[-1] + rng.expovariate(rate))
            requests = _as_queries(settings.requests, times)
        return Outcome(simulate(replace(self.setup, seed=settings.seed), requests, stop=stop))

    def users(
        self, settings: RunSettings, concurrency: int, seconds: float | None, step: str
    ) -> Outcome:
        return Outcome(simulate(self.setup, settings.requests, concurrency))


def _as_queries(samples: Sequence[Request], times: Sequence[float]) -> list[Request]:
    """None waits for another, and a lap shares no prefix with an earlier one."""
    ids: dict[tuple[int, int], int] = {}
    laps = ((lap, sample) for lap in itertools.count() for sample in samples)
    return [
        Request(
            at,
            sample.input_tokens,
            sample.output_tokens,
            tuple(ids.setdefault((lap, block), len(ids)) for block in sample.blocks),
            priority=sample.priority,
            block_tokens=sample.block_tokens,
        )
        for at, (lap, sample) in zip(times, laps, strict=False)
    ]
