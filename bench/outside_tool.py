"""`pdrouter bench sweep` against NVIDIA's aiperf, on one emulated endpoint.

    python -m venv .venv-outside && .venv-outside/bin/pip install aiperf==0.13.0
    python bench/outside_tool.py [--aiperf PATH] [--json]

Both tools send the same prompts, at the same concurrency, and count tokens from the server's
usage. The worker is paced slowly, so that its pace decides the times and the machine's load does
not. This checks the measuring, not any hardware. It exits with 1 if a figure is over 5% apart.
"""

import argparse
import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

from pdrouter import net
from pdrouter.host.cores import Share
from pdrouter.local.supervisor import LocalWorker
from pdrouter.measure.client import synthetic_prompts
from pdrouter.output.columns import table
from pdrouter.worker.settings import DEFAULT_MODEL

TOLERANCE = 0.05
CONCURRENCIES = (1, 8)
ROUNDS = 6  # Requests for each user.
OUTPUT_TOKENS = 32
PROMPT_WORDS = 500
TOOL_SECONDS = 170
PROFILE = "version: 1\nstep_ms: 50\nprefill_token_ms: 0.5\ndecode_token_ms: 1\n"

Figures = dict[str, float]


def call(*words: object) -> str:
    ended = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=TOOL_SECONDS
    )
    if ended.returncode:
        sys.exit(f"{words[0]} failed:\n{ended.stdout[-2000:]}{ended.stderr[-2000:]}")
    return ended.stdout


def ours(url: str, prompts: Path, users: int) -> Figures:
    result = call(
        *(sys.executable, "-m", "pdrouter", "bench", "sweep", "--url", url, "--json"),
        *("--prompts", prompts, "--output-tokens", OUTPUT_TOKENS),
        *("--concurrency", users, "--requests", users * ROUNDS, "--count-all"),
    )
    [point] = json.loads(result)["points"]
    if point["failed"]:
        sys.exit(f"{point['failed']} requests failed")
    return {
        "TTFT mean, ms": point["ttft_ms"]["mean"],
        "TTFT p50, ms": point["ttft_ms"]["p50"],
        "TPOT mean, ms": point["tpot_ms"]["mean"],
        "TPOT p50, ms": point["tpot_ms"]["p50"],
        "tokens/s": point["tokens_per_s"],
    }


def theirs(aiperf: str, url: str, prompts: Path, users: int) -> Figures:
    folder = prompts.with_suffix("")
    call(
        *(aiperf, "profile", "--url", url, "--model", DEFAULT_MODEL, "--artifact-dir", folder),
        *("--endpoint-type", "chat", "--streaming", "--use-server-token-count"),
        *("--input-file", prompts, "--custom-dataset-type", "single_turn"),
        *("--extra-inputs", f"max_tokens:{OUTPUT_TOKENS}", "--extra-inputs", "ignore_eos:true"),
        *("--concurrency", users, "--request-count", users * ROUNDS, "--workers-max", 1),
        # By default it also calls the usual ports of GPU and server exporters.
        *("--no-gpu-telemetry", "--no-server-metrics", "--ui-type", "none"),
    )
    result = json.loads((folder / "profile_export_aiperf.json").read_text())
    return {
        "TTFT mean, ms": result["time_to_first_token"]["avg"],
        "TTFT p50, ms": result["time_to_first_token"]["p50"],
        "TPOT mean, ms": result["inter_token_latency"]["avg"],
        "TPOT p50, ms": result["inter_token_latency"]["p50"],
        "tokens/s": result["output_token_throughput"]["avg"],
    }


def compare(aiperf: str, url: str, folder: Path, users: int) -> list[dict[str, object]]:
    rng, prompts = Random(users), folder / f"prompts-{users}.jsonl"
    texts = (
        synthetic_prompts.spell(rng.randbytes(PROMPT_WORDS)).strip() for _ in range(users * ROUNDS)
    )
    prompts.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    one, other = ours(url, prompts, users), theirs(aiperf, url, prompts, users)
    return [
        {
            "concurrency": users,
            "figure": name,
            "pdrouter": one[name],
            "aiperf": other[name],
            "difference": one[name] / other[name] - 1,
        }
        for name in one
    ]


async def measure(aiperf: str, folder: Path) -> list[dict[str, object]]:
    profile = folder / "slow.yaml"
    profile.write_text(PROFILE)
    worker = LocalWorker("worker", net.free_port(), [f"--emulate={profile}"], Share((), 1))
    rows = []
    try:
        await worker.start()
        for users in CONCURRENCIES:
            rows += await asyncio.to_thread(compare, aiperf, worker.url, folder, users)
    finally:
        await worker.stop()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--aiperf", default=".venv-outside/bin/aiperf", metavar="PATH")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if (aiperf := shutil.which(args.aiperf)) is None:
        parser.error(f"cannot run {args.aiperf}. Install it as this file's first lines say.")
    with tempfile.TemporaryDirectory() as folder:
        rows = asyncio.run(measure(aiperf, Path(folder)))
    passed = all(abs(row["difference"]) <= TOLERANCE for row in rows)
    if args.json:
        print(json.dumps({"basis": "emulated", "rows": rows, "passed": passed}, indent=2))
    else:
        print("One emulated worker, measured by both tools.")
        figures = (
            "{concurrency}",
            "{figure}",
            "{pdrouter:.1f}",
            "{aiperf:.1f}",
            "{difference:+.1%}",
        )
        cells = [[each.format(**row) for each in figures] for row in rows]
        print(*table(("users", "", "pdrouter", "aiperf", "apart"), cells, 2), sep="\n")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
