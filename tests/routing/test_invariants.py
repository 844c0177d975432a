"""What the default policy must do on any traffic, over drawn fleets, loads, targets and faults.

Each is judged from outside, by what the dispatcher does and by the workers' true speeds.
`INVARIANT_SEEDS=100` tries more cases.
"""

import os
from collections import Counter, defaultdict
from dataclasses import replace
from math import inf
from random import Random
from statistics import fmean

import pytest
from msgspec import structs

from bench.peer_rules.peer_rules import prefill_seconds
from bench.routing.draws import Bounds, draw, mean_latency, ttft_limit, without
from pdrouter.config.routing import build_dispatcher
from pdrouter.config.settings import Limits, Settings, Targets
from pdrouter.routing import events as m
from pdrouter.routing.types import TICK_SECONDS, Mode, Phase, Role
from pdrouter.simulate.run import simulate
from pdrouter.workloads.request import UNFINISHED

seeded = pytest.mark.parametrize("seed", range(int(os.environ.get("INVARIANT_SEEDS", "5"))))

UNSHARED = ("chat", "fixed", "gpt-oss-120b", "llama-2-70b")  # No cache is worth a wait.
SMALL = Bounds(loads=(0.3, 0.9), requests=300, seconds=(30.0, 200.0))
POINTS = 0.05  # Of requests in time, by which two runs of so few requests differ by chance.


class Run:
    """Plays a case, standing between the simulator and the dispatcher to take notes."""

    def __init__(self, case, model_of_job=None, model_of_worker=None):
        setup = case.setup
        settings = Settings(placement=setup.placement, targets=setup.targets, limits=setup.limits)
        self.case, self.dispatcher = case, build_dispatcher(settings, Random(0), 0.0)
        self.model_of_job, self.model_of_worker = model_of_job, model_of_worker
        self.started, self.refused_when_idle, self.legs = {}, [], []
        self.flagged = set()
        self.idle = defaultdict(list)  # Each worker's spans with no leg, running or reserved.
        self._idle_since = {machine.name: 0.0 for machine in setup.machines}
        self._places = {}  # Each running job's workers.
        self._load = Counter()
        self.timings = simulate(replace(setup, router=lambda _: self), case.requests)
        for name, since in self._idle_since.items():
            self.idle[name].append((since, inf))
        assert UNFINISHED not in {timing.error for timing in self.timings}, case.words

    @property
    def watched(self):
        return self.dispatcher.watched

    def handle(self, event, now):
        if isinstance(event, m.Arrived) and self.model_of_job:
            event = m.Arrived(structs.replace(event.job, model=self.model_of_job(event.job.id)))
        elif isinstance(event, m.WorkerReport) and self.model_of_worker:
            event = structs.replace(event, models=frozenset({self.model_of_worker(event.worker)}))
        elif isinstance(event, m.Prefilled):
            self._place(event.leg.job, self._places[event.leg.job] - {event.leg.worker}, now)
        elif isinstance(event, (m.Finished, m.Failed)):
            self._place(event.leg.job, set(), now)
        elif isinstance(event, m.Tick):
            self.flagged |= self.dispatcher.out_of_reach
        actions = self.dispatcher.handle(event, now)
        for action in actions:
            if isinstance(action, m.StartLeg):
                self.started.setdefault(action.leg.job, now)
                self.legs.append((now, action.leg))
                self._place(action.leg.job, {action.leg.worker, action.placement.decode}, now)
            elif isinstance(action, m.Refuse):
                assert action.error is None
                if not self._load.total():
                    self.refused_when_idle.append((now, action.job))
        return actions

    def _place(self, job, workers, now):
        before, self._places[job] = self._places.get(job, set()), workers
        for name in workers - before:
            if not self._load[name]:
                self.idle[name].append((self._idle_since.pop(name), now))
            self._load[name] += 1
        for name in before - workers:
            self._load[name] -= 1
            if not self._load[name]:
                self._idle_since[name] = now

    def legs_on(self, name, since, until=inf):
        return sum(since <= at < until and leg.worker == name for at, leg in self.legs)


def draw_where(seed, suits, bounds=SMALL, out_of_reach=False):
    cases = (draw((seed, attempt), out_of_reach, bounds) for attempt in range(200))
    return next(filter(suits, cases))


