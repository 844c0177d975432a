"""An exact record of the KV blocks that each worker holds, built from its own reports.

A block's key is a hash of its tokens, seeded with the key of the block before it, so one key names
a whole prefix. The engines' own hashes, which differ by engine and release, serve only as ids.

One table maps each key to a mask of its holders, so a search reads a prompt once however many
workers there are. A worker has a bit for each tier, which means "in this tier or a faster one".
Long jobs are generators, which yield wherever their caller may pause.
"""

from collections import OrderedDict
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from itertools import count

from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4
# What a token is worth on the accelerator, in host memory and in storage, since loading takes time.
TIER_WORTH = (1.0, 0.75, 0.25)
TIERS = len(TIER_WORTH)
BLOCKS_A_STEP = 256
WORKERS_A_STEP = 256
# A dict that grows is copied in one go, so big ones are kept in parts.
HOLDER_PARTS = 1024
BLOCKS_A_PART = 4096
REMEMBERED_REMOVALS = 4096
SLOW_TIERS_SHARE = 0.75  # Storage may report no removals, and would crowd the accelerator out.

# A worker's entry for a block is one integer: the key, and above it the copies in each tier.
KEY_BITS = 64
KEY_MASK = (1 << KEY_BITS) - 1
COUNT_BITS = 16
MAX_COPIES = (1 << COUNT_BITS) - 1
SHIFTS = tuple(KEY_BITS + tier * COUNT_BITS for tier in range(TIERS))


def root_key(adapter: str | None, salt: str | None) -> int:
    """Keeps apart prompts that have the same tokens and share no KV."""
    return xxh3_64_intdigest(ascii((adapter or None, salt or None)).encode())


