"""The simulated worker against the emulated one, whose steps are played on a virtual clock."""

import argparse
import time
from dataclasses import fields

import pytest
from msgspec.structs import replace

from pdrouter.cli.worker import add_arguments
from pdrouter.hardware.files import load_profile, profile_text
from pdrouter.hardware.profile import Stated
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.worker.emulated.runner import load_emulated
from pdrouter.worker.emulated.steps import step_load
from pdrouter.worker.engine.sampling import Sampling
from pdrouter.worker.engine.scheduler import Scheduler, Sequence
from pdrouter.worker.settings import WorkerSettings
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request
from tests.support.processes import wait_until
from tests.worker.support import Worker


def saved(profile, folder):
    (path := folder / "profile.yaml").write_text(profile_text(profile))
    return path


def emulated(path, *flags):
    add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(["--port=1", *flags])
    settings = WorkerSettings(**{f.name: getattr(args, f.name) for f in fields(WorkerSettings)})
    return load_emulated(settings, str(path))


def played_token_by_token(requests, model):
    """The times of each request's first and last token."""
    limits = model.max_running, model.prefill_budget
    scheduler = Scheduler(model.blocks, 16, *limits, window_tokens=model.window_tokens)
    arriving = [
        (r.at + model.request_seconds, Sequence([n] * r.input_tokens, Sampling(r.output_tokens)))
        for n, r in enumerate(requests)
    ]
    times, now = {sequence: [] for _, sequence in arriving}, 0.0
    while arriving or scheduler.running or scheduler.waiting:
        while arriving and arriving[0][0] <= now:
            scheduler.add(arriving.pop(0)[1])
        chunks = scheduler.plan().chunks
        now = now + model.emulates.step_seconds(step_load(chunks)) if chunks else arriving[0][0]
        scheduler.computed(chunks)
        for sequence in (chunk.sequence for chunk in chunks if chunk.samples):
            sequence.tokens.append(0)
            times[sequence].append(now)
            if sequence.generated == sequence.sampling.max_tokens:
                scheduler.finish(sequence)
    assert scheduler.allocator.used == 0
    return [(tokens[0], tokens[-1]) for tokens in times.values()]


def assert_alike(requests, profile, folder):
    twin = Setup([Machine("b", profile, samples_with_prefill=False)], "least-loaded", noise=0)
    timings = simulate(twin, requests)
    played = played_token_by_token(requests, emulated(saved(profile, folder), "--block-size=16"))
    ttft = sum(first - request.at for request, (first, _) in zip(requests, played, strict=True))
    assert sum(timing.ttft for timing in timings) == pytest.approx(ttft, rel=0.03)
    streaming = sum(timing.ended - timing.first_token for timing in timings)
    assert streaming == pytest.approx(sum(last - first for first, last in played), rel=0.03)


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("h200:llama-3.1-70b:2", 2),
        ("h200:llama-3.1-70b:2", 12),
        ("mi355x:deepseek-r1:8:spec3", 8),
        ("b200:deepseek-r1:8:ep:dp8:sglang", 8),
    ],
)
def test_they_take_the_same_time(tmp_path, name, rate):
    profile = replace(load_profile(name), request_ms=30, stated=Stated(kv_tokens=200_000))
    assert_alike(generate("chat", 150, rate, input_tokens=800, output_tokens=60), profile, tmp_path)


def test_they_fit_as_many_sequences_with_windows(tmp_path):
    profile = replace(load_profile("h200:gpt-oss-120b"), stated=Stated(kv_tokens=2048))
    # Four fit without their windows, and three with.
    requests = [Request(n / 1000, 464, 16) for n in range(24)]
    assert_alike(requests, profile, tmp_path)


@pytest.mark.parametrize("length", [100, 1000])
def test_the_emulated_pool_holds_the_longest_request_with_its_window(tmp_path, length):
    profile = replace(load_profile("h200:gpt-oss-120b"), stated=Stated(kv_tokens=16))
    model = emulated(saved(profile, tmp_path), "--block-size=16", f"--max-model-len={length}")
    [(first, last)] = played_token_by_token([Request(0.0, length - 5, 5)], model)
    assert 0 < first < last


def test_an_emulated_request_waits_outside_the_queue_and_may_leave(tmp_path):
    (path := tmp_path / "profile.yaml").write_text("version: 3\nrequest_ms: 300\n")
    body = {"prompt": "x", "max_tokens": 1}
    with Worker("--emulate", path, "--max-num-queued-reqs", 1) as worker:
        with worker.send(body):
            time.sleep(0.1)
        wait_until(lambda: worker.post(body).status_code == 200, what="its place to be free")
        assert worker.post(body).elapsed.total_seconds() >= 0.299
        worker.wait_idle()
