"""The little that conversion asks of an array library.

Values travel as *codes*: integers as wide as the KV dtype. Those can be indexed and copied on any
device, and by numpy, which has no FP8 or bfloat16 types of its own.
"""

from typing import Any, Protocol

from kvtransfer.format import KvDtype

Array = Any

LARGEST = {
    KvDtype.FP8_E4M3FN: 448.0,
    KvDtype.FP8_E4M3FNUZ: 240.0,
    KvDtype.FP8_E5M2: 57344.0,
    KvDtype.BFLOAT16: (2 - 2**-7) * 2.0**127,
    KvDtype.FLOAT16: 65504.0,
    KvDtype.FLOAT32: (2 - 2**-23) * 2.0**127,
}


class Arrays(Protocol):
    # How many values to work on at once: enough to hide the cost of a call, and few enough that
    # the temporaries stay in cache, or small beside a device's memory.
    chunk: int

    def codes(self, array: Array, dtype: KvDtype) -> Array:
        """The same memory, seen as codes. Only the last axis may change length."""

    def is_contiguous(self, array: Array) -> bool: ...

    def from_numpy(self, array: Array) -> Array: ...

    def copy(self, codes: Array) -> Array: ...

    def fn_to_fnuz(self, codes: Array) -> Array:
        """Keeps the bits, except that minus zero becomes zero and both NaNs become 0x80."""

    def requantize(
        self, codes: Array, source: KvDtype, target: KvDtype, ratio: Array
    ) -> tuple[Array, int]:
        """Multiplies in float32, clips, rounds to nearest even, and counts what was clipped."""

    def wait(self) -> None:
        """Returns when the device has done all that was asked of it."""