def with_urgencies(case, rng):
    """Some of the requests are more or less urgent, and some are background work."""
    kinds = [{}, {}, {}, {"priority": -1}, {"priority": 1}, {"flex": True}]
    return replace(case, requests=[structs.replace(r, **rng.choice(kinds)) for r in case.requests])


def with_a_spare(case):
    """The workers whose work another of their role could do."""
    roles = Counter(machine.role for machine in case.setup.machines)
    return [machine.name for machine in case.setup.machines if roles[machine.role] > 1]


def alone_on(machine, request):
    """Seconds to its first token, and to its last, on that worker when idle."""
    timer, context = machine.profile.timer(), request.input_tokens + request.output_tokens
    first = machine.profile.request_ms / 1000 + prefill_seconds(timer, request.input_tokens)
    return first, first + request.output_tokens * timer.seconds(0, 1, context, context)


def assert_no_worse(case, timings, usual, latency_ratio):
    shares = [fmean(map(case.in_time, each)) for each in (timings, usual)]
    assert shares[0] >= shares[1] - POINTS, case.words
    assert mean_latency(timings) <= latency_ratio * mean_latency(usual), case.words


@seeded
def test_a_request_waits_beside_an_idle_worker_only_where_that_is_sooner_or_keeps_a_cache(seed):
    def has_a_generalist(case):
        roles = {machine.role for machine in case.setup.machines}
        return Role.BOTH in roles and case.setup.placement is not Mode.SPLIT

    bounds = replace(SMALL, loads=(0.3, 1.5), workloads=(*UNSHARED, "long-context"))
    case = draw_where(seed, has_a_generalist, bounds, out_of_reach=seed % 3 == 2)
    case = with_urgencies(case, Random(seed))
    run, needless = Run(case), set()
    for index, (request, timing) in enumerate(zip(case.requests, run.timings, strict=True)):
        start = run.started.get(index, timing.ended)
        for machine in case.setup.machines:
            for since, until in run.idle[machine.name] if machine.role is Role.BOTH else ():
                could_start = max(since, timing.due)
                if min(until, start) - could_start < 4 * TICK_SECONDS or timing.cached_tokens:
                    continue
                # Half as long again is allowed for, since the policy has only estimates.
                first, last = (could_start + 1.5 * each for each in alone_on(machine, request))
                if timing.error or (timing.first_token > first and timing.ended > last):
                    needless.add(index)
    assert len(needless) <= 0.01 * len(case.requests), case.words


@seeded
def test_an_idle_fleet_refuses_nothing_that_it_could_serve_in_time(seed):
    """Every worker is far too slow for its first requests. Then requests come one at a time."""
    case, rng = draw((seed, 0), bounds=replace(SMALL, workloads=UNSHARED)), Random(seed)
    names, early = [machine.name for machine in case.setup.machines], rng.choice((1, 5, 100))
    recovers_at = case.requests[early - 1].at + rng.uniform(3, 30)
    late = [
        structs.replace(request, at=recovers_at + 30 * place, output_tokens=20)
        for place, request in enumerate(case.requests[-8:], 1)
    ]
    case = replace(case, requests=case.requests[:early] + late)
    case = case.with_setup(targets=structs.replace(case.limits, refuse_late=True))
    slowdown = rng.choice((10, 100))
    run = Run(case.with_machines(names, slows_at=0, slowdown=slowdown, recovers_at=recovers_at))
    for at, index in run.refused_when_idle:
        request, waited = case.requests[index], at - run.timings[index].due
        soonest = min(alone_on(machine, request)[0] for machine in case.setup.machines)
        in_reach = waited + soonest <= ttft_limit(case.limits, request.input_tokens)
        assert at < recovers_at or not in_reach, case.words
    assert [timing.error for timing in run.timings[-4:]] == [""] * 4, case.words


