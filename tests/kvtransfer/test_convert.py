from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtransfer import IncompatibleKv, KvDtype, KvFormat, KvLayout
from kvtransfer.convert import convert_blocks, convert_values
from tests.kvtransfer import reference
from tests.kvtransfer.reference import TYPES, assert_same, requantized

FN, FNUZ, E5M2 = KvDtype.FP8_E4M3FN, KvDtype.FP8_E4M3FNUZ, KvDtype.FP8_E5M2
FORMAT = KvFormat("m", 2, 2, 4, 4, KvLayout.NHD, FN)
both_libraries = pytest.mark.parametrize(
    "wrap", [np.asarray, torch.from_numpy], ids=["np", "torch"]
)


def as_numpy(array):
    return array.view(torch.uint8).numpy() if isinstance(array, torch.Tensor) else array


def every_code(dtype):
    if dtype is KvDtype.FLOAT32:  # Every exponent and tie, and the ties' two neighbours.
        ties = np.arange(1 << 17, dtype=np.uint32) << 15
        return np.concatenate([ties - 1, ties, ties + 1]).view(np.int32)
    return np.arange(256**dtype.itemsize).astype(f"i{dtype.itemsize}")


@pytest.mark.parametrize("target", KvDtype)
@pytest.mark.parametrize("source", KvDtype)
def test_numpy_torch_and_ml_dtypes_agree_on_every_code(source, target):
    codes = every_code(source)
    for scale in (1.0, 0.5, 2.0, 0.013, 37.7):
        want, clipped = requantized(codes.view(TYPES[source]), target, scale)
        if source is target and scale == 1:
            want, clipped = codes.view(TYPES[source]), 0  # A copy keeps infinities too.
        for array in (codes, torch.from_numpy(codes)):
            got, saturated = convert_values(array, source, target, source_scale=scale)
            assert_same(as_numpy(got), want)
            assert saturated == clipped


@both_libraries
def test_fn_to_fnuz_with_a_doubled_scale_is_exact(wrap):
    codes = np.arange(256, dtype=np.uint8)
    got, saturated = convert_values(wrap(codes), FN, FNUZ, source_scale=0.3, target_scale=0.6)
    got = as_numpy(got)
    assert {code: got[code] for code in codes[got != codes]} == {0x80: 0, 0x7F: 0x80, 0xFF: 0x80}
    np.testing.assert_array_equal(
        got.view(TYPES[FNUZ]).astype(float) * 0.6, codes.view(TYPES[FN]).astype(float) * 0.3
    )
    assert saturated == 0


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_either_nan_is_changed_on_its_own(nan):
    got, _ = convert_values(np.array([1, nan], np.uint8), FN, FNUZ, target_scale=2)
    assert got.tolist() == [1, 0x80]


def test_a_strided_tensor_with_a_scale_for_each_head():
    values = torch.tensor([[[1.0, 600.0]], [[-3.0, 8.0]]], dtype=torch.bfloat16).transpose(0, 2)
    got, saturated = convert_values(
        values, KvDtype.BFLOAT16, FN, target_scale=torch.tensor([1.0, 2.0])
    )
    assert got.dtype is torch.float8_e4m3fn
    assert (got.float().tolist(), saturated) == ([[[1.0, -1.5]], [[448.0, 4.0]]], 1)


@st.composite
def formats(draw, like):
    count = draw(st.sampled_from([0, like.layers * 2, like.layers * 2 * like.kv_heads]))
    scales = st.lists(st.sampled_from([0.25, 1, 1.7, 3]), min_size=count, max_size=count)
    return replace(
        like,
        block_size=draw(st.integers(1, 9)),
        layout=draw(st.sampled_from(KvLayout)),
        dtype=draw(st.sampled_from(KvDtype)),
        scales=draw(scales),
    )


@st.composite
def format_pairs(draw):
    sizes = [draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 64]))]
    source = draw(formats(KvFormat("m", *sizes, 1, KvLayout.NHD, FN)))
    doubled = [2 * scale for scale in source.head_scales]
    destination = draw(formats(source))
    return draw(
        st.sampled_from(
            [
                (source, destination),
                (source, source),
                (source, replace(destination, dtype=source.dtype, scales=source.scales)),
                (replace(source, dtype=FN), replace(source, dtype=FNUZ, scales=doubled)),
                (replace(source, dtype=FN), replace(destination, dtype=FNUZ, scales=doubled)),
            ]
        )
    )


@both_libraries
@settings(max_examples=150)
@given(pair=format_pairs(), data=st.data())
def test_any_layouts_block_sizes_and_skip(wrap, pair, data):
    source, destination = pair
    end = data.draw(st.integers(1, 40))
    skip = data.draw(st.just(0) | st.integers(0, end - 1))
    theirs = data.draw(st.permutations(range(source.blocks_for(end) + 1)))
    spare, *ours = data.draw(st.permutations(range(destination.blocks_for(end - skip) + 1)))
    pool = reference.random_pool(source, len(theirs))
    out = np.full((len(ours) + 1, destination.block_bytes), 0x11, np.uint8)

    saturated = convert_blocks(
        wrap(pool),
        source,
        wrap(out),
        destination,
        source_blocks=theirs,
        destination_blocks=ours,
        skip_tokens=skip,
        num_tokens=end,
    )

    tokens = reference.tokens_in(pool, source, theirs)[skip:end]
    want, clipped = reference.converted(tokens, source, destination)
    got = reference.tokens_in(out, destination, ours)
    assert_same(got[: end - skip], want)
    assert saturated == clipped
    assert not any(got[end - skip :].tobytes())
    assert (out[spare] == 0x11).all()


@both_libraries
@pytest.mark.parametrize(
    "change",
    [{"dtype": FNUZ, "scales": (2,) * 8}, {"dtype": E5M2, "block_size": 48, "layout": "HND"}],
)
def test_pools_larger_than_a_chunk(wrap, change):
    source = KvFormat("m", 4, 4, 128, 16, KvLayout.NHD, FN)
    destination = replace(source, **change)
    pool = reference.random_pool(source, 21)
    out = np.zeros_like(pool)
    convert_blocks(wrap(pool), source, wrap(out), destination)
    want, _ = reference.converted(reference.tokens_in(pool, source, range(21)), source, destination)
    assert_same(reference.tokens_in(out, destination, range(destination.blocks_for(336))), want)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"destination_format": replace(FORMAT, layers=1)}, IncompatibleKv, "layer count"),
        ({"destination": bytearray(100)}, ValueError, "contiguous blocks"),
        ({"destination": np.zeros(512, np.uint8)[::2]}, ValueError, "contiguous blocks"),
        ({"destination": torch.zeros(256, dtype=torch.uint8)}, ValueError, "both sides"),
        ({"destination_blocks": [0]}, ValueError, "cannot move tokens"),
        ({"source_blocks": [-1]}, ValueError, "block ids"),
        ({"destination_blocks": [0, 2]}, ValueError, "block ids"),
        ({"num_tokens": 9}, ValueError, "cannot move tokens"),
        ({"skip_tokens": -1}, ValueError, "cannot move tokens"),
    ],
)
def test_bad_arguments(change, error, words):
    pools = {"source": bytes(256), "destination": bytearray(256)}
    with pytest.raises(error, match=words):
        convert_blocks(**{**pools, "source_format": FORMAT, "destination_format": FORMAT, **change})


@pytest.mark.parametrize("scale", [0, -1, float("nan"), float("inf")])
def test_bad_scales(scale):
    with pytest.raises(ValueError, match="positive"):
        convert_values(np.zeros(1, np.uint8), FN, FNUZ, target_scale=scale)
