"""ThunderAgent's rule (arXiv 2602.13692), with the default thresholds of its port in Dynamo.

A session stays on one worker, and its context counts against that worker's KV memory even between
turns. A worker that is too full pauses sessions, shortest first, and their next turns wait until
some worker has room. The rule is told each request's session, and which turn is its last.
"""

from collections.abc import Sequence
from typing import Final

from bench.peer_rules.peer_rules import Rule
from bench.routing.peers import Books, PeerGateway
from pdrouter.routing import events as m
from pdrouter.routing.types import Job, Slo
from pdrouter.workloads.request import Request

PAUSE_ABOVE: Final = 0.95  # These three are shares of a worker's KV memory.
PAUSE_DOWN_TO: Final = 0.80
RESUME_UP_TO: Final = 0.85
SPARE_TOKENS: Final = 100  # For each session.
ROUND_SECONDS: Final = 5.0
LONGEST_PAUSE_SECONDS: Final = 1800.0


class Session:
    def __init__(self) -> None:
        self.tokens = 0
        self.turns = 0
        self.worker: Books | None = None  # None while it is paused.
        self.running = False
        self.to_pause = False  # When its turn ends.
        self.waiting: Job | None = None
        self.waiting_since = 0.0


class ThunderAgent(PeerGateway):
    def __init__(self, requests: Sequence[Request]) -> None:
        super().__init__(Rule(Slo()))
        self._requests = requests
        self._followed: set[int] = set()
        self._read = 0
        self._sessions: dict[int, Session] = {}  # By the latest request of each.
        self._paused: dict[Session, None] = {}
        self._used: dict[str, int] = {}
        self._next_round = ROUND_SECONDS

    def arrive(self, job: Job, now: float) -> list[m.Action]:
        follows = self._requests[job.id].follows
        session = self._sessions[job.id] = (
            Session() if follows is None else self._sessions.pop(follows)
        )
        self._resize(session, job.tokens)
        session.turns += 1
        if follows is None:
            roomy = [w for w in self.workers.values() if self._room(w, 1.0) >= session.tokens]
            if roomy and not self._paused:
                self._place(session, min(roomy, key=lambda w: self._used.get(w.name, 0)))
            else:
                self._paused[session] = None
        session.waiting, session.waiting_since = job, now
        return self._start(session)

    def finish(self, job: Job, tokens: int) -> None:
        session = self._sessions[job.id]
        session.running = False
        self._resize(session, job.tokens + tokens)
        if self._is_last(job.id):
            self._evict(self._sessions.pop(job.id))
        elif session.to_pause:
            self._pause(session)

    def tick(self, now: float) -> list[m.Action]:
        if now < self._next_round:
            return []
        self._next_round += ROUND_SECONDS
        actions = self._resume(now)
        for worker in self.workers.values():
            if self._room(worker, PAUSE_ABOVE) < 0:
                self._relieve(worker)
        return actions

    def _resume(self, now: float) -> list[m.Action]:
        """The most urgent that fit the fleet, and of those the longest first."""
        room = sum(max(0, self._room(w, RESUME_UP_TO)) for w in self.workers.values())
        chosen: list[Session] = []
        for session in sorted(self._paused, key=_urgency):
            if session.tokens <= room or _is_overdue(session, now):
                chosen.append(session)
                room -= session.tokens
        actions: list[m.Action] = []
        for session in sorted(chosen, key=lambda each: -each.tokens):
            worker = max(self.workers.values(), key=lambda w: self._room(w, RESUME_UP_TO))
            if self._room(worker, RESUME_UP_TO) >= session.tokens or _is_overdue(session, now):
                del self._paused[session]
                self._place(session, worker)
                actions += self._start(session)
        return actions

    def _relieve(self, worker: Books) -> None:
        here = [session for session in self._sessions.values() if session.worker is worker]
        excess = -self._room(worker, PAUSE_DOWN_TO) - sum(s.tokens for s in here if s.to_pause)
        for session in sorted(here, key=lambda each: (each.running, each.tokens)):
            if excess > 0 and not session.to_pause:
                excess -= session.tokens
                session.to_pause = True
                if not session.running:
                    self._pause(session)

    def _start(self, session: Session) -> list[m.Action]:
        job, worker = session.waiting, session.worker
        if job is None or worker is None:
            return []
        session.waiting, session.running = None, True
        return [self.start_whole(job, worker)]

    def _room(self, worker: Books, share: float) -> int:
        return int(share * worker.kv_tokens) - self._used.get(worker.name, 0)

    def _resize(self, session: Session, tokens: int) -> None:
        if session.worker is not None:
            self._used[session.worker.name] += tokens + SPARE_TOKENS - session.tokens
        session.tokens = tokens + SPARE_TOKENS

    def _place(self, session: Session, worker: Books) -> None:
        session.worker = worker
        self._used[worker.name] = self._used.get(worker.name, 0) + session.tokens

    def _evict(self, session: Session) -> None:
        assert session.worker is not None
        self._used[session.worker.name] -= session.tokens
        session.worker, session.to_pause = None, False

    def _pause(self, session: Session) -> None:
        self._evict(session)
        self._paused[session] = None

    def _is_last(self, index: int) -> bool:
        while self._read < len(self._requests):  # A run may add requests as it goes.
            if (follows := self._requests[self._read].follows) is not None:
                self._followed.add(follows)
            self._read += 1
        return index not in self._followed


def _urgency(session: Session) -> tuple[int, int]:
    """Those with a turn waiting, then new ones, then those that are running a tool."""
    return 2 if session.waiting is None else int(session.turns == 1), session.tokens


def _is_overdue(session: Session, now: float) -> bool:
    return session.waiting is not None and now - session.waiting_since > LONGEST_PAUSE_SECONDS
