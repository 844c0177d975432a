"""Messages, byte ranges and UCX's lane descriptions."""

from contextlib import suppress
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtransfer import KvFormat, TransferFailed, messages
from kvtransfer.memory import batches, cut, merge
from kvtransfer.transports.lanes import lane_in

FORMAT = KvFormat("m", 1, 1, 8, 16, "HND", "fp8_e5m2", (0.1, 3))
GRANT = messages.Grant((FORMAT,), (0,), {"tcp": b""}, require_rdma=False, checksums=True)
GRANT_BODY = messages.encode(GRANT)[messages.HEADER.size :]
PACKED = msgspec.msgpack.encode(GRANT)


def test_a_message_round_trips_and_may_grow_fields():
    assert messages.body_length(messages.encode(GRANT)[:8]) == len(GRANT_BODY)
    grown = messages.seal(msgspec.msgpack.encode({**msgspec.msgpack.decode(PACKED), "later": [1]}))
    assert messages.decode(GRANT_BODY) == messages.decode(grown) == GRANT


@given(st.integers(0, len(PACKED) - 1), st.binary(max_size=4), st.integers(0, 4))
def test_malformed_messages_fail_in_one_way(at, inserted, dropped):
    with suppress(TransferFailed):
        decoded = messages.decode(messages.seal(PACKED[:at] + inserted + PACKED[at + dropped :]))
        assert isinstance(decoded, messages.Message)


def test_deep_nesting_is_refused():
    with pytest.raises(TransferFailed, match="malformed"):
        messages.decode(messages.seal(b"\x82\xa1x" + b"\x91" * 100_000 + b"\x00\xa4type\xa2ok"))


def byte_pairs(pieces):
    return [(theirs + at, ours + at) for theirs, ours, length in pieces for at in range(length)]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4))), st.integers(1, 9))
def test_merging_and_batching_keep_every_byte_in_order(pairs, limit):
    pieces = merge([a * 3 for a, _ in pairs], [b * 3 for _, b in pairs], 3)
    want = [(a * 3 + at, b * 3 + at) for a, b in pairs for at in range(3)]
    assert byte_pairs(pieces) == want
    joins = sum((a + 1, b + 1) == after for (a, b), after in pairwise(pairs))
    assert len(pieces) == len(pairs) - joins
    got = [byte_pairs(batch) for batch in batches(pieces, limit)]
    assert got == [want[at : at + limit] for at in range(0, len(want), limit)]


def test_a_reader_cannot_cut_beyond_its_lease():
    spans = [(0, 4), (10, 2)]
    assert list(cut(spans, [1, 3, 2])) == [(0, 1), (1, 3), (10, 2)]
    for lengths in ([5], [3, 2], [4, 2, 1]):
        with pytest.raises(ValueError, match="outside"):
            list(cut(spans, lengths))


def lanes(*rows):
    """The TCP, POSIX and CMA rows are as UCX prints them. The others follow that pattern."""
    return "\n".join(
        f"#   lane[{at}]:  {at}:{name}.0 md[1]   -> md[1]/x/sysdev[255] seg 4294967295 {uses}"
        for at, (name, uses) in enumerate(rows)
    )


TCP = ("tcp/lo", "am keepalive wireup")
POSIX = ("posix/memory", "amo#0 am keepalive")
CMA = ("cma/memory", "rma_bw#0")
RC = ("rc_mlx5/mlx5_0:1", "am am_bw#0 rma_bw#1")
IPC = ("cuda_ipc/cuda", "rma_bw#0")


@pytest.mark.parametrize(
    ("description", "gpu_ends", "lane"),
    [
        (lanes(TCP), 0, "tcp"),
        (lanes(TCP, CMA), 0, "shared_memory"),
        (lanes(POSIX, CMA), 0, "shared_memory"),
        (lanes(POSIX, CMA), 1, "shared_queue"),
        (lanes(TCP, CMA), 2, "tcp"),
        (lanes(RC, ("tcp/eth0", "keepalive")), 0, "rdma"),
        (lanes(RC, CMA), 0, "shared_memory"),
        (lanes(RC, CMA), 2, "rdma"),
        (lanes(RC, IPC), 2, "device_ipc"),
        (lanes(RC, IPC), 0, "rdma"),
        (lanes(TCP, ("cuda_copy/cuda", "rma_bw#0")), 2, "tcp"),
        (lanes(TCP, ("novel/device", "rma_bw#0")), 0, "unknown"),
        (lanes(RC, IPC), 1, "rdma"),
        (lanes(TCP, IPC, CMA), 1, "tcp"),
        ("", 0, "unknown"),
    ],
)
def test_the_lane_in_a_description(description, gpu_ends, lane):
    assert lane_in(description, gpu_ends=gpu_ends) == lane
