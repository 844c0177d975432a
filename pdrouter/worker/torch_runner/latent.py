"""Multi-head latent attention (MLA) over the latent itself, which is all that the pool holds.

The model would expand each token's latent to a key and a value for every head. That matrix is
applied to the query and to the output instead, so all heads share one key, which is the value too.
"""

from typing import Any

import torch
from torch import Tensor


class LatentAttention:
    """Takes the expansion out of one of transformers' MLA layers."""

    def __init__(self, layer: Any) -> None:
        self._plain_size: int = layer.qk_nope_head_dim  # The rest of a query is rotary.
        weight = layer.kv_b_proj.weight.data
        self._rank: int = weight.shape[1]
        by_head = weight.view(-1, self._plain_size + layer.v_head_dim, self._rank)
        self._to_latent = by_head[:, : self._plain_size]
        self._to_value = by_head[:, self._plain_size :].transpose(1, 2)
        del layer.kv_b_proj
        layer.expand_kv = lambda latent, rotary: (torch.cat((latent, rotary), dim=-1), None)

    def query(self, query: Tensor) -> Tensor:
        """From [1, heads, tokens, head size] to the latent's size."""
        plain, rotary = query[..., : self._plain_size], query[..., self._plain_size :]
        return torch.cat((plain @ self._to_latent, rotary), dim=-1)

    def output(self, output: Tensor) -> Tensor:
        """From [1, tokens, heads, the latent's size] to the value's size."""
        values: Tensor = output[..., : self._rank].transpose(1, 2) @ self._to_value
        return values.transpose(1, 2)


def take_over(model: torch.nn.Module) -> dict[torch.nn.Module, LatentAttention]:
    layers = [module for module in model.modules() if hasattr(module, "expand_kv")]
    return {layer: LatentAttention(layer) for layer in layers}
