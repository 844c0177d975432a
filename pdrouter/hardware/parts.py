"""An accelerator and a model, as their data files describe them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Milliseconds = Annotated[float, Meta(ge=0, le=3_600_000)]
Quantity = Annotated[float, Meta(ge=0.001, le=1e6)]
Share = Annotated[float, Meta(ge=0.001, le=1)]
Count = Annotated[int, Meta(ge=1, le=1 << 24)]
Provenance = Literal["assumed", "datasheet", "fitted", "measured"]
Precision = Literal["bf16", "fp8", "fp4"]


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
    compute_scale: Quantity = 1.0  # On the model's compute_efficiency.

    def tflops(self, precision: Precision) -> float:
        """Weights in a precision that it lacks are widened to the next."""
        fp8 = self.fp8_tflops or self.bf16_tflops
        return {"bf16": self.bf16_tflops, "fp8": fp8, "fp4": self.fp4_tflops or fp8}[precision]


class Experts(Struct, frozen=True, forbid_unknown_fields=True):
    count: Count
    per_token: Count
    parameters_billions: Quantity  # Of all the routed experts, in all layers.
    bytes_per_weight: Quantity = 1.0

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
    active_billions: Quantity | None = None
    experts: Experts | None = None
    window: Window | None = None
    latent_size: Count | None = None  # Values a token and layer, where K and V are one latent.
    bytes_per_weight: Quantity = 1.0
    bytes_per_kv_value: Quantity = 1.0
    arithmetic: Precision = "fp8"
    compute_efficiency: Share = 0.55
    bandwidth_efficiency: Share = 0.7
    step_ms: Milliseconds = 0.0  # Kernel launches and scheduling.
    sequence_ms: Milliseconds = 0.0  # Sampling and bookkeeping, for each token sampled.

    def __post_init__(self) -> None:
        if self.window and self.window.layers >= self.layers:
            raise ValueError("window.layers must be fewer than layers")
        if self.experts and self.experts.per_token > self.experts.count:
            raise ValueError("experts.per_token must be at most experts.count")
        if self.experts and self.experts.parameters_billions >= self.parameters_billions:
            raise ValueError("experts.parameters_billions must be under parameters_billions")
        if self.shared_billions <= 0:
            raise ValueError("active_billions must be more than the experts that a token picks")

    @property
    def shared_billions(self) -> float:
        """The parameters that every token uses."""
        routed = self.experts
        if self.active_billions is None:
            return self.parameters_billions - (routed.parameters_billions if routed else 0.0)
        return self.active_billions - (routed.active_billions if routed else 0.0)

    @property
    def weight_bytes(self) -> float:
        routed = self.experts
        rest = self.parameters_billions - (routed.parameters_billions if routed else 0.0)
        return rest * 1e9 * self.bytes_per_weight + (routed.weight_bytes if routed else 0.0)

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
