"""Finds or downloads a model's files, and refuses early what cannot be run. Imports no torch."""

import glob
import json
import logging
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pdrouter.errors import UsageError
from pdrouter.hardware.hf_files import CONFIG, hub_problem

log = logging.getLogger(__name__)

EXTRA_MODULES = ("torch", "transformers", "huggingface_hub", "jinja2", "llguidance", "numpy")
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SMALL_FILES = (
    CONFIG,
    "generation_config.json",
    WEIGHTS_INDEX,
    *TOKENIZER_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
LAYER_TYPES = {"full_attention", "sliding_attention"}
STATE_SPACE_KEYS = ("state_size", "mamba_d_state", "ssm_state_size")

Config = dict[str, Any]
OBSTACLES: dict[str, Callable[[Config], object]] = {
    "it has an encoder": lambda config: config.get("is_encoder_decoder"),
    "it is multimodal": lambda config: config.get("vision_config") or config.get("audio_config"),
    "its weights are quantized": lambda config: config.get("quantization_config"),
    "it has sparse attention": lambda config: config.get("index_topk"),
    "it has state-space layers": lambda config: any(map(config.get, STATE_SPACE_KEYS)),
    "it has chunked attention": lambda config: config.get("attention_chunk_size"),
    "it has layers other than full or sliding-window attention": lambda config: (
        set(config.get("layer_types") or ()) - LAYER_TYPES
    ),
    "it is not a causal language model": lambda config: (
        not all(
            "CausalLM" in name or "LMHead" in name for name in config.get("architectures") or ()
        )
    ),
}


def fetch(model: str, revision: str | None = None) -> Path:
    """Where the files of `model`, a folder or a Hugging Face name, are. The cache comes first."""
    if missing := [name for name in EXTRA_MODULES if find_spec(name) is None]:
        raise UsageError(
            f"the built-in worker needs {', '.join(missing)}. "
            "Install the extra (in a clone: `pip install '.[worker,ucx]'`), or use --emulate."
        )
    folder = Path(model).expanduser()
    if not (model and _is_folder(folder)):
        if not model or model.startswith(("/", ".", "~")):
            raise UsageError(f"there is no model folder {model!r}. Check --model.")
        folder = _cached(model, revision) or _download(model, revision)
    elif revision is not None:
        raise UsageError(f"{model!r} is a folder, which has no revisions. Leave out --revision.")
    _check_config(model, folder / CONFIG)
    if lacking := _lacking(folder):
        raise UsageError(f"the model {model!r} has no {lacking}. Choose another --model.")
    return folder


def identity(model: str, folder: Path) -> str:
    """Whose KV a worker has. A hub name means other weights after each push, so add the commit."""
    return model if folder == Path(model).expanduser() else f"{model}@{folder.name}"


def unsupported(model: str, architecture: str, reason: str) -> UsageError:
    return UsageError(
        f"the built-in worker cannot run {model!r} ({architecture}): {reason}. "
        "Choose another --model, or serve this one with vLLM or SGLang."
    )


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False


def _cached(model: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, CONFIG, revision=revision)
    except (OSError, ValueError):
        return None
    if isinstance(config, str) and not _lacking(Path(config).parent):
        return Path(config).parent
    return None


def _download(model: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    log.info("Downloading %s", model)
    try:
        _check_config(model, Path(hf_hub_download(model, CONFIG, revision=revision)))
        # Weights last, so that a cached folder that has them is complete.
        folder = snapshot_download(model, revision=revision, allow_patterns=[*SMALL_FILES])
        weights = [WEIGHTS, *map(glob.escape, _shards(Path(folder)))]
        return Path(snapshot_download(model, revision=revision, allow_patterns=weights))
    except UsageError:
        raise
    except Exception as error:
        flags = "--model" if revision is None else f"--model, and --revision {revision!r}"
        raise UsageError(
            f"cannot get the model {model!r}: {hub_problem(error)}. Check {flags}."
        ) from None


def _check_config(model: str, path: Path) -> None:
    try:
        config = json.loads(path.read_bytes())
        architecture = str((config.get("architectures") or [config["model_type"]])[0])
        reasons = [reason for reason, applies in OBSTACLES.items() if applies(config)]
    except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise UsageError(
            f"the model {model!r} has no usable {CONFIG} ({error}). Check --model."
        ) from None
    if reasons:
        raise unsupported(model, architecture, reasons[0])


def _lacking(folder: Path) -> str | None:
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        return "tokenizer"
    if (folder / WEIGHTS).is_file():
        return None
    if not (shards := _shards(folder)):
        return "safetensors weights"
    return next((f"file {name}" for name in shards if not (folder / name).is_file()), None)


def _shards(folder: Path) -> list[str]:
    try:
        names = json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"].values()
        return sorted({name for name in names if name.endswith(".safetensors")})
    except (OSError, ValueError, LookupError, AttributeError, TypeError):
        return []
