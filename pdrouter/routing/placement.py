"""Which workers are considered for a job, before a policy picks among them."""

from collections.abc import Collection, Set

from pdrouter.routing.candidates import Candidates
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.policies.base import Decision, Policy, Wait
from pdrouter.routing.types import Intent, Job, Mode, Refusal
from pdrouter.routing.worker import Worker

MAX_CACHED_KINDS = 256  # One for each model and kind of request.
UNLISTED = ""  # Stands for every model that no worker lists, so that no client's text is kept.
NOBODY: Set[str] = frozenset()


class Snapshot:
    """What has been worked out from the fleet. It holds until the fleet changes."""

    def __init__(self, fleet: Collection[Worker]) -> None:
        lists = {worker.models for worker in fleet if worker.models is not None}
        self.has_lists = bool(lists)
        self.models = {model for models in lists for model in models}
        self.bases = {m for w in fleet if w.spec.takes_adapter_suffix for m in w.models or ()}
        self.awaits_report = any(w.intent is Intent.SERVE and not w.has_reported for w in fleet)
        self.suspects = {worker for worker in fleet if worker.takes_work}  # Thinned as it is read.
        self.candidates: dict[tuple[str | None, frozenset[str], bool], Candidates] = {}

    def stand_in_for(self, model: str) -> str:
        """A name that the same workers serve, for a model that none lists."""
        base = model.partition(":")[0]
        return f"{base}:" if base in self.bases else UNLISTED

    def doubted(self, now: float) -> Set[str]:
        if not self.suspects:
            return NOBODY
        self.suspects = {w for w in self.suspects if w.breaker.tripped or not w.is_trusted(now)}
        return {worker.name for worker in self.suspects if not worker.is_trusted(now)}


class Placer:
    def __init__(self, mode: Mode, policy: Policy) -> None:
        self.policy = policy
        self.pairs = Pairs()
        self._mode = mode
        self._snapshot: Snapshot | None = None

    def fleet_changed(self) -> None:
        """Due whenever a worker's `eligibility` changes, or `pairs` does."""
        self._snapshot = None

    def suspect(self, worker: Worker) -> None:
        """Due after a fault or a missed probe. Doubts come and go too fast to rebuild for each."""
        if self._snapshot is not None and worker.takes_work:
            self._snapshot.suspects.add(worker)

    def place(
        self,
        job: Job,
        fleet: Collection[Worker],
        avoid: Set[str],
        now: float,
        waited: float | None = None,
        barred: Set[str] = NOBODY,
    ) -> Decision:
        candidates = self.candidates(job, fleet)
        if not isinstance(candidates, Candidates):
            return candidates
        assert self._snapshot is not None
        skip = self._snapshot.doubted(now)
        if barred and not _can_serve(candidates, barred):
            return Wait() if self._snapshot.awaits_report else Refusal.NO_WORKER
        if skip or avoid or barred:
            # A worker that is doubted, or has failed this job, is still better than a refusal.
            choices = (skip | avoid | barred, avoid | barred, barred)
            skip = next(s for s in choices if _can_serve(candidates, s))
        return self.policy.choose(job, candidates, skip, now, waited)

    def can_serve(self, job: Job, fleet: Collection[Worker], without: Set[str]) -> bool:
        candidates = self.candidates(job, fleet)
        return isinstance(candidates, Candidates) and _can_serve(candidates, without)

    def candidates(self, job: Job, fleet: Collection[Worker]) -> Candidates | Wait | Refusal:
        """Those that can serve the job. With none, it waits if news that is due may bring some."""
        snapshot = self._snapshot
        if snapshot is None or len(snapshot.candidates) > MAX_CACHED_KINDS:
            snapshot = self._snapshot = Snapshot(fleet)
        model = job.model
        if model is not None and model not in snapshot.models:
            model = snapshot.stand_in_for(model)
        kind = (model, job.split_by, job.runs_model)
        candidates = snapshot.candidates.get(kind)
        if candidates is None:
            serving = [worker for worker in fleet if worker.takes_work and worker.serves(model)]
            sample = Job(0, model, 0, split_by=job.split_by, runs_model=job.runs_model)
            candidates = Candidates(serving, sample, self._mode, self.pairs, self.policy.lends)
            snapshot.candidates[kind] = candidates
        if _can_serve(candidates, NOBODY):
            return candidates
        if snapshot.awaits_report or (self.pairs.pending and candidates.kv_consumers):
            return Wait()
        if candidates.decoders:
            return Refusal.KV_MISMATCH
        unknown = model == UNLISTED and snapshot.has_lists and not candidates.workers
        return Refusal.UNKNOWN_MODEL if unknown else Refusal.NO_WORKER


def _can_serve(candidates: Candidates, skip: Set[str]) -> bool:
    """Whether there is any placement without those workers, once there is room."""
    for decoder in candidates.decoders:
        if decoder.name not in skip and (
            decoder.spec.serves_whole
            or not candidates.job.runs_model
            or any(partner.name not in skip for partner in candidates.partners(decoder))
        ):
            return True
    return any(worker.name not in skip for worker in candidates.stand_ins)
