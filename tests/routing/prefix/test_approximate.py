from itertools import count
from random import Random

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.routing.prefix.approximate import (
    MAX_HASHES,
    MIN_STEP_BYTES,
    PrefixIndex,
    hash_prefixes,
)
from pdrouter.simulate.memory import Memory

PIECES = st.lists(st.binary(min_size=1, max_size=300), min_size=1, max_size=20)


def prefix_hashes(*pieces, scope=b""):
    return hash_prefixes(scope, list(map(memoryview, pieces)))


def held(earlier, later):
    index = PrefixIndex()
    index.add(earlier)
    return index.held_tokens(later)


@given(PIECES, PIECES)
def test_the_next_turn_matches_the_whole_of_the_last(turn, more):
    assert held(prefix_hashes(*turn), prefix_hashes(*turn, *more)) == sum(map(len, turn)) // 4


@given(st.integers(0, 200_000))
def test_a_match_inside_a_piece_is_short_by_a_third_and_a_step_at_most(shared):
    found = (
        held(prefix_hashes(b"s" * shared + b"a" * 999), prefix_hashes(b"s" * shared + b"b" * 999))
        * 4
    )
    assert shared - max(MIN_STEP_BYTES, min(2048, shared // 3)) - 4 <= found <= shared


def test_scopes_share_nothing():
    assert (
        held(prefix_hashes(b"same" * 99, scope=b"one"), prefix_hashes(b"same" * 99, scope=b"two"))
        == 0
    )


def test_a_long_conversation_has_few_hashes_and_still_matches():
    turns = [b"%d" % number * 20 for number in range(3000)]
    assert len(prefix_hashes(*turns)) == MAX_HASHES
    assert held(prefix_hashes(*turns), prefix_hashes(*turns, b"next")) == sum(map(len, turns)) // 4


@given(st.lists(st.sampled_from([0, 4, 40, 700, 9000]), max_size=40), st.integers(1, 12))
def test_each_hash_is_that_of_the_bytes_before_it(sizes, repeats):
    pieces = [bytes([place % 251]) * size for place, size in enumerate(sizes * repeats)]
    text, seed = memoryview(b"".join(pieces)), xxhash.xxh3_64_intdigest(b"")
    found = prefix_hashes(*pieces)
    assert len(found) <= MAX_HASHES
    assert (found[-1][1] if found else 0) == len(text) // 4
    for digest, tokens in found[::7] + found[-1:]:
        lengths = range(4 * tokens, 4 * tokens + 4)
        assert digest in [xxhash.xxh3_64_intdigest(text[:length], seed) for length in lengths]


@pytest.mark.parametrize("pieces", [[b"{}"] * 20_000, [b"x" * 8_000_000]], ids=["many", "long"])
def test_no_hash_is_taken_only_to_be_dropped(pieces, monkeypatch):
    real, taken = xxhash.xxh3_64, []

    class Counting:
        def __init__(self, seed):
            self.hasher = real(seed=seed)
            self.update = self.hasher.update

        def intdigest(self):
            taken.append(self.hasher.intdigest())
            return taken[-1]

    monkeypatch.setattr(xxhash, "xxh3_64", Counting)
    assert [digest for digest, _ in prefix_hashes(*pieces)] == taken
    assert len(taken) == MAX_HASHES


def test_the_index_keeps_to_its_cap_and_keeps_what_is_used():
    index, hot = PrefixIndex(capacity=1000), prefix_hashes(b"hot" * 100)
    for number in range(100_000):
        index.add([(number, 16)] if number % 500 else hot)
    assert len(index) == 1000
    assert (index.held_tokens(hot), index.held_tokens([(1, 16)])) == (75, 0)


@pytest.mark.parametrize("seed", range(20))
def test_it_holds_what_an_engine_would_and_counts_each_token_once(seed):
    rng, index, memory = Random(seed), PrefixIndex(), Memory(60, 1)
    known, running = [()], []
    for step in range(150):
        if running and (rng.random() < 0.5 or memory.used > 30):
            span, end = running.pop(rng.randrange(len(running)))
            index.release(span, step)
            memory.release(end, 0)
        else:
            start = rng.choice(known)[: rng.randint(0, 20)]
            blocks = start + tuple(range(10 * step, 10 * step + rng.randint(not start, 6)))
            known.append(blocks)
            hits = memory.cached_blocks(blocks)
            end = memory.publish(
                memory.acquire(blocks[:hits], len(blocks) - hits, 0), blocks[hits:]
            )
            running.append((index.acquire(list(zip(blocks, count(1))), True, 60), end))
        index.age(step - 10)
        assert index.pinned == memory.used
        for blocks in rng.sample(known, min(5, len(known))):
            assert index.held_tokens(list(zip(blocks, count(1)))) == memory.cached_blocks(blocks)
