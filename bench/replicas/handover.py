"""Kills, freezes and cuts off the leader of three replicas, again and again, under load.

    python -m bench.replicas.handover [--times N] [--rate R] [--processes N] [--json]

Clients never retry, and call a replica at random among those that are alive. Every answer is
checked word for word. Three requests in four ask for one token, and the pause is the longest that
one of those takes.
A cut makes the leader's links go silent; it still reaches its clients and the workers.

The exit status is 1 unless every request on the other replicas is right, none paused for 2 s, a
replica that was cut off served on, and every count and lease ends at zero.
"""

import argparse
import asyncio
import json
import math
import signal
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import count
from random import Random

import httpx
import psutil

from bench.harness import command, gauges
from bench.harness.command import Report, percentile
from bench.harness.fleet import STEP_MS, emulated_fleet
from bench.harness.questions import DETAIL_CHARS, Judgement, Question, Verdict, ask
from bench.harness.routers import Launcher, Router, url_of
from bench.replicas.group import Group, Replica, group_of, parser_for
from pdrouter.cli.arguments import positive_float, positive_int
from pdrouter.engines.base import Api
from pdrouter.measure.client.synthetic_prompts import spell
from pdrouter.worker.emulated.language import expected_answer

REPLICAS = 3
WORKERS_A_ROLE = 2
LONGEST_PAUSE_SECONDS = 2.0
FAULT_SECONDS = 2.5  # So that a pause which lasts as long as its fault is too long.
CALM_SECONDS = 1.0  # Before each fault, for the leader's streams to begin.
CLIENT_SECONDS = 60.0
REST_SECONDS = 40  # Longer than a lease.
EXAMPLES = 10


class Kind(StrEnum):
    KILLED = "killed"
    FROZEN = "frozen"
    CUT_OFF = "cut off"


@dataclass
class Strike:
    kind: Kind
    victim: Replica
    began: float
    ended: float = math.inf


@dataclass(frozen=True)
class Result:
    replica: Replica
    question: Question
    judgement: Judgement
    sent: float
    ended: float


def question_for(number: int, chance: Random) -> Question:
    messages = [{"role": "user", "content": spell(chance.randbytes(chance.randint(20, 300)))}]
    tokens = 1 if number % 4 else chance.randint(8, 64)
    fields = {"messages": messages, "max_tokens": tokens, "temperature": 0}
    return Question(f"q{number}", "text", Api.CHAT, fields)


def judge(question: Question, stream: bytes) -> Judgement:
    *lines, last = [line[5:] for line in stream.splitlines() if line.startswith(b"data:")] or [b""]
    if last.strip() != b"[DONE]" or b'"error"' in stream:
        return Judgement(Verdict.CUT_SHORT, repr(stream[-DETAIL_CHARS:]))
    choices = (choice for line in lines for choice in json.loads(line)["choices"])
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    if text != expected_answer(question.fields["messages"], question.fields["max_tokens"]):
        return Judgement(Verdict.WRONG_TEXT, repr(text[:DETAIL_CHARS]))
    return Judgement(Verdict.RIGHT)


class Run:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.strikes: list[Strike] = []
        self.results: list[Result] = []
        self._stopped: Replica | None = None

    async def load(self, rate: float, seed: int, tasks: asyncio.TaskGroup) -> None:
        chance, start = Random(seed), time.monotonic()
        for number in count():
            await asyncio.sleep(start + number / rate - time.monotonic())
            alive = [replica for replica in self.group.replicas if replica is not self._stopped]
            tasks.create_task(self._send(chance.choice(alive), question_for(number, chance)))

    async def _send(self, replica: Replica, question: Question) -> None:
        sent = time.monotonic()
        answer = await ask(replica.port, question, CLIENT_SECONDS)
        judgement = judge(question, answer) if isinstance(answer, bytes) else answer
        self.results.append(Result(replica, question, judgement, sent, time.monotonic()))

    async def strike(self, kind: Kind) -> None:
        victim = await self.group.leader()
        await asyncio.sleep(CALM_SECONDS)
        parent = psutil.Process(victim.child.process.pid)
        processes, links = [parent, *parent.children()], self.group.links_of(victim)
        self.strikes.append(strike := Strike(kind, victim, time.monotonic()))
        if kind is Kind.CUT_OFF:
            for link in links:
                link.swallow()
        else:
            self._stopped = victim
            for process in processes:
                process.send_signal(signal.SIGKILL if kind is Kind.KILLED else signal.SIGSTOP)
        await asyncio.sleep(FAULT_SECONDS)
        await self.group.leader(without=victim)
        match kind:
            case Kind.KILLED:
                victim.close()
                await victim.start()
            case Kind.FROZEN:
                for process in processes:
                    process.resume()
            case Kind.CUT_OFF:
                for link in links:
                    await link.mend()
        self._stopped = None
        strike.ended = time.monotonic()

    def was_struck(self, result: Result) -> bool:
        """Whether its own replica suffered a fault while it ran."""
        own = (strike for strike in self.strikes if strike.victim is result.replica)
        return any(result.sent < strike.ended and strike.began < result.ended for strike in own)

    def strike_before(self, result: Result) -> int:
        """The number of the last that began before it ended. The first, if none had."""
        return max(0, sum(strike.began < result.ended for strike in self.strikes) - 1)


