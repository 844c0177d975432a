"""The load generator's two loops: open, by the clock, and closed, by concurrency."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from pdrouter.measure.client.endpoint import Client
from pdrouter.measure.client.sender import Options, Outcome, Sender
from pdrouter.workloads.request import MAX_REQUESTS, UNFINISHED, Request, Stop, Timing, sessions_of

PAUSE_AFTER_FAILURE_SECONDS = 0.1  # Or a dead server would be called in a tight loop.


async def open_loop(
    client: Client, requests: Sequence[Request], options: Options, stop: Stop | None = None
) -> Outcome:
    """Each request at its time, with one timing for each, in order. `stop` may end it early."""
    openers, followers = sessions_of(requests)
    timings: dict[int, Timing] = {}

    def on_end(index: int, timing: Timing) -> None:
        timings[index] = timing
        for follower in followers.get(index, ()):
            sender.schedule(follower, timing.ended + requests[follower].at)
        if sender.idle or (stop is not None and stop(index, timing)):
            sender.stop()

    sender = Sender(client, requests, options, on_end)
    sender.expected = len(requests)
    for index in openers:
        sender.schedule(index, requests[index].at)
    sender.start_clock()
    outcome = await sender.run(counts_waiting=any(request.at for request in requests))
    if len(outcome.timings) < len(requests):  # Stopped before some turns were due.
        outcome.timings = [
            timings.get(index) or Timing(request.at, request.input_tokens, error=UNFINISHED)
            for index, request in enumerate(requests)
        ]
    return outcome


async def closed_loop(
    client: Client,
    requests: Sequence[Request],
    options: Options,
    concurrency: int,
    seconds: float | None = None,
    lengthening: Callable[[Sequence[Timing]], float] | None = None,
) -> Outcome:
    """Each of `concurrency` users goes through a session, then takes the next. `at` is ignored.

    With `seconds`, the workload starts again when it runs out, and nothing is sent after that time,
    unless `lengthening` then multiplies it.
    """
    openers, followers = sessions_of(requests)
    laps = range(1) if seconds is None else count()
    sessions = (lap * len(requests) + index for lap in laps for index in openers)
    turns: list[int] = []

    def send_next(due: float) -> None:
        nonlocal seconds, lengthening
        if seconds is not None and due >= seconds and lengthening is not None:
            times = lengthening(sender.timings)
            seconds, lengthening = (due * times, lengthening) if times > 1 else (seconds, None)
        number = turns.pop() if turns else next(sessions, None)
        if number is not None and number < MAX_REQUESTS and (seconds is None or due < seconds):
            sender.schedule(number, due)

    def on_end(number: int, timing: Timing) -> None:
        index = number % len(requests)
        turns.extend(number - index + follower for follower in followers.get(index, ()))
        send_next(sender.now + (PAUSE_AFTER_FAILURE_SECONDS if timing.error else 0.0))
        if sender.idle:
            sender.stop()

    sender = Sender(client, requests, replace(options, max_inflight=concurrency), on_end)
    sender.expected = len(requests) if seconds is None else None
    for _ in range(concurrency if openers else 0):
        send_next(0.0)
    sender.start_clock()
    return await sender.run()
