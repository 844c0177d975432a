"""What the bytes of a KV block mean, and whether two workers can exchange them.

This module needs only the standard library, so that a router can use it without the transports.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

_T = TypeVar("_T")

# The digest of scales that are all 1.
UNIT_SCALES = "unit"
# Scales are applied in float32, so they stay well inside its range.
_SCALE_RANGE = (2.0**-60, 2.0**60)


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


@dataclass(frozen=True)
class KvClaim:
    """What is known of a worker's format. None means unknown."""

    model: str | None = None
    layers: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    block_size: int | None = None
    layout: KvLayout | None = None
    dtype: KvDtype | None = None
    scales_digest: str | None = None
    converts: bool = False
    fp8: bool | None = None  # For an engine that tells this much, and not the dtype.
    rounds: bool = False  # Whether it sends a narrower dtype than it holds.

    def to_labels(self) -> dict[str, str]:
        """The labels of the metric `kvtransfer_format_info`. An unknown field is empty."""
        values = {name: getattr(self, name) for name in (*_IDENTITY, *_ENCODING)}
        labels = {name: "" if value is None else str(value) for name, value in values.items()}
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
        )


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


@dataclass(frozen=True)
class KvFormat:
    """The shape and encoding of one block, which holds K and V of every layer.

    A stored code stands for `code * scale`. `scales` is empty (all 1), holds `layers * 2` numbers
    (K then V of each layer), or holds `layers * 2 * kv_heads` numbers (heads innermost).
    """

    model: str
    layers: int
    kv_heads: int
    head_size: int
    block_size: int
    layout: KvLayout
    dtype: KvDtype
    scales: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for name in ("layers", "kv_heads", "head_size", "block_size"):
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
        object.__setattr__(self, "layout", KvLayout(self.layout))
        object.__setattr__(self, "dtype", KvDtype(self.dtype))
        object.__setattr__(self, "scales", tuple(map(float, self.scales)))
        per_tensor = self.layers * 2
        if len(self.scales) not in (0, per_tensor, per_tensor * self.kv_heads):
            raise ValueError(
                f"got {len(self.scales)} scales; give none, {per_tensor} (one for each K and V "
                f"tensor) or {per_tensor * self.kv_heads} (one for each head)"
            )
        low, high = _SCALE_RANGE
        if not all(low <= scale <= high for scale in self.scales):
            raise ValueError("every scale must be a positive number from 2**-60 to 2**60")

    @property
    def block_shape(self) -> tuple[int, int, int, int, int]:
        if self.layout is KvLayout.NHD:
            return (self.layers, 2, self.block_size, self.kv_heads, self.head_size)
        return (self.layers, 2, self.kv_heads, self.block_size, self.head_size)

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.dtype.itemsize

    @property
    def head_scales(self) -> tuple[float, ...]:
        """One scale for each layer, K or V, and head, rounded to float32."""
        scales = self.scales or (1.0,)
        repeat = self.layers * 2 * self.kv_heads // len(scales)
        rounded = struct.unpack(f"<{len(scales)}f", struct.pack(f"<{len(scales)}f", *scales))
        return tuple(scale for scale in rounded for _ in range(repeat))

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def claim(self, converts: bool = False) -> KvClaim:
        scales = self.head_scales
        digest = hashlib.sha256(struct.pack(f"<{len(scales)}f", *scales)).hexdigest()[:16]
        return KvClaim(
            model=self.model,
            layers=self.layers,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            block_size=self.block_size,
            layout=self.layout,
            dtype=self.dtype,
            scales_digest=UNIT_SCALES if set(scales) == {1.0} else digest,
            converts=converts,
        )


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
}
_ENCODING = {
    "block_size": "block size",
    "layout": "layout",
    "dtype": "KV dtype",
    "scales_digest": "scales",
}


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
        if None in (_known(source, name), _known(destination, name))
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
