"""Tokens to text as they come, holding back only what may still change."""

from collections.abc import Sequence
from os.path import commonprefix

from pdrouter.worker.engine.model import Tokenizer

INCOMPLETE = "\ufffd"
CONTEXT_TOKENS = 4  # A token's text depends on those just before it: a leading space, a character.


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._decode = tokenizer.decode
        self._skip_special = skip_special
        self._window = list(prompt[-CONTEXT_TOKENS:])
        self._text = self._sent = self._decode(self._window, skip_special)

    def add(self, token: int) -> str:
        self._window.append(token)
        self._text = self._decode(self._window, self._skip_special)
        complete = self._text.rstrip(INCOMPLETE)
        if self._sent.startswith(complete):
            return ""
        new = self._unsent(complete)
        self._sent = complete
        if complete == self._text and len(self._window) > 2 * CONTEXT_TOKENS:
            self._shorten_window()
        return new

    def flush(self) -> str:
        """The stand-in for a character that will now never be completed."""
        return self._unsent(self._text)

    def _unsent(self, text: str) -> str:
        if text.startswith(self._sent):
            return text[len(self._sent) :]
        return text[len(commonprefix([text, self._sent])) :]  # noqa: RUF071

    def _shorten_window(self) -> None:
        # A window that starts inside a character can spoil the decoding of the bytes after it.
        for size in range(CONTEXT_TOKENS, 2 * CONTEXT_TOKENS):
            text = self._decode(self._window[-size:], self._skip_special)
            if not text.startswith(INCOMPLETE):
                self._window = self._window[-size:]
                self._text = self._sent = text
                return


class StopStrings:
    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def add(self, new: str) -> tuple[str, str | None]:
        """The text that may be sent, and the stop string that ends the answer, if one does."""
        if not self._stops:
            return new, None
        text = self._held + new
        # The first to be complete wins, so the result does not depend on where tokens divide.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start, stop = min(found)
            self._held = ""
            return text[: end if self._include_stop else start], stop
        cut = next((at for at in range(len(text)) if self._may_start_stop(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        return self._held

    def _may_start_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
