"""Why a recent request went where it did, and what came of it."""

import math

from msgspec.structs import asdict

from pdrouter.gateway.admin.targets import Targets
from pdrouter.gateway.protocol import admin as s
from pdrouter.gateway.telemetry.record import STAGES, AttemptRecord, Record, Span
from pdrouter.routing.events import StartLeg
from pdrouter.routing.types import Factor, Obstacle, Option, Phase, Placement, Refusal, Why

MAX_MODEL_CHARS = 256

WHY_PLACED = {
    Why.PAIR_AVAILABLE: "A matching pair had room",
    Why.WHOLE_PREFERRED: "The settings prefer one worker",
    Why.UNSPLITTABLE: "This kind of request cannot be split",
    Why.HANDOFF_FAILED: "Its handoff failed",
    Why.NO_PARTNER: "No partner was healthy with matching KV",
    Why.UNPROVEN: "No pair with this worker has passed its probe",
    Why.SOONER_WHOLE: "A handoff would have cost more time than it saved",
}
WHY_THAT_WORKER = {
    Factor.OBSTACLES: "each of the others had an obstacle",
    Factor.ANSWER: "it suited the answer",
    Factor.QUEUE: "it had less to do first",
    Factor.SPEED: "it is faster",
    Factor.CACHE: "it had more of the prompt cached",
    Factor.STALLS: "fewer answers would stall there",
    Factor.EVICTION: "it had room without evicting a session",
    Factor.FAILURES: "the next best has failed more",
    Factor.TURN: "it was its turn among equals",
}
WAITED_FOR = {
    Obstacle.BUSY: "a worker that could start it",
    Obstacle.STALLS_OTHERS: "a worker where it would not stall answers",
    Obstacle.KV_FULL: "KV memory",
    Obstacle.EVICTS_SESSIONS: "other sessions to leave room",
    Obstacle.SATURATED: "a decode worker to take its handoff",
    Obstacle.SLOW_TOKENS: "a batch with room at the TPOT target",
}
WHY_UNPLACED: dict[int | str | None, str] = {
    0: "The client left before a worker was chosen.",
    401: "The API key was missing or wrong.",
    404: "No worker serves that model.",
    413: "The body was too large.",
    429: "There was no room, and it could not wait.",
    503: "No worker or pair could serve it.",
    Refusal.KV_MISMATCH: "No pair has passed its probe, and no worker serves whole.",
    "rate_limit_exceeded": "Its tenant was over a limit.",
    Refusal.LATE: "It would have missed the latency targets.",
    Refusal.DISPLACED: "A more urgent request took its place in the queue.",
}


def decision(record: Record, now: float, targets: Targets) -> s.Decision:
    choice, ended = record.choice, record.ended or now
    step, worker = (None, None) if record.ended else record.stands_at
    return s.Decision(
        request_id=record.request_id,
        route=record.api,
        seconds_ago=round(now - ended, 3),
        status=record.status or None,
        outcome=record.outcome if record.ended else s.RUNNING,
        placement=record.placement,
        prefill=choice.placement.prefill if choice else None,
        decode=choice.placement.decode if choice else None,
        reason=reason(record),
        ttft_ms=_if_known(record.ttft),
        duration_ms=milliseconds(ended - record.arrived),
        attempts=choice.leg.attempt if choice else 0,
        tenant=record.tenant if targets.has_tenants else "",
        flex=record.flex,
        slow=targets.is_slow(record, now),
        step=step,
        worker=worker,
        waited_ms=None if record.ended else _if_known(record.wait(now)),
    )


def explanation(record: Record, now: float, targets: Targets) -> s.Explanation:
    choice = record.choice
    forecast = choice.forecast if choice else None
    candidates, ttft = [], None
    if choice and forecast:
        candidates = [_candidate(option, choice.placement) for option in forecast.options]
        # A stream that was continued had its first token from an earlier attempt.
        last = record.attempts[-1]
        if forecast.ttft is not None and last.first_output == record.first_output:
            ttft = last.started - record.arrived + forecast.ttft
    return s.Explanation(
        **asdict(decision(record, now, targets)),
        version=s.STATUS_VERSION,
        why=choice.placement.why if choice else None,
        decided_by=forecast.factor if forecast else None,
        waited_for=choice.waited_for if choice else None,
        error=record.error,
        priority=record.priority,
        prompt_tokens=record.prompt_tokens,
        cached_tokens=record.cached_tokens,
        # Until a worker takes it, the name is only a client's text.
        model=record.model[:MAX_MODEL_CHARS] if choice and record.model else None,
        usage=record.usage,
        gpu_seconds_by_pool=record.gpu_seconds,
        timeline=[_attempt(*part, record.arrived) for part in record.timeline(now)],
        failed_legs=[
            s.FailedLeg(
                leg.attempt, leg.phase, leg.worker, fault, milliseconds(at - record.arrived)
            )
            for attempt in record.attempts
            if attempt.failure and (at := attempt.ended)
            for leg, fault in [attempt.failure]
        ],
        candidates=candidates,
        predicted_ttft_ms=_if_known(ttft),
        predicted_tpot_ms=_if_known(forecast.tpot if forecast else None),
        tpot_ms=_if_known(record.tpot),
        ttft_stages_ms=dict(zip(STAGES, map(milliseconds, record.stages() or ()), strict=False)),
    )


def _attempt(attempt: AttemptRecord | None, spans: list[Span], arrived: float) -> s.Attempt:
    shown = [
        s.Span(
            it.step,
            it.worker,
            milliseconds(it.start - arrived),
            milliseconds(it.end - it.start),
            it.fault,
        )
        for it in spans
    ]
    if attempt is None:
        return s.Attempt(None, None, None, None, shown)
    choice, placement = attempt.choice, attempt.choice.placement
    return s.Attempt(choice.leg.attempt, placement.prefill, placement.decode, _why(choice), shown)


def _candidate(option: Option, placement: Placement) -> s.Candidate:
    chosen = {
        Phase.PREFILL: placement.prefill or placement.decode,
        Phase.DECODE: placement.decode,
        Phase.WHOLE: None if placement.prefill else placement.decode,
    }
    return s.Candidate(
        worker=option.worker,
        phase=option.phase,
        predicted_ms=_if_known(option.seconds),
        cached_tokens=option.cached_tokens,
        obstacle=option.obstacle,
        chosen=chosen[option.phase] == option.worker,
    )


def reason(record: Record) -> str:
    if (choice := record.choice) is None:
        if not record.ended:
            return "It is waiting for a worker."
        usual = WHY_UNPLACED.get(record.status, "It ended before a worker was chosen.")
        return WHY_UNPLACED.get(record.error, usual)
    again = f" This was attempt {choice.leg.attempt}." if choice.leg.attempt > 1 else ""
    return _why(choice) + again


def _why(choice: StartLeg) -> str:
    why = choice.placement.why
    text = f"{WHY_PLACED.get(why, why)}; {counted(choice.ahead, 'request')} ahead"
    if choice.uncached_tokens:
        text += f", about {counted(choice.uncached_tokens, 'token')} uncached"
    if choice.forecast and choice.forecast.factor in WHY_THAT_WORKER:
        first = choice.placement.prefill or choice.placement.decode
        text += f". The prompt went to {first} as {WHY_THAT_WORKER[choice.forecast.factor]}"
    if choice.waited_for:
        text += f". It waited for {WAITED_FOR[choice.waited_for]}"
    return f"{text}."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 2)


def _if_known(seconds: float | None) -> float | None:
    return milliseconds(seconds) if seconds is not None and math.isfinite(seconds) else None
