"""A continued stream is right, or ends with an error."""

import json

import msgspec
import pytest

from pdrouter.engines.base import Api
from pdrouter.gateway.protocol.request import describe, parse, read_envelope
from pdrouter.gateway.proxy.migration import continuation, grammar, harmony, markup
from pdrouter.gateway.proxy.migration.answer import Answer, CannotContinue
from pdrouter.gateway.proxy.migration.stitch import Diverged, Stitch
from pdrouter.gateway.proxy.migration.transcript import Transcript
from tests.gateway.proxy.test_streams import ROLE, USAGE, assert_one_whole_answer, fleet
from tests.support.mock_engine import Call, chunk, sse
from tests.support.rig import answer, chat, text_in

STATEFUL = [{"presence_penalty": 1.5}, {"frequency_penalty": 0.5}, {"seed": 7}]


def cut_after(*texts):
    async def behaviour(call):
        await call._kv()
        await call.stream([ROLE, *(chunk({"content": text}) for text in texts)], len(texts) + 1)

    return behaviour


def last_body(engines):
    return engines[2].served[-1].body


def assert_ends_in_an_error(front, events, sent, cause):
    assert text_in(events) == sent
    assert cause in events[-1]["error"]["message"]
    assert front.metric("worker_breaker_open") == 0
    front.assert_idle()


@pytest.mark.parametrize("fields", STATEFUL)
@pytest.mark.parametrize("tokens_per_event", [1, 3])
def test_what_a_longer_prompt_would_change_is_asked_for_again(rig, fields, tokens_per_event):
    engines, front = fleet(rig)
    engines[1].once(lambda call: call.serve(5))
    engines[2].tokens_per_event = tokens_per_event
    body = chat(**fields, **USAGE)
    assert_one_whole_answer(front.events(body), 8)
    assert last_body(engines).items() >= body.items()
    front.assert_idle()


@pytest.mark.parametrize("fields", STATEFUL)
@pytest.mark.parametrize("sent", [answer(2) + " odd", answer(8) + " and"], ids=["other", "shorter"])
def test_if_that_gives_other_text_the_stream_ends_in_an_error(rig, fields, sent):
    engines, front = fleet(rig)
    engines[1].once(cut_after(sent))
    assert_ends_in_an_error(front, front.events(chat(**fields)), sent, next(iter(fields)))


def test_a_greedy_answer_that_is_read_back_in_other_tokens_is_asked_for_again(rig):
    engines, front = fleet(rig)
    engines[1].once(cut_after(answer(1), answer(2)[4:6], answer(2)[6:7]))
    assert_one_whole_answer(front.events(chat(temperature=0, **USAGE)), 8)


def test_a_greedy_answer_that_is_read_back_as_it_was_written_goes_on_at_once(rig):
    engines, front = fleet(rig)
    engines[1].once(lambda call: call.serve(4))
    assert_one_whole_answer(front.events(chat(temperature=0, seed=1, **USAGE)), 8)
    assert last_body(engines)["max_tokens"] == 5


def test_a_greedy_answer_that_its_engine_does_not_repeat_goes_on_from_the_sent_text(rig):
    engines, front = fleet(rig)
    engines[1].once(cut_after(" odd one"))
    events = front.events(chat(temperature=0, **USAGE))
    rest = answer(6, "<user>Tell me about herons.\n<assistant> odd one")
    assert_one_whole_answer(events, 8, " odd one" + rest)


@pytest.mark.parametrize("repeats", [True, False])
def test_a_template_that_opens_a_new_turn_never_starts_the_answer_again(rig, monkeypatch, repeats):
    prompts = Call.prompts

    def as_gpt_oss(call):
        call.body.pop("continue_final_message", None)
        return prompts(call)

    monkeypatch.setattr(Call, "prompts", as_gpt_oss)
    engines, front = fleet(rig)
    if repeats:
        engines[1].once(lambda call: call.serve(4))
        assert_one_whole_answer(front.events(chat(**USAGE)), 8)
    else:
        engines[1].once(cut_after(" odd one"))
        assert_ends_in_an_error(front, front.events(chat()), " odd one", "chat template")


