"""A checkpoint's own tokenizer and chat template."""

import inspect
from collections.abc import Sequence
from typing import Any

from pdrouter.worker.engine.model import Conversation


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

    def render(self, conversation: Conversation) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError("this model has none. Use /v1/completions")
        if reserved := self._reserved & conversation.template_variables.keys():
            raise ValueError(f"`chat_template_kwargs` may not set {min(reserved)!r}")
        try:
            text: str = self._tokenizer.apply_chat_template(
                conversation.messages,
                tokenize=False,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **conversation.template_variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(str(error)[:300]) from None
        return text

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return tokens

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return text
