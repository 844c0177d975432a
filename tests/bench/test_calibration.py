import numpy as np
import pytest
from msgspec.structs import replace

from bench.calibration import mlperf, runs, simulated, stand_in
from bench.calibration.fitting import fit, profile_of, quick_times
from bench.calibration.runs import Load, Run, Worker
from pdrouter.hardware.calibration import shipped
from pdrouter.hardware.files import load_profile

NVIDIA = {
    "id": "2026_04_06_gpt_oss_120b_h200_sxm_trtllm_fp4_agg_1024x1024_c4_tp4_ep4_987",
    "backend": "trtllm",
    "model_path": "openai/gpt-oss-120b",
    "system": "h200_sxm",
    "precision": "fp4",
    "mode": "agg",
    "isl": 1024,
    "osl": 1024,
    "tp_size": 16,
    "attention_dp_size": 1,
    "moe_tp_size": 4,
    "moe_ep_size": 4,
    "prefill_num_workers": "",
    "decode_num_workers": "",
    "silicon_ttft_ms": 90,
    "silicon_tpot_ms": 5,
    "concurrency": 4,
    "batch": "2026-04-06.csv",
}
AMD = "series,gpus,isl,osl,concurrency,mean_ttft_ms,mean_tpot_ms\n"


@pytest.mark.parametrize(
    ("series", "name", "shortest"),
    [
        ("DeepSeek-R1-0528 MTP3", "deepseek-r1:4:spec3", 0.8),
        ("DeepSeek-R1-0528-MXFP4-MTP-MoEFP4", "deepseek-r1:4:fp4", 0.8),
        ("DeepSeek-R1-0528-MXFP4-tp4-dp4-ep4", "deepseek-r1:4:fp4:ep:dp4", 0.8),
        ("gpt-oss-120b-aw-tp4", "gpt-oss-120b:4", 1),
    ],
)
def test_rows_become_workers(tmp_path, series, name, shortest):
    (tmp_path / runs.AMD_FILE).write_text(f"{AMD}{series},4,1000,100,8,50,5\n")
    rows = (",".join(map(str, row)) for row in (NVIDIA, NVIDIA.values()))
    (tmp_path / runs.NVIDIA_FILE).write_text("\n".join(rows))
    nvidia, amd = runs.read(tmp_path)
    assert nvidia.worker.name == "h200:gpt-oss-120b:4:ep:trtllm"
    assert (amd.worker.name, amd.load.shortest) == (f"mi355x:{name}:atom", shortest)


def test_the_stand_in_times_steps_as_the_timer_does():
    names = "h200", "b200:gpt-oss-120b:8", "mi355x:deepseek-r1:8:spec3", "h200:deepseek-r1:16:dp16"
    timers = [load_profile(name).timer() for name in names]
    rng = np.random.default_rng(0)
    which = rng.integers(0, len(timers), 400)
    loads = np.array([np.floor(most ** rng.uniform(-0.2, 1, 400)) for most in (1e4, 1e3, 1e6, 1e8)])
    each = [timers[at].seconds(*load) for at, load in zip(which, loads.T, strict=True)]
    assert stand_in.step_seconds(timers, which, *loads) == pytest.approx(each)


@pytest.mark.parametrize("load", [Load(4, 1024, 1024), Load(32, 8192, 1024)])
def test_the_stand_in_agrees_with_the_simulator(load):
    run = Run(Worker("h200", "llama-3.1-70b", 4, "vllm"), load, 1, 1)
    profile = load_profile(run.worker.name)
    (tpot, ttft), real = quick_times(profile, run), simulated.times_ms(run, profile)
    assert tpot == pytest.approx(real[0], rel=0.02)
    assert ttft == pytest.approx(real[1], rel=0.1)


def test_a_fit_predicts_a_width_that_it_never_saw_despite_a_wild_run():
    def measured(gpus, load):
        worker = Worker("h200", "llama-3.1-70b", gpus, "vllm")
        slow = replace(load_profile(worker.name), compute_scale=0.6, bandwidth_scale=0.7)
        tpot, ttft = quick_times(slow, Run(worker, load, 1, 1))
        return Run(worker, load, ttft, tpot)

    loads = [Load(users, prompt, 1024) for users in (4, 16) for prompt in (1024, 8192)]
    seen = [measured(gpus, load) for gpus in (1, 2, 8) for load in loads]
    calibration = fit([*seen, Run(seen[0].worker, seen[0].load, 1e4, 1e3)])
    for run in (measured(4, load) for load in loads):
        predicted = quick_times(profile_of(run.worker, calibration), run)
        assert predicted == pytest.approx((run.tpot_ms, run.ttft_ms), rel=0.06)


def test_a_sibling_is_scaled_to_its_share_of_an_mlperf_result(tmp_path):
    rows = [
        "accelerator,accelerators,model,scenario,tokens_per_s",
        "AMD Instinct MI355X 288GB,8,llama2-70b-99,Offline,80000",
        "AMD Instinct MI355X 288GB (Power Cap 1000 W),8,llama2-70b-99,Offline,8",
        "AMD Instinct MI350X 288GB,4,llama2-70b-99,Offline,24000",
        "AMD Instinct MI350X 288GB,4,llama2-70b-99,Server,4",
        "AMD Instinct MI350X and AMD Instinct MI355X,4,llama2-70b-99,Offline,4",
    ]
    (tmp_path / mlperf.FILE).write_text("\n".join(rows))
    scaled = mlperf.with_scales(replace(shipped(), compute_scales={}), mlperf.read(tmp_path))
    slow, fast = (mlperf.offline_rate(c, "llama2-70b-99", scaled) for c in ("mi350x", "mi355x"))
    assert slow / fast == pytest.approx(0.6, rel=0.02)
