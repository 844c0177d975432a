"""Sizes simulated pools by `pdrouter_pool_workers_wanted`, as Kubernetes' autoscaler would.

Load comes in three stages: low, high and low again. The last third of each is judged, and set
beside the smallest fixed fleet that holds that stage's load.
"""

import argparse
import math
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from random import Random

from msgspec import structs

from bench.harness.command import table
from pdrouter.config.routing import build_dispatcher, slo_of
from pdrouter.config.settings import Settings, Targets
from pdrouter.hardware.files import load_profile
from pdrouter.measure.results.mlperf_rules import LATE_SHARE
from pdrouter.measure.results.stats import meets
from pdrouter.measure.scenarios.simulation import limits_of
from pdrouter.routing import events as m
from pdrouter.routing.types import Intent, Leg, Role, WorkerSpec
from pdrouter.routing.wanted import SAMPLE_SECONDS, Sizer
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request, Timing
from pdrouter.workloads.shaping import cut_to_context, numbered_from

# The HorizontalPodAutoscaler's defaults.
SYNC_SECONDS = 15.0
TOLERANCE = 0.1
SCALE_DOWN_SECONDS = 300.0
LEAST_STEP_UP = 4  # Or as many again as there are.
START_SECONDS = 120.0  # Of a pod.
MAX_PODS = 32  # That a pool ever starts.
JUDGED_SHARE = 1 / 3


@dataclass(frozen=True)
class Case:
    pools: dict[Role, str]  # Their profiles.
    workload: str
    rates: tuple[float, float]  # Low and high.
    targets: Targets
    max_running: int = Machine.max_running
    flex: float = 0.0  # Background requests a second, beside the load.
    input_tokens: int | None = None


DENSE, EXPERTS = "h200:llama-3.1-70b:2", "h200:gpt-oss-120b:1"
SPLIT, WHOLE = {Role.PREFILL: DENSE, Role.DECODE: DENSE}, {Role.BOTH: DENSE}
CASES = {
    "split": Case(SPLIT, "chat", (6, 30), Targets(2.0, 0.03)),
    "whole": Case(WHOLE, "chat", (4, 20), Targets(2.0, 0.05)),
    "experts": Case(dict.fromkeys(SPLIT, EXPERTS), "gpt-oss-120b", (1.5, 8), Targets(3.0, 0.015)),
    "agents": Case(WHOLE, "agentic", (0.5, 2.5), Targets(3.0, 0.05, 0.2), input_tokens=600),
    "capped-batch": Case(SPLIT, "chat", (6, 30), Targets(2.0, 0.08), max_running=32),
    "background": Case(WHOLE, "chat", (3, 12), Targets(2.0, 0.05), flex=8),
}


@dataclass
class Deployment:
    asked: deque[int]  # The sizes that were lately worked out.
    spare: list[WorkerSpec] = field(default_factory=list)
    pods: list[tuple[WorkerSpec, float]] = field(default_factory=list)  # With when each is ready.


class Autoscaled:
    """The real dispatcher, which is told of a worker only while its pod is ready."""

    def __init__(
        self,
        targets: Targets,
        start_seconds: float = START_SECONDS,
        scale_down_seconds: float = SCALE_DOWN_SECONDS,
    ) -> None:
        self.sizes: list[tuple[float, tuple[int, ...]]] = []  # By time.
        self._dispatcher = build_dispatcher(Settings(targets=targets), Random(0), 0.0)
        self._sizer, self._slo, self._start_seconds = Sizer(0.0), slo_of(targets), start_seconds
        self._remembered = round(scale_down_seconds / SYNC_SECONDS)
        self._pools: dict[Role, Deployment] = {}
        self._sampled = self._synced = 0.0

    @property
    def watched(self) -> Sequence[Leg]:
        return self._dispatcher.watched

    def handle(self, event: m.Event, now: float) -> list[m.Action]:
        if isinstance(event, m.WorkerListed):
            pool = self._pools.setdefault(
                event.spec.role, Deployment(deque(maxlen=self._remembered))
            )
            if pool.pods:
                pool.spare.append(event.spec)
                return []
            pool.pods.append((event.spec, now))
        actions = self._dispatcher.handle(event, now)
        if isinstance(event, m.Tick) and now >= self._sampled + SAMPLE_SECONDS:
            self._sampled = now
            for change in self._step(now):
                actions = actions + self._dispatcher.handle(change, now)
        return actions

    def _step(self, now: float) -> list[m.Event]:
        workers = self._dispatcher.workers
        pools = {role.value: [w for w in workers.values() if w.spec.role is role] for role in Role}
        self._sizer.sample(pools, self._dispatcher.backlog, self._slo, now)
        changes: list[m.Event] = []
        if now >= self._synced + SYNC_SECONDS:
            self._synced = now
            for role, pool in self._pools.items():
                changes += self._scale(pool, self._sizer.wanted.get(role, 0.0), now)
            self.sizes.append((now, tuple(len(pool.pods) for pool in self._pools.values())))
        pods = (pod for pool in self._pools.values() for pod in pool.pods)
        return changes + [
            m.WorkerListed(s) for s, at in pods if at <= now and s.name not in workers
        ]

    def _scale(self, pool: Deployment, wanted: float, now: float) -> list[m.Event]:
        size = len(pool.pods)
        asked = size if abs(wanted / size - 1) <= TOLERANCE else max(1, math.ceil(wanted))
        pool.asked.append(asked)
        while pool.spare and len(pool.pods) < min(asked, size + max(size, LEAST_STEP_UP)):
            pool.pods.append((pool.spare.pop(), now + self._start_seconds))
        gone = [spec for spec, _ in pool.pods[max(pool.asked) :]]
        del pool.pods[max(pool.asked) :]
        pool.spare[:0] = gone
        return [m.IntentChanged(spec.name, Intent.LEAVE) for spec in gone]


