"""How a checkpoint stores its weights and KV, by its `quantization_config`."""

import re
from dataclasses import dataclass
from typing import Any

from pdrouter.hardware.parts import Precision

WIDE_BYTES = 2.0  # Engines run a float32 checkpoint at 16 bits too.
INTEGER_METHODS = ("awq", "gptq", "auto-round", "awq_marlin", "gptq_marlin")
SKIP_LISTS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude", "exclude_modules")
# Bits for each weight, with its share of the scales.
MXFP4_BITS = 4 + 8 / 32
NVFP4_BITS = 4 + 8 / 16

Section = dict[str, Any]


@dataclass(frozen=True)
class WeightFormat:
    """The embeddings and the output layer are always wide."""

    bits: float = 16.0
    arithmetic: Precision = "bf16"
    covers_attention: bool = True  # Or only the feed-forward layers are narrow.
    kv_bytes: float = WIDE_BYTES

    @property
    def narrow_bytes(self) -> float:
        return self.bits / 8

    def __str__(self) -> str:
        weights = "weights" if self.covers_attention else "feed-forward weights (the rest 16-bit)"
        return (
            f"{int(self.bits)}-bit {weights}, {self.arithmetic.upper()} arithmetic and "
            f"{self.kv_bytes * 8:g}-bit KV"
        )


def weight_format(config: Section, layers: int) -> WeightFormat:
    """Raises ValueError."""
    stated = config.get("quantization_config") or config.get("compression_config")
    if not stated:
        return WeightFormat()
    try:
        bits, arithmetic = _scheme(stated)
        narrow_kv = stated.get("kv_cache_scheme") or stated.get("kv_cache_quant_algo")
        covers = stated.get("quant_method") != "mxfp4" and not _skips_attention(stated, layers)
        if not 1 <= bits <= 16:
            raise ValueError(f"its `quantization_config` gives a weight {bits:g} bits")
    except (AttributeError, LookupError, TypeError, ArithmeticError) as error:
        raise ValueError(f"its `quantization_config` is not understood ({error!r:.80})") from None
    return WeightFormat(bits, arithmetic, covers, 1.0 if narrow_kv else WIDE_BYTES)


def _scheme(stated: Section) -> tuple[float, Precision]:
    method = str(stated.get("quant_algo") or stated.get("quant_method")).lower()
    if method in ("fp8", "fbgemm_fp8", "fp8_pb_wo", "fp8_per_channel_per_token"):
        return 8, "fp8"
    if method == "mxfp8":
        return 8 + 8 / 32, "fp8"
    if method == "mxfp4":
        return MXFP4_BITS, "bf16"
    if method == "nvfp4":
        return NVFP4_BITS, "fp4"
    if method in INTEGER_METHODS:
        return _grouped(stated["bits"], stated.get("group_size"), 16), "bf16"
    if method == "bitsandbytes":
        return (4.5 if stated.get("load_in_4bit") else 8), "bf16"
    if method == "compressed-tensors":
        group: Section = next(iter(stated["config_groups"].values()), {})
        weights, inputs = group["weights"], group.get("input_activations") or {}
        scale_bits = 16 if weights.get("type") == "int" else 8
        bits = _grouped(weights["num_bits"], weights.get("group_size"), scale_bits)
        return bits, _arithmetic(inputs.get("num_bits"))
    if method == "quark":
        scheme = stated["global_quant_config"]
        weights, inputs = scheme["weight"], scheme.get("input_tensors")
        bits = _grouped(_bits_of(weights["dtype"]), weights.get("group_size"), 8)
        return bits, _arithmetic(inputs and _bits_of(inputs["dtype"]))
    raise ValueError(f"its quantization, {method[:80]!r}, is not a known one")


def _grouped(bits: float, group_size: int | None, scale_bits: int) -> float:
    return bits + (scale_bits / group_size if group_size and group_size > 0 else 0)


def _bits_of(dtype: str) -> int:
    return int(re.findall(r"\d{1,2}", dtype)[0])


def _arithmetic(input_bits: object) -> Precision:
    """INT8 runs at FP8's rate."""
    return "fp4" if input_bits == 4 else "fp8" if input_bits == 8 else "bf16"


def _skips_attention(stated: Section, layers: int) -> bool:
    """By one pattern for all layers, or by naming it in most of them."""
    named = [
        name
        for key in SKIP_LISTS
        for name in stated.get(key) or ()
        if "self_attn" in name and not re.search("norm|vis|audio|index|mtp|_a_proj|gate", name)
    ]
    numbered = {number[0] for name in named if (number := re.search(r"\.\d+\.", name))}
    return 2 * len(numbered) > layers or any(not re.search(r"\.\d+\.", name) for name in named)
