"""Our connector in every supported vLLM release: its own scheduler, cache and model runner."""

import functools
import json

import pytest

from tests.real_vllm import releases, servers


@pytest.fixture(scope="module")
def results_of(random_models, packages, tmp_path_factory):
    @functools.cache
    def results_of(release):
        file = tmp_path_factory.mktemp("release") / "results.json"
        env = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        env["PYTHONPATH"] = f"{releases.FOLDER / release}:{packages}"
        servers.run_module("release_engines", random_models, file, env=env)
        results = json.loads(file.read_text())
        assert results["version"] == release
        return results["pairs"]

    return results_of


@pytest.fixture(params=[releases.BUILT, *releases.LATER])
def pairs(request, results_of):
    return results_of(request.param)


def said(answer):
    return [number for token in answer["said"] for number in token]


def same_as(answer):
    return pytest.approx(said(answer), abs=1e-3)


def test_split_equals_whole(pairs):
    for name, prompts in pairs.items():
        for found in prompts:
            assert (found["split"]["cached"], found["whole"]["cached"]) == (found["length"] - 1, 0)
            assert said(found["split"]) == same_as(found["whole"]), (name, found["length"])


def test_a_window_group_sends_its_window_unless_it_is_merged(pairs):
    longest = {name: prompts[-1]["blocks"] for name, prompts in pairs.items()}
    assert longest["small-blocks to large-blocks"] == [3, 10]
    assert longest["large-blocks to small-blocks"] == [2, 5]
    assert longest["merged to large-blocks"] == [10, 10]


def test_no_later_prompt_finds_a_block_that_arrived_in_part(pairs):
    for name, (*_, found) in pairs.items():
        assert said(found["shorter"]) == same_as(found["shorter_afresh"]), name
    assert pairs["merged to large-blocks"][-1]["shorter"]["cached"] == 256


@pytest.mark.parametrize("release", releases.LATER)
def test_a_later_release_answers_on_these_kernels_as_their_own_does(results_of, release):
    for name, prompts in results_of(release).items():
        for later, built in zip(prompts, results_of(releases.BUILT)[name], strict=True):
            assert said(later["whole"]) == same_as(built["whole"])
