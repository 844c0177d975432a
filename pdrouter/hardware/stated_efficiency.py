"""Hardware whose file states its own efficiencies, as profiles of versions 1 and 2 do."""

from msgspec import Struct
from msgspec.structs import replace

from pdrouter.hardware.constants import Constants
from pdrouter.hardware.parts import Accelerator, Count, Model, Quantity, Share
from pdrouter.hardware.sharding import USABLE_MEMORY
from pdrouter.hardware.timer import StepTimer

EFFICIENCY_KEYS = ("compute_efficiency", "bandwidth_efficiency", "step_ms", "sequence_ms")
UNSTATED = (0.55, 0.7, 0.0, 0.0)
# What a version 2 profile means by a built-in model's name. Its scales are relative to these.
BUILT_IN = {
    "deepseek-r1": (0.39, 0.7, 5.0, 0.005),
    "gpt-oss-120b": (0.39, 0.7, 2.5, 0.005),
    "llama-2-70b": (0.55, 0.7, 3.5, 0.005),
    "llama-3.1-70b": (0.55, 0.7, 3.5, 0.005),
    "llama-3.1-8b": (0.55, 0.7, 1.5, 0.005),
}


def states_efficiency(model: Model) -> bool:
    return any(getattr(model, key) is not None for key in EFFICIENCY_KEYS)


def as_stated(chip: Accelerator, model: Model) -> tuple[Model, Constants]:
    """The model and the constants that give a plain roofline at the model's own efficiencies."""
    usual = BUILT_IN.get(model.name, UNSTATED) if model.vocabulary else UNSTATED
    compute, bandwidth, step_ms, sequence_ms = (
        default if getattr(model, key) is None else getattr(model, key)
        for key, default in zip(EFFICIENCY_KEYS, usual, strict=True)
    )
    arithmetic = "fp8" if model.arithmetic == "fp4" and not chip.fp4_tflops else model.arithmetic
    model = replace(model, vocabulary=None, arithmetic=arithmetic)
    return model, Constants(
        dense_compute=compute,
        expert_compute=compute,
        attention_compute=compute,
        dense_bandwidth=bandwidth,
        expert_bandwidth=bandwidth,
        kv_bandwidth=bandwidth,
        step_ms=step_ms,
        sequence_ms=sequence_ms,
    )


class Peaks(Struct, frozen=True, forbid_unknown_fields=True):
    memory_gb: Quantity
    bandwidth_tb_per_s: Quantity
    tflops: Quantity
    bandwidth_efficiency: Share = 0.7
    compute_efficiency: Share = 0.5


class DenseShape(Struct, frozen=True, forbid_unknown_fields=True):
    parameters_billions: Quantity
    layers: Count
    heads: Count
    kv_heads: Count
    head_size: Count
    bytes_per_weight: Quantity = 1.0
    bytes_per_kv_value: Quantity = 1.0

    @property
    def weight_bytes(self) -> float:
        return self.parameters_billions * 1e9 * self.bytes_per_weight

    @property
    def kv_bytes_per_token(self) -> float:
        return 2 * self.layers * self.kv_heads * self.head_size * self.bytes_per_kv_value


class Roofline(Struct, frozen=True, forbid_unknown_fields=True):
    """The version 1 form: a dense model on one accelerator, with one roof over the whole step."""

    accelerator: Peaks
    model: DenseShape

    def __post_init__(self) -> None:
        if self.kv_tokens < 1:
            raise ValueError("the model's weights leave no room for KV in memory_gb")

    @property
    def kv_tokens(self) -> int:
        room = self.accelerator.memory_gb * 1e9 * USABLE_MEMORY - self.model.weight_bytes
        return int(room / self.model.kv_bytes_per_token)

    def charge(self, timer: StepTimer, compute_scale: float, bandwidth_scale: float) -> None:
        chip, model = self.accelerator, self.model
        timer.flops_per_s = chip.tflops * 1e12 * chip.compute_efficiency * compute_scale
        timer.bytes_per_s = (
            chip.bandwidth_tb_per_s * 1e12 * chip.bandwidth_efficiency * bandwidth_scale
        )
        timer.token_flops = 2e9 * model.parameters_billions
        timer.pair_flops = 4.0 * model.layers * model.heads * model.head_size
        timer.weight_bytes = model.weight_bytes
        timer.context_bytes = model.kv_bytes_per_token
