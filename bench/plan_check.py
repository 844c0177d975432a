"""Plans a small fleet, and then has vs-sum measure the plan's layouts on emulated workers.

Both rest on the same profiles. So this checks the simulator and the planner against real gateways,
sockets and LoadGen, and says nothing of how well a profile fits its hardware.
"""

import argparse
import asyncio
import shlex
import subprocess
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import msgspec
import uvloop
import yaml

from bench.harness.command import table
from bench.harness.processes import BenchError, describe_machine, pdrouter_at
from pdrouter import net
from pdrouter.errors import UsageError
from pdrouter.files.write import write_whole
from pdrouter.measure.results.file import read_result
from pdrouter.measure.results.schema import VsSum
from pdrouter.measure.vs_sum.arms import TOGETHER
from pdrouter.planner.schema import Option, Report

PDROUTER = (sys.executable, "-m", "pdrouter")
TARGET = 0.10
HARDWARE = "--gpus h200=2,mi350x=2 --model llama-3.1-70b"
# Short answers let two cores pace every token. With a long tail of prompts, the few that are late
# even on an idle fleet would decide each p99 by luck.
LOAD = "--input-tokens 2000 --output-tokens 80 --length-ratio 0.5 --ttft-ms 2000 --tpot-ms 80"


async def start(option: Option, plan: Report, stack: AsyncExitStack) -> str:
    """Starts the layout's workers, and gives the plan's fleet file with them as its pools."""
    pools = []
    for pool in option.pools:
        urls = [f"http://127.0.0.1:{port}" for port in net.free_ports(pool.workers)]
        for url in urls:
            await stack.enter_async_context(pdrouter_at(url, "worker", f"--emulate={pool.profile}"))
        pools.append({"name": pool.name, "role": pool.role, "workers": urls})
    own = {"pools": pools, "placement": option.placement.value}
    return yaml.safe_dump(yaml.safe_load(plan.fleet_file) | own)


async def measure(layouts: dict[str, Option], plan: Report, flags: list[str], out: Path) -> None:
    async with AsyncExitStack() as stack:
        for name, option in layouts.items():
            write_whole(path := out / f"{name}.yaml", await start(option, plan, stack), False)
            flags = [*flags, "--arm", f"{name}/planned", str(path)]
        command = [*PDROUTER, "bench", "vs-sum", *flags, f"--out={out}"]
        await asyncio.to_thread(subprocess.run, command, stdout=sys.stderr)


def check(args: argparse.Namespace, out: Path) -> bool:
    load = shlex.split(args.load)
    command = [*PDROUTER, "plan", *shlex.split(args.hardware), *load, f"--out={out}"]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise BenchError("the planner failed.")
    plan = msgspec.json.decode((out / "plan.json").read_bytes(), type=Report)
    layouts = {TOGETHER: plan.best} | {each.pools[0].kind: each for each in plan.alone}
    first = f"--rate={plan.best.requests_per_s}"  # A run at too high a rate soon ends.
    uvloop.run(measure(layouts, plan, [*load, first, *shlex.split(args.method)], out))
    result = read_result(out)
    assert isinstance(result, VsSum)
    rows: list[tuple[object, ...]] = [("Layout", "planned tokens/s", "emulated tokens/s", "error")]
    errors = []
    for option, arm in zip(layouts.values(), result.arms, strict=True):
        errors.append(option.tokens_per_s / arm.mean - 1 if arm.mean else float("inf"))
        name = f"{option.layout}, {option.placement}"
        rows.append((name, option.tokens_per_s, arm.mean, f"{errors[-1]:+.1%}"))
    print(f"Machine: {describe_machine()}", *result.warnings, *table(rows), sep="\n")
    return all(abs(error) <= TARGET for error in errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--hardware", default=HARDWARE, metavar="FLAGS", help="for plan (default: %(default)s)")
    add("--load", default=LOAD, metavar="FLAGS", help="for both (default: %(default)s)")
    add(
        "--method", default="--repeats 1", metavar="FLAGS", help="for vs-sum (default: %(default)s)"
    )
    add("--out", type=Path, metavar="DIR", help="keep the plan and the result there")
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            passed = check(args, args.out or Path(scratch))
    except (BenchError, UsageError) as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
