"""Windows, latents, draft layers and unequal widths, against a plain array of the whole model."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvtransfer import (
    BadHandle,
    IncompatibleKv,
    KvAgent,
    KvDtype,
    KvFormat,
    KvLayout,
    LeaseEnd,
    StaleHandle,
)
from kvtransfer.memory import DeviceMemory
from kvtransfer.params import RemoteKv, read_params, write_params
from tests.kvtransfer import reference
from tests.kvtransfer.peers import CONTENT, until

FULL = KvFormat("m", 2, 4, 8, 4, KvLayout.HLND, KvDtype.FP8_E4M3FN)
WINDOW = replace(FULL, layers=3, window=6)
LATENT = replace(FULL, kv_heads=1, head_size=24, latent=True)
DRAFT = replace(FULL, model="eagle", layers=1, draft=True)
BLOCKS = 41
UNTOUCHED = 0x11


def heads_of(kv, rank, ranks):
    """As vLLM shards them."""
    each = max(1, kv.kv_heads // ranks)
    first = rank * each if kv.kv_heads >= ranks else rank // (ranks // kv.kv_heads)
    return slice(first, first + each)


class Rank:
    """One rank of a server whose groups are `formats`, with blocks in a random order."""

    def __init__(self, formats, rank, ranks, rng):
        self.heads = [heads_of(kv, rank, ranks) for kv in formats]
        self.formats = [
            replace(kv, rank=rank, ranks=ranks, scales=head_scales(kv)[..., heads].ravel())
            for kv, heads in zip(formats, self.heads, strict=True)
        ]
        sizes = [BLOCKS * kv.block_bytes for kv in self.formats]
        self.pool = np.full(sum(sizes), UNTOUCHED, np.uint8)
        self.parts = np.split(self.pool, np.cumsum(sizes)[:-1])
        self.tables = [rng.sample(range(BLOCKS), BLOCKS) for _ in formats]
        self.ends = []

    def blocks(self, tokens, skip=0, extra=0):
        needed = [kv.needed_blocks(tokens, skip) for kv in self.formats]
        return [
            table[max(places.start - extra, skip // kv.block_size) : places.stop]
            for kv, table, places in zip(self.formats, self.tables, needed, strict=True)
        ]

    def hold(self, model):
        for kv, part, table, heads, values in zip(
            self.formats, self.parts, self.tables, self.heads, model, strict=True
        ):
            blocks = reference.by_token(part, kv)
            for token, value in enumerate(values):
                blocks[table[token // kv.block_size], token % kv.block_size] = value[:, :, heads]

    def offer(self, tokens, extra=0):
        blocks = self.blocks(tokens, extra=extra)
        return self.agent.offer(blocks, tokens, content=CONTENT, on_end=self.ends.append)

    def pull(self, handles, skip=0, extra=0):
        into = self.blocks((handles[0]).num_tokens, skip, extra)
        return self.agent.pull(handles, into, content=CONTENT, skip_tokens=skip)


def head_scales(kv):
    return np.reshape(kv.head_scales, (kv.layers, kv.sides, kv.kv_heads))


def some_kv(kv, tokens, seed):
    shape = (tokens, kv.layers, kv.sides, kv.kv_heads, kv.head_size)
    return reference.requantized(np.random.default_rng(seed).normal(0, 80, shape), kv.dtype, 1)[0]


@pytest.fixture
def servers(agents):
    async def start(formats, ranks=1, transport="tcp", wrap=lambda pool: pool, seed=0):
        server = [Rank(formats, rank, ranks, random.Random(seed)) for rank in range(ranks)]
        for one in server:
            one.agent = await agents(one.formats, wrap(one.pool), transport)
        return server

    return start


async def hand_over(prefill, decode, theirs, ours, tokens, skip=0, extras=(0, 0)):
    """Checks every byte of every reader's pool, and returns their receipts."""
    model = [some_kv(kv, tokens, at) for at, kv in enumerate(theirs)]
    for rank in prefill:
        rank.hold(model)
    handles = [rank.offer(tokens, extras[0]) for rank in prefill]
    transfers = await asyncio.gather(*(rank.pull(handles, skip, extras[1]) for rank in decode))
    assert [rank.ends for rank in prefill] == [[LeaseEnd.READ]] * len(prefill)
    for rank, transfer in zip(decode, transfers, strict=True):
        for group, (source, destination) in enumerate(zip(theirs, ours, strict=False)):
            kv, part = rank.formats[group], rank.parts[group]
            into, first = rank.blocks(tokens, skip, extras[1])[group], transfer.first_tokens[group]
            start = (kv.blocks_for(tokens) - len(into)) * kv.block_size
            got = reference.tokens_in(part, kv, into)
            want, _ = reference.converted(model[group], source, destination)
            assert start <= first <= max(skip, tokens - (kv.window or tokens))
            want = np.ascontiguousarray(want[first:, :, :, rank.heads[group]])
            reference.assert_same(got[first - start : tokens - start], want)
            assert not any(got[: first - start].tobytes())
            assert (np.delete(part.reshape(BLOCKS, -1), into, 0) == UNTOUCHED).all()
    return transfers


