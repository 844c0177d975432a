"""e4m3fn to e4m3fnuz in host memory, near the speed of memory: each pass over the bytes counts."""

import ctypes

import numpy as np

from kvtransfer.convert.base import Array

_SIGN = np.uint8(0x80)
_CHUNK = 1 << 19  # Stays in a core's cache from one pass to the next.
_memchr = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t)(
    ("memchr", ctypes.CDLL(None))
)


def fn_to_fnuz(codes: Array, out: Array) -> None:
    """Keeps the bits, except that minus zero becomes zero and both NaNs become 0x80.

    Both arrays are flat and contiguous.
    """
    address = out.ctypes.data
    for at in range(0, len(codes), _CHUNK):
        theirs, ours = codes[at : at + _CHUNK], out[at : at + _CHUNK]
        np.multiply(theirs, (theirs != _SIGN).view(np.uint8), out=ours)
        # NaNs are rare, and libc rules them out in half the time that numpy takes.
        if _memchr(address + at, 0x7F, len(ours)) or _memchr(address + at, 0xFF, len(ours)):
            ours[ours & 0x7F == 0x7F] = _SIGN
