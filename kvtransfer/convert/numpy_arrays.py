"""Conversion in numpy. FP8 and bfloat16 are taken apart and put together bit by bit."""

from typing import NamedTuple

import numpy as np

from kvtransfer.convert.base import LARGEST, Array
from kvtransfer.format import KvDtype


class _Fp8(NamedTuple):
    mantissa_bits: int
    bias: int
    nan: int


_FP8 = {
    KvDtype.FP8_E4M3FN: _Fp8(3, 7, 0x7F),
    KvDtype.FP8_E4M3FNUZ: _Fp8(3, 8, 0x80),
    KvDtype.FP8_E5M2: _Fp8(2, 15, 0x7E),
}
_SIGN = 0x80


class NumpyArrays:
    chunk = 1 << 17

    def __init__(self) -> None:
        self._tables: dict[tuple[KvDtype, KvDtype, bytes], tuple[Array, Array]] = {}

    def codes(self, array: Array, dtype: KvDtype) -> Array:
        if not isinstance(array, np.ndarray):
            array = np.frombuffer(array, np.uint8)
        return array.view(f"u{dtype.itemsize}")

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def from_numpy(self, array: Array) -> Array:
        return array

    def empty_like(self, codes: Array) -> Array:
        return np.empty_like(codes)

    def fn_to_fnuz(self, codes: Array, out: Array) -> None:
        np.multiply(codes, (codes != _SIGN).view(np.uint8), out=out)
        # The two NaNs are the largest codes, read as unsigned and as signed. They are rare.
        if out.max(initial=0) == 0xFF or out.view(np.int8).max(initial=0) == 0x7F:
            out[out & 0x7F == 0x7F] = _SIGN

    def requantize(
        self, codes: Array, source: KvDtype, target: KvDtype, ratio: Array
    ) -> tuple[Array, int]:
        if source in _FP8 and ratio.size * 256 <= codes.size:
            return self._look_up(codes, source, target, ratio)
        result, clipped = _requantize(codes, source, target, ratio)
        return result, int(np.count_nonzero(clipped))

    def wait(self) -> None:
        pass

    def _look_up(
        self, codes: Array, source: KvDtype, target: KvDtype, ratio: Array
    ) -> tuple[Array, int]:
        """Works out the 256 codes once for each ratio."""
        key = (source, target, ratio.tobytes())
        if key not in self._tables:
            every_code = np.arange(256, dtype=np.uint8)
            self._tables[key] = _requantize(every_code, source, target, ratio.reshape(-1, 1))
        results, clipped = self._tables[key]
        index = codes
        if ratio.size > 1:
            index = codes + np.arange(0, ratio.size * 256, 256).reshape(ratio.shape)
        # Clipping is rare, and a glance at the largest magnitude usually rules it out.
        may_clip = clipped[:, : int((codes & 0x7F).max(initial=0)) + 1].any()
        saturated = np.count_nonzero(clipped.take(index)) if may_clip else 0
        return results.take(index), int(saturated)


def _requantize(
    codes: Array, source: KvDtype, target: KvDtype, ratio: Array
) -> tuple[Array, Array]:
    largest = np.float32(LARGEST[target])
    with np.errstate(over="ignore", invalid="ignore"):
        values = _decode(codes, source) * ratio
        clipped = np.abs(values) > largest
        return _encode(np.clip(values, -largest, largest), target), clipped


def _decode(codes: Array, dtype: KvDtype) -> Array:
    if dtype in _FP8:
        return _fp8_values(dtype).take(codes)
    if dtype is KvDtype.BFLOAT16:
        return (codes.astype(np.uint32) << 16).view(np.float32)
    return codes.view(f"f{dtype.itemsize}").astype(np.float32, copy=False)


def _fp8_values(dtype: KvDtype) -> Array:
    mantissa_bits, bias, _ = _FP8[dtype]
    exponent, mantissa = np.divmod(np.arange(128), 1 << mantissa_bits)
    significand = mantissa + np.where(exponent > 0, 1 << mantissa_bits, 0)
    positive = significand * 2.0 ** (np.maximum(exponent, 1) - bias - mantissa_bits)
    positive[positive > LARGEST[dtype]] = np.nan
    if dtype is KvDtype.FP8_E5M2:
        positive[0x7C] = np.inf
    values = np.concatenate([positive, -positive]).astype(np.float32)
    values[_FP8[dtype].nan] = np.nan
    return values


def _encode(values: Array, dtype: KvDtype) -> Array:
    """`values` are float32, and within the range of `dtype` or NaN."""
    if dtype in _FP8:
        codes, nan = _encode_fp8(values, dtype), _FP8[dtype].nan
    elif dtype is KvDtype.BFLOAT16:
        codes, nan = _round_off(values.view(np.uint32), 16).astype(np.uint16), 0x7FC0
    else:
        return values.astype(f"f{dtype.itemsize}", copy=False).view(f"u{dtype.itemsize}")
    codes[np.isnan(values)] = nan
    return codes


def _encode_fp8(values: Array, dtype: KvDtype) -> Array:
    mantissa_bits, bias, nan = _FP8[dtype]
    magnitude = np.abs(values)
    rebias = np.uint32((127 - bias) << mantissa_bits)
    normal = _round_off(magnitude.view(np.uint32), 23 - mantissa_bits) - rebias
    # Below the smallest normal number, codes count steps of one fixed size.
    steps = np.rint(magnitude * np.float32(2.0 ** (bias - 1 + mantissa_bits)))
    is_subnormal = magnitude < np.float32(2.0 ** (1 - bias))
    codes = np.where(is_subnormal, steps.astype(np.uint8), normal.astype(np.uint8))
    negative = np.signbit(values)
    if nan == _SIGN:  # Such a type has no minus zero.
        negative &= codes != 0
    return codes | (negative.view(np.uint8) * np.uint8(_SIGN))


def _round_off(bits: Array, count: int) -> Array:
    """Drops the low `count` bits, rounding to nearest and ties to even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count
