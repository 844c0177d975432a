import pytest
from msgspec.structs import replace

from pdrouter.hardware.calibration import shipped
from pdrouter.hardware.constants import Constants
from pdrouter.hardware.files import ACCELERATORS, built_in_names, load_profile
from pdrouter.hardware.profile import Speculation
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.workloads.generators import generate

DECODE = (0, 16, 16_000, 16_000)
PREFILL = (4000, 0, 4000, 8_000_000)


@pytest.mark.parametrize(
    ("name", "basis", "origin"),
    [
        ("h200:gpt-oss-120b", "fitted", "vllm on h200"),
        ("b200:gpt-oss-120b:2:trtllm", "fitted", "trtllm on b200"),
        ("mi355x:gpt-oss-120b:1:ATOM", "fitted", "atom on mi355x"),
        ("mi355x:gpt-oss-120b", "derived", "atom on mi355x"),
        ("mi300x", "derived", "atom on mi355x"),
        ("gb200:llama-3.1-8b:1:sglang", "derived", "sglang on b200"),
        ("h100:llama-3.1-8b:1:sglang", "derived", "vllm on h100"),
        ("rubin", "datasheet", "own peaks"),
    ],
)
def test_a_profile_says_where_its_constants_come_from(name, basis, origin):
    profile = load_profile(name)
    assert profile.basis == basis
    assert origin in profile.source
    assert 0 < profile.error.median < profile.error.p95


def test_a_derived_profile_claims_no_more_than_its_sibling():
    derived, fitted = load_profile("gb200").error, load_profile("b200").error
    assert derived.median > fitted.median
    assert derived.p95 > fitted.p95


def test_a_sibling_with_less_power_reaches_less_of_its_arithmetic():
    derived, fitted = load_profile("mi350x").constants, load_profile("mi355x").constants
    assert 0.6 < derived.dense_compute / fitted.dense_compute < 0.9
    assert derived.dense_bandwidth == fitted.dense_bandwidth


def test_an_engine_in_the_name_outranks_the_pools():
    sglang, trtllm = (load_profile(f"h200:llama-3.1-8b:1:{e}") for e in ("sglang", "trtllm"))
    assert load_profile("h200", "SGLang").constants == sglang.constants != trtllm.constants
    assert load_profile(trtllm.name, "sglang") == trtllm


@pytest.mark.parametrize("name", built_in_names(ACCELERATORS))
def test_a_short_name_is_the_same_hardware_as_its_long_one(name):
    profile = load_profile(name.upper())
    assert profile == load_profile(f"{name}:llama-3.1-8b:1")
    assert profile.accelerator.source in profile.source
    assert profile.constants


def test_the_constants_carry_their_credits():
    assert [credit.split(":")[0] for credit in shipped().credits] == ["NVIDIA", "AMD", "MLCommons"]


def test_only_a_version_3_file_gets_fitted_constants(tmp_path):
    def load(version, more=""):
        path = tmp_path / "mine.yaml"
        path.write_text(f"version: {version}\naccelerator: h200\nmodel: gpt-oss-120b\n{more}")
        return load_profile(str(path), "sglang")

    assert load(3).constants == load_profile("h200").constants
    assert load(3, "constants: {step_ms: 7}").constants == Constants(step_ms=7)
    assert (load(2).constants, load(2).request_ms) == (None, 0)
    # The rate that version 2 was anchored on.
    seconds = load(2).timer().seconds(8192, 0, 8192, 8192 * 4096)
    assert 8192 / seconds == pytest.approx(33_821, rel=0.03)


def test_a_version_1_model_keeps_its_times(tmp_path):
    def load(version):
        (tmp_path / "mine.yaml").write_text(
            f"{{version: {version}, parameters_billions: 8, layers: 32, hidden_size: 4096, "
            "heads: 32, kv_heads: 8, head_size: 128, context_tokens: 8192}"
        )
        return load_profile(f"h200:{tmp_path}/mine.yaml")

    assert load(1).timer().seconds(0, 64, 64_000, 64_000) == pytest.approx(0.00369, rel=0.002)
    assert load(2).constants == load_profile("h200").constants


