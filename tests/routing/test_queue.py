from itertools import accumulate, combinations
from math import inf

from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.routing.latency.traffic import Traffic
from pdrouter.routing.queue import IN_TIME, LATE, Urgency, WaitingQueue
from pdrouter.routing.tenants.quotas import Tenant
from pdrouter.routing.tenants.shares import Shares

JOBS = st.lists(st.tuples(st.integers(1, 9), st.integers(10, 30)), min_size=1, max_size=7)


def one_worker():
    traffic = Traffic(0.0)
    traffic.drain = 1.0
    return traffic


def account():
    return Shares().account_of(Tenant(""))


def order(queue):
    return [entry.job for entry in sorted(queue.by_job.values())]


def all_start_in_time(jobs):
    ordered = sorted(jobs, key=lambda job: job[1])
    ends = accumulate(work for work, _ in ordered)
    return all(end <= due for end, (_, due) in zip(ends, ordered, strict=True))


@settings(max_examples=60, derandomize=True)
@given(JOBS)
def test_triage_keeps_an_order_that_works_and_gives_up_few(jobs):
    queue, traffic, own = WaitingQueue(), one_worker(), account()
    for number, (work, due) in enumerate(jobs):
        start_by = due - work + 0.5
        queue.add(number, own, 0, "kind", Urgency(start_by, start_by, work, traffic), 0.0, inf)
    assert queue.tick(0.0, 0.0) == []
    kept = [entry for entry in sorted(queue.by_job.values()) if entry.tier == IN_TIME]
    starts = accumulate((entry.work for entry in kept), initial=0)
    assert all(start <= entry.start_by for start, entry in zip(starts, kept, strict=False))
    most = max(
        n for n in range(len(jobs) + 1) if any(map(all_start_in_time, combinations(jobs, n)))
    )
    assert len(kept) >= most - 1  # It orders by start, where the best order is by end.


def test_priority_comes_before_everything_and_ties_keep_their_order():
    queue, own = WaitingQueue(), account()
    for number, (priority, due) in enumerate([(1, 1.0), (0, 20.0), (0, 20.0), (0, 9.0)]):
        queue.add(number, own, priority, number % 2, Urgency(due), 0.0, inf)
    assert (order(queue), queue.last, len(queue.lanes)) == ([3, 1, 2, 0], 0, 2)
    for number in (0, 2, 2):
        queue.discard(number)
    assert (order(queue), queue.last, len(queue.lanes)) == ([3, 1], 1, 1)


def test_a_job_is_late_once_and_then_waits_behind_the_rest_until_its_limit():
    queue, traffic, own = WaitingQueue(), one_worker(), account()
    for number, start_by in enumerate([1.0, 5.0]):
        queue.add(
            number, own, 0, "kind", Urgency(start_by, start_by, 0.1, traffic), 0.0, 9 - start_by
        )
    assert [queue.tick(1.0, now) for now in (2.0, 3.0)] == [[0], []]
    assert (order(queue), queue.by_job[0].tier) == ([1, 0], LATE)
    assert [queue.expired(now) for now in (3.0, 4.0)] == [[], [1]]
    queue.discard(1)
    assert [queue.expired(now) for now in (7.0, 8.0)] == [[], [0]]
