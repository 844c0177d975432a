"""Each worker reads KV one way, named by a letter. A pair is right if its letters are equal."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdrouter.pair_probe.findings import Finding, Verdict
from pdrouter.pair_probe.verdicts import Ledger


class Pools:
    def __init__(self, prefill, decode):
        senders = {f"p{index}": way for index, way in enumerate(prefill)}
        receivers = {f"d{index}": way for index, way in enumerate(decode)}
        self.ways = senders | receivers
        self.pairs = list(product(senders, receivers))
        self.ledger = Ledger()

    def truth(self, pair):
        ways = {self.ways[name] for name in pair}
        if "?" in ways:
            return Verdict.UNJUDGED
        return Verdict.OK if len(ways) == 1 else Verdict.WRONG

    def settle(self):
        probed = []
        while pair := self.ledger.next_probe(self.pairs):
            self.ledger.record(pair, Finding(self.truth(pair), "probed"))
            probed.append(pair)
        return probed

    def verdicts(self):
        return {pair: f.verdict for pair, f in self.ledger.findings(self.pairs).items()}

    def assert_all_known(self):
        assert self.verdicts() == {pair: self.truth(pair) for pair in self.pairs}


@pytest.mark.parametrize(
    ("prefill", "decode", "most_probes"),
    [
        pytest.param("a" * 20, "a" * 30, 49, id="healthy"),
        pytest.param("b" + "a" * 19, "a" * 30, 51, id="first-sender-bad"),
        pytest.param("a" * 20, "a" * 29 + "b", 49, id="last-receiver-bad"),
        pytest.param("a" * 20, "b" * 30, 70, id="all-wrong"),
        pytest.param("ab" * 10, "ab" * 15, 75, id="two-halves-that-each-agree"),
        pytest.param("a", "bbbba", 5, id="the-only-good-receiver-comes-last"),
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
    pools.ledger.forget(restarted)
    assert len(pools.settle()) == 1
    pools.assert_all_known()


def test_one_mended_sender_is_tried_with_every_receiver():
    pools = Pools("bbbb", "aaaa")
    pools.settle()
    pools.ways["p2"] = "a"
    pools.ledger.forget("p2")
    pools.settle()
    pools.assert_all_known()


def test_only_doubts_are_probed_again():
    pools = Pools("ab?", "aa")
    pools.settle()
    assert pools.ledger.has_doubts
    pools.ways["p2"] = "a"
    pools.ledger.reopen_doubts()
    assert [prefill for prefill, _ in pools.settle()] == ["p2"]
    assert not pools.ledger.has_doubts
    pools.assert_all_known()