# From NVIDIA's aiconfigurator and AMD's ATOM dashboard: see docs/calibration.md.
@pytest.mark.parametrize(
    ("name", "prompt", "tpot_ms", "ttft_ms"),
    [
        ("h200:llama-3.1-70b:4", 8192, 17.43, 775),
        ("h100:gpt-oss-120b:2", 1024, 8.18, 91),
        ("b200:llama-3.1-70b:2:fp4", 8192, 14.82, 554),
        ("mi355x:gpt-oss-120b:1", 8192, 6.65, 208),
        ("mi355x:deepseek-r1:8:atom", 1024, 13.30, 123),
        ("mi355x:deepseek-r1:4:fp4:spec3:atom", 1024, 9.62, 196),
    ],
)
def test_the_simulator_repeats_a_published_run_of_16_users(name, prompt, tpot_ms, ttft_ms):
    requests = generate("fixed", 160, input_tokens=prompt, output_tokens=1024, length_ratio=0.8)
    # As in those runs, no gateway holds a prompt back.
    timings = simulate(Setup([Machine("w", load_profile(name))], "least-loaded"), requests, 16)
    assert sum(t.tpot for t in timings) / 0.160 == pytest.approx(tpot_ms, rel=0.12)
    assert sum(t.ttft for t in timings) / 0.160 == pytest.approx(ttft_ms, rel=0.35)


def test_the_xeon_is_near_its_one_published_result():
    context = 1024 * (800 + 64)
    seconds = load_profile("xeon-6972p").timer().seconds(6400, 1024, context, context + 6400 * 400)
    assert 2 * 1024 / seconds == pytest.approx(1507, rel=0.1)


def seconds(name, load):
    return load_profile(name).timer().seconds(*load)


def test_narrower_weights_leave_more_memory_and_are_read_sooner():
    names = [f"b200:llama-3.1-70b:2:{precision}" for precision in ("bf16", "fp8", "fp4")]
    assert seconds(names[0], DECODE) > seconds(names[1], DECODE) > seconds(names[2], DECODE)
    sizes = [load_profile(name).kv_tokens for name in names]
    assert sizes[1] - sizes[0] == pytest.approx(68.45e9 / 163_840, rel=0.001)
    assert sizes[2] > sizes[1]
    assert [bool(load_profile(name).model.repository) for name in names] == [False, True, False]


def test_fp4_weights_are_multiplied_in_bf16_where_there_is_no_fp4():
    fp4, fp8, bf16 = (seconds(f"h200:llama-3.1-8b:1:{p}", PREFILL) for p in ("fp4", "fp8", "bf16"))
    assert fp4 == pytest.approx(bf16, rel=0.02)
    assert fp8 < 0.7 * fp4


def test_data_parallel_attention_keeps_one_copy_of_latent_kv():
    tensor, data = (load_profile(f"b200:deepseek-r1:8{more}") for more in ("", ":ep:dp8"))
    assert 6 < data.kv_tokens / tensor.kv_tokens < 8
    long = (0, 256, 256 * 8000, 256 * 8000)
    assert data.timer().seconds(*long) < tensor.timer().seconds(*long)
    assert data.timer().seconds(0, 1, 1, 1) > tensor.timer().seconds(0, 1, 1, 1)


def test_whole_experts_need_less_of_the_network():
    wide = "h200:deepseek-r1:32:dp32"
    assert seconds(f"{wide}:ep", PREFILL) < 0.6 * seconds(wide, PREFILL)


def test_speculation_pays_only_if_drafts_pass_and_leaves_prefill_alone():
    plain = load_profile("b200:llama-3.1-70b:2")
    never, always = (replace(plain, speculation=Speculation(3, rate)).timer() for rate in (0, 1))
    assert never.seconds(*DECODE) == pytest.approx(4 * always.seconds(*DECODE))
    assert 1 < never.seconds(*DECODE) / plain.timer().seconds(*DECODE) < 1.5
    assert always.seconds(*PREFILL) == pytest.approx(plain.timer().seconds(*PREFILL), rel=0.02)
