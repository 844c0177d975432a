"""Who is able to do what for one kind of job. It stands until the fleet changes."""

from collections.abc import Sequence

from kvtransfer.format import Fit, negotiate
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.types import Job, Mode, Placement, Role, Why
from pdrouter.routing.worker import Worker


class Candidates:
    def __init__(
        self, workers: Sequence[Worker], job: Job, mode: Mode, pairs: Pairs, lends: bool
    ) -> None:
        """With `lends`, the role `both` takes either leg in `auto` mode too."""
        self.workers = workers
        self.job = job
        self.mode = mode
        self.pairs = pairs
        self.prefillers: list[Worker] = []
        self.kv_consumers: list[Worker] = []
        self.stand_ins: list[Worker] = []  # They serve whole if no decoder can take the job.
        self.memo: object = None  # What a policy has worked out from it.
        self._partners: dict[Worker, list[Worker]] = {}
        if not job.runs_model:
            self.decoders = list(workers)
        elif mode is Mode.WHOLE:
            self.decoders = [w for w in workers if w.spec.serves_whole]
        else:
            self._take_sides(lends)
        self.consumes = set(self.kv_consumers)

    def _take_sides(self, lends: bool) -> None:
        by_role: dict[Role, list[Worker]] = {Role.PREFILL: [], Role.DECODE: [], Role.BOTH: []}
        for worker in self.workers:
            if worker.takes_legs and worker.spec.dialect in self.job.split_by:
                by_role[worker.spec.role].append(worker)
        prefill, decode, both = by_role.values()
        if self.mode is Mode.SPLIT or lends:
            prefill, decode = prefill + both, decode + both
        elif prefill or decode:
            prefill, decode = prefill or both, decode or both
        self.prefillers, self.kv_consumers = prefill, decode if prefill else []
        consumes = set(self.kv_consumers)
        self.decoders = [
            w
            for w in self.workers
            if w.spec.role is not Role.PREFILL and (w.spec.serves_whole or w in consumes)
        ]
        self.stand_ins = [
            w for w in self.workers if w.spec.role is Role.PREFILL and w.spec.serves_whole
        ]

    def partners(self, decoder: Worker) -> list[Worker]:
        """Those that may prefill for it."""
        partners = self._partners.get(decoder)
        if partners is None:
            prefillers = self.prefillers if decoder in self.consumes else []
            partners = self._partners[decoder] = [s for s in prefillers if self._fit(s, decoder)]
        return partners

    def _fit(self, prefiller: Worker, consumer: Worker) -> bool:
        models = consumer.models
        return (
            prefiller is not consumer
            and prefiller.spec.dialect == consumer.spec.dialect
            and not (models and prefiller.models and models.isdisjoint(prefiller.models))
            and self.pairs.allows(prefiller.name, consumer.name)
            and (
                prefiller.kv == consumer.kv
                or negotiate(prefiller.kv, consumer.kv).fit is not Fit.INCOMPATIBLE
            )
        )

    def whole_on(self, worker: Worker) -> Placement:
        mode = self.mode
        if mode is Mode.WHOLE or (mode is Mode.AUTO and worker.spec.role is Role.BOTH):
            why = Why.WHOLE_PREFERRED
        elif worker.spec.dialect not in self.job.split_by:
            why = Why.UNSPLITTABLE
        else:
            why = Why.NO_PARTNER
        return Placement(None, worker.name, why)
