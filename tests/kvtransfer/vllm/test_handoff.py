from contextlib import ExitStack, closing

import pytest
import torch

from kvtransfer import KvDtype
from kvtransfer.params import RemoteKv, write_params
from kvtransfer.vllm.digest import prompt_digest
from kvtransfer.vllm.metadata import Save
from kvtransfer.vllm.pages import PoolPart
from kvtransfer.vllm.scheduler import Room, Scheduler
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


def ranks_of(ranks=1, **settings):
    return [Cache(rank=rank, ranks=ranks, **settings) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("source", "wire_dtype", "destination", "cached"),
    [
        pytest.param({"ranks": 2}, None, {"ranks": 2}, 0, id="alike"),
        pytest.param({}, FN, {"page": Page.TRANSPOSED_KEYS, "block_size": 4}, 12, id="fp8-wire"),
        pytest.param(
            {"dtype": FN, "scale": 0.5, "ranks": 2},
            *(None, {"dtype": FNUZ, "block_size": 16}, 0),
            id="fn-to-fnuz-2-to-1",
        ),
        pytest.param(
            {"dtype": FNUZ, "scale": 0.25, "ranks": 2},
            *(None, {"dtype": FN, "token_major": True, "ranks": 3}, 8),
            id="fnuz-to-fn-2-to-3",
        ),
        pytest.param(
            {"page": Page.LATENT, "dtype": FN, "scale": 0.5},
            *(None, {"page": Page.LATENT, "dtype": FNUZ, "ranks": 2}, 0),
            id="mla-fn-to-fnuz-1-to-2",
        ),
    ],
)
def test_each_rank_gets_its_own_kv(start, source, wire_dtype, destination, cached):
    prefill = start(*ranks_of(**source), wire_dtype=wire_dtype)
    decode = start(*ranks_of(**destination))
    for cache in prefill.caches:
        cache.write(BLOCKS, some_kv(19))
    request, params = prefill.prefill(20, BLOCKS)

    assert decode.load(decode.expect(20, params), BLOCKS[::-1], cached)
    for cache in decode.caches:
        found = cache.read(BLOCKS[::-1], 19)
        assert torch.equal(found[cached:], cache.share_of(some_kv(19))[cached:])
        assert (found[:cached] == 3 * cache.scale).all()
    prefill.wait("sent", request)
    assert not decode.load(decode.expect(20, params), BLOCKS)


@pytest.mark.parametrize(
    ("source", "destination", "first_token", "first_whole_block"),
    [
        pytest.param({}, {}, 24, 3, id="alike"),
        pytest.param({}, {"block_size": 16}, 24, 2, id="a-block-arrives-in-part"),
        pytest.param({"block_size": 16}, {}, 24, 3, id="more-is-offered"),
        pytest.param({}, {"merged": True}, 24, 3, id="to-merged"),
        pytest.param({"merged": True}, {"merged": True}, 0, 0, id="both-merged"),
    ],
)
def test_a_window_arrives_and_vllm_learns_which_blocks_are_whole(
    start, source, destination, first_token, first_whole_block
):
    prefill, decode = (start(Cache(window=9, **each)) for each in (source, destination))
    prefill.caches[0].write(BLOCKS, some_kv(35))
    request = decode.expect(36, prefill.prefill(36, BLOCKS)[1])
    assert decode.load(request, BLOCKS)
    assert torch.equal(decode.caches[0].read(BLOCKS, 35)[first_token:], some_kv(35)[first_token:])
    assert decode.reports[-1].first_blocks == {request.request_id: {0: first_whole_block}}


@pytest.mark.parametrize("cached", [0, 8])
def test_blocks_that_a_sender_of_chunks_had_dropped_stay_out_of_the_prefix_cache(start, cached):
    prefill, decode = (start(Cache(window=15, chunk=16, merged=each)) for each in (False, True))
    prefill.caches[0].write(BLOCKS, some_kv(19))
    request = decode.expect(20, prefill.prefill(20, [0, 0, *BLOCKS[2:]])[1])
    assert decode.load(request, BLOCKS, cached)
    assert torch.equal(decode.caches[0].read(BLOCKS, 19)[16:], some_kv(19)[16:])
    assert decode.reports[-1].first_blocks == {request.request_id: {0: 2}}


