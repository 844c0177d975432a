"""What a request's tokens depend on, and lists of token ids as the index takes them."""

import re
from array import array

import msgspec

from pdrouter.engines.base import Api, Body
from pdrouter.gateway.pacer import Steps

MAX_PROMPT_BYTES = 8 * 1024 * 1024
BYTES_A_STEP = 8192
TOKEN_IDS = re.compile(rb"\[\s*\d")
TOKENS_KEY = re.compile(rb'"tokens"\s*:\s*(?=\[)')
CHAT_FIELDS = (
    *("model", "messages", "tools", "tool_choice", "add_special_tokens", "add_generation_prompt"),
    *("continue_final_message", "chat_template_kwargs"),
)
# These change the tokens, or what they are cached under, in ways that /tokenize does not follow.
UNFOLLOWED_FIELDS = (
    *("chat_template", "documents", "extra_key", "lora_path", "prompt_embeds"),
    *("reasoning_effort", "truncate_prompt_tokens"),
)


class _Part(msgspec.Struct, gc=False):
    type: str = "text"


class _Message(msgspec.Struct, gc=False):
    content: msgspec.Raw = msgspec.Raw(b"null")


RAWS = msgspec.json.Decoder(list[msgspec.Raw])
MESSAGES = msgspec.json.Decoder(list[_Message])
PARTS = msgspec.json.Decoder(list[_Part])
IDS = msgspec.json.Decoder(list[int])


def prompt_of(api: Api, body: Body) -> Body | msgspec.Raw | None:
    """A body for /tokenize, or the token ids that the client gave. None if neither can be had."""
    if any(_given(body, name) is not None for name in UNFOLLOWED_FIELDS):
        return None
    if sum(len(raw) for raw in body.values() if isinstance(raw, msgspec.Raw)) > MAX_PROMPT_BYTES:
        return None
    try:
        if api is Api.CHAT:
            return _chat(body)
        return _completion(body) if api is Api.COMPLETIONS else None
    except ValueError:
        return None


def _given(body: Body, name: str) -> msgspec.Raw | None:
    """The gateway's own edits, such as the parts of a batch, hold plain values."""
    value = body.get(name)
    raw = value if isinstance(value, msgspec.Raw) else msgspec.Raw(msgspec.json.encode(value))
    return None if _opens(raw, b"null") else raw


def _opens(raw: msgspec.Raw, start: bytes) -> bool:
    return bytes(memoryview(raw)[: len(start)]) == start


def _chat(body: Body) -> Body | None:
    for message in MESSAGES.decode(_given(body, "messages") or b""):
        is_list = _opens(message.content, b"[")
        if is_list and any(part.type != "text" for part in PARTS.decode(message.content)):
            return None
    return {name: raw for name in CHAT_FIELDS if (raw := _given(body, name))}


def _completion(body: Body) -> Body | msgspec.Raw | None:
    prompt = _given(body, "prompt")
    if prompt and _opens(prompt, b"[") and not TOKEN_IDS.match(prompt):
        (prompt,) = RAWS.decode(prompt)
    if prompt is None or TOKEN_IDS.match(prompt):
        return prompt
    if not _opens(prompt, b'"'):
        return None
    names = ("model", "add_special_tokens")
    return {"prompt": prompt, **{name: raw for name in names if (raw := _given(body, name))}}


def pack_reply(reply: bytes) -> Steps[bytes]:
    """The tokens in a reply of /tokenize. Raises ValueError."""
    if (key := TOKENS_KEY.search(reply)) is None:  # A JSON decoder could not pause.
        raise ValueError("the reply has no tokens")
    return (yield from pack(reply, key.end()))


def pack(text: bytes, bracket: int = 0) -> Steps[bytes]:
    """The JSON list of token ids that opens at `bracket`, four bytes each. Raises ValueError."""
    tokens, start, last = array("I"), bracket + 1, text.index(b"]", bracket)
    while start < last:
        if (end := text.find(b",", start + BYTES_A_STEP, last)) < 0:
            end = last
        try:
            tokens.fromlist(IDS.decode(b"[%b]" % text[start:end]))
        except OverflowError:
            raise ValueError("a token id is out of range") from None
        start = end + 1
        yield
    return tokens.tobytes()