def setup_of(case: Case, sizes: Sequence[int]) -> Setup:
    machines = [
        Machine(f"{role}-{number}", profile, role, max_running=case.max_running)
        for (role, name), size in zip(case.pools.items(), sizes, strict=True)
        for profile in [load_profile(name)]
        for number in range(size)
    ]
    return Setup(machines, targets=case.targets)


def load_of(case: Case, rates: Sequence[float], seconds: float) -> list[Request]:
    requests: list[Request] = []
    for stage, rate in enumerate(rates):
        drawn = generate(case.workload, round(rate * seconds), rate, stage, case.input_tokens)
        if case.flex:
            background = generate("chat", round(case.flex * seconds), case.flex, stage)
            drawn += [structs.replace(request, flex=True) for request in background]
        for request in numbered_from(drawn, len(requests)):
            at = request.at + stage * seconds * (request.follows is None)
            blocks = tuple(block + (stage << 40) for block in request.blocks)
            requests.append(structs.replace(request, at=at, blocks=blocks))
    longest = setup_of(case, [1] * len(case.pools)).machines[0].longest_tokens
    return cut_to_context(requests, longest)


def play(setup: Setup, requests: Sequence[Request], until: float) -> list[Timing]:
    """Of the requests that are not background work. Those that have not ended by then are late."""
    timings = simulate(setup, requests, stop=lambda _, timing: timing.ended > until)
    return [t for t, request in zip(timings, requests, strict=True) if not request.flex]


def in_target(case: Case, timings: Sequence[Timing], end: float, seconds: float) -> float:
    limits = limits_of(case.targets)
    judged = [meets(t, limits) for t in timings if end - JUDGED_SHARE * seconds <= t.due < end]
    return sum(judged) / len(judged)


def smallest(case: Case, rate: float, sizes: Sequence[int], seconds: float) -> list[int]:
    """Takes workers away for as long as a fixed fleet holds the load."""
    requests, best = load_of(replace(case, flex=0), [rate], seconds), list(sizes)
    for pool in range(len(best)):
        while best[pool] > 1:
            fewer = [size - (place == pool) for place, size in enumerate(best)]
            timings = play(setup_of(case, fewer), requests, seconds + START_SECONDS)
            if in_target(case, timings, seconds, seconds) < 1 - LATE_SHARE:
                break
            best = fewer
    return best


def run(name: str, seconds: float, compares: bool) -> tuple[list[tuple[object, ...]], bool]:
    case = CASES[name]
    rates, router = (*case.rates, case.rates[0]), Autoscaled(case.targets)
    setup = replace(setup_of(case, [MAX_PODS] * len(case.pools)), router=lambda _: router)
    timings = play(setup, load_of(case, rates, seconds), len(rates) * seconds + START_SECONDS)
    rows: list[tuple[object, ...]] = []
    held, fewest = True, dict[float, list[int]]()
    for stage, rate in enumerate(rates, 1):
        end = stage * seconds
        judged = [sizes for at, sizes in router.sizes if end - JUDGED_SHARE * seconds <= at < end]
        spans = [sorted({min(pool), max(pool)}) for pool in zip(*judged, strict=True)]
        share = in_target(case, timings, end, seconds)
        held &= share >= 1 - LATE_SHARE
        if compares and rate not in fewest:
            fewest[rate] = smallest(case, rate, judged[-1], seconds / 2)
        sizes = " + ".join(" to ".join(map(str, span)) for span in spans)
        least = " + ".join(map(str, fewest.get(rate, ())))
        rows.append((name, f"{rate:g}", sizes, f"{share:.1%}", least))
    return rows, held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", action="append", choices=list(CASES), help="repeatable; default: all")
    add("--seconds", type=float, default=1500.0, help="of each stage; default: %(default)s")
    add("--no-fixed", action="store_true", help="do not look for the smallest fixed fleets")
    args = parser.parse_args()
    results = [run(name, args.seconds, not args.no_fixed) for name in args.only or CASES]
    titles = ("Case", "Requests/s", "Workers", "In target", "Smallest fixed fleet")
    print("Simulated.", *table([titles, *(row for rows, _ in results for row in rows)]), sep="\n")
    sys.exit(0 if all(held for _, held in results) else 1)


if __name__ == "__main__":
    main()