class Holdings:
    """One worker's blocks."""

    def __init__(self, name: str, slot: int, holders: list[dict[int, int]], capacity: int) -> None:
        self.name = name
        self.slot = slot
        self.blocks = 0
        self.block_size = 0
        self.complete = True  # False once the worker may hold a block that is missing here.
        self.bits = ((1 << TIERS) - 1) << (slot * TIERS)
        self._tier_bits = [self.bits & (self.bits << tier) for tier in range(TIERS)]
        self._holders = holders
        self._capacity = capacity
        self._parts: list[dict[int, int]] = [{} for _ in range(capacity // BLOCKS_A_PART + 1)]
        # An engine may store a block's child, or its copy in a slower tier, after removing it.
        self._removed: OrderedDict[int, int] = OrderedDict()

    def store(
        self,
        ids: Sequence[int],
        parent: int | None,
        tokens: bytes,
        tier: int = 0,
        root: int = root_key(None, None),
        opaque: Collection[int] = (),
    ) -> None:
        """Add a copy of each of these consecutive blocks. No prompt matches an `opaque` one."""
        width = len(tokens) // len(ids)
        if tier == 0:  # An engine may also report the start of a block.
            self.block_size = max(self.block_size, width // TOKEN_BYTES)
        key = root if parent is None else self._key_of(parent)
        if tier and self.blocks >= self._capacity * SLOW_TIERS_SHARE:
            self.complete = False
            return
        parts, shift = self._parts, SHIFTS[tier]
        for index, block in enumerate(ids):
            part = parts[block % len(parts)]
            if (entry := part.get(block)) is not None:
                key = entry & KEY_MASK
            else:
                if key is None or not width:
                    key = self._removed.get(block)
                elif block in opaque:
                    key = block & KEY_MASK
                else:
                    key = xxh3_64_intdigest(tokens[index * width : (index + 1) * width], key)
                # At the limit the oldest must stay: they are the heads that all else hangs on.
                if key is None or self.blocks >= self._capacity:
                    self.complete = False
                    continue
                entry = key
                self.blocks += 1
            if (entry >> shift) & MAX_COPIES < MAX_COPIES:
                part[block] = entry + (1 << shift)
            holders, bits = self._holders[key % HOLDER_PARTS], self._tier_bits[tier]
            holders[key] = mask | bits if (mask := holders.get(key)) else bits

    def remove(self, ids: Iterable[int], tier: int = 0) -> None:
        """Drop one copy of each."""
        parts, shift, removed = self._parts, SHIFTS[tier], self._removed
        for block in ids:
            part = parts[block % len(parts)]
            entry = part.get(block, 0)
            if not (entry >> shift) & MAX_COPIES:
                continue
            entry -= 1 << shift
            if copies := entry >> KEY_BITS:
                part[block] = entry
                fastest = ((copies & -copies).bit_length() - 1) // COUNT_BITS
                self._set_bits(entry & KEY_MASK, self._tier_bits[fastest])
            else:
                del part[block]
                self.blocks -= 1
                self._set_bits(entry, 0)
                removed[block] = entry
                if len(removed) > REMEMBERED_REMOVALS:
                    removed.popitem(last=False)

    def clear(self) -> Iterator[None]:
        for part in self._parts:
            while part:
                self._set_bits(part.popitem()[1] & KEY_MASK, 0)
                self.blocks -= 1
                if self.blocks % BLOCKS_A_STEP == 0:
                    yield
            part.clear()  # Only this gives its memory back.
        self._removed.clear()
        self.block_size, self.complete = 0, True

    def _key_of(self, block: int) -> int | None:
        entry = self._parts[block % len(self._parts)].get(block)
        return self._removed.get(block) if entry is None else entry & KEY_MASK

    def _set_bits(self, key: int, bits: int) -> None:
        holders = self._holders[key % HOLDER_PARTS]
        if mask := (holders.get(key, 0) & ~self.bits) | bits:
            holders[key] = mask
        else:
            holders.pop(key, None)


class ExactIndex:
    def __init__(self) -> None:
        self._holders: list[dict[int, int]] = [{} for _ in range(HOLDER_PARTS)]
        self._slots: set[int] = set()

    def __len__(self) -> int:
        return sum(map(len, self._holders))

    def add_worker(self, name: str, capacity: int) -> Holdings:
        slot = next(slot for slot in count() if slot not in self._slots)
        self._slots.add(slot)
        return Holdings(name, slot, self._holders, capacity)

    def drop_worker(self, worker: Holdings) -> Generator[None, None, None]:
        yield from worker.clear()
        self._slots.remove(worker.slot)

    def search(
        self, tokens: bytes, root: int, workers: Iterable[Holdings]
    ) -> Generator[None, None, dict[str, int]]:
        """The worth, in tokens, of what each of these workers holds of a prompt.

        Finding nothing proves nothing of a worker that is not `complete`, so it is left out.
        """
        held: dict[str, int] = {}
        by_slot: dict[int, Holdings] = {}
        bits_by_size: dict[int, int] = {}
        for worker in workers:
            by_slot[worker.slot] = worker
            if worker.complete:
                held[worker.name] = 0
            if size := worker.block_size:
                bits_by_size[size] = bits_by_size.get(size, 0) | worker.bits
            if len(by_slot) % WORKERS_A_STEP == 0:
                yield
        for size, bits in bits_by_size.items():
            for blocks, ended in (yield from self._match(tokens, root, size, bits)):
                yield from _credit(held, by_slot, blocks * size, ended)
        return held

    def _match(
        self, tokens: bytes, key: int, block_size: int, bits: int
    ) -> Generator[None, None, list[tuple[int, int]]]:
        """Each number of blocks after which some bits stopped matching, with those bits."""
        holders, width = self._holders, block_size * TOKEN_BYTES
        blocks = max(len(tokens) - TOKEN_BYTES, 0) // width  # The last token is always computed.
        ends = []
        for first in range(0, blocks, BLOCKS_A_STEP):
            for start in range(first * width, min(first + BLOCKS_A_STEP, blocks) * width, width):
                key = xxh3_64_intdigest(tokens[start : start + width], key)
                if (left := bits & holders[key % HOLDER_PARTS].get(key, 0)) != bits:
                    if start:
                        ends.append((start // width, bits ^ left))
                    if not (bits := left):
                        return ends
            yield
        return [*ends, (blocks, bits)] if blocks else ends


def _credit(
    held: dict[str, int], by_slot: dict[int, Holdings], tokens: int, bits: int
) -> Iterator[None]:
    """A tier's bit adds what that tier is worth over the next, so a worker's bits sum up."""
    worth = [round(tokens * share) for share in (*TIER_WORTH, 0)]
    gains = [
        sum(worth[tier] - worth[tier + 1] for tier in range(TIERS) if own >> tier & 1)
        for own in range(1 << TIERS)
    ]
    for done in count(1):
        slot = (bits.bit_length() - 1) // TIERS
        own, name = bits >> (slot * TIERS), by_slot[slot].name
        held[name] = held.get(name, 0) + gains[own]
        bits ^= own << (slot * TIERS)
        if not bits:
            break
        if done % WORKERS_A_STEP == 0:
            yield
    yield
