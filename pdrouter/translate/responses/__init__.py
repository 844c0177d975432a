"""OpenAI's Responses API."""

from pdrouter.translate.responses.events import Writer, error
from pdrouter.translate.responses.request import input_items, to_chat

__all__ = ["Writer", "error", "input_items", "to_chat"]
