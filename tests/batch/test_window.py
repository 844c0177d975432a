import heapq
from collections import deque
from random import Random

import pytest

from pdrouter.batch.window import FIRST, SPARE, Window


@pytest.mark.parametrize("places", [4, 300, 3000])
def test_it_fills_a_fleet_of_any_size_and_queues_about_as_many_as_run(places):
    """A queue in front of some places, in which an answer takes about 1 s."""
    window, rng, now = Window(16_384), Random(1), 0.0
    running, waiting, seen = [], deque(), []
    while now < max(12, 4 * FIRST / places):
        size = window.size(now)
        waiting.extend([(now, size)] * (size - len(running) - len(waiting)))
        while waiting and len(running) < places:
            heapq.heappush(running, (now + rng.uniform(0.2, 1.8), now, *waiting.popleft()))
        seen.append((now, len(running), len(waiting)))
        now, started, sent, size = heapq.heappop(running)
        window.note_answer(size, now - sent, started - sent)
    assert all(busy == places for at, busy, _ in seen if at > 7)
    assert max(queued for *_, queued in seen) <= 1.3 * places + 1.2 * FIRST
    assert seen[-1][2] <= 1.3 * places + SPARE + 4


def test_after_a_refusal_it_keeps_to_what_was_accepted_for_a_while():
    window = Window(100)
    window.note_limit(accepted=7, pause_seconds=1.0, now=0.0)
    assert [window.size(now) for now in (1.0, 10.0, 12.0)] == [7, 7, 100]
