"""Finds and reads a checkpoint's `config.json`: as a file, in a folder or on the hub."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pdrouter.files.text import read_text

CONFIG = "config.json"
QUANTIZATION = "hf_quant_config.json"  # Where NVIDIA's ModelOpt says what it did.
MAX_FILE_BYTES = 16 << 20  # A quantized checkpoint may list every module that it left alone.
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.yaml)(?<!\.yml)(?<!\.json)", re.ASCII | re.I)
CACHE_FOLDER = re.compile(r"models--(.+?)--(.+)")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    repository: str  # What an engine is told to load. Empty if only the config is at hand.
    config: dict[str, Any]


def is_checkpoint(given: str) -> bool:
    path = Path(given)
    return path.suffix.lower() == ".json" or (bool(given) and path.is_dir()) or _on_hub(given)


def read(given: str) -> Checkpoint:
    """Raises OSError, or ValueError with the cause."""
    if _on_hub(given):
        return Checkpoint(given.partition("/")[2].lower(), given, _parse(_download(given)))
    path = Path(given)
    if path.is_dir() and not (path := path / CONFIG).exists():
        raise ValueError(f"the folder has no {CONFIG}")
    config = _parse(path)
    if path.name.lower() != CONFIG:
        return Checkpoint(path.stem, "", config)
    folder = path.parent.resolve()
    if (folder / QUANTIZATION).is_file() and not config.get("quantization_config"):
        config["quantization_config"] = _parse(folder / QUANTIZATION).get("quantization")
    if cached := CACHE_FOLDER.fullmatch(folder.parent.parent.name):
        return Checkpoint(cached[2].lower(), f"{cached[1]}/{cached[2]}", config)
    # `_name_or_path` is no guide: a fine-tuned model's names the model that it started from.
    has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return Checkpoint(folder.name or "model", str(folder) if has_weights else "", config)


def _on_hub(given: str) -> bool:
    return bool(HUB_NAME.fullmatch(given)) and not Path(given).exists()


def _parse(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path, MAX_FILE_BYTES))
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} of {path.name} is not JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{path.name} is nested too deeply") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path.name} does not hold a JSON object")
    return config


@cache
def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(
            "no file or folder has that name, and a hub name needs `pip install huggingface_hub`. "
            f"Or download the model's {CONFIG}, and give that"
        ) from None
    try:
        return Path(hf_hub_download(name, CONFIG))
    except Exception as error:
        raise ValueError(hub_problem(error)) from None


def hub_problem(error: Exception) -> str:
    """Why a download failed. The hub's client lets its HTTP library's own errors through."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its terms on Hugging Face and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "no file, folder or public Hugging Face model has that name"
    cause = " ".join(str(error.__cause__ or error).split())[:200]
    return f"no file or folder has that name, and the download failed ({cause})"