def any_encoding(kv, rng):
    count = kv.layers * kv.sides * rng.choice([0, 1, kv.kv_heads])
    return replace(
        kv,
        block_size=rng.choice([1, 2, 3, 4, 6, 12]),
        layout=rng.choice(list(KvLayout)),
        dtype=rng.choice(list(KvDtype)),
        scales=[rng.choice([0.25, 1, 1.7]) for _ in range(count)],
    )


def another_encoding(kv, rng):
    other = any_encoding(kv, rng)
    same_bits = replace(other, dtype=kv.dtype, scales=kv.scales)
    if kv.dtype is KvDtype.FP8_E4M3FN:
        doubled = [2 * scale for scale in kv.head_scales]
        same_bits = replace(other, dtype=KvDtype.FP8_E4M3FNUZ, scales=doubled)
    return rng.choice([kv, other, same_bits])


@pytest.mark.parametrize("seed", range(40))
async def test_any_model_between_any_widths_and_encodings(servers, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("kvtransfer.staging.PART_BYTES", rng.choice([1, 3000, 1 << 20]))
    six_heads = [replace(FULL, kv_heads=6)], [1, 2, 3]
    kinds, widths = rng.choice(
        [
            ([FULL, WINDOW], [1, 2, 4, 8]),
            ([WINDOW, replace(FULL, kv_heads=2), DRAFT], [1, 2, 4]),
            ([LATENT, replace(LATENT, window=13)], [1, 2, 3]),
            six_heads,
        ]
    )
    theirs = [rng.choice([kv, any_encoding(kv, rng)]) for kv in kinds]
    ours = [another_encoding(kv, rng) for kv in theirs]
    wrap = rng.choice([np.asarray, torch.from_numpy, lambda a: DeviceMemory(torch.from_numpy(a))])
    prefill = await servers(theirs, rng.choice(widths), seed=seed)
    decode = await servers(ours, rng.choice(widths), wrap=wrap, seed=-seed)
    tokens = rng.randint(1, 40)
    skip, extras = rng.randrange(0, tokens, 12), (rng.choice([0, 2]), rng.choice([0, 3]))
    await hand_over(prefill, decode, theirs, ours, tokens, skip, extras)


@pytest.mark.parametrize(
    ("formats", "widths", "blocks"),
    [
        pytest.param([FULL, WINDOW], (1, 1), (10, 2), id="only-the-window"),
        pytest.param([FULL, WINDOW], (1, 2), (10, 2), id="half-of-the-heads"),
        pytest.param([FULL, WINDOW], (2, 1), (10, 2), id="heads-of-two-senders"),
        pytest.param([LATENT], (2, 1), (10,), id="a-replicated-latent-once"),
    ],
)
async def test_no_byte_moves_that_is_not_needed(servers, transport, formats, widths, blocks):
    prefill, decode = [await servers(formats, width, transport) for width in widths]
    transfers = await hand_over(prefill, decode, formats, formats, 39, extras=(5, 0))
    size = sum(count * kv.block_bytes for count, kv in zip(blocks, decode[0].formats, strict=True))
    assert {(one.bytes_moved, one.converted) for one in transfers} == {(size, False)}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [([DRAFT], []), ([], [DRAFT]), ([replace(DRAFT, model="other")], [DRAFT])],
    ids=["unwanted", "missing", "of-another-model"],
)
async def test_draft_layers_without_a_partner_are_left_out(servers, theirs, ours):
    prefill, decode = await servers([FULL, *theirs]), await servers([FULL, *ours])
    (transfer,) = await hand_over(prefill, decode, [FULL, *theirs], [FULL], 7)
    assert transfer.bytes_moved == 2 * FULL.block_bytes
    assert transfer.first_tokens == (0, 7)[: 1 + len(ours)]
    for part, table in zip(decode[0].parts[1:], decode[0].tables[1:], strict=True):
        assert not part.reshape(BLOCKS, -1)[table[:2]].any()


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        ([FULL], "layer count"),
        ([WINDOW, FULL], r"2 full \+ 3 window 6 at the source"),
        ([FULL, replace(WINDOW, window=7)], "window 7 at the destination"),
        ([FULL, replace(WINDOW, head_size=4)], "head size"),
        ([replace(FULL, latent=True), WINDOW], "latent"),
    ],
)
async def test_unlike_groups_are_refused(servers, ours, words):
    (prefill,), (decode,) = await servers([FULL, WINDOW]), await servers(ours)
    with pytest.raises(IncompatibleKv, match=words):
        await decode.pull([prefill.offer(9)])
    assert prefill.ends == [LeaseEnd.RELEASED]


