from functools import partial
from random import Random

import pytest

from kvtransfer.format import KvClaim, KvDtype
from pdrouter.routing.pairs import Pairs
from pdrouter.routing.placement import Placer
from pdrouter.routing.policies.base import Wait
from pdrouter.routing.policies.least_time.policy import LeastTime
from pdrouter.routing.policies.per_phase import PerPhase
from pdrouter.routing.policies.simple import PICKS, Simple
from pdrouter.routing.prefix.approximate import hash_prefixes
from pdrouter.routing.types import (
    Choice,
    Fault,
    Job,
    Leg,
    Mode,
    Phase,
    Refusal,
    Role,
    Slo,
    WorkerSpec,
)
from pdrouter.routing.worker import FAILURES_TO_TRIP, TRIPPED_SECONDS, Health, Worker

ROLES = {"p": Role.PREFILL, "d": Role.DECODE, "b": Role.BOTH}
SPLITTABLE = Job(1, "m", 100, split_by=frozenset({"x"}))
UNSPLITTABLE = Job(1, "m", 100)
FN, FNUZ = KvClaim(dtype=KvDtype.FP8_E4M3FN), KvClaim(dtype=KvDtype.FP8_E4M3FNUZ)


def worker(name, inflight=0, health=Health.HEALTHY, models=("m",), dialect="x", **spec):
    made = Worker(WorkerSpec(name, ROLES[name[0]], dialect, **spec))
    made.health, made.models, made.has_reported = health, frozenset(models), True
    for job in range(inflight):
        made.reserve(Leg(job, 1, Phase.DECODE, name), SPLITTABLE, made, 0, 0.0)
    return made


def per_phase(pick):
    side = Simple(lambda _: pick, Slo(), Random(0))
    return PerPhase(side, side)


def least_time():
    return LeastTime(Slo(), 30.0, Random(0))


POLICIES = {
    **{name: partial(per_phase, pick) for name, pick in PICKS.items()},
    "least-time": least_time,
    "least-time-by-phase": lambda: PerPhase(least_time(), least_time()),
}


def place(fleet, job=SPLITTABLE, mode="auto", policy="least-time", avoid=(), now=0.0, ejected=()):
    placer = Placer(Mode(mode), POLICIES[policy]())
    placer.pairs = Pairs(frozenset(ejected))
    workers = [worker(item) if isinstance(item, str) else item for item in fleet]
    decision = placer.place(job, workers, set(avoid), now)
    if isinstance(decision, Choice):
        return ">".join(filter(None, (decision.placement.prefill, decision.placement.decode)))
    return decision


def full(name):
    return worker(name, inflight=1, max_inflight=1)


def split_only(name, **spec):
    return worker(name, serves_whole=False, **spec)


