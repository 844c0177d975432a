"""The prefixes that a gateway recorded, and the blocks that its prompts share by them."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass

MAX_PREFIXES = 5_000_000
MAX_CUTS = 256  # As the gateway, which keeps the first and the last.


@dataclass(slots=True)
class Prompt:
    tokens: int
    answer: int
    blocks: tuple[int, ...]  # A later turn adds those of the answer.
    cuts: tuple[int, ...]


@dataclass(slots=True, eq=False)
class Prefix:
    estimate: int  # Of its tokens, by the gateway.
    parent: "Prefix | None" = None
    # Once a prompt that has it is laid out:
    tokens: int = 0
    latest: Prompt | None = None  # That goes through it.
    unanswered: Prompt | None = None  # That ends at it, and that no later turn has followed.


class PrefixTree:
    def __init__(self) -> None:
        self._root = Prefix(0)
        self._by_id: dict[str, Prefix] = {}

    def add(self, prefixes: Iterable[tuple[str, int]]) -> Prefix | None:
        """The last of them. Lines may come in any order. Raises ValueError."""
        last = root = self._root
        for name, estimate in prefixes:
            if (prefix := self._by_id.get(name)) is None:
                prefix = Prefix(estimate, last) if estimate > last.estimate else last
                self._by_id[name] = prefix
            elif (prefix.parent or prefix).estimate < last.estimate < prefix.estimate:
                prefix.parent = last
            last = prefix
        if len(self._by_id) > MAX_PREFIXES:
            raise ValueError(
                f"it brings the trace over {MAX_PREFIXES:,} prefixes. Name fewer files"
            )
        return None if last is root else last


def lay_out(
    end: Prefix, tokens: int, answer: int, cached: int, size: int, first_id: int
) -> tuple[Prompt, int]:
    """The next prompt to be sent, and how many of its blocks are new. Their ids run from the first.

    The gateway knows where prefixes end in bytes, so those places are scaled to the true length.
    """
    fresh, known = [], end
    while known.latest is None and known.parent is not None:
        fresh.append(known)
        known = known.parent
    source, start = known.latest or Prompt(0, 0, (), ()), min(known.tokens, tokens)
    for prefix in fresh:
        share = (prefix.estimate - known.estimate) / (end.estimate - known.estimate)
        prefix.tokens = start + round(share * (tokens - start))
    # The engine's count shows how far two prompts go on alike between two prefixes.
    reach = max(start, min(cached, fresh[-1].tokens)) if fresh else start
    shared = source.blocks[: min(reach, source.tokens) // size]
    new = tokens // size - len(shared)
    ends = {prefix.tokens // size for prefix in fresh} - {0}
    cuts = sorted(ends.union(source.cuts[: bisect_right(source.cuts, start // size)]))
    del cuts[MAX_CUTS // 2 : -MAX_CUTS // 2]
    prompt = Prompt(tokens, answer, (*shared, *range(first_id, first_id + new)), tuple(cuts))
    # A turn is taken to quote the answer before it, unless it is too short, as after reasoning.
    if (before := known.unanswered) and fresh and tokens >= before.tokens + before.answer:
        if before.blocks == prompt.blocks[: len(before.blocks)]:
            before.blocks = prompt.blocks[: (before.tokens + before.answer) // size]
        known.unanswered = None
    for prefix in (known, *fresh):
        prefix.latest = prompt
    end.unanswered = prompt
    return prompt, new
