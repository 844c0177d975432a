"""KV crosses only a pair that has passed the gateway's probe. The engines are mocks."""

import asyncio
import json
import logging
from collections import Counter
from itertools import count

import pytest

from pdrouter.config.settings import PairProbe
from pdrouter.http.client import Pool
from pdrouter.pair_probe import verdicts
from pdrouter.pair_probe.prober import Prober
from pdrouter.routing.types import Intent, Mode
from pdrouter.worker.emulated.language import expected_answer
from tests.pair_probe.gateways import pairs_of, probing, wait_for
from tests.pair_probe.support import Scoring, spoil
from tests.support.processes import wait_until
from tests.support.rig import pool


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(verdicts, "RETRY_DELAYS_SECONDS", (0.002,))


def pair_of(rig, prefill, decode, **settings):
    return probing(rig, pool("prefill", prefill), pool("decode", decode), **settings)


def placement(front):
    return front.post().raise_for_status().headers["x-pdrouter-placement"]


def is_probe(call):
    return call.headers["x-request-id"].startswith("pdrouter-probe-")


def hold_probes(rig, engine, when=lambda: True):
    """Returns what lets them go on."""
    serve, gate = engine.behaviour, asyncio.Event()

    async def held(call):
        if is_probe(call) and when():
            await gate.wait()
        await serve(call)

    engine.behaviour = held
    return lambda: rig.loop.call_soon_threadsafe(gate.set)


def restart(front, engine, name, started):
    engine.metrics = (
        "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"
        f"process_start_time_seconds {started}\n"
    )
    wait_until(lambda: front.gateway._registry.servers[name].started == started)


def let_time_pass(engine):
    probes = engine.probes
    wait_until(lambda: engine.probes > probes + 6, 60)


async def answers(url, wanted):
    """Counts them by placement and rightness, from 16 clients, until so many have status 200."""
    client, found, numbers = Pool(url, None, 60), Counter(), count()

    async def keep_asking():
        while found.total() < wanted:
            prompt = f"{next(numbers)} is a number"
            body = json.dumps({"model": "m", "prompt": prompt, "max_tokens": 4}).encode()
            reply = await client.fetch("/v1/completions", b"authorization: Bearer k\r\n", body, 60)
            if reply.status == 200:
                text = json.loads(reply.body)["choices"][0]["text"]
                found["right" if text == expected_answer(prompt, 4) else "wrong"] += 1

    await asyncio.gather(*(keep_asking() for _ in range(16)))
    client.close_idle(0)
    return found


def spoiling_fleet(rig, engines):
    roles = ("prefill", "prefill", "decode")
    bad, good, decode = (
        rig.engine(sglang_role=role if engines == "cannot-serve-whole" else None) for role in roles
    )
    for engine in (bad, good, decode):
        engine.api_key = "k" if engines == "hold-the-key" else None
        if engines == "give-logprobs":
            score_probes(engine)
    return pool("prefill", spoil(bad), good), pool("decode", decode)


def score_probes(engine):
    plain, scoring = engine.behaviour, Scoring(engine).engine.behaviour
    engine.behaviour = lambda call: (scoring if is_probe(call) else plain)(call)


@pytest.mark.parametrize(
    ("engines", "found"),
    [
        ("give-logprobs", {"ok": 1, "wrong": 1}),
        ("give-no-logprobs", {"ok": 1, "wrong": 1}),
        ("cannot-serve-whole", {"ok": 1, "wrong": 1}),
        ("hold-the-key", {"unjudged": 2}),
    ],
)
def test_no_wrong_answer_in_1000_from_the_first_request(rig, engines, found):
    with probing(rig, *spoiling_fleet(rig, engines)) as front:
        assert set(rig.run(answers(front.url, 1000))) == {"right"}
        wait_for(front, **found)


def test_with_the_probe_off_the_same_fleet_answers_wrongly(rig):
    pools = spoiling_fleet(rig, "give-no-logprobs")
    with probing(rig, *pools, pair_probe=PairProbe.OFF) as front:
        assert rig.run(answers(front.url, 50))["wrong"]


def test_requests_are_served_whole_until_the_pair_passes(rig):
    prefill, decode = rig.engine(), rig.engine()
    go_on = hold_probes(rig, decode)
    with pair_of(rig, prefill, decode, placement=Mode.SPLIT) as front:
        reply = front.post()
        assert reply.headers["x-pdrouter-placement"] == "whole"
        told = front.http.get(f"/admin/requests/{reply.headers['x-request-id']}").json()
        assert told["why"] == "unproven_pair"
        assert "passed its probe" in told["reason"]
        [flagged] = pairs_of(front)["flagged"]
        assert (flagged["verdict"], flagged["detail"]) == ("pending", "not probed yet")
        go_on()
        wait_for(front, ok=1)
        let_time_pass(decode)
        assert len(prefill.served) == 2
        assert placement(front) == "split"
        front.assert_idle()


def test_ready_waits_for_the_probe_where_nothing_serves_whole(rig):
    prefill, decode = rig.engine(sglang_role="prefill"), rig.engine(sglang_role="decode")
    go_on = hold_probes(rig, decode)
    with pair_of(rig, prefill, decode) as front:
        wait_for(front, pending=1)
        assert front.http.get("/ready").status_code == 503
        go_on()
        wait_for(front, ok=1)
        assert front.http.get("/ready").status_code == 200


