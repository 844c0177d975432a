"""Makes a continuation's chunks read as the rest of the stream that it took over.

Whatever the client has that the new worker's prompt lacks, that worker must write again. It is
compared and dropped, and only what follows is passed on.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from os.path import commonprefix

from pdrouter.gateway.protocol.streams import Json, choices_of, delta_of
from pdrouter.gateway.proxy.migration import harmony
from pdrouter.gateway.proxy.migration.answer import (
    CONTENT,
    REASONING,
    REASONING_FIELDS,
    CannotContinue,
    Channel,
    pieces_of,
)
from pdrouter.gateway.proxy.migration.transcript import UNREADABLE, Transcript


class Diverged(Exception):
    """The new worker's output does not go on from what the client was sent."""


def _nothing() -> None:
    pass


@dataclass(slots=True)
class Stitch:
    transcript: Transcript
    covered: dict[Channel, int] = field(default_factory=dict)  # Characters that its prompt holds.
    open_channel: Channel | None = None  # The text in which its prompt ends.
    sent_tokens: int = 0  # Those that the new worker does not generate.
    added_prompt_tokens: int = 0  # How much longer its prompt is.
    ids: list[int] | None = None  # The answer's, as the new worker has them, if they are known.
    prompt_ids: list[int] | None = None  # If given, the new worker must say that it read these.
    parser: harmony.Parser | None = None
    may_trim: bool = False  # Whether it need not repeat a last space.
    on_joined: Callable[[], None] = _nothing
    generated: int = 0  # Tokens, by their ids.
    way: str = ""  # The planner's name for it.
    _owed: dict[Channel, str] = field(init=False)
    _known_calls: int = field(init=False)
    _reasoning_tokens: int = field(init=False)
    _joined: bool = False

    def __post_init__(self) -> None:
        answer = self.transcript.answer
        self._owed = {c: text[self.covered.get(c, 0) :] for c, text in answer.texts.items()}
        self._known_calls = answer.calls
        self._reasoning_tokens = answer.reasoning_tokens if self.sent_tokens else 0

    @property
    def owes(self) -> bool:
        # Parsers keep or drop the spaces around a tool call by what else they have seen.
        is_loose = self.may_trim or self._known_calls
        texts = self._owed.items()
        return any(text.strip() if c == CONTENT and is_loose else text for c, text in texts)

    def mend(self, chunk: Json) -> bytes:
        """The client's events for one chunk. Raises Diverged."""
        self._note_prompt(chunk)
        try:
            if self.parser is not None:
                chunk = self.parser.chat_chunk(chunk)
            if not all(map(self._mend_choice, choices_of(chunk))):
                return b""
            if isinstance(usage := chunk.get("usage"), dict):
                self._mend_usage(usage)
            return self.transcript.write(chunk)
        except (CannotContinue, *UNREADABLE):
            raise Diverged from None

    def end(self) -> bytes:
        """Raises Diverged."""
        try:
            return self.transcript.end()
        except CannotContinue:
            raise Diverged from None

    def _note_prompt(self, chunk: Json) -> None:
        """An engine that does not take the ids answers from the start, with status 200."""
        read = None
        for holder in (chunk, *choices_of(chunk)):
            if holder.get("prompt_token_ids"):
                read, holder["prompt_token_ids"] = holder["prompt_token_ids"], None
        expected, self.prompt_ids = self.prompt_ids, None
        if expected is not None and read != expected:
            raise Diverged
        if read and self.ids == [] and not self.sent_tokens:
            self.transcript.answer.prompt_ids = read

    def _mend_choice(self, choice: Json) -> bool:
        """False if nothing of it is news."""
        answer, delta = self.transcript.answer, delta_of(choice)
        delta.pop("role", None)
        if ids := choice.get("token_ids") or []:
            choice["token_ids"] = None
            self.generated += len(ids)
            if self.ids is not None:
                self.ids += ids
        if any(map(delta.get, REASONING_FIELDS)):
            self._reasoning_tokens += len(ids)
        is_news = self._cut_repeated(choice)
        if (is_news or choice.get("finish_reason")) and not self._joined:
            if self.owes or (is_news and answer.finish_reason):
                raise Diverged
            self._join()
        if answer.finish_reason or not self._joined:
            return False
        answer.add_choice(choice)
        answer.text_events += is_news
        answer.reasoning_tokens = self._reasoning_tokens
        logprobs = choice.get("logprobs")
        if isinstance(logprobs, dict) and (offsets := logprobs.get("text_offset")):
            logprobs["text_offset"] = [at + self.covered.get(CONTENT, 0) for at in offsets]
        return bool(is_news or logprobs or choice.get("finish_reason"))

    def _cut_repeated(self, choice: Json) -> bool:
        """True if any text is left."""
        delta, is_news = delta_of(choice), False
        for channel, holder, key in pieces_of(choice):
            self._check_channel(channel)
            text, owed = holder.get(key) or "", self._owed.get(channel, "")
            if shared := len(commonprefix([text, owed[: len(text)]])):  # noqa: RUF071
                holder[key], self._owed[channel] = text[shared:], owed[shared:]
            if channel == CONTENT and self._known_calls and self.owes and holder[key].isspace():
                holder[key] = ""
            if channel == REASONING:
                delta.update(dict.fromkeys(filter(delta.get, REASONING_FIELDS), holder[key]))
            is_news |= bool(holder.get(key))
        if delta.get("tool_calls"):
            delta["tool_calls"] = calls = list(filter(None, map(self._rest, delta["tool_calls"])))
            is_news |= bool(calls)
            if not calls:
                del delta["tool_calls"]
        return is_news

    def _rest(self, call: Json) -> Json | None:
        """A call keeps the id under which the client knows it."""
        if call["index"] >= self._known_calls:
            return call
        function = {key: text for key, text in (call.get("function") or {}).items() if text}
        return {"index": call["index"], "function": function} if function else None

    def _check_channel(self, channel: Channel) -> None:
        """Some parsers do not learn from the prompt where they are. Leaving reasoning takes a token
        of markup, and nothing leads back to it."""
        was, self.open_channel = self.open_channel, None
        if (was, channel) == (CONTENT, REASONING) or (
            (was, channel) == (REASONING, CONTENT) and self.generated == 1
        ):
            raise Diverged

    def _join(self) -> None:
        self._joined, self._owed = True, {}
        self.transcript.answer.ids = [] if self.ids is None else self.ids
        on_joined, self.on_joined = self.on_joined, _nothing  # It refers back to this object.
        on_joined()

    def _mend_usage(self, usage: Json) -> None:
        prompt, completion = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if not (self.sent_tokens and isinstance(prompt, int) and isinstance(completion, int)):
            return
        prompt = max(0, prompt - self.added_prompt_tokens)
        completion += self.sent_tokens
        usage.update(
            prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion
        )
        details = usage.get("prompt_tokens_details")
        if isinstance(details, dict) and isinstance(details.get("cached_tokens"), int):
            details["cached_tokens"] = min(details["cached_tokens"], prompt)
        details = usage.get("completion_tokens_details")
        if self._reasoning_tokens and (self.parser or isinstance(details, dict)):
            counted = {"reasoning_tokens": self._reasoning_tokens}
            usage["completion_tokens_details"] = (details or {}) | counted
