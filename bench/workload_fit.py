"""Derives the generators' quantiles from public data, and shows how close the generators come.

    python -m bench.workload_fit ../shared           # the tables in docs/workloads.md
    python -m bench.workload_fit ../shared --write   # pdrouter/workloads/quantiles.json

Without --write, it exits with 1 if the shipped quantiles are not those of the data.
"""

import argparse
import csv
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from bench.harness.command import table
from pdrouter.workloads.generators import SESSION_TOKENS, generate
from pdrouter.workloads.lengths import QUANTILES_FILE, SHARES
from pdrouter.workloads.percentiles import percentile
from pdrouter.workloads.request import MAX_PAUSE_SECONDS
from pdrouter.workloads.reuse import reusable_tokens

MLPERF_CREDIT = (
    "Derived from the lengths of MLPerf Inference's data sets (MLCommons), as summarized by "
    "Red Hat in openshift-psap/performance-dashboard, Apache-2.0."
)
WEKA_CREDIT = (
    "Derived from 710 Claude Code sessions recorded by Callan Fox, WEKA, in "
    "callanjfox/kv-cache-tester, Apache-2.0."
)
BENCHMARKS = {
    "gpt-oss-120b": "gpt-oss-120b",
    "llama3.1-8b": "llama-3.1-8b",
    "llama2-70b": "llama-2-70b",
    "deepseek-r1": "deepseek-r1",
}
# A run's cap and mean, from mlcommons/inference and mlcommons/inference_policies. The file has
# reference answers, not a run's: none for gpt-oss, and only a guess for Llama 3.1 8B.
ANSWERS = {"deepseek-r1": (20_000, 3886.2), "llama-2-70b": (1024, 294.45)}
REQUESTS = 50_000

Turn = dict[str, float]
Samples = dict[str, list[float]]


