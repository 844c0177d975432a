"""Workers that come, go and restart, and pairs that rest."""

import pytest

from pdrouter.routing import events as m
from pdrouter.routing import suitability
from pdrouter.routing.fleet import REST_SECONDS
from pdrouter.routing.types import Fault, Intent, Job, Mode, Phase, Refusal
from tests.routing.test_dispatcher import arrive, fleet


def test_a_model_whose_last_worker_left_lately_is_unavailable_and_not_unknown():
    dispatcher = fleet(["b1", "b2"])
    dispatcher.handle(m.WorkerReport("b2", m.Probe.HEALTHY, frozenset({"n"})), 0.0)
    dispatcher.handle(m.IntentChanged("b2", Intent.LEAVE), 0.0)
    reasons = []
    for number, now in enumerate((0.0, 1.0, 600.0, suitability.DEPARTED_SECONDS + 60)):
        dispatcher.handle(m.Tick(), now)
        reasons += [action.reason for action in arrive(dispatcher, number, now, model="n")]
    assert reasons == [Refusal.NO_WORKER] * 3 + [Refusal.UNKNOWN_MODEL]


def test_a_counter_that_falls_is_a_restart():
    dispatcher, job = fleet(["b1"]), Job(1, "m", 1000, ((7, 1000),))
    [start] = dispatcher.handle(m.Arrived(job), 0.0)
    dispatcher.handle(m.Finished(start.leg), 0.0)
    cached = []
    for tokens in (50.0, 50.0, None, 60.0, 3.0):
        dispatcher.handle(m.WorkerReport("b1", m.Probe.HEALTHY, output_tokens=tokens), 0.0)
        cached.append(dispatcher.workers["b1"].cached_tokens(job) > 0)
    assert cached == [True, True, True, True, False]


def test_with_no_pair_probe_a_pair_rests_for_a_time():
    dispatcher = fleet(["p", "d"], Mode.SPLIT, "least-loaded")
    [prefill] = arrive(dispatcher, 1)
    [decode] = dispatcher.handle(m.Prefilled(prefill.leg), 0.0)
    phases = [dispatcher.handle(m.Failed(decode.leg, Fault.ERROR), 0.0)[-1].leg.phase]
    for number, now in ((4, REST_SECONDS - 1), (7, REST_SECONDS)):
        dispatcher.handle(m.Tick(), now)
        phases.append(arrive(dispatcher, number, now)[0].leg.phase)
    assert phases == [Phase.WHOLE, Phase.WHOLE, Phase.PREFILL]


@pytest.mark.parametrize(("waited", "resting"), [(0.1, 1), (5.0, 3)])
def test_a_failed_handoff_rests_its_pair_or_if_others_are_late_all_of_that_workers(waited, resting):
    dispatcher = fleet(["p1", "p2", "p3", "d"], Mode.SPLIT, "round-robin")
    first, second, _, fourth = [arrive(dispatcher, number)[0].leg for number in (1, 2, 3, 5)]
    failed, _ = [dispatcher.handle(m.Prefilled(leg), 0.0)[0].leg for leg in (first, second)]
    dispatcher.handle(m.Failed(failed, Fault.ERROR), waited)
    assert (first.worker, "d") in dispatcher.pairs.resting
    assert len(dispatcher.pairs.resting) == resting
    release, again = dispatcher.handle(m.Prefilled(fourth), waited)
    assert (release.leg, again.leg.attempt) == (fourth, 2)
    assert again.placement.prefill != fourth.worker == first.worker


def test_a_handle_is_not_left_with_a_silent_worker_though_there_is_no_other():
    dispatcher = fleet(["p", "d"], Mode.SPLIT, "least-loaded")
    [prefill] = arrive(dispatcher, 1)
    [decode] = dispatcher.handle(m.Prefilled(prefill.leg), 0.0)
    reports = [m.WorkerReport(name, m.Probe.SILENT) for name in "pppddd"]
    assert [a for each in reports for a in dispatcher.handle(each, 1.0)] == [
        m.ExpireLeg(decode.leg)
    ]
    [release] = dispatcher.handle(m.Failed(decode.leg, Fault.TIMEOUT), 1.0)
    assert isinstance(release, m.Release)
    [again] = dispatcher.handle(m.WorkerReport("d", m.Probe.HEALTHY), 9.0)
    assert (again.leg.attempt, again.leg.phase) == (2, Phase.WHOLE)
