"""How near an engine comes to an accelerator's peaks, and what it spends beside them."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from pdrouter.hardware.parts import Milliseconds, Quantity

EngineName = Literal["vllm", "sglang", "trtllm", "atom"]
ENGINES: tuple[EngineName, ...] = get_args(EngineName)
DEFAULT_ENGINE: EngineName = "vllm"

Factor = Annotated[float, Meta(ge=0, le=1000)]


class Constants(Struct, frozen=True, forbid_unknown_fields=True):
    """None depends on the model. The defaults give a plain roofline."""

    # Shares of the peak rates.
    dense_compute: Quantity = 0.55
    expert_compute: Quantity = 0.55
    attention_compute: Quantity = 0.55
    dense_bandwidth: Quantity = 0.7
    expert_bandwidth: Quantity = 0.7
    kv_bandwidth: Quantity = 0.7
    link_bandwidth: Quantity = 0.7
    # On the two dense shares, where the arithmetic is FP4.
    fp4_compute: Quantity = 1.0
    fp4_bandwidth: Quantity = 1.0
    latent_speed: Quantity = 1.0  # On attention's two shares, where K and V are one latent.
    # The share of the shorter of a kernel's arithmetic and its reads that the longer does not hide.
    exposed: Factor = 0.0
    # Fixed times.
    step_ms: Milliseconds = 0.0
    sequence_ms: Milliseconds = 0.0  # Sampling and bookkeeping, for each token sampled.
    layer_ms: Milliseconds = 0.0  # The small kernels of a layer.
    router_ms: Milliseconds = 0.0  # What a layer of experts adds to those.
    latent_ms: Milliseconds = 0.0  # What latent attention adds.
    collective_ms: Milliseconds = 0.01
    hop_ms: Milliseconds = 0.0  # What each doubling of the GPUs adds to a collective.
    rank_ms: Milliseconds = 0.0  # What data-parallel ranks add to a layer, to agree on its tokens.
    launch_ms: Milliseconds = 0.0  # A layer's least, in a step too large for a captured graph.
    # How often a layer's norms, casts and sums move a token's hidden state. Each GPU does them all.
    activation_passes: Factor = 0.0
    dispatch_passes: Factor = 0.0  # The same, for each expert that the token picks.
    latent_passes: Factor = 0.0  # What latent attention adds to them.
    expert_skew: Factor = 0.0  # The variance of the experts' popularity, whose mean is 1.
    # What each doubling of the GPUs adds to the time of the experts' arithmetic and reads.
    split_compute: Factor = 0.0
    split_bandwidth: Factor = 0.0
    # Data-parallel ranks wait for the busiest. What each other rank adds to its share.
    rank_imbalance: Factor = 0.0


class Error(Struct, frozen=True, forbid_unknown_fields=True):
    """How far TPOT was off, as a share, on measured runs that the constants were not fitted to."""

    median: Factor
    p95: Factor