def rows_of(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def mlperf_samples(rows: Iterable[dict[str, str]]) -> Samples:
    samples: Samples = defaultdict(list)
    for row in rows:
        name = BENCHMARKS[row["benchmark"]]
        samples[f"{name} input"].append(int(row["input_length"]))
        if name in ANSWERS:
            samples[f"{name} output"].append(int(row["output_length"]))
    for name, (cap, mean) in ANSWERS.items():
        samples[f"{name} output"] = stretched(samples[f"{name} output"], cap, mean)
    return samples


def stretched(lengths: list[float], cap: int, mean: float) -> list[float]:
    """By the one factor that gives this mean under the cap."""
    factor = 1.0
    for _ in range(30):
        capped = [min(cap, length * factor) for length in lengths]
        factor *= mean / fmean(capped)
    return capped


def contexts_of(rows: Iterable[dict[str, str]]) -> list[list[Turn]]:
    """Runs of one agent's turns. One ends where under half of its prompt is kept for the next."""
    contexts: list[list[Turn]] = []
    for row in rows:
        turn = {name: float(value or 0) for name, value in row.items()}
        last = contexts[-1][-1] if contexts else None
        same = last and all(last[name] == turn[name] for name in ("session", "subagent"))
        if not (last and same and turn["reused_tokens"] >= last["input_length"] / 2):
            contexts.append([])
            turn["restarts"] = bool(same)
        contexts[-1].append(turn)
    return contexts


def fits(turn: Turn) -> bool:
    return turn["input_length"] + turn["output_length"] <= SESSION_TOKENS


def agentic_samples(contexts: Sequence[list[Turn]]) -> Samples:
    """A context's turns are all counted, since the generator ends one that outgrows the limit."""
    begun = [turns for turns in contexts if fits(turns[0])]
    steps = [(a, b) for turns in begun for a, b in pairwise(turns) if fits(b)]
    return {
        # What an agent reuses when its context starts again is its system prompt and its tools.
        "agentic system": [turns[0]["reused_tokens"] for turns in begun if turns[0]["restarts"]],
        "agentic opening": [turns[0]["input_length"] for turns in begun],
        "agentic turns": [len(turns) for turns in begun],
        "agentic input": [
            max(0, b["input_length"] - a["input_length"] - a["output_length"]) for a, b in steps
        ],
        "agentic output": [t["output_length"] for turns in begun for t in turns if fits(t)],
        "agentic pause": [min(b["think_s"], MAX_PAUSE_SECONDS) for _, b in steps],
    }


def as_json(data_sets: dict[str, Samples]) -> str:
    """A distribution a line."""
    blocks = []
    for credit, samples in data_sets.items():
        lines = []
        for name, values in samples.items():
            ordered = sorted(values)
            points = [round(percentile(ordered, share)) for share in SHARES]
            lines.append(f"  {json.dumps(name)}: {json.dumps(points, separators=(',', ':'))}")
        quantiles = ",\n".join(lines)
        blocks.append(f' {{"credit": {json.dumps(credit)}, "quantiles": {{\n{quantiles}\n }}}}')
    return "[\n" + ",\n".join(blocks) + "\n]\n"


def summary(values: Iterable[float]) -> str:
    ordered = sorted(values)
    figures = (fmean(ordered), *(percentile(ordered, share) for share in (0.1, 0.5, 0.9)))
    return " / ".join(f"{figure:,.0f}" for figure in figures)


def mlperf_table(samples: Samples) -> Iterator[list[str]]:
    yield ["mean / p10 / p50 / p90", "Data", "Generated"]
    for name in BENCHMARKS.values():
        requests = generate(name, REQUESTS)
        for side in ("input", "output"):
            if data := samples.get(f"{name} {side}"):
                drawn = (getattr(request, f"{side}_tokens") for request in requests)
                yield [f"{name} {side}", summary(data), summary(drawn)]


def real_column(contexts: Sequence[list[Turn]]) -> list[str]:
    turns = [turn for each in contexts for turn in each]
    prompts, reused = ([t[name] for t in turns] for name in ("input_length", "reused_tokens"))
    return [
        summary(prompts),
        summary(turn["output_length"] for turn in turns),
        summary(map(len, contexts)),
        summary(turn["think_s"] for each in contexts for turn in each[1:]),
        f"{(sum(prompts) - sum(reused)) / len(turns):,.0f}",
        f"{sum(reused) / sum(prompts):.1%}",
    ]


def generated_column() -> list[str]:
    requests = generate("agentic", REQUESTS)
    openers = [index for index, request in enumerate(requests) if request.follows is None]
    total, reused = sum(request.input_tokens for request in requests), reusable_tokens(requests)
    return [
        summary(request.input_tokens for request in requests),
        summary(request.output_tokens for request in requests),
        summary(b - a for a, b in pairwise(openers)),
        summary(request.at for request in requests if request.follows is not None),
        f"{(total - reused) / len(requests):,.0f}",
        f"{reused / total:.1%}",
    ]


def agentic_table(contexts: Sequence[list[Turn]]) -> list[Sequence[str]]:
    fitting = [kept for turns in contexts if (kept := list(filter(fits, turns)))]
    titles = ["Prompt", "Answer", "Turns", "Pause, s", "New tokens a request", "Reusable"]
    columns = titles, real_column(contexts), real_column(fitting), generated_column()
    head = ["mean / p10 / p50 / p90", "All real", f"Real within {SESSION_TOKENS:,}", "Generated"]
    return [head, *zip(*columns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder that holds measured/ and traces/")
    parser.add_argument("--write", action="store_true", help="replace the shipped quantiles")
    args = parser.parse_args()
    try:
        lengths = mlperf_samples(rows_of(args.data / "measured/mlperf_dataset_lengths.csv"))
        contexts = contexts_of(rows_of(args.data / "traces/weka_claude_code_sessions.csv"))
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    derived = as_json({MLPERF_CREDIT: lengths, WEKA_CREDIT: agentic_samples(contexts)})
    if args.write:
        QUANTILES_FILE.write_text(derived)
        return
    print(*table(list(mlperf_table(lengths))), "", *table(agentic_table(contexts)), sep="\n")
    if derived != QUANTILES_FILE.read_text():
        sys.exit("error: the shipped quantiles are not those of this data. Pass --write.")


if __name__ == "__main__":
    main()
