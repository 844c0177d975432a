"""From an engine's bytes to what a search finds."""

import contextlib
import json
import sys
import tracemalloc
from unittest import mock

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.engines.kv_events import Reader, Stored, Unreadable
from pdrouter.gateway.kv_events import prompts
from tests.gateway.kv_events.support import (
    Followed,
    finish,
    hashes,
    packed,
    payload,
    removed,
    stored,
)

A = list(range(100, 117))  # Four blocks and one token.
LONG = list(range(10_001))
IDS = hashes(A)
SIGNED = [-1, -2, -3, -4]
BYTES = [bytes([n]) * 32 for n in range(4)]
WINDOW = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window"}
FULL = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
NAMES_ONLY = {"token_ids": [], "block_size": 0, "parent_block_hash": None, "medium": "CPU"}
CLEARED = {"type": "AllBlocksCleared"}

EVENTS = {
    "stored": ([stored(A)], 16),
    "in-two-events": ([stored(A[:8]), stored(A, 2)], 16),
    "tail-removed": ([stored(A), removed(A, 3)], 12),
    "a-hole-ends-the-match": ([stored(A), removed(A[:8], 1)], 4),
    "removed-one-by-one": (
        [
            *(stored(A), stored(A, medium="CPU")),
            *(removed(A, block_hashes=[block]) for block in IDS[1:]),
            *(removed(A, 3, medium="CPU"), removed(A[:4], group_idx=1)),
        ],
        4 + 6,
    ),
    "cleared": ([stored(A), CLEARED], 0),
    "one-of-two-copies-removed": ([stored(A), stored(A), removed(A)], 16),
    "both-copies-removed": ([stored(A), stored(A), removed(A), removed(A)], 0),
    "removed-and-never-stored": ([stored(A[:4]), removed(A, 1)], 4),
    "child-of-a-removed-parent": ([stored(A[:4]), removed(A[:4]), stored(A, 1), stored(A[:4])], 16),
    "unknown-parent-leaves-doubt": ([stored(A, 2)], None),
    "clearing-ends-doubt": ([stored(A, 2), CLEARED], 0),
    "signed-hashes": ([stored(A, block_hashes=SIGNED), removed(A, block_hashes=[-3])], 8),
    "byte-hashes": ([stored(A, block_hashes=BYTES), removed(A, block_hashes=BYTES[1:2])], 4),
    "token-pairs": ([stored(A, token_ids=[[t, t + 1] for t in A[:16]])], 16),
    "new-fields": ([stored(A, session_id="s", future={"a": [1, {2: 3}]})], 16),
    "new-event": ([{"type": "BlockMoved", "to": 1}, stored(A)], 16),
    "in-host-memory": ([stored(A), stored(A, medium="CPU_PINNED"), removed(A)], 12),
    "on-disk": ([stored(A), stored(A, medium="DISK"), removed(A)], 4),
    "remote": ([stored(A), stored(A, medium="CPU", locality="REMOTE"), removed(A)], 4),
    "another-owners": ([stored(A), stored(A, ownership="fs"), removed(A)], 4),
    "tail-in-host-memory": ([stored(A), stored(A, medium="cpu"), removed(A, 2)], 8 + 6),
    "host-copy-removed": ([stored(A), stored(A, medium="CPU"), removed(A, medium="CPU")], 16),
    "offloaded-by-name": ([stored(A), stored(A, **NAMES_ONLY), removed(A)], 12),
    "named-after-removal": ([stored(A), removed(A), stored(A, **NAMES_ONLY)], 12),
    "hybrid": ([stored(A, **WINDOW), stored(A, **FULL), removed(A, group_idx=0)], 16),
    "hybrid-removed": ([stored(A, **WINDOW), stored(A, **FULL), removed(A, group_idx=1)], 0),
    "only-windows-leave-doubt": ([stored(A, **WINDOW)], None),
    "skipped-blocks-leave-doubt": ([stored(A, block_hashes=IDS[2:])], None),
    "an-image-ends-the-match": ([stored(A, extra_keys=[None, None, [["img", 0]], None])], 8),
    "part-of-a-block": ([stored(A[:2], size=2), stored(A)], 16),
}


@pytest.mark.parametrize(("events", "held"), EVENTS.values(), ids=EVENTS)
def test_what_is_held(events, held):
    followed = Followed().take(payload(*events))
    assert (followed.held(A), followed.mirror.facts.unreadable) == (held, 0)


SCOPES = {
    "plain": ({}, (None, None)),
    "vllm-salt": ({"extra_keys": [["s"], None, None, None]}, (None, "s")),
    "sglang-salt": ({"cache_salt": "s"}, (None, "s")),
    "vllm-adapter": ({"lora_name": "s", "lora_id": 1, "extra_keys": [["s"]] * 4}, ("s", None)),
    "sglang-adapter": ({"lora_name": "s"}, ("s", None)),
    "both": ({"lora_name": "s", "extra_keys": [["s", "s"], *[["s"]] * 3]}, ("s", "s")),
}


