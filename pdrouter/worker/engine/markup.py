"""How reasoning and tool calls are written in a model's text: as Qwen and Hermes write them."""

import json
from collections.abc import Mapping
from typing import Any

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
TAGS = (THINK, END_THINK, CALL, END_CALL)


def call_head(name: str) -> str:
    """What stands between a call's tag and its arguments."""
    return f'{{"name": {json.dumps(name)}, "arguments": '


def call_text(name: str, arguments: str) -> str:
    return f"{CALL}{call_head(name)}{arguments}}}{END_CALL}"


def content_and_calls(message: Mapping[str, Any]) -> str:
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = "".join(call_text(each["name"], each["arguments"]) for each in functions)
    return f"{message.get('content') or ''}{calls}"
