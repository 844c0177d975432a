from collections import Counter
from random import Random

import pytest

from pdrouter.routing.prefix.exact import TIER_WORTH, ExactIndex, root_key
from tests.gateway.kv_events.support import (
    Followed,
    finish,
    hashes,
    packed,
    payload,
    removed,
    stored,
)

ROOT = root_key(None, None)


def worth(copies, tokens, size):
    """Block by block: each is worth what the slowest tier so far is."""
    total, slowest = 0, 0
    for block in hashes(tokens[:-1], size=size):
        tiers = [tier for tier in range(3) if copies[block, tier]]
        if not tiers:
            break
        slowest = max(slowest, tiers[0])
        total += size * TIER_WORTH[slowest]
    return total


@pytest.mark.parametrize("seed", range(10))
def test_it_agrees_with_a_plain_count_of_copies(seed):
    random, index = Random(seed), ExactIndex()
    sizes = {"a": 4, "b": 4, "c": 8}
    workers = {name: index.add_worker(name, 1000) for name in sizes}
    copies = {name: Counter() for name in sizes}
    for _ in range(200):
        tokens = [t for _ in range(random.randint(2, 7)) for t in [random.randrange(2)] * 4]
        name, action = random.choice("abc"), random.random()
        size, worker, held = sizes[name], workers[name], copies[name]
        ids = hashes(tokens, size=size)
        tier = random.randrange(3) if worker.block_size else 0
        if action < 0.45:
            worker.store(ids, None, packed(tokens[: len(ids) * size]), tier)
            held.update((block, tier) for block in ids)
        elif action < 0.97:
            ids = random.sample(ids, random.randint(1, len(ids)))
            worker.remove(ids, tier)
            held -= Counter((block, tier) for block in ids)
        else:
            finish(index.drop_worker(worker))
            workers[name] = index.add_worker(name, 1000)
            held.clear()
        found = finish(index.search(packed(tokens), ROOT, workers.values()))
        assert found == {name: worth(copies[name], tokens, sizes[name]) for name in sizes}
    for worker in workers.values():
        finish(index.drop_worker(worker))
    assert len(index) == 0


def test_only_the_workers_asked_about_are_answered_for():
    index, tokens = ExactIndex(), list(range(41))
    workers = [index.add_worker(str(n), 100) for n in range(600)]
    for n, worker in enumerate(workers):
        length = 4 * (n % 10 + 1)
        worker.store(hashes(tokens[:length]), None, packed(tokens[:length]))
    found = finish(index.search(packed(tokens), ROOT, workers[::2]))
    assert found == {str(n): 4 * (n % 10 + 1) for n in range(0, 600, 2)}


def test_a_full_index_keeps_its_heads_and_stops_saying_none():
    old, new = list(range(33)), list(range(50, 83))
    followed = Followed(capacity=5).take(payload(stored(old), stored(new)))
    assert (followed.held(old), followed.held(new), len(followed.index)) == (20, None, 5)
    followed.take(payload(removed(old), stored(new)))
    assert (followed.held(old), followed.held(new), len(followed.index)) == (None, 20, 5)


def test_storage_that_never_removes_leaves_room_for_the_accelerator():
    followed = Followed(capacity=40)
    for start in range(100):
        tokens = list(range(start, start + 9))
        followed.take(payload(stored(tokens), stored(tokens, medium="STORAGE")))
        assert followed.held(tokens) == 8
        followed.take(payload(removed(tokens)))
    assert followed.held(list(range(9))) == 2
