"""Tiny random models of many kinds through the scheduler and runner, against `generate`."""

import argparse
from dataclasses import fields

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from pdrouter.cli.worker import add_arguments
from pdrouter.errors import UsageError
from pdrouter.worker.checkpoint import fetch
from pdrouter.worker.engine.sampling import Sampling
from pdrouter.worker.engine.scheduler import Scheduler, Sequence
from pdrouter.worker.settings import WorkerSettings
from pdrouter.worker.torch_runner.loading import load_real
from tests.worker.support import uncached, workers

VOCABULARY = 256
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96, "max_position_embeddings": 256}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SUPPORTED = {
    "llama": GROUPED | {"sliding_window": 7},  # A stray key, which Llama ignores.
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 96},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2},
    "qwen2": GROUPED | MIXED | {"use_sliding_window": True},
    "qwen3": GROUPED | {"head_dim": 32},
    "mistral": GROUPED | {"sliding_window": 7},
    "mixtral": GROUPED | EXPERTS,
    "phi3": GROUPED | {"sliding_window": 7},
    "gemma2": GROUPED | MIXED | {"head_dim": 16, "attn_logit_softcapping": 0.5},
    "gemma3_text": GROUPED | MIXED | {"head_dim": 16},
    "gpt_oss": GROUPED | MIXED | EXPERTS | {"head_dim": 16},
}
PROMPTS = [[5], list(range(1, 12)), list(range(90, 10, -1)), list(range(1, 12)) * 2]


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def on_device(request):
    return f"--device={request.param}"


def save_model(folder, kind, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model.eval()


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
    scheduler = Scheduler(model.blocks, model.kv_format.block_size, 8, prefill_budget=19)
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


@pytest.mark.parametrize(
    "flags",
    [
        ["--dtype=bfloat16", "--kv-dtype=bf16"],
        ["--dtype=bfloat16", "--kv-dtype=fp8_e4m3fnuz", "--kv-layout=NHD"],
        ["--dtype=float16", "--kv-dtype=fp8", "--block-size=3"],
        ["--kv-dtype=fp8_e5m2"],
    ],
)
async def test_narrow_dtypes_stay_close_to_float32(tmp_path, on_device, flags):
    reference = save_model(tmp_path, "llama", GROUPED | {"initializer_range": 0.1})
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
