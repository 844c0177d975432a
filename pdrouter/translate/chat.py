"""The pieces of a chat request, which both APIs are translated into."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

Json = dict[str, Any]
T = TypeVar("T")

# Fields that vLLM takes on all three routes, with one meaning.
COMMON_FIELDS = (
    "model",
    "stream",
    "temperature",
    "top_p",
    "top_k",
    "cache_salt",
    "chat_template_kwargs",
    "kv_transfer_params",
    "vllm_xargs",
    "watermarking",
)


class Untranslatable(ValueError):
    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


def read(value: object, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except (ValueError, RecursionError) as error:
        raise Untranslatable(f"invalid {what}: {error}") from None


def given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def copied(body: Json, names: Iterable[str]) -> Json:
    return given({name: body.get(name) for name in names})


def function_tool(name: str, description: str | None, parameters: Json | None, **more: Any) -> Json:
    function = {"name": name, "description": description, "parameters": parameters} | more
    return {"type": "function", "function": given(function)}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def schema_format(name: str, schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}
