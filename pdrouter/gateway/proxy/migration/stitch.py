"""Makes a continuation's events read as the rest of the stream that it took over."""

from dataclasses import dataclass
from os.path import commonprefix

from pdrouter.gateway.protocol.streams import Json, choices_of, delta_of


@dataclass(slots=True)
class Stitch:
    identity: Json
    sent_tokens: int  # What the client already has.
    added_prompt_tokens: int  # How much longer the continuation's prompt is.
    repeated: str = ""  # Sent text that the chat template trims, so that the model says it again.

    def mend(self, payload: Json) -> None:
        payload.update(self.identity)
        for choice in choices_of(payload):
            delta = delta_of(choice)
            delta.pop("role", None)
            if self.repeated and isinstance(text := delta.get("content"), str) and text:
                shared = len(commonprefix([text, self.repeated]))  # noqa: RUF071
                delta["content"] = text[shared:]
                self.repeated = self.repeated[shared:] if shared == len(text) else ""
        if isinstance(usage := payload.get("usage"), dict):
            self._mend_usage(usage)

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
