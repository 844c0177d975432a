from itertools import accumulate, combinations
from math import inf

from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.routing.queue import IN_TIME, WaitingQueue

JOBS = st.lists(st.tuples(st.integers(1, 9), st.integers(10, 30)), min_size=1, max_size=7)


def draining_one_a_second():
    queue = WaitingQueue()
    queue.add(-1, 0, "kind", 0.0, inf, inf)
    for _ in range(200):
        queue.add(-2, 0, "kind", 1.0, inf, inf)
        queue.discard(-2, started=True)
        queue.triage(0.0, 1.0, 0.0)
    return queue


def all_start_in_time(jobs):
    ordered = sorted(jobs, key=lambda job: job[1])
    ends = accumulate(work for work, _ in ordered)
    return all(end <= due for end, (_, due) in zip(ends, ordered, strict=True))


@settings(max_examples=60, derandomize=True)
@given(JOBS)
def test_triage_keeps_an_order_that_works_and_gives_up_few(jobs):
    queue = draining_one_a_second()
    for number, (work, due) in enumerate(jobs):
        queue.add(number, 0, "kind", work, due - work + 0.5, inf)
    queue.triage(0.0, 0.0, 0.0)
    kept = [entry for entry in queue.entries if entry.tier == IN_TIME and entry.job >= 0]
    starts = accumulate((entry.work for entry in kept), initial=0)
    assert all(start <= entry.start_by for start, entry in zip(starts, kept, strict=False))
    most = max(
        n for n in range(len(jobs) + 1) if any(map(all_start_in_time, combinations(jobs, n)))
    )
    assert len(kept) >= most - 1  # It orders by start, where the best order is by end.


def test_priority_comes_before_everything_and_ties_keep_their_order():
    queue = WaitingQueue()
    for number, (priority, start_by) in enumerate([(1, 1.0), (0, inf), (0, inf), (0, 9.0)]):
        queue.add(number, priority, number % 2, 1.0, start_by, inf)
    assert ([entry.job for entry in queue.entries], queue.kinds) == ([3, 1, 2, 0], 2)
    for number in (0, 2, 2):
        queue.discard(number)
    assert ([entry.job for entry in queue.entries], queue.kinds) == ([3, 1], 1)
