"""A Responses request as a chat request."""

from typing import Any, Literal

from msgspec import Struct

from pdrouter.translate import chat
from pdrouter.translate.chat import Json, Untranslatable
from pdrouter.translate.responses import tools
from pdrouter.translate.responses.tools import Tool

SAME_FIELDS = (
    *chat.COMMON_FIELDS,
    "frequency_penalty",
    "ignore_eos",
    "include_reasoning",
    "include_stop_str_in_output",
    "logit_bias",
    "min_p",
    "parallel_tool_calls",
    "presence_penalty",
    "priority",
    "repetition_penalty",
    "seed",
    "session_id",
    "skip_special_tokens",
    "stop",
    "stop_token_ids",
    "structured_outputs",
)
# They name something that a server keeps, or ask it to keep working with no client.
SERVER_FIELDS = ("background", "conversation", "prompt")
LOGPROBS = "message.output_text.logprobs"


class Content(Struct):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None


class Item(Struct):
    type: str = "message"
    role: str | None = None
    status: str | None = None
    content: str | list[Content] | None = None
    summary: list[Content] | None = None
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = None  # Text, but not in every kind of item.
    input: str = ""
    output: str | list[Content] | None = None


class NamedChoice(Struct):
    type: Literal["function", "custom"]
    name: str


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    schema: Json | None = None


class Text(Struct):
    format: Format | None = None


class Reasoning(Struct):
    effort: str | None = None


class Request(Struct):
    input: str | list[Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    request_id: str | None = None
    include: list[str] | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None


def input_items(body: Json) -> list[Json]:
    """Of a body that `to_chat` has taken."""
    sent = body["input"]
    return [{"role": "user", "content": sent}] if isinstance(sent, str) else list(sent)


def to_chat(body: Json, history: list[Json] | None = None) -> Json:
    """`history` is the input and output items of the responses up to `previous_response_id`."""
    request = chat.read(body, Request, "request")
    _check(body, request, history)
    items = chat.read(history or [], list[Item], "stored response")
    sent = request.input
    items += [Item(role="user", content=sent)] if isinstance(sent, str) else sent
    messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
    for item in items:
        _add(messages, item)
    fields = {
        "messages": messages,
        "max_tokens": body.get("max_output_tokens"),
        "response_format": _response_format((request.text or Text()).format),
        "stream_options": {"include_usage": True} if body.get("stream") else None,
    }
    if reasoning := request.reasoning:
        fields["reasoning_effort"] = reasoning.effort
        # An effort would change vLLM's prompt. It ignores this field, and our worker reads it.
        fields["thinking"] = None if reasoning.effort else {"type": "adaptive"}
    if sent and _is_unfinished(items[-1]):
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return chat.copied(body, SAME_FIELDS) | chat.given(fields | _tool_fields(request))


def _check(body: Json, request: Request, history: list[Json] | None) -> None:
    for name in SERVER_FIELDS:
        if body.get(name):
            raise Untranslatable(f"chat has nothing for `{name}`", name)
    if LOGPROBS in (request.include or ()):
        raise Untranslatable("log-probabilities are given only in chat and completions", "include")
    if request.previous_response_id and history is None:
        raise Untranslatable("the previous response is not here", "previous_response_id")


def _is_unfinished(item: Item) -> bool:
    return item.type in ("message", "reasoning") and item.status in ("in_progress", "incomplete")


def _add(messages: list[Json], item: Item) -> None:
    match item.type:
        case "message" if item.role == "assistant":
            _add_to_turn(messages, "content", _text(item.content))
        case "message" if item.role:
            messages.append({"role": item.role, "content": _content(item.content)})
        case "reasoning":
            _add_to_turn(messages, "reasoning", _text(item.content or item.summary))
        case "function_call" if isinstance(item.arguments, str):
            name = tools.chat_name(item.namespace, item.name)
            _add_call(messages, chat.tool_call(item.call_id, name, item.arguments))
        case "custom_tool_call":
            arguments = tools.custom_arguments(item.input)
            _add_call(messages, chat.tool_call(item.call_id, item.name, arguments))
        case "function_call_output" | "custom_tool_call_output":
            content = _content(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        case _:
            raise Untranslatable(f"chat has nothing for this {item.type[:40]!r} item", "input")


def _add_to_turn(messages: list[Json], key: str, value: object) -> None:
    """An assistant's reasoning, text and calls are several items, and one chat message."""
    if not messages or messages[-1]["role"] != "assistant" or key in messages[-1]:
        messages.append({"role": "assistant"})
    messages[-1][key] = value


def _add_call(messages: list[Json], call: Json) -> None:
    if messages and "tool_calls" in messages[-1]:
        messages[-1]["tool_calls"].append(call)
    else:
        _add_to_turn(messages, "tool_calls", [call])


def _text(content: str | list[Content] | None) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.text or part.refusal or "" for part in content or ())


def _content(content: str | list[Content] | None) -> str | list[Json]:
    return [_part(part) for part in content] if isinstance(content, list) else content or ""


def _part(part: Content) -> Json:
    if part.text is not None:
        return chat.text_part(part.text)
    if part.image_url is not None:
        return chat.image_part(part.image_url)
    raise Untranslatable(f"chat has nothing for this {part.type[:40]!r} part", "input")


def _response_format(wanted: Format | None) -> Json | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "json_object"}
    if wanted.schema is None:
        raise Untranslatable("`text.format` needs a `schema`", "text")
    return chat.schema_format(wanted.name, wanted.schema)


def _tool_fields(request: Request) -> Json:
    offered = list(tools.callable_tools(request.tools or []))
    fields: Json = {"tools": [tools.function_of(*each) for each in offered] or None}
    choice = request.tool_choice
    if isinstance(choice, NamedChoice):
        # A namespace's function may go by its own name, if no other tool has that.
        names = [tools.chat_name(space, t.name) for space, t in offered if t.name == choice.name]
        fields["tool_choice"] = chat.named_choice(names[0] if len(names) == 1 else choice.name)
    elif offered or choice == "required":
        fields["tool_choice"] = choice
    return fields
