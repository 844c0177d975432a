"""A request's prompts as token ids."""

from collections.abc import Iterable
from typing import Any

import msgspec

from pdrouter.worker.api.bodies import MAX_CHOICES, Body, Message, Part, Tool
from pdrouter.worker.engine.model import Conversation, Model
from pdrouter.worker.errors import ApiError

# Text this much longer than the context is refused without the cost of tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 64


def tokenize(body: Body, model: Model) -> list[list[int]]:
    if ids := body.prompt_ids:
        check_token_ids(ids, model, "kv_transfer_params.prompt_token_ids")
        return [ids]
    if body.messages is not None:
        return [_encode(_render(body, body.messages, model), bool(body.add_special_tokens), model)]
    if not body.prompt:
        raise ApiError(400, "the prompt is empty. Send `prompt` or `messages`.", "prompt")
    single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    prompts = [body.prompt] if single else body.prompt
    if len(prompts) > MAX_CHOICES:
        raise ApiError(400, f"a request may have at most {MAX_CHOICES} prompts.", "prompt")
    return [_tokens(prompt, body.add_special_tokens is not False, model) for prompt in prompts]


def check_token_ids(tokens: Iterable[object], model: Model, param: str) -> None:
    size = model.tokenizer.vocabulary_size
    if not all(type(token) is int and 0 <= token < size for token in tokens):
        raise ApiError(400, f"token ids in `{param}` must be integers from 0 to {size - 1}.", param)


def _tokens(prompt: object, add_special_tokens: bool, model: Model) -> list[int]:
    if isinstance(prompt, str):
        return _encode(prompt, add_special_tokens, model)
    if not isinstance(prompt, list):
        raise ApiError(400, "each prompt must be text or a list of token ids.", "prompt")
    check_token_ids(prompt, model, "prompt")
    return prompt


def _encode(text: str, add_special_tokens: bool, model: Model) -> list[int]:
    if len(text) > model.max_length * MAX_CHARACTERS_PER_TOKEN:
        raise ApiError(
            400,
            f"this model's maximum context length is {model.max_length} tokens, and the prompt "
            f"has {len(text)} characters. Shorten it.",
        )
    tokens = model.tokenizer.encode(text, add_special_tokens)
    if max(tokens, default=0) >= model.tokenizer.vocabulary_size:
        raise ApiError(400, "the prompt has a special token that this model has no weights for.")
    return tokens


def _render(body: Body, messages: list[Message], model: Model) -> str:
    if body.continue_final_message and body.add_generation_prompt:
        raise ApiError(400, "`continue_final_message` needs `add_generation_prompt: false`.")
    conversation = Conversation(
        [_plain(message) for message in messages],
        [_without_nulls(tool) for tool in body.tools],
        body.add_generation_prompt,
        body.continue_final_message,
        body.template_variables,
    )
    try:
        return model.tokenizer.render(conversation)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"cannot apply the chat template: {error}", "messages") from None


def _without_nulls(tool: Tool) -> dict[str, Any]:
    fields = msgspec.structs.asdict(tool.function)
    function = {name: value for name, value in fields.items() if value is not None}
    return {"type": tool.type, "function": function}


def _plain(message: Message) -> dict[str, Any]:
    content = message.content or ""
    if isinstance(content, list):
        content = "\n".join(map(_text, content))
    role = "system" if message.role == "developer" else message.role
    others = {
        "name": message.name,
        "reasoning": message.reasoning or message.reasoning_content,
        "tool_calls": msgspec.to_builtins(message.tool_calls),
        "tool_call_id": message.tool_call_id,
    }
    return {"role": role, "content": content} | {key: own for key, own in others.items() if own}


def _text(part: Part) -> str:
    text = {"text": part.text, "tool_reference": part.name}.get(part.type)
    if text is None:
        raise ApiError(
            400,
            f"the built-in worker reads only text, and a part of type {part.type[:40]!r} has none.",
            "messages",
        )
    return text
