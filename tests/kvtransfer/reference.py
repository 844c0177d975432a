"""What KV bytes mean, worked out slowly with ml_dtypes."""

import ml_dtypes
import numpy as np

from kvtransfer import KvDtype, KvLayout

TYPES = {
    KvDtype.FP8_E4M3FN: ml_dtypes.float8_e4m3fn,
    KvDtype.FP8_E4M3FNUZ: ml_dtypes.float8_e4m3fnuz,
    KvDtype.FP8_E5M2: ml_dtypes.float8_e5m2,
    KvDtype.BFLOAT16: ml_dtypes.bfloat16,
    KvDtype.FLOAT16: np.float16,
    KvDtype.FLOAT32: np.float32,
}


def requantized(values, target, ratio):
    largest = np.float32(ml_dtypes.finfo(TYPES[target]).max)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = values.astype(np.float32) * np.float32(ratio)
        return scaled.clip(-largest, largest).astype(TYPES[target]), (abs(scaled) > largest).sum()


def assert_same(got, want):
    """Bit for bit, except that any NaN is as good as another."""
    got = got.view(want.dtype)
    with np.errstate(invalid="ignore"):
        nan = np.isnan(want.astype(np.float32))
        np.testing.assert_array_equal(np.isnan(got.astype(np.float32)), nan)
    bits = f"u{want.itemsize}"
    np.testing.assert_array_equal(got.view(bits)[~nan], want.view(bits)[~nan])


def by_token(pool, kv_format):
    """A view as block, token, layer, K or V, head, dimension."""
    blocks = np.frombuffer(pool, TYPES[kv_format.dtype]).reshape(-1, *kv_format.block_shape)
    axes = {KvLayout.NHD: "blsthd", KvLayout.HND: "blshtd", KvLayout.HLND: "bhlstd"}
    return blocks.transpose([axes[kv_format.layout].index(axis) for axis in "btlshd"])


def tokens_in(pool, kv_format, block_ids):
    return np.concatenate(by_token(pool, kv_format)[list(block_ids)]).copy()


def scales_of(kv_format):
    if not kv_format.scales:
        return np.float32(1)
    return np.array(kv_format.scales, np.float32).reshape(kv_format.layers, kv_format.sides, -1, 1)


def converted(tokens, source, destination):
    return requantized(tokens, destination.dtype, scales_of(source) / scales_of(destination))


def random_pool(kv_format, blocks, seed=0):
    values = np.random.default_rng(seed).normal(0, 80, (blocks, *kv_format.block_shape))
    return requantized(values, kv_format.dtype, 1)[0].view(np.uint8).reshape(-1)
