"""Rotates keys under load, and measures what a thousand tenants cost a request.

    python -m bench.tenants.keys [--only rotation|cost] [--tenants N] [--rounds N] [--json]

Rotation: two processes serve streams from emulated workers. Each round adds a key to a tenant,
moves its clients to it, and takes the old one away while streams that began with it still run.

Cost: two gateways on one core take turns before mock workers. One has a single `api_keys` entry.
The other has the tenants, each with a weight, a list of models, limits and a cache salt, and each
request comes from the next of them. In the `queued` case most requests wait for a worker.

The exit status is 1 if a request failed, an old key was served, or the tenants cost 10% more.
"""

import argparse
import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing
from itertools import count, cycle, islice
from statistics import median

import httpx

from bench.harness import command, routers
from bench.harness.calls import Call
from bench.harness.command import Report
from bench.harness.fleet import MODEL, emulated_fleet
from bench.harness.processes import BenchError, allow_open_files, split_cores
from bench.harness.questions import Question, ask
from bench.harness.reading import read
from bench.harness.rig import PROMPT_TOKENS, Rig
from bench.harness.routers import Launcher, Router, url_of
from pdrouter.cli.arguments import positive_int
from pdrouter.engines.base import Api
from pdrouter.routing.types import Role
from pdrouter.worker.emulated.language import expected_answer

ADMIN_KEY = "admin"
RATE = 20
ANSWER_TOKENS = 150
STEP_SECONDS = 0.5
TRIES_OF_AN_OLD_KEY = 10  # On new connections, so that they reach both processes.
MOST_RISE = 0.1
# Requests at once, and a worker's `max_inflight`.
CASES = {"free": (32, 16_384), "queued": (256, 8)}


def _tenants(number: int) -> list[dict[str, object]]:
    limits = {"requests_per_minute": 10**6, "tokens_per_minute": 10**9, "concurrency": 1000}
    common = {"models": [MODEL, "mock*"], "limits": limits}
    return [
        {"name": f"team-{at}", "keys": [f"key-{at}"], "weight": 1 + at % 4, **common}
        for at in range(number)
    ]


async def measure(args: argparse.Namespace, launcher: Launcher) -> Report:
    allow_open_files(4096)
    report: Report = {"basis": f"{args.tenants:,} tenants.", "passed": True}
    if args.only != "cost":
        run = report["rotation"] = await _rotate(args, launcher)
        report["passed"] = not (run["failed"] or run["old keys served"])
    if args.only != "rotation":
        launcher = Launcher(launcher.logs, core=split_cores())
        cost = report["cost"] = {case: await _cost(args, launcher, case) for case in CASES}
        report["passed"] &= all(it["ratio"] < 1 + MOST_RISE for it in cost.values())
    return report


async def _rotate(args: argparse.Namespace, launcher: Launcher) -> Report:
    tenants, key = _tenants(args.tenants), "key-0"
    ends: list[tuple[bool, bool]] = []  # Whether each was right, and outlived its key.
    revoked, served, reloads = set(), 0, []

    def write(*keys: str) -> list[str]:
        tenants[0]["keys"] = keys
        return launcher.config_flags("rotation", tenants=tenants, admin_key=ADMIN_KEY)

    async def stream(number: int, own: str) -> None:
        prompt = f"Request {number}"
        fields = {"prompt": prompt, "max_tokens": ANSWER_TOKENS}
        reply = await ask(port, Question(f"q{number}", "", Api.COMPLETIONS, fields, own), 120)
        text = read(Api.COMPLETIONS, reply).text if isinstance(reply, bytes) else None
        ends.append((text == expected_answer(prompt, ANSWER_TOKENS), own in revoked))

    async def send() -> None:
        for number in count():
            tasks.create_task(stream(number, key))
            await asyncio.sleep(1 / RATE)

    async def reload(*keys: str) -> None:
        await asyncio.sleep(STEP_SECONDS)
        write(*keys)
        start = time.monotonic()
        (await http.post("/admin/reload", headers={"x-api-key": ADMIN_KEY})).raise_for_status()
        reloads.append(time.monotonic() - start)

    async with AsyncExitStack() as stack:
        fleet = await stack.enter_async_context(emulated_fleet(launcher.logs / "rotation", 1, 1))
        workers = fleet.ports(Role.PREFILL), fleet.ports(Role.DECODE)
        started = launcher.start(Router.PDROUTER, *workers, *write(key), "--processes=2")
        _, port = await stack.enter_async_context(started)
        client = httpx.AsyncClient(base_url=url_of(port), trust_env=False, verify=False, timeout=60)
        http = await stack.enter_async_context(client)
        async with asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(send())
            for number in range(args.rotations):
                old, new = key, f"rotated-{number}"
                await reload(old, new)
                key = new
                await reload(new)
                revoked.add(old)
                for _ in range(TRIES_OF_AN_OLD_KEY):
                    headers = {"x-api-key": old, "connection": "close"}
                    reply = await http.post(Api.COMPLETIONS, json={"prompt": "a"}, headers=headers)
                    served += reply.status_code != 401
            sending.cancel()
    return {
        "rotations": args.rotations,
        "streams": len(ends),
        "failed": sum(not is_right for is_right, _ in ends),
        "outlived their key": sum(outlived for _, outlived in ends),
        "old keys tried": args.rotations * TRIES_OF_AN_OLD_KEY,
        "old keys served": served,
        "seconds for a reload": median(reloads),
    }


