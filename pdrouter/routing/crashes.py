"""Tells a request that crashes engines from those that only run beside it.

A fault is a strike against its request until that worker's probes show it alive. A request with
two strikes is a suspect, and suspects run on different workers. So the third worker to die under a
request names it alone. Requests are known by a hash of their bodies, which a resend shares.

Workers are named here by `WorkerSpec.server`, so that a server's death counts once.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from math import inf

MOST_CRASHES = 3
REPORTS_TO_CLEAR = 2  # The first may be of a probe that began before the fault.
MAX_WAIT_SECONDS = 15.0  # For a worker to itself, or for probes. Then it shares one.
# An answer that ran so long on a new worker did not crash the ones before.
CLEARING_SECONDS = 30.0
BARRED_SECONDS = 600.0  # Then it gets one more worker.
MAX_REMEMBERED = 4096


@dataclass(slots=True, eq=False)
class Strike:
    worker: str
    alone: bool  # Whether its request was the only one there with so many strikes.
    reports_due: int = REPORTS_TO_CLEAR  # 0 once it is known whether the worker died.
    fatal: bool = False


@dataclass(slots=True, eq=False)
class History:
    """Of one request that has met a fault."""

    strikes: list[Strike] = field(default_factory=list)
    resent: bool = False  # Whether the same request has failed before.
    wait_ends: float = -inf
    on_trial: tuple[str, ...] = ()  # The workers of its attempt, if it is a suspect.
    alone: bool = False

    @property
    def count(self) -> int:
        return sum(strike.fatal or strike.reports_due > 0 for strike in self.strikes)

    @property
    def is_guilty(self) -> bool:
        fatal = [strike for strike in self.strikes if strike.fatal]
        return len(fatal) >= MOST_CRASHES and any(strike.alone for strike in fatal)

    @property
    def awaits_probes(self) -> bool:
        return self.count >= MOST_CRASHES and any(strike.reports_due for strike in self.strikes)


class Crashes:
    def __init__(self) -> None:
        # By fingerprint, the requests that ended unanswered: their strikes, and when.
        self.unanswered: OrderedDict[int, tuple[list[Strike], float]] = OrderedDict()
        self._open: dict[str, list[Strike]] = {}  # By worker.
        self._dead: set[str] = set()  # Routing tries a worker until it has failed several probes.
        self._on_trial: set[History] = set()

    def recall(self, fingerprint: int, now: float) -> History:
        """Of a request that is among `unanswered`."""
        strikes, ended = self.unanswered[fingerprint]
        if now > ended + BARRED_SECONDS:
            strikes = [strike for strike in strikes if strike.fatal][: MOST_CRASHES - 1]
        return History(list(strikes), resent=True, wait_ends=now + MAX_WAIT_SECONDS)

    def remember(self, fingerprint: int, history: History, now: float) -> None:
        """Its request ended unanswered. A refused resend does not prolong its bar."""
        if fingerprint and not self._bars(fingerprint, now):
            self.unanswered.pop(fingerprint, None)
            kept = [strike for strike in history.strikes if strike.fatal or strike.reports_due]
            self.unanswered[fingerprint] = (kept, now)
            if len(self.unanswered) > MAX_REMEMBERED:
                self.unanswered.popitem(last=False)

    def convicts(self, fingerprint: int, history: History, now: float) -> bool:
        return history.is_guilty or self._bars(fingerprint, now)

    def _bars(self, fingerprint: int, now: float) -> bool:
        return fingerprint in self.unanswered and self.recall(fingerprint, now).is_guilty

    def taken(self, history: History) -> Iterator[set[str]]:
        """For a suspect, the workers whose death would not tell of it. Then, for one that can wait
        no longer, those that would leave the most in doubt, in ever smaller sets."""
        if (count := history.count) < MOST_CRASHES - 1:
            return
        peers = (other for other in self._on_trial if other.count >= count)
        crowds = Counter(worker for other in peers for worker in set(other.on_trial))
        for most in sorted({0, *crowds.values()}):
            yield self._dead.union(self._open, (name for name in crowds if crowds[name] > most))

    def note_start(self, history: History, workers: tuple[str, ...]) -> None:
        if (taken := next(self.taken(history), None)) is None:
            return
        history.alone, history.on_trial = taken.isdisjoint(workers), workers
        for other in self._on_trial:
            other.alone &= other.count > history.count or set(workers).isdisjoint(other.on_trial)
        self._on_trial.add(history)

    def note_end(self, history: History) -> None:
        """Of an attempt."""
        self._on_trial.discard(history)
        history.on_trial, history.alone = (), False

    def note_fault(
        self, history: History, workers: Collection[str], answered_seconds: float, now: float
    ) -> None:
        """`workers` were running the request, and may have died."""
        if answered_seconds > CLEARING_SECONDS:
            history.strikes, history.alone = [], False
        history.wait_ends = now + MAX_WAIT_SECONDS
        for worker in workers:
            if not any(each.worker == worker and each.reports_due for each in history.strikes):
                history.strikes.append(strike := Strike(worker, history.alone))
                self._open.setdefault(worker, []).append(strike)

    def note_alive(self, worker: str) -> None:
        self._dead.discard(worker)
        strikes = self._open.pop(worker, ())
        for strike in strikes:
            strike.reports_due -= 1
        if still_open := [strike for strike in strikes if strike.reports_due]:
            self._open[worker] = still_open

    def note_gone(self, worker: str) -> None:
        self.note_dead(worker)
        self._dead.remove(worker)

    def note_dead(self, worker: str) -> None:
        self._dead.add(worker)
        for strike in self._open.pop(worker, ()):
            strike.reports_due, strike.fatal = 0, True
