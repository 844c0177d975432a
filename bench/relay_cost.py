"""What a router costs: pdrouter, plain and compiled, beside two Rust routers and no router.

    python -m bench.relay_cost [--only CASE] [--routers A,B] [--peer PATH] [--json]
    python -m bench.relay_cost --baseline DIR [--only CASE] [--rounds N]

Each case starts a fresh router on one core, in split placement. Mock vLLM servers and the clients
share this process and another core. The routers take turns, in an order that reverses each round,
and a figure is the median of its rounds. Prompts are all distinct, and both ends check every byte;
the exit status is 1 if any answer was not right.

pdrouter has its defaults, but no start-up probe of worker pairs and longer limits on silence.
`compiled` is its compiled wheel, which the run builds. vllm-router and SMG, which must be installed
beside it, are at their cheapest: round_robin, with no access log, retries or circuit breaker. A
ratio is to whichever of the two costs less CPU in that case. `vllm-router-default` has its default
flags, and so has every worker tokenize each prompt. That costs nothing for a token, so it runs
only in the prompt-1k, prompt-100k and latency cases.

The mocks write each event as vLLM does, with token ids if the router asks for them.

With `--baseline`, pdrouter is compared with another checkout of itself. In the `kv-events` cases
the prefill pool has `kv_events` and a publisher that stays silent, so each prompt is tokenized by a
worker and looked up.

`token_delay` runs from the upstream's write of a token to the client's read of it, and `token_gap`
from one read to the next. An `added_` figure is less that of the run with no router. Memory is the
growth of the router's resident set, which leaves out the kernel's socket buffers.

Like a router, this process pays for one read and one write a token, so it can fill its core about
as soon as a fast router does. The report says when it did; `cpu_us_per_token` is then the guide.
"""

import argparse
import gc
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import command, compiled, loads, routers
from bench.harness.command import Report
from bench.harness.loads import Figures
from bench.harness.pacer import LOCKSTEP
from bench.harness.processes import BenchError, allow_open_files, split_cores
from bench.harness.rig import rig_for
from bench.harness.routers import Launcher, Router
from pdrouter.cli.arguments import positive_float, positive_int

WARM_UP_REQUESTS = 200
SATURATED = 0.9
OPEN_FILES = 10_000
KV_EVENTS = {"kv_events": True, "runs_peers": False}
OURS = (Router.PDROUTER, Router.COMPILED)
DEFAULT_POLICY_CASES = ("prompt-1k", "prompt-100k", "latency")


@dataclass(frozen=True)
class Case:
    title: str
    load: Callable[..., Awaitable[Figures]]
    workers: int = 2  # Of each role.
    runs_bare: bool = False  # Whether it says anything with no router.
    kv_events: bool = False
    runs_peers: bool = True


def _streams(count: int) -> Case:
    title = f"{count:,} open paced streams; tokens alone, a few each"
    return Case(title, partial(loads.open_streams, streams=count))


def _requests(count: int, prompt_tokens: int, workers: int = 2) -> Case:
    title = f"one-token answers to {prompt_tokens:,}-token prompts; {workers} workers a role"
    return Case(title, partial(loads.requests, count=count, prompt_tokens=prompt_tokens), workers)


CASES = {
    "answers": Case(
        "64 paced answers of 500 tokens, from request to end",
        partial(loads.whole_answers, streams=64),
    ),
    "kinds": Case(
        "32 paced answers of 500 tokens, of each kind of stream in turn",
        partial(loads.kinds, streams=32),
        runs_peers=False,
    ),
    **{f"streams-{count}": _streams(count) for count in (64, 410, 1024, 4096)},
    "prompt-1k": _requests(3000, 1000),
    "prompt-10k": _requests(1500, 10_000),
    "prompt-100k": _requests(300, 100_000),
    "workers-20": _requests(3000, 1000, workers=20),
    "peak": Case(
        "256 answers of 500 tokens, each token sent when the last arrived, so none can merge",
        partial(loads.peak, pace_ms=LOCKSTEP),
        runs_bare=True,
    ),
    "flood": Case(
        "256 answers of 500 tokens, offered at up to 128,000 tokens/s; routers may merge them",
        partial(loads.peak, pace_ms=2),
        runs_bare=True,
    ),
    "latency": Case(
        "Poisson arrivals at half of vllm-router's peak, or at --load; a token every 10 ms",
        loads.latency,
        runs_bare=True,
    ),
}
CASES |= {
    f"{name}-kv-events": replace(CASES[name], title=f"{name}, with KV events", **KV_EVENTS)
    for name in ("answers", "prompt-1k")
}
TENFOLD = {
    "streams, 410 to 4,096": ("streams-410", "streams-4096", "cpu_us_per_token"),
    "prompt, 1,000 to 10,000": ("prompt-1k", "prompt-10k", "cpu_ns_per_prompt_token"),
    "prompt, 10,000 to 100,000": ("prompt-10k", "prompt-100k", "cpu_ns_per_prompt_token"),
    "workers, 4 to 40": ("prompt-1k", "workers-20", "cpu_us_per_request"),
}


