"""`GET /admin/status`, and the sums behind it."""

from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.gateway.admin import explain, overview
from pdrouter.gateway.protocol.admin import Latency
from pdrouter.gateway.telemetry.record import STAGES
from pdrouter.pair_probe.findings import Verdict
from pdrouter.routing.types import Why
from tests.gateway.admin.fleets import status_after
from tests.support.processes import wait_until
from tests.support.rig import chat, pool


def test_status_tells_where_requests_went_and_why(rig):
    _, decode, front = rig.pair()
    front.events(chat(), "/v1/chat/completions")
    front.post(chat(n=2))
    front.post(chat(model="secret-model"))
    decode.once(lambda call: call.error(500, "broken"))
    front.post()
    status = status_after(front, 4)
    rows = [(d["outcome"], d["placement"], d["reason"].split(";")[0]) for d in status["decisions"]]
    assert rows == [
        ("ok", "whole", "Its handoff failed"),
        ("rejected", "none", "No worker serves that model."),
        ("ok", "whole", "This kind of request cannot be split"),
        ("ok", "split", "A matching pair had room"),
    ]
    assert status["decisions"][0]["reason"].endswith("This was attempt 2.")
    flows = {
        (f["prefill_pool"], f["decode_pool"], f["requests"]) for f in status["traffic"]["flows"]
    }
    assert flows == {("prefill", "decode", 1), (None, "decode", 1), (None, "prefill", 1)}
    assert tuple(status["ttft_stages_ms"]) == STAGES
    assert status["ttft"]["samples"] == 1
    assert sum(status["ttft_stages_ms"].values()) == pytest.approx(
        status["ttft"]["p50_ms"], abs=0.1
    )
    assert "herons" not in str(status)
    assert "secret-model" not in str(status)


def test_status_counts_running_and_queued_requests(rig):
    engine = rig.engine()
    engine.behaviour = lambda call: call.cut("hang")
    front = rig.gateway(pool("both", engine, max_inflight=1))
    with front.open(chat()), front.open(chat()), front.open(chat()):
        wait_until(lambda: front.metric("requests_queued") == 2)
        status = status_after(front, 0)
    assert (status["running"], status["queued"], status["pools"][0]["requests"]) == (1, 2, 1)
    waits = [(it["step"], it["worker"]) for it in status["longest_waits"]]
    assert waits == [("queue", None), ("queue", None), ("whole", "both-0")]
    assert status["pools"][0]["workers"][0]["queued_tokens"] > 0


@pytest.mark.parametrize(
    ("path", "key", "code"),
    [
        ("/admin/status", None, 401),
        ("/admin/status", "wrong", 401),
        ("/admin/status", "client", 200),
        ("/admin/status", "admin", 200),
        ("/dashboard", None, 200),
        ("/dashboard/main.js", None, 200),
        ("/dashboard/missing.js", None, 404),
        ("/dashboard/..%2F__init__.py", None, 404),
    ],
)
def test_who_sees_what(rig, path, key, code):
    front = rig.gateway(api_keys=["client"], admin_key="admin")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    assert front.http.get(path, headers=headers).status_code == code


@pytest.mark.parametrize(
    ("ends", "started", "count", "seconds"),
    [
        pytest.param([], 0, 0, 60, id="idle"),
        pytest.param([10, 40, 41, 99], 0, 2, 60, id="old-ones-drop-out"),
        pytest.param([96, 99], 95, 2, 5, id="just-started"),
        pytest.param([100], 100, 1, 0.001, id="no-time-has-passed"),
        pytest.param([98 + i / 1000 for i in range(1, 2001)], 0, 1000, 1, id="heavy-traffic"),
    ],
)
def test_window(ends, started, count, seconds):
    recent = list(map(overview.Sample, ends))
    records, covered = overview.window(recent, 100, started)
    assert (len(records), covered) == (count, pytest.approx(seconds))


@pytest.mark.parametrize(
    ("seconds", "target", "want"),
    [
        ([], None, Latency(0, None, None, None, None, None)),
        ([], 2, Latency(0, None, None, None, 2000, None)),
        ([2], 2, Latency(1, 2000, 2000, 2000, 2000, None)),
        ([i / 1000 for i in range(100, 0, -1)], 0.075, Latency(100, 50, 90, 99, 75, None)),
    ],
)
def test_latency(seconds, target, want):
    assert overview.latency(seconds, target) == want


@pytest.mark.parametrize(
    ("verdicts", "late", "want"),
    [
        pytest.param([], 0, None, id="no-samples"),
        pytest.param([None], 0, None, id="no-target"),
        pytest.param([True, True, True, False, None], 0, 0.75, id="a-share-of-those-judged"),
        pytest.param([True], 3, 0.25, id="streams-that-still-wait-have-missed"),
    ],
)
def test_within_target(verdicts, late, want):
    samples = [overview.Sample(0, ttft_met=verdict) for verdict in verdicts]
    assert overview.within(samples, late) == (want, None)


@given(st.lists(st.integers(0, 1000), min_size=1))
def test_a_percentile_is_the_least_sample_that_covers_its_share(samples):
    p90 = overview.latency(samples, None).p90_ms / 1000
    assert (
        sum(s < p90 for s in samples) * 10 < 9 * len(samples) <= sum(s <= p90 for s in samples) * 10
    )


def row(decode, verdict, pairs):
    return {"prefill": "p", "decode": decode, "verdict": verdict, "detail": "why", "pairs": pairs}


def test_barred_pairs_lead_and_sound_ones_are_only_counted():
    pairs = overview.pairs([row("d", verdict.value, 2) for verdict in Verdict])
    shown = ["barred", "failed", "unjudged", "incompatible", "pending"]
    assert [pair.verdict for pair in pairs.flagged] == shown
    assert (pairs.barred_count, pairs.flagged_count) == (2, 10)
    assert pairs.verdicts == dict.fromkeys(Verdict, 2)


def test_the_list_of_pairs_is_capped():
    pairs = overview.pairs([row(str(n), "wrong", 1) for n in range(500)])
    assert (len(pairs.flagged), pairs.flagged_count) == (overview.MAX_FLAGGED_PAIRS, 500)


def test_every_reason_has_words():
    assert set(explain.WHY_PLACED) == set(Why)


def test_the_longest_wait_is_found_in_a_queue_that_is_ranked_in_parts(rig, monkeypatch):
    monkeypatch.setattr("pdrouter.gateway.protocol.admin.MAX_LISTED_REQUESTS", 2)
    engine = rig.engine()
    engine.behaviour = lambda call: call.cut("hang")
    limits = {"queue_seconds": 3600, "first_token_seconds": 3600}
    front = rig.gateway(pool("both", engine, max_inflight=1), limits=limits)
    tiers = ["auto", "flex", "flex", "flex", "auto", "auto", "flex"]
    with ExitStack() as stack:
        for number, tier in enumerate(tiers):
            body, headers = chat(stream=True, service_tier=tier), {"x-request-id": str(number)}
            stack.enter_context(front.open(body, headers=headers))
            wait_until(lambda: front.http.get(f"/admin/requests/{number}").is_success)  # noqa: B023
        waits = front.http.get("/admin/status").json()["longest_waits"]
        assert "".join(it["request_id"] for it in waits) == "0451236"
        assert 1000 * front.metric("oldest_wait_seconds", step="queue") > waits[1]["waited_ms"] - 1
