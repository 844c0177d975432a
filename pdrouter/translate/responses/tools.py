"""The tools of Responses as chat's functions."""

import json
from collections.abc import Iterator

from msgspec import Struct

from pdrouter.translate import chat
from pdrouter.translate.chat import Json

# A custom tool takes plain text. The description is part of vLLM's prompt, so it must be this one.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The freeform text payload for this tool."}
    },
    "required": ["input"],
    "additionalProperties": False,
}


class Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    tools: "list[Tool] | None" = None  # Of a namespace.


def chat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def callable_tools(tools: list[Tool]) -> Iterator[tuple[str | None, Tool]]:
    """Each with its namespace. A hosted tool, such as web search, is not shown to the model."""
    for tool in tools:
        if tool.type == "namespace":
            yield from ((tool.name, own) for own in tool.tools or () if own.type == "function")
        elif tool.type in ("function", "custom"):
            yield None, tool


def function_of(namespace: str | None, tool: Tool) -> Json:
    if tool.type == "custom":
        return chat.function_tool(tool.name, tool.description, CUSTOM_PARAMETERS)
    return chat.function_tool(
        chat_name(namespace, tool.name),
        tool.description,
        tool.parameters,
        strict=tool.strict,
        defer_loading=tool.defer_loading,
    )


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    try:
        text = json.loads(arguments)["input"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return arguments
    return text if isinstance(text, str) else arguments
