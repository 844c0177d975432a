"""Which KV blocks are in use, free or cached. Blocks are numbers here; a runner owns the memory.

A block enters the prefix cache only once it is full and final, and nothing writes to it after.
A partial block lacks the KV of the sliding-window layers, since a handoff sends only their window.
"""

import heapq
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b


def chain_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names `tokens` and all before them. Cryptographic, as a collision would share wrong KV."""
    return blake2b(parent + array("Q", tokens).tobytes(), digest_size=16).digest()


def root_hash(salt: str) -> bytes:
    return blake2b(salt.encode(), digest_size=16, person=b"salt").digest()


class BlockAllocator:
    def __init__(self, total: int, on_evict: Callable[[bytes], None] | None = None) -> None:
        self.total = total
        self.partial: set[int] = set()
        self._on_evict = on_evict
        self._users: dict[int, int] = {}
        self._empty = list(range(total))  # A heap: low numbers first keeps neighbours together.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def used(self) -> int:
        return len(self._users)

    def cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for digest in hashes:
            if (block := self._block_by_hash.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, shared: Sequence[int], fresh: int, spare: int = 0) -> list[int] | None:
        """`shared` then `fresh` new blocks, or None unless `spare` more would stay available."""
        revived = sum(block in self._evictable for block in shared)
        if revived + fresh + spare > self.available:
            return None
        for block in shared:
            self._evictable.pop(block, None)
        blocks = [*shared, *sorted(self._take() for _ in range(fresh))]
        self.partial.difference_update(blocks[len(shared) :])
        for block in blocks:
            self._users[block] = self._users.get(block, 0) + 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first, so a prefix is evicted from its end and the rest stays usable.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                heapq.heappush(self._empty, block)

    def publish(self, block: int, digest: bytes) -> bool:
        """False if the cache had this content already. A complete block replaces a partial one."""
        old = self._block_by_hash.get(digest)
        if old is not None:
            if old not in self.partial or block in self.partial:
                return False
            del self._hash_by_block[old]
            if old in self._evictable:
                del self._evictable[old]
                heapq.heappush(self._empty, old)
        self._block_by_hash[digest] = block
        self._hash_by_block[block] = digest
        return old is None

    def _take(self) -> int:
        if self._empty:
            return heapq.heappop(self._empty)
        block, _ = self._evictable.popitem(last=False)
        digest = self._hash_by_block.pop(block)
        del self._block_by_hash[digest]
        if self._on_evict:
            self._on_evict(digest)
        return block