async def measure(args: argparse.Namespace, launcher: Launcher) -> Report:
    allow_open_files(OPEN_FILES)
    if Router.COMPILED in args.routers:
        shutil.rmtree(launcher.logs / "compiled", ignore_errors=True)
        compiled.build(launcher.logs / "compiled")
    launcher = replace(launcher, core=split_cores(), baseline=args.baseline)
    launcher = replace(launcher, peer_flags=routers.PEER_CHEAPEST_FLAGS)
    names = set(args.only or CASES)
    if "latency" in names and args.load is None:
        if Router.PEER not in args.routers:
            raise BenchError("without vllm-router, the latency case needs --load.")
        names.add("peak")
    cases: dict[str, Report] = {}
    for name in filter(names.__contains__, CASES):
        case = CASES[name]
        if name == "latency":
            load = args.load or cases["peak"]["figures"][Router.PEER]["tokens_per_s"] / 2
            case = replace(case, load=partial(case.load, tokens_per_s=load))
        cases[name] = await _run_case(name, case, args, launcher)
    return {
        "basis": f"Measured on loopback against mock workers, at size {args.size:g}.",
        "cases": cases,
        "tenfold": _tenfold(cases),
        "passed": not any(case["failures"] for case in cases.values()),
    }


async def _run_case(name: str, case: Case, args: argparse.Namespace, launcher: Launcher) -> Report:
    runs = {Router.NONE: case.runs_bare, Router.PEER_DEFAULT: name in DEFAULT_POLICY_CASES}
    order = [router for router in args.routers if runs.get(router, True)]
    order = [router for router in order if case.runs_peers or not router.is_peer]
    rounds: dict[Router, list[Figures]] = {router: [] for router in order}
    failures: Counter[str] = Counter()
    for _ in range(args.rounds or (1 if args.only else 2)):
        for router in order:
            command.progress(f"{name}: {router}")
            gc.collect()
            gc.disable()  # A pause here would be timed as the router's.
            async with rig_for(launcher, router, case.workers, kv_events=case.kv_events) as rig:
                await rig.warm_up(loads.scaled(WARM_UP_REQUESTS, args.size))
                rounds[router].append(await case.load(rig, args.size))
                failures.update({f"{router} {kind}": n for kind, n in rig.tally.failures.items()})
        order.reverse()
    figures = {
        router: {key: median(run[key] for run in own) for key in own[0]}
        for router, own in rounds.items()
    }
    _subtract_bare(figures)
    return {
        "title": case.title,
        "figures": figures,
        "ratios": _ratios(figures),
        "notes": list(_limits(figures)) if name in ("peak", "flood") else [],
        "failures": dict(failures),
        "rounds": rounds,
    }


def _subtract_bare(figures: dict[Router, Figures]) -> None:
    times = {key: ms for key, ms in figures.get(Router.NONE, {}).items() if key.endswith("_ms")}
    for router in figures.keys() - {Router.NONE}:
        figures[router] |= {f"added_{key}": figures[router][key] - ms for key, ms in times.items()}


def _ratios(figures: dict[Router, Figures]) -> dict[str, Figures]:
    def cpu(router: Router) -> float:
        own = figures[router]
        return (
            own.get("cpu_us_per_request") or own.get("cpu_us_per_token") or own["router_core_share"]
        )

    cheapest = sorted(figures.keys() & {Router.PEER, Router.SMG}, key=cpu)[:1]
    return {
        f"{ours} / {other}": {
            key: value / figures[other][key]
            for key, value in figures[ours].items()
            if value > 0 < figures[other].get(key, 0)
        }
        for other in (*cheapest, Router.PEER_DEFAULT, Router.BASELINE)
        for ours in OURS
        if ours in figures and other in figures
    }


def _limits(figures: dict[Router, Figures]) -> Iterator[str]:
    for router, own in figures.items():
        if router is Router.NONE:
            continue
        if own["generator_core_share"] >= SATURATED:
            yield f"The generator's core was full, so {router} may be able to relay more."
        elif own["router_core_share"] < SATURATED:
            yield f"{router} did not get a full core, so it may be able to relay more."


def _tenfold(cases: dict[str, Report]) -> dict[str, dict[Router, float]]:
    return {
        f"{label}: {key}": {
            router: cases[large]["figures"][router][key] / figures[key]
            for router, figures in cases[small]["figures"].items()
            if router is not Router.PEER_DEFAULT
        }
        for label, (small, large, key) in TENFOLD.items()
        if small in cases and large in cases
    }


def render(report: Report) -> Iterator[str]:
    for name, case in report["cases"].items():
        figures = case["figures"]
        keys = dict.fromkeys(key for own in figures.values() for key in own)
        columns = figures | case["ratios"]
        rows = [[key, *(column.get(key) for column in columns.values())] for key in keys]
        yield f"\n{name}: {case['title']}"
        yield from command.table([["", *columns], *rows])
        yield from case["notes"]
        yield f"FAILED: {case['failures']}" if case["failures"] else "Every byte arrived."
    if tenfold := report["tenfold"]:
        yield "\nCost per unit at ten times the size, over that at the smaller size"
        rows = [[label, *growth.values()] for label, growth in tenfold.items()]
        yield from command.table([["", *next(iter(tenfold.values()))], *rows])


class _Baseline(argparse.Action):
    def __call__(self, parser: object, args: argparse.Namespace, value: str, _: object) -> None:
        if not (Path(value) / "pdrouter").is_dir():
            raise argparse.ArgumentError(self, f"{value} is no checkout of pdrouter")
        args.baseline, args.routers = Path(value).resolve(), [Router.BASELINE, Router.PDROUTER]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    routers.add_arguments(
        parser, [r for r in Router if r is not Router.BASELINE], routers.PEER_CHEAPEST_POLICY
    )
    add = parser.add_argument
    add("--only", action="append", choices=CASES, metavar="CASE", help=", ".join(CASES))
    add("--baseline", action=_Baseline, metavar="DIR", help="a checkout to compare with")
    add("--rounds", type=positive_int, help="default: 2, or 1 with --only")
    add("--size", type=positive_float, default=1.0, help="scales the length of every case")
    add("--load", type=positive_float, metavar="TOKENS_PER_S", help="for the latency case")
    command.run(parser, measure, render)


if __name__ == "__main__":
    main()
