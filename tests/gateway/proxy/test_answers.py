"""Replies that have status 200 and are not to be passed on as they are."""

import pytest

from tests.gateway.proxy.test_streams import named
from tests.support.rig import CHAT, chat, events_in, pool

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


@pytest.mark.parametrize(
    ("path", "aborted", "whole"),
    [
        (CHAT, *({"choices": [{"finish_reason": reason}]} for reason in ("abort", "stop"))),
        (MESSAGES, {"stop_reason": None}, {"stop_reason": "end_turn"}),
        (MESSAGES, {"content": []}, {"stop_reason": "end_turn"}),
        (RESPONSES, {"status": "cancelled"}, {"status": "completed"}),
    ],
)
def test_an_aborted_answer_is_asked_for_again(rig, path, aborted, whole):
    first, second = rig.engine(), rig.engine()
    front = rig.gateway(pool("both", first, second))
    first.behaviour = lambda call: call.reply(200, aborted)
    second.behaviour = lambda call: call.reply(200, whole)
    assert front.post(chat(), path).json() == whole
    assert first.served
    second.behaviour = first.behaviour
    response = front.post(chat(), path)
    assert (response.status_code, "aborted" in response.text) == (502, True)


def test_text_that_only_quotes_an_abort_is_an_answer(rig):
    _, decode, front = rig.pair()
    reply = {"choices": [{"text": '"finish_reason":"abort"', "finish_reason": "stop"}]}
    decode.behaviour = lambda call: call.reply(200, reply)
    assert front.post().json() == reply


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        (
            MESSAGES,
            [
                {"type": "content_block_delta", "delta": {"text": "a"}},
                {"type": "message_delta", "delta": {"stop_reason": None}},
                {"type": "message_stop"},
            ],
        ),
        (
            RESPONSES,
            [
                {"type": "response.output_text.delta", "delta": "a"},
                {"type": "response.completed", "response": {"status": "cancelled"}},
            ],
        ),
    ],
)
def test_an_aborted_stream_ends_in_an_error(rig, path, sent):
    engine = rig.engine()
    front = rig.gateway(pool("both", engine))
    engine.behaviour = lambda call: call.stream(list(map(named, sent)))
    ending = ["error", "response.failed"] if path == "/v1/responses" else ["error"]
    assert [event["type"] for event in front.events(chat(), path)] == [sent[0]["type"], *ending]


def test_an_answer_with_an_infinity_is_passed_on_without_its_handoff_fields(rig):
    _, decode, front = rig.pair()
    decode.behaviour = lambda call: call.reply(200, b'{"a":-Infinity,"kv_transfer_params":{}}')
    assert front.post().content == b'{"a":-Infinity}'


@pytest.mark.parametrize("stream", [False, True])
def test_with_no_figure_from_the_prefill_the_transfer_is_no_cache_hit(rig, stream):
    prefill, _, front = rig.pair()
    prefill.cached_tokens = None
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    response = front.post(chat(**options))
    last = events_in(response.text)[-2] if stream else response.json()
    assert response.headers["x-pdrouter-placement"] == "split"
    assert last["usage"]["prompt_tokens_details"] == {}


@pytest.mark.parametrize(("other", "status"), [(("n",), 400), (("alias", "m"), 200)])
def test_a_request_must_name_its_model_unless_there_is_only_one(rig, other, status):
    front = rig.gateway(pool("both", rig.engine(), rig.engine(models=other)))
    response = front.post({"prompt": "a"}, "/v1/completions")
    assert response.status_code == status
    assert ("model_required" in response.text) == (status == 400)
