"""An accelerator and a model, as their data files describe them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

Milliseconds = Annotated[float, Meta(ge=0, le=3_600_000)]
Quantity = Annotated[float, Meta(ge=0.001, le=1e6)]
Share = Annotated[float, Meta(ge=0.001, le=1)]
Count = Annotated[int, Meta(ge=1, le=1 << 24)]
Provenance = Literal["assumed", "datasheet", "derived", "fitted", "measured"]
Precision = Literal["bf16", "fp8", "fp4"]

WEIGHT_BYTES: dict[Precision, float] = {"bf16": 2.0, "fp8": 1.0, "fp4": 0.5625}  # With scales.
EMBEDDING_BYTES = 2  # Quantized checkpoints leave the embeddings alone.


class Accelerator(Struct, frozen=True, forbid_unknown_fields=True):
    """Rates are dense peaks. None is a precision that it lacks, or a figure that is not known."""

    memory_gb: Quantity
    bandwidth_tb_per_s: Quantity
    bf16_tflops: Quantity
    fp8_tflops: Quantity | None = None
    fp4_tflops: Quantity | None = None
    name: str = ""
    basis: Provenance = "assumed"
    source: str = ""
    vendor: str = ""
    watts: Quantity | None = None
    fp8_encoding: Literal["e4m3fn", "e4m3fnuz"] = "e4m3fn"
    network_gbit_per_s: Quantity = 400.0
    # To the other accelerators of its node, each way: in all if switched, to each if a mesh.
    peer_gb_per_s: Quantity = 450.0
    peer_links: Literal["switched", "mesh"] = "switched"
    per_node: Count = 8  # Those that the peer links join.
    per_host: Count = 8  # Those under one operating system.
    compute_scale: Quantity = 1.0  # On the speed of arithmetic.
    sibling: str = ""  # Whose fitted constants it takes, if it has none of its own.

    def tflops(self, precision: Precision) -> float:
        """Weights in a precision that it lacks are widened to BF16."""
        rates = {"bf16": self.bf16_tflops, "fp8": self.fp8_tflops, "fp4": self.fp4_tflops}
        return rates[precision] or self.bf16_tflops


class Experts(Struct, frozen=True, forbid_unknown_fields=True):
    count: Count
    per_token: Count
    parameters_billions: Quantity  # Of all the routed experts, in all layers.
    bytes_per_weight: Quantity = 1.0
    layers: Count | None = None  # Those that have experts, if not all do.

    @property
    def active_billions(self) -> float:
        return self.parameters_billions * self.per_token / self.count

    @property
    def weight_bytes(self) -> float:
        return self.parameters_billions * 1e9 * self.bytes_per_weight


class Window(Struct, frozen=True, forbid_unknown_fields=True):
    tokens: Count
    layers: Count


class Model(Struct, frozen=True, forbid_unknown_fields=True):
    parameters_billions: Quantity
    layers: Count
    hidden_size: Count
    heads: Count
    kv_heads: Count
    head_size: Count
    context_tokens: Count
    name: str = ""
    source: str = ""
    repository: str = ""  # What an engine is told to load.
    quantization: str = ""  # What the engine is told to turn that checkpoint into.
    vocabulary: Count | None = None
    tied_embeddings: bool = False
    active_billions: Quantity | None = None  # Used only where the vocabulary is not given.
    experts: Experts | None = None
    window: Window | None = None
    latent_size: Count | None = None  # Values a token and layer, where K and V are one latent.
    bytes_per_weight: Quantity = 1.0
    bytes_per_kv_value: Quantity = 1.0
    arithmetic: Precision = "fp8"
    # A model that states any of these four is timed by them, and not by fitted constants.
    compute_efficiency: Share | None = None
    bandwidth_efficiency: Share | None = None
    step_ms: Milliseconds | None = None
    sequence_ms: Milliseconds | None = None

    def __post_init__(self) -> None:
        if self.window and self.window.layers >= self.layers:
            raise ValueError("window.layers must be fewer than layers")
        if self.experts and self.experts.per_token > self.experts.count:
            raise ValueError("experts.per_token must be at most experts.count")
        if self.experts and self.experts.parameters_billions >= self.parameters_billions:
            raise ValueError("experts.parameters_billions must be under parameters_billions")
        if self.expert_layers > self.layers:
            raise ValueError("experts.layers must be at most layers")
        if self.shared_billions <= 0 and self.vocabulary:
            raise ValueError("parameters_billions must be more than the experts and embeddings")
        if self.shared_billions <= 0:
            raise ValueError("active_billions must be more than the experts that a token picks")

    def at_precision(self, precision: Precision) -> "Model":
        size = WEIGHT_BYTES[precision]
        experts = self.experts and replace(self.experts, bytes_per_weight=size)
        model = replace(self, arithmetic=precision, bytes_per_weight=size, experts=experts)
        # Other weights are another checkpoint, which only the user can name.
        return self if model == self else replace(model, repository="", quantization="")

    @property
    def head_weights(self) -> int:
        """Those that turn a hidden state into logits."""
        return (self.vocabulary or 0) * self.hidden_size

    @property
    def shared_billions(self) -> float:
        """The parameters that every token is multiplied by."""
        if self.active_billions is None or self.vocabulary:
            return self._dense_weights / 1e9
        return self.active_billions - (self.experts.active_billions if self.experts else 0.0)

    @property
    def expert_layers(self) -> int:
        return (self.experts.layers or self.layers) if self.experts else 0

    @property
    def expert_bytes(self) -> float:
        return self.experts.weight_bytes if self.experts else 0.0

    @property
    def weight_bytes(self) -> float:
        dense = self._dense_weights * self.bytes_per_weight
        return dense + self._embedding_weights * EMBEDDING_BYTES + self.expert_bytes

    @property
    def _embedding_weights(self) -> int:
        return self.head_weights * (1 if self.tied_embeddings else 2)

    @property
    def _dense_weights(self) -> float:
        routed = self.experts.parameters_billions if self.experts else 0.0
        return (self.parameters_billions - routed) * 1e9 - self._embedding_weights

    @property
    def full_layers(self) -> int:
        return self.layers - (self.window.layers if self.window else 0)

    @property
    def layer_kv_bytes(self) -> float:
        values = self.latent_size or 2 * self.kv_heads * self.head_size
        return values * self.bytes_per_kv_value

    @property
    def kv_bytes_per_token(self) -> float:
        """Windowed layers are left out: theirs does not grow with the context."""
        return self.full_layers * self.layer_kv_bytes