async def _cost(args: argparse.Namespace, launcher: Launcher, case: str) -> Report:
    at_once, max_inflight = CASES[case]
    arms: dict[str, dict[str, object]] = {
        "one key": {"api_keys": ["key-0"]},
        "tenants": {"tenants": _tenants(args.tenants)},
    }
    keys = {"one key": cycle([0]), "tenants": cycle(range(args.tenants))}
    costs: dict[str, list[float]] = {arm: [] for arm in arms}

    def calls(arm: str, number: int) -> Iterator[Call]:
        for at in islice(keys[arm], number):
            call = rig.calls.new(PROMPT_TOKENS, 1)
            call.headers = b"authorization: Bearer key-%d\r\n" % at
            yield call

    async with AsyncExitStack() as stack:
        rig = stack.enter_context(closing(Rig()))
        workers = [[await rig.add_worker() for _ in range(2)] for _ in range(2)]
        common = "--pair-probe=off", "--placement=split", f"--max-inflight={max_inflight}"
        gateways = {
            arm: await stack.enter_async_context(
                launcher.start(
                    Router.PDROUTER, *workers, *launcher.config_flags("cost", **fleet), *common
                )
            )
            for arm, fleet in arms.items()
        }
        for turn in range(1 + args.rounds):  # The first warms them up.
            for arm in sorted(arms, reverse=bool(turn % 2)):
                rig.router, port = gateways[arm]
                rig.call_on(port)
                start = rig.usage()
                await rig.ask_all(calls(arm, args.requests), at_once)
                costs[arm].append(1e6 * (rig.usage() - start).router_cpu / args.requests)
    if rig.tally.failures:
        raise BenchError(f"requests failed: {rig.tally.failures}")
    one, many = (cost[1:] for cost in costs.values())
    ratios = [after / before for before, after in zip(one, many, strict=True)]
    return {"one key": median(one), "tenants": median(many), "ratio": median(ratios)}


def render(report: Report) -> Iterator[str]:
    if rotation := report.get("rotation"):
        yield from command.table([["Rotation", ""], *map(list, rotation.items())])
    if cost := report.get("cost"):
        rows = [[case, *figures.values()] for case, figures in cost.items()]
        yield from command.table([["CPU µs a request", "one key", "tenants", "ratio"], *rows])
    yield "It passed." if report["passed"] else "It FAILED."


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    routers.add_output_arguments(parser)
    parser.add_argument("--only", choices=("rotation", "cost"))
    for flag, default, text in (
        ("--tenants", 1000, "in the fleet file"),
        ("--rotations", 5, "of one tenant's key"),
        ("--rounds", 10, "of each gateway, in each case"),
        ("--requests", 1000, "in a round"),
    ):
        parser.add_argument(flag, type=positive_int, default=default, help=f"{text} ({default})")
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
