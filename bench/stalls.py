"""How soon a stalled worker is named, and that a long prefill is not taken for a stall.

    python -m bench.stalls [--rounds N]

Each case has an emulated worker of its own, behind one gateway with two processes and the default
limits. These workers have no `/health_generate`, so only their counters show a hung engine. It
watches `pdrouter status`, the metrics and the dashboard in the `chromium` on PATH.
"""

import argparse
import asyncio
import contextlib
import io
import re
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import httpx
import yaml
from playwright.async_api import async_playwright

from bench.harness.processes import BenchError, Child, describe_machine, pdrouter_at, wait_until
from pdrouter.cli.arguments import positive_int
from pdrouter.cli.main import build_parser
from pdrouter.net import free_ports
from pdrouter.output.columns import table
from tests.gateway.admin.browser import find_chromium

TARGET_SECONDS = 10.0
GIVE_UP_SECONDS = 40.0
LOOK_SECONDS = 0.25
VIEWS = ("status", "dashboard", "metric")
# In place of the command, for a worker whose engine hangs from SIGUSR1 until SIGUSR2.
HANGING_WORKER = """
import asyncio, runpy, signal
from pdrouter.worker.emulated.runner import TimedRunner
hung, step = [], TimedRunner.run
async def run(self, chunks):
    samples = await step(self, chunks)
    while hung:
        await asyncio.sleep(0.05)
    return samples
TimedRunner.run = run
signal.signal(signal.SIGUSR1, lambda *_: hung.append(True))
signal.signal(signal.SIGUSR2, lambda *_: hung.clear())
runpy.run_module("pdrouter", run_name="__main__")
"""
FREEZE, HANG = (signal.SIGSTOP, signal.SIGCONT), (signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Case:
    title: str
    signals: tuple[signal.Signals, signal.Signals] | None  # None for an honest worker.
    prompt_tokens: int = 200
    output_tokens: int = 1
    streams: int = 1
    lead_seconds: float = 0.0  # From its requests to its stall. With 0, they come after it.
    prefill_token_ms: float = 0.1
    timed_on: int = 2000  # The tokens of each of its three earlier prompts, if any.
    streamed: bool = True


CASES = (
    Case("frozen under 20 streams", FREEZE, output_tokens=150, streams=20, lead_seconds=2),
    Case("frozen while idle", FREEZE, streams=0),
    Case("hung under 20 streams", HANG, output_tokens=150, streams=20, lead_seconds=2),
    Case("hung, then sent 20 streams", HANG, streams=20),
    Case("hung within a long prefill", HANG, prompt_tokens=100_000, lead_seconds=5),
    Case("long prefill in chunks", None, 100_000, prefill_token_ms=0.35),
    Case("one long step, never timed", None, 8000, prefill_token_ms=2.5, timed_on=0),
    Case(
        "one long step, unstreamed", None, 8000, prefill_token_ms=2.5, timed_on=20, streamed=False
    ),
)


@dataclass
class Fleet:
    http: httpx.AsyncClient
    rng: Random
    named: dict[str, set[str]] = field(default_factory=dict)  # By each view, at its last look.

    async def ask(self, model: str, case: Case, prompt_tokens: int) -> None:
        text = "".join(self.rng.choices("abcdefgh ", k=4 * prompt_tokens))
        body = {"model": model, "prompt": text, "max_tokens": case.output_tokens}
        reply = await self.http.post("/v1/completions", json=body | {"stream": case.streamed})
        if not reply.is_success or '"error"' in reply.text:
            raise BenchError(f"{case.title}: {reply.text[-300:]}")

    async def send(self, model: str, case: Case) -> None:
        asks = (self.ask(model, case, case.prompt_tokens) for _ in range(case.streams))
        await asyncio.gather(*asks)

    def views_of(self, name: str) -> set[str]:
        return {view for view, names in self.named.items() if name in names}

    async def watch(self, view: str, look: Callable[[], Awaitable[str]], pattern: str) -> None:
        while True:
            self.named[view] = set(re.findall(pattern, await look()))
            await asyncio.sleep(LOOK_SECONDS)


async def stall_once(fleet: Fleet, name: str, case: Case, worker: Child) -> dict[str, float]:
    assert case.signals is not None
    await asyncio.sleep(fleet.rng.random())  # So that it falls anywhere between two probes.
    requests = asyncio.create_task(fleet.send(name, case))
    if case.lead_seconds:
        await asyncio.sleep(case.lead_seconds)
    worker.process.send_signal(case.signals[0])
    began = time.monotonic()

    async def seconds_until(view: str) -> float:
        await wait_until(lambda: view in fleet.views_of(name), GIVE_UP_SECONDS, 0.05)
        return time.monotonic() - began

    seconds = await asyncio.gather(*map(seconds_until, VIEWS))
    worker.process.send_signal(case.signals[1])
    await requests
    if not await wait_until(lambda: not fleet.views_of(name), GIVE_UP_SECONDS, 0.05):
        raise BenchError(f"{case.title}: it is still named, though it has recovered")
    return dict(zip(VIEWS, seconds, strict=True))


async def play(
    fleet: Fleet, name: str, case: Case, worker: Child, rounds: int
) -> tuple[list[str], bool]:
    for _ in range(3 if case.timed_on else 0):
        await fleet.ask(name, Case("", None), case.timed_on)
    if case.signals is not None:
        runs = [await stall_once(fleet, name, case, worker) for _ in range(rounds)]
        worst = [max(run[view] for run in runs) for view in VIEWS]
        return [case.title, *(f"{it:.1f} s" for it in worst)], max(worst) <= TARGET_SECONDS
    began, named = time.monotonic(), set()
    requests = asyncio.create_task(fleet.send(name, case))
    while not (await asyncio.wait([requests], timeout=0.05))[0]:
        named |= fleet.views_of(name)
    await requests
    title = f"{case.title} ({time.monotonic() - began:.0f} s)"
    return [title, *("NAMED" if view in named else "never" for view in VIEWS)], not named


@contextlib.asynccontextmanager
async def started(folder: Path) -> AsyncIterator[tuple[str, dict[str, Child]]]:
    port, *ports = free_ports(1 + len(CASES))
    workers, pools = {}, []
    with contextlib.ExitStack() as stack:
        for number, (case, own) in enumerate(zip(CASES, ports, strict=True)):
            name, profile = f"w{number}", folder / f"w{number}.yaml"
            times = {"step_ms": 50, "prefill_token_ms": case.prefill_token_ms}
            profile.write_text(yaml.safe_dump({"version": 1, **times}))
            flags = ["--emulate", str(profile), "--served-model-name", name, "--transport", "tcp"]
            command = [sys.executable, "-c", HANGING_WORKER, "worker", *flags, f"--port={own}"]
            workers[name] = Child(command, folder / f"{name}.log")
            stack.callback(workers[name].kill)
            pools.append({"name": name, "workers": [{"url": f"127.0.0.1:{own}", "name": name}]})
        for worker, own in zip(workers.values(), ports, strict=True):
            await worker.wait_ready(f"http://127.0.0.1:{own}/health")
        (file := folder / "fleet.yaml").write_text(yaml.safe_dump({"version": 1, "pools": pools}))
        url = f"http://127.0.0.1:{port}"
        async with pdrouter_at(url, "serve", f"--config={file}", "--processes=2"):
            yield url, workers


def status_text(url: str) -> str:
    args = build_parser("status").parse_args(["status", "--url", url])
    with contextlib.redirect_stdout(io.StringIO()) as text:
        args.run(args)
    return text.getvalue()


async def measure(folder: Path, rounds: int) -> list[tuple[list[str], bool]]:
    async with (
        started(folder) as (url, workers),
        httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http,
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=find_chromium()) as browser,
        asyncio.TaskGroup() as group,
    ):
        fleet, page = Fleet(http, Random(0)), await browser.new_page()
        await page.goto(f"{url}/dashboard")

        async def scrape() -> str:
            return (await http.get("/metrics")).text

        views: dict[str, tuple[Callable[[], Awaitable[str]], str]] = {
            "status": (lambda: asyncio.to_thread(status_text, url), r"worker (w\d) +stalled"),
            "dashboard": (page.locator("#problems").inner_text, r"(w\d) in w\d\s+stalled"),
            "metric": (scrape, r'pdrouter_worker_stalled\{.*worker="(w\d)".*\} 1'),
        }
        watchers = [group.create_task(fleet.watch(view, *views[view])) for view in VIEWS]
        cases = zip(workers.items(), CASES, strict=True)
        results = await asyncio.gather(*(play(fleet, n, it, w, rounds) for (n, w), it in cases))
        for watcher in watchers:
            watcher.cancel()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive_int, default=3, help="stalls of each kind")
    rounds = parser.parse_args().rounds
    if not find_chromium():
        parser.error("no chromium is on PATH")
    print(f"Machine: {describe_machine()}")
    with tempfile.TemporaryDirectory() as folder:
        results = asyncio.run(measure(Path(folder), rounds))
    print(f"Measured, on emulated workers. The longest time to be named, of {rounds} stalls each.")
    print(*table(("Worker", *VIEWS), [row for row, _ in results], text_columns=1), sep="\n")
    sys.exit(0 if all(passed for _, passed in results) else 1)


if __name__ == "__main__":
    main()