@pytest.mark.parametrize(
    ("fleet", "options", "want"),
    [
        pytest.param(["p", "d"], {}, "p>d", id="a-pair-splits"),
        pytest.param(["p", "d"], {"job": UNSPLITTABLE}, "d", id="unsplittable-goes-to-decode"),
        pytest.param([worker("d", 1), "p"], {"mode": "whole"}, "p", id="whole-uses-every-role"),
        pytest.param(["b1", "b2"], {}, "b1", id="both-serves-whole"),
        pytest.param(["b1", "b2"], {"mode": "split"}, "b2>b1", id="both-splits-when-told"),
        pytest.param(["b1"], {"mode": "split"}, "b1", id="nobody-pairs-with-itself"),
        pytest.param(["p", "b"], {}, "p>b", id="both-fills-a-missing-role"),
        pytest.param(["p", worker("d", 1), "b"], {}, "b", id="both-shares-the-load"),
        pytest.param(["p", worker("d1", 2), worker("d2", 1)], {}, "p>d2", id="least-depth"),
        pytest.param(["p", worker("d", health=Health.DOWN)], {}, "p", id="prefill-stands-in"),
        pytest.param([split_only("p")], {}, Refusal.NO_WORKER, id="unless-it-cannot"),
        pytest.param(["p", full("d")], {}, Wait(), id="a-full-decode-is-waited-for"),
        pytest.param([full("p"), "d"], {}, Wait(), id="so-is-a-full-prefill"),
        pytest.param([worker("p", dialect="y"), "d"], {}, "d", id="dialects-do-not-mix"),
        pytest.param([worker("p", kv=FN), worker("d", kv=FNUZ)], {}, "d", id="nor-do-formats"),
        pytest.param(
            [
                split_only("p", kv=FN),
                split_only("d1", kv=FNUZ),
                split_only("d2", inflight=5, kv=FN),
            ],
            {},
            "p>d2",
            id="a-busier-decode-that-fits",
        ),
        pytest.param(["p1", "p2", "d"], {"ejected": [("p1", "d")]}, "p2>d", id="ejected-pair"),
        pytest.param(["p", "d1", "d2"], {"avoid": {"d1"}}, "p>d2", id="a-retry-goes-elsewhere"),
        pytest.param(["p", "d"], {"avoid": {"p"}, "mode": "split"}, "d", id="whole-if-need-be"),
        pytest.param(["p", "d"], {"avoid": {"d"}}, "p", id="even-on-a-prefill-worker"),
        pytest.param(["b"], {"avoid": {"b"}}, "b", id="if-it-can"),
        pytest.param([worker("b", models=["n"])], {}, Refusal.UNKNOWN_MODEL, id="unknown-model"),
        pytest.param([worker("b", health=Health.DOWN)], {}, Refusal.NO_WORKER, id="known-but-down"),
        pytest.param([], {}, Refusal.NO_WORKER, id="empty"),
    ],
)
@pytest.mark.parametrize("policy", ["cache-aware", "least-time", "least-time-by-phase"])
def test_place(fleet, options, want, policy):
    assert place(fleet, policy=policy, **options) == want


def test_a_tripped_breaker_allows_one_trial_after_its_cool_down():
    """Under a policy that does not itself shun a worker that fails."""
    flaky, other = worker("b1"), worker("b2", inflight=3)
    pick = partial(place, policy="least-loaded")
    for _ in range(FAILURES_TO_TRIP):
        assert pick([flaky, other]) == "b1"
        flaky.note_fault(Fault.ERROR, 0.0)
    assert (pick([flaky, other]), pick([flaky])) == ("b2", "b1")
    assert pick([flaky, other], now=TRIPPED_SECONDS) == "b1"
    trial = Leg(9, 1, Phase.WHOLE, "b1")
    flaky.reserve(trial, SPLITTABLE, None, 0, TRIPPED_SECONDS)
    assert pick([flaky, other], now=TRIPPED_SECONDS) == "b2"
    flaky.note_progress(trial)
    flaky.release(trial, TRIPPED_SECONDS)
    assert pick([flaky, other], now=TRIPPED_SECONDS) == "b1"


@pytest.mark.parametrize(("depth", "want"), [(0, "p2>d"), (8, "p2>d"), (9, "p1>d")])
def test_under_cache_aware_a_prefix_attracts_until_its_worker_leads_by_too_much(depth, want):
    prefix_hashes = hash_prefixes(b"", [memoryview(b"x" * 40_000)])
    holder = worker("p2", inflight=depth)
    holder.prefixes.add(prefix_hashes)
    job = Job(1, "m", 10_050, prefix_hashes, frozenset({"x"}))
    assert place(["p1", holder, "d"], job, policy="cache-aware") == want


def test_a_session_stays_put_when_another_worker_goes():
    names = [f"b{index}" for index in range(6)]
    jobs = [Job(1, "m", 1, session=f"user-{index}") for index in range(60)]
    before = [place(names, job, policy="consistent-hash") for job in jobs]
    after = [place(names[1:], job, policy="consistent-hash") for job in jobs]
    assert set(before) == set(names)
    assert all(old in (new, "b0") for old, new in zip(before, after, strict=True))


@pytest.mark.parametrize("policy", ["least-loaded", "power-of-two", "cache-aware", "least-time"])
def test_load_aware_policies_pass_over_the_busier_of_two(policy):
    assert place([worker("b1", 4), "b2"], policy=policy) == "b2"
