"""Workers as the probe sees them, and which of them routing could pair."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from kvtransfer.format import Fit, KvClaim, negotiate
from pdrouter.config.settings import Settings, policy_name
from pdrouter.config.workers import ServerConfig
from pdrouter.engines.base import Peer
from pdrouter.routing.types import Mode, Role, WorkerSpec


@dataclass(frozen=True, eq=False)
class Endpoint:
    """A healthy server, or one of its data-parallel ranks."""

    server: ServerConfig
    spec: WorkerSpec
    peer: Peer
    models: tuple[str, ...]  # As it lists them, so adapters come last. Empty if unknown.
    kv: KvClaim

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def pool(self) -> str:
        return self.server.pool.name

    def shares_a_model_with(self, other: "Endpoint") -> bool:
        return not (self.models and other.models and set(self.models).isdisjoint(other.models))


@dataclass(frozen=True, slots=True)
class Pair:
    prefill: Endpoint
    decode: Endpoint
    optional: bool = False  # The fleet's roles do not call for it; routing may find it faster.

    def __iter__(self) -> Iterator[Endpoint]:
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

    def conflict(self) -> str | None:
        """Why routing never pairs these two, and then the remedy. None if it may."""
        prefill, decode = self
        if prefill.spec.dialect != decode.spec.dialect:
            return (
                f"{prefill.spec.dialect} cannot hand KV to {decode.spec.dialect}. "
                "Run the same engine and connector on both"
            )
        if not prefill.shares_a_model_with(decode):
            return (
                f"one serves {prefill.models[0]!r} and the other {decode.models[0]!r}. "
                "Run the same model under the same name on both"
            )
        if prefill.kv == decode.kv:
            return None
        negotiation = negotiate(prefill.kv, decode.kv)
        return negotiation.reason if negotiation.fit is Fit.INCOMPATIBLE else None

    @property
    def fit(self) -> Fit:
        if self.conflict():
            return Fit.INCOMPATIBLE
        return negotiate(self.prefill.kv, self.decode.kv).fit


def splits_at_will(settings: Settings) -> bool:
    """Whether routing may give a leg to a `both` worker only because that is faster."""
    named = (settings.prefill_policy or settings.policy, settings.decode_policy or settings.policy)
    return settings.placement is Mode.AUTO and "least-time" in map(policy_name, named)


def pairs_by_pools(
    fleet: Sequence[Endpoint], mode: Mode, willing: Collection[str] = ()
) -> dict[tuple[str, str], list[Pair]]:
    """Every sender with every receiver, whether or not they fit.

    Where routing splits at will, `willing` names the `both` workers that have a KV connector.
    The pairs that they add are optional, and are listed only if they fit.
    """
    able = [e for e in fleet if e.spec.takes_legs and mode is not Mode.WHOLE]
    dedicated = [e for e in able if e.spec.role is not Role.BOTH]
    senders = [e for e in able if _acts_as(Role.PREFILL, e, dedicated, mode)]
    receivers = [e for e in able if _acts_as(Role.DECODE, e, dedicated, mode)]
    pairs = [Pair(p, d) for p in senders for d in receivers if p is not d]
    if joining := [e for e in able if e.name in willing]:
        needed = {pair.names for pair in pairs}
        senders = [e for e in dedicated if e.spec.role is Role.PREFILL] + joining
        receivers = [e for e in dedicated if e.spec.role is Role.DECODE] + joining
        further = (Pair(p, d, optional=True) for p in senders for d in receivers if p is not d)
        pairs += [pair for pair in further if pair.names not in needed and not pair.conflict()]
    found: dict[tuple[str, str], list[Pair]] = {}
    for pair in pairs:
        found.setdefault(pair.pools, []).append(pair)
    return found


def spare_pairs(fleet: Sequence[Endpoint]) -> Iterator[Pair]:
    """Each `both` worker that could prefill for another, with one such other."""
    able = [e for e in fleet if e.spec.takes_legs]
    for worker in (e for e in able if e.spec.role is Role.BOTH):
        others = (Pair(worker, other) for other in able if other is not worker)
        if pair := next((pair for pair in others if not pair.conflict()), None):
            yield pair


def _acts_as(role: Role, worker: Endpoint, dedicated: Sequence[Endpoint], mode: Mode) -> bool:
    """As in routing, the role `both` takes a leg if asked to, or to stand in for a missing role."""
    if worker.spec.role is not Role.BOTH:
        return worker.spec.role is role
    roles = {e.spec.role for e in dedicated if e.shares_a_model_with(worker)}
    return mode is Mode.SPLIT or (bool(roles) and role not in roles)


def reference_for(pair: Pair, fleet: Sequence[Endpoint]) -> Endpoint | None:
    """Who serves the prompt whole: at best the decode worker, so only the KV's origin differs."""
    weights = pair.decode.server.pool.weights
    others = [e for e in fleet if pair.model in e.models]
    others.sort(key=lambda e: e.server.pool.weights != weights)
    return next((e for e in (pair.decode, *others) if e.spec.serves_whole), None)
