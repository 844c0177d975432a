"""A checkpoint's own tokenizer and chat template."""

import inspect
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from pdrouter.worker.engine import markup
from pdrouter.worker.engine.markup import END_THINK, THINK
from pdrouter.worker.engine.model import Conversation
from pdrouter.worker.torch_runner.grammar import Compiler

Json = dict[str, Any]

PROBE = "a_probe"
HELLO = {"role": "user", "content": "Hello"}
CALL_EXAMPLE = markup.call_text("NAME", "{...}")
TOOLS_TEXT = f"To use one of these functions, write {CALL_EXAMPLE}."


class CheckpointTokenizer:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        self._tokenizer = tokenizer
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self.vocabulary_size: int = model.get_input_embeddings().num_embeddings
        configured = model.generation_config.eos_token_id
        ends = [tokenizer.eos_token_id, *(configured if type(configured) is list else [configured])]
        self.end_tokens = frozenset(
            token for token in ends if token is not None and token < self.vocabulary_size
        )
        added = tokenizer.added_tokens_decoder
        self._tags = {own.content: id_ for id_, own in added.items() if own.content in markup.TAGS}
        special = {id_ for id_, own in added.items() if own.special}
        # The parser must see the tags, even where they are special tokens.
        self._skipped = special.union(tokenizer.all_special_ids) - set(self._tags.values())
        self.opens_reasoning = THINK in self._tags
        self.compiler = Compiler(tokenizer, self.vocabulary_size, self.end_tokens, self._tags)

    def render(self, conversation: Conversation) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError("this model has none. Use /v1/completions")
        if reserved := self._reserved & conversation.template_variables.keys():
            raise ValueError(f"`chat_template_kwargs` may not set {min(reserved)!r}")
        messages, tools = conversation.messages, conversation.tools
        try:
            is_late = any(message["role"] == "system" for message in messages[1:])
            if is_late and not self._template_has_late_system:
                messages = _with_system_first(messages)
            has_tools = tools or any("tool_calls" in message for message in messages)
            if has_tools and not self._template_has_tools:
                messages, tools = _with_tools_as_text(messages, tools), []
            text: str = self._tokenizer.apply_chat_template(
                [_for_template(message) for message in messages],
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **conversation.template_variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(str(error)[:300]) from None
        return text

    @cached_property
    def _template_has_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        function = {"name": PROBE, "description": "", "parameters": parameters}
        return self._shows_probe([HELLO], [{"type": "function", "function": function}])

    @cached_property
    def _template_has_late_system(self) -> bool:
        return self._shows_probe([HELLO, {"role": "system", "content": PROBE}, HELLO])

    def _shows_probe(self, messages: list[Json], tools: list[Json] | None = None) -> bool:
        try:
            text: str = self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except TemplateError:
            return False
        return PROBE in text

    def in_reasoning(self, tokens: Sequence[int]) -> bool:
        opening = self._tags.get(THINK)
        if opening is None:
            return False
        marks = {opening, self._tags.get(END_THINK), *self.end_tokens}
        last = next((token for token in reversed(tokens) if token in marks), None)
        return bool(last == opening)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return tokens

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        if skip_special_tokens:
            tokens = [token for token in tokens if token not in self._skipped]
        text: str = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text


def _for_template(message: Json) -> Json:
    """Templates take a call's arguments as an object, and know reasoning by either name."""
    own = dict(message)
    if "reasoning" in own:
        own["reasoning_content"] = own["reasoning"]
    if "tool_calls" in own:
        own["tool_calls"] = [
            call | {"function": _decoded(call["function"])} for call in own["tool_calls"]
        ]
    return own


def _decoded(function: Json) -> Json:
    try:
        return function | {"arguments": json.loads(function["arguments"] or "{}")}
    except ValueError:
        return function  # A call that was cut stays text.


def _with_tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that knows no tools, and would drop them unseen."""
    plain = [
        {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        if message["role"] == "tool"
        else {"role": message["role"], "content": markup.content_and_calls(message)}
        for message in messages
    ]
    if not tools:
        return plain
    text = "\n".join([TOOLS_TEXT, *(json.dumps(tool["function"]) for tool in tools)])
    # In the first message, whatever its role: some templates refuse a system message.
    first = plain[0]["content"]
    joined = f"{first}\n\n{text}" if plain[0]["role"] == "system" else f"{text}\n\n{first}"
    return [plain[0] | {"content": joined}, *plain[1:]]


def _with_system_first(messages: list[Json]) -> list[Json]:
    """Agents send several system messages, and some in mid-conversation."""
    text = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": text}, *others]
