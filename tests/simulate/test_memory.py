from random import Random

import pytest

from pdrouter.simulate.memory import Memory

CAPACITY, BLOCK = 200, 4


def some_prompt(rng):
    """Each id stands for all the text up to it."""
    path = [rng.random() < 0.15 for _ in range(rng.randrange(20))]
    return tuple(hash(tuple(path[: end + 1])) for end in range(len(path)))


@pytest.mark.parametrize("seed", range(10))
def test_it_keeps_what_a_list_of_blocks_in_order_of_use_would(seed):
    rng, memory = Random(seed), Memory(CAPACITY, BLOCK)
    running, idle = [], []
    for _ in range(300):
        pinned = {block for blocks, _ in running for block in blocks}
        assert memory.used == BLOCK * len(pinned)
        blocks = some_prompt(rng)
        hits = sum(block in pinned or block in idle for block in blocks)
        assert memory.cached_blocks(blocks) == hits
        if running and rng.random() < 0.45:
            blocks, end = running.pop(rng.randrange(len(running)))
            memory.release(end, 0)
            idle += [b for b in reversed(blocks) if not any(b in other for other, _ in running)]
            continue
        end = memory.acquire(blocks[:hits], BLOCK * (len(blocks) - hits), 0)
        free = CAPACITY // BLOCK - len(pinned | set(blocks))
        assert (end is not None) == (free >= 0)
        if end is not None:
            running.append((blocks, memory.publish(end, blocks[hits:])))
            idle = [block for block in idle if block not in blocks]
            idle = idle[max(0, len(idle) - free) :]
