"""Several gateways with one dispatcher, which is the first one's.

Each keeps its jobs in the production `OpenJobs`. What the followers report, and what they are
told to do, crosses a link.
"""

from collections.abc import Callable, Sequence
from random import Random
from typing import Final

from msgspec.structs import replace

from pdrouter.routing import events as m
from pdrouter.routing.dispatcher import Dispatcher
from pdrouter.routing.open_jobs import OpenJobs
from pdrouter.routing.types import Leg
from pdrouter.simulate.clock import Clock
from pdrouter.simulate.setup import Setup

# The followers notice the leader's silence within a second, and the heir waits for them to join.
HANDOVER_SECONDS: Final = 1.6


class Replicas:
    def __init__(
        self,
        setup: Setup,
        clock: Clock,
        rng: Random,
        new_dispatcher: Callable[[], Dispatcher],
        perform: Callable[[list[m.Action]], None],
    ) -> None:
        """Every action is given to `perform`, when it reaches its job's gateway."""
        self.dispatcher = new_dispatcher()
        self._link_seconds = setup.link_seconds
        self._clock = clock
        self._rng = rng
        self._new_dispatcher = new_dispatcher
        self._perform = perform
        self._gateways = [OpenJobs(self.dispatcher.workers) for _ in range(setup.gateways)]
        self._gateway_of: dict[int, int] = {}
        self._leader: int | None = 0
        if setup.handover_at is not None:
            clock.call_at(setup.handover_at, self._lose_leader)

    @property
    def watched(self) -> Sequence[Leg]:
        return [leg for jobs in self._gateways for leg in jobs.watched]

    def handle(self, event: m.Event, now: float) -> list[m.Action]:
        if isinstance(event, m.Arrived):
            job = replace(event.job, process=self._rng.randrange(len(self._gateways)))
            self._gateway_of[job.id] = job.process
            self._report(job.process, m.Arrived(job))
        elif isinstance(event, (m.Prefilled, m.FirstToken, m.Streamed, m.Finished, m.Failed)):
            self._report(self._gateway_of[event.leg.job], event)
        elif self._leader is not None:
            self._decide(event)
        return []

    def _report(self, gateway: int, event: m.RequestEvent) -> None:
        due: list[m.Action] = []
        jobs, now = self._gateways[gateway], self._clock.now
        is_news = jobs.report(event, now, due)
        if is_news and isinstance(event, m.Prefilled):
            decode = jobs.start_reserved(event.leg, now)
            if decode is not None:
                due.append(decode)
                event = replace(event, decoding=True)
        self._perform(due)
        if is_news:
            self._cross(gateway, lambda: self._decide(event))

    def _decide(self, event: m.Event) -> None:
        for action in self.dispatcher.handle(event, self._clock.now):
            self._send(action)

    def _send(self, action: m.Action) -> None:
        gateway = self._gateway_of[m.job_of(action)]
        self._cross(gateway, lambda: self._admit(gateway, action))

    def _admit(self, gateway: int, action: m.Action) -> None:
        due: list[m.Action] = []
        failed = self._gateways[gateway].admit(action, self._clock.now, due)
        self._perform(due)
        if failed is not None:
            self._cross(gateway, lambda: self._decide(failed))

    def _cross(self, gateway: int, arrive: Callable[[], None]) -> None:
        """Between a gateway and the leader, either way. What is on a link is lost with it."""
        leader = self._leader

        def if_still_leading(_: int) -> None:
            if self._leader == leader:
                arrive()

        if gateway == leader:
            arrive()
        elif leader is not None:
            self._clock.call_at(self._clock.now + self._link_seconds, if_still_leading)

    def _lose_leader(self, _: int) -> None:
        self._leader = None
        self._clock.call_at(self._clock.now + HANDOVER_SECONDS, self._take_over, 1)

    def _take_over(self, heir: int) -> None:
        lost, self.dispatcher, self._leader = self.dispatcher, self._new_dispatcher(), heir
        for name, worker in self.dispatcher.workers.items():  # A leader tells them every second.
            worker.latency.restore(lost.workers[name].latency.snapshot(), self._clock.now)
        for jobs in self._gateways:
            for recalled in jobs.recollections():
                self._decide(recalled)
        adoptions = [each for jobs in self._gateways for each in jobs.adoptions(self._clock.now)]
        for adopted in sorted(adoptions, key=lambda each: (each.placement is None, -each.waited)):
            self._decide(adopted)
