"""The baselines of bench/routing: their gateway, ThunderAgent's rule, the search and its key."""

import dataclasses
from pathlib import Path

import pytest

from bench.routing import baseline_search, baselines, cases, draws
from bench.routing.attainment import attains
from bench.routing.baseline_search import Entrant
from bench.routing.cases import THUNDERAGENT, Arrangement, Case, under_peer, with_memory
from bench.routing.ledger import Found, Ledger
from bench.routing.peers import RULES
from bench.routing.rates import highest_step, rate_at
from bench.routing.trials import Trials
from pdrouter.errors import UsageError
from pdrouter.routing.policies import simple
from pdrouter.routing.types import Mode, Slo
from pdrouter.simulate import links
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request
from pdrouter.workloads.shaping import at_rate
from tests.simulate.support import machine, profile


def test_there_are_sixty_cases_and_ten_are_for_tuning():
    counts = [len(list(cases.cases(Path(), only))) for only in ([], ["tuning"], ["untouched"])]
    assert counts == [60, 10, 50]


@pytest.mark.parametrize("names", [("b1", "b2", "b3"), ("p1", "p2", "d1", "d2")])
@pytest.mark.parametrize("rule", ["dynamo", "lmetric", "smg"])
def test_a_rule_places_alike_on_its_own_gateway_and_as_a_plug_in(rule, names, monkeypatch):
    monkeypatch.setitem(simple.PICKS, "random", RULES[rule](Slo()))
    fleet = [machine(name, slowness) for slowness, name in enumerate(names, 1)]
    setup = Setup(fleet, "random", placement=Mode.SPLIT if "p1" in names else Mode.WHOLE)
    requests = generate("chat", 100, 4, output_tokens=50)
    plugged_in = simulate(dataclasses.replace(setup, kv_events=True), requests)
    assert simulate(under_peer(rule, setup), requests) == plugged_in


def test_thunderagent_holds_back_the_sessions_that_do_not_fit():
    requests = []
    for session in range(6):  # Of which three fit.
        blocks = tuple(range(100 * session, 100 * session + 6))
        requests.append(Request(0, 3100, 20, blocks))
        requests += [Request(1, 3100, 20, blocks, len(requests) + turn - 1) for turn in range(9)]
    setup = Setup([machine("b", profile=with_memory(profile(), 10_000))], "least-loaded")
    held, unheld = (simulate(each, requests) for each in (under_peer(THUNDERAGENT, setup), setup))
    assert {timing.error for timing in held} == {""}
    assert sum(timing.cached_tokens == 3072 for timing in held) == 54
    assert sum(timing.cached_tokens == 3072 for timing in unheld) < 27


@pytest.mark.parametrize(
    ("highest", "found"), [(9, 9), (10, 10), (77, 77), (-60, -60), (-999, None)]
)
def test_the_search_finds_the_highest_step_that_passes(highest, found):
    assert highest_step(lambda step: step <= highest, 10) == found


@pytest.fixture
def small_case(monkeypatch):
    requests = generate("chat", 60, input_tokens=6000, output_tokens=10)
    monkeypatch.setattr(Case, "workload", lambda _: requests)
    monkeypatch.setattr(Case, "requests", lambda _, rate: at_rate(requests, rate))
    monkeypatch.setitem(cases.FLEETS, "two-vendor", {"h200": 2, "b200": 1})
    monkeypatch.setattr(baseline_search, "SCANNED_COUNTS", (1, 2))
    return Case("two-vendor", "llama-3.1-70b", "azure", "server", Path())


@pytest.mark.parametrize("limits", cases.TPOT_SECONDS)
def test_a_baselines_rate_passes_in_a_run_of_its_own_and_the_next_fails(small_case, limits):
    def setup_of(entrant):
        return small_case.baseline(entrant.rule, entrant.arrangement)

    hint = Entrant("llm-d", Arrangement(1, fastest=False))
    race = baseline_search.best_arranged(Trials(small_case, setup_of), limits, 3.0, hint)
    meets = dataclasses.replace(small_case, limits=limits).meets()
    verdicts = [
        attains(setup_of(entrant), small_case.requests(race.rate * times), meets)
        for entrant, times in ((race.winner, 1), (race.winner, rate_at(1)), (hint, 1))
    ]
    assert verdicts == [True, False, False]


def test_the_key_follows_the_simulator_and_not_our_routing(monkeypatch):
    monkeypatch.setattr(cases, "MODELS", cases.MODELS[:1])
    monkeypatch.setattr(baselines, "RULES", ["dynamo"])
    before = baselines.simulator_key()
    monkeypatch.delattr("pdrouter.routing.dispatcher.Dispatcher.handle")
    assert baselines.simulator_key() == before
    monkeypatch.setattr(links, "LATENCY_SECONDS", 0.003)
    assert baselines.simulator_key() != before


def test_a_ledger_gives_the_latest_of_one_key_and_refuses_other_files(tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    for rate, key in ((1.0, "a"), (2.0, "a"), (3.0, "b")):
        ledger.add(Found("case", "urls", rate, "", key))
    assert [ledger.read(key)["case", "urls"].rate for key in ("a", None)] == [2.0, 3.0]
    (tmp_path / "ledger").write_text('{"case": "c", "contender": "x", "rate": 1, "detail": ""}\n')
    with pytest.raises(UsageError, match="line 1: not a ledger of version 1"):
        ledger.read()


@pytest.mark.parametrize("seed", range(4))
def test_a_drawn_target_out_of_reach_is_missed_even_on_an_idle_fleet(seed):
    case = draws.draw(seed, True, draws.Bounds(requests=50, seconds=(0, 1e9), workloads=["chat"]))
    alone = simulate(dataclasses.replace(case.setup, policy="round-robin"), case.requests, 1)
    assert all(map(case.in_time, alone))
    assert not any(draws.meets(timing, case.setup.targets) for timing in alone)
