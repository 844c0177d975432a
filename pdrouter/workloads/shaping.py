"""Fits a workload to a model's context, and to a rate."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from pdrouter.errors import UsageError
from pdrouter.workloads.request import MAX_REQUESTS, Request


def cut_to_context(requests: Sequence[Request], context_tokens: int) -> list[Request]:
    """Cuts the end off a prompt that would not fit with its answer."""
    return [
        request
        if request.input_tokens + request.output_tokens <= context_tokens
        else _cut(request, context_tokens)
        for request in requests
    ]


def _cut(request: Request, context_tokens: int) -> Request:
    prompt = max(1, context_tokens - request.output_tokens)
    return replace(
        request,
        input_tokens=prompt,
        output_tokens=max(1, context_tokens - prompt),
        blocks=request.blocks[: -(-prompt // request.block_tokens)],
        cuts=tuple(cut for cut in request.cuts if cut * request.block_tokens <= prompt),
    )


def rate_of(requests: Sequence[Request]) -> float | None:
    """Requests a second, later turns included. None where they all start at once."""
    period = _period([request.at for request in requests if request.follows is None])
    return len(requests) / period if period else None


def _period(starts: Sequence[float]) -> float:
    """From the first arrival to the last, and one mean gap more: where a repeat would begin."""
    if len(starts) < 2:
        return 0.0
    return (max(starts) - min(starts)) * len(starts) / (len(starts) - 1)


def at_rate(
    requests: Sequence[Request], per_second: float, min_seconds: float = 0.0
) -> list[Request]:
    """The same requests, sent faster or slower, and repeated up to `min_seconds`.

    A repeat shares no prefix with an earlier one. Think times stay as they are, so a higher
    rate means more sessions at once. Requests that all start at once are spread evenly.
    """
    if not requests:
        return []
    if per_second * min_seconds > MAX_REQUESTS:
        raise UsageError(
            f"{per_second:g} requests a second for {min_seconds:g} s is more than "
            f"{MAX_REQUESTS:,} requests. Lower the rate or the duration."
        )
    period = len(requests) / per_second
    times = _scaled_times(requests, period)
    shaped = [replace(r, at=at) for at, r in zip(times, requests, strict=True)]
    repeats = math.ceil(min_seconds / period)
    if repeats > 1:
        once = shaped.copy()
        ids = [end(r.blocks) for r in requests if r.blocks for end in (min, max)] or [0]
        id_span = max(ids) - min(ids) + 1
        for repeat in range(1, repeats):
            _append_repeat(shaped, once, repeat * period, repeat * id_span, min_seconds)
    return shaped


def _scaled_times(requests: Sequence[Request], period: float) -> list[float]:
    starts = [request.at for request in requests if request.follows is None]
    if old_period := _period(starts):
        first, factor = min(starts), period / old_period
        return [(r.at - first) * factor if r.follows is None else r.at for r in requests]
    even = (period * place / len(starts) for place in range(len(starts)))
    return [next(even) if r.follows is None else r.at for r in requests]


def _append_repeat(
    shaped: list[Request], once: Sequence[Request], start: float, first_id: int, until: float
) -> None:
    moved: dict[int, int] = {}
    fresh = first_id.__add__
    for index, r in enumerate(once):
        if r.follows is None:
            at, follows = start + r.at, None
            if at >= until:
                continue
        elif r.follows in moved:
            at, follows = r.at, moved[r.follows]
        else:
            continue
        moved[index] = len(shaped)
        blocks = r.blocks and tuple(map(fresh, r.blocks))
        shaped.append(replace(r, at=at, blocks=blocks, follows=follows))


def numbered_from(requests: Sequence[Request], first: int) -> list[Request]:
    """For a place after `first` others, so that each turn still follows its own."""
    return [
        replace(r, follows=r.follows + first) if first and r.follows is not None else r
        for r in requests
    ]
