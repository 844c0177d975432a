from random import Random

import pytest

from pdrouter.routing import events as m
from pdrouter.routing.types import Allowance, Fault, Job, Quota, Refusal, TenantSpec
from tests.routing.test_dispatcher import fleet


class Caller:
    def __init__(self, **limits):
        self.dispatcher, self.legs, self.jobs = fleet(["b1"]), [], 0
        self.limit(0.0, **limits)

    def limit(self, now, **limits):
        self.dispatcher.handle(m.TenantsChanged((TenantSpec("a", **limits),)), now)

    def ask(self, now, tokens=1, tenant="a", model="m"):
        """The quota that refuses it, if any."""
        self.jobs += 1
        job = Job(self.jobs, model, tokens, tenant=tenant)
        [action] = self.dispatcher.handle(m.Arrived(job), now)
        if isinstance(action, m.StartLeg):
            self.legs.append(action.leg)
            return None
        assert (action.reason is Refusal.RATE_LIMITED) == (action.quota is not None)
        return action.quota

    def finish(self, now, usage=None):
        self.dispatcher.handle(m.Finished(self.legs.pop(), 1, usage), now)


def test_a_refusal_says_when_to_come_back_and_costs_nothing():
    caller = Caller(requests_per_minute=2, tokens_per_minute=600)
    assert [caller.ask(0.0, 100), caller.ask(0.0, 100)] == [None, None]
    left = Allowance(2, 0, 50.0), Allowance(600, 500, 10.0)
    assert caller.ask(10.0) == Quota("requests_per_minute", pytest.approx(20), *map(approx, left))
    assert caller.ask(10.0, tenant="b") is None
    assert caller.ask(29.0) is not None
    assert caller.ask(30.1) is None


def approx(allowance):
    return Allowance(allowance.limit, allowance.remaining, pytest.approx(allowance.reset_seconds))


@pytest.mark.parametrize("leaves", [False, True])
def test_output_counts_once_it_is_known(leaves):
    caller = Caller(tokens_per_minute=600)
    caller.ask(0.0, 100)
    if leaves:
        caller.dispatcher.handle(m.ClientLeft(1, usage=900), 0.0)
    else:
        caller.finish(0.0, usage=900)
    assert caller.ask(0.0, 100) == Quota("tokens_per_minute", 40.0, None, Allowance(600, 0, 90.0))


def test_a_prompt_longer_than_the_limit_passes_once_all_of_it_is_back():
    caller = Caller(tokens_per_minute=600)
    assert caller.ask(0.0, 1200) is None
    assert caller.ask(60.0, 1200).retry_seconds == 60


def test_a_request_that_no_worker_saw_costs_nothing():
    caller = Caller(tokens_per_minute=600, requests_per_minute=1)
    caller.ask(0.0, 600, model="unknown")
    assert (caller.ask(0.0, 600), len(caller.legs)) == (None, 1)


@pytest.mark.parametrize("answered", [False, True])
def test_a_failure_costs_tokens_only_after_some_output(answered):
    caller = Caller(tokens_per_minute=600)
    caller.ask(0.0, 60_000)
    if answered:
        caller.dispatcher.handle(m.FirstToken(caller.legs[0]), 1.0)
    caller.dispatcher.handle(m.Failed(caller.legs[0], Fault.TOO_LONG, can_retry=False), 1.0)
    assert (caller.ask(1.0, 600) is not None) == answered


def test_a_tenant_that_has_gone_is_forgotten_with_its_last_request():
    caller = Caller()
    caller.ask(0.0, tenant="gone")
    caller.limit(0.0)
    caller.finish(0.0)
    caller.dispatcher.handle(m.Tick(), 0.1)
    assert list(caller.dispatcher._attempts.ledger._tenants) == ["a"]


def test_inputs_that_come_and_go_wait_for_no_memory():
    dispatcher = fleet(["b1"])
    dispatcher.workers["b1"].kv_room = 16  # As an encoder's, which has no KV.
    for number in (1, 2):
        job = Job(number, "m", 100, streamed=False, is_one_context=False)
        assert [type(it) for it in dispatcher.handle(m.Arrived(job), 0.0)] == [m.StartLeg]
    assert dispatcher.workers["b1"].kv_room == 16


def test_a_new_limit_counts_what_is_open_and_what_was_used():
    caller = Caller(requests_per_minute=100)
    assert [caller.ask(0.0) for _ in range(3)] == [None] * 3
    caller.limit(0.0, concurrency=3, requests_per_minute=4)
    assert caller.ask(0.0).exceeded == "concurrency"
    caller.finish(0.0)
    assert caller.ask(0.0) is None
    caller.finish(0.0)
    assert caller.ask(0.0).exceeded == "requests_per_minute"
    caller.limit(0.0)
    assert caller.ask(0.0) is None


@pytest.mark.parametrize("seed", range(3))
def test_a_caller_that_waits_as_told_gets_its_limit_and_no_more(seed):
    caller, rng, now, used = Caller(tokens_per_minute=6000), Random(seed), 0.0, 0
    while now < 3600:
        tokens = rng.randrange(1, 2000)
        if quota := caller.ask(now, tokens):
            now += quota.retry_seconds + 1e-6
            assert caller.ask(now, tokens) is None
        caller.finish(now, usage=tokens + 50)
        used += tokens + 50
    assert used == pytest.approx(6000 * (1 + now / 60), abs=100)
