"""Any bytes, as batches of KV events: the reader stays in bounds, and the index stays true."""

import contextlib
from collections import Counter

import msgpack

from pdrouter.engines.kv_events import BLOCKS_A_PIECE, Cleared, Reader, Stored, Unreadable
from pdrouter.gateway.kv_events.mirror import Batch, Mirror
from pdrouter.routing.prefix.exact import TIERS, TOKEN_BYTES, ExactIndex, root_key
from tests.gateway.kv_events.support import finish, packed, removed, stored

BETWEEN = b"\xc1\xc1"  # Parts the batches. No msgpack value starts with this byte.
CAPACITY = 12
PROMPT = list(range(1, 18))


def batch(*events):
    return msgpack.packb([0, list(events), 0])


NEIGHBOURS = batch(stored(PROMPT))
HYBRID = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
SEEDS = [
    batch(stored(PROMPT)) + BETWEEN + batch(removed(PROMPT, 3), removed(PROMPT[:12], 2)),
    batch(stored(PROMPT[:8]), stored(PROMPT, 2), {"type": "AllBlocksCleared"}),
    batch(stored(PROMPT, lora_name="a", extra_keys=[["a", "s"], ["a"], ["a", ["img", 0]], None])),
    batch(stored(PROMPT), stored(PROMPT, medium="CPU", token_ids=[]), removed(PROMPT)),
    batch(stored(PROMPT, kv_cache_spec_kind="sliding_window"), stored(PROMPT, **HYBRID)),
    batch(stored(PROMPT, block_hashes=[-1, b"hash", 2, 3], cache_salt="s", new=[[1], {}])),
    batch(stored(PROMPT, token_ids=[[token, 0] for token in PROMPT[:16]], locality="REMOTE")),
    batch(stored(list(range(70)), size=1)) + BETWEEN + b"\x92\x00\xdd\xff\xff\xff\xff",
]


def check(data: bytes) -> None:
    index = ExactIndex()
    fuzzed, neighbour = (Mirror(index.add_worker(name, CAPACITY)) for name in "fn")
    finish(neighbour.take(Batch(0, NEIGHBOURS)))
    fuzzed.set_heard(True)
    reader, copies = Reader(), Counter()
    for number, payload in enumerate(data.split(BETWEEN)):
        unreadable = fuzzed.facts.unreadable
        finish(fuzzed.take(Batch(number, payload)))
        is_read = count_copies(reader, payload, copies)
        facts = fuzzed.facts
        assert facts.unreadable == unreadable + (not is_read)
        assert is_read or (facts.state, facts.blocks) == ("partial", 0)
        # A plain count of the events says how many blocks the worker holds.
        blocks = len({block for block, _ in +copies})
        assert facts.blocks <= min(blocks, CAPACITY)
        assert facts.blocks == blocks or facts.state == "partial"
        assert len(index) <= facts.blocks + neighbour.facts.blocks

        workers = [fuzzed.holdings, neighbour.holdings]
        held = finish(index.search(packed(PROMPT), root_key(None, None), workers))
        assert held["n"] == 16
        assert 0 <= held.get("f", 0) <= min(16, facts.blocks * fuzzed.holdings.block_size)
        assert "f" in held or facts.state == "partial"
    finish(index.drop_worker(fuzzed.holdings))
    assert len(index) == neighbour.facts.blocks


def count_copies(reader, payload, copies):
    """Whether the batch could be read. If not, nothing is known to be held."""
    with contextlib.suppress(Unreadable):
        for event in filter(None, reader.read(payload)):
            if isinstance(event, Cleared):
                copies.clear()
                continue
            assert 0 < len(event.ids) <= BLOCKS_A_PIECE
            assert all(0 <= block < 2**64 for block in event.ids)
            assert event.tier in range(TIERS)
            if isinstance(event, Stored):
                assert len(event.tokens) == TOKEN_BYTES * len(event.ids) * event.block_size
                assert event.opaque <= set(event.ids)
            for block in event.ids:
                change = 1 if isinstance(event, Stored) else -1
                copies[block, event.tier] = max(copies[block, event.tier] + change, 0)
        return True
    copies.clear()
    return False
