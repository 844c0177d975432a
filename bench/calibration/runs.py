"""The published runs, each as the workers and the load that its row describes.

The folder's SOURCES.md says what is known of each column and of the runs' method.
"""

import csv
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pdrouter.hardware import files
from pdrouter.hardware.parts import Accelerator, Model
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request

NVIDIA_FILE = "nvidia_aiconfigurator_silicon.csv"
AMD_FILE = "amd_atom_mi355x.csv"
# No file describes B300. It is GB300's GPU, and serves in a node of eight.
SYSTEMS = {"b300": "gb300"}
MODELS = {
    "deepseek": "deepseek-r1",
    "gpt-oss": "gpt-oss-120b",
    "70b": "llama-3.1-70b",
    "8b": "llama-3.1-8b",
}
ARCHITECTURES = {"h100": "hopper", "h200": "hopper"}
CREDITS = [
    "NVIDIA: ai-dynamo/aiconfigurator, silicon_sample.csv, Apache-2.0. Its dated rows appear to "
    "be runs of SemiAnalysisAI/InferenceX, Apache-2.0.",
    "AMD: ROCm/ATOM, benchmark-dashboard/data.js on the branch gh-pages. MIT, copyright Advanced "
    "Micro Devices, Inc.",
]
SHORTEST = 0.8  # Of the stated lengths, in the runs that draw theirs at random.


@dataclass(frozen=True)
class Worker:
    accelerator: str
    model: str
    gpus: int
    engine: str
    precision: str = ""  # If not the model's own.
    expert_parallel: bool = False
    data_parallel: int = 1
    draft_tokens: int = 0

    @property
    def name(self) -> str:
        options = (
            self.precision,
            "ep" * self.expert_parallel,
            f"dp{self.data_parallel}" * (self.data_parallel > 1),
            f"spec{self.draft_tokens}" * (self.draft_tokens > 0),
            self.engine,
        )
        return ":".join([self.accelerator, self.model, str(self.gpus), *filter(None, options)])


@dataclass(frozen=True)
class Load:
    """A closed loop. Its means include the opening burst."""

    concurrency: int
    input_tokens: int
    output_tokens: int
    shortest: float = SHORTEST
    waves: int = 10  # Requests for each user.

    def requests(self) -> list[Request]:
        return generate(
            "fixed",
            self.waves * self.concurrency,
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            length_ratio=self.shortest,
        )


@dataclass(frozen=True)
class Run:
    worker: Worker  # In a split run, the one that decodes.
    load: Load
    ttft_ms: float
    tpot_ms: float
    method_known: bool = True
    prefill: Worker | None = None
    counts: tuple[int, int] | None = None  # Of prefill and decode workers, where the row has them.

    @property
    def layout(self) -> tuple[str, str, int]:
        return self.worker.accelerator, self.worker.model, self.worker.gpus

    @property
    def pair(self) -> tuple[str, str]:
        return self.worker.accelerator, self.worker.engine

    @property
    def architecture(self) -> str:
        return architecture(self.worker.accelerator)

    @property
    def is_judged(self) -> bool:
        return not self.prefill and not self.is_deepseek and self.worker.engine in ("vllm", "atom")

    @property
    def is_sound(self) -> bool:
        """Whether the row tells enough to repeat the run.

        NVIDIA's DeepSeek rows may hide speculation. And where users mostly wait, the times follow
        from the engine's limit on running requests, which no row gives.
        """
        waits = self.ttft_ms > 2 * self.tpot_ms * self.load.output_tokens
        return self.method_known and not waits and not (self.is_deepseek and self.vendor != "amd")

    @property
    def vendor(self) -> str:
        return accelerator(self.worker.accelerator).vendor

    @property
    def is_deepseek(self) -> bool:
        return self.worker.model == MODELS["deepseek"]

    @property
    def is_one_worker(self) -> bool:
        """Rows that give a whole rack as one width do not say how it was divided."""
        return self.prefill is None and self.worker.gpus <= 8


def architecture(chip: str) -> str:
    return ARCHITECTURES.get(chip, chip)


@cache
def accelerator(name: str) -> Accelerator:
    return files.load_accelerator(name)


@cache
def model(name: str) -> Model:
    return files.load_model(name)


def read(folder: Path) -> list[Run]:
    runs = []
    for name, parse in ((NVIDIA_FILE, _nvidia), (AMD_FILE, _amd)):
        with (folder / name).open(newline="", encoding="utf-8-sig") as file:
            runs += map(parse, csv.DictReader(file))
    return runs


def _model(text: str) -> str:
    return next(name for word, name in MODELS.items() if word in text.lower())


def _precision(name: str, stated: str) -> str:
    """gpt-oss has one checkpoint, whatever its rows say."""
    return "" if name == MODELS["gpt-oss"] or stated == model(name).arithmetic else stated


def _nvidia(row: dict[str, str]) -> Run:
    name, system = _model(row["model_path"]), row["system"].removesuffix("_sxm")

    def worker(prefix: str) -> Worker:
        tp, dp, moe_tp, ep = (
            int(row[f"{prefix}{column}_size"] or 1)
            for column in ("tp", "attention_dp", "moe_tp", "moe_ep")
        )
        gpus = tp * dp
        if not prefix:  # Some of these rows multiply the width by the experts' own.
            in_id = re.search(r"_tp(\d+)_", row["id"])
            gpus = int(in_id[1]) if in_id else max(moe_tp, ep)
        precision = _precision(name, row["precision"] or "bf16")
        chip = SYSTEMS.get(system, system)
        return Worker(chip, name, gpus, row["backend"], precision, ep > 1, min(dp, gpus))

    dated, split = row["batch"][:4].isdecimal(), row["mode"] == "disagg"
    users = int(row["concurrency"] or row["batch_size"])
    counts = row["prefill_num_workers"], row["decode_num_workers"]
    return Run(
        worker("decode_" if split else ""),
        Load(users, int(row["isl"]), int(row["osl"]), SHORTEST if dated else 1.0),
        float(row["silicon_ttft_ms"]),
        float(row["silicon_tpot_ms"]),
        dated,
        worker("prefill_") if split else None,
        (int(counts[0]), int(counts[1])) if all(counts) else None,
    )


def _amd(row: dict[str, str]) -> Run:
    series = row["series"].lower()
    name = _model(series)
    ranks, drafts = (re.search(rf"{word}(\d)", series) for word in ("-dp", "mtp"))
    worker = Worker(
        "mi355x",
        name,
        int(row["gpus"]),
        "atom",
        _precision(name, "fp4" if "mxfp4" in series else "fp8"),
        "-ep" in series,
        int(ranks[1]) if ranks else 1,
        int(drafts[1]) if drafts else 0,
    )
    sizes = int(row["concurrency"]), int(row["isl"]), int(row["osl"])
    load = Load(*sizes, shortest=1.0, waves=8) if "-aw-" in series else Load(*sizes)
    return Run(worker, load, float(row["mean_ttft_ms"]), float(row["mean_tpot_ms"]))
