import subprocess
import sys
from dataclasses import fields, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtransfer import (
    BadHandle,
    Fit,
    Handle,
    KvClaim,
    KvDtype,
    KvFormat,
    KvLayout,
    claim_of,
    negotiate,
)

FN = KvFormat("m", 2, 3, 8, 16, KvLayout.NHD, KvDtype.FP8_E4M3FN)


def claim(converts=False, **changes):
    return replace(FN, **changes).claim(converts)


def partly(known, *unknown):
    return replace(known, **dict.fromkeys(unknown))


@pytest.mark.parametrize(
    ("destination", "fit", "words"),
    [
        (claim(), Fit.DIRECT, "same"),
        (claim(True), Fit.DIRECT, "same"),
        (claim(scales=(1,) * 12), Fit.DIRECT, "same"),
        (claim(True, model="other"), Fit.INCOMPATIBLE, "model: m at the source, other at"),
        (claim(True, layers=3), Fit.INCOMPATIBLE, "layer count: 2"),
        (claim(True, kv_heads=1), Fit.INCOMPATIBLE, "KV head count: 3"),
        (claim(True, head_size=4), Fit.INCOMPATIBLE, "head size: 8"),
        (claim(True, dtype="fp8_e4m3fnuz"), Fit.CONVERTIBLE, "fp8_e4m3fnuz"),
        (claim(True, layout="HND", block_size=7), Fit.CONVERTIBLE, "7 at the destination; layout"),
        (claim(True, scales=(1, 1, 1, 2)), Fit.CONVERTIBLE, "scales"),
        (claim(dtype="fp8_e4m3fnuz"), Fit.INCOMPATIBLE, "does not convert"),
        (claim(scales=(1, 1, 1, 2)), Fit.INCOMPATIBLE, "scales"),
        (claim(block_size=64), Fit.INCOMPATIBLE, "block size"),
        (KvClaim(), Fit.UNKNOWN, "model"),
        (partly(claim(), "scales_digest"), Fit.UNKNOWN, "scales"),
        (partly(claim(True, layout="HND"), "model"), Fit.UNKNOWN, "model"),
        (KvClaim(dtype=KvDtype.BFLOAT16), Fit.INCOMPATIBLE, "bfloat16"),
        (KvClaim(block_size=64), Fit.UNKNOWN, "not known"),
        (KvClaim(block_size=8), Fit.INCOMPATIBLE, "block size"),
    ],
)
def test_negotiation(destination, fit, words):
    outcome = negotiate(FN.claim(), destination)
    assert outcome.fit is fit
    assert words in outcome.reason


def test_widths_convert_and_attention_must_agree_but_neither_need_be_known():
    narrow = claim(True)
    assert negotiate(claim(rank=2, ranks=3), narrow).fit is Fit.CONVERTIBLE
    assert negotiate(claim(ranks=3), claim()).fit is Fit.INCOMPATIBLE
    assert negotiate(claim(window=8), narrow).fit is Fit.INCOMPATIBLE
    assert negotiate(claim(latent=True), narrow).fit is Fit.INCOMPATIBLE
    assert negotiate(partly(narrow, "ranks", "attention"), narrow).fit is Fit.DIRECT
    assert claim_of([FN, replace(FN, model="eagle", draft=True)], True) == narrow


def test_only_the_destination_can_convert():
    assert negotiate(claim(True), claim(layout="HND")).fit is Fit.INCOMPATIBLE


def test_wide_types_need_no_word_on_scales():
    wide = claim(dtype="bfloat16")
    assert negotiate(wide, partly(wide, "scales_digest")).fit is Fit.DIRECT


def test_equal_scales_have_one_digest_however_they_are_given():
    per_tensor = (0.1, 0.2, 0.3, 0.4)
    per_head = tuple(scale for scale in per_tensor for _ in range(3))
    assert claim(scales=per_tensor) == claim(scales=per_head) != claim(scales=per_tensor[::-1])


OPTIONAL = [field.name for field in fields(KvClaim) if field.default is None]


@given(st.sets(st.sampled_from(OPTIONAL)), st.booleans(), st.booleans())
def test_labels_round_trip(unknown, converts, rounds):
    known = replace(partly(claim(converts, scales=(2, 2, 2, 3)), *unknown), rounds=rounds)
    assert KvClaim.from_labels(known.to_labels()) == known


def test_unreadable_labels_are_unknown():
    labels = {"layers": "-1", "kv_heads": "x", "dtype": "fp4", "layout": "hnd", "other": "1"}
    assert KvClaim.from_labels(labels) == KvClaim(layout=KvLayout.HND)


def test_shapes():
    assert (FN.block_shape, FN.block_bytes) == ((2, 2, 16, 3, 8), 1536)
    wide = replace(FN, layout=KvLayout.HND, dtype=KvDtype.BFLOAT16)
    assert (wide.block_shape, wide.block_bytes) == ((2, 2, 3, 16, 8), 3072)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layers": 0}, "layers"),
        ({"window": 0}, "window"),
        ({"rank": 1}, "rank"),
        ({"layers": 1 << 20}, "at most"),
        ({"block_size": 1.5}, "block_size"),
        ({"dtype": "fp4"}, "fp4"),
        ({"scales": (1.0,)}, "got 1 scales"),
        ({"scales": (1, 1, 1, 0)}, "positive"),
        ({"scales": (1, 1, 1, float("nan"))}, "positive"),
    ],
)
def test_bad_formats(change, words):
    with pytest.raises(ValueError, match=words):
        replace(FN, **change)


HANDLE = Handle("engine", "::1", 5600, "secret", [4, 2], 17)


@pytest.mark.parametrize(
    "change",
    [
        {"engine_id": None},
        {"lease": ""},
        {"lease": "x" * 129},
        {"host": "a\nb"},
        {"host": 5},
        {"port": 0},
        {"port": "5600"},
        {"port": True},
        {"block_ids": ()},
        {"block_ids": "12"},
        {"block_ids": [[1]]},
        {"block_ids": [-1]},
        {"block_ids": [2**64]},
        {"num_tokens": 1},
        {"num_tokens": 17.0},
        {"group_sizes": [1]},
        {"group_sizes": [2, 0]},
        {"group_sizes": 2},
        {"first_tokens": [0, 16]},
        {"first_tokens": [17]},
    ],
    ids=str,
)
def test_bad_handles(change):
    with pytest.raises(BadHandle):
        replace(HANDLE, **change)


def test_a_logged_handle_keeps_its_token_secret():
    assert HANDLE.block_ids == (4, 2)
    assert "secret" not in repr(HANDLE)


def test_importing_is_light():
    code = "import sys, kvtransfer; print({'numpy', 'torch', 'nixl_cu12'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_knowing_only_that_one_side_is_fp8_is_enough_to_keep_them_apart():
    narrow, wide = (KvClaim.from_labels(KvClaim(fp8=fp8).to_labels()) for fp8 in (True, False))
    assert negotiate(narrow, wide).fit is Fit.INCOMPATIBLE
    assert negotiate(claim(dtype="bfloat16"), narrow).fit is Fit.INCOMPATIBLE
    assert negotiate(narrow, narrow).fit is Fit.UNKNOWN
