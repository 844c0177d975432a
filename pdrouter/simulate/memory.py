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
        count, users, idle = 0, self._users, self._idle
        for block in blocks:
            if block not in idle and block not in users:
                break
            count += 1
        return count

    def acquire(self, shared: tuple[int, ...], private: int, spare: int) -> bool:
        """Pin cached blocks and take more tokens, unless fewer than `spare` would stay free."""
        free = self.capacity - self.used - private - spare
        if free < len(shared) * self.block_tokens:  # Only then does it matter which are in use.
            free -= sum(block in self._idle for block in shared) * self.block_tokens
            if free < 0:
                return False
        self._pin(shared)
        self.grow(private)
        return True

    def grow(self, tokens: int) -> None:
        self.used += tokens
        if idle := self._idle:
            excess = len(idle) - (self.capacity - self.used) // self.block_tokens
            while excess > 0 and idle:
                idle.popitem(False)
                excess -= 1

    def publish(self, blocks: tuple[int, ...]) -> None:
        """Private tokens have been computed, and become these blocks."""
        self.used -= len(blocks) * self.block_tokens
        self._pin(blocks)

    def release(self, shared: tuple[int, ...], private: int) -> None:
        users, idle = self._users, self._idle
        before = len(users)
        for block in reversed(shared):  # So a prefix is evicted from its end.
            if others := users.pop(block) - 1:
                users[block] = others
            else:
                idle[block] = None
        self.used -= private + (before - len(users)) * self.block_tokens

    def _pin(self, blocks: tuple[int, ...]) -> None:
        users, idle = self._users, self._idle
        before = len(users)
        for block in blocks:
            if block in users:
                users[block] += 1
            else:
                users[block] = 1
                if block in idle:
                    del idle[block]
        self.used += (len(users) - before) * self.block_tokens
