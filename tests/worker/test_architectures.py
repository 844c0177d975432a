"""Tiny random models of many kinds through the scheduler and runner, against `generate`."""

import argparse
from dataclasses import fields

import pytest
import torch

from pdrouter.cli.worker import add_arguments
from pdrouter.errors import UsageError
from pdrouter.worker.checkpoint import fetch
from pdrouter.worker.engine.sampling import Sampling
from pdrouter.worker.engine.scheduler import Scheduler, Sequence
from pdrouter.worker.settings import WorkerSettings
from pdrouter.worker.torch_runner.loading import load_real
from tests.worker.support import uncached, workers
from tests.worker.tiny_models import GROUPED, SUPPORTED, save_model

PROMPTS = [[5], list(range(1, 12)), list(range(90, 10, -1)), list(range(1, 12)) * 2]


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def on_device(request):
    return f"--device={request.param}"


def load(folder, *flags):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    common = "--port=1", f"--model={folder}", "--device=cpu", "--threads=1", "--kv-blocks=64"
    args = parser.parse_args([*common, *flags])
    settings = WorkerSettings(
        **{field.name: getattr(args, field.name) for field in fields(WorkerSettings)}
    )
    return load_real(settings, fetch(settings.model))


async def complete(model, length):
    """All the prompts in one batch, in chunks. Returns each one's samples."""
    scheduler = Scheduler(model.blocks, model.kv_formats[0].block_size, 8, prefill_budget=19)
    samples = {Sequence(list(prompt), Sampling(logprobs=0)): [] for prompt in PROMPTS}
    for sequence in samples:
        scheduler.add(sequence)
    while chunks := scheduler.plan().chunks:
        new = await model.runner.run(chunks)
        scheduler.computed(chunks)
        for sequence, sample in zip((c.sequence for c in chunks if c.samples), new, strict=True):
            samples[sequence].append(sample)
            sequence.tokens.append(sample.token)
            if sequence.generated == length:
                scheduler.finish(sequence)
    model.runner.close()
    return list(samples.values())


@pytest.mark.parametrize("kind", SUPPORTED)
async def test_answers_equal_those_of_generate(tmp_path, on_device, kind):
    reference = save_model(tmp_path, kind, SUPPORTED[kind])
    reference.generation_config.eos_token_id = None
    model = load(tmp_path, on_device, "--kv-dtype=float32", "--block-size=5")
    for prompt, samples in zip(PROMPTS, await complete(model, 10), strict=True):
        wanted = reference.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.int64),
            max_new_tokens=10,
            do_sample=False,
            use_cache=False,  # Its cache would obey Llama's stray key, which the model does not.
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert [sample.token for sample in samples] == wanted.sequences[0, len(prompt) :].tolist()
        logprobs = [float(logits[0].log_softmax(0).max()) for logits in wanted.logits]
        assert [sample.logprob for sample in samples] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
@pytest.mark.parametrize(
    "flags",
    [
        ["--dtype=bfloat16", "--kv-dtype=bf16"],
        ["--dtype=bfloat16", "--kv-dtype=fp8_e4m3fnuz", "--kv-layout=NHD"],
        ["--dtype=float16", "--kv-dtype=fp8", "--block-size=3"],
        ["--kv-dtype=fp8_e5m2"],
    ],
)
async def test_narrow_dtypes_stay_close_to_float32(tmp_path, on_device, kind, flags):
    dense = {"initializer_range": 0.1, "first_k_dense_replace": 2}  # Rounding may change experts.
    reference = save_model(tmp_path, kind, SUPPORTED[kind] | dense)
    model = load(tmp_path, on_device, *flags)
    for prompt, samples in zip(PROMPTS, await complete(model, 6), strict=True):
        answer = [sample.token for sample in samples]
        logits = reference(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        logprobs = logits.log_softmax(1)[range(6), answer].tolist()
        assert [sample.logprob for sample in samples] == pytest.approx(logprobs, abs=0.3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_kv_crosses_to_and_from_a_gpu(tmp_path):
    save_model(tmp_path, "llama", GROUPED | {"initializer_range": 0.1})
    common = "--model", tmp_path, "--threads", 1, "--transport", "tcp"
    gpu = *common, "--device", "cuda"
    other_format = *gpu, "--kv-dtype", "fp8_e4m3fnuz", "--kv-layout", "NHD", "--block-size", 5
    with workers(gpu, gpu, other_format, (*common, "--device", "cpu")) as (left, right, odd, cpu):
        for prompt in PROMPTS:
            body = {"prompt": prompt, "temperature": 0, "logprobs": 0, "ignore_eos": True}
            whole = left.answer(uncached(body))["choices"]
            assert right.answer(left.prefill(uncached(body)))["choices"] == whole
            first = whole[0]["logprobs"]["token_logprobs"][0]
            for prefill, decode in ((left, odd), (left, cpu), (cpu, right)):
                (choice,) = decode.answer(prefill.prefill(uncached(body)))["choices"]
                assert choice["logprobs"]["token_logprobs"][0] == pytest.approx(first, abs=0.05)
        for worker in (right, odd, cpu):
            assert worker.metric("kvtransfer_recomputed_prompts_total") == 0
            assert worker.metric("kvtransfer_bytes_total") > 0


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("bloom", {}, "BloomForCausalLM.*attention interface"),
        ("mamba", {}, "MambaForCausalLM.*state-space"),
        ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]}, "Lfm2ForCausalLM.*layers"),
        pytest.param(
            "bert", {"intermediate_size": 96}, "BertLMHeadModel.*logits differ", id="not-causal"
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, kind, options, cause):
    save_model(tmp_path, kind, options)
    with pytest.raises(UsageError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--device=cuda:99"], "GPU"),
        (["--device=tpu"], "cuda:N"),
        (["--max-model-len=257"], "the model's 256"),
    ],
)
def test_bad_flags_for_a_real_model(tmp_path, flags, cause):
    save_model(tmp_path, "llama", GROUPED)
    with pytest.raises(UsageError, match=cause):
        load(tmp_path, *flags)


def test_damaged_weights_are_a_usage_error(tmp_path):
    save_model(tmp_path, "llama", GROUPED)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(UsageError, match="cannot load"):
        load(tmp_path)
