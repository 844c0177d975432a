"""Which of a sender's bytes a reader needs, and where they go. Nothing here does I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvtransfer.errors import BadHandle, IncompatibleKv
from kvtransfer.format import Fit, KvClaim, KvFormat, KvLayout, claim_of, negotiate, share
from kvtransfer.handle import Handle
from kvtransfer.messages import Stripe


@dataclass(frozen=True)
class Route:
    """How one cache group of a sender fills one of the reader's, whatever the prompt."""

    source_group: int
    group: int
    source: KvFormat
    destination: KvFormat
    heads: range  # Those that this sender supplies.
    direct: bool

    @property
    def heads_sent(self) -> range:
        """In the other layouts a head's bytes are too scattered to be worth picking out."""
        return self.heads if self.source.layout is KvLayout.HLND else self.source.heads

    @property
    def bytes_per_block(self) -> int:
        return len(self.heads_sent) * _head_bytes(self.source)

    @property
    def destination_offset(self) -> int:
        """Where the bytes go within a block, if they are not converted."""
        return (self.heads.start - self.destination.heads.start) * _head_bytes(self.destination)


@dataclass(frozen=True)
class Move:
    """A route's tokens of one prompt. Both lists of blocks end where the prompt does."""

    route: Route
    source_blocks: Sequence[int]
    blocks: Sequence[int]
    num_tokens: int

    @property
    def source_start(self) -> int:
        return self.route.source.first_token(len(self.source_blocks), self.num_tokens)

    @property
    def destination_start(self) -> int:
        return self.route.destination.first_token(len(self.blocks), self.num_tokens)

    @property
    def start(self) -> int:
        """The first token that both have a block for."""
        return max(self.source_start, self.destination_start)

    def stripes(self, most_bytes: int | None = None) -> list[Stripe]:
        """What to read, in parts of at most `most_bytes` or else of one block."""
        route, end, length = self.route, len(self.source_blocks), self.route.bytes_per_block
        offset = (route.heads_sent.start - route.source.heads.start) * _head_bytes(route.source)
        step = max(1, most_bytes // length) if most_bytes else end
        return [
            Stripe(route.source_group, first, min(step, end - first), offset, length)
            for first in range(
                (self.start - self.source_start) // route.source.block_size, end, step
            )
        ]


def routes_between(
    theirs: Sequence[KvFormat], ours: Sequence[KvFormat], converts: bool, peer: str
) -> list[Route]:
    """Pairs the model's groups in order, and a draft's with the first that is like it."""

    def check(source: KvClaim, destination: KvClaim) -> None:
        if (outcome := negotiate(source, destination)).fit is Fit.INCOMPATIBLE:
            raise IncompatibleKv(f"cannot use the KV of {peer}: {outcome.reason}")

    check(claim_of(theirs), claim_of(ours, converts=True))
    unpaired, routes = dict(enumerate(theirs)), []
    for group, destination in enumerate(ours):
        like = (at for at, source in unpaired.items() if _may_pair(source, destination))
        if (source_group := next(like, None)) is None:
            continue
        source = unpaired.pop(source_group)
        check(source.claim(), destination.claim(converts=True))
        if source.layer_ids and destination.layer_ids not in ((), source.layer_ids):
            raise IncompatibleKv(
                f"cannot use the KV of {peer}: a cache group holds layers {list(source.layer_ids)} "
                f"at the source, {list(destination.layer_ids)} at the destination. "
                "Give the same layers a KV dtype of their own on both"
            )
        heads = _heads_from(source, destination)
        direct = _is_direct(source, destination, heads)
        check(source.claim(), destination.claim(converts or direct))
        routes.append(Route(source_group, group, source, destination, heads, direct))
    return routes


def moves_for(
    routes: Sequence[Route],
    handle: Handle,
    theirs: Sequence[KvFormat],
    into: Sequence[Sequence[int]],
) -> list[Move]:
    groups, tokens = handle.groups, handle.num_tokens
    if len(groups) != len(theirs) or not all(
        source.can_hand_off(len(blocks), tokens)
        and source.first_token(len(blocks), tokens) == handle.first_token(group)
        for group, (source, blocks) in enumerate(zip(theirs, groups, strict=True))
    ):
        raise BadHandle(f"the KV handle's blocks do not hold its {tokens} tokens")
    return [Move(route, groups[route.source_group], into[route.group], tokens) for route in routes]


def _may_pair(source: KvFormat, destination: KvFormat) -> bool:
    if not (source.draft and destination.draft):
        return source.draft == destination.draft
    return negotiate(source.claim(), destination.claim(converts=True)).fit is not Fit.INCOMPATIBLE


def _heads_from(source: KvFormat, destination: KvFormat) -> range:
    """A head that several of the reader's senders hold comes from the first of them."""
    start = max(source.heads.start, destination.heads.start)
    if source.rank - 1 in share(source.ranks, destination.rank, destination.ranks):
        start = max(start, share(source.kv_heads, source.rank - 1, source.ranks).stop)
    return range(start, min(source.heads.stop, destination.heads.stop))


def _is_direct(source: KvFormat, destination: KvFormat, heads: range) -> bool:
    def encoding(kv: KvFormat) -> object:
        scales, held = kv.head_scales, kv.heads
        of_heads = [scales[head - held.start :: len(held)] for head in heads]
        return kv.block_size, kv.layout, kv.dtype, of_heads

    contiguous = source.layout is KvLayout.HLND or source.heads == destination.heads == heads
    return not heads or (contiguous and encoding(source) == encoding(destination))


def _head_bytes(kv_format: KvFormat) -> int:
    return kv_format.block_bytes // len(kv_format.heads)
