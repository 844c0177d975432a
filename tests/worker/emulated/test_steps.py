"""Whose time a step is."""

import json
from collections import Counter

import pytest

from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile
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
