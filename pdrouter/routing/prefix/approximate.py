"""An approximate record of the prompt prefixes that a worker holds. It needs no tokenizer."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate

import xxhash

BYTES_PER_TOKEN = 4
MIN_STEP_BYTES = 256
GROWTH = 2
USUAL_STEP_BYTES = 2048
MAX_HASHES = 256
CAPACITY_HASHES = 32_768
NO_LIMIT = 1 << 60

# A prefix's hash, and its estimated length in tokens.
PrefixHash = tuple[int, int]
NO_PREFIX: PrefixHash = (0, 0)


def hash_prefixes(scope: bytes, pieces: Sequence[bytes | memoryview]) -> tuple[PrefixHash, ...]:
    """Hash a prompt at the end of each piece (a message), and at widening steps inside it.

    The steps grow with the prefix, so a prompt costs few hashes. A match is short by a third at
    most, and by about 512 tokens at most in the first 64,000. `scope` keeps apart prompts that
    share no KV, such as two adapters'.
    """
    cuts: list[int] = []
    at = 0
    for end in accumulate(map(len, pieces)):
        while at < end:
            step = at // GROWTH
            if step > USUAL_STEP_BYTES:
                step = 2 * at // MAX_HASHES
                step = step if step > USUAL_STEP_BYTES else USUAL_STEP_BYTES
            at += step if step > MIN_STEP_BYTES else MIN_STEP_BYTES
            cuts.append(at if at < end else end)
        at = end
    # The start is shared with other conversations, and the end with this one's next turn.
    del cuts[MAX_HASHES // 2 : -MAX_HASHES // 2]
    hasher = xxhash.xxh3_64(seed=xxhash.xxh3_64_intdigest(scope))
    prefix_hashes: list[PrefixHash] = []
    text, done = memoryview(b"".join(pieces)), 0
    for cut in cuts:
        hasher.update(text[done:cut])
        prefix_hashes.append((hasher.intdigest(), cut // BYTES_PER_TOKEN))
        done = cut
    return tuple(prefix_hashes)


class PrefixIndex:
    """Each hash is stamped with the count of tokens written so far, so it can be told when the
    worker's memory has turned over since."""

    def __init__(self, capacity: int = CAPACITY_HASHES) -> None:
        self._capacity = capacity
        self._stamps: OrderedDict[int, int] = OrderedDict()
        self._written = 0

    def __len__(self) -> int:
        return len(self._stamps)

    def held_tokens(
        self, prefix_hashes: Sequence[PrefixHash], within_tokens: int = NO_LIMIT
    ) -> int:
        return self.longest_held(prefix_hashes, within_tokens)[1]

    def longest_held(
        self, prefix_hashes: Sequence[PrefixHash], within_tokens: int = NO_LIMIT
    ) -> PrefixHash:
        """Of the prefixes that were used within the last so many tokens written."""
        stamps, oldest = self._stamps, self._written - within_tokens
        # A held prefix's shorter prefixes are held too, so the hashes are hits and then misses.
        hits, limit = 0, len(prefix_hashes)
        while hits < limit:
            # From the start, since most workers hold little or nothing.
            probe = 2 * hits if 3 * hits < limit else (hits + limit) // 2
            stamp = stamps.get(prefix_hashes[probe][0])
            if stamp is not None and stamp >= oldest:
                hits = probe + 1
            else:
                limit = probe
        return prefix_hashes[hits - 1] if hits else NO_PREFIX

    def add(self, prefix_hashes: Sequence[PrefixHash], new_tokens: int = 0) -> None:
        stamps = self._stamps
        self._written = written = self._written + new_tokens
        # Longest first, so that tails are forgotten before heads, as engines evict them.
        for digest, _ in reversed(prefix_hashes):
            if digest in stamps:
                stamps.move_to_end(digest)
            stamps[digest] = written
        for _ in range(len(stamps) - self._capacity):
            stamps.popitem(False)

    def clear(self) -> None:
        self._stamps.clear()