def test_text_offsets_go_on(rig):
    engines, front = fleet(rig)
    engines[1].once(lambda call: call.serve(2))
    rest = {"index": 0, "text": " a", "logprobs": {"text_offset": [0]}, "finish_reason": "stop"}
    engines[2].behaviour = lambda call: call.stream([sse({"choices": [rest]})])
    events = front.events({"model": "m", "prompt": "red fox"}, "/v1/completions")
    assert events[-2]["choices"][0]["logprobs"]["text_offset"] == [8]


def test_an_unforeseen_error_ends_the_stream_and_is_logged(rig, monkeypatch, caplog):
    engines, front = fleet(rig)
    monkeypatch.setattr(continuation, "_extended", lambda *_: 1 / 0)
    engines[1].once(lambda call: call.serve(3))
    assert_ends_in_an_error(front, front.events(chat()), answer(2), "The gateway failed")
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()


@pytest.mark.parametrize(
    ("was", "delta"), [("reasoning", {"content": "b"}), ("content", {"reasoning": "b"})]
)
def test_a_parser_that_does_not_know_where_it_starts_is_found_out(was, delta):
    transcript = Transcript(describe(Api.CHAT, read_envelope({}, False), {}), 100)
    transcript.catch_up()
    with pytest.raises(Diverged):
        Stitch(transcript, open_channel=was).mend({"choices": [{"delta": delta, "token_ids": [1]}]})


@pytest.mark.parametrize(
    ("raw", "said", "has_grammar", "before"),
    [
        ("<think>Hm, <", {"reasoning": "Hm,"}, False, "<think>Hm,"),
        ("<think>Hm</think>Yes <tool", {"reasoning": "Hm", "content": "Yes"}, False, "Yes"),
        ('<think>Hm\n</think>\n{"a', {"reasoning": "Hm", "content": '{"a'}, True, "</think>"),
        ("<think>Hm</think>in", {"reasoning": "Hm", "content": "in"}, False, "</think>in"),
        ("a a a", {"content": "a a"}, False, None),
        ("<think>think", {"reasoning": "think"}, False, None),
    ],
)
def test_the_seam_is_the_last_sure_place_where_parsers_can_start(raw, said, has_grammar, before):
    sent = Answer()
    sent.add_choice({"delta": said})
    at = markup.find_seam(raw, sent, has_grammar).at
    assert raw[:at].endswith(before) if before else at == 0


@pytest.mark.parametrize(("api", "key"), [(Api.MESSAGES, "messages"), (Api.RESPONSES, "input")])
def test_half_a_character_survives_translation(api, key):
    messages = [{"role": "user", "content": "cut \ud83c"}]
    request = parse(api, read_envelope({}, False), json.dumps({key: messages}).encode(), 8)
    body = Transcript(request, 100).chat_request().body
    assert json.loads(msgspec.json.encode(body))["messages"] == messages


def test_cut_arguments_become_whole_json_wherever_they_end():
    whole = json.dumps({"a": ['x"]\\', {"b": 1, "é": [[]]}], "c": "{:,", "d": None})
    for end in range(len(whole) + 1):
        name, arguments = markup.marked_call("f", whole[:end])
        assert isinstance(json.loads(arguments), dict)
        assert markup.MARK in name or whole[:end].startswith(arguments.split(markup.MARK)[0])


@pytest.mark.parametrize("held_back", [0, 3])
def test_harmony_is_parsed_by_its_markers_and_not_by_text_that_spells_them(held_back):
    header = "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
    tokens = [("<|end|>", 1), (" is a marker", 2), ("<|end|>", 200007), (header, 3), ("{}", 4)]
    parser, got, text = (
        harmony.Parser("<|channel|>analysis<|message|>So ", [], True, "c"),
        Answer(),
        "",
    )
    for piece, token in [*tokens, ("", 200012)]:
        text += piece
        cut, finish = (len(text) - held_back, None) if piece else (len(text), "stop")
        choice = {"text": text[:cut], "token_ids": [token], "finish_reason": finish}
        text = text[cut:]
        got.add_choice(parser.chat_chunk({"choices": [choice]})["choices"][0])
    said = {"reasoning": "So <|end|> is a marker", (0, "name"): "f", (0, "arguments"): "{}"}
    assert (got.texts, got.finish_reason) == (said, "tool_calls")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "maxLength": 3},
        {"anyOf": [{"const": "ab"}, {"const": "ac"}]},
        {"$ref": "#"},
    ],
)
def test_no_grammar_is_made_that_could_break_its_schema(schema):
    with pytest.raises(CannotContinue):
        grammar.json_from('"a', schema)
