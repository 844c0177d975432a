"""Copies blocks between vLLM's cache, a tensor for each layer, and one block-major wire pool."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from kvtransfer.convert import convert_values
from kvtransfer.convert.torch_arrays import CODES, TorchArrays
from kvtransfer.format import KvDtype, KvFormat
from kvtransfer.vllm.groups import Group, Layer
from kvtransfer.vllm.metadata import Tables
from kvtransfer.vllm.support import Page, refusal

# Bounds the temporaries of a copy, however long the prompt is.
_COPY_TOKENS = 8192
_NULL_BLOCK = 0  # It stands in a table for each block that vLLM has dropped.


def wire_format(cache: KvFormat, dtype: KvDtype | None, scale: float) -> KvFormat:
    if dtype is None or dtype is cache.dtype:
        if scale != 1:
            raise ValueError("wire_scale needs a wire_dtype that is narrower than the cache's")
        return cache
    if dtype.itemsize >= cache.dtype.itemsize:
        raise ValueError(
            f"wire_dtype {dtype} is no narrower than this cache's {cache.dtype}. "
            "Leave it out: the reader converts"
        )
    return replace(cache, dtype=dtype, scales=(scale,) * (cache.sides * cache.layers))


class WirePool:
    """One buffer, with room for `tokens` of each group."""

    def __init__(
        self,
        groups: Sequence[Group],
        wire_dtype: KvDtype | None,
        wire_scale: float,
        tokens: int,
        device: torch.device,
    ) -> None:
        formats = [wire_format(group.format, wire_dtype, wire_scale) for group in groups]
        sizes = [wire.blocks_for(tokens) * wire.block_bytes for wire in formats]
        # The agent's threads write to it, and they are not in inference mode.
        with torch.inference_mode(False):
            try:
                self.tensor = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
            except RuntimeError as error:
                raise MemoryError(
                    f"no room on {device} for a wire pool of {sum(sizes) >> 20} MiB. Lower "
                    '--gpu-memory-utilization or wire_pool_tokens, or set kv_buffer_device "cpu"'
                ) from error
            self.parts = list(map(PoolPart, groups, formats, torch.split(self.tensor, sizes)))


class PoolPart:
    """One group's blocks. A place is an index into a request's block tables."""

    def __init__(self, group: Group, wire: KvFormat, memory: torch.Tensor) -> None:
        self.format = wire
        self.tensor = memory.view(CODES[wire.dtype.itemsize]).view(-1, *wire.block_shape)
        self.tables = {layer.table for layer in group.layers}
        self._drops_blocks, self._chunk = group.drops_blocks, group.chunk
        self._cache_dtype = group.format.dtype
        self._cache_device = group.layers[0].tensor.device
        self._scale = 1.0 if wire == group.format else wire.scales[0]
        self._sides = [
            (layer.table, side, self.tensor[:, :, number, index])
            for number, layer in enumerate(group.layers)
            for index, side in enumerate(_sides_of(layer, group.format))
        ]

    def places(self, num_tokens: int, skip_tokens: int = 0) -> range:
        needed = self.format.needed_blocks(num_tokens, skip_tokens)
        first = needed.start if self._drops_blocks else skip_tokens // self.format.block_size
        return range(first, needed.stop)

    def first_whole_block(self, num_tokens: int, first_token: int) -> int:
        """Of those that were pulled. A sender may have dropped any block before the last chunk."""
        chunk_start = num_tokens - num_tokens % self._chunk if self._chunk else 0
        return self.format.blocks_for(max(first_token, chunk_start))

    @torch.inference_mode()
    def fill(self, slots: Sequence[int], tables: Tables, num_tokens: int) -> int:
        """Copies a prompt from the cache to `slots`. Returns how many values it clipped."""
        saturated, size = 0, self.format.block_size
        for first, ours, theirs in self._pieces(slots, tables, self.places(num_tokens)):
            for table, cached, wire in self._sides:
                codes = cached[theirs[table]].flatten(0, 2)
                codes[num_tokens - first * size :] = 0  # What lies there is another request's.
                if self._cache_dtype is not self.format.dtype:
                    codes, clipped = convert_values(
                        codes, self._cache_dtype, self.format.dtype, target_scale=self._scale
                    )
                    saturated += clipped
                codes = torch.unflatten(codes.view(wire.dtype), 0, (-1, size)).transpose(1, 2)
                wire[ours] = codes.to(wire.device)
        self._wait()
        return saturated

    @torch.inference_mode()
    def drain(self, slots: Sequence[int], tables: Tables, places: range) -> None:
        """Copies `slots` to the cache."""
        dropped = tables[min(self.tables)][places.start : places.stop].count(_NULL_BLOCK)
        for _, ours, theirs in self._pieces(slots[dropped:], tables, places[dropped:]):
            for table, cached, wire in self._sides:
                codes = wire[ours].to(self._cache_device)
                if self._cache_dtype is not self.format.dtype:
                    codes, _ = convert_values(
                        codes, self.format.dtype, self._cache_dtype, source_scale=self._scale
                    )
                codes = codes.view(cached.dtype).transpose(1, 2)
                cached[theirs[table]] = torch.unflatten(codes, 1, cached.shape[1:3])
        self._wait()

    def _pieces(
        self, slots: Sequence[int], tables: Tables, places: range
    ) -> Iterator[tuple[int, torch.Tensor, dict[int, torch.Tensor]]]:
        """Each piece's first place, its slots, and its blocks by table."""
        step = self.format.blocks_for(_COPY_TOKENS)
        for at in range(0, len(places), step):
            piece = places[at : at + step]
            blocks = {table: tables[table][piece.start : piece.stop] for table in self.tables}
            yield (
                piece.start,
                torch.tensor(slots[at : at + step], device=self.tensor.device),
                {key: torch.tensor(ids, device=self._cache_device) for key, ids in blocks.items()},
            )

    def _wait(self) -> None:
        """Transports read and write the pool outside the device's streams."""
        TorchArrays(self._cache_device).wait()


def _sides_of(layer: Layer, cache: KvFormat) -> list[torch.Tensor]:
    """Views of K and V, or of the latent, as (block, part, token, head, dimension).

    A kernel may cut a block in parts.
    """
    tensor, size = layer.tensor, cache.head_size
    if (
        tensor.ndim != 4
        or (tensor.shape[1], tensor.shape[3]) != (len(cache.heads), cache.sides * size)
        or cache.block_size % tensor.shape[2]
        or tensor.itemsize != cache.dtype.itemsize
    ):
        raise refusal(f"a layer of {tensor.dtype} with the shape {tuple(tensor.shape)}")
    codes = tensor.view(CODES[tensor.itemsize])
    count, heads, tokens, _ = codes.shape
    if layer.page is Page.TRANSPOSED_KEYS:
        keys = codes.view(count, heads, 2, size, tokens)[:, :, 0].transpose(2, 3)
        sides = [keys, codes.view(count, heads, 2, tokens, size)[:, :, 1]]
    else:
        sides = list(torch.split(codes, size, dim=3))
    parts = cache.block_size // tokens
    return [side.transpose(1, 2).view(-1, parts, tokens, heads, size) for side in sides]
