"""A server's own words for a failure, made fit to be kept in a result."""

import re

import msgspec

MAX_CHARACTERS = 200
ESCAPE = re.compile(r"\\+(?:u\w{4}|x\w{2}|.)")


def message_of(detail: str, key: str | None, prompt: str = "") -> str:
    """A server may quote what it was sent, so the key and each word of `prompt` are left out."""
    text = _message_in(detail)
    if key:
        text = text.replace(key, "...")
    if prompt:
        text = ESCAPE.sub(" ", text)[: 4 * MAX_CHARACTERS]
        text = re.sub(r"\w+", lambda word: "..." if word[0] in prompt else word[0], text)
        text = re.sub(r"\.\.\.(?:\W*\.\.\.)+", "...", text)
    return "".join(filter(str.isprintable, " ".join(text.split())))[:MAX_CHARACTERS]


def _message_in(detail: str) -> str:
    try:
        value = msgspec.json.decode(detail)
    except (ValueError, RecursionError):
        return detail
    while isinstance(value, dict):
        value = value.get("error") or value.get("message") or value.get("detail")
    return str(value or "")
