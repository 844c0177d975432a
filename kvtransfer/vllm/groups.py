"""Sorts one rank's layers into the groups that cross the wire.

vLLM's own groups depend on its allocator's settings and on any draft model, so two servers of one
model may cut them differently. These depend only on what each layer is.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch

from kvtransfer.format import KvFormat, KvLayout
from kvtransfer.vllm import support


@dataclass(frozen=True)
class Layer:
    tensor: torch.Tensor  # (Block, head, token, content), in the kernel's blocks.
    page: support.Page
    table: int  # Which of a request's block tables is this layer's.


@dataclass(frozen=True)
class Group:
    format: KvFormat  # As the cache holds it.
    layers: list[Layer]
    drops_blocks: bool  # If not, vLLM keeps and caches every token, even of a window.
    chunk: int | None = None  # Tokens attend within chunks of this size.


@dataclass(frozen=True)
class _Member:
    layer: Layer
    scales: tuple[float, ...]
    layer_id: int | None  # A draft's layers have none.


def read_groups(
    config: Any,
    cache_config: Any,
    tensors: Mapping[str, torch.Tensor],
    rank: int,
    fp8_dtype: torch.dtype,
) -> list[Group]:
    """`config` and `cache_config` are a VllmConfig and a KVCacheConfig."""
    places: dict[str, tuple[int, Any, bool]] = {}
    for table, group in enumerate(cache_config.kv_cache_groups):
        specs, drops_blocks = support.read_group(group)
        places |= {name: (table, spec, drops_blocks) for name, spec in specs.items()}
    modules = config.compilation_config.static_forward_context
    names = [name for name in modules if name in places]  # As built, so a draft's come last.
    found: dict[tuple[KvFormat, bool, int | None], list[_Member]] = {}
    layer_ids = count()
    for name in sorted(names, key=_numbers):
        module, (table, spec, drops_blocks) = modules[name], places[name]
        backend = support.backend_of(module)
        layer = Layer(tensors[name], support.page_of(backend, getattr(module, "isa", None)), table)
        latent, draft = layer.page is support.Page.LATENT, _is_draft(config, name, names[0])
        model = config.model_config.served_model_name
        chunk = support.chunk_of(module)
        window = module.sliding_window or chunk
        kind = KvFormat(
            model=f"{model}/{config.speculative_config.method}" if draft else model,
            layers=1,
            kv_heads=1 if latent else _all_heads(config, spec.num_kv_heads),
            head_size=spec.head_size,
            block_size=spec.block_size,
            layout=KvLayout.HLND,
            dtype=support.dtype_of(backend, module.kv_cache_dtype, layer.tensor.dtype, fp8_dtype),
            # The handoff stops one token short, and that token is part of its own window.
            window=window and window - 1,
            latent=latent,
            draft=draft,
            rank=rank,
            ranks=config.parallel_config.tensor_parallel_size,
        )
        if drops_blocks and not window:
            raise support.refusal(f"{name}, whose window is unknown")
        member = _Member(layer, _scales(module, kind), None if draft else next(layer_ids))
        found.setdefault((kind, drops_blocks, chunk), []).append(member)
    return [
        Group(_format_of(kind, members), [each.layer for each in members], drops_blocks, chunk)
        for (kind, drops_blocks, chunk), members in found.items()
    ]


def _format_of(kind: KvFormat, members: list[_Member]) -> KvFormat:
    return replace(
        kind,
        layers=len(members),
        scales=sum((each.scales for each in members), ()),
        layer_ids=tuple(each.layer_id for each in members if each.layer_id is not None),
    )


def _numbers(layer_name: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", layer_name)]


def _is_draft(config: Any, name: str, first: str) -> bool:
    """A draft's layers have a prefix of their own, or numbers that follow the model's."""
    if config.speculative_config is None:
        return False
    prefixes = {re.split(r"\d", each)[0] for each in (name, first)}
    layers = config.model_config.get_total_num_hidden_layers()
    return len(prefixes) > 1 or _numbers(name)[0] >= layers


def _all_heads(config: Any, own_heads: int) -> int:
    """A rank with one head may share it with its neighbours."""
    ranks: int = config.parallel_config.tensor_parallel_size
    if own_heads > 1:
        return own_heads * ranks
    return min(ranks, int(config.model_config.get_total_num_kv_heads()))


def _scales(module: Any, kind: KvFormat) -> tuple[float, ...]:
    if kind.dtype.itemsize > 1:
        return ()
    sides = [module._k_scale] if kind.latent else [module._k_scale, module._v_scale]
    return tuple(x for side in sides for x in side.flatten().expand(len(kind.heads)).tolist())
