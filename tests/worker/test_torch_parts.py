"""The paged pool against ml_dtypes, and the sampler against the distributions that it promises."""

from collections import Counter

import ml_dtypes
import numpy
import pytest
import torch

from kvtransfer import KvDtype, KvFormat, KvLayout
from pdrouter.worker.engine.sampling import Sampling
from pdrouter.worker.engine.scheduler import Sequence
from pdrouter.worker.torch_runner.calibration import scales_for
from pdrouter.worker.torch_runner.pool import LARGEST, PagedPool
from pdrouter.worker.torch_runner.sampler import sample

REFERENCE = {
    KvDtype.FP8_E4M3FN: ml_dtypes.float8_e4m3fn,
    KvDtype.FP8_E4M3FNUZ: ml_dtypes.float8_e4m3fnuz,
    KvDtype.FP8_E5M2: ml_dtypes.float8_e5m2,
    KvDtype.BFLOAT16: ml_dtypes.bfloat16,
    KvDtype.FLOAT16: numpy.float16,
    KvDtype.FLOAT32: numpy.float32,
}


@pytest.mark.parametrize("head_size", [6, 64])
@pytest.mark.parametrize("layout", [KvLayout.NHD, KvLayout.HND])
@pytest.mark.parametrize("dtype", KvDtype)
def test_the_pool_holds_what_its_format_says(dtype, layout, head_size):
    layer, heads, tokens, blocks = 1, 3, 13, [3, 0, 2]
    kv_format = KvFormat(
        "m", 2, heads, head_size, 5, layout, dtype, scales_for(dtype, [1, 2, 30, 0.1])
    )
    pool = PagedPool(kv_format, torch.zeros(4 * kv_format.block_bytes, dtype=torch.uint8))
    shape, rng = (2, heads, tokens, head_size), numpy.random.default_rng(0)
    # From below the smallest code to beyond the largest.
    data = (rng.normal(size=shape) * 10 ** rng.uniform(-6, 6, shape)).astype(numpy.float32)
    rows = pool.rows(pool.slots(blocks, 0, tokens)[None])
    pool.write(layer, rows, torch.from_numpy(data).chunk(2))

    scales = numpy.array(kv_format.scales[2:] or (1, 1)).reshape(2, 1, 1, 1)
    limit = LARGEST.get(dtype, numpy.inf)
    codes = (data / scales).clip(-limit, limit).astype(REFERENCE[dtype]).astype(numpy.float32)
    stored = pool.memory.numpy().view(REFERENCE[dtype]).reshape(4, *kv_format.block_shape)
    if layout is KvLayout.NHD:
        stored = stored.swapaxes(3, 4)
    in_order = numpy.concatenate(stored[blocks, layer], axis=2)[:, :, :tokens]
    assert (in_order.astype(numpy.float32) == codes).all()
    factors = numpy.array(pool.factors[layer]).reshape(2, 1, 1, 1)
    assert (pool.read(layer, rows, torch.float32)[:, 0].numpy() * factors == codes * scales).all()


def test_fnuz_scales_are_twice_those_of_fn():
    magnitudes = [0.0, 0.37, 112.0, 9000.0]
    doubled = tuple(2 * scale for scale in scales_for(KvDtype.FP8_E4M3FN, magnitudes))
    assert scales_for(KvDtype.FP8_E4M3FNUZ, magnitudes) == doubled


LOGITS = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()


def draw(tokens=(0,), generated=(), logits=LOGITS, **options):
    sequence = Sequence(list(tokens), Sampling(**options))
    sequence.tokens += generated
    return sample(logits.clone(), [sequence])[0]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"top_k": 3}, [0, 0.5, 0.15, 0.25]),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.25]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.25}, [0, 0.5, 0.15, 0.25]),
        ({"logit_bias": {1: -100}}, [0.1, 0, 0.15, 0.25]),
        ({"min_tokens": 1, "end_tokens": frozenset({1, 3})}, [0.1, 0, 0.15, 0]),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    options = {"temperature": 1.0} | options
    counts = Counter(draw(seed=seed, **options).token for seed in range(1000))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    shares = [weight / sum(weights) for weight in weights]
    assert [counts[token] / 1000 for token in range(4)] == pytest.approx(shares, abs=0.05)


@pytest.mark.parametrize(
    ("prompt", "generated", "options", "token"),
    [
        ([1], [], {"presence_penalty": 2}, 1),
        ([0], [1], {"presence_penalty": 0.8}, 3),
        ([0], [1, 1], {"presence_penalty": 0.4}, 1),
        ([0], [1, 1], {"frequency_penalty": 0.4}, 3),
        ([1], [], {"repetition_penalty": 2.5}, 3),
        ([0], [0], {"min_tokens": 1, "end_tokens": frozenset({1})}, 1),
    ],
)
def test_penalties(prompt, generated, options, token):
    assert draw(prompt, generated, **options).token == token


def test_logprobs_are_those_of_the_model():
    chosen = draw(logit_bias={0: 100}, logprobs=2)
    assert (chosen.token, chosen.logprob) == (0, pytest.approx(float(LOGITS[0, 0])))
    assert [token for token, _ in chosen.alternatives] == [1, 3]


def test_broken_logits_still_give_a_token():
    logits = torch.tensor([[torch.nan, torch.inf, -torch.inf]])
    assert draw(logits=logits, temperature=0.01, top_p=0.5, logprobs=20).token == 1
