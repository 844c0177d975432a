"""Responses and Messages as chat, and chat's answers as theirs. No I/O.

`responses` and `messages` each have `to_chat(body)` and a `Writer`. They convert as vLLM does, so
that the chat request renders the prompt that vLLM's own route would have.
"""

from pdrouter.translate.chat import Json, Untranslatable
from pdrouter.translate.writer import Kind, Part, Writer, encode

__all__ = ["Json", "Kind", "Part", "Untranslatable", "Writer", "encode"]
