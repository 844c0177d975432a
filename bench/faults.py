"""Streams answers through each router while its workers are killed, frozen, restarted and cut off.

    python -m bench.faults [--requests N] [--faults N] [--kinds KIND ...] [--peer PATH] [--json]

Each router gets a fresh fleet of emulated workers, the same requests at the same times, the same
faults and the same client time limit. Clients never retry. The routers have their default settings.
A fault strikes a worker that holds live requests, and waits while it would leave a role with none
alive, so its victim and its exact time depend on the router. Cuts are made between the router and a
worker; the KV links between workers stay up.

The streams are an equal mix of six kinds. One is right if the official client reads it as it reads
an undisturbed worker's: the same reasoning, text, calls, finish reason and usage, validly framed.
They come from five tenants, and half of the chat streams ask for no usage.

The exit status is 1 unless all of pdrouter's are right, its access log and /admin/usage have the
undisturbed tokens, its counts and leases end at zero, and at least five faults in six struck live
requests.
"""

import argparse
import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from bench.harness import bills, command, gauges, routers
from bench.harness.command import Report, percentile
from bench.harness.fleet import MODEL, STEP_MS, Fleet, Kind, emulated_fleet, schedule
from bench.harness.processes import BenchError, allow_open_files, pdrouter_at
from bench.harness.questions import (
    DISTINCT,
    KINDS,
    TENANTS,
    Judgement,
    Question,
    Verdict,
    ask,
    judge,
    questions,
)
from bench.harness.routers import Launcher, Router
from pdrouter.cli.arguments import positive_float, positive_int
from pdrouter.net import free_port
from pdrouter.routing.types import Role

ADMIN_KEY = "admin"
REST_SECONDS = 40  # Longer than a lease.
EXAMPLES = 5  # Kept of each kind of failure.
OPEN_FILES = 16_384
MOST_LAG_SECONDS = 0.25


@dataclass(frozen=True)
class Result:
    question: Question
    sent_at: float
    seconds: float
    reply: bytes | Judgement


async def measure(args: argparse.Namespace, launcher: Launcher) -> Report:
    if Router.NONE in args.routers:
        raise BenchError("the fault run needs a router. Leave `none` out of --routers.")
    allow_open_files(OPEN_FILES)
    asked = questions(args.seed, args.requests, args.kinds)
    calm = await _undisturbed(asked[:DISTINCT], args.client_seconds)
    runs = {router: await _run(router, asked, calm, args, launcher) for router in args.routers}
    probes = "their default health checks"
    if args.probe_seconds:
        probes = f"a health check every {args.probe_seconds} s"
    return {
        "basis": (
            f"Emulated: {args.prefill} prefill and {args.decode} decode workers at {STEP_MS} ms a "
            f"step; {args.requests:,} requests at {args.rate:g} a second; {args.faults} faults; "
            f"seed {args.seed}. Kinds: {', '.join(args.kinds)}. "
            f"Clients wait {args.client_seconds:g} s. Routers have {probes}."
        ),
        "routers": runs,
        "passed": Router.PDROUTER not in runs or passes(runs[Router.PDROUTER], args.faults),
    }


def passes(run: Report, faults: int) -> bool:
    return (
        run["verdicts"].keys() == {Verdict.RIGHT}
        and bills.is_right(run["bills"])
        and not any(run["counts_at_rest"].values())
        and 6 * sum(strike["live_requests"] > 0 for strike in run["strikes"]) >= 5 * faults
    )


async def _undisturbed(asked: list[Question], seconds: float) -> list[bytes]:
    """From one worker, with no router."""
    port, streams = free_port(), []
    worker = "worker", "--emulate=instant", f"--served-model-name={MODEL}"
    async with pdrouter_at(routers.url_of(port, ""), *worker):
        for question in asked:
            if not isinstance(
                reply := await ask(port, replace(question, asks_usage=True), seconds), bytes
            ):
                raise BenchError(f"an undisturbed worker failed {question.name}: {reply}")
            streams.append(reply)
    return streams


async def _run(
    router: Router,
    asked: list[Question],
    calm: list[bytes],
    args: argparse.Namespace,
    launcher: Launcher,
) -> Report:
    command.progress(f"{router}: about {args.requests / args.rate:.0f} s of requests")
    flags = _flags(router, args.probe_seconds, launcher)
    async with (
        emulated_fleet(launcher.logs / router, args.prefill, args.decode) as fleet,
        launcher.start(router, fleet.ports(Role.PREFILL), fleet.ports(Role.DECODE), *flags) as up,
    ):
        child, port = up
        results = await _drive(fleet, port, asked, args)
        late = [result.sent_at - number / args.rate for number, result in enumerate(results)]
        child.check_alive()
        ended = time.monotonic()
        workers = [member.port for member in fleet.members]
        counts = await gauges.counts_at_rest(router, port, workers, REST_SECONDS)
        run = {"counts_at_rest": counts, "seconds_to_rest": time.monotonic() - ended}
        run["send_lag_p99_seconds"] = percentile(late, 0.99)
        if router is Router.PDROUTER:
            continued = (await gauges.scrape(port))["pdrouter_streams_continued_total"]
            run["streams_continued"] = int(continued)
            answers = (
                (it.question, it.reply, calm[number % DISTINCT])
                for number, it in enumerate(results)
                if isinstance(it.reply, bytes)
            )
            run["bills"] = bills.compare(answers, await gauges.usage(port, ADMIN_KEY), child.log)
    return {**run, **_summarize(results, calm), "strikes": list(map(asdict, fleet.strikes))}


