"""One step's chunks as a single row of tokens, with no padding, and where their KV lies."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy
import torch
from torch import Tensor

from pdrouter.worker.engine.scheduler import Chunk
from pdrouter.worker.torch_runner.pool import PagedPool

MAX_GROUP_TOKENS = 4096  # Keeps a group's decoded KV in the CPU's cache.
MAX_PADDING = 64


@dataclass
class Group:
    """Chunks that attend in one call: a prefill chunk, or single tokens of like context length.

    A chunk's context starts where its first token's window does. The pool may hold nothing before.
    """

    tokens: slice  # Its part of the packed row.
    rows: Tensor  # [sides, batch, KV heads, context]
    places: Tensor  # [batch, queries]: where each query is in its context.
    ragged: bool
    window: int | None  # None if no context is longer.
    _mask: Tensor | None = None

    def mask(self, dtype: torch.dtype) -> Tensor | None:
        """To add to the scores, as [batch, 1, queries, context]. None if nothing is hidden."""
        if self._mask is None and (self.ragged or self.places.shape[1] > 1):
            keys = torch.arange(self.rows.shape[-1], device=self.rows.device)
            distance = self.places[:, None, :, None] - keys
            hidden = (distance < 0) | (distance >= self.window) if self.window else distance < 0
            self._mask = torch.where(hidden, -torch.inf, 0).to(dtype)
        return self._mask


class Batch:
    def __init__(self, chunks: list[Chunk], device: torch.device) -> None:
        self._members = list(_grouped(chunks))
        tokens: list[int] = []
        positions: list[int] = []
        row_of = {}
        for chunk in chain.from_iterable(self._members):
            tokens += chunk.sequence.tokens[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            row_of[chunk.sequence] = len(tokens) - 1
        self.tokens = torch.tensor([tokens], device=device)
        self.positions = torch.tensor([positions], device=device)
        sampling = [row_of[chunk.sequence] for chunk in chunks if chunk.samples]
        self.sampling_rows = torch.tensor(sampling, dtype=torch.int64, device=device)

    def locate(self, pool: PagedPool) -> tuple[Tensor, list[Group]]:
        """The rows of this pool that the step writes, and the groups that read it."""
        window, written, groups, packed = pool.format.window, [], [], 0
        for members in self._members:
            firsts = [max(chunk.start + 1 - window, 0) if window else 0 for chunk in members]
            lengths = [chunk.end - first for chunk, first in zip(members, firsts, strict=True)]
            context, size = max(lengths), members[0].end - members[0].start
            slots = numpy.empty((len(members), context), numpy.int64)
            for own, chunk, length in zip(slots, members, lengths, strict=True):
                own[:length] = pool.slots(chunk.blocks, chunk.end - length, chunk.end)
                own[length:] = own[0]  # Masked padding, but it must not hold a NaN.
                written.append(own[length - size : length])
            tokens = slice(packed, packed := packed + len(members) * size)
            places = torch.tensor(lengths)[:, None] + torch.arange(-size, 0)
            groups.append(
                Group(
                    tokens,
                    pool.rows(slots),
                    places.to(self.tokens.device),
                    ragged=min(lengths) != context,
                    window=window if window and window < context else None,
                )
            )
        return pool.rows(numpy.concatenate(written)[None]), groups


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
