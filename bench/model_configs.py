"""Holds the config.json reader to transformers, which builds each architecture without weights.

Every causal language model that transformers knows is tried at its default size. One that the
reader takes with no warning must have the parameters and windowed layers that transformers gives.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bench.harness.command import table
from pdrouter.hardware import hf_config

TOLERANCE = 0.01


def compare(kind: str, folder: Path) -> tuple[str, float | None]:
    """The verdict, and the error of the parameter count."""
    try:
        config = transformers.AutoConfig.for_model(kind).get_text_config()
        config.to_json_file(path := folder / f"{kind}.json", use_diff=False)
    except Exception:  # Some architectures have no default size.
        return "not built", None
    try:
        ours = hf_config.load(str(path))
    except ValueError:
        return "refused", None
    try:
        with torch.device("meta"):
            built = transformers.AutoModelForCausalLM.from_config(config)
    except Exception:
        return "not built", None
    error = ours.parameters_billions * 1e9 / built.num_parameters() - 1
    if config.model_type not in hf_config.ARCHITECTURES:
        return "warned", error
    windowed = sum(k in hf_config.WINDOWED for k in getattr(config, "layer_types", None) or ())
    if (getattr(config, "sliding_window", None) or 0) >= ours.context_tokens:
        windowed = 0
    windows_agree = not windowed or (ours.window and 0 <= windowed - ours.window.layers <= 1)
    return "right" if abs(error) <= TOLERANCE and windows_agree else "WRONG", error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="default: all")
    logging.disable(logging.WARNING)
    by_verdict: dict[str, list[tuple[str, float | None]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for kind in parser.parse_args().kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            verdict, error = compare(kind, Path(folder))
            by_verdict.setdefault(verdict, []).append((kind, error))
    print(f"transformers {transformers.__version__}")
    for verdict, found in sorted(by_verdict.items()):
        rows = [[kind, "" if error is None else f"{error:+.2%}"] for kind, error in found]
        print(*table([[f"{verdict}: {len(found)}", "parameters"], *rows]), "", sep="\n")
    sys.exit("WRONG" in by_verdict)


if __name__ == "__main__":
    main()
