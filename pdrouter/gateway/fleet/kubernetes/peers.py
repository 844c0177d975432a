"""Who the gateway's replicas are, and in which order they lead: the oldest pod first."""

from collections.abc import Callable, Iterable

from pdrouter.config.settings import Kubernetes
from pdrouter.gateway.fleet.kubernetes.pods import Pod
from pdrouter.gateway.fleet.kubernetes.watch import WATCH_SECONDS, PodWatch


def replica_addresses(pods: Iterable[Pod]) -> list[str]:
    """Readiness does not count: a replica joins before it is ready, and follows while it drains."""
    # Creation times are in UTC and to the second, so they sort as text, and often tie.
    by_age = sorted(pods, key=lambda pod: (pod.metadata.creation_timestamp, pod.metadata.name))
    return list(dict.fromkeys(pod.status.pod_ip for pod in by_age if pod.holds_address))


class ReplicaWatch:
    """Calls `on_change` with the addresses after the first list, and whenever they change."""

    def __init__(self, settings: Kubernetes, on_change: Callable[[list[str]], None]) -> None:
        """Raises UsageError if the client library or the credentials are missing."""
        self._watch = PodWatch(settings, "list of replicas", self._publish, WATCH_SECONDS)
        self._on_change = on_change
        self._published: list[str] | None = None

    async def run(self) -> None:
        """Until it is cancelled."""
        await self._watch.run()

    def _publish(self) -> None:
        addresses = replica_addresses(self._watch.pods.values())
        if addresses != self._published:
            self._on_change(addresses)
            self._published = addresses
