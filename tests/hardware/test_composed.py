import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdrouter.errors import UsageError
from pdrouter.hardware.files import (
    MODELS,
    built_in_names,
    load_model,
    load_profile,
    profile_text,
)
from pdrouter.hardware.profile import StepLoad

CHIP = """version: 1
memory_gb: 10
bandwidth_tb_per_s: 1
bf16_tflops: 100
watts: 300
peer_gb_per_s: 100
"""
MODEL = """version: 1
parameters_billions: 1
layers: 10
hidden_size: 1750
heads: 20
kv_heads: 2
head_size: 250
context_tokens: 4096
compute_efficiency: 1
bandwidth_efficiency: 1
"""
EXPERTS = "experts: {count: 4, per_token: 1, parameters_billions: 0.8}"
WINDOW = "window: {tokens: 100, layers: 5}"


@pytest.fixture
def build(tmp_path):
    def build(model="", gpus=1, chip=""):
        (tmp_path / "Chip.yaml").write_text(CHIP + chip)
        (tmp_path / "Model.yaml").write_text(MODEL + model)
        return load_profile(f"{tmp_path}/Chip.yaml:{tmp_path}/Model.yaml:{gpus}")

    return build


@pytest.mark.parametrize(
    ("model", "gpus", "chip", "load", "ms"),
    [
        pytest.param("", 1, "", (0, 1, 0, 0), 1, id="one-token-reads-the-weights"),
        pytest.param("", 1, "", (1000, 0, 0, 0), 20, id="prefill-is-bound-by-arithmetic"),
        pytest.param("", 1, "fp8_tflops: 200", (1000, 0, 0, 0), 10, id="fp8-is-used"),
        pytest.param("arithmetic: fp4", 1, "fp8_tflops: 200", (1000, 0, 0, 0), 10, id="widened"),
        pytest.param("", 1, "", (1000, 0, 100_000, 500_000), 22, id="attention-adds"),
        pytest.param(EXPERTS, 1, "", (0, 1, 0, 0), 0.2 + 0.2, id="one-token-reads-one-expert"),
        pytest.param(EXPERTS, 1, "", (0, 2, 0, 0), 0.2 + 0.35, id="two-may-share-one"),
        pytest.param(EXPERTS, 1, "", (0, 100, 0, 0), 0.4 + 0.8, id="many-read-them-all"),
        pytest.param(WINDOW, 1, "", (0, 2, 100_000, 0), 1.501, id="window-bounds-reads"),
        pytest.param(WINDOW, 1, "", (0, 2, 100, 0), 1.001, id="context-inside-the-window"),
        pytest.param("", 2, "", (1000, 0, 0, 0), 10 + 0.2 + 1, id="all-reduce"),
        pytest.param("", 4, "", (1000, 0, 0, 0), 5 + 0.2 + 1.5, id="switched"),
        pytest.param("", 4, "peer_links: mesh", (1000, 0, 0, 0), 5 + 0.2 + 0.5, id="mesh"),
    ],
)
def test_step_times(build, model, gpus, chip, load, ms):
    profile = build(model, gpus, chip)
    assert profile.timer().seconds(*load) == pytest.approx(ms / 1000)
    assert profile.step_seconds(StepLoad(*load)) == profile.timer().seconds(*load)


@pytest.mark.parametrize(("gpus", "tokens"), [(1, 800_000), (2, 1_700_000), (4, 1_750_000)])
def test_kv_is_copied_once_gpus_outnumber_its_heads(build, gpus, tokens):
    profile = build(gpus=gpus)
    assert (profile.kv_tokens, profile.kv_bytes_per_token) == (tokens, 10_000)
    assert (profile.gpus, profile.watts, profile.context_tokens) == (gpus, 300 * gpus, 4096)


@pytest.mark.parametrize(
    ("model", "size"),
    [("gpt-oss-120b", 18_432), ("llama-3.1-70b", 163_840), ("deepseek-r1", 35_136)],
)
def test_published_kv_sizes(model, size):
    assert load_profile(f"b200:{model}:8").kv_bytes_per_token == size


@pytest.mark.parametrize("name", built_in_names(MODELS))
def test_a_written_profile_reads_back(name, tmp_path):
    profile = load_profile(f"mi300x:{name}:8")
    assert load_model(name).source in profile.source
    (path := tmp_path / "again.yaml").write_text(profile_text(profile))
    assert load_profile(str(path)) == profile


def test_a_file_names_its_parts_and_overrides_them(build, tmp_path):
    base = build()
    (path := tmp_path / "mine.yaml").write_text(
        "version: 2\naccelerator: Chip.yaml\nmodel: Model.yaml\ncompute_scale: 0.5\n"
        "stated: {kv_tokens: 7, watts: 9}"
    )
    profile = load_profile(str(path))
    assert profile.timer().seconds(1000, 0, 0, 0) == 2 * base.timer().seconds(1000, 0, 0, 0)
    assert (profile.kv_tokens, profile.watts) == (7, 9)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.tuples(*[st.integers(0, 10**6)] * 4), st.integers(0, 3), st.integers(1, 1000))
def test_more_work_never_takes_less_time(load, term, more):
    timer = load_profile("h100:gpt-oss-120b:2").timer()
    larger = [size + more * (index == term) for index, size in enumerate(load)]
    assert timer.seconds(*larger) >= timer.seconds(*load) > 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("h201:gpt-oss-120b", "accelerator 'h201'.*h200"),
        ("h200:gpt", "model 'gpt'.*gpt-oss-120b"),
        ("h200:gpt-oss-120b:0", "whole number"),
        ("h200:gpt-oss-120b:2:2", "after the GPUs come"),
        ("h200:gpt-oss-120b:2:spec17", "at most 16"),
        ("h200:gpt-oss-120b:4:dp3", "among 3 ranks"),
        ("h200:llama-3.1-8b:2:ep", "with experts"),
        ("h200:gpt-oss-120b:3", "do not divide"),
        ("h200:gpt-oss-120b:16", "a node has 8"),
        ("h200:deepseek-r1:4", "more GPUs"),
        ("h200:", "model ''"),
    ],
)
def test_bad_names_say_why(name, cause):
    with pytest.raises(UsageError, match=cause):
        load_profile(name)
