"""`pdrouter batch` beside chat, on emulated workers: how full the fleet gets, what chat keeps, and
whether each line is answered once though the command is killed."""

import argparse
import asyncio
import json
import sys
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path
from random import Random

from bench.harness import command
from bench.harness.processes import BenchError, Child, wait_until
from bench.harness.routers import Launcher, Router, url_of
from bench.replicas.group import parser_for
from bench.tenants.loads import CHAT, TARGETS, fleet, in_target, served
from bench.tenants.shares import add_fleet_arguments, start_workers
from pdrouter.cli.arguments import positive_float
from pdrouter.measure.client.endpoint import Endpoint, connect
from pdrouter.measure.client.loops import open_loop
from pdrouter.measure.client.sender import Options
from pdrouter.worker.emulated.language import expected_answer
from pdrouter.workloads.request import Request

CHAT_SHARE = 0.3
CHAT_ALONE_SECONDS = 5.0
WARM_UP_SECONDS = 25.0
KILLS = 3
KILLS_APART_SECONDS = 14.0  # Longer than most answers, so that each kill finds lines being written.
WANTED_FILL, WANTED_IN_TARGET = 0.85, 0.99
WORDS = [f" {first}{second}{third}" for first in "bdklm" for second in "aeiou" for third in "nprst"]


def write_batch(path: Path, requests: list[Request]) -> dict[str, str]:
    """Returns each line's right answer."""
    rng, answers = Random(0), {}
    with path.open("w") as file:
        for number, request in enumerate(requests):
            prompt = "".join(rng.choices(WORDS, k=request.input_tokens))
            body = {"prompt": prompt, "max_tokens": request.output_tokens}
            row = {"custom_id": str(number), "method": "POST", "url": "/v1/completions"}
            print(json.dumps(row | {"body": body}), file=file)
            answers[str(number)] = expected_answer(prompt, request.output_tokens)
    return answers


def lines_in(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.exists() else 0


async def run_batch(source: Path, out: Path, url: str, seconds: float) -> float:
    """Returns its requests a second, after the warm-up and before the first kill."""
    words = [sys.executable, "-m", "pdrouter", "batch", str(source), f"--out={out}", f"--url={url}"]
    await asyncio.sleep(CHAT_ALONE_SECONDS)
    child = Child(words, log := out.with_suffix(".log"))
    try:
        await asyncio.sleep(WARM_UP_SECONDS)
        before = lines_in(out)
        await asyncio.sleep(seconds)
        rate = (lines_in(out) - before) / seconds
        for kill in range(KILLS):
            await asyncio.sleep(KILLS_APART_SECONDS if kill else 0)
            child.check_alive()
            child.kill()
            command.progress(f"Killed with {lines_in(out)} lines written")
            child = Child(words, log)
        await wait_until(lambda: child.process.poll() is not None, 10 * seconds, 0.5)
        if child.process.poll() != 0:
            raise BenchError(f"the batch did not end well:\n{log.read_text()[-2000:]}")
        return rate
    finally:
        child.kill()


def count_answers(out: Path, answers: dict[str, str]) -> dict[str, int]:
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    seen = Counter(row["custom_id"] for row in rows)
    texts = ((row["custom_id"], row["response"]["body"]["choices"][0]["text"]) for row in rows)
    return {
        "lost": len(answers.keys() - seen.keys()),
        "doubled": len(rows) - len(seen),
        "wrong": sum(answers[name] != text for name, text in texts),
    }


async def measure(args: argparse.Namespace, launcher: Launcher) -> command.Report:
    setup = fleet(args.profile, args.workers, args.prefill)
    capacity = CHAT.capacity(
        setup
    )  # The batch has chat's lengths, so each request counts the same.
    start = CHAT_ALONE_SECONDS + WARM_UP_SECONDS
    length = start + args.seconds + KILLS * KILLS_APART_SECONDS
    source, out = launcher.logs / "batch.jsonl", launcher.logs / "answers.jsonl"
    out.unlink(missing_ok=True)
    answers = write_batch(source, CHAT.requests((1 - CHAT_SHARE) * capacity, length))
    targets = (f"--ttft-seconds={TARGETS.ttft_seconds}", f"--tpot-seconds={TARGETS.tpot_seconds}")
    async with AsyncExitStack() as stack:
        flags = [*targets, *await start_workers(setup, launcher.logs, stack)]
        _, port = await stack.enter_async_context(launcher.start(Router.PDROUTER, [], [], *flags))
        client = await stack.enter_async_context(connect(Endpoint(url := url_of(port))))
        chat, batch_rate = await asyncio.gather(
            open_loop(client, CHAT.requests(CHAT_SHARE * capacity, length), Options(label="chat")),
            run_batch(source, out, url, args.seconds),
        )
    chat_rate = served(chat.timings, start, start + args.seconds)
    fill, kept = (chat_rate + batch_rate) / capacity, in_target(chat.timings)
    faults = count_answers(out, answers)
    return {
        "basis": f"Emulated: {args.workers} workers of {args.profile}. Their capacity is "
        "simulated, with no targets.",
        "figures": {
            "capacity, requests/s": capacity,
            "chat, requests/s": chat_rate,
            "batch, requests/s": batch_rate,
            "fill, %": 100 * fill,
            "chat requests": len(chat.timings),
            "in target, %": 100 * kept,
            "batch lines": len(answers),
            **faults,
        },
        "passed": fill >= WANTED_FILL and kept >= WANTED_IN_TARGET and not any(faults.values()),
    }


def render(report: command.Report) -> list[str]:
    return command.table([["", ""], *map(list, report["figures"].items())])[1:]


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--seconds", type=positive_float, default=50.0, help="to judge the fill by; default: 50")
    add_fleet_arguments(parser, workers=2)
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
