"""Reasoning, tools, schemas, Responses and Messages on emulated workers, by the official SDKs."""

import json

import anthropic
import openai
import pytest
from jsonschema import validate
from openai.lib.streaming.chat import ChatCompletionStreamState

from pdrouter.worker.emulated.language import encode, expected_answer
from tests.worker.support import CHAT, HOLD, uncached, workers

ASK = [{"role": "user", "content": "Is it wet in Oslo?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 7}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
NAMES = ["weather", "tides"]
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in NAMES]
FORMAT = {"type": "json_schema", "name": "a", "schema": SCHEMA}
# One request in chat, Responses and Messages.
THINK = (
    {"reasoning_effort": "low"},
    {"reasoning": {"effort": "low"}},
    {"thinking": {"type": "adaptive"}},
)
OFFER = (
    {"tools": TOOLS},
    {"tools": [{"type": "function", **tool["function"]} for tool in TOOLS]},
    {"tools": [{"name": name, "input_schema": SCHEMA} for name in NAMES]},
)
REQUIRE = {"tool_choice": "required"}, {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}
NAME = (
    {"tool_choice": {"type": "function", "function": {"name": "tides"}}},
    {"tool_choice": {"type": "function", "name": "tides"}},
    {"tool_choice": {"type": "tool", "name": "tides"}},
)
SHAPE = (
    {"response_format": {"type": "json_schema", "json_schema": FORMAT}},
    {"text": {"format": FORMAT}},
    {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
)
BASE = (
    {"model": "m", "messages": ASK, "max_tokens": 400},
    {"model": "m", "input": ASK, "max_output_tokens": 400},
    {"model": "m", "messages": ASK, "max_tokens": 400},
)
KINDS = {
    "offered": [OFFER],
    "reasoning": [THINK, OFFER],
    "required": [THINK, OFFER, REQUIRE],
    "named": [OFFER, NAME],
    "schema": [SHAPE],
    "reasoned schema": [THINK, SHAPE],
}


@pytest.fixture(scope="module")
def pair():
    flags = "--emulate", "instant", "--served-model-name", "m", "--max-model-len", 4096
    with workers(flags, flags) as started:
        yield started
        for worker in started:
            worker.wait_idle()
            assert "Traceback" not in worker.log


@pytest.fixture(scope="module")
def worker(pair):
    return pair[1]


@pytest.fixture(scope="module")
def gpt(worker):
    with openai.OpenAI(base_url=f"{worker.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(worker):
    with anthropic.Anthropic(base_url=worker.url, api_key="none", max_retries=0) as client:
        yield client


def bodies(kind):
    rows = zip(BASE, *KINDS[kind], strict=True)
    return [{key: value for fields in row for key, value in fields.items()} for row in rows]


def chat_says(message):
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message.get("reasoning") or "", message["content"] or "", calls


def response_says(response):
    output = response.output
    thought = "".join(item.content[0].text for item in output if item.type == "reasoning")
    calls = [(c.name, json.loads(c.arguments)) for c in output if c.type == "function_call"]
    return thought, response.output_text, calls


def message_says(message):
    thought = "".join(getattr(block, "thinking", "") for block in message.content)
    text = "".join(getattr(block, "text", "") for block in message.content)
    return thought, text, [(b.name, b.input) for b in message.content if b.type == "tool_use"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_api_says_the_same_whole_streamed_and_split(pair, worker, gpt, claude, kind):
    chat, response, message = bodies(kind)
    (choice,) = worker.answer(chat)["choices"]
    said = thought, text, calls = chat_says(choice["message"])
    assert bool(thought) == (THINK in KINDS[kind])
    assert bool(calls) == (kind in ("required", "named")) != bool(text)
    assert choice["finish_reason"] == ("tool_calls" if kind == "required" else "stop")
    for name, arguments in calls:
        assert name in (["tides"] if kind == "named" else NAMES)
        validate(arguments, SCHEMA)
    if SHAPE in KINDS[kind]:
        validate(json.loads(text), SCHEMA)

    state = ChatCompletionStreamState()
    for chunk in gpt.chat.completions.create(**chat, stream=True):
        state.handle_chunk(chunk)
    assert chat_says(state.get_final_completion().choices[0].message.to_dict()) == said
    with gpt.responses.stream(**response) as stream:
        assert response_says(stream.get_final_response()) == said
    with claude.messages.stream(**message) as stream:
        assert message_says(stream.get_final_message()) == said

    def handoff(path, body, limit):
        salt = uncached({})
        reply = pair[0].http.post(path, json=body | salt | HOLD | {limit: 1}).json()
        return salt | {"kv_transfer_params": reply["kv_transfer_params"]}

    received = worker.prompt_tokens("external_kv_transfer")
    split = worker.answer(chat | handoff(CHAT, chat, "max_tokens"))
    assert chat_says(split["choices"][0]["message"]) == said
    extra = handoff("/v1/responses", response, "max_output_tokens")
    assert response_says(gpt.responses.create(**response, extra_body=extra)) == said
    extra = handoff("/v1/messages", message, "max_tokens")
    assert message_says(claude.messages.create(**message, extra_body=extra)) == said
    prompt_tokens = split["usage"]["prompt_tokens"]
    assert worker.prompt_tokens("external_kv_transfer") - received == 3 * (prompt_tokens - 1)
    del message["max_tokens"]
    assert claude.messages.count_tokens(**message).input_tokens == prompt_tokens


def resumed(worker, kind):
    """The answer's tokens, and what is said from the first few of them on."""
    body = bodies(kind)[0] | {"return_token_ids": True}
    reply = worker.answer(body)
    tokens = reply["choices"][0]["token_ids"]

    def resume(count):
        ids = reply["prompt_token_ids"] + tokens[:count]
        rest = worker.answer(body | {"kv_transfer_params": {"prompt_token_ids": ids}})
        assert rest["prompt_token_ids"] == ids
        return rest["choices"][0]

    return tokens, resume


@pytest.mark.parametrize("kind", ["reasoning", "required", "reasoned schema"])
def test_an_answer_resumes_from_ids_anywhere_in_its_reasoning(worker, kind):
    tokens, resume = resumed(worker, kind)
    thought, *rest = chat_says(resume(0)["message"])
    for count in range(1, tokens.index(*encode("</think>")) + 2):
        choice = resume(count)
        assert choice["token_ids"] == tokens[count:]
        assert chat_says(choice["message"]) == (thought[4 * count :], *rest)
    text = worker.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert text.startswith(f"{thought}</think>")
    assert encode(text) == tokens[:-1]


def test_a_grammar_starts_afresh_as_vllms_does(worker):
    _, resume = resumed(worker, "schema")
    validate(json.loads(resume(3)["message"]["content"]), SCHEMA)
    tokens, resume = resumed(worker, "named")
    assert resume(len(tokens) - 4)["token_ids"][:3] == tokens[:3]


def test_hidden_reasoning_hides_the_ids_too(worker):
    body = bodies("reasoning")[0] | {"return_token_ids": True, "include_reasoning": False}
    choices = [event["choices"][0] for event in worker.events(body)]
    assert not any(choice.get("token_ids") or "reasoning" in choice["delta"] for choice in choices)
    assert any(choice["delta"].get("content") for choice in choices)


def test_a_turn_after_a_tool_call_finds_that_call_in_the_cache(worker):
    body = uncached(bodies("required")[0])
    first = worker.answer(body)
    message = first["choices"][0]["message"]
    results = [{"role": "tool", "tool_call_id": call["id"]} for call in message["tool_calls"]]
    usage = worker.answer(body | {"messages": [*ASK, message, *results]})["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached == (first["usage"]["total_tokens"] - 1) // 16 * 16


def test_a_stored_response_is_read_continued_and_deleted(gpt):
    options = {"model": "m", "max_output_tokens": 3}
    with gpt.responses.stream(input=ASK, instructions="Be brief.", **options) as stream:
        first = stream.get_final_response()
    assert gpt.responses.retrieve(first.id).output_text == first.output_text
    talk, last = list(ASK), first
    for text in ("Why?", "And then?"):
        talk += [{"role": "assistant", "content": last.output_text}, ASK[0] | {"content": text}]
        previous, last = (
            last,
            gpt.responses.create(input=text, previous_response_id=last.id, **options),
        )
        assert last.output_text == expected_answer(talk, 3)
        gpt.responses.delete(previous.id)
    for gone in (first, gpt.responses.create(input="Hi", store=False, **options)):
        with pytest.raises(openai.NotFoundError, match=gone.id):
            gpt.responses.create(input="Hi", previous_response_id=gone.id, **options)
        with pytest.raises(openai.NotFoundError):
            gpt.responses.retrieve(gone.id)


UNFOLLOWABLE = {"text": {"format": FORMAT | {"schema": {"pattern": "a"}}}}
HUGE = {"text": {"format": FORMAT | {"schema": {"type": "number", "minimum": 10**400}}}}


@pytest.mark.parametrize(
    ("path", "body", "status", "kind", "cause"),
    [
        ("messages", BASE[2] | {"model": "x"}, 404, "not_found_error", "`x` does not exist"),
        ("messages", {"messages": ASK}, 400, "invalid_request_error", "max_tokens"),
        ("messages", BASE[2] | NAME[2], 400, "invalid_request_error", "tool_choice"),
        ("messages/count_tokens", {}, 400, "invalid_request_error", "messages"),
        ("responses", BASE[1] | {"background": True}, 400, "BadRequestError", "background"),
        ("responses", BASE[1] | UNFOLLOWABLE, 400, "BadRequestError", "`pattern`"),
        ("responses", BASE[1] | HUGE, 400, "BadRequestError", "cannot be written"),
        ("responses", BASE[1] | HOLD | {"stream": True}, 400, "BadRequestError", "KV handle"),
    ],
)
def test_refusals_have_their_apis_form(worker, path, body, status, kind, cause):
    reply = worker.http.post(f"/v1/{path}", json=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (status, kind)
    assert cause in reply.json()["error"]["message"]


def test_no_depth_of_a_schema_is_a_server_error(worker):
    tool = {"type": "function", "name": "f", "parameters": {"properties": {"a": {"const": "X"}}}}
    body = json.dumps(BASE[1] | {"tools": [tool], "max_output_tokens": 1} | REQUIRE[1])
    statuses = {
        worker.http.post(
            "/v1/responses", content=body.replace('"X"', "[" * n + "]" * n)
        ).status_code
        for n in (1, *range(950, 1000), 100_000)
    }
    assert statuses == {200, 400}


def test_half_a_character_in_a_conversation_is_replaced(worker):
    def ask(content):
        return [{"role": "tool", "content": content}]

    body = {"messages": ask("😀 \\ud83c \udf89 \ud83c"), "max_tokens": 3}
    (choice,) = worker.http.post(CHAT, content=json.dumps(body)).json()["choices"]
    assert choice["message"]["content"] == expected_answer(ask("😀 \\ud83c \ufffd \ufffd"), 3)
