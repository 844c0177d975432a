"""A simulated worker's KV memory. Shared prefixes are counted in blocks, and the rest in tokens.

Prefixes form a radix tree, so a prompt costs a step for each fork, and not for each block.
"""

from collections import OrderedDict

Blocks = tuple[int, ...]


class Span:
    """Blocks that follow one another and have the same users."""

    __slots__ = ("blocks", "children", "parent", "users")

    def __init__(self, parent: "Span | None", blocks: Blocks, users: int) -> None:
        self.parent = parent or self
        self.blocks = blocks
        self.users = users
        self.children: dict[int, Span] = {}  # By their first block.
        if parent:
            parent.children[blocks[0]] = self

    def matched(self, blocks: Blocks, start: int) -> int:
        """How many of its blocks are also those from `start` on. The first is."""
        own = self.blocks
        low, high = 1, min(len(own), len(blocks) - start)
        if own[high - 1] == blocks[start + high - 1]:  # Equal ids mean equal text up to there.
            return high
        while low < high - 1:
            middle = (low + high) // 2
            if own[middle - 1] == blocks[start + middle - 1]:
                low = middle
            else:
                high = middle
        return low

    def split(self, count: int) -> "Span":
        """Its first blocks become its parent, which is returned."""
        head = Span(self.parent, self.blocks[:count], self.users)
        self.parent, self.blocks = head, self.blocks[count:]
        head.children[self.blocks[0]] = self
        return head


class Memory:
    """A sequence pins a path from the root, and keeps the span at its end."""

    def __init__(self, capacity: int, block_tokens: int) -> None:
        self.capacity = capacity
        self.block_tokens = block_tokens
        self.used = 0  # By sequences. What is only cached can be evicted, so it counts as free.
        self.root = Span(None, (), 0)
        self._idle: OrderedDict[Span, None] = OrderedDict()  # Least recently used first.
        self._idle_tokens = 0

    def cached_blocks(self, blocks: Blocks) -> int:
        return self._find(blocks)[0]

    def acquire(self, shared: Blocks, private: int, spare: int) -> Span | None:
        """Pin cached blocks and take more tokens, unless fewer than `spare` would stay free."""
        free = self.capacity - self.used - private - spare
        size = self.block_tokens
        if free < len(shared) * size and free < self._find(shared)[1] * size:
            return None
        end = self._pin(self.root, shared)
        self.grow(private)
        return end

    def grow(self, tokens: int) -> None:
        self.used += tokens
        while self._idle_tokens and (excess := self.used + self._idle_tokens - self.capacity) > 0:
            span = next(iter(self._idle))  # It has no children, since they are released first.
            kept = max(0, len(span.blocks) + -excess // self.block_tokens)
            self._idle_tokens -= (len(span.blocks) - kept) * self.block_tokens
            if kept:
                span.blocks = span.blocks[:kept]
            else:
                del self._idle[span], span.parent.children[span.blocks[0]]

    def publish(self, end: Span, blocks: Blocks) -> Span:
        """Private tokens have been computed, and become these blocks after `end`."""
        self.used -= len(blocks) * self.block_tokens
        return self._pin(end, blocks)

    def release(self, end: Span, private: int) -> None:
        self.used -= private
        while end is not self.root:  # From its end, so that a prefix is evicted from there.
            end.users -= 1
            if not end.users:
                self._idle[end] = None
                self._count_as_used(-len(end.blocks))
            end = end.parent

    def _find(self, blocks: Blocks) -> tuple[int, int]:
        """How many leading blocks are here, and how many of those nobody uses."""
        span, found, idle = self.root, 0, 0
        while found < len(blocks) and (child := span.children.get(blocks[found])):
            span, count = child, child.matched(blocks, found)
            found += count
            idle += 0 if span.users else count
            if count < len(span.blocks):
                break
        return found, idle

    def _pin(self, span: Span, blocks: Blocks) -> Span:
        done = 0
        while done < len(blocks) and (child := span.children.get(blocks[done])):
            count = child.matched(blocks, done)
            span = child if count == len(child.blocks) else child.split(count)
            if not span.users:
                self._idle.pop(span, None)
                self._count_as_used(count)
            span.users += 1
            done += count
        if rest := blocks[done:]:
            self.used += len(rest) * self.block_tokens
            if span.users != 1 or span.children:
                return Span(span, rest, 1)
            span.blocks += rest
        return span

    def _count_as_used(self, blocks: int) -> None:
        self.used += blocks * self.block_tokens
        self._idle_tokens -= blocks * self.block_tokens
