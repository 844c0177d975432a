"""`python -m pdrouter.gateway.kv_events.tokenizer_child NAME`: a tokenizer behind two pipes.

Each message is a length and that many bytes. A request is a body for /tokenize. A reply is packed
token ids, or empty if there are none. A first reply is empty, or says why loading failed.
"""

import json
import os
import sys
from array import array
from typing import Any, BinaryIO

LENGTH_BYTES = 4
MAX_COMPLAINT_CHARS = 300


def _tokenize(tokenizer: Any, body: dict[str, Any]) -> list[int]:
    text, is_chat = body.get("prompt"), "messages" in body
    if is_chat:
        variables = body.get("chat_template_kwargs", {})
        if "chat_template" in variables:  # A client's template is a program.
            return []
        text = tokenizer.apply_chat_template(
            [_plain(message) for message in body["messages"]],
            tools=body.get("tools"),
            tokenize=False,
            add_generation_prompt=body.get("add_generation_prompt", True),
            continue_final_message=body.get("continue_final_message", False),
            **variables,
        )
    special = body.get("add_special_tokens", not is_chat)
    tokens: list[int] = tokenizer.encode(text, add_special_tokens=special, verbose=False)
    return tokens


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """As engines hand a message to a template that expects text."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    for call in message.get("tool_calls") or ():
        if isinstance(arguments := call["function"].get("arguments"), str):
            call["function"]["arguments"] = json.loads(arguments or "{}")
    return message | {"content": content}


def _load(name: str) -> Any:
    sys.modules["torch"] = None  # type: ignore[assignment]  # It would cost seconds, for nothing.
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise RuntimeError("install the extra `pdrouter[tokenizer]`") from None
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _serve(name: str, requests: BinaryIO, replies: BinaryIO) -> None:
    def reply(message: bytes) -> None:
        replies.write(len(message).to_bytes(LENGTH_BYTES, "big") + message)
        replies.flush()

    try:
        tokenizer = _load(name)
    except Exception as error:
        reply(" ".join(f"{type(error).__name__}: {error}".split())[:MAX_COMPLAINT_CHARS].encode())
        return
    reply(b"")
    while length := requests.read(LENGTH_BYTES):
        request = requests.read(int.from_bytes(length, "big"))
        try:
            tokens = array("I", _tokenize(tokenizer, json.loads(request)))
        except Exception:  # A template may raise anything, and quote the prompt.
            tokens = array("I")
        reply(tokens.tobytes())


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # Whatever a library prints must stay out of the pipe.
        _serve(sys.argv[1], sys.stdin.buffer, pipe)
