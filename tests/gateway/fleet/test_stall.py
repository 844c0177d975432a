"""When an engine is named as stalled, at the default limits and on a clock that a test moves."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from pdrouter.config.settings import Limits
from pdrouter.engines.base import Load
from pdrouter.gateway.fleet.stall import StallWatch, Work, work_of
from pdrouter.routing.types import Job, Leg, Phase, Role, WorkerSpec
from pdrouter.routing.worker import Worker
from tests.support.mock_engine import chunk
from tests.support.processes import wait_until
from tests.support.rig import chat, pool, read_until

LEG = Leg(1, 1, Phase.WHOLE, "w")
NEVER = None
NO_ROUTE, SILENT = 404, None


def prompts(tokens, count=1, rate=0.0):
    return Work(True, False, LEG, tokens, tokens * count, rate)


def named_after(work, moves_until=0, route=NO_ROUTE, running=1, counters=True, counted=0):
    """The seconds from its last move to the probe that names it. It is probed each second."""
    now = 0

    def ask(*_):
        reply = Future()
        if route is not SILENT:
            reply.set_result(SimpleNamespace(status=route))
        return reply

    server = SimpleNamespace(
        pool=SimpleNamespace(loop=SimpleNamespace(time=lambda: now), ask=ask),
        dialect=SimpleNamespace(progress_path=""),
        endpoints=[SimpleNamespace(transfer_seconds=SimpleNamespace(value=0.0))],
        authorization=b"",
    )
    watch = StallWatch(server, Limits())
    watch.check([Load(0, 0, 0.0, computed_tokens=0)], Work())
    for now in range(300):
        moves = min(now, moves_until)
        counts = {"output_tokens": 0, "computed_tokens": counted * moves} if counters else {}
        watch.check([Load(running, 0, moves / 1000, **counts)], work)
        if watch.stall:
            assert watch.stall.since == moves_until
            watch.check([Load(running, 0, 1.0)], work)
            assert watch.stall is None
            return now - moves_until
    return NEVER


GPU = 10_000.0
STREAMS = Work(streams=True)


@pytest.mark.parametrize(
    ("work", "engine", "seconds"),
    [
        pytest.param(Work(), {}, NEVER, id="idle"),
        pytest.param(STREAMS, {"moves_until": 300}, NEVER, id="generating"),
        pytest.param(STREAMS, {"moves_until": 9}, 6, id="hung-in-mid-stream"),
        pytest.param(STREAMS, {"running": 0}, NEVER, id="only-its-client-is-slow"),
        pytest.param(prompts(20), {"running": 0}, 6, id="hung-while-idle"),
        pytest.param(prompts(20), {"route": 200}, NEVER, id="it-says-that-it-steps"),
        pytest.param(prompts(20), {"route": SILENT}, 6, id="it-does-not-say"),
        pytest.param(prompts(20), {"route": 503}, 3, id="it-says-that-it-is-hung"),
        pytest.param(prompts(20), {"counters": False}, NEVER, id="nothing-can-tell"),
        pytest.param(prompts(20), {"counters": False, "route": SILENT}, 6, id="no-counters"),
        pytest.param(prompts(2000, 200, GPU), {}, 6, id="a-long-line-is-many-steps"),
        pytest.param(prompts(200_000, 1, GPU), {}, 41, id="a-long-prompt-may-be-one-step"),
        pytest.param(prompts(200_000, 1, GPU), {"moves_until": 3}, 6, id="unless-seen-in-chunks"),
        pytest.param(prompts(8000, 1, 500), {"moves_until": 3}, 33, id="a-slow-worker"),
        pytest.param(prompts(4000), {}, 41, id="never-timed"),
        pytest.param(prompts(4000, 9), {"moves_until": 3, "counted": 5000}, 6, id="but-counted"),
    ],
)
def test_when_an_engine_is_named(work, engine, seconds):
    assert named_after(work, **engine) == seconds


def worker(name):
    return Worker(WorkerSpec(name, Role.BOTH, "vllm/nixl"))


def test_only_what_the_engine_has_been_sent_to_compute_is_work():
    decode, job = worker("w"), Job(1, None, 5000)
    leg = replace(LEG, phase=Phase.DECODE)
    decode.reserve(leg, job, worker("prefill"), 1, 0)
    decode.reserve(replace(LEG, job=2), Job(2, None, 5000, runs_model=False), None, 2, 0)
    assert work_of([decode], []) == Work()
    decode.hand_over(leg, job, 0)
    assert work_of([decode], []) == Work(is_due=True)
    decode.latency.note_first_token(leg, 0)
    assert work_of([decode], []) == STREAMS


def test_a_worker_is_as_fast_as_its_pool_has_shown_and_a_stall_hardly_lowers_that():
    new, old = worker("w"), worker("old")
    for sent, seconds in ((0, 0.5), (10, 60)):
        old.reserve(LEG, Job(1, None, 5000), None, 1, sent)
        old.latency.note_first_token(LEG, sent + seconds)
        old.release(LEG, sent + seconds)
    new.reserve(LEG, Job(1, None, 5000), None, 1, 0)
    assert work_of([new], [new, old]) == prompts(5000, 1, 9900)


def test_a_frozen_process_is_named_until_it_answers(rig):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine), limits={"probe_timeout_seconds": 0.2})
    engine.health = None

    def problems():
        found = front.http.get("/admin/status").json()["problems"]
        return [(it["name"], it["condition"], it["cause"]) for it in found[1:]]

    wait_until(lambda: problems() == [("both-0", "stalled", "did not answer within 0.2 s")])
    assert front.metric("worker_stalled", worker="both-0") == 1
    engine.health = 200
    wait_until(lambda: front.metric("worker_stalled") == 0 and problems() == [])


def test_a_stream_waits_from_its_last_output(rig):
    engine = rig.engine()
    engine.behaviour = lambda call: call.serve(cut_after=3, how="hang")
    front = rig.gateway(pool("both", engine))
    with front.open(chat(stream=True)) as sock:
        read_until(sock, b'"content"', 2)
        wait_until(lambda: front.metric("oldest_wait_seconds", step="decode") > 0.1)
        (exchange,) = front.gateway._proxy.exchanges.values()
        before = exchange.record.last_output
        rig.run(engine.served[0].send(chunk({"content": "more"})))
        read_until(sock, b"more")
        assert front.metric("oldest_wait_seconds", step="prefill") == 0
        assert exchange.record.last_output > before
