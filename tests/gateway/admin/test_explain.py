"""`GET /admin/requests`, and `pdrouter status --request`."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from pdrouter.cli.main import build_parser
from pdrouter.config.settings import Targets
from pdrouter.errors import UsageError
from pdrouter.routing import events as m
from pdrouter.routing.dispatcher import Dispatcher
from pdrouter.routing.types import Forecast, Obstacle, Option, Phase
from pdrouter.routing.worker import Worker
from tests.gateway.proxy.test_failures import hang
from tests.support.processes import wait_until
from tests.support.rig import chat, pool

FORECAST = Forecast(
    ttft=100.0,
    tpot=50.0,
    options=(
        Option("prefill-0", Phase.PREFILL, 90.0, 16),
        Option("decode-0", Phase.DECODE, 50.0, 0),
        Option("decode-0", Phase.WHOLE, float("inf"), 0, Obstacle.STALLS_OTHERS),
    ),
)


@pytest.fixture
def foreseen(monkeypatch):
    """Routing predicts times that are far too long."""
    handle = Dispatcher.handle

    def predict(self, event, now):
        actions = handle(self, event, now)
        return [replace(a, forecast=FORECAST) if type(a) is m.StartLeg else a for a in actions]

    monkeypatch.setattr(Dispatcher, "handle", predict)


def explained(front, request_id="r"):
    def ended():
        found = front.http.get(f"/admin/requests/{request_id}").json()
        return found["outcome"] != "running" and found

    return wait_until(ended)


def stream(front, request_id="r", **fields):
    return front.post(chat(stream=True, **fields), headers={"x-request-id": request_id})


def status(front, *flags):
    args = build_parser("status").parse_args(["status", "--url", front.url, *flags])
    return args.run(args)


def test_predictions_stand_beside_what_happened(rig, foreseen):
    prefill, _, front = rig.pair()
    prefill.cached_tokens = 2
    stream(front, priority=-1)
    found = explained(front)
    assert [list(candidate.values()) for candidate in found["candidates"]] == [
        ["prefill-0", "prefill", 90_000, 16, None, True],
        ["decode-0", "decode", 50_000, 0, None, True],
        ["decode-0", "whole", None, 0, "stalls_others", False],
    ]
    want = {"outcome": "ok", "why": "pair_available", "priority": -1, "cached_tokens": 2}
    assert want.items() <= found.items()
    stages = found["ttft_stages_ms"]
    assert sum(stages.values()) == pytest.approx(found["ttft_ms"], abs=0.05)
    assert found["predicted_ttft_ms"] == pytest.approx(100_000 + stages["queue"])
    assert found["tpot_ms"] < found["predicted_tpot_ms"] == 50_000
    assert "herons" not in json.dumps(found)
    for latency in ("ttft", "tpot"):
        assert front.metric("prediction_error_ratio_bucket", latency=latency, le="0.25") == 1


def test_failed_legs_are_listed_without_the_workers_words(rig):
    prefill, _, front = rig.pair()
    prefill.once(lambda call: call.error(400, "I cannot read 'herons'."))
    stream(front)
    found = explained(front)
    assert (found["status"], found["error"], found["attempts"]) == (400, "invalid_request", 1)
    assert [(leg["worker"], leg["fault"]) for leg in found["failed_legs"]] == [
        ("prefill-0", "rejected")
    ]
    assert "herons" not in json.dumps(found)


def test_a_running_request_can_be_explained(rig):
    _, decode, front = rig.pair()
    decode.behaviour = hang
    with front.open(chat()):
        [call] = wait_until(lambda: decode.served)
        found = front.http.get(f"/admin/requests/{call.headers['x-request-id']}").json()
    assert (found["outcome"], found["decode"], found["status"]) == ("running", "decode-0", None)


def test_the_list_is_newest_first_and_bounded(rig):
    *_, front = rig.pair()
    for name in "abc":
        stream(front, name)
        explained(front, name)
    listed = front.http.get("/admin/requests?limit=2").json()["requests"]
    assert [row["request_id"] for row in listed] == ["c", "b"]
    for limit in ("0", "1001", "-1", "many", "9" * 5000):
        assert front.http.get(f"/admin/requests?limit={limit}").status_code == 400


def test_an_unstreamed_answer_is_slow_for_its_length(rig):
    async def late(call):
        await asyncio.sleep(1)
        await call.serve()

    engine = rig.engine()
    targets = Targets(ttft_seconds=0.5, tpot_seconds=0.1)
    front = rig.gateway(pool("both", engine), targets=targets)
    engine.behaviour = late
    for name, tokens in (("short", 2), ("long", 1000)):
        front.post(chat(max_tokens=tokens), headers={"x-request-id": name})
        explained(front, name)
    listed = front.http.get("/admin/requests?only=slow").json()["requests"]
    assert [row["request_id"] for row in listed] == ["short"]


def test_they_take_a_key(rig):
    *_, front = rig.pair(api_keys=["k"])
    for path, status_with_key in (("/admin/requests", 200), ("/admin/requests/r", 404)):
        assert front.http.get(path).status_code == 401
        assert front.http.get(path, headers={"x-api-key": "k"}).status_code == status_with_key


def test_a_whole_placement_shows_its_chosen_prefill(rig):
    front = rig.gateway(pool("both", rig.engine(), rig.engine()))
    worker = stream(front).headers["x-pdrouter-decode"]
    chosen = [(c["worker"], c["phase"]) for c in explained(front)["candidates"] if c["chosen"]]
    assert chosen == [(worker, "prefill"), (worker, "decode")]


def test_the_command_explains_a_request(rig, foreseen, capsys):
    *_, front = rig.pair()
    stream(front, "..")
    assert status(front, "--request", "..") == 0
    text = " ".join(capsys.readouterr().out.split())
    for part in (
        "Placement: prefill-0 -> decode-0",
        "prefill-0 prefill 90.00 s 16 chosen",
        "decode-0 whole - 0 stalls others",
        "per output token 50.00 s",
    ):
        assert part in text
    for request_id, message in (("other", "knows no such request"), ("a/b", "x-request-id")):
        with pytest.raises(UsageError, match=message):
            status(front, "--request", request_id)


def test_learned_speeds_are_shown(rig, monkeypatch, capsys):
    speeds = {"prefill_tokens_per_s": 12_000.0, "step_seconds": 0.02, "link_tokens_per_s": None}
    monkeypatch.setattr(Worker, "learned", lambda _: speeds)
    *_, front = rig.pair()
    assert front.workers()["decode-0"]["learned"] == speeds
    assert front.metric("worker_step_seconds", worker="decode-0") == 0.02
    status(front)
    assert "decode-0 12,000 tokens/s 20 ms -" in " ".join(capsys.readouterr().out.split())
