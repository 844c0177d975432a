"""The parts of a gateway process that leading and following work on."""

from dataclasses import dataclass

import msgspec
from xxhash import xxh3_64_hexdigest

from pdrouter.config.tenants import specs_of
from pdrouter.gateway.dispatch.linked import LinkedDispatch
from pdrouter.gateway.fleet.membership import Membership
from pdrouter.gateway.fleet.pair_probe import PairWatcher
from pdrouter.gateway.fleet.registry import Registry
from pdrouter.gateway.replicas.calls import Calls
from pdrouter.gateway.replicas.peers import Peers
from pdrouter.gateway.tasks import Tasks

BEAT_SECONDS = 0.2
LEAST_BEATS = 5  # In `link_seconds`.
LEADERS_SETTINGS = (
    *("placement", "policy", "prefill_policy", "decode_policy", "pair_probe", "targets", "drain"),
)
LEADERS_LIMITS = ("queue_length", "queue_seconds", "retries")
LEADERS_POOL_SETTINGS = ("role", "gpus", "max_inflight")


@dataclass(frozen=True)
class Parts:
    dispatch: LinkedDispatch
    registry: Registry
    membership: Membership
    pairs: PairWatcher
    peers: Peers
    calls: Calls
    tasks: Tasks

    @property
    def link_seconds(self) -> float:
        return self.membership.settings.limits.link_seconds

    @property
    def beat_seconds(self) -> float:
        return min(BEAT_SECONDS, self.link_seconds / LEAST_BEATS)

    def healthy_urls(self) -> frozenset[str]:
        endpoints, workers = self.registry.endpoints, self.dispatch.workers.values()
        return frozenset(endpoints[it.name].server.config.url for it in workers if it.takes_work)

    def leaders_settings(self) -> dict[str, str]:
        """Those of which only the leader's count. None is a secret."""
        settings = self.membership.settings
        values = {key: getattr(settings, key) for key in LEADERS_SETTINGS}
        values |= {f"limits.{key}": getattr(settings.limits, key) for key in LEADERS_LIMITS}
        for pool in settings.pools:
            values |= {f"{pool.name}.{key}": getattr(pool, key) for key in LEADERS_POOL_SETTINGS}
        # A digest, since any tenant may read the status.
        values["tenants"] = xxh3_64_hexdigest(msgspec.json.encode(specs_of(settings)))
        return {key: msgspec.json.encode(value).decode() for key, value in values.items()}
