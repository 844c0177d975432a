"""Anthropic's Messages API."""

from pdrouter.translate.messages.events import Writer, error
from pdrouter.translate.messages.request import to_chat

__all__ = ["Writer", "error", "to_chat"]
