from dataclasses import replace

import pytest

from pdrouter.config.settings import Targets
from pdrouter.hardware.profile import Profile, Stated
from pdrouter.planner.arrangement import Arrangement, WorkerGroup
from pdrouter.planner.estimate import Estimator
from pdrouter.planner.inventory import AcceleratorGroup, Entry, resolve_inventory
from pdrouter.planner.peaks import busiest, peak_rate
from pdrouter.planner.search import plan
from pdrouter.planner.shortlist import shortlist
from pdrouter.planner.slots import slots_of
from pdrouter.planner.trials import PlanInput, Trials
from pdrouter.routing.types import Mode, Role
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request

KV_BYTES = 100_000
INPUTS = PlanInput(
    generate("fixed", 300, input_tokens=1000, output_tokens=20),
    Targets(2.0, 0.1),
    policy="least-loaded",
    seconds=20,
    precision=0.05,
    candidates=1,
)


def hardware(name, count, prefill_ms, decode_ms):
    profile = Profile(
        2,
        step_ms=5,
        prefill_token_ms=prefill_ms,
        decode_token_ms=decode_ms,
        stated=Stated(kv_bytes_per_token=KV_BYTES),
    )
    return AcceleratorGroup(name, count, {1: profile}, {1: name})


def opposites():
    """Each needs 0.1 s for its good half of a request, and 0.4 s for the other."""
    return [hardware("reader", 1, 0.1, 20), hardware("writer", 1, 0.4, 5)]


@pytest.fixture(scope="module")
def found():
    return plan(opposites(), INPUTS)


def test_each_kind_gets_the_phase_that_it_is_good_at(found):
    best = found.ranking[0]
    assert [group.role for group in best.arrangement.groups] == [Role.PREFILL, Role.DECODE]
    assert 6 < best.rate < 11
    assert best.tokens_per_s == best.point.tokens_per_s == pytest.approx(20 * best.rate, rel=0.2)
    assert all(0 < each.rate < 2.2 for each in found.alone)
    assert found.ratio_to_sum == best.tokens_per_s / sum(it.tokens_per_s for it in found.alone)


def test_splitting_pays_above_the_break_even_link_and_not_far_below(found):
    whole = max(it.rate for it in found.ranking if it.arrangement.placement is Mode.WHOLE)
    best, link = found.ranking[0].arrangement, found.break_even_gbit_per_s
    assert link > whole * 1000 * KV_BYTES * 8 / 1e9  # What the KV alone needs at that rate.
    trials = Trials(INPUTS, Estimator(INPUTS.requests, INPUTS.targets))
    assert trials.passes(best, whole * 1.05, link)
    assert not trials.passes(best, whole * 1.05, link / 2)


def test_a_slow_link_makes_whole_placement_the_best():
    slow = [replace(each, link_gbit_per_s=0.1) for each in opposites()]
    found = plan(slow, replace(INPUTS, roles_are_fixed=True))
    assert found.ranking[0].arrangement.placement is Mode.WHOLE
    assert found.break_even_gbit_per_s is None
    assert Mode.AUTO not in {each.arrangement.placement for each in found.ranking}


def test_processes_do_not_change_the_result(found):
    again = plan(opposites(), INPUTS, jobs=2)
    for ours, theirs in zip(again.ranking + again.alone, found.ranking + found.alone, strict=True):
        assert (str(ours.arrangement), ours[1:]) == (str(theirs.arrangement), theirs[1:])


def test_a_large_fleet_is_scaled_from_a_smaller_one():
    def rate(count):
        kind = hardware("a", count, 1.0, 5)
        whole = Arrangement((WorkerGroup(kind, Role.BOTH, 1, count),), Mode.WHOLE)
        trials = Trials(replace(INPUTS, seconds=5), Estimator(INPUTS.requests, INPUTS.targets))
        return trials.goodput(whole, count / 2, 0.2).tokens_per_s

    assert rate(2400) == pytest.approx(100 * rate(24)) != 0


def test_the_busiest_stretch_is_where_most_work_comes():
    times = [*range(100), *(100 + place / 4 for place in range(20)), *range(105, 200)]
    requests = [Request(float(at), 100 + place, 10) for place, at in enumerate(times)]
    stretch = busiest(requests, 20)
    assert (stretch[0].at, stretch[-1].at) == (0, 4.75)
    assert peak_rate(requests, 1.0) == 75 / 60
    heavy = [Request(float(at), 9000 if 50 <= at < 60 else 100, 10) for at in range(200)]
    assert {request.input_tokens for request in busiest(heavy, 10)} == {9000}


def test_an_estimate_counts_the_reuse_that_the_caches_can_hold():
    def rate(kv_tokens, sessions):
        profile = Profile(2, prefill_token_ms=0.1, stated=Stated(kv_tokens=kv_tokens))
        kind = AcceleratorGroup("a", 1, {1: profile}, {1: "a"})
        owners = [place % sessions for place in range(1000)]
        requests = [Request(0.0, 4096, 1, tuple(range(8 * it, 8 * it + 6))) for it in owners]
        estimator = Estimator(requests, Targets(1000.0, 1.0))
        return estimator.own_rate(WorkerGroup(kind, Role.PREFILL, 1, 1))

    fresh = rate(1 << 20, 1000)
    assert rate(1 << 20, 10) == pytest.approx(4 * fresh, rel=0.05)
    assert rate(1 << 14, 10) == pytest.approx(fresh)


def test_experts_are_spread_where_that_holds_more_answers():
    inventory, _ = resolve_inventory([Entry(16, "b200")], "deepseek-r1")
    long_answers = generate("fixed", 100, input_tokens=2000, output_tokens=8000)
    for ttft, spread in ((20.0, True), (0.2, False)):  # A prompt has only its own rank's GPU.
        listed = shortlist(inventory, Estimator(long_answers, Targets(ttft, 0.1)), 1)
        (whole,) = (each for each in listed if each.placement is Mode.WHOLE)
        assert whole.groups[0].spreads_experts is spread


@pytest.mark.parametrize(
    "counts",
    [
        {"h200": 8, "mi350x": 8},
        {"h100": 7, "b200": 3},
        {"h200": 2, "mi300x": 12, "mi325x": 1},
        {"gb200": 72},
    ],
    ids=str,
)
def test_shortlists_fit_their_hosts_and_pair_like_kv(counts):
    inventory, _ = resolve_inventory(
        [Entry(n, name) for name, n in counts.items()], "llama-3.1-70b"
    )
    listed = shortlist(inventory, Estimator(generate("chat", 200), Targets(2.0, 0.03)), 4)
    assert {Mode.WHOLE} < {arrangement.placement for arrangement in listed}
    for arrangement in listed:
        slots = slots_of(arrangement)
        taken = [(slot.host, gpu) for slot in slots for gpu in slot.gpus]
        assert len(set(taken)) == len(taken)
        assert all(slot.gpus[-1] < slot.group.hardware.per_host for slot in slots)
        for name, count in counts.items():
            assert 0 < sum(host.startswith(name) for host, _ in taken) <= count
        sides = [group for group in arrangement.groups if group.role is not Role.BOTH]
        assert len({group.hardware.kv_dtype for group in sides}) <= 1
