"""A published run, repeated by the simulator. As in that run, no gateway holds a prompt back."""

from statistics import fmean

from bench.calibration.runs import Run
from pdrouter.hardware.profile import Profile
from pdrouter.routing.types import Mode, Role
from pdrouter.simulate.fleet import LINK_EFFICIENCY
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup


def times_ms(run: Run, profile: Profile, prefill: Profile | None = None) -> tuple[float, float]:
    """Mean TPOT and TTFT, as `simulate --concurrency N --count-all --policy least-loaded` gives."""
    setup = Setup([Machine("whole", profile)], "least-loaded")
    if prefill:
        pools = zip((Role.PREFILL, Role.DECODE), (prefill, profile), run.counts, strict=True)
        machines = [
            Machine(f"{role}-{n}", each, role, _link_gbit_per_s(each))
            for role, each, count in pools
            for n in range(count)
        ]
        setup = Setup(machines, "least-loaded", placement=Mode.SPLIT)
    requests = run.load.requests()
    served = [t for t in simulate(setup, requests, run.load.concurrency) if not t.error]
    return 1000 * fmean(t.tpot for t in served), 1000 * fmean(t.ttft for t in served)


def _link_gbit_per_s(profile: Profile) -> float:
    return profile.accelerator.network_gbit_per_s * profile.gpus * LINK_EFFICIENCY
