"""Both writers, held to the official SDKs' types and stream parsers, and cut at every event."""

import json
from itertools import count
from random import Random

import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from pdrouter.translate import Kind, Untranslatable, encode, messages, responses

RESPONSES_EVENT = TypeAdapter(ResponseStreamEvent)
MESSAGES_EVENT = TypeAdapter(RawMessageStreamEvent)
APIS = pytest.mark.parametrize("api", [responses, messages], ids=["responses", "messages"])
FUNCTION = {"type": "function", "name": "find", "parameters": {}, "strict": False}
BODY = {
    "tools": [
        FUNCTION,
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "mail", "description": "", "tools": [FUNCTION]},
    ]
}
USAGE = {"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
PIECES = ["a", " b", "\n\n", '"', "東", "\\", "data: ", "😀"]


def new_writer(api, first_id=0):
    ids = count(first_id)
    return api.Writer(BODY, lambda: str(next(ids)))


def chunk(delta=None, **ending):
    choices = [{"delta": delta or {}} | ending]
    return {"id": "c", "model": "m", "created": 1, "choices": choices}


def call_delta(arguments, index=0, name=None, call_id=None):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": call_id, "function": function}]}


def ending(reason="stop", **more):
    return [chunk(finish_reason=reason, **more), chunk() | {"choices": [], "usage": USAGE}]


def random_answer(random):
    """What is said, as (kind or function, text), and its chunks."""
    kinds = [kind for kind in ("reasoning", "content") if random.random() < 0.7]
    said, chunks = [], [chunk({"role": "assistant", "content": ""})]
    for kind in kinds:
        pieces = random.choices(PIECES, k=random.randint(1, 3))
        said.append((kind, "".join(pieces)))
        chunks += [chunk({kind: piece}) for piece in pieces]
    for index, name in enumerate(
        random.sample(["find", "mail__find", "patch"], random.randint(0, 3))
    ):
        arguments = json.dumps({"input": random.choice(PIECES)}, ensure_ascii=False)
        cut = random.randrange(len(arguments))
        said.append((name, arguments))
        chunks.append(chunk(call_delta(arguments[:cut], index, name, f"call{index}")))
        chunks.append(chunk(call_delta(arguments[cut:], index)))
    return said, chunks + ending()


def written(writer, chunks):
    return [event for each in chunks for event in writer.write(each)] + writer.end()


def over_the_wire(events):
    frames = [frame.split(b"\n") for frame in encode(events).split(b"\n\n")[:-1]]
    found = [json.loads(data.removeprefix(b"data: ")) for _, data in frames]
    assert [name.decode() for name, _ in frames] == [f"event: {e['type']}" for e in found]
    return found


def parse(api, events):
    events = over_the_wire(events)
    return parse_responses(events) if api is responses else parse_messages(events)


def parse_responses(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in events:
        parsed = state.handle_event(RESPONSES_EVENT.validate_python(event))
    response = parsed[0].response
    for index, item in enumerate(response.output):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item.id}
        frames = [event["type"] for event in own if "delta" not in event]
        assert len(frames) == len(set(frames)) == (5 if hasattr(item, "content") else 3)
        text = item.content[0].text if hasattr(item, "content") else None
        text = text or getattr(item, "arguments", None) or item.input
        assert "".join(event.get("delta", "") for event in own) == text
    return response


def parse_messages(events):
    message, buffers = None, {}
    for event in events:
        parsed = MESSAGES_EVENT.validate_python(event)
        message = accumulate_event(event=parsed, current_snapshot=message, json_bufs=buffers)
    frames = [(e["type"], e.get("index")) for e in events if e["type"] != "content_block_delta"]
    blocks = range(len(message.content))
    assert frames == [
        ("message_start", None),
        *((f"content_block_{edge}", index) for index in blocks for edge in ("start", "stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]
    signatures = [event for event in events if "signature" in event.get("delta", {})]
    assert len(signatures) == sum(block.type == "thinking" for block in message.content)
    return message


def said_in(answer):
    said = []
    for item in answer.output if isinstance(answer, Response) else answer.content:
        match item.type:
            case "reasoning" | "message":
                said.append((item.type.replace("message", "content"), item.content[0].text))
            case "thinking":
                said.append(("reasoning", item.thinking))
            case "text":
                said.append(("content", item.text))
            case "function_call":
                said.append(("__".join(filter(None, [item.namespace, item.name])), item.arguments))
            case _:
                value = item.input if item.type == "tool_use" else {"input": item.input}
                said.append((item.name, json.dumps(value, ensure_ascii=False)))
    return said


def without_ids(events):
    return [(event["type"], event.get("output_index", event.get("index"))) for event in events]


@APIS
@pytest.mark.parametrize("seed", range(8))
def test_a_stream_cut_at_any_event_is_finished_as_if_it_had_not_been(api, seed):
    said, chunks = random_answer(Random(seed))
    first = new_writer(api)
    batches = [first.write(each) for each in chunks] + [first.end()]
    events = [event for batch in batches for event in batch]
    assert said_in(parse(api, events)) == said
    for cut in range(len(events) + 1):
        sent = over_the_wire(events[:cut])
        writer = new_writer(api, first_id=100)
        for event in sent:
            writer.follow(event)
        joined = sent + written(writer, unsaid(said, writer.parts))
        assert said_in(parse(api, joined)) == said
        assert set(without_ids(joined)) == set(without_ids(events))


def unsaid(said, parts):
    """The chunks of a continuation."""
    chunks = [chunk({"role": "assistant"})]
    for number, (kind, text) in enumerate(said):
        part = parts[number] if number < len(parts) else None
        rest = text.removeprefix(part.text) if part else text
        if kind in ("reasoning", "content"):
            chunks.append(chunk({kind: rest}))
        else:
            chunks.append(chunk(call_delta(rest, number, None if part else kind)))
    return chunks + ending()


@APIS
@pytest.mark.parametrize("seed", range(12))
def test_a_whole_reply_says_the_same(api, seed):
    said, _ = random_answer(Random(seed))
    message = {kind: text for kind, text in said if kind in ("reasoning", "content")}
    calls = [{"function": {"name": n, "arguments": text}} for n, text in said if n not in message]
    choice = {"message": message | {"tool_calls": calls}, "finish_reason": "stop"}
    reply = chunk() | {"choices": [choice], "usage": USAGE, "kv_transfer_params": {"a": 1}}
    answer = (Response if api is responses else Message)(**new_writer(api).whole(reply))
    assert said_in(answer) == (said or ([] if api is responses else [("content", "")]))
    assert answer.kv_transfer_params == {"a": 1}
    usage = answer.usage
    if api is responses:
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (9, 4)
    else:
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (5, 4)
    assert usage.output_tokens == 5


WHOLE_CALL, CUT_CALL = call_delta("{}", name="find"), call_delta('{"a', name="find")


@pytest.mark.parametrize(
    ("delta", "finish", "stop", "reason", "status"),
    [
        ({"content": "a"}, "stop", None, "end_turn", "completed"),
        ({"content": "a"}, "stop", 7, "end_turn", "completed"),
        ({"content": "a"}, "stop", "END", "stop_sequence", "completed"),
        ({"content": "a"}, "length", None, "max_tokens", "incomplete"),
        (WHOLE_CALL, "stop", None, "tool_use", "completed"),
        (WHOLE_CALL, "tool_calls", "END", "tool_use", "completed"),
        (CUT_CALL, "tool_calls", "END", "stop_sequence", "completed"),
        (CUT_CALL, "length", None, "max_tokens", "incomplete"),
    ],
)
def test_why_an_answer_ends(delta, finish, stop, reason, status):
    chunks = [chunk(delta), *ending(finish, stop_reason=stop)]
    assert parse(messages, written(new_writer(messages), chunks)).stop_reason == reason
    assert parse(responses, written(new_writer(responses), chunks)).status == status


@APIS
def test_text_inside_a_call_follows_it_and_a_repeated_name_opens_no_other(api):
    deltas = [call_delta('{"a"', name="find"), {"content": "x"}, call_delta(": 1}", name="find")]
    events = written(new_writer(api), [*map(chunk, deltas), *ending()])
    assert said_in(parse(api, events)) == [("find", '{"a": 1}'), ("content", "x")]


@APIS
@pytest.mark.parametrize(
    "chunks",
    [
        [chunk({"content": "a"})],
        [chunk({"content": "a"}), *ending("abort")],
        [chunk(call_delta("}")), *ending()],
        [{"error": {"message": "down"}}, *ending()],
        [chunk({"content": 5}), *ending()],
    ],
)
def test_a_cut_or_broken_answer_never_looks_whole(api, chunks):
    with pytest.raises(Untranslatable):
        written(new_writer(api), chunks)


def test_an_engines_own_item_is_kept_if_done_and_cannot_be_continued_if_open():
    item = {"type": "web_search_call", "id": "ws"}
    added = {"type": "response.output_item.added", "output_index": 0, "item": item}
    writer = new_writer(responses)
    writer.follow(added)
    assert writer.parts[0].kind is Kind.OTHER
    with pytest.raises(Untranslatable):
        writer.write(chunk({"content": "a"}))
    writer.follow(added | {"type": "response.output_item.done"})
    output = written(writer, [chunk({"content": "a"}), *ending()])[-1]["response"]["output"]
    assert [each["type"] for each in output] == ["web_search_call", "message"]


def test_a_failure_has_each_apis_form():
    writer = new_writer(responses)
    events = writer.write(chunk({"content": "a"})) + writer.fail(503, "gone")
    *_, error, failed = map(RESPONSES_EVENT.validate_python, over_the_wire(events))
    assert (error.type, error.error["message"], error.sequence_number) == ("error", "gone", 5)
    assert (failed.response.status, failed.response.error.message) == ("failed", "gone")
    assert failed.response.id == events[0]["response"]["id"]
    assert new_writer(messages).fail(503, "gone") == [
        {"type": "error", "error": {"type": "overloaded_error", "message": "gone"}}
    ]


@APIS
def test_half_a_character_is_escaped(api):
    events = over_the_wire(new_writer(api).write(chunk({"content": "\ud83c"})))
    assert "\\ud83c" in json.dumps(events[-1])
