"""gpt-oss's Harmony format. An engine's parser for it cannot start inside a message, so the rest
of such an answer is asked for as a completion, and parsed here."""

import re

from pdrouter.engines.base import Body, value_of
from pdrouter.gateway.protocol.streams import Json, choices_of
from pdrouter.gateway.proxy.migration.answer import CONTENT, REASONING, Answer

OPENING = "<|start|>assistant"
NEXT_MESSAGE = f"<|end|>{OPENING}"
BODY = "<|message|>"
END = re.compile(r"<\|(?:end|call|return)\|>")
END_IDS = frozenset({200002, 200007, 200012})  # A message may spell them too, in other tokens.
CHANNEL = re.compile(r"<\|channel\|>(\w+)")
RECIPIENT = re.compile(r"to=([^\s<]+)")
FUNCTION = "functions."
SHARED_FIELDS = (
    "model",
    "stream",
    "stream_options",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "logit_bias",
    "allowed_token_ids",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "min_tokens",
    "priority",
    "cache_salt",
    "user",
    "vllm_xargs",
)


def completion(chat: Body, prompt: list[int]) -> Body:
    limit = value_of(chat, "max_completion_tokens") or value_of(chat, "max_tokens")
    own: Body = {"prompt": prompt, "max_tokens": limit, "skip_special_tokens": False}
    return {name: chat[name] for name in SHARED_FIELDS if name in chat} | own


def spell(answer: Answer) -> str:
    """As the model wrote it, with the last message left open."""
    messages = {
        "analysis": answer[REASONING],
        "commentary" if answer.calls else "final": answer[CONTENT],
    }
    written = [f"<|channel|>{channel}{BODY}{text}" for channel, text in messages.items() if text]
    for index in range(answer.calls):
        header = f"commentary to={FUNCTION}{answer[index, 'name']} <|constrain|>json"
        written.append(f"<|channel|>{header}{BODY}{answer[index, 'arguments']}")
    return NEXT_MESSAGE.join(written)


class Parser:
    """Turns the chunks of a completion into those of a chat. The first repeats `begun`."""

    def __init__(self, begun: str, ids: list[int], shows_reasoning: bool, call_id: str) -> None:
        self._unread = begun
        self._ends = sum(map(END_IDS.__contains__, ids))  # That have come as ids, and not as text.
        self._shows_reasoning = shows_reasoning
        self._call_id = call_id
        self._calls = 0
        self._field: str | None = None  # Of the delta, for the open message. "" drops its text.

    def chat_chunk(self, chunk: Json) -> Json:
        for choice in choices_of(chunk):
            finish, ids = choice.get("finish_reason"), choice.get("token_ids") or ()
            self._unread += choice.pop("text", None) or ""
            self._ends += sum(map(END_IDS.__contains__, ids))
            delta: Json = {}
            choice["delta"] = delta
            while self._read_header(delta) if self._field is None else self._read(delta, finish):
                pass
            if finish == "stop" and self._calls:
                choice["finish_reason"] = "tool_calls"
            choice.pop("prompt_token_ids", None)
        return chunk

    def _read_header(self, delta: Json) -> bool:
        if BODY not in self._unread:
            return False
        header, _, self._unread = self._unread.partition(BODY)
        channel, recipient = CHANNEL.search(header), RECIPIENT.search(header)
        if recipient and recipient[1].startswith(FUNCTION):
            function = {"name": recipient[1].removeprefix(FUNCTION), "arguments": ""}
            call = {"id": f"{self._call_id}-{self._calls}", "type": "function"}
            delta.setdefault("tool_calls", []).append(
                call | {"index": self._calls, "function": function}
            )
            self._field, self._calls = "tool_calls", self._calls + 1
        elif channel and channel[1] == "analysis":
            self._field = REASONING if self._shows_reasoning else ""
        else:
            self._field = "" if recipient else CONTENT
        return True

    def _read(self, delta: Json, finish: str | None) -> bool:
        """True if the message has ended."""
        end = END.search(self._unread) if self._ends else None
        if self._ends and not (end or finish):
            return False  # A stop string holds text back, and it may have cut the marker.
        text = self._unread[: end.start()] if end else self._unread
        if text and self._field == "tool_calls":
            bare = {"index": self._calls - 1, "function": {"arguments": ""}}
            delta.setdefault("tool_calls", [bare])[-1]["function"]["arguments"] += text
        elif text and self._field:
            delta[self._field] = delta.get(self._field, "") + text
        self._unread = self._unread[end.end() :] if end else ""
        if end:
            self._field, self._ends = None, self._ends - 1
        return end is not None
