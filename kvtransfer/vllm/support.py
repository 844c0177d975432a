"""Which of vLLM's caches the connector can read. The rest are refused by name, at start-up."""

from enum import Enum, auto
from typing import Any

from kvtransfer.errors import IncompatibleKv
from kvtransfer.format import KvDtype


class Page(Enum):
    """What lies inside the (head, token, content) page of one block of one layer."""

    PACKED = auto()  # Each token's K, then its V.
    TRANSPOSED_KEYS = auto()  # Each head's K as (dimension, token), then V as (token, dimension).
    LATENT = auto()  # MLA's one vector for each token.


# By class, because AITER's backend gives its name as FLASH_ATTN.
_PAGES = {
    "FlashAttentionBackend": Page.PACKED,
    "FlashInferBackend": Page.PACKED,
    "TritonAttentionBackend": Page.PACKED,
    "AiterFlashAttentionBackend": Page.PACKED,
    "RocmAiterUnifiedAttentionBackend": Page.PACKED,
    "CPUAttentionBackend": Page.TRANSPOSED_KEYS,
    "FlashMLABackend": Page.LATENT,
    "FlashAttnMLABackend": Page.LATENT,
    "FlashInferMLABackend": Page.LATENT,
    "CutlassMLABackend": Page.LATENT,
    "TokenspeedMLABackend": Page.LATENT,
    "TritonMLABackend": Page.LATENT,
    "AiterMLABackend": Page.LATENT,
    "AiterTritonMLABackend": Page.LATENT,
    "CPUMLABackend": Page.LATENT,
    "AMXMLABackend": Page.LATENT,
}
# Whether a kind of cache group frees the blocks that have left its window. Up to vLLM 0.34 a
# group's spec names its kind, and then its manager does.
_DROPS_BLOCKS = {
    "FullAttentionSpec": False,
    "MLAAttentionSpec": False,
    "SlidingWindowSpec": True,
    "ChunkedLocalAttentionSpec": True,
    "FullAttentionManager": False,
    "SlidingWindowManager": True,
    "DFlashSlidingWindowManager": True,
    "ChunkedLocalAttentionManager": True,
}
_WIDE = {"bfloat16": KvDtype.BFLOAT16, "float16": KvDtype.FLOAT16, "float32": KvDtype.FLOAT32}
_E4M3 = {"float8_e4m3fn": KvDtype.FP8_E4M3FN, "float8_e4m3fnuz": KvDtype.FP8_E4M3FNUZ}


def refusal(what: str, remedy: str = "Use vLLM's NixlConnector for this server") -> IncompatibleKv:
    return IncompatibleKv(f"KvTransferConnector cannot convert the KV of {what}. {remedy}")


def check_engine(config: Any) -> None:
    """`config` is a VllmConfig."""
    parallel = config.parallel_config
    unsupported = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
    }
    _refuse_any(unsupported)


def read_group(group: Any) -> tuple[dict[str, Any], bool]:
    """Each layer's spec in one of vLLM's cache groups, and whether the group drops old blocks."""
    if hasattr(group, "manager_cls"):
        specs, kinds = group.kv_cache_specs, {group.manager_cls.__name__}
    else:
        spec = group.kv_cache_spec
        specs = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)
        kinds = {type(spec).__name__ for spec in specs.values()}
    # By name, as vLLM makes subclasses for caches that hold other things.
    _refuse_any({f"a cache of the kind {kind}": kind not in _DROPS_BLOCKS for kind in kinds})
    for spec in specs.values():
        repacked = (spec.num_head_slots, spec.state_content_bytes) != (None, None)
        unsupported = {
            "heads whose K and V differ in size": spec.head_size_v not in (spec.head_size, 0),
            "repacked pages (ROCM_ATTN, AITER's shuffle, or scales inside the page)": repacked,
            "compressed tokens": spec.tokens_per_state != 1,
        }
        _refuse_any(unsupported)
    return specs, any(_DROPS_BLOCKS[kind] for kind in kinds)


def backend_of(layer: Any) -> str:
    """The name of its class. vLLM derives one from it for chunked attention."""
    backend = layer.get_attn_backend()
    return str(backend.__base__.__name__ if chunk_of(layer) else backend.__name__)


def chunk_of(layer: Any) -> int | None:
    return getattr(layer, "attention_chunk_size", None)


def page_of(backend: str, cpu_kernel: str | None) -> Page:
    """`backend` is the name of the attention backend's class."""
    if backend not in _PAGES:
        raise refusal(f"the attention backend {backend}", f"Choose one of {', '.join(_PAGES)}")
    if _PAGES[backend] is Page.TRANSPOSED_KEYS and cpu_kernel != "vec":
        raise refusal(f"the CPU attention kernel {cpu_kernel}", "On x86, use --dtype float16")
    return _PAGES[backend]


def dtype_of(backend: str, cache_dtype: str, tensor_dtype: object, fp8_dtype: object) -> KvDtype:
    """`cache_dtype` is --kv-cache-dtype, whose "fp8" is whichever `fp8_dtype` the device has."""
    found = None
    if cache_dtype == "auto" or cache_dtype in _WIDE:
        found = _WIDE.get(str(tensor_dtype).removeprefix("torch."))
    elif cache_dtype in ("fp8", "fp8_e4m3") and _PAGES[backend] is not Page.TRANSPOSED_KEYS:
        found = _E4M3.get(str(fp8_dtype).removeprefix("torch."))
    # The other backends that accept this setting view the bytes as e4m3.
    elif cache_dtype == "fp8_e5m2" and backend == "FlashInferBackend":
        found = KvDtype.FP8_E5M2
    if found is None:
        raise refusal(f"--kv-cache-dtype {cache_dtype} on {backend}", "Choose another cache dtype")
    return found


def _refuse_any(unsupported: dict[str, bool]) -> None:
    if found := [what for what, present in unsupported.items() if present]:
        raise refusal(", or of ".join(found))