@pytest.mark.parametrize(("fields", "owner"), SCOPES.values(), ids=SCOPES)
def test_only_the_same_adapter_and_salt_match(fields, owner):
    followed = Followed().take(payload(stored(A, **fields)))
    for scope in [(None, None), (None, "s"), ("s", None), ("s", "s"), (None, "t")]:
        assert followed.held(A, *scope) == (16 if scope == owner else 0)


@given(st.lists(st.integers(0, 2**32 - 1)), st.sampled_from([None, 1]), st.integers(1, 40))
def test_a_tokenizers_reply_is_read_in_pieces_as_it_is_whole(tokens, indent, step):
    reply = json.dumps({"count": 1, "tokens": tokens, "token_strs": ["]"]}, indent=indent)
    with mock.patch.object(prompts, "BYTES_A_STEP", step):
        assert finish(prompts.pack_reply(reply.encode())) == packed(tokens)


def test_a_long_event_comes_in_short_pieces():
    steps = list(Reader().read(payload(stored(LONG))))
    pieces = [step for step in steps if isinstance(step, Stored)]
    assert max(len(piece.ids) for piece in pieces) <= 64
    assert steps.index(pieces[0]) >= 4
    assert b"".join(piece.tokens for piece in pieces) == packed(LONG[:-1])
    assert Followed().take(payload(stored(LONG))).held(LONG) == 10_000


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xc1",
        b"\x92\x00\xdd\xff\xff\xff\xff",
        b"\x92" + b"\x91" * 5000,
        msgpack.packb({"ts": 1}),
        payload(stored(A))[:-30],
        payload(stored(A, token_ids=None)),
        payload(stored(A, token_ids=["a"] * 16)),
        payload(stored(A, block_hashes=[1.5] * 4)),
        payload(stored(A, medium=7)),
    ],
    ids=range(10),
)
def test_a_bad_batch_could_have_removed_anything(data):
    followed = Followed().take(payload(stored(A))).take(data)
    facts = followed.mirror.facts
    assert (facts.unreadable, facts.state, facts.blocks) == (1, "partial", 0)
    assert followed.held(A) is None
    assert followed.take(payload(stored(A))).held(A) == 16


EMPTIES = [[{}] * 250] * 2000  # In 0.5 MB, these take 36 MB if they are built.


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([[]] * 500_000, id="as-events"),
        pytest.param([stored(A, medium=[EMPTIES[:250]] * 8)], id="in-a-short-field"),
        pytest.param([stored(A, token_ids=EMPTIES)], id="as-tokens"),
        pytest.param([stored(A, new={"a": EMPTIES})], id="in-an-unknown-map"),
        pytest.param([removed(A[:4], new=[EMPTIES[:250]] * 8)], id="in-a-removal"),
    ],
)
def test_a_huge_value_is_refused_before_it_is_built(events):
    data = payload(*events)
    tracemalloc.start()
    try:
        with pytest.raises(Unreadable):
            list(Reader().read(data))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([stored(A, extra_keys=EMPTIES)], id="as-extra-keys"),
        pytest.param([stored(A, new=EMPTIES)], id="in-an-unknown-list"),
        pytest.param([stored([])] * 5000, id="events-of-no-blocks"),
    ],
)
def test_a_long_list_is_read_in_steps_that_keep_no_objects(events):
    steps, before = Reader().read(payload(*events)), sys.getallocatedblocks()
    kept = [sys.getallocatedblocks() - before for _ in steps]
    assert len(kept) > 5
    assert max(kept) < 100_000


VALUES = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=3) | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
)
FIELDS = st.sampled_from([*stored(A), *FULL, "extra_keys", "cache_salt", "locality"])


@settings(max_examples=200)
@given(
    st.sampled_from([stored(A), removed(A), removed(A[:4])]),
    st.dictionaries(FIELDS, VALUES, max_size=2),
)
def test_any_value_in_any_field_is_read_or_counted(event, changes):
    followed = Followed().take(payload(stored(A[:8]))).take(payload(event | changes))
    assert followed.held(A) in (None, *range(17))
    followed.take(payload(CLEARED))
    assert len(followed.index) == 0


@settings(max_examples=300)
@given(st.integers(0, 400), st.integers(0, 8), st.binary(max_size=4))
def test_damaged_bytes_raise_only_unreadable(start, cut, patch):
    data = msgpack.packb([1.0, [stored(A, extra_keys=[["s"]] * 4), removed(A, 3), CLEARED], 0])
    with contextlib.suppress(Unreadable):
        for event in Reader().read(data[:start] + patch + data[start + cut :]):
            if isinstance(event, Stored):
                assert len(event.tokens) == 4 * len(event.ids) * event.block_size
