"""Follows the pods that match a label selector.

Each round lists the pods and then watches them for a while. However a watch ends (on time,
expired, cut or silent), the next round's list mends whatever it missed. Until a whole list
arrives, the last known pods stay.
"""

import asyncio
import logging
from collections.abc import Callable
from random import Random

from pdrouter.config.settings import Kubernetes
from pdrouter.errors import UsageError
from pdrouter.gateway.fleet.kubernetes.pods import Pod, Refused

WATCH_SECONDS = 30
SILENCE_FACTOR = 1.2  # How far past its time a watch may run before it counts as dead.
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 2.0
LONGEST_RETRY_AFTER_SECONDS = 60

log = logging.getLogger(__name__)


class PodWatch:
    def __init__(
        self, settings: Kubernetes, subject: str, on_change: Callable[[], None], seconds: int
    ) -> None:
        """`subject` is what the pods make up, for the log.

        Raises UsageError if the client library or the credentials are missing.
        """
        try:
            from pdrouter.gateway.fleet.kubernetes.api import Cluster
        except ImportError:
            raise UsageError(
                "discovery needs the `kubernetes` extra. In pdrouter's folder, run: "
                "pip install '.[kubernetes]'"
            ) from None
        self.pods: dict[str, Pod] = {}
        self._cluster = Cluster(settings)
        self._selector = settings.selector
        self._subject = subject
        self._on_change = on_change
        self._seconds = seconds
        self._outage: str | None = None

    async def run(self) -> None:
        """Until it is cancelled."""
        namespace = self._cluster.namespace
        log.info("looking for pods with %r in namespace %r", self._selector, namespace)
        loop, jitter = asyncio.get_running_loop(), Random()
        task = asyncio.current_task()
        assert task is not None
        pause = FIRST_PAUSE_SECONDS
        while True:
            began, asked = loop.time(), 0
            try:
                await self._list_and_watch()
            except (Exception, asyncio.CancelledError) as error:
                # The client library can let out the cancellation of a look-up of its own.
                if task.cancelling():
                    raise asyncio.CancelledError from None
                self._note_outage(str(error) or type(error).__name__)
                if isinstance(error, Refused):
                    asked = min(error.retry_after_seconds, LONGEST_RETRY_AFTER_SECONDS)
            if loop.time() - began > LONGEST_PAUSE_SECONDS:
                pause = FIRST_PAUSE_SECONDS
            await asyncio.sleep(asked + pause * jitter.uniform(0.5, 1))
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    async def _list_and_watch(self) -> None:
        async with self._cluster.connect() as pods:
            listed, version = await pods.list_all()
            self.pods = {pod.metadata.name: pod for pod in listed}
            self._on_change()
            async with (
                asyncio.timeout(self._seconds * SILENCE_FACTOR),
                pods.watch(version, self._seconds) as changes,
            ):
                self._note_outage(None)
                async for name, pod in changes:
                    if pod is None:
                        self.pods.pop(name, None)
                    else:
                        self.pods[name] = pod
                    self._on_change()

    def _note_outage(self, problem: str | None) -> None:
        if problem == self._outage:
            return
        self._outage = problem
        if problem is None:
            log.info("the Kubernetes API answers again")
        else:
            log.warning(
                "cannot follow pods, so the last known %s stays: %s", self._subject, problem
            )
