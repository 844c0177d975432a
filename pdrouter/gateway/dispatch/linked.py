"""The door to a dispatcher that several processes share, and that may move from one to another.

While another process leads, the dispatcher here is kept warm, and has only the jobs that the
leader declined.
"""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from pdrouter.config.settings import Settings
from pdrouter.gateway.dispatch.hub import Hub, Seat, Told
from pdrouter.gateway.dispatch.local import Dispatch
from pdrouter.routing import events as m
from pdrouter.routing.open_jobs import OpenJobs
from pdrouter.routing.types import TICK_SECONDS, Fault, Intent, Leg


def _nobody(_: object) -> None:
    """The next leader will hear how things stand by then."""


class LinkedDispatch(Dispatch):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.hub = Hub(self.dispatcher, self._now)
        self.on_unreachable: Callable[[str], None] = _nobody
        self._jobs = OpenJobs(self.workers)
        self._seat = Seat(0, self.perform, _nobody)
        self._send: Callable[[Told], None] | None = _nobody  # None while this process leads.
        self._leaving: set[str] = set()
        self._ticked = self._read_until = self._now()

    def lead(self) -> None:
        self._send = None
        self._hand_over(lambda event: self.hub.tell(self._seat, event))

    def follow(self, send: Callable[[Told], None]) -> None:
        self._send = send
        self._hand_over(send)

    def detach(self, *others: Seat) -> None:
        """Until `lead` or `follow`, no job is placed."""
        self._send = self.on_unreachable = _nobody
        self.hub.leave(self._seat, *others)

    def keep(self, job: int) -> None:
        """The leader does not list this job's workers."""
        if job in self._jobs:
            self.hub.tell(self._seat, self._jobs.adoption(job, self._now()))

    def tell(self, event: m.Event) -> None:
        if not isinstance(event, m.RequestEvent):
            self._tell_of_fleet(event)
            return
        due: list[m.Action] = []
        now = self._read_until if isinstance(event, m.Prefilled) else self._now()
        is_news = self._jobs.report(event, now, due)
        if due:
            self.on_actions(due)
        if not is_news:
            return
        if isinstance(event, m.Prefilled) and (
            decode := self._jobs.start_reserved(event.leg, self._now())
        ):
            self._pass_on(replace(event, decoding=True))
            self.on_actions([decode])
        else:
            self._pass_on(event)

    def perform(self, actions: list[m.Action]) -> None:
        due: list[m.Action] = []
        now = self._now()
        failures = [self._jobs.admit(action, now, due) for action in actions]
        if due:
            self.on_actions(due)
        for failure in filter(None, failures):
            self._pass_on(failure)

    def _hand_over(self, send: Callable[[Told], None]) -> None:
        # Running legs go first, so that no waiting job is given their room.
        for adoption in sorted(self._jobs.adoptions(self._now()), key=lambda it: not it.placement):
            send(adoption)
        for recollection in self._jobs.recollections():
            send(recollection)

    def _pass_on(self, event: m.RequestEvent) -> None:
        kept = self._seat.jobs
        if self._send is None or (kept and _job_of(event) in kept):
            self.hub.tell(self._seat, event)
        elif isinstance(event, m.Failed) and event.fault is Fault.UNREACHABLE:
            self.on_unreachable(event.leg.worker)
            self._send(replace(event, blames=False))
        else:
            self._send(event)

    def _tell_of_fleet(self, event: m.Event) -> None:
        if isinstance(event, m.IntentChanged) and event.intent is Intent.LEAVE:
            # The dispatcher here would forget it at once, not knowing of the leader's legs.
            self._leaving.add(event.worker)
            event = replace(event, intent=Intent.DRAIN)
        self.hub.handle(event)

    def _tick(self) -> None:
        now = self._now()
        # After a pause, replies that came during it may still be unread.
        self._read_until = now if now < self._ticked + 2 * TICK_SECONDS else self._ticked
        self._ticked = now
        if self._leaving:
            for worker in self._leaving.difference(self.inflight, self._jobs.holders()):
                self._leaving.remove(worker)
                self.hub.handle(m.IntentChanged(worker, Intent.LEAVE))
        super()._tick()

    @property
    def leads(self) -> bool:
        return self._send is None

    @property
    def active(self) -> int:
        return len(self._jobs)

    @property
    def queued(self) -> int:
        return self._jobs.queued

    @property
    def unread_handles(self) -> int:
        return self._jobs.unread_handles

    @property
    def inflight(self) -> Counter[str]:
        return Counter(self._jobs.workers_in_use())

    @property
    def out_of_reach(self) -> set[str]:
        # A process that once led still has the flags of that time.
        return self.dispatcher.out_of_reach if self.leads else set()

    @property
    def watched(self) -> list[Leg]:
        return self._jobs.watched


def _job_of(event: m.RequestEvent) -> int:
    if isinstance(event, m.Arrived):
        return event.job.id
    return event.job if isinstance(event, m.ClientLeft) else event.leg.job
