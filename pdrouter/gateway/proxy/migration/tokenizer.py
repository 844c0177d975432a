"""A worker's tokenizer and chat template, through its /tokenize and /detokenize."""

from collections.abc import Awaitable, Callable

import msgspec

from pdrouter.engines.base import Api, Body
from pdrouter.gateway.proxy.migration.answer import CannotContinue

PROMPT_FIELDS = (
    "model",
    "prompt",
    "messages",
    "tools",
    "documents",
    "reasoning_effort",
    "chat_template",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
)


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Text(msgspec.Struct):
    prompt: str


class Tokenizer:
    def __init__(self, model: str | None, post: Callable[[Api, Body], Awaitable[bytes]]) -> None:
        self._model = model
        self._post = post

    async def prompt_of(self, body: Body) -> list[int]:
        """Of a chat or completions request."""
        fields = {name: body[name] for name in PROMPT_FIELDS if name in body}
        try:
            return msgspec.json.decode(await self._post(Api.TOKENIZE, fields), type=_Tokens).tokens
        except (ValueError, RecursionError):
            raise CannotContinue("the worker's /tokenize gave no tokens") from None

    async def encode(self, text: str) -> list[int]:
        bare: Body = {"model": self._model, "prompt": text, "add_special_tokens": False}
        return await self.prompt_of(bare) if text else []

    async def decode(self, ids: list[int]) -> str:
        """With the special tokens."""
        reply = await self._post(Api.DETOKENIZE, {"model": self._model, "tokens": ids})
        try:
            return msgspec.json.decode(reply, type=_Text).prompt
        except (ValueError, RecursionError):
            raise CannotContinue("the worker's /detokenize gave no text") from None
