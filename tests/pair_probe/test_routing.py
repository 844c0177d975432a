"""Routing's use of the probe's groups, in fleets too large for one subset."""

from itertools import product
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.routing.candidates import Candidates
from pdrouter.routing.pairs import NOTHING_PROVEN, Pairs
from pdrouter.routing.policies.least_time.subsets import SUBSET_WORKERS, Subsets
from pdrouter.routing.types import Job, Mode, Role, WorkerSpec
from pdrouter.routing.worker import Worker

JOB = Job(1, None, 100, split_by=frozenset({"x"}))


def candidates(prefills, decodes, pairs):
    workers = [
        Worker(WorkerSpec(name, role, "x", serves_whole=False))
        for role, names in ((Role.PREFILL, prefills), (Role.DECODE, decodes))
        for name in names
    ]
    return Candidates(workers, JOB, Mode.AUTO, pairs, lends=True)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=70), st.integers())
def test_every_worker_with_a_proven_partner_has_one_in_a_subset(groups, seed):
    rng = Random(seed)
    prefills = {f"p{n}": frozenset({group}) for n, group in enumerate(groups)}
    decodes = {f"d{n}": frozenset({rng.randrange(41)}) for n in range(60)}
    pairs = Pairs(prefill_groups=prefills, decode_groups=decodes)
    subsets = Subsets(candidates(prefills, decodes, pairs)).all
    usable = {
        (partner.name, member.worker.name)
        for subset in subsets
        for member in subset.decoders
        for partner in member.partners
    }
    proven = {pair for pair in product(prefills, decodes) if pairs.allows(*pair)}
    assert usable <= proven
    assert set().union(*usable) == set().union(*proven)
    assert all(len(subset.members) <= 2 * (SUBSET_WORKERS + 2) for subset in subsets)


def test_an_unproven_fleet_is_not_gone_through_pair_by_pair(monkeypatch):
    lookups, as_prefill = [], Pairs.as_prefill
    monkeypatch.setattr(Pairs, "as_prefill", lambda *args: lookups.append(1) or as_prefill(*args))
    names = [[f"{side}{n}" for n in range(500)] for side in "pd"]
    fleet = candidates(*names, NOTHING_PROVEN)
    assert not any(map(fleet.partners, fleet.decoders))
    assert not Subsets(fleet).all
    assert len(lookups) < 5000
