from random import Random

import pytest
from msgspec.structs import replace

from pdrouter.errors import UsageError
from pdrouter.measure.client import mlperf
from pdrouter.measure.client.endpoint import Endpoint, connect
from pdrouter.measure.client.sender import Options, Outcome
from pdrouter.measure.results.schema import LatencyLimits
from pdrouter.measure.scenarios.drivers import LIVE_LENGTHS
from pdrouter.measure.scenarios.goodput import highest_rate, search
from pdrouter.measure.scenarios.journal import Journal
from pdrouter.measure.scenarios.presets import Scenario
from pdrouter.measure.scenarios.run_settings import RunSettings
from pdrouter.measure.scenarios.trial import attempt
from pdrouter.workloads.request import Request, Timing
from tests.measure.scripted import Scripted, plain, text_of, whole_answer

REQUESTS = [Request(0, 20 + index, 7) for index in range(5)]
SETTINGS = RunSettings(Scenario.SERVER, REQUESTS, LatencyLimits(ttft_ms=100), seconds=10)


async def through_loadgen(server, plan, folder, stop=None):
    async with server, connect(Endpoint(server.url)) as client:
        return await mlperf.run(client, REQUESTS, Options(), plan, folder, stop)


async def test_offline_sends_each_request_once_and_survives_a_failure(tmp_path, monkeypatch):
    def script(path, body):
        return plain(500) if len(text_of(body).split()) == 22 else whole_answer(body)

    monkeypatch.chdir(tmp_path)
    outcome = await through_loadgen(Scripted(script), mlperf.LoadGenSettings(5), tmp_path / "logs")
    assert [timing.input_tokens for timing in outcome.timings] == [20, 21, 22, 23, 24]
    assert [timing.error for timing in outcome.timings] == ["", "", "HTTP 500", "", ""]
    assert len({timing.due for timing in outcome.timings}) == 1
    assert outcome.verdict == "VALID"
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]


async def test_server_times_are_loadgens_schedule_and_not_its_sends(tmp_path):
    plan = mlperf.LoadGenSettings(1, rate=100, seconds=0.2, ttft_ms=60_000, seed=3)
    servers = [Scripted(), Scripted()]
    one, two = [(await through_loadgen(server, plan, tmp_path)).timings for server in servers]
    assert 10 < len(one) == len(two) < 40
    scheduled = [timing.due - one[0].due for timing in one]
    assert [timing.due - two[0].due for timing in two] == pytest.approx(scheduled, abs=0.02)
    assert len({text_of(body) for body in servers[0].bodies}) == len(one)


async def test_a_stopped_run_has_no_verdict(tmp_path):
    plan = mlperf.LoadGenSettings(1, rate=10, seconds=600)
    outcome = await through_loadgen(Scripted(), plan, tmp_path, stop=lambda *_: True)
    assert outcome.verdict is None


class Capacity:
    """Misses the limit above a rate."""

    lengths = LIVE_LENGTHS

    def __init__(self, rate, failures=0, verdict=None):
        self.rate, self.failures, self.verdict = rate, failures, verdict

    def scenario(self, settings, rate, step, watch):
        first = 0.05 if (rate or 0) <= self.rate else 0.5
        good = Timing(0, 9, 9, first_token=first, ended=1)
        timings = [good] * (100 - self.failures) + [replace(good, error="cut")] * self.failures
        return Outcome(timings, verdict=self.verdict)


@pytest.mark.parametrize(
    ("driver", "settings", "valid"),
    [
        pytest.param(Capacity(9), SETTINGS, True, id="inside"),
        pytest.param(Capacity(1), SETTINGS, False, id="over-the-limit"),
        pytest.param(Capacity(9, failures=2), SETTINGS, False, id="failures"),
        pytest.param(
            Capacity(9, failures=2), RunSettings(Scenario.OFFLINE, []), False, id="no-limits"
        ),
        pytest.param(Capacity(9, verdict="INVALID"), SETTINGS, True, id="too-short-for-loadgen"),
        pytest.param(
            Capacity(9, verdict="INVALID"),
            RunSettings(Scenario.SERVER, [], strict=True),
            False,
            id="strict",
        ),
    ],
)
def test_validity(driver, settings, valid):
    assert attempt(driver, settings, 5, "step").point.valid is valid


@pytest.mark.parametrize(("capacity", "guess"), [(37, 2), (37, 900), (1.2, 50)])
def test_the_search_finds_the_highest_valid_rate(capacity, guess):
    best, _ = search(lambda rate: attempt(Capacity(capacity), SETTINGS, rate, ""), SETTINGS, guess)
    assert best.point.valid
    assert capacity / 1.051 <= best.point.rate <= capacity


@pytest.mark.parametrize("seed", range(20))
def test_the_search_ends_just_under_the_limit(seed):
    limit = 10 ** Random(seed).uniform(-1, 4)
    assert limit / 1.02 <= highest_rate(lambda rate: rate <= limit, 30) <= limit


def test_the_search_gives_zero_if_nothing_passes():
    assert highest_rate(lambda rate: False, 30) == 0


def test_a_search_that_finds_nothing_stops_at_a_useful_number_of_requests():
    best, trials = search(lambda rate: attempt(Capacity(0), SETTINGS, rate, ""), SETTINGS, 8)
    assert (best.point.valid, best.point.rate) == (False, 1)
    assert len(trials) < 8
    assert "No rate was valid" in best.warnings[0]


def test_a_replay_that_is_cut_keeps_whole_sessions():
    turns = [
        Request(9, 1, 1),
        Request(0, 2, 1, follows=0),
        Request(1, 3, 1),
        Request(8, 4, 1, follows=2),
    ]
    cut = RunSettings(Scenario.REPLAY, turns).replayed(None, 5)
    assert cut == [Request(1, 3, 1), Request(8, 4, 1, follows=0)]


def test_a_journal_keeps_finished_steps(tmp_path):
    path = tmp_path / "progress.jsonl"
    Journal(path).once("a", int, lambda: 1)
    Journal(path).once("b", int, lambda: 2)
    assert [Journal(path).once(step, int, lambda: 0) for step in "abc"] == [1, 2, 0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{}\n{", "truncated"), ('{"a":' + "[" * 100_000, "recursion"), (" " * 200_001, "larger")],
    ids=["cut", "deep", "large"],
)
def test_a_damaged_journal_is_refused_until_a_restart(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr("pdrouter.measure.scenarios.journal.MAX_BYTES", 200_000)
    (path := tmp_path / "progress.jsonl").write_text(content)
    with pytest.raises(UsageError, match=f"{cause}.*--restart"):
        Journal(path)
    assert Journal(path, restart=True).once("a", int, lambda: 1) == 1
