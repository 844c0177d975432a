"""Runs on a simulated fleet, summed up as `bench` sums up real ones."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from pdrouter.config.settings import Targets
from pdrouter.errors import UsageError
from pdrouter.hardware.profile import StepLoad
from pdrouter.measure.results.schema import Cost, LatencyLimits, Point, PolicyRun, PoolShare
from pdrouter.measure.results.stats import meets, summarize, tokens_per_s_between
from pdrouter.simulate import goodput
from pdrouter.simulate.fleet import SimulatedFleet
from pdrouter.simulate.run import MAX_SECONDS, simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.request import MAX_REQUESTS, Request, Timing, sessions_of
from pdrouter.workloads.shaping import at_rate, rate_of

MAX_TRIAL_REQUESTS = 500_000
LOWEST_SHARE_OF_CAPACITY = 1 / 200  # A fleet that misses its limits there does so when idle.
REQUESTS_PER_USER = 8  # At least, or filling and draining the fleet would be most of a run.
IDLE_REQUESTS = 500
SETTLED_SHARE = 0.85
USUAL_BATCH = 32


def limits_of(targets: Targets) -> LatencyLimits:
    return LatencyLimits(
        targets.ttft_seconds and 1000 * targets.ttft_seconds,
        targets.tpot_seconds and 1000 * targets.tpot_seconds,
        1000 * targets.ttft_seconds_per_1k_tokens,
    )


def replay(fleet: SimulatedFleet, requests: Sequence[Request]) -> PolicyRun:
    if max(request.at for request in requests) > MAX_SECONDS:
        raise UsageError("the workload lasts over a week. Raise --rate, or lower --requests.")
    timings, limits = simulate(fleet.setup, requests), limits_of(fleet.setup.targets)
    point = summarize(timings, rate=rate_of(requests), limits=limits, cost=_cost(fleet))
    return _policy_run(fleet, timings, point)


def at_concurrency(fleet: SimulatedFleet, requests: Sequence[Request], users: int) -> Point:
    sessions = sum(request.follows is None for request in requests)
    wanted = math.ceil(REQUESTS_PER_USER * users * len(requests) / sessions)
    repeated = at_rate(requests, 1.0, min(wanted, MAX_REQUESTS))
    return _steady_point(fleet, repeated, simulate(fleet.setup, repeated, users), users=users)


def counting_all(
    fleet: SimulatedFleet, requests: Sequence[Request], users: int, count: int | None
) -> Point:
    count = count or 10 * users
    timings = simulate(fleet.setup, at_rate(requests, 1.0, count)[:count], users)
    limits = limits_of(fleet.setup.targets)
    return summarize(timings, concurrency=users, limits=limits, cost=_cost(fleet))


def search(
    fleet: SimulatedFleet,
    requests: Sequence[Request],
    seconds: float,
    on_trial: Callable[[float], None],
) -> PolicyRun:
    """The run at the highest rate that meets the targets, with its warm-up left out."""
    setup, limits = fleet.setup, limits_of(fleet.setup.targets)
    capacity = _rough_capacity(setup, requests)
    lowest = capacity * LOWEST_SHARE_OF_CAPACITY

    def passes(rate: float) -> bool:
        if rate < lowest:
            return False
        if rate * seconds > MAX_TRIAL_REQUESTS:
            raise UsageError(
                f"the search reached {rate:,.0f} requests a second, which for {seconds:g} s is "
                f"more than {MAX_TRIAL_REQUESTS:,} requests. Lower --duration."
            )
        on_trial(rate)
        return goodput.attains(setup, at_rate(requests, rate, seconds), lambda t: meets(t, limits))

    best = goodput.highest_rate(passes, capacity)
    # With no goodput, a few requests on an idle fleet show which limit is out of reach.
    shaped = at_rate(requests, best, seconds) if best else at_rate(requests[:IDLE_REQUESTS], lowest)
    timings = simulate(setup, shaped)
    return _policy_run(fleet, timings, _steady_point(fleet, shaped, timings, best or lowest), best)


def is_settled(point: Point) -> bool:
    """Whether tokens came about as fast as they were asked for. If not, load was still building."""
    answered = point.requests - point.failed
    asked = (point.rate or 0.0) * point.output_tokens / max(1, answered)
    return point.tokens_per_s >= SETTLED_SHARE * asked


def _steady_point(
    fleet: SimulatedFleet,
    requests: Sequence[Request],
    timings: Sequence[Timing],
    rate: float | None = None,
    users: int | None = None,
) -> Point:
    """Without the warm-up. Tokens a second also leave out the drain at the end."""
    openers, _ = sessions_of(requests)
    # A closed loop's first requests all come at once.
    burst = openers[min(users or 0, len(openers) - 1)]
    first = max(burst, int(len(timings) * goodput.WARM_UP_SHARE))
    opened = [timings[index].due for index in openers if index >= first] or [0.0]
    return summarize(
        timings[first:],
        concurrency=users,
        rate=rate,
        limits=limits_of(fleet.setup.targets),
        cost=_cost(fleet),
        tokens_per_s=tokens_per_s_between(timings, min(opened), max(opened)),
    )


def _rough_capacity(setup: Setup, requests: Sequence[Request]) -> float:
    prompt = round(fmean(request.input_tokens for request in requests))
    answer = fmean(request.output_tokens for request in requests)
    prefill = StepLoad(prompt, 0, prompt, prompt * prompt // 2)
    decode = StepLoad(0, USUAL_BATCH, USUAL_BATCH * prompt, USUAL_BATCH * prompt)
    return sum(
        1 / max(1e-6, p.step_seconds(prefill) + answer * p.step_seconds(decode) / USUAL_BATCH)
        for p in (machine.profile for machine in setup.machines)
    )


def _cost(fleet: SimulatedFleet) -> Cost:
    return Cost(fleet.watts, fleet.dollars_per_hour)


def _policy_run(
    fleet: SimulatedFleet, timings: Sequence[Timing], point: Point, best: float | None = None
) -> PolicyRun:
    setup = fleet.setup
    pool_of = {machine.name: pool.name for pool in fleet.pools for machine in pool.machines}
    done = [timing for timing in timings if not timing.error]
    prefills = Counter(pool_of[timing.prefill] for timing in done)
    decodes = Counter(pool_of[timing.decode] for timing in done)
    phases = (setup.prefill_policy or setup.policy, setup.decode_policy or setup.policy)
    return PolicyRun(
        policy=" / ".join(dict.fromkeys(phases)),
        placement=setup.placement.value,
        point=point,
        goodput_per_s=best,
        pools=[
            PoolShare(pool.name, prefills[pool.name] / len(done), decodes[pool.name] / len(done))
            for pool in (fleet.pools if done else ())
        ],
    )


def fleet_facts(fleet: SimulatedFleet) -> dict[str, str]:
    facts = {}
    for pool in fleet.pools:
        first, roles = pool.machines[0], Counter(machine.role for machine in pool.machines)
        parts = [
            " + ".join(f"{count} {role}" for role, count in roles.items()),
            f"{first.profile.name} ({first.profile.basis})",
            f"links of {first.link_gbit_per_s:,g} Gbit/s",
            pool.watts and f"{pool.watts:,g} W",
            pool.dollars_per_hour and f"${pool.dollars_per_hour:,g} an hour",
        ]
        facts[f"pool {pool.name}"] = ", ".join(str(part) for part in parts if part)
    setup = fleet.setup
    facts["gateways"] = f"{setup.gateways}, {'with' if setup.kv_events else 'without'} KV events"
    for label, gbit_per_s in setup.crossing_gbit_per_s.items():
        facts[f"across a {label}"] = f"{gbit_per_s:,g} Gbit/s a transfer"
    return facts
