"""Who is able to do what for one kind of job. It stands until the fleet changes.

The pair probe asks `sides` and `conflict` too, so it tries the pairs that routing would use.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Protocol, TypeVar

from kvtransfer.format import Fit, KvClaim, negotiate
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.types import Job, Mode, Placement, Role, Why, WorkerSpec
from pdrouter.routing.worker import Worker


class Member(Protocol):
    """All that decides whom a worker may pair with, short of a probe."""

    @property
    def spec(self) -> WorkerSpec: ...

    @property
    def models(self) -> Collection[str] | None: ...

    @property
    def kv(self) -> KvClaim: ...


_M = TypeVar("_M", bound=Member)


def sides(able: Iterable[_M], mode: Mode, lends: bool) -> tuple[list[_M], list[_M]]:
    """Of workers that can take a leg, those that take a prefill leg and those that take a decode.

    The role `both` stands in for a missing role. With `lends`, or in `split` mode, it takes either.
    """
    by_role: dict[Role, list[_M]] = {Role.PREFILL: [], Role.DECODE: [], Role.BOTH: []}
    for worker in () if mode is Mode.WHOLE else able:
        by_role[worker.spec.role].append(worker)
    prefill, decode, both = by_role.values()
    if mode is Mode.SPLIT or lends:
        prefill, decode = prefill + both, decode + both
    elif prefill or decode:
        prefill, decode = prefill or both, decode or both
    return prefill, decode if prefill else []


def conflict(prefill: Member, decode: Member) -> str | None:
    """Why KV cannot go from one to the other by what they state, and then the remedy."""
    if prefill.spec.dialect != decode.spec.dialect:
        return (
            f"{prefill.spec.dialect} cannot hand KV to {decode.spec.dialect}. "
            "Run the same engine and connector on both"
        )
    ours, theirs = prefill.models, decode.models
    if ours and theirs and not any(model in theirs for model in ours):
        return (
            f"one serves {min(ours)!r} and the other {min(theirs)!r}. "
            "Run the same model under the same name on both"
        )
    if prefill.kv == decode.kv:
        return None
    negotiation = negotiate(prefill.kv, decode.kv)
    return negotiation.reason if negotiation.fit is Fit.INCOMPATIBLE else None


def revisions_differ(one: str, other: str) -> bool:
    """Then only a probe can pair them. An unknown revision is empty, and differs from none."""
    return bool(one and other) and one != other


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
        self._matches: dict[tuple[object, ...], list[Worker]] = {}
        if not job.runs_model:
            self.decoders = list(workers)
        elif mode is Mode.WHOLE:
            self.decoders = [w for w in workers if w.spec.serves_whole]
        else:
            self._take_sides(lends)
        self.consumes = set(self.kv_consumers)

    def _take_sides(self, lends: bool) -> None:
        able = [w for w in self.workers if w.takes_legs and w.spec.dialect in self.job.split_by]
        self.prefillers, self.kv_consumers = sides(able, self.mode, lends)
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
            alike = self.prefillers_like(decoder) if decoder in self.consumes else []
            partners = self._partners[decoder] = [p for p in alike if self.may_pair(p, decoder)]
        return partners

    def may_pair(self, prefiller: Worker, consumer: Worker) -> bool:
        """For two workers that `prefillers_like` or `consumers_like` has matched."""
        return prefiller is not consumer and self.pairs.allows(prefiller.name, consumer.name)

    # Like workers share these lists, so that a large fleet is not gone through once for each.

    def prefillers_like(self, consumer: Worker) -> list[Worker]:
        """The partners of every consumer with this one's format and proofs."""
        groups = self.pairs.as_decode(consumer.name)
        key = (Role.DECODE, groups, *_stated(consumer))
        if key not in self._matches:
            proven = (p for p in self.prefillers if groups & self.pairs.as_prefill(p.name))
            self._matches[key] = [p for p in proven if self._fit(p, consumer)]
        return self._matches[key]

    def consumers_like(self, prefiller: Worker) -> list[Worker]:
        """The consumers of every prefill worker with this one's format and proofs."""
        groups = self.pairs.as_prefill(prefiller.name)
        key = (Role.PREFILL, groups, *_stated(prefiller))
        if key not in self._matches:
            proven = (c for c in self.kv_consumers if groups & self.pairs.as_decode(c.name))
            self._matches[key] = [c for c in proven if self._fit(prefiller, c)]
        return self._matches[key]

    def _fit(self, prefiller: Worker, consumer: Worker) -> bool:
        apart = revisions_differ(prefiller.report.revision, consumer.report.revision)
        return (self.pairs.are_probed or not apart) and not conflict(prefiller, consumer)

    def whole_on(self, worker: Worker) -> Placement:
        mode = self.mode
        if mode is Mode.WHOLE or (mode is Mode.AUTO and worker.spec.role is Role.BOTH):
            why = Why.WHOLE_PREFERRED
        elif worker.spec.dialect not in self.job.split_by:
            why = Why.UNSPLITTABLE
        elif worker in self.consumes and not self.partners(worker) and self._has_a_fit(worker):
            why = Why.UNPROVEN
        else:
            why = Why.NO_PARTNER
        return Placement(None, worker.name, why)

    def _has_a_fit(self, consumer: Worker) -> bool:
        return any(p is not consumer and self._fit(p, consumer) for p in self.prefillers)


def _stated(worker: Worker) -> tuple[object, ...]:
    return worker.spec.dialect, worker.models, worker.kv, worker.report.revision