async def measure(args: argparse.Namespace, launcher: Launcher) -> Report:
    kinds = list(Kind) * args.times
    Random(args.seed).shuffle(kinds)
    async with emulated_fleet(launcher.logs, WORKERS_A_ROLE, WORKERS_A_ROLE) as fleet:
        flags = [f"--{member.role}={url_of(member.port)}" for member in fleet.members]
        flags += [f"--processes={args.processes}", "--placement=split"]
        async with group_of(REPLICAS, launcher.logs, flags, cuttable=True) as group:
            run = Run(group)
            async with asyncio.TaskGroup() as tasks:
                load = tasks.create_task(run.load(args.rate, args.seed, tasks))
                for number, kind in enumerate(kinds, 1):
                    command.progress(f"{number} of {len(kinds)}: the leader is {kind}")
                    await run.strike(kind)
                await group.leader()
                load.cancel()
            ended = time.monotonic()
            counts = await _counts_at_rest(group, [member.port for member in fleet.members])
            seconds_to_rest = time.monotonic() - ended
    by_kind = {kind: _figures(run, kind) for kind in Kind}
    wrong = [result for result in run.results if result.judgement.verdict is not Verdict.RIGHT]
    return {
        "basis": (
            f"Emulated: {REPLICAS} replicas with --processes {args.processes}; {WORKERS_A_ROLE} "
            f"prefill and {WORKERS_A_ROLE} decode workers at {STEP_MS} ms a step; {args.rate:g} "
            f"requests a second, all split; seed {args.seed}."
        ),
        "faults": by_kind,
        "counts_at_rest": counts,
        "seconds_to_rest": seconds_to_rest,
        "examples": [
            f"{result.question.name}, around fault {number + 1}: {' '.join(result.judgement)}"
            for result in wrong
            for number in [run.strike_before(result)]
            if not run.was_struck(result) or run.strikes[number].kind is not Kind.KILLED
        ][:EXAMPLES],
        "passed": (
            not any(figures["failed on other replicas"] for figures in by_kind.values())
            and all(it["longest pause, s"] < LONGEST_PAUSE_SECONDS for it in by_kind.values())
            and not by_kind[Kind.CUT_OFF]["failed on the struck replica"]
            and not any(counts.values())
        ),
    }


async def _counts_at_rest(group: Group, workers: list[int]) -> dict[str, float]:
    """Each replica's own, the workers', and those of the leader's dispatcher."""
    counts: dict[str, float] = {}
    for replica in group.replicas:
        own = await gauges.counts_at_rest(Router.PDROUTER, replica.port, workers, REST_SECONDS)
        counts = {name: max(value, counts.get(name, 0)) for name, value in own.items()}
    async with httpx.AsyncClient(trust_env=False) as http:
        fleet = (await http.get(url_of((await group.leader()).port, "/admin/workers"))).json()
    for name in ("inflight", "kv_handles"):
        counts[f"the dispatcher's {name}"] = sum(worker[name] for worker in fleet["workers"])
    return counts | {"the dispatcher's queue": fleet["queued"]}


def _figures(run: Run, kind: Kind) -> dict[str, float]:
    pauses = {number: 0.0 for number, strike in enumerate(run.strikes) if strike.kind is kind}
    tally: Counter[tuple[bool, bool]] = Counter()
    for result in run.results:
        if (number := run.strike_before(result)) in pauses:
            struck = run.was_struck(result)
            tally[struck, result.judgement.verdict is Verdict.RIGHT] += 1
            if result.question.fields["max_tokens"] == 1 and not struck:
                pauses[number] = max(pauses[number], result.ended - result.sent)
    return {
        "times": len(pauses),
        "right on other replicas": tally[False, True],
        "failed on other replicas": tally[False, False],
        "median pause, s": percentile(list(pauses.values()), 0.5),
        "longest pause, s": max(pauses.values()),
        "right on the struck replica": tally[True, True],
        "failed on the struck replica": tally[True, False],
    }


def render(report: Report) -> Iterator[str]:
    faults = report["faults"]
    rows = [[label, *(faults[kind][label] for kind in Kind)] for label in faults[Kind.KILLED]]
    yield from command.table([["The leader is", *Kind], *rows])
    counts = report["counts_at_rest"].items()
    yield from command.table([[f"After {report['seconds_to_rest']:.0f} s of rest", ""], *counts])
    yield from report["examples"]
    yield "Passed." if report["passed"] else "FAILED."


def main() -> None:
    parser = parser_for(__doc__)
    for flag, kind, default, text in (
        ("--times", positive_int, 10, "of each fault"),
        ("--rate", positive_float, 30.0, "requests a second"),
        ("--processes", positive_int, 1, "in each replica"),
        ("--seed", int, 1, "of the requests, and the faults' order"),
    ):
        parser.add_argument(flag, type=kind, default=default, help=f"{text} (default: {default})")
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
