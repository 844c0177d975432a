"""One step's chunks as a single row of tokens, with no padding, and where their KV lies."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy
import torch
from torch import Tensor

from pdrouter.worker.engine.scheduler import Chunk
from pdrouter.worker.torch_runner.pool import PagedPool

MAX_GROUP_TOKENS = 4096  # Keeps a group's decoded KV in the CPU's cache.
MAX_PADDING = 64


@dataclass
class Group:
    """Chunks that attend in one call: a prefill chunk, or single tokens of like context length."""

    tokens: slice  # Its part of the packed row.
    rows: Tensor  # [2, batch, KV heads, context]
    positions: Tensor  # [batch, queries]
    ragged: bool
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor | None:
        """To add to the scores, as [batch, 1, queries, context]. None if nothing is hidden."""
        context = self.rows.shape[-1]
        if window is not None and window >= context:
            window = None
        if window is None and not self.ragged and self.positions.shape[1] == 1:
            return None
        if window not in self._masks:
            keys = torch.arange(context, device=self.rows.device)
            distance = self.positions[:, None, :, None] - keys
            hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
            self._masks[window] = torch.where(hidden, -torch.inf, 0).to(dtype)
        return self._masks[window]


class Batch:
    def __init__(self, chunks: list[Chunk], pool: PagedPool) -> None:
        device = pool.memory.device
        tokens: list[int] = []
        positions: list[int] = []
        written = []
        row_of = {}
        self.groups = []
        for members in _grouped(chunks):
            first, context = len(tokens), members[-1].end
            slots = numpy.empty((len(members), context), numpy.int64)
            for own, chunk in zip(slots, members, strict=True):
                own[: chunk.end] = pool.slots(chunk.blocks, chunk.end)
                own[chunk.end :] = own[0]  # Masked padding, but it must not hold a NaN.
                written.append(own[chunk.start : chunk.end])
                tokens += chunk.sequence.tokens[chunk.start : chunk.end]
                positions += range(chunk.start, chunk.end)
                row_of[chunk.sequence] = len(tokens) - 1
            queries = torch.tensor(positions[first:], device=device).view(len(members), -1)
            ragged = members[0].end != context
            self.groups.append(Group(slice(first, len(tokens)), pool.rows(slots), queries, ragged))
        self.tokens = torch.tensor([tokens], device=device)
        self.positions = torch.tensor([positions], device=device)
        self.written_rows = pool.rows(numpy.concatenate(written)[None])
        sampling = [row_of[chunk.sequence] for chunk in chunks if chunk.samples]
        self.sampling_rows = torch.tensor(sampling, dtype=torch.int64, device=device)


def _grouped(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    members: list[Chunk] = []
    for chunk in sorted(chunks, key=lambda chunk: chunk.end):
        if chunk.end - chunk.start > 1:
            yield [chunk]
            continue
        if members and (
            chunk.end > members[0].end + MAX_PADDING
            or chunk.end * (len(members) + 1) > MAX_GROUP_TOKENS
        ):
            yield members
            members = []
        members.append(chunk)
    if members:
        yield members
