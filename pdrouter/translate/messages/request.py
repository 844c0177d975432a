"""A Messages request as a chat request."""

import json
from typing import Literal

from msgspec import Struct

from pdrouter.translate import chat
from pdrouter.translate.chat import Json, Untranslatable

# Claude Code's first system block. It changes with each request, so no prefix would be cached.
BILLING_LINE = "x-anthropic-billing-header"
CHOICES = {"auto": "auto", "any": "required", "none": "none"}
UNREAD_BLOCKS = ("redacted_thinking", "tool_reference")


class Source(Struct):
    type: str = "base64"
    url: str = ""
    media_type: str = "image/jpeg"
    data: str = ""


class Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChange(Struct):
    name: str = ""
    definition: Tool | None = None


class Block(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    source: Source | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: "str | list[Block] | None" = None
    tool_name: str | None = None
    tool: ToolChange | None = None


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Format(Struct):
    schema: Json | None = None


class OutputConfig(Struct):
    effort: str | None = None
    format: Format | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class Request(Struct):
    messages: list[Message]
    system: str | list[Block] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    output_config: OutputConfig | None = None
    thinking: Thinking | None = None


def to_chat(body: Json) -> Json:
    request = chat.read(body, Request, "request")
    system = request.system if isinstance(request.system, str) else _system_text(request.system)
    messages = [{"role": "system", "content": system}] if system else []
    for message in request.messages:
        messages += _messages(message)
    fields = {
        "messages": messages,
        "max_tokens": body.get("max_tokens"),
        "stop": body.get("stop_sequences"),
        "tools": _tools(request) or None,
    }
    if body.get("stream"):
        # `message_start` has the prompt's length.
        fields["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    if choice := request.tool_choice:
        fields["tool_choice"] = CHOICES.get(choice.type) or chat.named_choice(choice.name)
        fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return chat.copied(body, chat.COMMON_FIELDS) | chat.given(fields | _output_fields(request))


def _output_fields(request: Request) -> Json:
    config, thinking = request.output_config or OutputConfig(), request.thinking
    fields: Json = {"reasoning_effort": config.effort}
    if config.format and config.format.schema:
        fields["response_format"] = chat.schema_format("json_schema", config.format.schema)
    if thinking and thinking.type == "disabled":
        fields["reasoning_effort"] = "none"
    elif thinking:
        # An effort would change vLLM's prompt. It ignores this field, and our worker reads it.
        fields["thinking"] = {"type": thinking.type}
        fields["thinking_token_budget"] = thinking.budget_tokens
    return fields


def _system_text(content: str | list[Block] | None) -> str:
    texts = [content] if isinstance(content, str) else [block.text for block in content or ()]
    return "".join(text for text in texts if text and not text.startswith(BILLING_LINE))


def _messages(message: Message) -> list[Json]:
    if message.role == "system":
        text = _system_text(message.content)
        return [{"role": "system", "content": text}] if text else []
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results: list[Json] = []
    parts: list[Json] = []
    calls: list[Json] = []
    thoughts: list[str] = []
    for block in message.content:
        if block.type == "tool_result":
            results += _results(block)
        elif block.type == "tool_use":
            arguments = json.dumps(block.input or {})
            calls.append(chat.tool_call(block.id or "", block.name or "", arguments))
        elif block.type == "thinking":
            thoughts.append(block.thinking or "")
        else:
            parts += _parts(block)
    own = {
        "role": message.role,
        "content": parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or None,
        "reasoning": "".join(thoughts) if thoughts else None,
        "tool_calls": calls or None,
    }
    return [*results, chat.given(own)] if parts or message.role == "assistant" else results


def _parts(block: Block) -> list[Json]:
    if block.type == "text":
        return [chat.text_part(block.text)] if block.text else []
    if block.type == "image" and (source := block.source):
        inline = f"data:{source.media_type};base64,{source.data}"
        return [chat.image_part(source.url if source.type == "url" else inline)]
    if block.type in UNREAD_BLOCKS:
        return []
    raise Untranslatable(f"chat has nothing for this {block.type[:40]!r} block", "messages")


def _results(result: Block) -> list[Json]:
    """A tool's message holds only text, so its images follow in a user's."""
    content = result.content or ""
    blocks = [Block("text", content)] if isinstance(content, str) else content
    head = {"role": "tool", "tool_call_id": result.tool_use_id or ""}
    messages: list[Json] = [
        head | {"content": "\n".join(block.text or "" for block in blocks if block.type == "text")}
    ]
    if images := [part for block in blocks if block.type == "image" for part in _parts(block)]:
        messages.append({"role": "user", "content": images})
    if found := [b.tool_name or b.name for b in blocks if b.type == "tool_reference"]:
        messages.append(head | {"content": [{"type": "tool_reference", "name": n} for n in found]})
    return messages


def _tools(request: Request) -> list[Json]:
    """Those in effect after the conversation's additions and removals."""
    tools = {tool.name: tool for tool in request.tools or ()}
    removed = set()
    for message in request.messages:
        for block in () if isinstance(message.content, str) else message.content:
            if (change := block.tool) is None:
                continue
            tool = change.definition or tools.get(change.name)
            if tool is None:
                raise Untranslatable(f"`tools` has no {change.name[:100]!r} to change", "messages")
            tools[tool.name] = tool
            if block.type == "tool_removal":
                removed.add(tool.name)
            else:
                removed.discard(tool.name)
                tool.defer_loading = tool.defer_loading if change.definition else None
    return [
        chat.function_tool(
            name,
            tool.description,
            tool.input_schema | {"type": tool.input_schema.get("type", "object")},
            strict=tool.strict,
            defer_loading=tool.defer_loading,
        )
        for name, tool in tools.items()
        if name not in removed
    ]
