import json
import subprocess

import pytest
from msgspec.structs import replace

from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile
from pdrouter.measure.fit.profile import Timed, adjusted, bursts_for, fit
from pdrouter.measure.fit.solver import solve
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from tests.support.processes import PDROUTER, Server

BASE = load_profile("h200:gpt-oss-120b")
PLAIN = Profile(
    2,
    step_ms=30,
    prefill_token_ms=2.5,
    decode_token_ms=4,
    context_token_ms=0.003,
    attention_pair_ms=0.0004,
)
SLOWER = {"compute_scale": 0.5, "bandwidth_scale": 0.7, "layer_ms": 0.15, "sequence_ms": 0.05}
SMALL = ("--input-tokens=200", "--output-tokens=8", "--concurrency=4", "--repeats=1")


def test_the_solver_finds_numbers_far_from_its_start():
    def errors(v):
        return [v["a"] * v["b"] / 50 - 1, v["a"] / v["b"] / 200 - 1]

    found = solve(errors, {"a": 10, "b": 2, "unused": 7})
    assert found == pytest.approx({"a": 100, "b": 0.5, "unused": 7}, rel=0.01)


@pytest.mark.parametrize(
    ("truth", "start"),
    [
        pytest.param(PLAIN, Profile(2), id="plain-times"),
        pytest.param(adjusted(BASE, SLOWER), BASE, id="efficiencies"),
        pytest.param(BASE, replace(BASE, constants=None, request_ms=0), id="from-a-plain-roofline"),
    ],
)
def test_a_fit_predicts_steps_that_it_never_saw(truth, start):
    setup = Setup([Machine("real", truth)], "round-robin", noise=0.02)
    observed = [Timed.of(simulate(setup, burst.requests)) for burst in bursts_for(2048, 64, 32)]
    profile, _ = fit(Machine("fitted", start), observed)
    for load in ((0, 20, 20_000, 20_000), (3000, 10, 9000, 3_000_000)):
        assert profile.timer().seconds(*load) == pytest.approx(truth.timer().seconds(*load), 0.1)


def bench_fit(*flags):
    return subprocess.run([*PDROUTER, "bench", "fit", *flags], capture_output=True, text=True)


def test_a_live_worker_becomes_a_profile_file(tmp_path):
    path = tmp_path / "mine.yaml"
    with Server("worker", "--emulate=h200", "--kv-blocks=100", "--max-model-len=999") as worker:
        ended = bench_fit(f"--url={worker.url}", f"--out={path}", "--watts=50", "--json", *SMALL)
        too_long = bench_fit(f"--url={worker.url}", "--input-tokens=2000")
    assert ended.returncode == 0, ended.stderr
    report, profile = json.loads(ended.stdout), load_profile(str(path))
    assert (report["basis"], len(report["bursts"])) == ("emulated", 7)
    assert (profile.name, profile.basis) == ("mine", "fitted")
    assert "an emulated worker" in profile.source
    assert (profile.kv_tokens, profile.context_tokens, profile.watts) == (1600, 999, 50)
    assert profile.step_ms == report["profile"]["step_ms"] > 0
    assert too_long.returncode == 2
    assert "room for prompts of about" in too_long.stderr


def test_a_gateway_with_several_workers_is_refused():
    with Server("up", "--emulate=instant", ready_path="/ready") as gateway:
        ended = bench_fit(f"--url={gateway.url}", *SMALL)
    assert ended.returncode == 2
    assert "several workers" in ended.stderr
