"""A gateway's status as plain text."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from pdrouter.cli.request_text import (
    NOTHING,
    duration,
    ended_table,
    joined,
    path,
    running_table,
    stages,
)
from pdrouter.gateway.protocol.admin import (
    LEARNED,
    SEVERITY,
    Latency,
    Problem,
    Status,
    WorkerStatus,
)
from pdrouter.output.columns import table

MAX_DECISIONS = 10
MAX_NAMED_LAST = 5


def render(status: Status, url: str) -> str:
    sections = (
        _summary(status, url),
        _problems(status),
        _running(status),
        _replicas(status),
        _pools(status),
        _workers(status),
        _speeds(status),
        _pairs(status),
        _flows(status),
        _latency(status),
        _tenants(status),
        ended_table(status.decisions[:MAX_DECISIONS]),
        _reminder(status),
    )
    return joined(sections)


def _summary(status: Status, url: str) -> list[str]:
    traffic = status.traffic
    policies = " / ".join(dict.fromkeys((status.prefill_policy, status.decode_policy)))
    outcomes = ", ".join(f"{n} {outcome}" for outcome, n in traffic.outcomes.items() if n)
    state = "ready" if status.ready else "NOT READY: no worker or pair can serve"
    if status.ready and (count := len(status.problems) + status.unlisted_problems):
        state += f", with {count:,} PROBLEM{'' if count == 1 else 'S'}"
    is_own = status.viewer is not None and status.tenants
    whose = [f"Traffic: that of the tenant {status.viewer} alone"] if is_own else []
    return [
        f"{url} is {state}",
        f"Models: {', '.join(status.models) or 'none'}",
        f"Routing: placement {status.placement}, policy {policies}",
        f"Now: {status.running} running, {status.queued} queued of {status.queue_limit}",
        *whose,
        f"Last {traffic.seconds:.3g} s: {traffic.requests_per_s:.2f} requests/s"
        + (f" ({outcomes})" if outcomes else ""),
    ]


def _problems(status: Status) -> list[str]:
    rows = (
        (_subject(it), it.condition, _since(it.since_seconds), it.cause) for it in status.problems
    )
    lines = table(("PROBLEM", "STATE", "SINCE", "CAUSE"), rows)
    if status.unlisted_problems:
        lines.append(f"And {status.unlisted_problems:,} more workers, below.")
    return lines


def _subject(problem: Problem) -> str:
    return (
        problem.name
        if problem.about in ("requests", "pairs")
        else f"{problem.about} {problem.name}"
    )


def _since(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    began = datetime.now().astimezone() - timedelta(seconds=min(max(seconds, 0), 1e9))
    if seconds >= 3600:
        return f"{began:%Y-%m-%d %H:%M} ({seconds // 3600:.0f} h)"
    age = f"{seconds:.0f} s" if seconds < 120 else f"{seconds // 60:.0f} min"
    return f"{began:%H:%M:%S} ({age})"


def _reminder(status: Status) -> list[str]:
    """A terminal shows the end of a long text."""
    names = [f"{_subject(it)} {it.condition}" for it in status.problems]
    more = ", and more" if len(names) > MAX_NAMED_LAST else ""
    return (
        [f"Problems, listed at the top: {', '.join(names[:MAX_NAMED_LAST])}{more}."]
        if names
        else []
    )


def _running(status: Status) -> list[str]:
    lines = running_table(status.longest_waits)
    if lines and status.running + status.queued > len(status.longest_waits):
        lines.append("These have waited longest. `--list running` shows more.")
    return lines


def _tenants(status: Status) -> list[str]:
    rows = (
        (
            it.name,
            *(f"{count:,}" for count in (it.running, it.queued, it.ended, it.unanswered)),
            f"{it.gpu_seconds:,.1f}",
            *map(_share, (it.ttft_within_target, it.tpot_within_target)),
        )
        for it in status.tenants
    )
    counts = ("RUNNING", "QUEUED", "ENDED", "UNANSWERED", "GPU-SECONDS")
    return table(("TENANT", *counts, "TTFT WITHIN", "TPOT WITHIN"), rows)


def _replicas(status: Status) -> list[str]:
    named = [(replica.address or "(not listed)", replica) for replica in status.replicas]
    rows = ((name, it.state, str(it.processes or NOTHING)) for name, it in named)
    lines = table(("REPLICA", "STATE", "PROCESSES"), rows)
    differences = [f"{name} differs: {what}" for name, it in named for what in it.differences]
    if differences:
        differences.append(
            "Give every replica the same fleet file. Until then, the leader's holds."
        )
    if any(replica.state == "apart" for replica in status.replicas):
        differences.append("A replica that is apart may be routing alone. Its log says why.")
    return lines + differences


def _pools(status: Status) -> list[str]:
    rows = (
        (
            pool.name,
            ",".join(pool.roles) or NOTHING,
            pool.dialect or NOTHING,
            ",".join(pool.kv_dtypes) or NOTHING,
            f"{pool.workers_up}/{len(pool.workers)}",
            str(pool.requests),
            f"{pool.kv_usage:.0%}",
        )
        for pool in status.pools
    )
    return table(("POOL", "ROLE", "ENGINE", "KV TYPE", "UP", "REQUESTS", "KV USE"), rows)


def _workers(status: Status) -> list[str]:
    workers = [worker for pool in status.pools for worker in pool.workers]
    workers.sort(key=lambda worker: SEVERITY.get(worker.condition, 0))
    titles = ("WORKER", "POOL", "ROLE", "STATE", "REQUESTS", "TOKENS DUE", "KV USE", "HIT RATE")
    causes = [f"{w.name} at {w.url} {cause}" for w in workers if (cause := w.cause or w.problem)]
    return table((*titles, "REVISION"), map(_worker_row, workers)) + causes


def _worker_row(worker: WorkerStatus) -> Sequence[str]:
    reports = worker.state in ("healthy", "draining")
    return (
        worker.name,
        worker.pool,
        worker.role,
        worker.condition or worker.state,
        f"{worker.inflight}" + (f" +{worker.other_requests}" if worker.other_requests else ""),
        str(worker.queued_tokens),
        f"{worker.kv_usage:.0%}" if reports else NOTHING,
        f"{worker.cache_hit_rate:.0%}" if reports else NOTHING,
        worker.revision or NOTHING,
    )


def _speeds(status: Status) -> list[str]:
    def row(worker: WorkerStatus) -> Sequence[str]:
        prefill, step, link = map(worker.learned.get, LEARNED)
        return worker.name, _rate(prefill), duration(step and step * 1000), _rate(link)

    timed = (w for pool in status.pools for w in pool.workers if any(w.learned.values()))
    return table(("LEARNED SPEED", "PREFILL", "STEP", "LINK"), map(row, timed))


def _rate(tokens_per_s: float | None) -> str:
    return NOTHING if tokens_per_s is None else f"{tokens_per_s:,.0f} tokens/s"


def _pairs(status: Status) -> list[str]:
    pairs = status.pairs
    rows = (
        (
            path(p.prefill, p.decode) + (f" and {p.pairs - 1:,} more" if p.pairs > 1 else ""),
            p.verdict,
            p.detail,
        )
        for p in pairs.flagged
    )
    lines = table(("FLAGGED PAIR", "VERDICT", "WHY"), rows)
    if unlisted := pairs.flagged_count - sum(p.pairs for p in pairs.flagged):
        lines.append(f"And {unlisted:,} more.")
    if pairs.flagged:
        lines.append("No request is split over these. Others take it, or it is served whole.")
    lines += dict.fromkeys(f"Remedy: {p.remedy}." for p in pairs.flagged if p.remedy)
    if verdicts := ", ".join(f"{n} {verdict}" for verdict, n in pairs.verdicts.items()):
        lines.append(f"Pair probes: {verdicts}")
    return lines


def _flows(status: Status) -> list[str]:
    flows = status.traffic.flows
    total = max(1, sum(flow.requests for flow in flows))
    rows = (
        (path(flow.prefill_pool, flow.decode_pool), str(n := flow.requests), f"{n / total:.0%}")
        for flow in flows
    )
    return table(("FLOW", "ANSWERED", "SHARE"), rows)


def _latency(status: Status) -> list[str]:
    rows = [_latency_row("first token", status.ttft), _latency_row("per output token", status.tpot)]
    lines = table(("LATENCY", "STREAMS", "P50", "P90", "P99", "TARGET", "WITHIN"), rows)
    lines += [
        f"The {name} target of {duration(it.target_ms)} is OUT OF REACH, so routing ignores it. "
        "Raise it, or add faster workers."
        for name, it in (("TTFT", status.ttft), ("TPOT", status.tpot))
        if it.out_of_reach
    ]
    return lines + stages("Mean stages", status.ttft_stages_ms)


def _latency_row(title: str, latency: Latency) -> Sequence[str]:
    times = map(duration, (latency.p50_ms, latency.p90_ms, latency.p99_ms))
    target = duration(latency.target_ms)
    if latency.target_ms is not None and latency.target_ms_per_1k_tokens:
        target += f" + {duration(latency.target_ms_per_1k_tokens)} per 1,000 tokens"
    return title, str(latency.samples), *times, target, _share(latency.within_target)


def _share(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1%}"
