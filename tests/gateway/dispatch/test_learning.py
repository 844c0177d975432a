"""What the gateway tells routing, for it to learn from and to rank requests by."""

import pytest

from pdrouter.routing import events as m
from pdrouter.routing.dispatcher import Dispatcher
from pdrouter.routing.types import Refusal
from tests.support.mock_engine import chunk
from tests.support.processes import wait_until
from tests.support.rig import CHAT, chat, pool


@pytest.fixture
def told(monkeypatch):
    """The events of one kind that any dispatcher has been given."""
    events, handle = [], Dispatcher.handle

    def overhear(self, event, now):
        events.append(event)
        return handle(self, event, now)

    monkeypatch.setattr(Dispatcher, "handle", overhear)
    return lambda kind: [event for event in list(events) if type(event) is kind]


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        pytest.param({}, 8, id="unstreamed"),
        pytest.param({"stream": True}, 8, id="usage-not-asked-for"),
        pytest.param({"stream": True, "stream_options": {"include_usage": True}}, 8, id="usage"),
    ],
)
def test_a_leg_ends_with_what_it_cached_and_streamed(rig, told, fields, tokens):
    prefill, _, front = rig.pair()
    prefill.cached_tokens = 3
    front.post(chat(**fields))
    assert [event.cached_tokens for event in told(m.Prefilled)] == [3]
    assert [event.tokens for event in wait_until(lambda: told(m.Finished))] == [tokens]


def with_ids(event, ids):
    return event.replace(b"null}]", b'null,"token_ids":%b}]' % ids)


@pytest.mark.parametrize(
    ("events", "tokens"),
    [
        pytest.param([], 0, id="no-output"),
        pytest.param([with_ids(chunk({"content": "a"}), b"[1,2,3]")] * 9, 27 + 1, id="speculation"),
        pytest.param([with_ids(chunk({}), b"[1]")] * 4, 4 + 1, id="held-by-a-parser"),
    ],
)
def test_tokens_are_counted_and_not_events(rig, told, events, tokens):
    _, decode, front = rig.pair()
    decode.token_seconds = 0.002
    decode.behaviour = lambda call: call.stream([*events, chunk({}, "stop"), b"data: [DONE]\n\n"])
    front.events(chat())
    assert [event.tokens for event in wait_until(lambda: told(m.Finished))] == [tokens]


def test_a_stream_that_tells_no_count_is_scaled_by_those_that_did(rig, told):
    _, decode, front = rig.pair()
    decode.tokens_per_event = 4
    for _ in range(30):
        front.events(chat(max_tokens=40, stream_options={"include_usage": True}))
    front.events(chat(max_tokens=40))
    wait_until(lambda: len(told(m.Finished)) == 31)
    assert 38 <= told(m.Finished)[-1].tokens <= 40


def test_a_stream_that_its_client_held_up_says_nothing_of_its_worker(rig, told):
    _, decode, front = rig.pair()
    events = [chunk({"content": "x" * 10_000})] * 2000 + [chunk({}, "stop"), b"data: [DONE]\n\n"]
    decode.behaviour = lambda call: call.stream(events)
    with front.http.stream("POST", CHAT, json=chat(stream=True)) as response:
        wait_until(lambda: any(e.paused for e in list(front.gateway._proxy.exchanges.values())))
        response.read()
    assert [event.tokens for event in wait_until(lambda: told(m.Finished))] == [None]


def test_a_watched_leg_reports_its_progress(rig, told, monkeypatch):
    watched = property(lambda _: [event.leg for event in told(m.FirstToken)])
    monkeypatch.setattr(Dispatcher, "watched", watched)
    _, decode, front = rig.pair()
    decode.behaviour = lambda call: call.serve(5, "hang")
    with front.open(chat(stream=True)):
        wait_until(lambda: 4 in [event.tokens for event in told(m.Streamed)])


def test_a_servers_ranks_are_reported_as_one_worker(rig, told):
    engine = rig.engine()
    engine.metrics = "".join(
        f'vllm:num_requests_running{{engine="{rank}"}} 1\n'
        f'vllm:num_requests_waiting{{engine="{rank}"}} 2\n'
        f'vllm:generation_tokens_total{{engine="{rank}"}} 30\n'
        f'vllm:prompt_tokens_by_source_total{{engine="{rank}",source="local_compute"}} 400\n'
        f'vllm:cache_config_info{{engine="{rank}",kv_cache_size_tokens="160"}} 1\n'
        for rank in (0, 1)
    )
    rig.gateway(pool("both", engine))
    report = told(m.WorkerReport)[-1]
    assert (report.requests, report.waiting, report.kv_tokens) == (6, 4, 320)
    assert (report.prompt_tokens, report.output_tokens) == (800, 60)


@pytest.mark.parametrize(
    ("body", "headers", "want"),
    [
        ({}, {}, 0),
        ({"priority": -3}, {}, -3),
        ({"priority": 10**12}, {}, 1_000_000),
        ({"priority": "high"}, {}, 0),
        ({"priority": 1}, {"x-vllm-priority": "2"}, 2),
        ({"priority": 1}, {"x-vllm-priority": "soon"}, 1),
        ({"priority": 1}, {"x-vllm-priority": "2", "X-Pdrouter-Priority": "-4"}, -4),
    ],
    ids=str,
)
def test_priority(rig, told, body, headers, want):
    prefill, decode, front = rig.pair()
    assert front.post(chat(**body), headers=headers).status_code == 200
    assert [event.job.priority for event in told(m.Arrived)] == [want]
    for call in prefill.served + decode.served:
        assert call.body.get("priority") == body.get("priority")
        assert "x-pdrouter-priority" not in call.headers


def test_a_bad_priority_header_is_refused(rig):
    prefill, _, front = rig.pair()
    for value in ("", "high", "1.5", "1000001", "9" * 5000):
        response = front.post(headers={"x-pdrouter-priority": value})
        assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_priority")
    assert not prefill.calls


@pytest.mark.parametrize("reason", [Refusal.LATE, Refusal.DISPLACED])
def test_admissions_refusals_ask_for_a_retry(rig, monkeypatch, reason):
    *_, front = rig.pair()

    def refuse(_, event, now):
        return [m.Refuse(event.job.id, reason)] if isinstance(event, m.Arrived) else []

    monkeypatch.setattr(Dispatcher, "handle", refuse)
    response = front.post()
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert response.json()["error"]["code"] == reason
