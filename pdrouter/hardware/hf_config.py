"""A model's shape and precision, from the `config.json` of a Hugging Face checkpoint.

The file gives no parameter count, so its matrices are counted. Norms and biases are left out.
"""

import logging
import re
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pdrouter.hardware import hf_files
from pdrouter.hardware.hf_precision import WIDE_BYTES, WeightFormat, weight_format
from pdrouter.hardware.parts import Count, Model

log = logging.getLogger(__name__)

Whole = Annotated[int, Meta(ge=0, le=1 << 24)]
Layers = Annotated[int, Meta(ge=1, le=4096)]

SYNONYMS = {
    "n_routed_experts": "num_experts",
    "num_local_experts": "num_experts",
    "moe_num_experts": "num_experts",
    "moe_k": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "moe_num_shared_experts": "n_shared_experts",
    "moe_layer_start_index": "first_k_dense_replace",
    "rope_scaling": "rope_parameters",
    "interleave_moe_layer_step": "decoder_sparse_step",
    "shared_intermediate_size": "shared_expert_intermediate_size",
}
TIED = {"tie_word_embeddings": True}
UNGATED = {"mlp_matrices": 2}
UNGATED_ACTIVATIONS = ("gelu", "gelu_new", "relu", "relu2")  # As a rule.
GEMMA = TIED | {"head_dim": 256, "vocab_size": 256_000}
GEMMA_3 = GEMMA | {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}
SELF_DESCRIBING = """
deepseek_v2 deepseek_v3 deepseek_v32 glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa granite granitemoe
internlm3 kimi_k2 llama minimax_m2 ministral ministral3 mistral mixtral olmo olmo2 olmo3 olmoe phi3
phimoe qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_moe
qwen3_vl_moe_text qwen3_vl_text seed_oss solar_open stablelm
"""
# Those that are known, each with what its files may leave unsaid. See bench/model_configs.py.
ARCHITECTURES: dict[str, dict[str, Any]] = {name: {} for name in SELF_DESCRIBING.split()} | {
    "cohere": TIED,
    "cohere2": TIED | {"sliding_window_pattern": 4},
    "ernie4_5": TIED,
    "ernie4_5_moe": TIED,
    "smollm3": TIED,
    "gemma": GEMMA,
    "gemma2": GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": GEMMA_3,
    "gpt_oss": {"sliding_window_pattern": 2},
    "llama4_text": {"n_shared_experts": 1, "sliding_window_pattern": 4},
    "apertus": UNGATED,
    "phi": UNGATED,
    "starcoder2": TIED | UNGATED,
}
# By the keys that give them away.
UNMODELLED = {
    "an encoder": r"is_encoder_decoder|cross_attention_layers",
    "state-space or recurrent layers": r"mamba.*|ssm_.*|state_size|lru_width|hybrid_override.*",
    "linear-attention layers": r"linear_(attn|conv|key|num).*|full_attention_interval",
    "convolution layers": r"conv_L_cache",
    "compressed KV": r"compress_rat(io|e)s",
    "layers that share KV": r"num_kv_shared_layers",
    "layers of unlike shapes": r"block_configs|per_layer_config|(swa|global)_head_dim",
}
FULL, WINDOWED = "full_attention", ("sliding_attention", "chunked_attention")
SPARSE = ("deepseek_sparse_attention", "indexed_attention")


class Rope(Struct, frozen=True):
    """YaRN is turned on by adding this, and leaving `max_position_embeddings` as it was."""

    rope_type: str = ""
    type: str = ""  # The older name.
    factor: Annotated[float, Meta(ge=0, le=4096)] | None = None
    original_max_position_embeddings: Whole | None = None

    @property
    def context_tokens(self) -> int:
        is_yarn = "yarn" in (self.rope_type, self.type)
        return is_yarn * int((self.factor or 0) * (self.original_max_position_embeddings or 0))


