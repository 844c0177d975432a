"""How well the pair probe tells right from wrong on a real model, one prompt at a time.

    python -m bench.probe_accuracy [--probes 100] [--json]

Run it from the repository's root. It starts built-in workers on loopback. No figure is a timing.
"""

import argparse
import asyncio
import json
import platform
import sys
from random import Random
from statistics import median
from typing import Any

from pdrouter.cli.arguments import positive_int
from pdrouter.config.settings import PoolSettings, Settings
from pdrouter.config.workers import check
from pdrouter.doctor.fleet import survey_all
from pdrouter.output.columns import table
from pdrouter.pair_probe.judge import MIN_POSITIONS, Probe, Trial
from pdrouter.pair_probe.pairs import Pair, references_for
from pdrouter.pair_probe.prompts import LONG_WORDS, SHORT_WORDS, recall
from tests.pair_probe.support import running, worker
from tests.support.processes import MODEL, Server

Row = dict[str, Any]

CALL_SECONDS = 1800.0
PROBES_AT_ONCE = 25
COMMON = ("--device=cpu", "--threads=1", "--transport=tcp", "--lease-seconds=1800")


async def probe_many(prefill: Server, decode: Server, probes: int, long: int, seed: int) -> Row:
    """`long` of the probes have the long prompt."""
    pools = [PoolSettings("prefill", [prefill.url]), PoolSettings("decode", [decode.url])]
    pair = Pair(*(await survey_all(check(Settings(pools=pools)), CALL_SECONDS))[1])
    trial = Trial(pair, references_for(pair, []), CALL_SECONDS)
    rng, slots = Random(seed), asyncio.Semaphore(PROBES_AT_ONCE)
    tasks = [recall(rng, LONG_WORDS if n < long else SHORT_WORDS) for n in range(probes)]

    async def one(number: int) -> Probe:
        async with slots:
            return await trial.probe(tasks[number])

    before = decode.metric("vllm:nixl_xfer_time_seconds_count")
    found = await asyncio.gather(*map(one, range(probes)))
    distances = [probe.comparison.distance for probe in found]
    return {
        "probes": probes,
        "long": long,
        "handoffs": int(decode.metric("vllm:nixl_xfer_time_seconds_count") - before),
        "alarms": sum(probe.is_alarm for probe in found),
        "least": min(distances),
        "median": median(distances),
        "most": max(distances),
        "tolerance": median(probe.tolerance for probe in found),
        "known answers": sum(map(gives_the_known_answer, found)),
        "each": [(p.comparison.distance, p.tolerance, p.noise) for p in found],
    }


def gives_the_known_answer(probe: Probe) -> bool:
    said = probe.split.answer.text.split() if probe.split.answer else []
    return said[:MIN_POSITIONS] == probe.task.answer[:MIN_POSITIONS]


def measure(probes: int) -> list[Row]:
    half, quarter = -(-probes // 2), -(-probes // 4)
    with running(
        worker(*COMMON),
        worker(*COMMON, "--dtype=bfloat16"),
        worker(*COMMON, "--kv-dtype=fp8_e4m3fnuz", "--block-size=64", "--kv-layout=HND"),
        worker(*COMMON, lie="encoding"),
        worker(*COMMON, lie="scales"),
    ) as (float32, bfloat16, fnuz, encoding, scales):
        cases = (
            ("e4m3fnuz stated as e4m3fn", encoding, float32, quarter, quarter // 5),
            ("V scales 20% off", scales, float32, quarter, quarter // 5),
            ("sound: e4m3fn to e4m3fnuz", float32, fnuz, quarter, quarter // 5),
            # A CPU with no bfloat16 arithmetic takes ten seconds over a long prompt.
            ("sound: float32 to bfloat16", float32, bfloat16, half, half // 10),
            ("sound: bfloat16 to float32", bfloat16, float32, half, half // 10),
        )
        rows = []
        for seed, (name, *case) in enumerate(cases):
            rows.append({"pair": name, **asyncio.run(probe_many(*case, seed))})
            print(lines(rows)[-1], file=sys.stderr, flush=True)
    return rows


def lines(rows: list[Row]) -> list[str]:
    titles = [title for title in rows[0] if title != "each"]
    cells = (
        [f"{row[t]:.3f}" if isinstance(row[t], float) else str(row[t]) for t in titles]
        for row in rows
    )
    return table(titles, cells, text_columns=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--probes", type=positive_int, default=100, help="between float32 and bfloat16"
    )
    parser.add_argument("--json", action="store_true", help="with each probe's figures")
    args = parser.parse_args()
    about = f"measured, {MODEL} with FP8 KV on CPU ({platform.machine()})"
    rows = measure(args.probes)
    text = "\n".join([about, "", *lines(rows)])
    print(json.dumps({"about": about, "pairs": rows}) if args.json else text)


if __name__ == "__main__":
    main()
