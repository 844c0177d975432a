"""The gateway's background probe, against mock engines."""

import asyncio
import logging

import pytest

from pdrouter.gateway.fleet import pair_probe
from pdrouter.routing.types import Intent
from tests.pair_probe.support import Scoring
from tests.support.processes import wait_until
from tests.support.rig import pool

PAIR = ("prefill-0", "decode-0")


class Watched:
    def __init__(self, rig, drift=0.0, **traits):
        self.rig, self.drift = rig, drift
        self.prefill = Scoring(rig.engine()).engine
        self.scoring = Scoring(rig.engine(), lambda: self.drift)
        vars(self.scoring).update(traits)
        self.decode = self.scoring.engine
        self.front = rig.gateway(pool("prefill", self.prefill), pool("decode", self.decode))
        self.gateway = gateway = self.front.gateway
        self.watcher = pair_probe.PairWatcher(gateway._registry, gateway._dispatch)

    def on_loop(self, work):
        async def run():
            return work()

        return self.rig.run(run())

    def start(self):
        self.on_loop(lambda: self.gateway._tasks.spawn(self.watcher.run()))
        return self

    def verdicts(self):
        return [row["verdict"] for row in self.on_loop(self.watcher.verdicts)]

    def wait_for(self, *verdicts):
        wait_until(lambda: self.verdicts() == list(verdicts), 60, verdicts)

    def restart_prefill(self, started):
        self.prefill.metrics = (
            "vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"
            f"process_start_time_seconds {started}\n"
        )
        wait_until(lambda: self.gateway._registry.servers["prefill-0"].started == started)

    def let_time_pass(self):
        """Many of the watcher's polls, counted in the gateway's health probes."""
        probes = self.decode.probes
        wait_until(lambda: self.decode.probes > probes + 10, 60)

    @property
    def barred(self):
        return self.gateway._dispatch.pairs.ejected


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(pair_probe, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(pair_probe, "RETRY_DELAYS_SECONDS", (0.01, 0.02))


def test_a_healthy_pair_is_probed_once(rig):
    fleet = Watched(rig).start()
    fleet.wait_for("ok")
    fleet.let_time_pass()
    [row] = fleet.on_loop(fleet.watcher.verdicts)
    assert row.pop("detail").startswith("split answers match")
    assert row == {
        "prefill": "prefill-0",
        "decode": "decode-0",
        "prefill_pool": "prefill",
        "decode_pool": "decode",
        "verdict": "ok",
    }
    assert len(fleet.prefill.served) == 2
    assert not fleet.barred
    fleet.front.assert_idle()


def test_a_wrong_pair_is_barred_and_its_requests_are_served_whole(rig, caplog):
    fleet = Watched(rig, drift=0.9).start()
    fleet.wait_for("wrong")
    assert fleet.barred == {PAIR}
    reply = fleet.front.post({"prompt": "hello"}, "/v1/completions")
    assert reply.headers["x-pdrouter-placement"] == "whole"
    [error] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "same weights, KV dtype and KV scales" in error.getMessage()


@pytest.mark.parametrize(
    ("traits", "verdict"),
    [({"counts": False}, "unjudged"), ({"decode_reply": (500, {})}, "failed")],
)
def test_a_doubt_bars_nothing_and_is_retried_a_bounded_number_of_times(rig, traits, verdict):
    fleet = Watched(rig, **traits).start()
    wait_until(lambda: len(fleet.prefill.served) == 3, 60)
    fleet.wait_for(verdict)
    fleet.let_time_pass()
    assert len(fleet.prefill.served) == 3
    assert not fleet.barred
    assert not rig.link.leases


def test_a_retry_can_settle_a_doubt(rig):
    fleet = Watched(rig, drift=0.9)
    fleet.decode.once(lambda call: call.error(503, "The queue is full."))
    fleet.start().wait_for("wrong")


def test_only_a_pass_lifts_a_bar(rig):
    fleet = Watched(rig, drift=0.9).start()
    fleet.wait_for("wrong")
    fleet.drift, fleet.scoring.counts = 0.0, False
    fleet.restart_prefill(1)
    wait_until(lambda: len(fleet.prefill.served) >= 3 + 2, 60)
    assert fleet.barred == {PAIR}
    fleet.scoring.counts = True
    fleet.restart_prefill(2)
    fleet.wait_for("ok")
    assert not fleet.barred


def test_a_worker_that_was_down_is_probed_again(rig):
    fleet = Watched(rig).start()
    fleet.wait_for("ok")
    fleet.prefill.health = 503
    fleet.wait_for()
    fleet.drift, fleet.prefill.health = 0.9, 200
    fleet.wait_for("wrong")


def test_a_probe_that_spans_a_restart_does_not_count(rig):
    fleet = Watched(rig)
    serve, restarted = fleet.decode.behaviour, asyncio.Event()

    async def hold_the_last_leg(call):
        if len(fleet.decode.served) == 4:
            await restarted.wait()
            await serve(call)
            fleet.drift = 0.9
        else:
            await serve(call)

    fleet.decode.behaviour = hold_the_last_leg
    fleet.start()
    wait_until(lambda: len(fleet.decode.served) == 4, 60)
    fleet.restart_prefill(1)
    fleet.on_loop(restarted.set)
    fleet.wait_for("wrong")


def test_a_worker_that_leaves_takes_its_bars_along(rig):
    fleet = Watched(rig, drift=0.9).start()
    fleet.wait_for("wrong")
    fleet.on_loop(lambda: fleet.gateway._registry.set_intent("prefill-0", Intent.LEAVE))
    wait_until(lambda: not fleet.barred)
    assert fleet.verdicts() == []


def replicas(rig, connector):
    engines = [Scoring(rig.engine()).engine for _ in range(3)]
    for engine in engines * (not connector):
        engine.behaviour = lambda call: call.reply(200, {"choices": []})
    return engines


def watch_replicas(rig, engines):
    gateway = rig.gateway(pool("both", *engines)).gateway
    watcher = pair_probe.PairWatcher(gateway._registry, gateway._dispatch, at_will=True)
    rig.loop.call_soon_threadsafe(lambda: gateway._tasks.spawn(watcher.run()))

    async def verdicts():
        return [row["verdict"] for row in watcher.verdicts()]

    return lambda: rig.run(verdicts())


def test_replicas_that_routing_may_split_over_are_probed(rig):
    verdicts = watch_replicas(rig, replicas(rig, connector=True))
    wait_until(lambda: verdicts() == ["ok"] * 6, 60)
    assert not rig.link.leases


def test_plain_replicas_get_one_call_each_and_no_warning(rig, caplog):
    engines = replicas(rig, connector=False)
    engines[0].once(lambda call: call.error(503, "The queue is full."))
    verdicts = watch_replicas(rig, engines)
    wait_until(lambda: [len(engine.calls) for engine in engines] == [2, 1, 1], 60)
    probes = engines[0].probes
    wait_until(lambda: engines[0].probes > probes + 5)
    assert ([len(engine.calls) for engine in engines], verdicts()) == ([2, 1, 1], [])
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
