import pytest
import torch

from kvtransfer import IncompatibleKv, KvDtype
from kvtransfer.convert.torch_arrays import TORCH_DTYPES
from kvtransfer.vllm import pages
from kvtransfer.vllm.support import Page
from tests.kvtransfer.vllm.caches import Cache, some_kv

FP8 = KvDtype.FP8_E4M3FN


@pytest.mark.parametrize(
    ("wire_dtype", "wire_scale"), [(None, 1.0), (FP8, 0.25)], ids=["as-is", "fp8"]
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"token_major": True},
        {"token_major": True, "parts": 2},
        {"page": Page.TRANSPOSED_KEYS},
        {"page": Page.TRANSPOSED_KEYS, "dtype": KvDtype.FLOAT32, "parts": 2},
        {"page": Page.LATENT, "parts": 2},
    ],
    ids=str,
)
def test_blocks_reach_the_wire_and_come_back(settings, wire_dtype, wire_scale, monkeypatch):
    monkeypatch.setattr(pages, "_COPY_TOKENS", 16)
    cache, kv = Cache(**settings), some_kv(19)
    cache.write([5, 2, 9], kv)
    (pool,), kv = cache.pool(wire_dtype, wire_scale).parts, cache.share_of(kv)

    assert pool.fill([3, 0, 1], ([5, 2, 9],), 19) == 0
    values = pool.tensor[[3, 0, 1]].view(TORCH_DTYPES[pool.format.dtype]).float() * wire_scale
    by_token = values.permute(0, 4, 2, 3, 1, 5).reshape(24, *kv.shape[1:])
    assert torch.equal(by_token[:19], kv)
    assert not by_token[19:].any(), "what the last block held before has leaked"

    pool.drain([3, 0, 1], ([7, 8, 1],), range(3))
    assert torch.equal(cache.read([7, 8, 1], 19), kv)
    assert (cache.read([0, 6, 10], 24) == 3).all()
    pool.drain([3, 0, 1], ([0, 6, 10],), range(3))
    assert (cache.read([0], 8) == 3).all(), "vLLM's null block was written"
    assert torch.equal(cache.read([6, 10], 11), kv[8:])


def test_clipped_values_are_counted():
    cache, kv = Cache(), some_kv(3)
    kv[1, 0, 0, 0, :2] = 1000
    cache.write([4], kv)
    assert cache.pool(FP8).parts[0].fill([0], ([4],), 3) == 2


@pytest.mark.parametrize(
    ("dtype", "wire_dtype", "scale", "words"),
    [
        (KvDtype.BFLOAT16, KvDtype.FLOAT32, 1.0, "no narrower"),
        (KvDtype.FP8_E4M3FNUZ, FP8, 1.0, "no narrower"),
        (KvDtype.BFLOAT16, None, 2.0, "needs a wire_dtype"),
    ],
)
def test_a_pointless_wire_format_is_refused(dtype, wire_dtype, scale, words):
    with pytest.raises(ValueError, match=words):
        Cache(dtype=dtype).pool(wire_dtype, scale)


def test_a_layer_of_another_shape_is_refused():
    cache = Cache()
    cache.layers[1] = cache.layers[1][..., :4]
    with pytest.raises(IncompatibleKv, match=r"shape \(16, 6, 8, 4\)"):
        cache.pool()
