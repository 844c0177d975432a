from pdrouter.hardware.profile import Profile
from pdrouter.routing.types import Role
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine

ROLES = {"p": Role.PREFILL, "d": Role.DECODE, "b": Role.BOTH}


def profile(slowness=1.0):
    """10,000 prompt tokens a second, and steps of 10 ms and 0.2 ms for each answer."""
    times = {"step_ms": 10, "prefill_token_ms": 0.1, "decode_token_ms": 0.2}
    return Profile(1, **{key: ms * slowness for key, ms in times.items()})


def machine(name, slowness=1.0, **options):
    """The name's first letter gives its role."""
    return Machine(
        name, options.pop("profile", None) or profile(slowness), ROLES[name[0]], **options
    )


def attainment(setup, requests, meets):
    """The share of requests that are answered within limits, leaving out the first tenth."""
    counted = simulate(setup, requests)[len(requests) // 10 :]
    return sum(not timing.error and meets(timing) for timing in counted) / max(1, len(counted))
