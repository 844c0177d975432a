"""A long queue changes hands without holding up the event loop."""

import asyncio

from pdrouter.gateway.dispatch.hub import ADOPTIONS_AT_ONCE, Hub, Seat
from pdrouter.routing import events as m
from pdrouter.routing.types import Job

JOBS = 10 * ADOPTIONS_AT_ONCE


class Listener:
    """In a dispatcher's place. A job's length stands for its name, since the hub renumbers it."""

    def __init__(self):
        self.workers, self.events = {}, []

    def handle(self, event, now):
        self.events.append(event)

    @property
    def adopted(self):
        return [event.job.tokens for event in self.events if isinstance(event, m.Adopted)]


def hand_over(hub, seat, numbers):
    for number in numbers:
        hub.tell(seat, m.Adopted(Job(number, "m", number), waited=JOBS - number))


async def most_in_a_turn(heard):
    counts = [0, len(heard.adopted)]
    for _ in range(JOBS):
        await asyncio.sleep(0)
        counts.append(len(heard.adopted))
    return max(map(int.__sub__, counts[1:], counts))


def test_a_new_leader_takes_up_the_queue_in_turns_oldest_first_and_without_those_who_left():
    async def run():
        hub = Hub(heard := Listener(), lambda: 0.0)
        odd, even, lost = (Seat(number, print, print) for number in (1, 2, 3))
        hub.hold()
        hand_over(hub, odd, range(1, JOBS, 2))
        hand_over(hub, even, range(0, JOBS, 2))
        hand_over(hub, lost, [JOBS])
        assert await most_in_a_turn(heard) == 0
        hub.resume()
        hub.tell(odd, m.ClientLeft(JOBS - 1))
        hub.leave(lost)
        assert await most_in_a_turn(heard) == ADOPTIONS_AT_ONCE
        assert heard.adopted == list(range(JOBS - 1))

    asyncio.run(run())


def test_a_followers_queue_comes_in_turns_and_goes_in_one_event():
    async def run():
        hub, seat = Hub(heard := Listener(), lambda: 0.0), Seat(1, print, print)
        hand_over(hub, seat, range(JOBS))
        assert await most_in_a_turn(heard) == ADOPTIONS_AT_ONCE
        heard.events.clear()
        hub.leave(seat)
        assert heard.events == [m.Abandoned(tuple(range(1, JOBS + 1))), m.Barred(1, frozenset())]

    asyncio.run(run())
