"""From settings to a dispatcher, for the gateway and the simulator alike."""

from importlib.metadata import EntryPoint, entry_points
from random import Random

from pdrouter.config.settings import BadSetting, Settings, Targets, policy_name
from pdrouter.errors import UsageError
from pdrouter.routing.dispatcher import Dispatcher, QueueLimits
from pdrouter.routing.latency.fleet_stats import FleetStats
from pdrouter.routing.placement import Placer
from pdrouter.routing.policies.base import Policy
from pdrouter.routing.policies.least_time.policy import LeastTime
from pdrouter.routing.policies.per_phase import PerPhase
from pdrouter.routing.policies.simple import POLICIES, Pick, least_time
from pdrouter.routing.types import Slo

ENTRY_POINT_GROUP = "pdrouter.policies"


def policy_names() -> list[str]:
    """The default first, and those of installed packages last."""
    return list({**POLICIES, **_plug_ins()})


def check_routing(settings: Settings) -> None:
    for key in ("policy", "prefill_policy", "decode_policy"):
        name = getattr(settings, key)
        if name is not None and not _is_known(policy_name(name)):
            choices = ", ".join(policy_names())
            raise BadSetting((key,), f"unknown policy {name!r}. Choose from: {choices}")
    targets = settings.targets
    if targets.ttft_seconds is None and targets.ttft_seconds_per_1k_tokens:
        message = "an allowance for each 1,000 tokens needs a TTFT target to add to"
        raise BadSetting(("targets", "ttft_seconds_per_1k_tokens"), message)
    if targets.refuse_late and targets.ttft_seconds is None and targets.tpot_seconds is None:
        message = "refusing late requests needs a TTFT or TPOT target"
        raise BadSetting(("targets", "refuse_late"), message)


def build_dispatcher(settings: Settings, rng: Random, now: float) -> Dispatcher:
    stats = FleetStats(_slo(settings.targets))
    prefill_name = policy_name(settings.prefill_policy or settings.policy)
    decode_name = policy_name(settings.decode_policy or settings.policy)
    policies = {name: _load(name, stats.slo) for name in {prefill_name, decode_name}}
    policy: Policy = PerPhase(policies[prefill_name], policies[decode_name], rng)
    if policies[prefill_name] is policies[decode_name] is least_time:
        policy = LeastTime(stats, rng)
    limits = settings.limits
    queue = QueueLimits(limits.queue_length, limits.queue_seconds, limits.retries)
    return Dispatcher(Placer(settings.placement, policy), stats, queue, now)


def _slo(targets: Targets) -> Slo:
    per_token = targets.ttft_seconds_per_1k_tokens / 1000
    return Slo(targets.ttft_seconds, per_token, targets.tpot_seconds, targets.refuse_late)


def _is_known(name: str) -> bool:
    return name in POLICIES or name in _plug_ins()


def _plug_ins() -> dict[str, EntryPoint]:
    return {policy_name(entry.name): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def _load(name: str, slo: Slo) -> Pick:
    if name in POLICIES:
        return POLICIES[name]
    entry = _plug_ins().get(name)
    if entry is None:
        raise UsageError(f"unknown policy {name!r}. Choose from: {', '.join(policy_names())}.")
    try:
        policy: Pick = entry.load()(slo)
    except Exception as error:
        raise UsageError(
            f"cannot load the policy {name!r} from {entry.value}: {error!r}."
        ) from None
    return policy
