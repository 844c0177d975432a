"""MLPerf's score and its early-stopping rule, as `loadgen/results.cc` works them out."""

import bisect
import math
from collections.abc import Sequence

from pdrouter.workloads.request import Timing

LATE_SHARE = 0.01
RISK = 0.01  # That a system which is late that often passes.


def server_tokens_per_s(timings: Sequence[Timing]) -> float | None:
    """All tokens, over the time until the last query to be issued has ended."""
    if not timings:
        return None
    seconds = max(timings, key=lambda t: t.due).ended - min(timing.due for timing in timings)
    tokens = sum(timing.output_tokens for timing in timings if not timing.error)
    return tokens / seconds if seconds > 0 else None


def queries_needed(late: int) -> int:
    """The fewest queries of a valid run, if so many of them were over one limit."""
    counts = range(round(late / LATE_SHARE) + 1, round((2 * late + 10) / LATE_SHARE))
    return counts[bisect.bisect(counts, False, key=lambda n: _chance_of_at_most(late, n) < RISK)]


def _chance_of_at_most(late: int, queries: int) -> float:
    """The binomial distribution's tail, summed from its largest term down."""
    in_time = queries - late
    ways = math.lgamma(queries + 1) - math.lgamma(late + 1) - math.lgamma(in_time + 1)
    total = term = math.exp(ways + late * math.log(LATE_SHARE) + in_time * math.log1p(-LATE_SHARE))
    for count in range(late, 0, -1):
        term *= count / (queries - count + 1) * (1 - LATE_SHARE) / LATE_SHARE
        total += term
        if term <= total * 1e-12:
            break
    return total
