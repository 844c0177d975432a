import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from pdrouter.config.settings import PoolSettings, Settings
from pdrouter.config.simulated import Simulated
from pdrouter.errors import UsageError
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile, Stated
from pdrouter.routing.types import Mode
from pdrouter.simulate.fleet import build_fleet
from pdrouter.simulate.links import LATENCY_SECONDS
from pdrouter.simulate.run import Simulation, simulate
from pdrouter.simulate.setup import Setup
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request
from tests.simulate.support import machine

SMALL = Profile(2, step_ms=10, stated=Stated(kv_tokens=8000, kv_bytes_per_token=1000))


def alone(requests, *machines, **options):
    options = {"noise": 0, "policy": "least-loaded"} | options
    return simulate(Setup(machines or [machine("b")], **options), requests)


def test_one_request_takes_the_profiles_time():
    [timing] = alone([Request(1.0, 20_000, 101)])
    assert timing.ttft == pytest.approx(3 * 0.010 + 2.0)  # In three chunks.
    assert timing.tpot == pytest.approx(0.0102)
    assert (timing.error, timing.output_tokens) == ("", 101)


def test_a_prefix_is_reused_until_it_is_evicted():
    talk, other = (1, 2, 3, 4), tuple(range(10, 24))
    requests = [
        Request(0, 2100, 1, talk),
        Request(1, 2100, 1, talk),
        Request(2, 7200, 1, other),  # Leaves room for one block.
        Request(3, 2100, 1, talk),
    ]
    timings = alone(requests, machine("b", profile=SMALL))
    assert [timing.cached_tokens for timing in timings] == [0, 2048, 0, 512]


def test_answers_that_outgrow_memory_are_preempted_and_still_end():
    setup = Setup([machine("b", profile=SMALL)], policy="least-loaded")
    world = Simulation(setup, [Request(0, 1000, 3000)] * 4, None, None)
    assert [timing.output_tokens for timing in world.run()] == [3000] * 4
    assert world.workers["b"].engine.preemptions > 0


@pytest.mark.parametrize(
    ("senders", "crossing", "seconds"),
    [
        pytest.param(1, {}, 3.0, id="alone"),
        pytest.param(2, {}, 6.0, id="two-share-the-receivers-link"),
        pytest.param(1, {"zone": 0.004}, 6.0, id="capped-between-zones"),
    ],
)
def test_a_transfer_gets_its_share_of_the_link(senders, crossing, seconds):
    link = {"profile": SMALL, "link_gbit_per_s": 0.008}  # 1,000 tokens a second.
    fleet = [machine(f"p{number}", topology={"zone": "a"}, **link) for number in range(senders)]
    fleet.append(machine("d", topology={"zone": "b"}, **link))
    timings = alone([Request(0, 3000, 2)] * senders, *fleet, crossing_gbit_per_s=crossing)
    assert timings[0].ttft == pytest.approx(seconds + 0.02 + LATENCY_SECONDS, abs=0.011)


REQUESTS = st.lists(
    st.tuples(st.floats(0, 2), st.integers(0, 6000), st.integers(0, 1500), st.integers(0, 2)),
    min_size=1,
    max_size=30,
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    REQUESTS,
    st.sampled_from(Mode),
    st.sampled_from(["least-time", "round-robin"]),
    st.integers(1, 2),
)
def test_every_request_ends_and_gives_its_memory_back(drawn, mode, policy, gateways):
    requests = [
        Request(at, prompt, output, tuple(range(100 * talk, 100 * talk + prompt // 512)))
        for at, prompt, output, talk in drawn
    ]
    fleet = [machine(name, profile=SMALL) for name in ("b1", "b2")]
    setup = Setup(fleet, policy=policy, placement=mode, gateways=gateways)
    world = Simulation(setup, requests, None, None)
    for request, timing in zip(requests, world.run(), strict=True):
        assert (timing.error, timing.output_tokens) == ("", max(1, request.output_tokens))
        assert request.at <= timing.first_token <= timing.ended
    assert [node.engine.memory.used for node in world.workers.values()] == [0, 0]


@pytest.mark.parametrize("policy", ["least-time", "round-robin"])
def test_a_worker_is_sent_no_more_than_max_inflight(policy):
    pool = PoolSettings("h200", max_inflight=3, simulated=Simulated(workers=2))
    setup = build_fleet(Settings(pools=[pool], policy=policy)).setup
    timings = simulate(setup, [Request(0, 100, 200)] * 20)
    assert not any(timing.error for timing in timings)
    at_once = (sum(t.first_token <= one.first_token < t.ended for t in timings) for one in timings)
    assert max(at_once) == 6


def test_a_pool_runs_its_engine_and_counts_ranks_once():
    stated = Simulated("b200:deepseek-r1:8:ep:dp8")
    pool = PoolSettings("p", ["a:1"], engine="sglang", data_parallel_size=8, simulated=stated)
    [worker] = build_fleet(Settings(pools=[pool])).setup.machines
    assert worker.profile.engine == "sglang"


def test_a_requests_fixed_time_holds_up_no_other():
    slow_door = machine("b", profile=Profile(3, step_ms=10, request_ms=500))
    first, second = alone([Request(0, 10, 201), Request(1, 10, 1)], slow_door)
    assert (first.ttft, first.tpot) == pytest.approx((0.51, 0.01))
    assert second.ttft == pytest.approx(0.515, abs=0.0051)


def test_windowed_layers_take_memory_and_cross_the_link():
    windowed = replace(load_profile("h200:gpt-oss-120b"), stated=Stated(1128, 1000))
    whole = machine("b", profile=windowed)  # Half its layers keep 128 tokens.
    errors = [timing.error for timing in alone([Request(0, 999, 1), Request(0, 1000, 1)], whole)]
    assert errors == ["", "too_long"]
    pair = [machine(name, profile=windowed, link_gbit_per_s=0.0008) for name in "pd"]
    assert alone([Request(0, 500, 2)], *pair)[0].ttft == pytest.approx(6.28, abs=0.25)


def test_the_seed_alone_decides_the_result():
    requests, fleet = (
        generate("agentic", 200, 5, input_tokens=200),
        [machine("b1"), machine("b2", 2)],
    )
    runs = [simulate(Setup(fleet, seed=seed), requests) for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


def test_a_turn_waits_for_the_answer_before_it():
    first, second = alone([Request(0, 100, 50), Request(2.0, 200, 5, follows=0)])
    assert second.due == pytest.approx(first.ended + 2.0)


def test_a_closed_loop_keeps_its_concurrency():
    timings = simulate(Setup([machine("b")]), generate("chat", 60, output_tokens=20), 4)
    assert max(sum(t.due <= one.due < t.ended for t in timings) for one in timings) == 4


def test_what_cannot_run_is_named():
    assert alone([Request(0, 9000, 1)], machine("b", profile=SMALL))[0].error == "too_long"
    with pytest.raises(UsageError, match="no workers"):
        simulate(Setup([]), [Request(0, 1, 1)])


def test_each_profiles_basis_and_error_are_named(tmp_path):
    text = "version: 3\nbasis: derived\nstep_ms: 1\nerror: {median: 0.08, p95: 0.31}\n"
    (tmp_path / "ours.yaml").write_text(text)
    names = {"a": "ours.yaml", "b": "ours.yaml", "c": "instant"}
    pools = [PoolSettings(pool, simulated=Simulated(name, 1)) for pool, name in names.items()]
    ours, instant = build_fleet(Settings(pools=pools), folder=tmp_path).bases
    assert all(word in ours for word in ("ours", "derived", "8% at the median", "31% at the 95th"))
    assert "not known" in instant