def _flags(router: Router, probe_seconds: int | None, launcher: Launcher) -> list[str]:
    if router.is_peer:
        return ["--health-check-interval-secs", str(probe_seconds)] if probe_seconds else []
    limits = {"probe_interval_seconds": probe_seconds} if probe_seconds else {}
    tenants = [{"name": name, "keys": [name]} for name in TENANTS]
    config = launcher.config_flags("fleet", limits=limits, tenants=tenants, admin_key=ADMIN_KEY)
    return [*config, "--access-log", "--log-format=json"]


async def _drive(
    fleet: Fleet, port: int, asked: list[Question], args: argparse.Namespace
) -> list[Result]:
    span = args.requests / args.rate
    start, results = time.monotonic(), []

    async def send(question: Question) -> None:
        sent = time.monotonic()
        reply = await ask(port, question, args.client_seconds)
        results.append(Result(question, sent - start, time.monotonic() - sent, reply))

    async with asyncio.TaskGroup() as tasks:
        for fault in schedule(args.seed, args.faults, span):
            tasks.create_task(fleet.inflict(fault, start, start + span))
        for number, question in enumerate(asked):
            await asyncio.sleep(start + number / args.rate - time.monotonic())
            tasks.create_task(send(question))
    return sorted(results, key=lambda result: result.sent_at)


def _summarize(results: list[Result], calm: list[bytes]) -> Report:
    """`results` are in the order of their questions."""
    verdicts: Counter[Verdict] = Counter()
    right: Counter[str] = Counter()
    examples, times = [], []
    for number, result in enumerate(results):
        question, reply = result.question, result.reply
        if isinstance(reply, bytes):
            reply = judge(question.api, reply, calm[number % DISTINCT], question.asks_usage)
        verdict, detail = reply
        verdicts[verdict] += 1
        right[question.kind] += verdict is Verdict.RIGHT
        if verdict is Verdict.RIGHT:
            times.append(result.seconds)
        elif verdicts[verdict] <= EXAMPLES:
            when = f"{question.name} ({question.kind}) at {result.sent_at:.1f} s"
            examples.append(f"{when}, {verdict}: {detail}")
    shares = {"p50": 0.5, "p99": 0.99, "max": 1.0} if times else {}
    seconds = {name: percentile(times, share) for name, share in shares.items()}
    return {
        "verdicts": dict(verdicts),
        "right_by_kind": dict(right),
        "right_answer_seconds": seconds,
        "examples": examples,
    }


def render(report: Report) -> Iterator[str]:
    runs = report["routers"]
    columns = [_figures(run) for run in runs.values()]
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(column.get(label) for column in columns)] for label in labels]
    yield from command.table([["", *runs], *rows])
    for router, run in runs.items():
        yield from (f"{router}: {example}" for example in run["examples"])
        if (lag := run["send_lag_p99_seconds"]) > MOST_LAG_SECONDS:
            yield f"{router}: the machine was overloaded (sends {lag:.1f} s late). Lower --rate."
    if Router.PDROUTER in runs:
        yield from bills.render(runs[Router.PDROUTER]["bills"], EXAMPLES)
        yield "pdrouter passed." if report["passed"] else "pdrouter FAILED."


def _figures(run: Report) -> dict[str, object]:
    strikes = run["strikes"]
    return {
        **{f"answers: {verdict}": run["verdicts"].get(verdict, 0) for verdict in Verdict},
        **{f"right: {kind}": count for kind, count in run["right_by_kind"].items()},
        **{f"seconds for a right answer, {k}": v for k, v in run["right_answer_seconds"].items()},
        **{f"faults: {kind}": sum(strike["kind"] == kind for strike in strikes) for kind in Kind},
        "faults that struck live requests": sum(s["live_requests"] > 0 for s in strikes),
        "live requests struck": sum(strike["live_requests"] for strike in strikes),
        "streams continued": run.get("streams_continued"),
        "seconds waited for the counts below": run["seconds_to_rest"],
        **run["counts_at_rest"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    routers.add_arguments(parser, [Router.PDROUTER, Router.PEER], routers.PEER_DEFAULT_POLICY)
    for flag, kind, default, text in (
        ("--requests", positive_int, 10_000, "streamed requests"),
        ("--rate", positive_float, 60.0, "requests a second"),
        ("--faults", positive_int, 60, "faults, spread over the run"),
        ("--seed", int, 1, "of the requests and the faults"),
        ("--prefill", positive_int, 3, "prefill workers"),
        ("--decode", positive_int, 4, "decode workers"),
        ("--client-seconds", positive_float, 60.0, "a client's limit for a whole answer"),
        ("--probe-seconds", positive_int, None, "one health-check interval for both routers"),
    ):
        parser.add_argument(flag, type=kind, default=default, help=f"{text} (default: {default})")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="of stream to mix")
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
