"""What in a status needs an operator, in the words that the dashboard and the command share."""

from collections.abc import Iterator

from pdrouter.gateway.admin import watch
from pdrouter.gateway.admin.explain import counted
from pdrouter.gateway.protocol.admin import SEVERITY, SOUND, Problem, Status

MAX_SICK_WORKERS = 20
BROKEN_PAIRS = ("barred", "failed")


def add_problems(status: Status, long_waits: int) -> None:
    sick = [it for pool in status.pools for it in pool.workers if it.condition not in SOUND]
    sick.sort(key=lambda it: SEVERITY[it.condition])
    status.unlisted_problems = len(sick[MAX_SICK_WORKERS:])
    status.problems = [
        *_pools(status),
        *(
            Problem("worker", it.name, it.condition, it.cause or "awaits a probe", it.since_seconds)
            for it in sick[:MAX_SICK_WORKERS]
        ),
        *_waits(status, long_waits),
        *_pairs(status, {it.name for it in sick}),
        *_replicas(status),
    ]


def _pools(status: Status) -> Iterator[Problem]:
    for pool in status.pools:
        if pool.down_seconds is not None:
            cause = f"has 0 of {counted(len(pool.workers), 'worker')} up"
            yield Problem("pool", pool.name, "down", cause, pool.down_seconds)


def _waits(status: Status, count: int) -> Iterator[Problem]:
    if count and status.longest_waits:
        first = status.longest_waits[0]
        where = f"{first.step} on {first.worker}" if first.worker else "the queue"
        cause = f"no output for over {watch.LONG_WAIT_SECONDS:g} s; the longest is in {where}"
        seconds = round((first.waited_ms or 0) / 1000, 1)
        yield Problem("requests", counted(count, "request"), "waiting", cause, seconds)


def _pairs(status: Status, sick: set[str]) -> Iterator[Problem]:
    """Those that no sick worker explains."""
    flagged = (it for it in status.pairs.flagged if it.verdict in BROKEN_PAIRS)
    if broken := [it for it in flagged if sick.isdisjoint((it.prefill, it.decode))]:
        first, name = broken[0], counted(sum(it.pairs for it in broken), "pair")
        cause = f"{first.prefill} to {first.decode}: {first.detail}"
        yield Problem("pairs", name, first.verdict, cause)


def _replicas(status: Status) -> Iterator[Problem]:
    for replica in status.replicas:
        name = replica.address or "(not listed)"
        if not replica.processes:
            cause = "does not route with the others, and its requests are not shown"
            yield Problem("replica", name, replica.state, cause)
        elif replica.differences:
            yield Problem("replica", name, "differs", replica.differences[0])
