"""How each worker and pool is, why, and since when."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.gateway.fleet.endpoint import Server
from pdrouter.gateway.fleet.membership import Membership
from pdrouter.gateway.protocol.admin import SOUND, UP, Condition
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.proxy.context import Context
from pdrouter.pair_probe.findings import Verdict
from pdrouter.routing.types import Fault, Intent, Role
from pdrouter.routing.worker import Health, Worker

FAILING_LEGS = 3  # In a row. Routing may send it no more before its breaker opens.
NOT_PASSED = (Verdict.UNJUDGED, Verdict.FAILED, Verdict.WRONG)
FAULTS = {
    Fault.ERROR: "an error",
    Fault.LOST: "a lost connection",
    Fault.TIMEOUT: "a timeout",
    Fault.NO_HANDOFF: "no KV handle",
    None: "an empty answer",
}

log = logging.getLogger(__name__)


class Finding(Struct, frozen=True):
    condition: Condition
    cause: str | None
    since: float


class Conditions:
    """Each process keeps them, so that one which takes the lead knows since when."""

    def __init__(
        self, context: Context, membership: Membership, verdicts: Callable[[], Sequence[Json]]
    ) -> None:
        self.workers: dict[str, Finding] = {}
        self.pools: dict[str, float | None] = {}  # Since when each has had no worker up.
        self._context, self._membership, self.verdicts = context, membership, verdicts

    def update(self) -> None:
        context, before, down_since = self._context, self.workers, self.pools
        now, self.workers = context.loop.time(), {}
        # A pair's own probe comes before what follows from it.
        unpaired = dict(_unpaired(self.verdicts()[::-1], context.dispatch))
        pools = {pool.name: False for pool in self._membership.settings.pools}
        for name, worker in context.dispatch.workers.items():
            endpoint, old = context.registry.endpoints[name], before.get(name)
            condition, cause = _judge(worker, endpoint.server, unpaired.get(name))
            if old is not None and _is_one_spell(old.condition, condition):
                since = old.since
            else:
                since = endpoint.server.stall.since if endpoint.server.stall else now
            self.workers[name] = Finding(condition, cause, since)
            pools[endpoint.pool_name] = pools.get(endpoint.pool_name) or condition in UP
            if condition is Condition.FAILING and not (old and old.condition is condition):
                log.warning("worker %r %s", name, cause)
        self.pools = {
            name: None if up else down_since.get(name) or now for name, up in pools.items()
        }


def _is_one_spell(old: Condition, new: Condition) -> bool:
    return old is new or not (old in SOUND or new in SOUND or old is Condition.STARTING)


def _judge(worker: Worker, server: Server, unpaired: str | None) -> tuple[Condition, str | None]:
    if server.stall is not None:
        return Condition.STALLED, server.stall.cause
    if worker.intent is not Intent.SERVE:
        return Condition.DRAINING, server.problem
    if worker.health is Health.STARTING:
        return Condition.STARTING, server.problem
    if worker.health is Health.DOWN:
        return Condition.DOWN, server.problem or "refused a connection"
    failures, cause = worker.latency.failed_in_a_row, None
    if failures:
        requests = "request," if failures == 1 else f"{failures:,} requests, the latest"
        cause = f"failed its last {requests} with {FAULTS.get(worker.last_fault, 'a fault')}"
    if failures >= FAILING_LEGS or worker.breaker.tripped or unpaired:
        return Condition.FAILING, unpaired or cause or "keeps failing its requests"
    cause = cause or server.problem
    return Condition.SUSPECT if cause else Condition.HEALTHY, cause


def _unpaired(verdicts: Sequence[Json], dispatch: Dispatch) -> Iterator[tuple[str, str]]:
    """Those that fail their probes with partners that pass others. They are sent no split."""
    failed = [row for row in verdicts if row["verdict"] in NOT_PASSED]
    if not failed:
        return
    workers, pairs = dispatch.workers, dispatch.pairs
    groups = {Role.PREFILL: pairs.as_prefill, Role.DECODE: pairs.as_decode}
    sizes = Counter((role, n) for role, of in groups.items() for name in workers for n in of(name))
    ejected = Counter(side for pair in pairs.ejected for side in zip(groups, pair, strict=True))

    def has_partner(role: Role, name: str, other: Role) -> bool:
        return sum(sizes[other, number] for number in groups[role](name)) > ejected[role, name]

    for row in failed:
        for role, other in ((Role.PREFILL, Role.DECODE), (Role.DECODE, Role.PREFILL)):
            name, partner = row[role], row[other]
            if (
                name in workers
                and workers[name].spec.role is role
                and not has_partner(role, name, other)
                and has_partner(other, partner, role)
            ):
                yield name, f"passes no pair probe: {row['detail']}"
