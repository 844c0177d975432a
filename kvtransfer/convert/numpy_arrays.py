"""Conversion in numpy. FP8 goes through tables, which are faster than ml_dtypes' own casts."""

from functools import cache

import ml_dtypes
import numpy as np

from kvtransfer.convert.base import LARGEST, Array
from kvtransfer.convert.fnuz import fn_to_fnuz
from kvtransfer.format import KvDtype

_TYPES = {
    KvDtype.FP8_E4M3FN: ml_dtypes.float8_e4m3fn,
    KvDtype.FP8_E4M3FNUZ: ml_dtypes.float8_e4m3fnuz,
    KvDtype.FP8_E5M2: ml_dtypes.float8_e5m2,
    KvDtype.BFLOAT16: ml_dtypes.bfloat16,
    KvDtype.FLOAT16: np.float16,
    KvDtype.FLOAT32: np.float32,
}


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

    def copy(self, codes: Array) -> Array:
        return codes.copy()

    def fn_to_fnuz(self, codes: Array) -> Array:
        out = np.empty(codes.shape, np.uint8)
        fn_to_fnuz(codes.ravel(), out.ravel())
        return out

    def requantize(
        self, codes: Array, source: KvDtype, target: KvDtype, ratio: Array
    ) -> tuple[Array, int]:
        if source.itemsize == 1 and ratio.size * 256 <= codes.size:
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
    if dtype.itemsize == 1:
        return _fp8_values(dtype).take(codes)
    return codes.view(_TYPES[dtype]).astype(np.float32, copy=False)


def _encode(values: Array, dtype: KvDtype) -> Array:
    """`values` are float32, and within the range of `dtype` or NaN."""
    if dtype.itemsize > 1:
        return values.astype(_TYPES[dtype], copy=False).view(f"u{dtype.itemsize}")
    # FP8 rounds well above the low 16 bits, so all that matters is whether any of them is set.
    bits = values.view(np.uint32)
    return _fp8_codes(dtype).take((bits | ((bits & 0xFFFF) + 0xFFFF)) >> 16)


@cache
def _fp8_values(dtype: KvDtype) -> Array:
    return np.arange(256, dtype=np.uint8).view(_TYPES[dtype]).astype(np.float32)


@cache
def _fp8_codes(dtype: KvDtype) -> Array:
    """By the high 16 bits of a float32."""
    values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    return values.astype(_TYPES[dtype]).view(np.uint8)
