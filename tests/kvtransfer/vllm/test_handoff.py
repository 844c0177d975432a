from contextlib import ExitStack, closing

import pytest
import torch

from kvtransfer import KvDtype
from kvtransfer.vllm.metadata import Save
from kvtransfer.vllm.pages import WirePool
from kvtransfer.vllm.scheduler import Scheduler
from kvtransfer.vllm.support import Page
from tests.kvtransfer.vllm.caches import Cache, some_kv
from tests.kvtransfer.vllm.engine import Engine, Request

FN, FNUZ = KvDtype.FP8_E4M3FN, KvDtype.FP8_E4M3FNUZ
BLOCKS = [5, 2, 9, 3, 11]


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda *caches, **options: stack.enter_context(
            closing(Engine(*(caches or [Cache()]), **options))
        )


@pytest.mark.parametrize(
    ("source", "wire_dtype", "destination", "cached"),
    [
        ({}, None, {}, 0),
        ({}, FN, {"page": Page.TRANSPOSED_KEYS, "block_size": 4}, 12),
        ({"dtype": FN, "scale": 0.5}, None, {"dtype": FNUZ, "block_size": 16}, 0),
        ({"dtype": FNUZ, "scale": 0.25}, None, {"dtype": FN, "token_major": True}, 8),
    ],
    ids=["alike", "fp8-wire", "fn-to-fnuz", "fnuz-to-fn"],
)
def test_each_rank_gets_its_own_kv(start, source, wire_dtype, destination, cached):
    prefill = start(Cache(**source), Cache(**source), wire_dtype=wire_dtype)
    decode = start(Cache(**destination), Cache(**destination))
    for rank, cache in enumerate(prefill.caches):
        cache.write(BLOCKS, some_kv(19, rank))
    request, params = prefill.prefill(19, BLOCKS)

    assert decode.load(decode.expect(19, params), BLOCKS[::-1], cached)
    for rank, cache in enumerate(decode.caches):
        found = cache.read(BLOCKS[::-1], 19)
        assert torch.equal(found[cached:], some_kv(19, rank)[cached:])
        assert (found[:cached] == 3 * cache.scale).all()
    prefill.wait("sent", request)
    assert not decode.load(decode.expect(19, params), BLOCKS)


@pytest.mark.parametrize(
    ("widths", "tokens", "words"),
    [((2, 1), 19, "unequal tensor"), ((1, 2), 19, "unequal tensor"), ((1, 1), 18, "another")],
)
def test_a_refused_load_frees_the_sender_and_writes_nothing(start, caplog, widths, tokens, words):
    prefill, decode = (start(*(Cache() for _ in range(width))) for width in widths)
    prefill.caches[0].write(BLOCKS, some_kv(19))
    request, params = prefill.prefill(19, BLOCKS)
    assert not decode.load(decode.expect(tokens, params), BLOCKS)
    assert words in caplog.text
    assert (decode.caches[0].read(BLOCKS, 40) == 3).all()
    prefill.wait("sent", request)


def test_every_way_out_gives_the_room_back(start):
    # Each prompt takes the whole pool, so the next one would find any leak.
    prefill, decode = start(pool_blocks=3), start(pool_blocks=3)

    def abort(params):
        decode.scheduler.finish(decode.expect(19, params).request_id, False)

    def compute_it_anyway(params):
        decode.scheduler.admit(decode.expect(19, params).request_id, BLOCKS, 0)

    def fail_then_read(params):
        assert not decode.load(decode.expect(19, params | {"remote_request_id": "x"}), BLOCKS)
        assert not decode.load(decode.expect(19, {"do_remote_prefill": True}), BLOCKS)
        assert decode.load(decode.expect(19, params), BLOCKS)

    request, params = prefill.prefill(19, BLOCKS, answered=False)
    assert params is None
    prefill.wait("sent", request)
    for way in (abort, compute_it_anyway, fail_then_read, fail_then_read):
        request, params = prefill.prefill(19, BLOCKS)
        way(params)
        decode.step()
        prefill.wait("sent", request)
    assert not any(report.expired for report in prefill.reports)


def test_an_unread_lease_expires(start):
    prefill, decode = start(lease_seconds=0.05), start()
    request, params = prefill.prefill(19, BLOCKS)
    prefill.wait("sent", request)
    assert sum(report.expired for report in prefill.reports) == 1
    assert not decode.load(decode.expect(19, params), BLOCKS)


def test_a_waiting_request_keeps_its_lease(start):
    prefill, decode = start(lease_seconds=3.0), start()
    waiting = decode.expect(19, prefill.prefill(19, BLOCKS)[1])
    later, _ = prefill.prefill(19, BLOCKS)
    prefill.wait("sent", later)
    assert decode.load(waiting, BLOCKS)


def test_a_copy_that_fails_gives_no_handle_and_frees_its_room(start, monkeypatch):
    def no_memory(*_):
        raise RuntimeError("out of memory")

    prefill = start(pool_blocks=3)
    with monkeypatch.context() as patch:
        patch.setattr(WirePool, "fill", no_memory)
        request, params = prefill.prefill(19, BLOCKS)
    assert params == {}
    prefill.wait("sent", request)
    assert prefill.prefill(19, BLOCKS)[1]["remote_block_ids"] == [[0, 1, 2]]


def arrive(scheduler, tokens):
    request = Request(list(range(tokens)), {"do_remote_decode": True})
    scheduler.arrive(request)
    return request


def test_requests_wait_for_room_in_turn():
    scheduler = Scheduler(8, 4, 1, 30)
    first, long, short = (arrive(scheduler, tokens).request_id for tokens in (16, 24, 8))
    scheduler.admit(first, BLOCKS, 0)
    assert [scheduler.tokens_to_load(key, 0) for key in (long, short, "plain")] == [None, None, 0]
    assert scheduler.finish(first, False) == (False, None)
    assert [scheduler.tokens_to_load(key, 0) for key in (short, long, short)] == [None, 0, 0]


def test_a_prompt_is_saved_once_by_the_step_that_completes_it():
    scheduler = Scheduler(8, 4, 1, 30)
    request = arrive(scheduler, 19)
    scheduler.admit(request.request_id, BLOCKS, 0)
    saves = []
    for tokens in (18, 1, 1):
        operations = scheduler.build_metadata({request.request_id: tokens}, lambda _: BLOCKS)
        saves.append([operation.blocks for operation in operations if isinstance(operation, Save)])
        request.num_computed_tokens += tokens
    assert saves == [[], [BLOCKS[:3]], []]
