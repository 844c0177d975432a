"""Makes a continuation's events read as the rest of the stream that it took over."""

from dataclasses import dataclass
from os.path import commonprefix

from pdrouter.gateway.protocol.streams import Json, choices_of, delta_of


class Diverged(Exception):
    """A replay gave other output than the client was sent."""


@dataclass(slots=True)
class Stitch:
    identity: Json
    sent_tokens: int = 0  # Those that the client has, and the new worker does not generate.
    added_prompt_tokens: int = 0  # How much longer the continuation's prompt is.
    added_chars: int = 0
    repeated: str = ""  # Sent text that the new worker is expected to write again.
    is_replay: bool = False  # If so, it must.
    _matched: int = 0  # Characters of `repeated`.

    def mend(self, payload: Json) -> bool:
        """Edit an event that has output. False if the client has all of it already."""
        payload.update(self.identity)
        is_news = not choices_of(payload)
        for choice in choices_of(payload):
            delta_of(choice).pop("role", None)
            is_news |= self._matched == len(self.repeated) or self._cut_repeated(choice)
            logprobs = choice.get("logprobs")
            if isinstance(logprobs, dict) and (offsets := logprobs.get("text_offset")):
                logprobs["text_offset"] = [offset + self.added_chars for offset in offsets]
        if isinstance(usage := payload.get("usage"), dict):
            self._mend_usage(usage)
        return is_news

    def _cut_repeated(self, choice: Json) -> bool:
        """True if anything of it is left."""
        part, key = (choice, "text") if "text" in choice else (delta_of(choice), "content")
        text = str(part.get(key) or "")
        expected = self.repeated[self._matched : self._matched + len(text)]
        shared = len(commonprefix([text, expected]))  # noqa: RUF071
        self._matched += shared
        part[key] = text[shared:]
        is_news = bool(choice.get("finish_reason") or part[key] or any(delta_of(choice).values()))
        if is_news and self._matched < len(self.repeated):
            if self.is_replay:
                raise Diverged
            self._matched = len(self.repeated)
        return is_news

    def _mend_usage(self, usage: Json) -> None:
        prompt, completion = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if not (isinstance(prompt, int) and isinstance(completion, int)):
            return
        prompt = max(0, prompt - self.added_prompt_tokens)
        completion += self.sent_tokens
        usage.update(
            prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion
        )
        details = usage.get("prompt_tokens_details")
        if isinstance(details, dict) and isinstance(details.get("cached_tokens"), int):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)
