"""What only some of a model's workers can serve: a stored response, a long prompt, a model that
they do not list. All of it is advice. A worker that declines a request sends it on to another."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from math import inf

from pdrouter.routing.types import Fault, Job
from pdrouter.routing.worker import Worker

MAX_STORED = 131_072
MAX_UNLISTED_MODELS = 256
LACKING_SECONDS = 60.0
DEPARTED_SECONDS = 1800.0  # Long enough for a new pod to load a large model.


class Suitability:
    def __init__(self) -> None:
        self.shortest_context = inf
        self._holders: OrderedDict[int, str] = OrderedDict()  # By a hash of the response's id.
        # By a hash of a model's name, the workers that list no models and have declined it.
        self.lacking: dict[int, set[str]] = {}
        self._lacking_until = -inf
        self._departed: dict[str, float] = {}

    def unsuited(self, job: Job, fleet: Collection[Worker]) -> set[str]:
        """The workers to use only if no other can serve the job."""
        if (holder := self._holders.get(job.stored)) is not None:
            self._holders.move_to_end(job.stored)
            return {worker.name for worker in fleet if worker.name != holder}
        short = {worker.name for worker in fleet if worker.context_tokens < job.context_tokens}
        return short.union(self.lacking.get(hash(job.model), ()))

    def note_stored(self, response: int, worker: str) -> None:
        self._holders[response] = worker
        if len(self._holders) > MAX_STORED:
            self._holders.popitem(last=False)

    def note_declined(
        self, job: Job, worker: Worker, fault: Fault, fleet: Iterable[Worker]
    ) -> set[str]:
        """Returns the workers that would decline it too, that one included."""
        if fault is Fault.TOO_LONG and worker.context_tokens < inf:
            return {other.name for other in fleet if other.context_tokens <= worker.context_tokens}
        may_lack_model = fault is Fault.DECLINED and worker.models is None and not job.stored
        if may_lack_model and job.runs_model and len(self.lacking) < MAX_UNLISTED_MODELS:
            self.lacking.setdefault(hash(job.model), set()).add(worker.name)
        return {worker.name}

    def note_context(self, worker: Worker) -> None:
        self.shortest_context = min(self.shortest_context, worker.context_tokens)

    def note_departure(self, worker: Worker, now: float) -> None:
        self._departed.update(dict.fromkeys(worker.models or (), now + DEPARTED_SECONDS))

    def may_return(self, model: str | None) -> bool:
        """Whether a worker that listed the model left lately, as a pod does when it restarts."""
        return model in self._departed

    def tick(self, now: float) -> None:
        if now >= self._lacking_until:
            self.lacking, self._lacking_until = {}, now + LACKING_SECONDS
            self._departed = {model: end for model, end in self._departed.items() if end > now}
