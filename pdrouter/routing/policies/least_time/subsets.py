"""Candidates in subsets of a few workers, so that a fleet's size costs a decision no time."""

from collections.abc import Iterator, Set
from itertools import islice
from typing import Final

from pdrouter.routing.candidates import Candidates
from pdrouter.routing.types import Mode, Obstacle, Role
from pdrouter.routing.worker import Worker

SUBSET_WORKERS: Final = 16


class Candidate:
    """A worker's part in a subset."""

    def __init__(self, worker: Worker, candidates: Candidates) -> None:
        self.worker = worker
        self.name = worker.name
        self.latency = worker.latency
        self.prompts, self.batch = worker.latency.prompts, worker.latency.batch
        self.partners = set(candidates.partners(worker))
        prefills = any(worker in candidates.partners(other) for other in candidates.kv_consumers)
        self.decodes = worker in candidates.decoders
        alone = self.decodes and worker.spec.serves_whole
        self.serves_whole = alone and not (self.partners and candidates.mode is Mode.SPLIT)
        self.computes = prefills or self.serves_whole
        self.pairs = prefills or bool(self.partners)
        self.lends = prefills and self.decodes  # An answer there is at the cost of others' prompts.
        # The operator meant it to receive, so only measured times may say otherwise.
        stands_in = all(other.spec.role is not Role.DECODE for other in candidates.kv_consumers)
        self.meant_to_decode = any(
            worker.spec.role is Role.DECODE or (stands_in and partner.spec.role is Role.PREFILL)
            for partner in self.partners
        )
        # What the search under way has found, in seconds. First of the prompt, then of the answer.
        self.usable = self.is_free = self.is_judged = self.packs = False
        self.cached = -1  # Tokens, if they were looked up.
        self.backlog = self.seconds = self.ready = self.stall = self.eviction = 0.0
        self.least_cost = self.cost = 0.0
        self.obstacle: Obstacle | None = None
        self.step = self.answer_cost = 0.0
        self.answer_obstacle: Obstacle | None = None


class Subset:
    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        self.members = [Candidate(worker, candidates) for worker in candidates.workers]
        self.decoders = [candidate for candidate in self.members if candidate.decodes]
        self.labelled = any(worker.spec.topology for worker in candidates.workers)
        computing = {each.worker for each in self.members if each.computes and not each.decodes}
        computing |= {worker for each in self.decoders for worker in each.partners}
        # Whether every decoder can take KV from the same workers, and at the same distance.
        self.is_regular = not self.labelled and all(
            computing - {each.worker} == each.partners and (each.lends or not each.computes)
            for each in self.decoders
        )

    def serves_without(self, skip: Set[str], any_role: bool = True) -> bool:
        return any(
            (decoder.serves_whole and (any_role or not decoder.meant_to_decode))
            or any(partner.name not in skip for partner in decoder.partners)
            for decoder in self.decoders
            if decoder.name not in skip
        )

    @property
    def depth(self) -> float:
        return sum([len(candidate.worker.legs) for candidate in self.members]) / len(self.members)


class Subsets:
    """Each gets a like share of each role. A scarce role's workers are in several."""

    def __init__(self, candidates: Candidates) -> None:
        count = -(-len(candidates.workers) // SUBSET_WORKERS)
        roles = [[w for w in candidates.workers if w.spec.role is role] for role in Role]
        parts = [candidates] if count <= 1 else []
        for index in range(0 if parts else count):
            members = [w for role in roles if role for w in role[index % len(role) :: count]]
            parts.append(_with_partners(members, candidates, index))
        self.all = [subset for subset in map(Subset, parts) if subset.serves_without(set())]
        self.by_worker = {
            candidate.worker.name: subset for subset in self.all for candidate in subset.members
        }


def _with_partners(members: list[Worker], fleet: Candidates, turn: int) -> Candidates:
    """A worker whose partners all fell to other subsets brings one of them along."""
    part = Candidates(members, fleet.job, fleet.mode, fleet.pairs, lends=True)
    paired = {prefiller for worker in members for prefiller in part.partners(worker)}
    added: list[Worker] = []
    for worker in members:
        if worker in fleet.consumes and not part.partners(worker):
            others = _from(turn, fleet.prefillers_like(worker))
            added += islice((other for other in others if fleet.may_pair(other, worker)), 1)
        if worker.spec.role is Role.PREFILL and worker in part.prefillers and worker not in paired:
            others = _from(turn, fleet.consumers_like(worker))
            added += islice((other for other in others if fleet.may_pair(worker, other)), 1)
    if not added:
        return part
    return Candidates([*dict.fromkeys(members + added)], fleet.job, fleet.mode, fleet.pairs, True)


def _from(turn: int, workers: list[Worker]) -> Iterator[Worker]:
    return (workers[(turn + step) % len(workers)] for step in range(len(workers)))