async def test_a_shared_lease_lasts_until_each_rank_has_had_its_one_turn(servers):
    (prefill,), decode = await servers([FULL]), await servers([FULL], 2)
    (narrow,), handles = await servers([FULL]), [prefill.offer(9)]
    await decode[0].pull(handles)
    for late in (decode[0], narrow):
        with pytest.raises(StaleHandle):
            await late.pull(handles)
        await late.agent.release(handles)
    await decode[1].agent.renew(handles)
    assert prefill.ends == []
    await decode[1].agent.release(handles)
    assert prefill.ends == [LeaseEnd.RELEASED]


@pytest.mark.parametrize("order", [(1, 0), (0,), (1,)], ids=str)
async def test_handles_out_of_order_or_missing_are_refused(servers, order):
    prefill, (decode,) = await servers([FULL], 2), await servers([FULL])
    with pytest.raises(BadHandle, match="every rank, in order"):
        await decode.pull([prefill[rank].offer(9) for rank in order])
    await until(lambda: all(prefill[rank].ends == [LeaseEnd.RELEASED] for rank in order))
    assert (decode.pool == UNTOUCHED).all()


async def test_a_handle_says_where_its_window_begins_and_cannot_lie(servers):
    (prefill,), (decode,) = await servers([FULL, WINDOW]), await servers([FULL, WINDOW])
    (handle,) = read_params(write_params(RemoteKv((prefill.offer(39),), 30))).handles
    assert (list(map(len, handle.groups)), handle.first_tokens) == ([10, 2], (0, 32))
    with pytest.raises(BadHandle, match="do not hold"):
        await decode.pull([replace(handle, first_tokens=())])


async def test_one_dead_sender_fails_the_pull_and_frees_the_others(servers):
    prefill, (decode,) = await servers([FULL], 2), await servers([FULL])
    handles = [rank.offer(9) for rank in prefill]
    prefill[0].agent.withdraw(handles[0])
    with pytest.raises(StaleHandle):
        await decode.pull(handles)
    await until(lambda: prefill[1].ends)


@pytest.mark.parametrize(
    ("tokens", "skip", "want"),
    [(5, 0, (0, 2)), (9, 0, (0, 3)), (10, 0, (1, 3)), (40, 0, (8, 10)), (40, 36, (9, 10))],
)
def test_the_window_is_that_of_the_last_token(tokens, skip, want):
    assert WINDOW.needed_blocks(tokens, skip) == range(*want)


async def test_groups_of_unequal_length_and_bad_block_lists(agents):
    pool = bytearray(3 * FULL.block_bytes + 2 * WINDOW.block_bytes)
    agent = await agents([FULL, WINDOW], pool, blocks=(3, 2))
    for blocks, words in [
        ([0, 1, 2], "each of 2 groups"),
        ([[0, 1, 2], [1, 2]], "from 0 to 1"),
        ([[0, 1, 2], [1]], "need 2 blocks"),
        ([[1, 2], [0, 1]], "need 3 blocks"),
    ]:
        with pytest.raises(ValueError, match=words):
            agent.offer(blocks, 12, content=CONTENT, on_end=print)
    for formats, words in [([FULL, WINDOW], "blocks of"), ([DRAFT], "draft"), ([], "1 to 256")]:
        with pytest.raises(ValueError, match=words):
            KvAgent(formats, pool)
    odd = replace(LATENT, layers=1, head_size=1, block_size=1)
    with pytest.raises(ValueError, match="must begin"):
        KvAgent([odd, replace(odd, dtype=KvDtype.FLOAT16)], bytearray(3))
