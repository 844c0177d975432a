"""A gateway's requests as plain text: a list of them, or one in full."""

from collections.abc import Iterable, Sequence

from pdrouter.gateway.protocol.admin import RUNNING, Decision, Explanation, Listing
from pdrouter.output.columns import printable, table

NOTHING = "-"


def render_listing(listing: Listing) -> str:
    rows = listing.requests
    sections = (
        running_table([it for it in rows if it.outcome == RUNNING]),
        ended_table([it for it in rows if it.outcome != RUNNING]),
        [f"{len(rows):,} of {listing.total:,}. `--request ID` explains one."] if rows else [],
    )
    return joined(sections) or "No running or recent request fits."


def running_table(requests: Sequence[Decision]) -> list[str]:
    rows = (
        (
            f"{it.step} (flex)" if it.flex else it.step or NOTHING,
            it.worker or NOTHING,
            duration(it.waited_ms),
            duration(it.duration_ms),
            str(it.attempts or NOTHING),
        )
        for it in requests
    )
    titles = ("STEP", "WORKER", "NO OUTPUT FOR", "AGE", "ATTEMPT")
    return _table("RUNNING", requests, titles, rows)


def ended_table(requests: Sequence[Decision]) -> list[str]:
    rows = (
        (
            f"{it.seconds_ago:.0f} s",
            _outcome(it, it.status if (it.status or 0) >= 400 else None),
            path(it.prefill, it.decode) if it.decode else NOTHING,
            duration(it.ttft_ms),
            it.reason,
        )
        for it in requests
    )
    return _table("ENDED", requests, ("AGO", "OUTCOME", "PLACEMENT", "TTFT", "WHY"), rows)


def _table(
    title: str, requests: Sequence[Decision], titles: Sequence[str], rows: Iterable[Sequence[str]]
) -> list[str]:
    """Each row begins with the request's id, and its tenant where there are any."""
    width = 2 if any(it.tenant for it in requests) else 1
    names = ((it.request_id, it.tenant or NOTHING)[:width] for it in requests)
    cells = ((*name, *row) for name, row in zip(names, rows, strict=True))
    return table((*(title, "TENANT")[:width], *titles), cells)


def _outcome(request: Decision, *details: object) -> str:
    words = " ".join(str(part) for part in (request.outcome, *details) if part)
    return f"{words}, slow" if request.slow else words


def render_request(request: Explanation) -> str:
    times = [
        ("first token", duration(request.predicted_ttft_ms), duration(request.ttft_ms)),
        ("per output token", duration(request.predicted_tpot_ms), duration(request.tpot_ms)),
        ("in all", NOTHING, duration(request.duration_ms)),
    ]
    candidates = (
        (
            option.worker,
            option.phase,
            duration(option.predicted_ms),
            str(option.cached_tokens),
            "chosen" if option.chosen else (option.obstacle or "").replace("_", " "),
        )
        for option in request.candidates
    )
    sections = (
        _summary(request),
        _timeline(request),
        table(("CANDIDATE", "PHASE", "PREDICTED", "CACHED TOKENS", "NOTE"), candidates),
        table(("LATENCY", "PREDICTED", "ACTUAL"), times) + stages("Stages", request.ttft_stages_ms),
    )
    return joined(sections)


def _summary(request: Explanation) -> list[str]:
    outcome = _outcome(request, request.status, request.error)
    if request.waited_ms is not None:
        outcome += f"; in {request.step}, with no output for {duration(request.waited_ms)}"
    cached = "" if request.cached_tokens is None else f", {request.cached_tokens:,} of them cached"
    priority = f"priority {request.priority}{', flex' if request.flex else ''}"
    facts = {
        f"Request {request.request_id} to {request.route}": outcome,
        "Tenant": request.tenant,
        "Model": request.model,
        "Prompt": f"about {request.prompt_tokens:,} tokens{cached}; {priority}",
        "Used": _used(request),
        "Placement": path(request.prefill, request.decode) if request.decode else "none",
        "Why": request.reason,
    }
    return [f"{name}: {value}" for name, value in facts.items() if value]


def _used(request: Explanation) -> str:
    pools = (request.gpu_seconds_by_pool or {}).items()
    parts = [f"{seconds:.3f} GPU-seconds on {pool}" for pool, seconds in pools]
    if usage := request.usage:
        tokens = f"{usage.prompt_tokens:,} prompt and {usage.completion_tokens:,} output tokens"
        parts.insert(0, f"about {tokens}" if usage.estimated else tokens)
    return "; ".join(parts)


def _timeline(request: Explanation) -> list[str]:
    rows = (
        (
            str(attempt.number or NOTHING),
            span.step,
            span.worker or NOTHING,
            duration(span.start_ms),
            duration(span.duration_ms),
            span.fault or "",
        )
        for attempt in request.timeline
        for span in attempt.spans
    )
    earlier = [it for it in request.timeline if it.reason][:-1]
    titles = ("ATTEMPT", "STEP", "WORKER", "FROM", "TOOK", "FAULT")
    return table(titles, rows) + [f"Why attempt {it.number}: {it.reason}" for it in earlier]


def joined(sections: Iterable[list[str]]) -> str:
    # Every line passes through here, so no field can be forgotten.
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def stages(title: str, times: dict[str, float]) -> list[str]:
    parts = (f"{stage.replace('_', ' ')} {duration(ms)}" for stage, ms in times.items())
    return [f"{title}: {' + '.join(parts)}"] if times else []


def path(prefill: str | None, decode: str) -> str:
    return f"{decode} whole" if prefill is None else f"{prefill} -> {decode}"


def duration(ms: float | None) -> str:
    if ms is None:
        return NOTHING
    return f"{ms / 1000:.2f} s" if ms >= 1000 else f"{ms:.{0 if ms >= 10 else 1}f} ms"
