"""Each worker reads KV one way, named by a letter. A pair is right if its letters are equal."""

from collections import Counter
from itertools import permutations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.pair_probe.findings import Finding, Verdict
from pdrouter.pair_probe.verdicts import PairVerdicts


class Pools:
    def __init__(self, prefill, decode):
        prefills = {f"p{index}": way for index, way in enumerate(prefill)}
        decodes = {f"d{index}": way for index, way in enumerate(decode)}
        self.ways = prefills | decodes
        self.pairs = list(product(prefills, decodes))
        self.known = PairVerdicts()
        self.arrive = lambda: self.known.set_present(list(prefills), list(decodes))
        self.now = self.rounds = 0

    def truth(self, pair):
        ways = {self.ways[name] for name in pair}
        if "?" in ways:
            return Verdict.UNJUDGED
        return Verdict.OK if len(ways) == 1 else Verdict.WRONG

    def settle(self):
        """In rounds, each of as many probes as may run at once."""
        probed = []
        self.arrive()
        while True:
            busy, pairs = set(), []
            for pair in self.known.next_probes((), busy, self.now):
                assert pair[1] not in busy
                busy.add(pair[1])
                pairs.append(pair)
            if not pairs:
                return probed
            for pair in pairs:
                self.known.record(pair, Finding(self.truth(pair), "probed"), self.now)
            probed += pairs
            self.rounds += 1

    def verdicts(self):
        found = [finding.verdict for finding in self.known.findings(self.pairs)]
        counted = Counter()
        for _, finding, pairs in self.known.tally():
            counted[finding.verdict] += pairs
        assert counted == Counter(found)
        return dict(zip(self.pairs, found, strict=True))

    def assert_all_known(self):
        assert self.verdicts() == {pair: self.truth(pair) for pair in self.pairs}


@pytest.mark.parametrize(
    ("prefill", "decode", "most_probes"),
    [
        pytest.param("a" * 20, "a" * 30, 49, id="healthy"),
        pytest.param("b" + "a" * 19, "a" * 30, 51, id="first-prefill_worker-bad"),
        pytest.param("a" * 20, "a" * 29 + "b", 51, id="last-decode_worker-bad"),
        pytest.param("a" * 20, "b" * 30, 70, id="all-wrong"),
        pytest.param("ab" * 10, "ab" * 15, 75, id="two-halves-that-each-agree"),
        pytest.param("a", "bbbba", 5, id="the-only-good-decode_worker-comes-last"),
        pytest.param("a" * 20, "?" * 30, 70, id="nothing-can-be-judged"),
        pytest.param("?aa", "aaa", 7, id="one-cannot-be-judged"),
    ],
)
def test_few_probes_settle_every_pair(prefill, decode, most_probes):
    pools = Pools(prefill, decode)
    assert len(pools.settle()) <= most_probes
    pools.assert_all_known()


ways = st.text("aab?", min_size=1, max_size=12)


@given(ways, ways)
def test_every_worker_is_probed_and_no_wrong_pair_passes(prefill, decode):
    pools = Pools(prefill, decode)
    probed = pools.settle()
    assert {name for pair in probed for name in pair} == pools.ways.keys()
    assert len(probed) <= 4 * len(pools.ways)
    for pair, verdict in pools.verdicts().items():
        assert verdict is not Verdict.PENDING
        assert verdict is not Verdict.OK or pools.truth(pair) is Verdict.OK
    if "?" not in prefill + decode:
        assert set(pools.verdicts().values()) <= {Verdict.OK, Verdict.WRONG}


@pytest.mark.parametrize("restarted", ["p0", "p1", "d0", "d2"])
def test_a_restart_costs_one_probe(restarted):
    pools = Pools("aba", "aaa")
    pools.settle()
    pools.known.forget([restarted])
    assert len(pools.settle()) == 1
    pools.assert_all_known()


def test_one_mended_prefill_worker_is_tried_with_every_decode_worker():
    pools = Pools("bbbb", "aaaa")
    pools.settle()
    pools.ways["p2"] = "a"
    pools.known.forget(["p2"])
    pools.settle()
    pools.assert_all_known()


@pytest.mark.parametrize(("each", "rounds"), [(8, 2), (1000, 2)])
def test_sound_pools_are_probed_side_by_side(each, rounds):
    pools = Pools("a" * each, "a" * each)
    assert (len(pools.settle()), pools.rounds) == (2 * each - 1, rounds)
    assert [tally.pairs for tally in pools.known.tally()] == [each * each]


@pytest.mark.parametrize("way", "b?")
def test_no_verdict_is_for_good(way):
    pools = Pools("a" + way, "aa")
    pools.settle()
    for _ in range(20):
        assert not pools.settle()
        pools.now = max(pools.known.retry_times)
        assert {prefill for prefill, _ in pools.settle()} == {"p1"}
    assert max(pools.known.retry_times) - pools.now == {"b": 900, "?": 60}[way]
    pools.ways["p1"], pools.now = "a", max(pools.known.retry_times)
    pools.settle()
    pools.assert_all_known()


def test_only_a_pass_undoes_a_wrong_answer():
    pools = Pools("b", "a")
    pools.settle()
    pools.ways["p0"], pools.now = "?", max(pools.known.retry_times)
    assert pools.settle()
    assert pools.verdicts() == {("p0", "d0"): Verdict.WRONG}


def test_a_pair_that_answered_wrongly_is_not_excused_by_the_others():
    pools = Pools("aa", "aa")
    pools.arrive()
    for pair in pools.pairs:
        verdict = Verdict.WRONG if pair == ("p0", "d0") else Verdict.OK
        pools.known.record(pair, Finding(verdict, "probed"), 0)
    assert pools.known.exceptions == [("p0", "d0")]
    assert Counter(pools.verdicts().values()) == {Verdict.OK: 3, Verdict.WRONG: 1}


@given(st.integers(1, 7))
def test_workers_in_both_roles_are_never_paired_with_themselves(size):
    pools, names = Pools("", ""), [f"w{n}" for n in range(size)]
    pools.ways, pools.pairs = dict.fromkeys(names, "a"), list(permutations(names, 2))
    pools.arrive = lambda: pools.known.set_present(names, names)
    assert all(prefill != decode for prefill, decode in pools.settle())
    pools.assert_all_known()