def test_what_a_draft_writes_after_the_report_is_sent(start):
    prefill, decode = start(), start()
    (worker,), request = prefill.workers, Request(list(range(20)))
    worker.begin([Save("r", (BLOCKS,), 19, prompt_digest(request))])
    handle = worker.report().offered["r"]
    prefill.caches[0].write(BLOCKS, some_kv(19))
    worker.save()
    assert decode.load(decode.expect(20, write_params(RemoteKv((handle,), 60))), BLOCKS)
    assert torch.equal(decode.caches[0].read(BLOCKS, 19), some_kv(19))


@pytest.mark.parametrize(
    ("destination", "tokens", "words"),
    [({"window": 9}, 19, "window"), ({"ranks": 2}, 18, "another")],
)
def test_a_refused_load_frees_the_sender_and_writes_nothing(
    start, caplog, destination, tokens, words
):
    prefill, decode = start(), start(*ranks_of(**destination))
    prefill.caches[0].write(BLOCKS, some_kv(19))
    request, params = prefill.prefill(19, BLOCKS)
    assert not decode.load(decode.expect(tokens, params), BLOCKS)
    assert words in caplog.text
    assert (decode.caches[0].read(BLOCKS, 40) == 3).all()
    prefill.wait("sent", request)


def test_loads_wait_for_room_and_may_be_aborted_meanwhile(start):
    prefill, decode = start(pool_blocks=9), start(pool_blocks=3)
    offers = [prefill.prefill(19, BLOCKS) for _ in range(3)]
    requests = [decode.expect(19, params) for _, params in offers]
    for request in requests:
        decode.admit(request, BLOCKS)
    decode.scheduler.finish(requests[1].request_id, False)
    for request, (sent, _) in zip(requests, offers, strict=True):
        decode.wait("received", request)
        prefill.wait("sent", sent)
    assert (len(decode.said("transfers")), decode.said("failed")) == (2, [])


def test_every_way_out_gives_the_room_back(start):
    # Each prompt takes the whole pool, so the next one would find any leak.
    prefill, decode = start(pool_blocks=3), start(pool_blocks=3)

    def abort(params):
        decode.scheduler.finish(decode.expect(19, params).request_id, False)

    def compute_it_anyway(params):
        decode.admit(decode.expect(19, params), BLOCKS, cached=24)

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
        patch.setattr(PoolPart, "fill", no_memory)
        request, params = prefill.prefill(19, BLOCKS)
    assert params == {}
    prefill.wait("sent", request)
    assert prefill.prefill(19, BLOCKS)[1]["remote_block_ids"] == [[0, 1, 2]]


def arrive(scheduler, tokens):
    request = Request(list(range(tokens)), {"do_remote_decode": True})
    scheduler.arrive(request)
    return request


def test_requests_wait_for_room_in_turn():
    scheduler = Scheduler(Room(32, 8), Room(32, 8), 1, 30)
    first, long, short = (arrive(scheduler, tokens).request_id for tokens in (16, 24, 8))
    scheduler.admit(first, tuple, 0)
    assert [scheduler.tokens_to_load(key, 0) for key in (long, short, "plain")] == [None, None, 0]
    assert scheduler.finish(first, False) == (False, None)
    assert [scheduler.tokens_to_load(key, 0) for key in (short, long, short)] == [None, 0, 0]


def test_a_prompt_is_saved_once_by_the_step_that_completes_it():
    scheduler = Scheduler(Room(32, 8), Room(32, 8), 1, 30)
    request = arrive(scheduler, 19)
    scheduler.admit(request.request_id, tuple, 0)
    saves = []
    for tokens in (18, 1, 1):
        operations = scheduler.build_metadata({request.request_id: tokens}, lambda _: BLOCKS)
        saves.append([each.num_tokens for each in operations if isinstance(each, Save)])
        request.num_computed_tokens += tokens
    assert saves == [[], [18], []]
