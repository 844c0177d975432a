"""MLPerf's Offline results, which say how an accelerator with no runs stands to its sibling.

Datasheets give the arithmetic at the highest clock, and a lower power limit does not hold it.
"""

import csv
import re
from bisect import bisect
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

from msgspec.structs import replace

from bench.calibration.fitting import profile_of
from bench.calibration.runs import Worker, accelerator
from pdrouter.hardware.calibration import Calibration
from pdrouter.hardware.capacity import MAX_RUNNING
from pdrouter.hardware.files import ACCELERATORS, built_in_names

FILE = "mlperf_v6.0_throughput.csv"
CREDIT = (
    "MLCommons: MLPerf Inference v6.0, as carried by openshift-psap/performance-dashboard, "
    "Apache-2.0. MLPerf is MLCommons' trademark."
)
# Each benchmark's model, and its mean lengths in and out.
BENCHMARKS = {
    "llama2-70b-99": ("llama-2-70b", 222, 294),
    "gpt-oss-120b": ("gpt-oss-120b", 5011, 1278),
}
SCALES = [share / 100 for share in range(25, 201)]

Results = dict[tuple[str, str], float]  # Tokens a second on one accelerator, at a benchmark.


def read(folder: Path) -> Results:
    """The median of the systems that have one kind of accelerator, at its full power."""
    rates = defaultdict(list)
    with (folder / FILE).open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            words = set(re.findall(r"\w+", row["accelerator"].lower()))
            chips = words & set(built_in_names(ACCELERATORS))
            plain = len(chips) == 1 and not words & {"cap", "nvl", "pcie"}
            if plain and row["scenario"] == "Offline" and row["model"] in BENCHMARKS:
                rate = float(row["tokens_per_s"]) / int(row["accelerators"])
                rates[chips.pop(), row["model"]].append(rate)
    return {key: median(each) for key, each in sorted(rates.items())}


def offline_rate(chip: str, benchmark: str, calibration: Calibration, scale: float = 1.0) -> float:
    """At a steady full batch. Submitters quantize Llama to FP4 where the accelerator has it."""
    model, prompt, answer = BENCHMARKS[benchmark]
    precision = "fp4" if "llama" in model and accelerator(chip).fp4_tflops else ""
    profile = profile_of(Worker(chip, model, 1, "vllm", precision), calibration)
    held = prompt + answer // 2
    batch = min(MAX_RUNNING, profile.kv_tokens // held)
    prefill, context = batch * prompt // answer, batch * held
    timer = replace(profile, compute_scale=scale).timer()
    return batch / timer.seconds(prefill, batch, context, context + prefill * prompt // 2)


def with_scales(calibration: Calibration, results: Results) -> Calibration:
    def scale(chip: str, sibling: str) -> float:
        shared = [name for name in BENCHMARKS if {(chip, name), (sibling, name)} <= set(results)]

        def share(of: str, scale: float = 1.0) -> float:
            rates = (offline_rate(of, n, calibration, scale) / results[of, n] for n in shared)
            return geometric_mean(rates)

        return SCALES[bisect(SCALES[:-1], share(sibling), key=lambda each: share(chip, each))]

    chips = sorted({chip for chip, name in results if (accelerator(chip).sibling, name) in results})
    scales = {chip: scale(chip, accelerator(chip).sibling) for chip in chips}
    return replace(calibration, compute_scales=scales)
