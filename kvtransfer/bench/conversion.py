"""Times conversions of a pool in host memory, each in turn with a memcpy of its source."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kvtransfer import KvDtype, KvFormat, KvLayout
from kvtransfer.bench.links import seconds_for, speeds
from kvtransfer.convert import convert_blocks, convert_values

_FN = KvFormat("bench", 32, 8, 128, 16, KvLayout.NHD, KvDtype.FP8_E4M3FN)
_FNUZ = replace(_FN, dtype=KvDtype.FP8_E4M3FNUZ, scales=(2.0,) * 64)
_HND = replace(_FN, layout=KvLayout.HND)
_CASES = (
    ("e4m3fn to e4m3fnuz, exact", _FN, _FNUZ),
    ("NHD to HND", _FN, _HND),
    ("HND blocks of 16 to 64", _HND, replace(_HND, block_size=64)),
    ("all three at once", _FN, replace(_FNUZ, layout=KvLayout.HND, block_size=64)),
    ("e4m3fn to e4m3fnuz, requantized", _FN, replace(_FNUZ, scales=())),
    ("bfloat16 to e4m3fn", replace(_FN, dtype=KvDtype.BFLOAT16), _FN),
)
_SECONDS_PER_CASE = 3.0


def measure_conversions(mib: int, repeats: int) -> list[dict[str, Any]]:
    return [
        {"conversion": name, "baseline": "memcpy", **_compare(source, target, mib, repeats)}
        for name, source, target in _CASES
    ]


def _compare(source: KvFormat, target: KvFormat, mib: int, repeats: int) -> dict[str, float]:
    # Like real KV, these hold minus zeros, which have to be mended, and no NaN.
    values = np.random.default_rng(0).normal(size=source.block_shape).astype(np.float32)
    block, _ = convert_values(values, KvDtype.FLOAT32, source.dtype)
    blocks = (mib << 20) // source.block_bytes
    pool = np.tile(block.reshape(-1), blocks)
    copy = pool.copy()
    size = target.blocks_for(blocks * source.block_size) * target.block_bytes
    convert = partial(convert_blocks, pool, source, np.ones(size, np.uint8), target)
    ours: list[float] = []
    theirs = []
    while len(ours) < repeats and sum(ours) < _SECONDS_PER_CASE:
        theirs.append(seconds_for(partial(np.copyto, copy, pool)))
        ours.append(seconds_for(convert))
    return speeds(pool.nbytes, ours, theirs)
