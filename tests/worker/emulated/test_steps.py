"""Whose time a step is."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest

from kvtransfer import KvDtype, KvFormat, KvLayout
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile
from pdrouter.worker.emulated import runner
from pdrouter.worker.emulated.pool import HEAD_SIZE, ToyPool
from pdrouter.worker.emulated.steps import shares, step_load
from pdrouter.worker.engine.scheduler import Chunk, Sequence
from tests.worker.support import Worker


def chunk(request, start, end):
    return Chunk(Sequence([0] * end, request_id=request), start, end, [], end - start == 1)


def test_a_request_has_what_it_adds_and_an_equal_part_of_the_rest():
    profile = Profile(1, step_ms=10, prefill_token_ms=0.1, decode_token_ms=2)
    chunks = [chunk("long", 0, 300), chunk("twins", 7, 8), chunk("twins", 7, 8)]
    assert shares(profile, chunks) == pytest.approx({"long": 0.035, "twins": 0.009})


@pytest.mark.parametrize("name", ["instant", "h200:gpt-oss-120b", "mi350x:llama-3.1-8b"])
@pytest.mark.parametrize("prompts", [(), (5,), (300, 300), (8000, 20)])
def test_shares_add_up_to_the_step(name, prompts):
    profile = load_profile(name)
    chunks = [chunk(f"p{at}", 0, size) for at, size in enumerate(prompts)]
    chunks += [chunk(f"d{end}", end - 1, end) for end in (10, 5000)]
    found = shares(profile, chunks)
    assert sum(found.values()) == pytest.approx(profile.step_seconds(step_load(chunks)))
    assert min(found.values()) >= 0


def test_the_step_log_names_requests_by_their_ids(slow_profile, tmp_path):
    with Worker("--emulate", slow_profile, "--step-log", tmp_path / "steps") as worker:
        for name, tokens in ("a", 2), ("b", 5):
            body = {"prompt": "one two", "max_tokens": tokens}
            assert worker.post(body, headers={"x-request-id": name}).is_success
        seconds = Counter()
        for line in (tmp_path / "steps").read_text().splitlines():
            seconds.update(json.loads(line)["seconds"])
    assert seconds == pytest.approx({"a": 0.03, "b": 0.06})  # A step for the prompt, too.


@pytest.mark.parametrize(
    ("same_request", "pause", "step"),
    [(True, 0.006, 0.024), (False, 0.006, 0.03), (True, 0.5, 0.03)],
    ids=["host-work-is-part-of-a-step", "idle-time-is-not", "nor-is-a-freeze"],
)
async def test_a_batch_keeps_to_its_timetable(monkeypatch, same_request, pause, step):
    clock = SimpleNamespace(now=1.0)

    async def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(runner, "asyncio", SimpleNamespace(sleep=sleep))
    kv_format = KvFormat("toy", 1, 1, HEAD_SIZE, 16, KvLayout.NHD, KvDtype.FP8_E4M3FN)
    timed = runner.TimedRunner(Profile(1, step_ms=30), ToyPool(kv_format, 1), None)
    first, other = Sequence([1, 1]), Sequence([1, 1])
    await timed.run([Chunk(first, 0, 1, [0], True)])
    clock.now = began = clock.now + pause
    await timed.run([Chunk(first if same_request else other, 1, 2, [0], True)])
    assert clock.now - began == pytest.approx(step)
