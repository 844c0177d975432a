"""The dispatcher in this process, with its clock. Events go in, and actions come by callback."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from random import Random

from pdrouter.config.routing import build_dispatcher
from pdrouter.config.settings import Settings
from pdrouter.routing.events import Action, Event, Tick
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.types import TICK_SECONDS, Job, Leg
from pdrouter.routing.worker import Worker

Step = Callable[[], None]

log = logging.getLogger(__name__)


class Dispatch:
    def __init__(self, settings: Settings) -> None:
        self.on_actions: Callable[[list[Action]], None] = lambda actions: None
        self._now = asyncio.get_running_loop().time
        self.dispatcher = build_dispatcher(settings, Random(), self._now())

    def tell(self, event: Event) -> None:
        if actions := self.dispatcher.handle(event, self._now()):
            self.on_actions(actions)

    def can_place(self, job: Job, soon: bool = False) -> bool:
        return self.dispatcher.can_place(job, self._now(), soon)

    async def keep_time(self, before: Sequence[Step], after: Sequence[Step]) -> None:
        """Ticks the dispatcher, with the gateway's own periodic steps around each tick."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for step in (*before, self._tick, *after):
                try:
                    step()
                except Exception:
                    log.exception("a tick broke")

    def _tick(self) -> None:
        self.tell(Tick())

    # The rest is to be read, and not changed. The counts are of this process's requests.

    @property
    def leads(self) -> bool:
        return True

    @property
    def workers(self) -> Mapping[str, Worker]:
        return self.dispatcher.workers

    @property
    def active(self) -> int:
        return self.dispatcher.active

    @property
    def queued(self) -> int:
        return self.dispatcher.queued

    @property
    def unread_handles(self) -> int:
        return self.dispatcher.unread_handles

    @property
    def inflight(self) -> Counter[str]:
        return Counter({name: len(worker.legs) for name, worker in self.workers.items()})

    @property
    def pairs(self) -> Pairs:
        return self.dispatcher.pairs

    @property
    def out_of_reach(self) -> set[str]:
        return self.dispatcher.out_of_reach

    @property
    def watched(self) -> list[Leg]:
        return self.dispatcher.watched
