"""The attention function that transformers calls in each layer. It writes and reads the pool.

Even a chunk's own K and V are read back from the pool, so a token sees the same rounded values
whether its context was just computed, was cached, or came from another worker.
"""

from collections.abc import Sequence
from threading import Event
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pdrouter.worker.torch_runner.batch import Batch, Group
from pdrouter.worker.torch_runner.pool import KvCache


class StepAbandoned(Exception):
    """The worker is stopping, and will not wait for a long step."""


class PagedAttention:
    """For one step. Layers are told apart by the order of their calls."""

    def __init__(self, cache: KvCache, batch: Batch, stopping: Event) -> None:
        self._layers = iter(cache.layers)
        self._located = {pool: batch.locate(pool) for pool in cache.pools}
        self._stopping = stopping

    def __call__(self, query: Tensor, sides: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
        """From [1, heads, tokens, head size] to [1, tokens, heads, head size].

        `sides` is K and V, or one latent that is both.
        """
        if self._stopping.is_set():
            raise StepAbandoned
        pool, layer = next(self._layers)
        written_rows, groups = self._located[pool]
        pool.write(layer, written_rows, sides)
        key_factor, value_factor = pool.factors[layer][0], pool.factors[layer][-1]
        scale = (options.get("scaling") or query.shape[-1] ** -0.5) * key_factor
        parts = []
        for group in groups:
            context = pool.read(layer, group.rows, query.dtype)
            parts.append(_attend(query[:, :, group.tokens], context, group, scale, options))
        output = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return output if value_factor == 1 else output.mul_(value_factor)


def _attend(
    query: Tensor, sides: Tensor, group: Group, scale: float, options: dict[str, Any]
) -> Tensor:
    _, heads, tokens, size = query.shape
    keys, values = sides[0], sides[-1]
    batch, kv_heads, context, _ = keys.shape
    soft_cap, sinks = options.get("softcap"), options.get("s_aux")
    if soft_cap or sinks is not None:
        query = query.reshape(heads, batch, -1, size).transpose(0, 1)
        mask = group.mask(query.dtype)
        output = _spelled_out(query, keys, values, mask, scale, soft_cap, sinks).transpose(1, 2)
    elif batch == tokens:
        # The heads that share a KV head stand in for queries, so K and V are read once.
        query = query.transpose(0, 2).reshape(batch, kv_heads, -1, size)
        mask = group.mask(query.dtype)
        output = scaled_dot_product_attention(query, keys, values, mask, scale=scale)
    else:
        causal = tokens == context and group.window is None
        mask = None if causal else group.mask(query.dtype)
        output = scaled_dot_product_attention(
            query, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=True
        ).transpose(1, 2)
    return output.reshape(1, tokens, heads, size).contiguous()


def _spelled_out(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention with a soft cap or sinks, which torch's fused kernel has no arguments for."""
    batch, heads, queries, size = query.shape
    _, kv_heads, context, _ = keys.shape
    scores = query.reshape(batch, kv_heads, -1, size) @ keys.transpose(2, 3)
    scores = scores.view(batch, heads, queries, context).float() * scale
    if soft_cap:
        scores = torch.tanh(scores / soft_cap) * soft_cap
    if mask is not None:
        scores = scores + mask
    if sinks is not None:
        scores = torch.cat((scores, sinks.view(1, -1, 1, 1).expand(batch, -1, queries, 1)), dim=-1)
    weights = scores.softmax(dim=-1)[..., :context].to(values.dtype)
    return (weights.reshape(batch, kv_heads, -1, context) @ values).view(query.shape)
