"""Hands KV between engines of whichever vLLM is on the path. Run it with vLLM's Python:

    python -m tests.real_vllm.release_engines MODELS RESULTS

vLLM takes long to import, so each engine is a fork of this process, with no server.
"""

import json
import multiprocessing
import random
import secrets
import sys
from pathlib import Path

import vllm
import vllm.v1.engine.core
import vllm.v1.worker.cpu_worker

from tests.real_vllm import without_triton

CONNECTOR = {
    "kv_connector": "KvTransferConnector",
    "kv_connector_module_path": "kvtransfer.vllm.connector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"transport": "tcp", "stall_seconds": 120},
}
ENGINES = {
    "small-blocks": ("gpt-oss", {"block_size": 32}),
    "large-blocks": ("gpt-oss", {"block_size": 64}),
    "merged": ("gpt-oss", {"block_size": 32, "disable_hybrid_kv_cache_manager": True}),
    "mla": ("deepseek", {}),
    "mla-too": ("deepseek", {}),
}
PAIRS = [
    ("small-blocks", "large-blocks"),
    ("large-blocks", "small-blocks"),
    ("small-blocks", "merged"),
    ("merged", "large-blocks"),
    ("mla", "mla-too"),
]
# The last token's window starts before, on and after the edge of a block.
LENGTHS = (255, 256, 257, 300)
SHORTER = 260  # A hit on this much of the longest needs tokens from before that one's window.


def serve(pipe, model, settings):
    engine = vllm.LLM(
        str(model),
        served_model_name=model.name,
        dtype="float32",
        enforce_eager=True,
        kernel_config={"enable_jit_warmup": False},
        skip_tokenizer_init=True,
        max_model_len=512,
        max_num_seqs=4,
        max_num_batched_tokens=512 if model.name == "deepseek" else 96,
        kv_cache_memory_bytes=1 << 25,
        kv_transfer_config=CONNECTOR,
        **settings,
    )
    while True:
        tokens, salt, params, most = pipe.recv()
        sampling = vllm.SamplingParams(
            temperature=0,
            max_tokens=most,
            logprobs=0,
            ignore_eos=True,
            detokenize=False,
            extra_args=params and {"kv_transfer_params": params},
        )
        prompt = {"prompt_token_ids": tokens, "cache_salt": salt}
        (done,) = engine.generate(prompt, sampling, use_tqdm=False)
        (answer,) = done.outputs
        logprobs = [[token, it.logprob] for at in answer.logprobs for token, it in at.items()]
        pipe.send((done.kv_transfer_params, {"cached": done.num_cached_tokens, "said": logprobs}))


def start(model, settings):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=serve, args=(theirs, model, settings), daemon=True
    )
    process.start()
    theirs.close()

    def ask(tokens, salt, params=None, most=3):
        ours.send((tokens, salt, params, most))
        return ours.recv()

    return ask


def compare(prefill, decode, tokens):
    salt = secrets.token_hex()
    handle, _ = prefill(tokens, salt, {"do_remote_decode": True}, 1)
    handle.pop("remote_prefill_cached_tokens", None)  # Or vLLM reports it, and not what it loaded.
    found = {
        "length": len(tokens),
        "blocks": [len(group) for group in handle["remote_block_ids"]],
        "split": decode(tokens, salt, handle)[1],
        "whole": decode(tokens, secrets.token_hex())[1],
    }
    if len(tokens) > SHORTER:
        found["shorter"] = decode(tokens[:SHORTER], salt)[1]
        found["shorter_afresh"] = decode(tokens[:SHORTER], secrets.token_hex())[1]
    return found


def main(models, results):
    without_triton.install()
    engines = {name: start(models / model, more) for name, (model, more) in ENGINES.items()}
    chance = random.Random(0)
    pairs = {
        f"{prefill} to {decode}": [
            compare(engines[prefill], engines[decode], chance.choices(range(5, 250), k=length))
            for length in LENGTHS
        ]
        for prefill, decode in PAIRS
    }
    results.write_text(json.dumps({"version": vllm.__version__, "pairs": pairs}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
