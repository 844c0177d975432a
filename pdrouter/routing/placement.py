"""Which workers are considered for a job, before a policy picks among them."""

from collections.abc import Collection

from pdrouter.routing.candidates import Candidates
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.policies.base import Decision, Policy
from pdrouter.routing.types import Choice, Job, Mode, Refusal
from pdrouter.routing.worker import Worker

MAX_CACHED_KINDS = 256  # One for each model and kind of request.

Kind = tuple[str | None, frozenset[str], bool]


class Placer:
    def __init__(self, mode: Mode, policy: Policy) -> None:
        self.policy = policy
        self.pairs = Pairs()
        self._mode = mode
        self._kept: dict[Kind, Candidates] = {}
        self._kept_until = float("inf")

    def fleet_changed(self) -> None:
        """Due whenever a worker's `standing` changes, or `pairs` does."""
        self._kept.clear()
        self._kept_until = float("inf")

    def place(
        self,
        job: Job,
        fleet: Collection[Worker],
        avoid: Collection[str],
        now: float,
        waited: float | None = None,
    ) -> Decision:
        if not avoid:
            decision = self.policy.choose(job, self._trusted(job, fleet, now), now, waited)
            if isinstance(decision, Choice) or not _found_nobody(decision):
                return decision
        serving = [w for w in fleet if w.takes_work and w.serves(job.model)]
        if not serving:
            return Refusal.UNKNOWN_MODEL if _nobody_lists(job.model, fleet) else Refusal.NO_WORKER
        untried = [w for w in serving if w.name not in avoid]
        trusted = [w for w in untried if w.is_trusted(now)]
        # A doubted worker is still better than a refusal.
        for workers in (trusted, untried, serving) if avoid else (serving,):
            decision = self.policy.choose(job, self._candidates(workers, job), now, waited)
            if not _found_nobody(decision):
                break
        return decision

    def _trusted(self, job: Job, fleet: Collection[Worker], now: float) -> Candidates:
        if now >= self._kept_until or len(self._kept) > MAX_CACHED_KINDS:
            self.fleet_changed()
        kind = (job.model, job.split_by, job.runs_model)
        candidates = self._kept.get(kind)
        if candidates is None:
            trusted = [
                w for w in fleet if w.takes_work and w.serves(job.model) and w.is_trusted(now)
            ]
            candidates = self._kept[kind] = self._candidates(trusted, job)
            reopenings = [w.breaker.shut_until for w in fleet if not w.breaker.admits(now)]
            self._kept_until = min([self._kept_until, *reopenings])
        return candidates

    def _candidates(self, workers: list[Worker], job: Job) -> Candidates:
        return Candidates(workers, job, self._mode, self.pairs, self.policy.lends)


def _found_nobody(decision: Decision) -> bool:
    return decision is Refusal.NO_WORKER or decision is Refusal.KV_MISMATCH


def _nobody_lists(model: str | None, fleet: Collection[Worker]) -> bool:
    lists = [worker.models for worker in fleet if worker.models is not None]
    return model is not None and bool(lists) and not any(model in models for models in lists)
