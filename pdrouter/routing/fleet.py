"""The workers and pairs as a dispatcher knows them, kept up with reports and with time."""

from collections.abc import Callable, Set

from pdrouter.routing import events as m
from pdrouter.routing.crashes import Crashes
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.placement import NOBODY, Placer
from pdrouter.routing.suitability import Suitability
from pdrouter.routing.types import (
    Intent,
    Job,
)
from pdrouter.routing.worker import DOWN, Worker

REST_SECONDS = 10.0  # For a pair whose handoff failed, where no pair probe takes it up.


class Fleet:
    def __init__(self, placer: Placer, now: float) -> None:
        self.workers: dict[str, Worker] = {}
        self.placer = placer
        self.crashes = Crashes()
        self.suitability = Suitability()
        self._rest_ends = now

    def note_report(self, worker: Worker, report: m.WorkerReport, now: float) -> None:
        before, was_down, restarts = worker.eligibility, worker.health is DOWN, worker.restarts
        if (report.output_tokens or 0) > (worker.report.output_tokens or 0):
            worker.generated_at = now
        worker.note_report(report, now)
        self.review(worker, before, now)
        self.suitability.note_context(worker)
        went = was_down or worker.health is DOWN or worker.restarts > restarts
        if went or report.probe is m.Probe.UNHEALTHY:
            self.crashes.note_dead(worker.spec.server)
        elif report.probe in (m.Probe.HEALTHY, m.Probe.BUSY) and worker.name == worker.spec.server:
            self.crashes.note_alive(worker.name)  # Once, though every rank reports the probe.

    def ranks_of(self, servers: Set[str]) -> set[str]:
        return {name for name, worker in self.workers.items() if worker.spec.server in servers}

    def review(self, worker: Worker, eligibility_before: tuple[object, ...], now: float) -> None:
        if worker.eligibility != eligibility_before:
            self.placer.fleet_changed()
        elif not worker.is_trusted(now):
            self.placer.suspect(worker)

    def rest_pairs(self, names: Set[tuple[str, str]], job: Job, now: float) -> None:
        """Unless nothing else could serve such a job, since the fault may be the job's own."""
        pairs = self.placer.pairs
        if not (names := {each for each in names if pairs.allows(*each)}):
            return
        self.set_pairs(pairs.with_resting(pairs.resting | names))
        if self.placer.can_serve(job, self.workers.values(), NOBODY):
            self._rest_ends = now + REST_SECONDS
        else:
            self.set_pairs(pairs)

    def set_pairs(self, pairs: Pairs) -> None:
        self.placer.pairs = pairs
        self.placer.fleet_changed()

    def tick(self, seconds: float, now: float, holders: Callable[[], list[str]]) -> None:
        for worker in self.workers.values():
            worker.tick(seconds, now)
            if worker.whole_only_until is not None and now >= worker.whole_only_until:
                worker.whole_only_until = None
                self.placer.fleet_changed()
        self._forget_leavers(now, holders)
        self.suitability.tick(now)
        if self.placer.pairs.resting and now >= self._rest_ends:
            self.set_pairs(self.placer.pairs.with_resting(frozenset()))

    def _forget_leavers(self, now: float, holders: Callable[[], list[str]]) -> None:
        """An operator may stop a worker as soon as it is gone, so it stays while it holds KV."""
        idle = {w.name for w in self.workers.values() if not w.legs and w.intent is Intent.LEAVE}
        if idle:
            for name in idle.difference(holders()):
                self.suitability.note_departure(worker := self.workers.pop(name), now)
                self.crashes.note_gone(worker.spec.server)
                self.placer.fleet_changed()
