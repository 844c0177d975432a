"""A sequence's tokens, for answers that share one prompt."""

from typing import overload


class SharedTokens:
    """Reads as one list. `prompt` is neither copied nor changed."""

    __slots__ = ("_answer", "_prompt")

    def __init__(self, prompt: list[int]) -> None:
        self._prompt = prompt
        self._answer: list[int] = []

    def append(self, token: int) -> None:
        self._answer.append(token)

    def __len__(self) -> int:
        return len(self._prompt) + len(self._answer)

    @overload
    def __getitem__(self, at: int) -> int: ...

    @overload
    def __getitem__(self, at: "slice[int | None, int | None, None]") -> list[int]: ...

    def __getitem__(self, at: "int | slice[int | None, int | None, None]") -> int | list[int]:
        edge = len(self._prompt)
        if isinstance(at, int):
            at = range(len(self))[at]
            return self._prompt[at] if at < edge else self._answer[at - edge]
        start, stop, _ = at.indices(len(self))
        return self._prompt[start:stop] + self._answer[max(start - edge, 0) : max(stop - edge, 0)]
