"""Keeps the fleet in step with the Kubernetes pods that match a label selector.

While the API is down the last known fleet stays, and health probes take out workers that die.
"""

import asyncio
import contextlib
import logging

from pdrouter.config.settings import Kubernetes, PoolSettings
from pdrouter.gateway.fleet.kubernetes.pods import member_for
from pdrouter.gateway.fleet.kubernetes.watch import WATCH_SECONDS, PodWatch
from pdrouter.gateway.fleet.membership import Member, Membership, Source
from pdrouter.gateway.tasks import Tasks

GATHER_SECONDS = 0.05
RELOAD_CHECK_SECONDS = 0.5

log = logging.getLogger(__name__)


class Discovery:
    def __init__(
        self, settings: Kubernetes, membership: Membership, watch_seconds: int = WATCH_SECONDS
    ) -> None:
        """Raises UsageError if the client library or the credentials are missing."""
        self._changed = asyncio.Event()
        self._watch = PodWatch(settings, "fleet", self._changed.set, watch_seconds)
        self._settings = settings
        self._membership = membership
        self._left_out: dict[str, str] = {}

    async def run(self) -> None:
        """Until it is cancelled."""
        tasks = Tasks()
        try:
            await asyncio.wait([tasks.supervise(self._watch.run), tasks.supervise(self._publish)])
        finally:
            await tasks.close()

    async def _publish(self) -> None:
        """Only on a change, so that a relist does not undo what the admin API did."""
        published: tuple[list[PoolSettings], list[Member]] | None = None
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RELOAD_CHECK_SECONDS):
                    await self._changed.wait()
            await asyncio.sleep(GATHER_SECONDS)  # A rollout's events come in bursts.
            pools = self._membership.settings.pools
            if not self._changed.is_set() and (published is None or published[0] is pools):
                continue
            members = self._members(pools)
            if published is None or published[0] is not pools or published[1] != members:
                self._membership.set_members(Source.KUBERNETES, members)
            published = pools, members
            self._changed.clear()  # Last, so that a change is tried again after an error.

    def _members(self, pools: list[PoolSettings]) -> list[Member]:
        members, left_out = [], {}
        for name, pod in sorted(self._watch.pods.items()):
            try:
                if pod.serves:
                    members.append(member_for(pod, pools, self._settings.port))
            except ValueError as error:
                left_out[name] = str(error)
        for name, problem in left_out.items() - self._left_out.items():
            log.warning("pod %r is left out: %s", name, problem)
        self._left_out = left_out
        return members
