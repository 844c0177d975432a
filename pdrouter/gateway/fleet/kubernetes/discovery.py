"""Keeps the fleet in step with the Kubernetes pods that match a label selector.

Each round lists the pods and then watches them for a while. However a watch ends (on time,
expired, cut or silent), the next round's list mends whatever it missed. Until a whole list
arrives, the last known fleet stays, and health probes take out the workers that have died.
"""

import asyncio
import contextlib
import logging
from random import Random

from pdrouter.config.settings import Kubernetes, PoolSettings
from pdrouter.errors import UsageError
from pdrouter.gateway.fleet.kubernetes.pods import Pod, member_for
from pdrouter.gateway.fleet.membership import Member, Membership, Source
from pdrouter.gateway.tasks import Tasks

WATCH_SECONDS = 30
SILENCE_FACTOR = 1.2  # How far past its time a watch may run before it counts as dead.
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 2.0
GATHER_SECONDS = 0.05
RELOAD_CHECK_SECONDS = 0.5

log = logging.getLogger(__name__)


class Discovery:
    def __init__(
        self, settings: Kubernetes, membership: Membership, watch_seconds: int = WATCH_SECONDS
    ) -> None:
        """Raises UsageError if the client library or the credentials are missing."""
        try:
            from pdrouter.gateway.fleet.kubernetes.api import Cluster
        except ImportError:
            raise UsageError(
                "discovery needs the `kubernetes` extra. In pdrouter's folder, run: "
                "pip install '.[kubernetes]'"
            ) from None
        self._cluster = Cluster(settings)
        self._settings = settings
        self._membership = membership
        self._watch_seconds = watch_seconds
        self._pods: dict[str, Pod] = {}
        self._changed = asyncio.Event()
        self._outage: str | None = None
        self._left_out: dict[str, str] = {}

    async def run(self) -> None:
        """Until it is cancelled."""
        selector, namespace = self._settings.selector, self._cluster.namespace
        log.info("looking for pods with %r in namespace %r", selector, namespace)
        tasks = Tasks()
        try:
            await asyncio.wait([tasks.supervise(self._follow), tasks.supervise(self._publish)])
        finally:
            await tasks.close()

    async def _follow(self) -> None:
        loop, jitter = asyncio.get_running_loop(), Random()
        task = asyncio.current_task()
        assert task is not None
        pause = FIRST_PAUSE_SECONDS
        while True:
            began = loop.time()
            try:
                await self._list_and_watch()
            except (Exception, asyncio.CancelledError) as error:
                # The client library can let out the cancellation of a look-up of its own.
                if task.cancelling():
                    raise asyncio.CancelledError from None
                self._note_outage(str(error) or type(error).__name__)
            if loop.time() - began > LONGEST_PAUSE_SECONDS:
                pause = FIRST_PAUSE_SECONDS
            await asyncio.sleep(pause * jitter.uniform(0.5, 1))
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    async def _list_and_watch(self) -> None:
        async with self._cluster.connect() as pods:
            listed, version = await pods.list_all()
            self._pods = {pod.metadata.name: pod for pod in listed}
            self._changed.set()
            async with (
                asyncio.timeout(self._watch_seconds * SILENCE_FACTOR),
                pods.watch(version, self._watch_seconds) as changes,
            ):
                self._note_outage(None)
                async for name, pod in changes:
                    self._note_change(name, pod)

    def _note_change(self, name: str, pod: Pod | None) -> None:
        if pod is None:
            self._pods.pop(name, None)
        else:
            self._pods[name] = pod
        self._changed.set()

    def _note_outage(self, problem: str | None) -> None:
        if problem == self._outage:
            return
        self._outage = problem
        if problem is None:
            log.info("the Kubernetes API answers again")
        else:
            log.warning("cannot follow pods, so the last known fleet stays: %s", problem)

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
        for name, pod in sorted(self._pods.items()):
            try:
                if pod.serves:
                    members.append(member_for(pod, pools, self._settings.port))
            except ValueError as error:
                left_out[name] = str(error)
        for name, problem in left_out.items() - self._left_out.items():
            log.warning("pod %r is left out: %s", name, problem)
        self._left_out = left_out
        return members
