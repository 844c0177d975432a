"""Why a recent request went where it did, and what came of it."""

import math
from collections.abc import Iterable
from itertools import chain, islice

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import asdict

from pdrouter.gateway.protocol import admin as s
from pdrouter.gateway.protocol.errors import ApiError
from pdrouter.gateway.proxy.context import Context
from pdrouter.gateway.proxy.service import ProxyService
from pdrouter.gateway.replicas.calls import Calls
from pdrouter.gateway.telemetry.record import STAGES, Record
from pdrouter.gateway.tenants.auth import Access
from pdrouter.routing.types import Factor, Obstacle, Option, Phase, Placement, Refusal, Why

LISTED_REQUESTS = 100
MAX_LISTED_REQUESTS = 1000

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
    Refusal.LATE: "It would have missed the latency targets.",
    Refusal.DISPLACED: "A more urgent request took its place in the queue.",
}


def request_routes(proxy: ProxyService, access: Access, calls: Calls) -> APIRouter:
    routes = APIRouter(prefix="/admin/requests")
    requests = _Requests(proxy, calls)

    @routes.get("")
    async def list_requests(request: Request, limit: str = str(LISTED_REQUESTS)) -> Response:
        access.check_viewer(dict(request.headers.raw))
        if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= MAX_LISTED_REQUESTS):
            message = f"`limit` must be a number from 1 to {MAX_LISTED_REQUESTS}."
            raise ApiError(400, "invalid_limit", message, "limit")
        return fresh_json({"requests": await requests.latest.at_leader(int(limit))})

    @routes.get("/{request_id}")
    async def explain_request(request_id: str, request: Request) -> Response:
        access.check_viewer(dict(request.headers.raw))
        if found := await requests.explain.at_leader(request_id):
            return fresh_json(found)
        message = f"No request with that id is running, or among the last {s.RECENT_REQUESTS}."
        raise ApiError(404, "unknown_request", message)

    return routes


class _Requests:
    """Each process has the records of its own. The leader asks them all."""

    def __init__(self, proxy: ProxyService, calls: Calls) -> None:
        self._proxy, self._context = proxy, proxy.context
        listing, finding = (int, list[s.Decision]), (str, s.Explanation | None)
        self._own_latest = calls.offer("own_requests", self._list_own, listing)
        self._own = calls.offer("own_request", self._explain_own, finding)
        self.latest = calls.offer("requests", self._list, listing)
        self.explain = calls.offer("request", self._explain, finding)

    async def _list(self, limit: int) -> list[s.Decision]:
        return newest(await self._own_latest.gather(limit), limit)

    async def _list_own(self, limit: int) -> list[s.Decision]:
        return own_decisions(self._context, limit)

    async def _explain(self, request_id: str) -> s.Explanation | None:
        found = filter(None, await self._own.gather(request_id))
        return min(found, key=lambda it: (it.outcome != "running", it.seconds_ago), default=None)

    async def _explain_own(self, request_id: str) -> s.Explanation | None:
        running = (exchange.record for exchange in reversed(self._proxy.exchanges.values()))
        for record in chain(running, reversed(self._context.telemetry.recent)):
            if record.request_id == request_id:
                return explanation(record, self._context.loop.time())
        return None


def own_decisions(context: Context, limit: int) -> list[s.Decision]:
    now = context.loop.time()
    return [decision(record, now) for record in islice(reversed(context.telemetry.recent), limit)]


def newest(lists: Iterable[list[s.Decision]], limit: int) -> list[s.Decision]:
    return sorted(chain.from_iterable(lists), key=lambda it: it.seconds_ago)[:limit]


def fresh_json(value: object) -> Response:
    headers = {"cache-control": "no-store"}
    return Response(msgspec.json.encode(value), headers=headers, media_type="application/json")


def decision(record: Record, now: float) -> s.Decision:
    choice, ended = record.choice, record.ended or now
    return s.Decision(
        request_id=record.request_id,
        route=record.api,
        seconds_ago=round(now - ended, 1),
        status=record.status or None,
        outcome=record.outcome if record.ended else "running",
        placement=record.placement,
        prefill=choice.placement.prefill if choice else None,
        decode=choice.placement.decode if choice else None,
        reason=reason(record),
        ttft_ms=_if_known(record.ttft),
        duration_ms=milliseconds(ended - record.arrived),
    )


def explanation(record: Record, now: float) -> s.Explanation:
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
        **asdict(decision(record, now)),
        version=s.STATUS_VERSION,
        why=choice.placement.why if choice else None,
        decided_by=forecast.factor if forecast else None,
        waited_for=choice.waited_for if choice else None,
        error=record.error,
        priority=record.priority,
        prompt_tokens=record.prompt_tokens,
        cached_tokens=record.cached_tokens,
        attempts=choice.leg.attempt if choice else 0,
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
    why = choice.placement.why
    text = f"{WHY_PLACED.get(why, why)}; {_counted(choice.ahead, 'request')} ahead"
    if choice.uncached_tokens:
        text += f", about {_counted(choice.uncached_tokens, 'token')} uncached"
    if choice.forecast and choice.forecast.factor in WHY_THAT_WORKER:
        first = choice.placement.prefill or choice.placement.decode
        text += f". The prompt went to {first} as {WHY_THAT_WORKER[choice.forecast.factor]}"
    if choice.waited_for:
        text += f". It waited for {WAITED_FOR[choice.waited_for]}"
    if choice.leg.attempt > 1:
        text += f". This was attempt {choice.leg.attempt}"
    return f"{text}."


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 2)


def _if_known(seconds: float | None) -> float | None:
    return milliseconds(seconds) if seconds is not None and math.isfinite(seconds) else None
