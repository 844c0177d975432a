"""Holds a real model's tokens to a schema or a tool call, with llguidance."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, hf
from torch import Tensor

from pdrouter.worker.engine.grammar import Form, Schema
from pdrouter.worker.engine.markup import CALL, END_CALL, END_THINK, THINK, call_head

# With free whitespace, a small model can write nothing else until its limit.
JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}


class TokenGrammar:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def fresh(self) -> "TokenGrammar":
        return TokenGrammar(self._matcher.deep_copy())

    def forbid(self, logits: Tensor) -> None:
        allowed = bytearray(self._matcher.compute_logit_bias()[: len(logits)])
        logits[torch.frombuffer(allowed, dtype=torch.uint8) == 0] = -torch.inf

    def accept(self, token: int) -> str | None:
        """Why the answer cannot go on, if it cannot."""
        self._matcher.consume_token(token)
        return _summary(self._matcher.get_error()) or None


class Compiler:
    def __init__(
        self, tokenizer: Any, size: int, end_tokens: frozenset[int], tags: Mapping[str, int]
    ) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._end_tokens = end_tokens
        self._tags = tags

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """It takes up to a second to build, which most workers never need."""
        size = max(self._size, len(self._tokenizer))
        return hf.from_tokenizer(self._tokenizer, size, sorted(self._end_tokens) or None)

    def compile(self, form: Form, in_reasoning: bool) -> TokenGrammar:
        grammar = LLMatcher.grammar_from_lark(self._lark(form, in_reasoning))
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise ValueError(_summary(matcher.get_error()))
        return TokenGrammar(matcher)

    def _lark(self, form: Form, in_reasoning: bool) -> str:
        thought = ""
        if THINK in self._tags and END_THINK in self._tags:
            thought = rf"/(?s:.*)/ {self._tag(END_THINK)} /\n{{0,2}}/"
            thought = thought if in_reasoning else f"({self._tag(THINK)} {thought})?"
        if form.schema is not None:
            return f"start: {thought} document\ndocument: {_json(form.schema)}"
        calls = [
            f"{json.dumps(call_head(name))} arguments{number}"
            for number, name in enumerate(form.functions)
        ]
        call = rf'{self._tag(CALL)} "\n" ({" | ".join(calls)}) "}}\n" {self._tag(END_CALL)}'
        rules = [
            f"arguments{number}: {_json(_closed(parameters))}"
            for number, parameters in enumerate(form.functions.values())
        ]
        return "\n".join([f"start: {thought} {call}", *rules])

    def _tag(self, tag: str) -> str:
        return f"<[{self._tags[tag]}]>" if tag in self._tags else json.dumps(tag)


def _json(schema: Schema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE})}"


def _closed(parameters: Schema) -> Schema:
    """A function takes no argument that it does not name, unless its schema says so."""
    named = parameters.get("properties")
    required = parameters.get("required", [])
    is_plain = parameters.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf"))
    if is_plain and type(named) is dict and type(required) is list:
        others = {name: True for name in required if type(name) is str and name not in named}
        return {"additionalProperties": False} | parameters | {"properties": named | others}
    return parameters


def _summary(error: str) -> str:
    return error.strip().partition("\n")[0][:300]
