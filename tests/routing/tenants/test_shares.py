"""On simulated fleets, judged by the workers' own record of their steps."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
from msgspec import structs

from bench.tenants.loads import BULK, CHAT, fleet, in_target, merged, served
from bench.tenants.shares import simulated
from pdrouter.config.settings import Limits, Targets
from pdrouter.routing import events as m
from pdrouter.routing.types import Job, Refusal, Role, Slo, TenantSpec, WorkerSpec
from pdrouter.simulate.run import simulate
from tests.routing import test_dispatcher

PROFILE = "h200:llama-3.1-70b:2"
CHAT_CAPACITY = 23.0  # Requests a second on two such workers, roughly: it only sets the load.
roles = pytest.mark.parametrize("prefill", [0, 1], ids=["no-roles", "prefill-and-decode"])


@cache
def bulk_capacity():
    return BULK.capacity(fleet(PROFILE, 2))


def both(bulk, chat, seconds, chat_from=0.0):
    return merged(
        BULK.requests(bulk * bulk_capacity(), seconds),
        CHAT.requests(chat * CHAT_CAPACITY, seconds - chat_from, chat_from),
    )


@roles
def test_a_tenant_that_comes_during_a_flood_keeps_its_targets(prefill):
    timings = simulated(fleet(PROFILE, 2, prefill), both(10, 0.3, 70, 20), (0, 70)).timings
    assert in_target(timings["chat"]) >= 0.99
    assert served(timings["bulk"], 35, 70) > 0.55 * bulk_capacity()


def test_without_tenants_it_does_not():
    requests = both(10, 0.3, 30, 20)
    alike = [structs.replace(request, tenant="") for request in requests]
    timings = simulate(replace(fleet(PROFILE, 2), tenants=()), alike, stop=lambda _, t: t.due > 25)
    assert (
        in_target([t for r, t in zip(requests, timings, strict=True) if r.tenant == "chat"]) < 0.9
    )


def test_weights_divide_gpu_time_through_four_gateways():
    setup = replace(fleet(PROFILE, 2, bulk_weight=3), gateways=4)
    recorded = simulated(setup, both(1.1, 0.6, 200), (40, 200)).recorded
    assert recorded["bulk"] / recorded["chat"] == pytest.approx(3, rel=0.05)


def test_bills_do_not_drift_while_every_step_has_a_prompt():
    """The first token then comes a step late, after work on the next prompt."""
    setup = fleet(PROFILE, 2, bulk_weight=3)
    late = [replace(machine, samples_with_prefill=False) for machine in setup.machines]
    recorded = simulated(replace(setup, machines=late), both(1.1, 0.6, 200), (120, 200)).recorded
    assert recorded["bulk"] / recorded["chat"] == pytest.approx(3, rel=0.1)


def test_a_tenant_alone_gets_the_shares_of_those_that_are_idle():
    setup = fleet(PROFILE, 2, bulk_weight=0.01)
    timings = simulated(setup, BULK.requests(1.5 * bulk_capacity(), 300), (0, 300)).timings
    assert served(timings["bulk"], 150, 300) > 0.9 * bulk_capacity()


@roles
@pytest.mark.parametrize("streamed", [True, False])
def test_bills_match_the_record_at_half_load(prefill, streamed):
    requests = [structs.replace(each, streamed=streamed) for each in both(0.25, 0.25, 120)]
    outcome = simulated(fleet(PROFILE, 2, prefill), requests, (0, 145))
    assert outcome.billed == pytest.approx(outcome.recorded, rel=0.1)


def test_a_cached_prompt_is_billed_for_what_was_computed():
    first = structs.replace(BULK.requests(1, 9)[0], output_tokens=1, blocks=tuple(range(1, 33)))
    cold, warm = simulate(fleet(PROFILE, 1), [first, structs.replace(first, at=9.0)])
    assert 0 < warm.gpu_seconds < 0.1 * cold.gpu_seconds


def test_a_tenants_own_target_sets_the_pace_and_one_out_of_reach_does_not():
    def tpot_of_chat(chat, bulk):
        tenants = (
            TenantSpec("chat", slo=Slo(2, tpot=chat)),
            TenantSpec("bulk", slo=Slo(2, tpot=bulk)),
        )
        setup = replace(fleet(PROFILE, 2), targets=Targets(), tenants=tenants)
        timings = simulated(setup, both(3, 0.1, 40), (0, 40)).timings["chat"]
        return sorted(t.tpot for t in timings if t.due > 10)[-3]

    assert tpot_of_chat(0.025, 0.001) < 0.025 < tpot_of_chat(0.08, 0.08)


def one_slot(*tenants, length=12):
    dispatcher = test_dispatcher.fleet([], limits=Limits(queue_length=length))
    dispatcher.handle(m.TenantsChanged(tenants), 0.0)
    for name in ("m", "n"):
        dispatcher.handle(m.WorkerListed(WorkerSpec(name, Role.BOTH, "x", max_inflight=1)), 0.0)
        dispatcher.handle(m.WorkerReport(name, m.Probe.HEALTHY, frozenset({name})), 0.0)
    return dispatcher


def test_a_full_queue_is_divided_by_weight():
    dispatcher, refused = one_slot(TenantSpec("a", 3), TenantSpec("b")), Counter()
    tenants = "b" * 30 + "a" * 30
    for number, tenant in enumerate(tenants):
        for action in dispatcher.handle(m.Arrived(Job(number, "m", 9, tenant=tenant)), 0.0):
            if isinstance(action, m.Refuse):
                assert action.reason in (Refusal.QUEUE_FULL, Refusal.DISPLACED)
                refused[tenants[action.job]] += 1
    assert (30 - refused["a"], 29 - refused["b"]) == (9, 3)


def test_what_a_tenant_uses_of_one_model_is_not_held_against_it_on_another():
    dispatcher = one_slot(TenantSpec("a"), TenantSpec("b"), length=999)
    jobs = [("a", "n")] * 100 + [("a", "m"), ("b", "m")] * 100
    running, turns = [], Counter()
    for number, (tenant, model) in enumerate(jobs):
        running += dispatcher.handle(m.Arrived(Job(number, model, 9, tenant=tenant)), 0.0)
    for second in range(1, 61):
        actions = dispatcher.handle(m.Tick(), second)
        for start in running:
            turns[jobs[start.leg.job]] += 1
            actions += dispatcher.handle(m.Finished(start.leg, 1), second)
        running = [action for action in actions if isinstance(action, m.StartLeg)]
    assert turns["a", "m"] == pytest.approx(30, abs=3)
    assert turns["a", "n"] == turns["a", "m"] + turns["b", "m"] == 60
