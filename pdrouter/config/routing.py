"""The settings that are about routing, for the gateway and the simulator alike."""

from random import Random

from pdrouter.config.settings import BadSetting, Settings, Targets
from pdrouter.routing.attempts import QueueLimits
from pdrouter.routing.build import build, policy_name
from pdrouter.routing.build import policy_names as policy_names
from pdrouter.routing.dispatcher import Dispatcher
from pdrouter.routing.policies.simple import POLICIES
from pdrouter.routing.types import Slo


def check_routing(settings: Settings) -> None:
    for key in ("policy", "prefill_policy", "decode_policy"):
        name = getattr(settings, key)
        if name is not None and not _is_known(policy_name(name)):
            choices = ", ".join(policy_names())
            raise BadSetting((key,), f"unknown policy {name!r}. Choose from: {choices}")
    check_targets(settings.targets)


def check_targets(targets: Targets, *path: str | int) -> None:
    if targets.ttft_seconds is None and targets.ttft_seconds_per_1k_tokens:
        message = "an allowance for each 1,000 tokens needs a TTFT target to add to"
        raise BadSetting((*path, "targets", "ttft_seconds_per_1k_tokens"), message)
    if targets.refuse_late and targets.ttft_seconds is None and targets.tpot_seconds is None:
        message = "refusing late requests needs a TTFT or TPOT target"
        raise BadSetting((*path, "targets", "refuse_late"), message)


def build_dispatcher(settings: Settings, rng: Random, now: float) -> Dispatcher:
    prefill = settings.prefill_policy or settings.policy
    decode = settings.decode_policy or settings.policy
    limits = settings.limits
    queue = QueueLimits(limits.queue_length, limits.queue_seconds, limits.retries)
    return build(settings.placement, prefill, decode, slo_of(settings.targets), queue, rng, now)


def slo_of(targets: Targets) -> Slo:
    per_token = targets.ttft_seconds_per_1k_tokens / 1000
    return Slo(targets.ttft_seconds, per_token, targets.tpot_seconds, targets.refuse_late)


def _is_known(name: str) -> bool:
    return name in POLICIES or name in policy_names()  # The second reads every installed package.
