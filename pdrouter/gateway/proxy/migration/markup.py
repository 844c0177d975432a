"""An answer's raw text: what the model wrote, before the engine's parsers took the markup out."""

import re
from typing import Any, NamedTuple

from pdrouter.engines.base import Body, value_of
from pdrouter.gateway.protocol.streams import Json
from pdrouter.gateway.proxy.migration import harmony
from pdrouter.gateway.proxy.migration.answer import (
    CONTENT,
    REASONING,
    REASONING_FIELDS,
    Answer,
    CannotContinue,
    Channel,
)
from pdrouter.gateway.proxy.migration.tokenizer import Tokenizer

END_OF_REASONING = re.compile(rf"{re.escape(harmony.NEXT_MESSAGE)}|\s*(?:<[^<>]+>|\[/\w+\])")
MARK = "PDROUTERCUTHERE"  # No template escapes or trims it.
JSON_TOKEN = re.compile(r'("(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+)"?|[\[\]{}:,]')
CLOSERS = {"{": "}", "[": "]"}


class Seam(NamedTuple):
    """The last place in the raw text where an engine's parsers and grammar can start."""

    at: int
    starts: dict[Channel, int]  # Of the texts before it.

    def covered(self, answer: Answer, at: int) -> dict[Channel, int]:
        """How much of each text lies before `at`, which is the seam or a little sooner."""
        return {
            channel: min(at - start, len(_free_text(answer, channel)))
            for channel, start in self.starts.items()
            if at > start
        }

    def open_channel(self, answer: Answer, at: int) -> Channel | None:
        inside = (c for c, start in self.starts.items() if 0 < at - start <= len(answer[c]))
        return next(inside, None)


def find_seam(raw: str, answer: Answer, has_grammar: bool) -> Seam:
    """They can start in reasoning or in free text, and in no tool call."""
    at, starts = 0, dict[Channel, int]()
    for channel in (REASONING,) if has_grammar else (REASONING, CONTENT):
        if not (text := _free_text(answer, channel)):
            continue
        start = raw.find(text, at)
        # A wrong place shows when what follows is compared. Nothing follows the last text.
        is_last = not (answer.calls or (channel == REASONING and answer[CONTENT]))
        if start < 0 or (is_last and raw.find(text, start + 1) >= 0):
            break
        starts[channel], at = start, start + len(text)
        if channel == REASONING and not is_last and (end := END_OF_REASONING.match(raw, at)):
            at = end.end()
    return Seam(at, starts)


def _free_text(answer: Answer, channel: Channel) -> str:
    return answer.content_before_calls if channel == CONTENT and answer.calls else answer[channel]


async def spell(body: Body, answer: Answer, opening: str, tokenizer: Tokenizer) -> str:
    """The raw text of an answer that came without ids, by the model's chat template.

    `opening` is how its prompt ends. A template writes only whole messages, so the answer is
    completed, with a mark where it was cut.
    """
    if opening.endswith(harmony.OPENING):
        return harmony.spell(answer)
    messages = [*messages_of(body), _marked_message(answer)]
    whole = body | {"messages": messages, "add_generation_prompt": False}
    written, marked, _ = (await tokenizer.decode(await tokenizer.prompt_of(whole))).rpartition(MARK)
    _, opened, raw = written.rpartition(opening)
    if not (marked and opened and answer[REASONING].strip() in raw):
        raise CannotContinue("its chat template does not write an answer as the model does")
    if answer.calls:  # A template that writes JSON would have gone on as the arguments do.
        arguments = answer[answer.calls - 1, "arguments"]
        head, marked, _ = marked_call("", arguments)[1].rpartition(MARK)
        raw += arguments[len(head) :] if marked and raw.endswith(head) else ""
    return raw


def messages_of(body: Body) -> list[Any]:
    messages = value_of(body, "messages")
    if not (isinstance(messages, list) and messages and isinstance(messages[-1], dict)):
        raise CannotContinue("its messages could not be read")
    return messages


def message(reasoning: str, content: str) -> Json:
    thought = dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {}
    return {"role": "assistant", "content": content, **thought}


def _marked_message(answer: Answer) -> Json:
    reasoning, content = answer[REASONING], answer[CONTENT]
    if not answer.calls:
        return message(reasoning, content + MARK) if content else message(reasoning + MARK, "")
    functions = [(answer[n, "name"], answer[n, "arguments"]) for n in range(answer.calls)]
    functions.append(marked_call(*functions.pop()))
    calls = [
        {"id": f"call{n:05}", "type": "function", "function": {"name": name, "arguments": text}}
        for n, (name, text) in enumerate(functions)
    ]
    before = answer.content_before_calls
    return message(reasoning, before if before.strip() else "") | {"tool_calls": calls}


def marked_call(name: str, arguments: str) -> tuple[str, str]:
    """With whole JSON for arguments, which ends after their last string. The mark ends that."""
    closers, previous, last = "", "", None
    for token in JSON_TOKEN.finditer(arguments):
        if token[1]:
            is_key = closers.startswith("}") and previous != ":"
            last = token.end(1), ('":""' if is_key else '"') + closers
        elif token[0] in CLOSERS:
            closers = CLOSERS[token[0]] + closers
        elif token[0] in CLOSERS.values():
            closers = closers[1:]
        previous = token[0]
    return (name, arguments[: last[0]] + MARK + last[1]) if last else (name + MARK, "{}")
