"""Caches laid out as vLLM's kernels write them, one value at a time in memory order."""

from dataclasses import dataclass

import torch

from kvtransfer import KvDtype, KvFormat, KvLayout
from kvtransfer.convert.torch_arrays import TORCH_DTYPES
from kvtransfer.vllm.groups import Group, Layer
from kvtransfer.vllm.pages import WirePool
from kvtransfer.vllm.support import Page

LAYERS, HEADS, SIZE, BLOCKS = 2, 6, 4, 16


def some_kv(tokens):
    """(Token, layer, K or V, head, dimension), in values that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-8, 9, (tokens, LAYERS, 2, HEADS, SIZE), generator=generator).float()


@dataclass
class Cache:
    """One rank's, of layers that are alike."""

    page: Page = Page.PACKED
    block_size: int = 8
    dtype: KvDtype = KvDtype.BFLOAT16
    scale: float = 1.0
    token_major: bool = False
    parts: int = 1
    window: int | None = None
    chunk: int | None = None
    merged: bool = False
    rank: int = 0
    ranks: int = 1

    def __post_init__(self):
        latent = self.page is Page.LATENT
        self.format = KvFormat(
            *("m", LAYERS, 1 if latent else HEADS, SIZE, self.block_size, KvLayout.HLND),
            dtype=self.dtype,
            scales=(self.scale,) * (2 - latent) * LAYERS,
            window=self.window,
            latent=latent,
            rank=self.rank,
            ranks=self.ranks,
        )
        self._heads, self._sides = len(self.format.heads), self.format.sides
        self._tokens = self.block_size // self.parts
        middle = (self._tokens, self._heads) if self.token_major else (self._heads, self._tokens)
        shape = (LAYERS, BLOCKS * self.parts, *middle, self._sides * SIZE)
        self._memory = torch.full(shape, 3.0).to(TORCH_DTYPES[self.dtype])
        self.layers = list(self._memory.transpose(2, 3) if self.token_major else self._memory)

    def pool(self, wire_dtype=None, wire_scale=1.0, blocks=BLOCKS):
        layers = [Layer(tensor, self.page, 0) for tensor in self.layers]
        group = Group(self.format, layers, bool(self.window) and not self.merged, self.chunk)
        tokens = blocks * self.block_size
        return WirePool([group], wire_dtype, wire_scale, tokens, torch.device("cpu"))

    def share_of(self, kv):
        return kv[:, :, : self._sides, self.format.heads]

    def write(self, blocks, kv):
        values = self._memory.float()
        values.view(-1)[self._addresses(blocks, len(kv))] = self.share_of(kv) / self.scale
        self._memory.copy_(values)

    def read(self, blocks, tokens):
        return self._memory.float().view(-1)[self._addresses(blocks, tokens)] * self.scale

    def _addresses(self, blocks, tokens):
        heads, sides = self._heads, self._sides
        axes = map(torch.arange, (tokens, LAYERS, sides, heads, SIZE))
        token, layer, side, head, dim = torch.meshgrid(*axes, indexing="ij")
        slot = torch.tensor(blocks)[token // self.block_size] * self.block_size
        slot += token % self.block_size
        count, at = self._tokens, slot % self._tokens
        if self.page is Page.TRANSPOSED_KEYS:
            inside = torch.where(side == 0, dim * count + at, at * SIZE + dim)
            inside += (head * 2 + side) * count * SIZE
        else:
            cell = at * heads + head if self.token_major else head * count + at
            inside = (cell * sides + side) * SIZE + dim
        return (layer * BLOCKS * self.parts + slot // count) * heads * count * sides * SIZE + inside
