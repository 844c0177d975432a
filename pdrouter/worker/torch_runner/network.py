"""A transformers model whose attention calls come to us, and what its layers ask of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from kvtransfer.format import KvDtype, KvFormat, KvLayout
from pdrouter.worker.engine.scheduler import Chunk
from pdrouter.worker.torch_runner import latent
from pdrouter.worker.torch_runner.attention import PagedAttention
from pdrouter.worker.torch_runner.batch import Batch
from pdrouter.worker.torch_runner.pool import KvCache

Attend = Callable[[Tensor, Sequence[Tensor], dict[str, Any]], Tensor]


class Unsupported(Exception):
    """Why this architecture cannot run over the paged pool."""


@dataclass(frozen=True)
class Geometry:
    kv_heads: int
    head_size: int
    latent: bool
    windows: tuple[int | None, ...]  # One for each layer.

    def formats(
        self, model: str, block_size: int, layout: KvLayout, dtype: KvDtype
    ) -> list[KvFormat]:
        """A cache group for the layers of each window, in the order of their first."""
        shape = self.kv_heads, self.head_size, block_size, layout, dtype
        return [
            KvFormat(model, layers, *shape, window=window, latent=self.latent)
            for window, layers in Counter(self.windows).items()
        ]


class Network:
    def __init__(self, model: Any) -> None:
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.config = model.config
        self.stopping = Event()
        self._model = model
        self._attend: Attend
        self._latents = latent.take_over(model)
        name = f"pdrouter_{id(self):x}"
        AttentionInterface.register(name, self._on_attention)
        model.config._attn_implementation = name
        self.geometry = self._survey()

    def step(self, chunks: list[Chunk], cache: KvCache) -> Tensor:
        """Writes the chunks' KV. Returns logits for those that sample."""
        batch = Batch(chunks, self.device)
        self._attend = PagedAttention(cache, batch, self.stopping)
        return self._forward(batch.tokens, batch.positions, batch.sampling_rows)

    def _forward(self, tokens: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        output = self._model(
            input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=rows
        )
        logits: Tensor = output.logits[0]
        return logits if len(logits) == len(rows) else logits[rows]

    def _on_attention(
        self,
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        if attention_mask is not None:
            raise Unsupported("it builds attention masks of its own")
        if mla := self._latents.get(module):
            return mla.output(self._attend(mla.query(query), (key,), options)), None
        return self._attend(query, (key, value), options), None

    def _survey(self) -> Geometry:
        """Runs one token, since configurations have no common names for these facts."""
        shapes, windows = set[tuple[int, int, bool]](), list[int | None]()

        def record(query: Tensor, sides: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
            shapes.update((side.shape[1], side.shape[3], len(sides) == 1) for side in sides)
            windows.append(options.get("sliding_window") or self._masked_window(len(windows)))
            value = sides[-1]
            return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2)

        self._attend = record
        zero = torch.zeros((1, 1), dtype=torch.int64, device=self.device)
        self._forward(zero, zero, zero[0])
        if not windows:
            raise Unsupported("it does not use transformers' attention interface")
        if len(shapes) > 1:
            raise Unsupported("its keys and values do not all have one shape")
        ((kv_heads, head_size, is_latent),) = shapes
        return Geometry(kv_heads, head_size, is_latent, tuple(windows))

    def _masked_window(self, layer: int) -> int | None:
        """The window of a model that states it only through its masks, which we do not get."""
        config = self.config
        kinds = getattr(config, "layer_types", None)
        declared = hasattr(type(config), "sliding_window")  # Not a stray key in config.json.
        if not declared or (kinds and kinds[layer % len(kinds)] != "sliding_attention"):
            return None
        return config.sliding_window or None
