"""Takes up an attempt that another dispatcher began."""

from msgspec.structs import replace

from pdrouter.routing import events as m
from pdrouter.routing.attempts import Attempts, Request
from pdrouter.routing.types import (
    DECODE,
    PREFILL,
    Leg,
    Placement,
)


def resume(attempts: Attempts, request: Request, placement: Placement, event: m.Adopted) -> None:
    """The legs count at once, even on a worker that has no room: they are there already."""
    job = request.job = replace(request.job, streamed=False)
    request.placement, request.running, request.timed = placement, list(event.running), False
    request.unread, request.answering = event.unread, event.answering
    prefilling = any(leg.phase is PREFILL for leg in event.running)
    legs, decode = list(event.running), Leg(job.id, event.attempt, DECODE, placement.decode)
    if placement.prefill is not None and decode not in legs:
        request.reserved = decode
        legs.append(decode)
    for leg in legs:
        worker = attempts.workers[leg.worker]
        decodes = leg.phase is DECODE or (leg.phase is not PREFILL and event.answering)
        worker.reserve(leg, job, worker if decodes else None, attempts.picks, attempts.now)
        if decodes and not prefilling and request.reserved is None:
            worker.hand_over(leg, job, attempts.now)
