"""Responses and Messages requests as chat requests."""

import pytest

from pdrouter.translate import Untranslatable, messages, responses

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "find", "parameters": SCHEMA}}
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "find", "arguments": '{"city": "Oslo"}'},
}
NAMED = {"type": "function", "function": {"name": "find"}}
USER = {"role": "user", "content": "Hi"}
CHAT = [
    {"role": "system", "content": "Be brief."},
    USER,
    {"role": "assistant", "reasoning": "Hm.", "content": "Looking.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": "data:a/b;base64,QQ"}}],
    },
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "a/b", "data": "QQ"}}
MESSAGES = {
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: 17"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ],
    "messages": [
        USER,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                {"type": "redacted_thinking", "data": "x"},
                {"type": "text", "text": "Looking."},
                {"type": "tool_use", "id": "c1", "name": "find", "input": {"city": "Oslo"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "c1",
                    "content": [{"type": "text", "text": "Rain"}, IMAGE],
                }
            ],
        },
    ],
    "tools": [{"name": "find", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "find", "disable_parallel_tool_use": True},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "max_tokens": 9,
    "stop_sequences": ["END"],
    "top_p": 0.5,
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        USER,
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "call_id": "c1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:a/b;base64,QQ"}]},
    ],
    "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}, {"type": "web_search"}],
    "tool_choice": {"type": "function", "name": "find"},
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "name": "json_schema", "schema": SCHEMA}},
    "max_output_tokens": 9,
    "stop": ["END"],
    "top_p": 0.5,
}


@pytest.mark.parametrize(("api", "body"), [(messages, MESSAGES), (responses, RESPONSES)])
def test_one_conversation_is_one_chat_request_from_either_api(api, body):
    assert api.to_chat(body) == {
        "messages": CHAT,
        "tools": [TOOL],
        "tool_choice": NAMED,
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "json_schema", "schema": SCHEMA},
        },
        "max_tokens": 9,
        "stop": ["END"],
        "top_p": 0.5,
    }


FIND = RESPONSES["tools"][0]
MAIL = {"type": "namespace", "name": "mail", "tools": [FIND]}
REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "find"}}
UNFINISHED = {"role": "assistant", "content": "Once", "status": "incomplete"}


@pytest.mark.parametrize(
    ("api", "fields", "key", "want"),
    [
        (messages, {"thinking": {"type": "disabled"}}, "reasoning_effort", "none"),
        (messages, {"thinking": {"type": "adaptive"}}, "reasoning_effort", None),
        (
            messages,
            {"thinking": {"type": "enabled", "budget_tokens": 7}},
            "thinking_token_budget",
            7,
        ),
        (messages, {"tool_choice": {"type": "any"}}, "tool_choice", "required"),
        (
            messages,
            {"tools": MESSAGES["tools"], "messages": [{"role": "system", "content": [REMOVAL]}]},
            "tools",
            None,
        ),
        (
            responses,
            {"tools": [{"type": "web_search"}], "tool_choice": "auto"},
            "tool_choice",
            None,
        ),
        (
            responses,
            {"tools": [MAIL], "tool_choice": RESPONSES["tool_choice"]},
            "tool_choice",
            {"type": "function", "function": {"name": "mail__find"}},
        ),
        (responses, {"input": [USER, UNFINISHED]}, "continue_final_message", True),
        (responses, {"stream": True}, "stream_options", {"include_usage": True}),
    ],
)
def test_fields(api, fields, key, want):
    assert api.to_chat({"input": "Hi", "messages": [USER]} | fields).get(key) == want


def test_history_comes_between_the_new_instructions_and_the_new_input():
    body = RESPONSES | {"previous_response_id": "r", "input": RESPONSES["input"][4:]}
    assert responses.to_chat(body, RESPONSES["input"][:4])["messages"] == CHAT


@pytest.mark.parametrize(
    ("api", "body", "cause"),
    [
        (messages, {}, "`messages`"),
        (messages, {"messages": [{"role": "tool", "content": ""}]}, r"messages\[0\].role"),
        (messages, {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
        (messages, {"messages": [{"role": "system", "content": [REMOVAL]}]}, "no 'find'"),
        (messages, {"messages": [], "tools": [{"name": "web_search"}]}, "input_schema"),
        (responses, {}, "`input`"),
        (responses, {"input": [{"type": "item_reference"}]}, "item_reference"),
        (responses, {"input": [USER | {"content": [{"type": "input_file"}]}]}, "input_file"),
        (responses, {"input": "", "previous_response_id": "r"}, "previous response"),
        (responses, {"input": "", "background": True}, "background"),
        (responses, {"input": "", "include": ["message.output_text.logprobs"]}, "log-prob"),
        (responses, {"input": "", "text": {"format": {"type": "json_schema"}}}, "schema"),
    ],
)
def test_what_chat_cannot_say_is_refused_by_name(api, body, cause):
    with pytest.raises(Untranslatable, match=cause):
        api.to_chat(body)


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


@pytest.mark.parametrize(("api", "body"), [(messages, MESSAGES), (responses, RESPONSES)])
def test_no_value_in_any_place_raises_another_error(api, body):
    refused = 0
    for path in paths(body):
        for new in (None, 1, "", "\ud83c", [], [None], {}, {"type": "text"}):
            try:
                assert isinstance(api.to_chat(replaced(body, path, new))["messages"], list)
            except Untranslatable:
                refused += 1
    assert refused
