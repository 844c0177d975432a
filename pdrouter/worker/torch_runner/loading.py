"""From a checkpoint folder to a warm model with its KV pool."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from pdrouter.errors import UsageError
from pdrouter.worker.checkpoint import identity, unsupported
from pdrouter.worker.engine.model import Model
from pdrouter.worker.settings import WorkerSettings
from pdrouter.worker.torch_runner import calibration, packing
from pdrouter.worker.torch_runner.network import Network, Unsupported
from pdrouter.worker.torch_runner.pool import KvCache
from pdrouter.worker.torch_runner.runner import TorchRunner
from pdrouter.worker.torch_runner.tokenizer import CheckpointTokenizer

log = logging.getLogger(__name__)

MAX_RUNNING = 256
PREFILL_BUDGET = {"cpu": 512, "cuda": 4096}
DEFAULT_CONTEXT = 2048  # For a configuration that states none.
CPU_POOL_TOKENS = 65_536
CPU_POOL_BYTES = 2 << 30
GPU_POOL_TOKENS = 1 << 20
GPU_POOL_SHARE = 0.25  # Of free memory, since several workers may share the device.


def load_real(settings: WorkerSettings, folder: Path) -> Model:
    device = _device(settings.device)
    threads = settings.threads or torch.get_num_threads()
    # cuDNN plans its attention anew for each length, and every step has a new one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    log.info("Loading %s on %s, %d CPU thread(s)", settings.model, device, threads)
    tokenizer, network, magnitudes = prepare(settings.model, folder, settings.dtype, device)
    unscaled = network.geometry.formats(
        identity(settings.model, folder), settings.block_size, settings.kv_layout, settings.kv_dtype
    )
    formats = [
        replace(kv_format, scales=calibration.scales_for(settings.kv_dtype, own))
        for kv_format, own in zip(unscaled, magnitudes, strict=True)
    ]
    block_bytes = sum(kv_format.block_bytes for kv_format in formats)
    blocks = settings.pool_blocks(_default_pool_tokens(block_bytes // settings.block_size, device))
    max_length = settings.context_length(_context_limit(network.config), blocks)
    mebibytes = blocks * block_bytes >> 20
    log.info("KV pool: %d blocks of %d tokens, %d MiB", blocks, settings.block_size, mebibytes)
    try:
        cache = KvCache(formats, network.geometry.windows, blocks, device)
    except (MemoryError, torch.OutOfMemoryError):
        raise UsageError(
            f"{device} has no room for a KV pool of {mebibytes} MiB. Lower --kv-blocks."
        ) from None
    runner = TorchRunner(network, cache, threads)
    runner.warm_up()
    return Model(
        runner=runner,
        tokenizer=tokenizer,
        compile_form=tokenizer.compiler.compile,
        kv_formats=formats,
        pool=cache.memory,
        blocks=blocks,
        max_length=max_length,
        max_running=MAX_RUNNING,
        prefill_budget=PREFILL_BUDGET[device.type],
    )


def prepare(
    name: str, folder: Path, dtype: str, device: torch.device
) -> tuple[CheckpointTokenizer, Network, list[list[float]]]:
    """All that does not depend on the KV pool. The numbers are `calibration.calibrate`'s."""
    # Calibration then gives the same scales whatever --threads is. It also leaves the step thread
    # with the only OpenMP team: with two, their threads sleep between operations.
    torch.set_num_threads(1)
    model, tokenizer = _read(name, folder, dtype, device)
    log.info("Checking the paged attention and calibrating KV scales")
    return tokenizer, *_adapt(name, model, tokenizer)


def _device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|(?:cuda|rocm)(?::([0-9]{1,4}))?", name)):
        raise UsageError(f"--device {name!r} is not auto, cpu, cuda or cuda:N.")
    if (index := int(match[1] or 0)) >= gpus:
        raise UsageError(
            f"--device {name} is not there: torch {torch.__version__} sees {gpus} GPU(s). "
            "Pass --device cpu, or install torch for CUDA or ROCm."
        )
    return torch.device("cuda", index)


def _read(
    name: str, folder: Path, dtype: str, device: torch.device
) -> tuple[Any, CheckpointTokenizer]:
    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    on_cpu_by_default = dtype == "auto" and device.type == "cpu"
    try:
        model, report = library.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype="float32" if on_cpu_by_default else dtype,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := report["missing_keys"]:
            raise ValueError(f"its files lack {len(missing)} weights, such as {min(missing)}")
        tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return model.to(device).eval(), CheckpointTokenizer(tokenizer, model)
    except Exception as error:  # Three libraries read the files, each with errors of its own.
        raise UsageError(
            f"cannot load the model {name!r}: {_summary(error)}. Check --model."
        ) from None


def _adapt(
    name: str, model: Any, tokenizer: CheckpointTokenizer
) -> tuple[Network, list[list[float]]]:
    length = min(calibration.MAX_TOKENS, _context_limit(model.config))
    tokens = tokenizer.encode(calibration.TEXT, add_special_tokens=True)[:length]
    try:
        with torch.inference_mode():
            with packing.called_linears(model) as linears:
                inputs = torch.tensor([tokens], device=model.device)
                expected = model(input_ids=inputs, use_cache=False).logits[0, -1]
            network = Network(model)  # It may take a layer's weights for itself, so before packing.
            for layer in linears.intersection(model.modules()):
                packing.pack(layer)
            return network, calibration.calibrate(network, tokens, expected)
    except Unsupported as error:
        reason = str(error)
    except Exception as error:  # The model's own code, given a batch that it does not expect.
        reason = f"it does not work with transformers' attention interface ({_summary(error)})"
    raise unsupported(name, type(model).__name__, reason)


def _context_limit(config: Any) -> int:
    limit: int = getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length its frequencies change for the whole batch, which spoils cached keys.
        limit = min(limit, rope.get("original_max_position_embeddings", limit))
    return limit


def _default_pool_tokens(token_bytes: int, device: torch.device) -> int:
    if device.type == "cpu":
        return min(CPU_POOL_TOKENS, CPU_POOL_BYTES // token_bytes)
    free, _ = torch.cuda.mem_get_info(device)
    return min(GPU_POOL_TOKENS, int(free * GPU_POOL_SHARE) // token_bytes)


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return f"{type(error).__name__}: {first_line}"
