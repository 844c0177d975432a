"""A gateway's status as plain text."""

from collections.abc import Iterable, Sequence

from pdrouter.gateway.protocol.admin import (
    LEARNED,
    Decision,
    Explanation,
    Latency,
    Status,
    WorkerStatus,
)
from pdrouter.output.columns import printable, table

MAX_DECISIONS = 10
NOTHING = "-"


def render(status: Status, url: str) -> str:
    sections = (
        _summary(status, url),
        _replicas(status),
        _pools(status),
        _workers(status),
        _speeds(status),
        _pairs(status),
        _flows(status),
        _latency(status),
        _decisions(status),
    )
    return _joined(sections)


def render_request(request: Explanation) -> str:
    times = [
        ("first token", _duration(request.predicted_ttft_ms), _duration(request.ttft_ms)),
        ("per output token", _duration(request.predicted_tpot_ms), _duration(request.tpot_ms)),
        ("in all", NOTHING, _duration(request.duration_ms)),
    ]
    candidates = (
        (
            option.worker,
            option.phase,
            _duration(option.predicted_ms),
            str(option.cached_tokens),
            "chosen" if option.chosen else (option.obstacle or "").replace("_", " "),
        )
        for option in request.candidates
    )
    failures = (
        (str(leg.attempt), leg.worker, leg.phase, leg.fault, _duration(leg.after_ms))
        for leg in request.failed_legs
    )
    sections = (
        _request_summary(request),
        table(("CANDIDATE", "PHASE", "PREDICTED", "CACHED TOKENS", "NOTE"), candidates),
        table(("LATENCY", "PREDICTED", "ACTUAL"), times)
        + _stages("Stages", request.ttft_stages_ms),
        table(("ATTEMPT", "WORKER", "PHASE", "FAULT", "AFTER"), failures),
    )
    return _joined(sections)


def _request_summary(request: Explanation) -> list[str]:
    outcome = " ".join(
        str(part) for part in (request.outcome, request.status, request.error) if part
    )
    cached = "" if request.cached_tokens is None else f", {request.cached_tokens:,} of them cached"
    return [
        f"Request {request.request_id} to {request.route}: {outcome}",
        f"Prompt: about {request.prompt_tokens:,} tokens{cached}; priority {request.priority}",
        f"Placement: {_path(request.prefill, request.decode) if request.decode else 'none'}",
        f"Why: {request.reason}",
    ]


def _joined(sections: Iterable[list[str]]) -> str:
    # Every line passes through here, so no field can be forgotten.
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _summary(status: Status, url: str) -> list[str]:
    traffic = status.traffic
    policies = " / ".join(dict.fromkeys((status.prefill_policy, status.decode_policy)))
    outcomes = ", ".join(f"{n} {outcome}" for outcome, n in traffic.outcomes.items() if n)
    return [
        f"{url} is {'ready' if status.ready else 'NOT READY: no worker or pair can serve'}",
        f"Models: {', '.join(status.models) or 'none'}",
        f"Routing: placement {status.placement}, policy {policies}",
        f"Now: {status.running} running, {status.queued} queued of {status.queue_limit}",
        f"Last {traffic.seconds:.3g} s: {traffic.requests_per_s:.2f} requests/s"
        + (f" ({outcomes})" if outcomes else ""),
    ]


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
            ",".join(pool.roles),
            pool.dialect,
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
    titles = ("WORKER", "POOL", "ROLE", "STATE", "REQUESTS", "TOKENS DUE", "KV USE", "HIT RATE")
    problems = [f"{w.name} at {w.url} {w.problem}" for w in workers if w.problem]
    return table(titles, map(_worker_row, workers)) + problems


def _worker_row(worker: WorkerStatus) -> Sequence[str]:
    reports = worker.state in ("healthy", "draining")
    return (
        worker.name,
        worker.pool,
        worker.role,
        "failing" if worker.state == "healthy" and worker.breaker_open else worker.state,
        f"{worker.inflight}" + (f" +{worker.other_requests}" if worker.other_requests else ""),
        str(worker.queued_tokens),
        f"{worker.kv_usage:.0%}" if reports else NOTHING,
        f"{worker.cache_hit_rate:.0%}" if reports else NOTHING,
    )


def _speeds(status: Status) -> list[str]:
    def row(worker: WorkerStatus) -> Sequence[str]:
        prefill, step, link = map(worker.learned.get, LEARNED)
        return worker.name, _rate(prefill), _duration(step and step * 1000), _rate(link)

    timed = (w for pool in status.pools for w in pool.workers if any(w.learned.values()))
    return table(("LEARNED SPEED", "PREFILL", "STEP", "LINK"), map(row, timed))


def _rate(tokens_per_s: float | None) -> str:
    return NOTHING if tokens_per_s is None else f"{tokens_per_s:,.0f} tokens/s"


def _pairs(status: Status) -> list[str]:
    pairs = status.pairs
    rows = (
        (
            _path(p.prefill, p.decode) + (f" and {p.pairs - 1:,} more" if p.pairs > 1 else ""),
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
        (_path(flow.prefill_pool, flow.decode_pool), str(n := flow.requests), f"{n / total:.0%}")
        for flow in flows
    )
    return table(("FLOW", "ANSWERED", "SHARE"), rows)


def _latency(status: Status) -> list[str]:
    rows = [_latency_row("first token", status.ttft), _latency_row("per output token", status.tpot)]
    lines = table(("LATENCY", "STREAMS", "P50", "P90", "P99", "TARGET", "WITHIN"), rows)
    lines += [
        f"The {name} target of {_duration(it.target_ms)} is OUT OF REACH, so routing ignores it. "
        "Raise it, or add faster workers."
        for name, it in (("TTFT", status.ttft), ("TPOT", status.tpot))
        if it.out_of_reach
    ]
    return lines + _stages("Mean stages", status.ttft_stages_ms)


def _stages(title: str, stages: dict[str, float]) -> list[str]:
    parts = (f"{stage.replace('_', ' ')} {_duration(ms)}" for stage, ms in stages.items())
    return [f"{title}: {' + '.join(parts)}"] if stages else []


def _latency_row(title: str, latency: Latency) -> Sequence[str]:
    times = (latency.p50_ms, latency.p90_ms, latency.p99_ms, latency.target_ms)
    within = NOTHING if latency.within_target is None else f"{latency.within_target:.1%}"
    return title, str(latency.samples), *map(_duration, times), within


def _decisions(status: Status) -> list[str]:
    rows = map(_decision_row, status.decisions[:MAX_DECISIONS])
    return table(("AGO", "OUTCOME", "PLACEMENT", "TTFT", "WHY"), rows)


def _decision_row(decision: Decision) -> Sequence[str]:
    status = decision.status or 0
    return (
        f"{decision.seconds_ago:.0f} s",
        f"{decision.outcome} {status}" if status >= 400 else decision.outcome,
        _path(decision.prefill, decision.decode) if decision.decode else NOTHING,
        _duration(decision.ttft_ms),
        decision.reason,
    )


def _path(prefill: str | None, decode: str) -> str:
    return f"{decode} whole" if prefill is None else f"{prefill} -> {decode}"


def _duration(ms: float | None) -> str:
    if ms is None:
        return NOTHING
    return f"{ms / 1000:.2f} s" if ms >= 1000 else f"{ms:.{0 if ms >= 10 else 1}f} ms"
