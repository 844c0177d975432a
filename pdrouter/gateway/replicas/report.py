"""How the replicas stand, for the status and the metrics."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from pdrouter.gateway.protocol.admin import ReplicaStatus
from pdrouter.gateway.replicas.group import Group
from pdrouter.gateway.replicas.leader import Leader, is_apart
from pdrouter.gateway.replicas.parts import Parts
from pdrouter.gateway.replicas.totals import Totals
from pdrouter.gateway.replicas.wire import Listed, Standing
from pdrouter.net import authority

MAX_DIFFERENCES = 20


class GroupReport(Collector):
    def __init__(self, registry: CollectorRegistry, group: Group | None) -> None:
        """A lone process has no group."""
        self._registry = registry
        self._group = group
        several = group is not None and group.parts.peers.place.processes > 1
        self._totals = Totals(registry, group.parts) if group and several else None
        registry.register(self)

    async def metrics(self) -> bytes:
        return await self._totals.text() if self._totals else generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        listed = joined = leads = 1
        if (group := self._group) is not None:
            joined = max(1, len(set(group.role.members.values()))) if group.role else 1
            listed, leads = (
                max(joined, len(group.parts.peers.listed)),
                isinstance(group.role, Leader),
            )
        for name, text, value in (
            ("replicas_listed", "Replicas that should route as one.", listed),
            ("replicas_joined", "Those that share this one's dispatcher, itself included.", joined),
            ("leader", "1 while the dispatcher is in this replica.", leads),
            ("processes", "This replica's processes.", 1),
        ):
            yield GaugeMetricFamily(f"pdrouter_{name}", text, value)
        text = "Times that a process changed its leader."
        yield CounterMetricFamily("pdrouter_handovers", text, group.handovers if group else 0)

    def replicas(self) -> list[ReplicaStatus]:
        """In the list's order. Only the leader knows."""
        if self._group is None or not isinstance(leader := self._group.role, Leader):
            return []
        parts = self._group.parts
        peers, processes = parts.peers, Counter(leader.members.values())
        differences: dict[str, dict[str, None]] = {replica: {} for replica in processes}
        for link, member in leader.followers.items():
            found = islice(_differences(parts, member.listed), MAX_DIFFERENCES)
            differences[link.standing.replica].update(dict.fromkeys(found))

        def joined(address: str | None, replica: str) -> ReplicaStatus:
            state = "leader" if replica == peers.place.replica else "follower"
            found = list(differences.pop(replica))[:MAX_DIFFERENCES]
            return ReplicaStatus(address, state, processes[replica], found)

        rows = []
        for address in peers.listed:
            seen = peers.seen.get(address)
            if isinstance(seen, Standing) and seen.replica in differences:
                rows.append(joined(authority(*address), seen.replica))
            else:
                state = "apart" if is_apart(seen, processes.keys()) else "absent"
                rows.append(ReplicaStatus(authority(*address), state, 0, []))
        return rows + [joined(None, replica) for replica in list(differences)]


def _differences(parts: Parts, listed: Listed) -> Iterator[str]:
    ours = parts.leaders_settings()
    for key, value in listed.settings.items():
        if ours.get(key, value) != value:
            yield f"`{key}` is {value}, and the leader's is {ours[key]}"
    names = {server.config.url: name for name, server in parts.registry.servers.items()}
    for listing in listed.servers:
        if (name := names.pop(listing.url, None)) is None:
            yield f"it lists {listing.url}, which the leader does not"
        elif listing.unreachable:
            yield f"it cannot reach {name}"
    for name in names.values():
        yield f"it does not list {name}"
