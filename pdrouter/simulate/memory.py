"""A simulated worker's KV memory. Shared prefixes are counted in blocks, and the rest in tokens."""

from collections import OrderedDict


class Memory:
    def __init__(self, capacity: int, block_tokens: int) -> None:
        self.capacity = capacity
        self.block_tokens = block_tokens
        self.used = 0  # By sequences. What is only cached can be evicted, so it counts as free.
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    def cached_blocks(self, blocks: tuple[int, ...]) -> int:
        count = 0
        for block in blocks:
            if block not in self._users and block not in self._idle:
                break
            count += 1
        return count

    def acquire(self, shared: tuple[int, ...], private: int, spare: int) -> bool:
        """Pin cached blocks and take more tokens, unless fewer than `spare` would stay free."""
        needed = private
        for block in shared:
            if block in self._idle:
                needed += self.block_tokens
        if self.used + needed + spare > self.capacity:
            return False
        self._pin(shared)
        self.grow(private)
        return True

    def grow(self, tokens: int) -> None:
        self.used += tokens
        while self._idle and self.used + len(self._idle) * self.block_tokens > self.capacity:
            self._idle.popitem(last=False)

    def publish(self, blocks: tuple[int, ...]) -> None:
        """Private tokens have been computed, and become these blocks."""
        self.used -= len(blocks) * self.block_tokens
        self._pin(blocks)

    def release(self, shared: tuple[int, ...], private: int) -> None:
        self.used -= private
        users = self._users
        for block in reversed(shared):  # So a prefix is evicted from its end.
            if users[block] > 1:
                users[block] -= 1
            else:
                del users[block]
                self._idle[block] = None
                self.used -= self.block_tokens

    def _pin(self, blocks: tuple[int, ...]) -> None:
        users = self._users
        for block in blocks:
            if block in users:
                users[block] += 1
            else:
                users[block] = 1
                self._idle.pop(block, None)
                self.used += self.block_tokens
