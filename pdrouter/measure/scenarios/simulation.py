"""Runs on a simulated fleet, summed up as `bench` sums up real ones."""

from collections import Counter
from collections.abc import Mapping

from pdrouter.config.settings import Targets
from pdrouter.measure.results.schema import LatencyLimits, PolicyRun, PoolShare
from pdrouter.measure.scenarios.drivers import Simulated
from pdrouter.measure.scenarios.goodput import search
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.trial import Trial, attempt
from pdrouter.simulate.fleet import SimulatedFleet, SimulatedPool
from pdrouter.simulate.setup import Setup


def limits_of(targets: Targets) -> LatencyLimits:
    return LatencyLimits(
        targets.ttft_seconds and 1000 * targets.ttft_seconds,
        targets.tpot_seconds and 1000 * targets.tpot_seconds,
        1000 * targets.ttft_seconds_per_1k_tokens,
    )


def goodput(
    setup: Setup, settings: RunSettings, guess: float | None = None, step: str = ""
) -> Trial:
    """The run at the highest valid rate. If none is valid, it is the gentlest that was tried."""
    driver = Simulated(setup)

    def run(rate: float) -> Trial:
        return attempt(driver, settings, rate, step and f"{step}, {rate:g} a second", True)

    return search(run, settings, guess or driver.guess_rate(settings))[0]


def policy_run(fleet: SimulatedFleet, trial: Trial, searched: bool) -> PolicyRun:
    setup, point = fleet.setup, trial.point
    phases = (setup.prefill_policy or setup.policy, setup.decode_policy or setup.policy)
    done = point.requests - point.failed

    def share(legs: Mapping[str, int], pool: SimulatedPool) -> float:
        return sum(legs.get(machine.name, 0) for machine in pool.machines) / done

    return PolicyRun(
        policy=" / ".join(dict.fromkeys(phases)),
        placement=setup.placement.value,
        point=point,
        goodput_per_s=(point.rate if point.valid else 0.0) if searched else None,
        tenants=trial.tenants,
        pools=[
            PoolShare(pool.name, share(trial.prefills, pool), share(trial.decodes, pool))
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
    if setup.gateways > 1:
        lost = f", lost at {setup.handover_at:g} s" if setup.handover_at else ""
        facts["leader"] = f"{1000 * setup.link_seconds:g} ms away{lost}"
    for label, gbit_per_s in setup.crossing_gbit_per_s.items():
        facts[f"across a {label}"] = f"{gbit_per_s:,g} Gbit/s a transfer"
    return facts
