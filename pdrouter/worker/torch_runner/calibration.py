"""One fixed text shows that the paged path computes what the model does, and sets FP8 scales."""

import math

import torch
from torch import Tensor

from kvtransfer.convert.torch_arrays import TORCH_DTYPES
from kvtransfer.format import KvDtype, KvLayout
from pdrouter.worker.engine.scheduler import Chunk, Sequence
from pdrouter.worker.torch_runner.network import Network, Unsupported
from pdrouter.worker.torch_runner.pool import LARGEST, KvCache

# Changing the text, its length or the headroom changes the scales, and so the KV format.
TEXT = (
    "The ferry left at 7:45, and Mara wrote:\n\ndef area(r):\n    return 3.14 * r ** 2\n\n"
    "¿Dónde está el puerto? 你好，世界。 Привет! Then the rain stopped."
)
MAX_TOKENS = 64
HEADROOM = 4  # For texts with larger values than this one. FP8 has range to spare.
RELATIVE_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


def calibrate(network: Network, tokens: list[int], expected_logits: Tensor) -> list[list[float]]:
    """The largest magnitude in K and in V of each layer, by cache group."""
    geometry = network.geometry
    exact = next(name for name, dtype in TORCH_DTYPES.items() if dtype == network.dtype)
    formats = geometry.formats("", len(tokens), KvLayout.HND, exact)
    cache = KvCache(formats, geometry.windows, 2, network.device)
    sequence, stranger = Sequence(tokens), Sequence(tokens[-2:])
    middle, last = len(tokens) // 2, len(tokens) - 1
    # In pieces and in a batch, which fails if any state or position bypasses the pool.
    network.step([Chunk(sequence, 0, middle, [0], samples=False)], cache)
    company = Chunk(stranger, 0, 2, [1], samples=False)
    network.step([company, Chunk(sequence, middle, last, [0], samples=False)], cache)
    logits = network.step([Chunk(sequence, last, last + 1, [0], samples=True)], cache)[0].float()
    expected = expected_logits.float()
    error = (logits - expected).std() / expected.std()
    if not error <= RELATIVE_TOLERANCE[network.dtype]:
        raise Unsupported(
            f"over a paged KV cache its logits differ from its own by {float(error):.1%}"
        )
    blocks = (
        pool.memory.view(network.dtype).view(2, *pool.format.block_shape) for pool in cache.pools
    )
    return [block[0].abs().amax(dim=(2, 3, 4)).flatten().tolist() for block in blocks]


def scales_for(dtype: KvDtype, magnitudes: list[float]) -> tuple[float, ...]:
    """Powers of two: scaling then rounds nothing, and small differences between runs vanish."""
    if dtype not in (KvDtype.FP8_E4M3FN, KvDtype.FP8_E4M3FNUZ):
        return ()
    needed = (max(magnitude, 1e-6) * HEADROOM / LARGEST[dtype] for magnitude in magnitudes)
    return tuple(2.0 ** math.frexp(scale)[1] for scale in needed)
