"""Requests are counted by model and pool, and no client's text becomes a label."""

import pytest

from pdrouter.gateway.telemetry import metrics
from tests.support.processes import wait_until
from tests.support.rig import chat, pool


def test_requests_are_told_apart_by_model_and_pool(rig):
    pools = [pool(role, rig.engine()) for role in ("prefill", "decode")]
    front = rig.gateway(*pools, pool("both", rig.engine(models=("n", "n-lora")), name="small"))
    front.events(chat())
    for model in ("n", "n-lora", "n-lora"):
        front.events(chat(model=model))
    assert front.post(chat(model="a secret")).status_code == 404
    wait_until(lambda: front.metric("requests_total") == 5)
    wanted = {("m", "decode", "prefill"): 1, ("n", "small", ""): 1, ("n-lora", "small", ""): 2}
    for name in ("requests_total", "time_to_first_token_seconds_count"):
        for values, count in wanted.items():
            labels = dict(zip(metrics.SERIES_LABELS, values, strict=True))
            assert front.metric(name, **labels) == count
    assert front.metric("requests_total", model="", outcome="rejected") == 1
    assert front.metric("flow_total", model="m", prefill_pool="prefill", decode_pool="decode") == 1
    assert front.metric("legs_total", pool="small") == 3
    assert "secret" not in front.http.get("/metrics").text


@pytest.fixture
def few_series(monkeypatch):
    monkeypatch.setattr(metrics, "MAX_SERIES", 4)


def test_series_are_bounded_and_models_that_leave_make_room(rig, few_series):
    engine = rig.engine(models=("a", "b", "c", "d", "e"))
    front = rig.gateway(pool("both", engine))
    front.post({"messages": chat()["messages"]})  # It names no model, so the worker's serves it.
    for model in engine.models[1:]:
        front.post(chat(model=model))
    wait_until(lambda: front.metric("requests_total") == 5)
    counts = [front.metric("requests_total", model=model) for model in (*engine.models, "other")]
    assert counts == [1, 1, 1, 0, 0, 2]

    engine.models = ("f",)
    wait_until(lambda: front.metric("requests_total") == 2)
    front.post(chat(model="f"))
    wait_until(lambda: front.metric("requests_total", model="f") == 1)
