"""Workers as the probe sees them, and which of them routing could pair."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from kvtransfer.format import Fit, KvClaim, negotiate
from pdrouter.config.workers import ServerConfig
from pdrouter.engines.base import Peer
from pdrouter.engines.models import Card, context_tokens
from pdrouter.routing.candidates import conflict, sides
from pdrouter.routing.types import Mode, Role, WorkerSpec

Kind = tuple[object, ...]


@dataclass(frozen=True, eq=False)
class ProbedWorker:
    """A healthy server, or one of its data-parallel ranks."""

    server: ServerConfig
    spec: WorkerSpec
    peer: Peer
    cards: Sequence[Card]  # As it lists them, so adapters come last. Empty if unknown.
    kv: KvClaim
    revision: str  # Empty if unknown.

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def pool(self) -> str:
        return self.server.pool.name

    @cached_property
    def models(self) -> tuple[str, ...]:
        return tuple(card["id"] for card in self.cards)

    @property
    def context_tokens(self) -> int | None:
        return context_tokens(self.cards[0]) if self.cards else None

    @cached_property
    def kind(self) -> Kind:
        """Routing may pair all the workers of one kind with the same others."""
        return self.pool, self.spec.role, self.spec.dialect, self.models[:1], self.kv, self.revision


@dataclass(frozen=True, slots=True)
class Pair:
    prefill: ProbedWorker
    decode: ProbedWorker

    def __iter__(self) -> Iterator[ProbedWorker]:
        return iter((self.prefill, self.decode))

    @property
    def names(self) -> tuple[str, str]:
        return self.prefill.name, self.decode.name

    @property
    def pools(self) -> tuple[str, str]:
        return self.prefill.pool, self.decode.pool

    @property
    def model(self) -> str | None:
        offered = self.prefill.models or self.decode.models
        return next((m for m in offered if m in (self.decode.models or offered)), None)

    @property
    def fit(self) -> Fit:
        if conflict(*self):
            return Fit.INCOMPATIBLE
        return negotiate(self.prefill.kv, self.decode.kv).fit


def needed_pairs(workers: Sequence[ProbedWorker], mode: Mode) -> set[Pair]:
    """Those that the roles call for, whether or not they fit."""
    able = [worker for worker in workers if worker.spec.takes_legs]
    fleets = [[worker for worker in able if worker.spec.role is not Role.BOTH]]
    for model in {w.models[0] for w in able if w.models} or {""}:
        fleets.append([worker for worker in able if not worker.models or model in worker.models])
    return {Pair(*two) for fleet in fleets for two in product(*sides(fleet, mode, lends=False))}


def possible_pairs(workers: Sequence[ProbedWorker], mode: Mode) -> list[Pair]:
    """Those too that a policy may find faster, or that stand in when a role is down."""
    able = [worker for worker in workers if worker.spec.takes_legs]
    return [Pair(*two) for two in product(*sides(able, mode, lends=True))]


def references_for(pair: Pair, others: Sequence[ProbedWorker]) -> list[ProbedWorker]:
    """Who serves the prompt whole: at best the pair's own workers, or else one of the others."""
    if pair.decode.spec.serves_whole and pair.prefill.spec.serves_whole:
        return [pair.decode, pair.prefill]
    weights = pair.decode.server.pool.weights
    able = (other for other in others if other.spec.serves_whole and pair.model in other.models)
    return sorted(able, key=lambda other: other.server.pool.weights != weights)[:1]