@seeded
def test_a_worker_that_was_slow_gets_its_traffic_back(seed):
    bounds = Bounds((0.6, 0.9), 600, (150.0, 400.0), UNSHARED)
    case, rng = draw_where(seed, with_a_spare, bounds), Random(seed)
    usual, since = Run(case), 0.6 * case.seconds
    victim = max(with_a_spare(case), key=lambda name: usual.legs_on(name, since))
    slowdown, slows_at = rng.choice((3, 10, 30)), rng.choice((0.0, 0.05 * case.seconds))
    fault = {"slowdown": slowdown, "slows_at": slows_at, "recovers_at": 0.15 * case.seconds}
    run = Run(case.with_machines([victim], **fault))
    late = [[t for t in each.timings if t.due >= since] for each in (run, usual)]
    assert_no_worse(case, *late, latency_ratio=1.25)
    assert run.legs_on(victim, 0.15 * case.seconds) > 0, case.words


@seeded
def test_what_is_learned_of_one_model_does_not_bind_another(seed):
    """The other model has workers of its own, which are slow and overloaded."""
    bounds = replace(SMALL, workloads=UNSHARED)
    case, other = draw((seed, 0), bounds=bounds), draw((seed, 1), bounds=bounds)
    theirs = [
        replace(machine, name=f"other-{machine.name}", slows_at=0, slowdown=3)
        for machine in other.setup.machines
    ]
    count, squeeze = len(case.requests), case.seconds / other.seconds
    extra = [structs.replace(request, at=request.at * squeeze) for request in other.requests]
    both = replace(case, requests=case.requests + extra)
    run = Run(
        both.with_setup(machines=[*case.setup.machines, *theirs]),
        lambda job: "ours" if job < count else "other",
        lambda worker: "other" if worker.startswith("other-") else "ours",
    )
    assert_no_worse(case, run.timings[:count], Run(case).timings, latency_ratio=1.25)


@seeded
def test_a_target_out_of_reach_degrades_to_best_effort_and_is_flagged(seed):
    """It is compared with the same run without that target."""
    case = draw((seed, 0), out_of_reach=True, bounds=SMALL)
    run, usual = (
        Run(case.with_setup(targets=targets))
        for targets in (case.setup.targets, without(case.setup.targets, case.out_of_reach))
    )
    warm = len(case.requests) // 10
    assert_no_worse(case, run.timings[warm:], usual.timings[warm:], latency_ratio=1.5)
    if any(request.streamed for request in case.requests):  # Else neither time can be seen.
        assert case.out_of_reach in run.flagged, case.words


@seeded
def test_every_request_starts_or_is_refused_within_queue_seconds(seed):
    """Under overload. It starts in truth: it is not left to wait in an engine instead."""
    rng = Random(seed)
    case = draw((seed, 0), seed % 3 == 2, Bounds((2.0, 5.0), 400, (10.0, 100.0)))
    limits = Limits(queue_seconds=rng.choice((2.0, 10.0, 30.0)), queue_length=rng.choice((20, 999)))
    case = with_urgencies(case, rng).with_setup(limits=limits)
    run = Run(case)
    slowest = max(
        alone_on(machine, max(case.requests, key=lambda request: request.input_tokens))[0]
        for machine in case.setup.machines
    )
    in_engines = []
    for index, timing in enumerate(run.timings):
        start = run.started.get(index, timing.ended)
        assert start - timing.due <= limits.queue_seconds + 2 * TICK_SECONDS, case.words
        in_engines += [] if timing.error else [timing.first_token - start]
    assert fmean(seconds > 10 + 3 * slowest for seconds in in_engines) <= 0.01, case.words


@seeded
@pytest.mark.parametrize("fault", ["fails_at", "empties_at"])
def test_a_worker_gains_no_traffic_by_failing_fast_or_by_answering_nothing(seed, fault):
    case, rng = draw_where((seed, fault), with_a_spare), Random(seed)
    if seed % 2:
        case = case.with_setup(targets=Targets())
    victim, since = rng.choice(with_a_spare(case)), rng.choice((0.0, 0.3 * case.seconds))
    usual, run = Run(case), Run(case.with_machines([victim], **{fault: since}))
    # A worker that its fleet can spare may have had no traffic. It may have an even share.
    first_legs = sum(at >= since and leg.phase is not Phase.DECODE for at, leg in usual.legs)
    fair = max(usual.legs_on(victim, since), first_legs / len(case.setup.machines))
    assert run.legs_on(victim, since) <= 1.1 * fair, case.words