class Shape(Struct, frozen=True):
    """Under the names that the files use."""

    num_hidden_layers: Layers
    hidden_size: Count
    num_attention_heads: Count
    vocab_size: Count
    max_position_embeddings: Count
    intermediate_size: Whole = 0
    rope_parameters: Rope = Rope()
    num_key_value_heads: Count | None = None
    head_dim: Whole = 0
    tie_word_embeddings: bool = False
    mlp_matrices: Count = 3  # 2 without a gate.
    intermediate_size_mlp: Whole = 0  # Of the dense layers, if `intermediate_size` is an expert's.
    num_experts: Whole = 0
    num_experts_per_tok: Whole = 0
    moe_intermediate_size: Whole = 0
    n_shared_experts: Whole = 0
    shared_expert_intermediate_size: Whole = 0
    first_k_dense_replace: Whole = 0
    decoder_sparse_step: Count = 1
    mlp_only_layers: frozenset[int] = frozenset()
    mlp_layer_types: tuple[str, ...] = ()
    kv_lora_rank: Whole = 0
    q_lora_rank: Whole = 0
    qk_nope_head_dim: Whole = 0
    qk_rope_head_dim: Whole = 0
    v_head_dim: Whole = 0
    index_topk: Whole = 0
    layer_types: tuple[str, ...] = ()
    attn_type_list: tuple[int, ...] = ()  # 0 is linear attention.
    sliding_window: Whole = 0
    attention_chunk_size: Whole = 0
    use_sliding_window: bool = True
    sliding_window_pattern: Count | str | None = None  # Every so many layers, one is full.
    max_window_layers: Whole = 0  # The first so many are full.

    @property
    def context_tokens(self) -> int:
        return max(self.max_position_embeddings, self.rope_parameters.context_tokens)

    @property
    def kv_heads(self) -> int:
        return 1 if self.kv_lora_rank else self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        if self.kv_lora_rank:  # The mean of a key's and a value's.
            return (self.qk_nope_head_dim + self.qk_rope_head_dim + self.v_head_dim) // 2
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def latent_size(self) -> int | None:
        return self.kv_lora_rank + self.qk_rope_head_dim if self.kv_lora_rank else None

    @property
    def window_tokens(self) -> int:
        return self.sliding_window or self.attention_chunk_size

    @property
    def window_layers(self) -> int:
        layers, pattern = self.num_hidden_layers, self.sliding_window_pattern
        if not (self.use_sliding_window and 0 < self.window_tokens < self.context_tokens):
            return 0
        if self.layer_types:
            return sum(kind in WINDOWED for kind in self.layer_types[:layers])
        if pattern:
            return layers - layers // (pattern if isinstance(pattern, int) else len(pattern))
        return max(0, layers - self.max_window_layers)

    @property
    def expert_layers(self) -> int:
        if self.num_experts < 2:
            return 0
        if self.mlp_layer_types:
            return self.mlp_layer_types[: self.num_hidden_layers].count("sparse")
        return sum(
            index not in self.mlp_only_layers and (index + 1) % self.decoder_sparse_step == 0
            for index in range(self.first_k_dense_replace, self.num_hidden_layers)
        )


@dataclass(frozen=True)
class Parameters:
    embeddings: int  # With the output layer.
    attention: int
    dense: int  # The feed-forward layers that every token passes, and the experts' routers.
    routed: int

    @property
    def total(self) -> int:
        return self.embeddings + self.attention + self.dense + self.routed


@cache  # A command asks for its model many times, and is told of it once.
def _warn(name: str, caveat: str) -> None:
    log.warning("%s: %s", name, caveat)


def load(given: str) -> Model:
    """From a file, a folder or a hub name. Raises OSError, or ValueError with the cause."""
    checkpoint = hf_files.read(given)
    config = _language_model(checkpoint.config)
    kind = str(config.get("model_type", "unnamed"))[:80]
    guessed = UNGATED if config.get("hidden_act") in UNGATED_ACTIVATIONS else {}
    shape = _shape(ARCHITECTURES.get(kind, guessed) | config)
    weights = weight_format(config, shape.num_hidden_layers)
    caveats = _caveats(kind, shape)
    for caveat in caveats:
        _warn(checkpoint.name, caveat)
    named = {
        "name": checkpoint.name,
        "repository": checkpoint.repository,
        "source": " ".join([f"{checkpoint.name} as in its config.json: {weights}.", *caveats]),
    }
    return msgspec.convert(named | _figures(shape, weights), Model)


