"""Where a trace's load is highest."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

from msgspec.structs import replace

from pdrouter.workloads.request import Request

PEAK_SECONDS = 60.0


def busiest(requests: Sequence[Request], count: int) -> Sequence[Request]:
    """So many requests in a row, where the most work comes in the least time. They start at 0.

    Prompts and answers weigh the same in all, since either may be what limits a fleet.
    """
    if len(requests) <= count:
        return requests
    prompt = fmean(request.input_tokens for request in requests)
    answer = fmean(request.output_tokens for request in requests)
    work = [0.0, *accumulate(r.input_tokens / prompt + r.output_tokens / answer for r in requests)]

    def seconds_for_work(first: int) -> float:
        last = first + count
        return (requests[last - 1].at - requests[first].at) / (work[last] - work[first])

    first = min(range(len(requests) - count + 1), key=seconds_for_work)
    return [replace(r, at=r.at - requests[first].at) for r in requests[first : first + count]]


def peak_rate(requests: Sequence[Request], mean: float) -> float:
    """Requests a second in the busiest minute."""
    times = [request.at for request in requests]
    most = max(bisect_left(times, at + PEAK_SECONDS) - first for first, at in enumerate(times))
    return max(mean, most / PEAK_SECONDS)
