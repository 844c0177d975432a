"""A prefill's KV: how long its handle is safe, and who frees it if nobody reads it."""

from collections.abc import Mapping, Set

from pdrouter.routing.events import Release
from pdrouter.routing.types import Leg, Role
from pdrouter.routing.worker import Health, Worker

# The rest of a lease is left for the decode worker to accept the request and renew it.
USABLE_SHARE_OF_LEASE = 2 / 3


def release(
    prefill: Leg, decode: str | None, avoid: Set[str], workers: Mapping[str, Worker]
) -> Release:
    holder = workers.get(prefill.worker)
    readers = [
        worker
        for worker in workers.values()
        if holder is not None
        and holder.spec.can_release
        and worker is not holder
        and worker.health is Health.HEALTHY
        and worker.spec.dialect == holder.spec.dialect
        and worker.spec.role is not Role.PREFILL
    ]
    # The intended reader most likely has a link to the holder already.
    via = min(readers, key=lambda w: (w.name in avoid, w.name != decode), default=None)
    return Release(prefill, via.name if via else None)