def _language_model(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal file nests it, and keeps some of its settings outside."""
    nested = config.get("text_config") or config.get("language_config") or config.get("llm_config")
    flat: dict[str, Any] = {}
    for level in (config, nested if isinstance(nested, dict) else {}):
        flat |= {SYNONYMS.get(key, key): it for key, it in level.items() if it is not None}
    return flat


def _shape(config: dict[str, Any]) -> Shape:
    for feature, keys in UNMODELLED.items():
        for key, value in config.items():
            if value and re.fullmatch(keys, key):
                raise _unmodelled(f"{feature} (`{key[:80]}`)")
    names = config.get("architectures")
    if names and not re.search("CausalLM|LMHead|ConditionalGeneration|Chat", str(names)):
        raise ValueError(f"it is not a model that generates text: {str(names)[:80]}")
    try:
        shape = msgspec.convert(config, Shape, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is not the config.json of a decoder that is known: {error}") from None
    _check(shape)
    return shape


def _check(shape: Shape) -> None:
    if others := set(shape.layer_types) - {FULL, *WINDOWED, *SPARSE}:
        raise _unmodelled(f"layers of the type {min(others)[:80]!r}")
    if 0 in shape.attn_type_list:
        raise _unmodelled("linear-attention layers (`attn_type_list`)")
    if not (shape.intermediate_size or shape.expert_layers == shape.num_hidden_layers):
        raise ValueError("it has no `intermediate_size`")
    if shape.expert_layers and not (shape.moe_intermediate_size or shape.intermediate_size):
        raise ValueError("it has experts, but no `moe_intermediate_size`")
    if shape.expert_layers and not shape.num_experts_per_tok:
        raise ValueError("it has experts, but no `num_experts_per_tok`")
    if shape.kv_lora_rank and not (shape.qk_nope_head_dim and shape.v_head_dim):
        raise ValueError("it has `kv_lora_rank`, but no `qk_nope_head_dim` or `v_head_dim`")


def _unmodelled(feature: str) -> ValueError:
    return ValueError(
        f"it has {feature}, whose cost is not modelled. Measure a worker with `pdrouter bench fit`"
    )


def _caveats(kind: str, shape: Shape) -> list[str]:
    caveats = {
        f"The architecture {kind!r} is not known, so it is counted as Llama or DeepSeek is.": (
            kind not in ARCHITECTURES
        ),
        "Its sparse attention is costed as full attention, which overstates long contexts.": (
            shape.index_topk
        ),
        "Its chunked attention is costed as a sliding window of a chunk's length.": (
            shape.attention_chunk_size and shape.window_layers
        ),
        "Every layer has a sliding window, and one is costed as full attention.": (
            shape.window_layers == shape.num_hidden_layers
        ),
    }
    return [caveat for caveat, applies in caveats.items() if applies]


def _attention_parameters(shape: Shape) -> int:
    """Of one layer."""
    hidden, heads = shape.hidden_size, shape.num_attention_heads
    if shape.latent_size is None:
        return 2 * hidden * shape.head_size * (heads + shape.kv_heads)
    queries = heads * (shape.qk_nope_head_dim + shape.qk_rope_head_dim)
    return (
        (shape.q_lora_rank * (hidden + queries) or hidden * queries)
        + hidden * shape.latent_size
        + shape.kv_lora_rank * heads * (shape.qk_nope_head_dim + shape.v_head_dim)
        + heads * shape.v_head_dim * hidden
    )


def _count(shape: Shape) -> Parameters:
    hidden, sparse = shape.hidden_size, shape.expert_layers
    expert = shape.moe_intermediate_size or shape.intermediate_size
    shared = shape.shared_expert_intermediate_size or shape.n_shared_experts * expert
    plain = shape.intermediate_size_mlp or shape.intermediate_size
    dense_width = (shape.num_hidden_layers - sparse) * plain + sparse * shared
    return Parameters(
        embeddings=shape.vocab_size * hidden * (1 if shape.tie_word_embeddings else 2),
        attention=shape.num_hidden_layers * _attention_parameters(shape),
        dense=hidden * (shape.mlp_matrices * dense_width + sparse * shape.num_experts),
        routed=hidden * shape.mlp_matrices * sparse * shape.num_experts * expert,
    )


def _figures(shape: Shape, weights: WeightFormat) -> dict[str, Any]:
    counted = _count(shape)
    narrow = unrouted = counted.attention + counted.dense
    if not weights.covers_attention:  # Shared experts are then left wide too.
        narrow = 0 if counted.routed else counted.dense
    unrouted_bytes = narrow * weights.narrow_bytes + (unrouted - narrow) * WIDE_BYTES
    figures: dict[str, Any] = {
        "parameters_billions": counted.total / 1e9,
        "vocabulary": shape.vocab_size,
        "tied_embeddings": shape.tie_word_embeddings,
        "layers": shape.num_hidden_layers,
        "hidden_size": shape.hidden_size,
        "heads": shape.num_attention_heads,
        "kv_heads": shape.kv_heads,
        "head_size": shape.head_size,
        "latent_size": shape.latent_size,
        "context_tokens": shape.context_tokens,
        "bytes_per_weight": unrouted_bytes / unrouted,
        "bytes_per_kv_value": weights.kv_bytes,
        "arithmetic": weights.arithmetic,
    }
    if counted.routed:
        figures["experts"] = {
            "count": shape.num_experts,
            "per_token": shape.num_experts_per_tok,
            "layers": shape.expert_layers,
            "parameters_billions": counted.routed / 1e9,
            "bytes_per_weight": weights.narrow_bytes,
        }
    if layers := min(shape.window_layers, shape.num_hidden_layers - 1):
        figures["window"] = {"tokens": shape.window_tokens, "layers": layers}
    return figures
