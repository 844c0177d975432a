"""Builds a dispatcher from plain values, with a built-in policy or one from another package."""

from importlib.metadata import EntryPoint, entry_points
from random import Random

from pdrouter.errors import UsageError
from pdrouter.routing.attempts import QueueLimits
from pdrouter.routing.dispatcher import Dispatcher
from pdrouter.routing.placement import Placer
from pdrouter.routing.policies.base import Policy
from pdrouter.routing.policies.least_time.policy import LeastTime
from pdrouter.routing.policies.per_phase import PerPhase
from pdrouter.routing.policies.simple import DEFAULT_POLICY, PICKS, POLICIES, Pick, Simple
from pdrouter.routing.types import Mode, Slo

ENTRY_POINT_GROUP = "pdrouter.policies"


def policy_name(spelling: str) -> str:
    return spelling.strip().lower().replace("_", "-")


def policy_names() -> list[str]:
    """The default first, and those of installed packages last."""
    return list(dict.fromkeys([*POLICIES, *_plug_ins()]))


def build(
    mode: Mode, prefill: str, decode: str, slo: Slo, limits: QueueLimits, rng: Random, now: float
) -> Dispatcher:
    """`prefill` and `decode` name each phase's policy."""
    prefill, decode = policy_name(prefill), policy_name(decode)
    sides = {name: _policy(name, slo, limits, rng) for name in dict.fromkeys((prefill, decode))}
    jointly = prefill == decode == DEFAULT_POLICY
    policy = sides[prefill] if jointly else PerPhase(sides[prefill], sides[decode])
    return Dispatcher(Placer(mode, policy), slo, limits, now)


def _policy(name: str, slo: Slo, limits: QueueLimits, rng: Random) -> Policy:
    if name == DEFAULT_POLICY:
        return LeastTime(slo, limits.wait_seconds, rng)
    if name in PICKS:
        return Simple(lambda _: PICKS[name], slo, rng)
    entry = _plug_ins().get(name)
    if entry is None:
        raise UsageError(f"unknown policy {name!r}. Choose from: {', '.join(policy_names())}.")

    def make(slo: Slo) -> Pick:
        try:
            pick: Pick = entry.load()(slo)
        except Exception as error:
            message = f"cannot load the policy {name!r} from {entry.value}: {error!r}."
            raise UsageError(message) from None
        return pick

    return Simple(make, slo, rng)


def _plug_ins() -> dict[str, EntryPoint]:
    return {policy_name(entry.name): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
