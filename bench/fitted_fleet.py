"""Fits a profile to one built-in worker, then predicts two fleets of them on another workload.

Two workers run the real model, each on its own cores. The fit sees bursts of equal requests on
one worker. The fleets serve a closed loop of mixed lengths through the gateway, whole and split.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import uvloop

from bench.harness.command import progress, table
from bench.harness.processes import BenchError, describe_machine
from pdrouter import net
from pdrouter.config.settings import PoolSettings, Settings
from pdrouter.errors import UsageError
from pdrouter.hardware.files import load_profile
from pdrouter.hardware.profile import Profile
from pdrouter.host.cores import shares_of_this_machine
from pdrouter.local.gateway import LocalGateway
from pdrouter.local.supervisor import LocalWorker
from pdrouter.measure.client.endpoint import Endpoint, connect
from pdrouter.measure.client.loops import closed_loop
from pdrouter.measure.client.sender import Options
from pdrouter.routing.types import Mode, Role
from pdrouter.simulate.run import simulate
from pdrouter.simulate.setup import Machine, Setup
from pdrouter.worker.checkpoint import fetch
from pdrouter.worker.settings import DEFAULT_MODEL
from pdrouter.workloads.generators import generate
from pdrouter.workloads.request import Request, Timing

PDROUTER = (sys.executable, "-m", "pdrouter")
TARGET = 0.15
POLICY = "least-loaded"
CPU_PREFILL_BUDGET = 512
FLEETS = {Mode.WHOLE: (Role.BOTH, Role.BOTH), Mode.SPLIT: (Role.PREFILL, Role.DECODE)}
READY_SECONDS = 60.0
FIT_FLAGS = ("--input-tokens=384", "--output-tokens=24", "--concurrency=12")
MEAN_INPUT, MEAN_OUTPUT = 160, 40


async def fit_one(worker: LocalWorker, path: Path, repeats: int) -> dict:
    process = await asyncio.create_subprocess_exec(
        *(*PDROUTER, "bench", "fit", f"--url={worker.url}", f"--out={path}", "--json", *FIT_FLAGS),
        *(f"--repeats={repeats}", f"--prefill-budget={CPU_PREFILL_BUDGET}"),
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        output, _ = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        raise BenchError(f"the fit of {worker.name} exited with {process.returncode}.")
    return json.loads(output)


def tokens_per_s(timings: list[Timing]) -> float:
    if failed := [timing.error for timing in timings if timing.error]:
        raise BenchError(f"{len(failed)} requests failed, the first with {failed[0]}.")
    return sum(timing.output_tokens for timing in timings) / max(t.ended for t in timings)


def predict(profile: Profile, mode: Mode, requests: list[Request], concurrency: int) -> float:
    machines = [
        Machine(
            f"w{n}", profile, role, prefill_budget=CPU_PREFILL_BUDGET, samples_with_prefill=False
        )
        for n, role in enumerate(FLEETS[mode])
    ]
    return tokens_per_s(simulate(Setup(machines, POLICY, placement=mode), requests, concurrency))


async def serve(
    workers: list[LocalWorker], mode: Mode, requests: list[Request], concurrency: int
) -> float:
    pools = [
        PoolSettings(w.name, [w.url], role) for role, w in zip(FLEETS[mode], workers, strict=True)
    ]
    settings = Settings(pools=pools, placement=mode, policy=POLICY)
    gateway = LocalGateway(settings)
    try:
        await gateway.start(READY_SECONDS)
        async with connect(Endpoint(gateway.url, api_key=gateway.key)) as client:
            outcome = await closed_loop(client, requests, Options(label=mode), concurrency)
    finally:
        await gateway.stop()
    if any((t.prefill != t.decode) != (mode is Mode.SPLIT) for t in outcome.timings if not t.error):
        raise BenchError(f"not every request was served {mode}.")
    return tokens_per_s(outcome.timings)


async def measure(args: argparse.Namespace, scratch: Path) -> dict:
    flag = f"--emulate={args.emulate}" if args.emulate else f"--model={args.model}"
    places = zip(net.free_ports(2), shares_of_this_machine(2), strict=True)
    workers = [LocalWorker(f"w{n}", port, [flag], share) for n, (port, share) in enumerate(places)]
    requests = generate("chat", args.requests, input_tokens=MEAN_INPUT, output_tokens=MEAN_OUTPUT)
    async with AsyncExitStack() as stack:
        for worker in workers:
            stack.push_async_callback(worker.stop)
        await asyncio.gather(*(worker.start() for worker in workers))
        # The second fit is not used. It keeps the neighbouring cores busy, as they are in a fleet.
        fits = (fit_one(w, scratch / f"{w.name}.yaml", args.repeats) for w in workers)
        fitted, _ = await asyncio.gather(*fits)
        profile, fleets = load_profile(str(scratch / "w0.yaml")), []
        for mode in FLEETS:
            predicted = predict(profile, mode, requests, args.concurrency)
            progress(f"{mode}: {predicted:.1f} tokens/s predicted")
            real = await serve(workers, mode, requests, args.concurrency)
            figures = {"predicted": predicted, "real": real, "error": predicted / real - 1}
            fleets.append({"placement": mode, **figures})
    passed = all(abs(fleet["error"]) <= TARGET for fleet in fleets)
    return {"basis": fitted["basis"], "fit": fitted, "fleets": fleets, "passed": passed}


def render(report: dict) -> list[str]:
    profile = report["fit"]["profile"]
    rows = [("Two workers", "predicted tokens/s", f"{report['basis']} tokens/s", "error")]
    rows += [
        (f["placement"], f["predicted"], f["real"], f"{f['error']:+.1%}") for f in report["fleets"]
    ]
    return [
        f"Machine: {report['machine']}",
        "Fitted: " + ", ".join(f"{key} {profile[key]:g}" for key in profile if key.endswith("_ms")),
        *report["fit"]["warnings"],
        *table(rows),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--emulate", metavar="PROFILE", help="in place of the model, to try the script")
    add("--requests", type=int, default=48, help="for each fleet (default: %(default)s)")
    add("--concurrency", type=int, default=10, help="default: %(default)s")
    add("--repeats", type=int, default=3, help="of the fit's bursts (default: %(default)s)")
    add("--json", action="store_true")
    args = parser.parse_args()
    machine = describe_machine()
    try:
        if not args.emulate:
            fetch(args.model)
        with tempfile.TemporaryDirectory() as scratch:
            report = {"machine": machine, **uvloop.run(measure(args, Path(scratch)))}
    except (BenchError, UsageError) as error:
        sys.exit(f"error: {error}")
    print(json.dumps(report, indent=2) if args.json else "\n".join(render(report)))
    sys.exit(0 if report["passed"] else 1)


if __name__ == "__main__":
    main()
