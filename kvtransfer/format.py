"""What the bytes of a KV block mean, and whether two workers can exchange them.

This module needs only the standard library, so that a router can use it without the transports.
"""

import hashlib
import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import TypeVar

_T = TypeVar("_T")

# The digest of scales that are all 1.
UNIT_SCALES = "unit"
# Scales are applied in float32, so they stay well inside its range.
_SCALE_RANGE = (2.0**-60, 2.0**60)
MAX_RANKS = 256
MAX_GROUPS = 256
_MAX_HEADS_IN_ALL_LAYERS = 1 << 20  # Each has a scale.


class KvDtype(StrEnum):
    FP8_E4M3FN = "fp8_e4m3fn"
    FP8_E4M3FNUZ = "fp8_e4m3fnuz"
    FP8_E5M2 = "fp8_e5m2"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @property
    def itemsize(self) -> int:
        if self is KvDtype.FLOAT32:
            return 4
        return 2 if self in (KvDtype.BFLOAT16, KvDtype.FLOAT16) else 1


class KvLayout(StrEnum):
    NHD = "NHD"  # Token, head, dimension.
    HND = "HND"  # Head, token, dimension.
    HLND = "HLND"  # Heads outside layers, so that a range of heads is one run of bytes.


def share(count: int, rank: int, ranks: int) -> range:
    """Which of `count` things a tensor-parallel rank has a part in. Too few are replicated."""
    return range(rank * count // ranks, -(-(rank + 1) * count // ranks))


@dataclass(frozen=True)
class KvClaim:
    """What is known of a worker's format. None means unknown."""

    model: str | None = None
    layers: int | None = None  # A draft model's are left out, here and in every field.
    kv_heads: int | None = None  # Of the whole model.
    head_size: int | None = None
    block_size: int | None = None
    layout: KvLayout | None = None
    dtype: KvDtype | None = None
    scales_digest: str | None = None
    converts: bool = False
    fp8: bool | None = None  # For an engine that tells this much, and not the dtype.
    rounds: bool = False  # Whether it sends a narrower dtype than it holds.
    ranks: int | None = None  # The tensor-parallel width.
    attention: str | None = None  # The cache groups, such as "12 full + 12 window 128".

    @property
    def windows(self) -> list[int]:
        """The sizes of the sliding windows that `attention` names."""
        return [int(size) for size in re.findall(r"window ([0-9]{1,10})", self.attention or "")]

    def to_labels(self) -> dict[str, str]:
        """The labels of the metric `kvtransfer_format_info`. An unknown field is empty."""
        values = {name: getattr(self, name) for name in (*_IDENTITY, *_ENCODING)}
        labels = {
            name: "" if value is None else str(value)
            for name, value in values.items()
            if value is not None or name not in _OPTIONAL
        }
        if self.fp8 is not None:
            labels["fp8"] = str(self.fp8).lower()
        if self.rounds:
            labels["rounds"] = "true"
        return labels | {"converts": "true" if self.converts else "false"}

    @classmethod
    def from_labels(cls, labels: Mapping[str, str]) -> "KvClaim":
        """A label that is missing, or that this version cannot read, is unknown."""

        def read(name: str, parse: Callable[[str], _T]) -> _T | None:
            try:
                return parse(labels[name]) if labels.get(name) else None
            except ValueError:
                return None

        return cls(
            model=read("model", str),
            layers=read("layers", _positive),
            kv_heads=read("kv_heads", _positive),
            head_size=read("head_size", _positive),
            block_size=read("block_size", _positive),
            layout=read("layout", lambda text: KvLayout(text.upper())),
            dtype=read("dtype", lambda text: KvDtype(text.lower())),
            scales_digest=read("scales_digest", str),
            converts=labels.get("converts", "").lower() == "true",
            fp8={"true": True, "false": False}.get(labels.get("fp8", "").lower()),
            rounds=labels.get("rounds", "").lower() == "true",
            ranks=read("ranks", _positive),
            attention=read("attention", str),
        )


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


@dataclass(frozen=True)
class KvFormat:
    """The shape and encoding of one block of a cache group: layers that are alike.

    A stored code stands for `code * scale`. `scales` is empty (all 1), holds `layers * sides`
    numbers (K then V of each layer), or holds one for each of `heads` too (heads innermost).
    """

    model: str
    layers: int
    kv_heads: int  # Of the whole model. This rank holds `heads`.
    head_size: int
    block_size: int
    layout: KvLayout
    dtype: KvDtype
    scales: tuple[float, ...] = ()
    _: KW_ONLY
    window: int | None = None  # How many tokens a token attends to, itself included.
    latent: bool = False  # One tensor for each layer, as in MLA, and not K and V.
    draft: bool = False  # The layers of a draft model, which `model` then names.
    layer_ids: tuple[int, ...] = ()  # Which of the model's layers these are, if that may vary.
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        for name in ("layers", "kv_heads", "head_size", "block_size", "ranks", "window"):
            value = getattr(self, name)
            if (type(value) is not int or value < 1) and (name, value) != ("window", None):
                raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
        if type(self.rank) is not int or not 0 <= self.rank < self.ranks <= MAX_RANKS:
            raise ValueError(f"rank must be from 0 and below ranks, which is at most {MAX_RANKS}")
        if self.layers * self.kv_heads > _MAX_HEADS_IN_ALL_LAYERS:
            raise ValueError(f"layers times kv_heads may be at most {_MAX_HEADS_IN_ALL_LAYERS}")
        object.__setattr__(self, "layout", KvLayout(self.layout))
        object.__setattr__(self, "dtype", KvDtype(self.dtype))
        object.__setattr__(self, "scales", tuple(map(float, self.scales)))
        object.__setattr__(self, "layer_ids", tuple(self.layer_ids))
        per_tensor = self.layers * self.sides
        if len(self.scales) not in (0, per_tensor, per_tensor * len(self.heads)):
            raise ValueError(
                f"got {len(self.scales)} scales; give none, {per_tensor} (one for each tensor) "
                f"or {per_tensor * len(self.heads)} (one for each head of this rank)"
            )
        low, high = _SCALE_RANGE
        if not all(low <= scale <= high for scale in self.scales):
            raise ValueError("every scale must be a positive number from 2**-60 to 2**60")

    @property
    def sides(self) -> int:
        return 1 if self.latent else 2

    @property
    def heads(self) -> range:
        return share(self.kv_heads, self.rank, self.ranks)

    @property
    def block_shape(self) -> tuple[int, int, int, int, int]:
        if self.layout is KvLayout.NHD:
            return (self.layers, self.sides, self.block_size, len(self.heads), self.head_size)
        if self.layout is KvLayout.HND:
            return (self.layers, self.sides, len(self.heads), self.block_size, self.head_size)
        return (len(self.heads), self.layers, self.sides, self.block_size, self.head_size)

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.dtype.itemsize

    @property
    def head_scales(self) -> tuple[float, ...]:
        """One scale for each layer, K or V, and head of this rank, rounded to float32."""
        scales = self.scales or (1.0,)
        repeat = self.layers * self.sides * len(self.heads) // len(scales)
        rounded = struct.unpack(f"<{len(scales)}f", struct.pack(f"<{len(scales)}f", *scales))
        return tuple(scale for scale in rounded for _ in range(repeat))

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def needed_blocks(self, num_tokens: int, skip_tokens: int = 0) -> range:
        """The places in a prompt's block table that a handoff needs.

        The window is that of the prompt's last token, which the reader computes again.
        """
        first = max(skip_tokens, num_tokens - (self.window or num_tokens))
        return range(first // self.block_size, self.blocks_for(num_tokens))

    def first_token(self, blocks: int, num_tokens: int) -> int:
        """Where a prompt's last `blocks` blocks begin."""
        return (self.blocks_for(num_tokens) - blocks) * self.block_size

    def can_hand_off(self, blocks: int, num_tokens: int, skip_tokens: int = 0) -> bool:
        """Whether a prompt's last `blocks` blocks are all that is needed, and none is skipped."""
        fewest = len(self.needed_blocks(num_tokens, skip_tokens))
        return fewest <= blocks <= self.blocks_for(num_tokens - skip_tokens)

    def claim(self, converts: bool = False) -> KvClaim:
        return _claim([self], converts)


def claim_of(formats: Sequence[KvFormat], converts: bool = False) -> KvClaim:
    """The claim of a cache with these groups. Where they differ, the first one speaks."""
    return _claim([group for group in formats if not group.draft], converts)


def _claim(groups: Sequence[KvFormat], converts: bool) -> KvClaim:
    first = groups[0]
    scales = [scale for group in groups for scale in group.head_scales]
    digest = hashlib.sha256(struct.pack(f"<{len(scales)}f", *scales)).hexdigest()[:16]
    return KvClaim(
        model=first.model,
        layers=sum(group.layers for group in groups),
        kv_heads=first.kv_heads,
        head_size=first.head_size,
        block_size=first.block_size,
        layout=first.layout,
        dtype=first.dtype,
        scales_digest=UNIT_SCALES if set(scales) == {1.0} else digest,
        converts=converts,
        ranks=first.ranks,
        attention=" + ".join(map(_attention, groups)),
    )


def _attention(group: KvFormat) -> str:
    reach = f"window {group.window}" if group.window else "full"
    return f"{group.layers} {reach}{' latent' if group.latent else ''}"


class Fit(StrEnum):
    DIRECT = "direct"
    CONVERTIBLE = "convertible"
    INCOMPATIBLE = "incompatible"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Negotiation:
    fit: Fit
    reason: str


# No conversion bridges a difference in these.
_IDENTITY = {
    "model": "model",
    "layers": "layer count",
    "kv_heads": "KV head count",
    "head_size": "head size",
    "attention": "attention layers",
}
_ENCODING = {
    "block_size": "block size",
    "layout": "layout",
    "dtype": "KV dtype",
    "scales_digest": "scales",
    "ranks": "tensor-parallel width",
}
# Silence about these leaves nothing in doubt: the model's name and the other fields decide.
_OPTIONAL = ("attention", "ranks")


def negotiate(source: KvClaim, destination: KvClaim) -> Negotiation:
    """Whether `destination` can use blocks from `source`. A known conflict outranks an unknown."""
    conflicts = _differences(source, destination, _IDENTITY)
    if conflicts:
        reason = f"{'; '.join(conflicts.values())}. Run the same model on both"
        return Negotiation(Fit.INCOMPATIBLE, reason)

    differences = _differences(source, destination, _ENCODING)
    if not differences.get("dtype") and {_is_fp8(source), _is_fp8(destination)} == {True, False}:
        differences["dtype"] = "KV dtype: FP8 on one side only"
    described = "; ".join(differences.values())
    unknown = [
        words
        for name, words in (_IDENTITY | _ENCODING).items()
        if name not in _OPTIONAL and None in (_known(source, name), _known(destination, name))
    ]
    # Stock vLLM, whose claim is never complete, regroups small blocks into larger ones itself.
    may_regroup = unknown and set(differences) == {"block_size"} and _divides(source, destination)
    if differences and not destination.converts and not may_regroup:
        reason = f"{described}, and the destination does not convert. Give both the same settings"
        return Negotiation(Fit.INCOMPATIBLE, reason)
    if unknown:
        return Negotiation(Fit.UNKNOWN, f"not known for both sides: {', '.join(unknown)}")
    if differences:
        return Negotiation(Fit.CONVERTIBLE, described)
    return Negotiation(Fit.DIRECT, "the formats are the same")


def _is_fp8(claim: KvClaim) -> bool | None:
    return claim.fp8 if claim.dtype is None else KvDtype(claim.dtype).itemsize == 1


def _known(claim: KvClaim, name: str) -> object:
    value = getattr(claim, name)
    wide = claim.dtype is not None and KvDtype(claim.dtype).itemsize > 1
    # Engines scale only FP8, so silence about the scales of a wider type hides nothing.
    return UNIT_SCALES if name == "scales_digest" and value is None and wide else value


def _differences(source: KvClaim, destination: KvClaim, names: Mapping[str, str]) -> dict[str, str]:
    pairs = {name: (_known(source, name), _known(destination, name)) for name in names}
    return {
        name: f"{names[name]}: {theirs} at the source, {ours} at the destination"
        for name, (theirs, ours) in pairs.items()
        if theirs is not None and ours is not None and theirs != ours
    }


def _divides(source: KvClaim, destination: KvClaim) -> bool:
    return (destination.block_size or 1) % (source.block_size or 1) == 0