def test_keyed_engines_that_cannot_serve_whole_are_refused_with_the_remedy(rig):
    prefill, decode = rig.engine(sglang_role="prefill"), rig.engine(sglang_role="decode")
    prefill.api_key = decode.api_key = "k"
    with pair_of(rig, prefill, decode) as front:
        wait_for(front, unjudged=1)
        assert front.post(headers={"authorization": "Bearer k"}).status_code == 503
        assert front.http.get("/ready").status_code == 503
        assert "--worker-api-key" in pairs_of(front)["flagged"][0]["remedy"]
    assert all(is_probe(call) for call in prefill.calls + decode.calls)


def test_a_wrong_pair_is_logged_once_and_probed_until_it_passes(rig, soon, caplog):
    spoils = [True]
    prefill, decode = spoil(rig.engine(), lambda _: spoils), rig.engine()
    with pair_of(rig, prefill, decode, placement=Mode.SPLIT) as front:
        wait_for(front, wrong=1)
        assert placement(front) == "whole"
        wait_until(lambda: sum(bool(call.handoff) for call in prefill.served) > 6, 60)
        spoils.clear()
        wait_for(front, ok=1)
        assert placement(front) == "split"
    [error] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "same weights, KV dtype and KV scales" in error.getMessage()


@pytest.mark.parametrize(("status", "verdict"), [(503, "unjudged"), (500, "failed")])
def test_an_inconclusive_pair_is_not_used_and_never_given_up(rig, soon, status, verdict):
    prefill, decode = rig.engine(), Scoring(rig.engine())
    decode.decode_reply = (status, {})
    with pair_of(rig, prefill, decode.engine, placement=Mode.SPLIT) as front:
        wait_until(lambda: len(prefill.served) > 6, 60)
        wait_for(front, **{verdict: 1})
        assert placement(front) == "whole"
        decode.decode_reply = None
        wait_for(front, ok=1)
        front.assert_idle()


def test_a_worker_that_was_down_is_probed_again(rig):
    prefill, decode = rig.engine(), rig.engine()
    with pair_of(rig, prefill, decode) as front:
        wait_for(front, ok=1)
        prefill.health = 503
        wait_for(front)
        assert not front.gateway._dispatch.pairs.allows("prefill-0", "decode-0")
        spoil(prefill).health = 200
        wait_for(front, wrong=1)


def test_a_probe_that_spans_a_restart_does_not_count(rig):
    prefill, decode = rig.engine(), rig.engine()
    go_on = hold_probes(rig, decode, when=lambda: len(decode.served) == 4)
    with pair_of(rig, prefill, decode) as front:
        wait_until(lambda: len(decode.served) == 4, 60)
        restart(front, spoil(prefill), "prefill-0", 1)
        go_on()
        wait_for(front, wrong=1)


def test_a_worker_that_leaves_takes_its_verdicts_along(rig):
    with pair_of(rig, spoil(rig.engine()), rig.engine()) as front:
        wait_for(front, wrong=1)
        rig.loop.call_soon_threadsafe(front.gateway._registry.set_intent, "prefill-0", Intent.LEAVE)
        wait_for(front)


def test_pairs_are_probed_side_by_side(rig):
    prefills, decodes = ([rig.engine() for _ in range(8)] for _ in range(2))
    gates = [hold_probes(rig, decode) for decode in decodes]
    with probing(rig, pool("prefill", *prefills), pool("decode", *decodes)) as front:
        wait_until(lambda: all(decode.open for decode in decodes), 60)
        for go_on in gates:
            go_on()
        wait_for(front, ok=64)
    assert sum(len(prefill.served) for prefill in prefills) == 2 * 15


def test_an_error_does_not_end_the_probing(rig, monkeypatch, caplog):
    start_probes = Prober.start_probes

    def break_once(self):
        monkeypatch.setattr(Prober, "start_probes", start_probes)
        raise RuntimeError("once")

    monkeypatch.setattr(Prober, "start_probes", break_once)
    with pair_of(rig, rig.engine(), rig.engine()) as front:
        wait_for(front, ok=1)
    assert "RuntimeError: once" in caplog.text
    caplog.clear()


def test_replicas_that_routing_may_split_over_are_probed(rig):
    with probing(rig, pool("both", *(rig.engine() for _ in range(3)))) as front:
        wait_for(front, ok=6)
        assert not rig.link.leases


def test_plain_replicas_get_one_call_each_and_no_warning(rig, soon, caplog):
    engines = [rig.engine() for _ in range(3)]
    for engine in engines:
        engine.behaviour = lambda call: call.reply(200, {"choices": []})
    engines[0].once(lambda call: call.error(503, "The queue is full."))
    with probing(rig, pool("both", *engines)) as front:
        wait_until(lambda: [len(engine.calls) for engine in engines] == [2, 1, 1], 60)
        let_time_pass(engines[0])
        wait_for(front)
        assert [len(engine.calls) for engine in engines] == [2, 1, 1]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
