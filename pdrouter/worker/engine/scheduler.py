"""Continuous batching with chunked prefill. No tensors, no I/O and no clock.

The driver calls `plan`, runs the chunks, reports them with `computed`, and appends each sampled
token to its sequence. Anything but `plan` may be called while a step runs: only `plan` hands out
blocks, so a block that is freed during a step gets no second writer.

A sequence's last token is always a chunk of its own, and only such a chunk samples. A worker that
received a prompt's KV therefore does the same arithmetic as one that computed it.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import Protocol

from pdrouter.worker.engine.blocks import BlockAllocator, chain_hash, root_hash
from pdrouter.worker.engine.sampling import Sampling
from pdrouter.worker.engine.tokens import SharedTokens

# Even a cached prompt is walked block by block when it is admitted. So that a step stays short,
# it admits no more once it has taken in this many tokens.
ADMISSION_TOKENS = 1 << 17


class Phase(Enum):
    WAITING = auto()
    RECEIVING = auto()  # Has blocks, which a transfer is filling.
    RUNNING = auto()
    HELD = auto()  # Finished; keeps its prompt's blocks for another worker to read.
    DONE = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int] | SharedTokens
    sampling: Sampling = field(default_factory=Sampling)
    salt: str = ""
    expects_kv: bool = False
    request_id: str = ""
    prompt_length: int = field(init=False)
    phase: Phase = Phase.WAITING
    computed: int = 0  # Leading tokens whose KV is in `blocks`.
    cached_tokens: int | None = None  # Found in the prefix cache when first admitted.
    blocks: list[int] = field(default_factory=list)
    window_blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length


@dataclass(slots=True)
class Chunk:
    """Compute the KV of `sequence.tokens[start:end]`."""

    sequence: Sequence
    start: int
    end: int
    blocks: list[int]  # Stays valid if the sequence is finished while the step runs.
    samples: bool


@dataclass(slots=True)
class SchedulerOutput:
    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)  # Those RECEIVING need a transfer.


@dataclass(slots=True)
class Totals:
    """Prompt tokens by where their KV came from, and preemptions."""

    queried: int = 0
    cache_hits: int = 0
    received: int = 0
    computed: int = 0
    preemptions: int = 0


class CacheWatcher(Protocol):
    def stored(self, sequence: Sequence, index: int) -> None:
        """This block of the sequence has entered the prefix cache."""

    def evicted(self, digest: bytes) -> None: ...


class Scheduler:
    def __init__(
        self,
        blocks: int,
        block_size: int,
        max_running: int,
        prefill_budget: int,
        watcher: CacheWatcher | None = None,
        window_tokens: Callable[[int], int] | None = None,
        windows: Collection[int] = (),
    ) -> None:
        """`windows` are the sizes of the model's sliding windows.

        An emulated model has none. It states the room that they would take: `window_tokens` is
        what a sequence of some length holds besides its own tokens.
        """
        self.allocator = BlockAllocator(blocks, watcher.evicted if watcher else None)
        self._watcher = watcher
        self._window_tokens = window_tokens
        self._windows = windows
        self.block_size = block_size
        self.totals = Totals()
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.receiving: set[Sequence] = set()
        self.running: dict[Sequence, None] = {}  # Oldest first. The first are the batch.
        self._max_running = max_running
        self._prefill_budget = prefill_budget

    @property
    def batched(self) -> int:
        """Transfers take no place in the batch, so more may have ended than it has room for."""
        return min(len(self.running), self._max_running)

    @property
    def queued(self) -> int:
        return len(self.waiting) + len(self.receiving) + len(self.running) - self.batched

    def add(self, sequence: Sequence) -> None:
        """The caller ends every sequence before it outgrows the whole pool."""
        self.waiting[sequence] = None

    def plan(self) -> SchedulerOutput:
        plan = SchedulerOutput()
        self._grow_running()
        budget = self._prefill_budget
        for sequence in islice(self.running, self._max_running):
            budget -= self._add_chunk(plan, sequence, budget)
        self._admit_waiting(plan, budget)
        return plan

    def computed(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            sequence = chunk.sequence
            if chunk.start < sequence.prompt_length:
                self.totals.computed += min(chunk.end, sequence.prompt_length) - chunk.start
            if sequence.phase is Phase.RUNNING:
                self._advance(sequence, chunk.end)

    def received(self, sequence: Sequence) -> None:
        """The transfer filled the blocks. The last token is computed again, to sample from it."""
        self.totals.received += sequence.prompt_length - 1 - sequence.computed
        if self._windows:
            unsent = self._blocks_for(max(sequence.prompt_length - min(self._windows), 0))
            first = sequence.computed // self.block_size
            self.allocator.partial.update(sequence.blocks[first:unsent])
        self._advance(sequence, sequence.prompt_length - 1)
        sequence.expects_kv = False
        self.receiving.remove(sequence)
        self._run(sequence)

    def compute_locally(self, sequence: Sequence) -> None:
        """No KV will arrive for this waiting or receiving sequence."""
        sequence.expects_kv = False
        if sequence.phase is Phase.RECEIVING:
            self.receiving.remove(sequence)
            shared = sequence.blocks[: sequence.computed // self.block_size]
            if self._usable(sequence, shared) == shared:
                self._run(sequence)
            else:
                self._wait_again(sequence)

    def hold(self, sequence: Sequence) -> None:
        """Stop a running sequence, keeping its prompt's blocks until `finish`."""
        del self.running[sequence]
        kept = self._blocks_for(sequence.prompt_length)
        self.allocator.release(sequence.blocks[kept:])
        sequence.blocks = sequence.blocks[:kept]
        sequence.phase = Phase.HELD

    def finish(self, sequence: Sequence) -> None:
        """Free a sequence in any phase. If it is receiving, its transfer must have stopped."""
        self.waiting.pop(sequence, None)
        self.receiving.discard(sequence)
        self.running.pop(sequence, None)
        self._drop_blocks(sequence)
        sequence.phase = Phase.DONE

    def _grow_running(self) -> None:
        for sequence in list(self.running):
            while (
                sequence.phase is Phase.RUNNING
                and len(sequence.tokens) > len(sequence.blocks) * self.block_size
            ):
                if block := self.allocator.acquire((), 1):
                    sequence.blocks += block
                else:
                    self._preempt_newest()

    def _preempt_newest(self) -> None:
        sequence, _ = self.running.popitem()
        self._wait_again(sequence)
        self.totals.preemptions += 1

    def _wait_again(self, sequence: Sequence) -> None:
        self._drop_blocks(sequence)
        sequence.phase = Phase.WAITING
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _admit_waiting(self, plan: SchedulerOutput, budget: int) -> None:
        room = ADMISSION_TOKENS
        while self.waiting and len(self.running) < self._max_running:
            sequence = next(iter(self.waiting))
            if room <= 0 or not (budget or sequence.expects_kv) or not self._reserve(sequence):
                return
            room -= len(sequence.tokens)
            del self.waiting[sequence]
            plan.admitted.append(sequence)
            if sequence.expects_kv:
                sequence.phase = Phase.RECEIVING
                self.receiving.add(sequence)
            else:
                self._run(sequence)
                budget -= self._add_chunk(plan, sequence, budget)

    def _reserve(self, sequence: Sequence) -> bool:
        length = len(sequence.tokens)
        # The last token is always computed, so its block must not be a shared one.
        hashes = self._hashes(sequence, 0, (length - 1) // self.block_size)
        shared = self._usable(sequence, self.allocator.cached_prefix(hashes))
        # A spare block for each of the others, or the newcomer is preempted as soon as they grow.
        spare = len(self.running) + len(self.receiving)
        own = self._blocks_for(length)
        fresh = own - len(shared) + self._window_blocks(sequence)
        blocks = self.allocator.acquire(shared, fresh, spare)
        if blocks is None:
            return False
        sequence.blocks, sequence.window_blocks = blocks[:own], blocks[own:]
        sequence.computed = len(shared) * self.block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.totals.queried += length
            self.totals.cache_hits += sequence.computed
        return True

    def _usable(self, sequence: Sequence, cached: list[int]) -> list[int]:
        """The most of these blocks with no partial one in the window of the next token computed."""
        if not self._windows:
            return cached
        window, usable, complete_from = max(self._windows), 0, 0
        for count, block in enumerate(cached, 1):
            end = count * self.block_size
            if block in self.allocator.partial:
                complete_from = end
            resumes_at = sequence.prompt_length - 1 if sequence.expects_kv else end
            if complete_from <= max(resumes_at + 1 - window, 0):
                usable = count
        return cached[:usable]

    def _window_blocks(self, sequence: Sequence) -> int:
        if self._window_tokens is None:
            return 0
        pool_tokens = self.allocator.total * self.block_size
        longest = sequence.prompt_length + (sequence.sampling.max_tokens or pool_tokens)
        return self._window_tokens(longest) // self.block_size

    def _run(self, sequence: Sequence) -> None:
        sequence.phase = Phase.RUNNING
        self.running[sequence] = None

    @staticmethod
    def _add_chunk(plan: SchedulerOutput, sequence: Sequence, budget: int) -> int:
        """Returns how much of the prefill budget the chunk takes."""
        start, last = sequence.computed, len(sequence.tokens) - 1
        if start == last:
            plan.chunks.append(Chunk(sequence, start, last + 1, sequence.blocks, samples=True))
            return 0
        size = min(last - start, budget)
        if size:
            plan.chunks.append(Chunk(sequence, start, start + size, sequence.blocks, samples=False))
        return size

    def _advance(self, sequence: Sequence, computed: int) -> None:
        first, end = sequence.computed // self.block_size, computed // self.block_size
        sequence.computed = computed
        if first < end:
            for index, digest in enumerate(self._hashes(sequence, first, end), first):
                if self.allocator.publish(sequence.blocks[index], digest) and self._watcher:
                    self._watcher.stored(sequence, index)

    def _hashes(self, sequence: Sequence, first: int, end: int) -> Iterator[bytes]:
        hashes, size = sequence.hashes, self.block_size
        for index in range(first, end):
            while (known := len(hashes)) <= index:
                parent = hashes[-1] if hashes else root_hash(sequence.salt)
                hashes.append(
                    chain_hash(parent, sequence.tokens[known * size : (known + 1) * size])
                )
            yield hashes[index]

    def _drop_blocks(self, sequence: Sequence) -> None:
        self.allocator.release(sequence.blocks + sequence.window_blocks)
        sequence.blocks, sequence.window_blocks = [], []
        sequence.computed = 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
