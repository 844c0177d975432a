"""Requests in the shapes that Claude Code 2.1, Codex 0.177 and OpenCode 1.19 send, through `up`."""

import json

import anthropic
import openai
import pytest

from tests.support.processes import MODEL, Server, wait_until

RULES = "Keep each change small, and say what you ran. " * 40
PARAMETERS = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"path": {"type": "string"}, "lines": {"type": "integer", "minimum": 1}},
    "required": ["path"],
    "additionalProperties": False,
}
READ = {"name": "read", "description": "Reads a file."}


@pytest.fixture(scope="module")
def up():
    with Server("up", "--emulate", "instant") as server:
        wait_until(lambda: "/dashboard" in server.log, 120)
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def gpt(up):
    with openai.OpenAI(base_url=f"{up.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def text(words, kind="text", **more):
    return {"type": kind, "text": words} | more


def test_claude_code(up):
    cached = {"cache_control": {"type": "ephemeral"}}
    client = anthropic.Anthropic(base_url=up.url, auth_token="none", max_retries=0)
    messages = [
        {"role": "user", "content": [text("A reminder."), text("Read the notes.")]},
        {"role": "system", "content": [text("The folder is empty.", **cached)]},
    ]

    def turn(**options):
        billing = text(f"x-anthropic-billing-header: turn={len(messages)};")
        with client.beta.messages.stream(
            model=MODEL,
            system=[billing, text(RULES, **cached)],
            messages=messages,
            tools=[
                READ | {"input_schema": PARAMETERS},
                {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True},
            ],
            max_tokens=32_000,
            thinking={"type": "adaptive", "display": "omitted"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": '{"device_id": "1"}'},
            betas=["claude-code-20250219"],
            extra_headers={"x-claude-code-session-id": "one"},
            **options,
        ) as stream:
            assert stream.response.headers["x-pdrouter-placement"] == "split"
            return stream.get_final_message()

    with client:
        first = turn(tool_choice={"type": "tool", "name": "read"})
        messages[1]["content"] = "The folder is empty."
        found = [text("Empty."), {"type": "tool_reference", "tool_name": "later"}]
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": found}
        messages.append({"role": "assistant", "content": first.to_dict()["content"]})
        messages.append({"role": "user", "content": [result | cached]})
        second = turn()
    assert [block.type for block in first.content] == ["thinking", "tool_use"]
    assert [block.type for block in second.content] == ["thinking", "text"]
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens - 16


def test_codex(gpt):
    function = {"type": "function", "strict": False, "parameters": PARAMETERS}
    items = [
        {"type": "message", "id": f"msg_{number}", "role": role, "content": content}
        for number, (role, content) in enumerate(
            [
                ("developer", [text(RULES, "input_text")]),
                ("developer", [text("No skills.", "input_text"), text("Read only.", "input_text")]),
                ("user", [text("Read the notes.", "input_text")]),
            ]
        )
    ]

    def turn(tool_choice):
        *_, last = gpt.responses.create(
            model=MODEL,
            stream=True,
            input=items,
            tools=[
                function | {"name": "run"},
                {"type": "namespace", "name": "files", "tools": [function | READ]},
                {"type": "web_search", "external_web_access": False},
            ],
            tool_choice=tool_choice,
            parallel_tool_calls=True,
            reasoning={"summary": "auto"},
            store=False,
            include=["reasoning.encrypted_content"],
            prompt_cache_key="two",
            extra_body={"client_metadata": {"thread_id": "two"}},
            extra_headers={"session-id": "two", "thread-id": "two"},
        )
        assert (last.type, last.response.status) == ("response.completed", "completed")
        return last.response

    thought, call = turn({"type": "function", "name": "read"}).output
    assert (call.namespace, call.name) == ("files", "read")
    assert "path" in json.loads(call.arguments)
    items += [thought.to_dict() | {"encrypted_content": None}, call.to_dict()]
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": "Empty."})
    assert [item.type for item in turn("auto").output] == ["reasoning", "message"]


def test_opencode(gpt):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": "Read it."}]

    def turn(tool_choice):
        with gpt.chat.completions.stream(
            model=MODEL,
            max_tokens=32_000,
            messages=messages,
            tools=[{"type": "function", "function": READ | {"parameters": PARAMETERS}}],
            tool_choice=tool_choice,
            stream_options={"include_usage": True},
            extra_headers={"x-session-affinity": "three", "x-session-id": "three"},
        ) as stream:
            return stream.get_final_completion().choices[0]

    first = turn("required")
    (call,) = first.message.tool_calls
    messages.append({"role": "assistant", "content": "", "tool_calls": [call.to_dict()]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "Empty."})
    second = turn("auto")
    assert (first.finish_reason, second.finish_reason) == ("tool_calls", "stop")
    assert second.message.content
