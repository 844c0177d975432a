"""What every benchmark's `main` does: find the peer, run on uvloop, print and exit."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import uvloop

from bench.harness.processes import BenchError, describe_machine
from bench.harness.routers import Launcher, Router, smg_beside
from pdrouter.output import columns
from pdrouter.workloads import percentiles

Report = dict[str, Any]  # Its "passed" decides the exit status.


def run(
    parser: argparse.ArgumentParser,
    measure: Callable[[argparse.Namespace, Launcher], Coroutine[None, None, Report]],
    render: Callable[[Report], Iterable[str]],
) -> NoReturn:
    args = parser.parse_args()
    peer = shutil.which(args.peer)
    if peer is None and any(router.is_peer for router in args.routers):
        parser.error(f"cannot run {args.peer}. Pass --peer PATH, or leave it out of --routers.")
    if Router.SMG in args.routers and not smg_beside(peer).exists():
        parser.error(f"there is no smg beside {peer}. Install it, or leave it out of --routers.")
    machine = describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        logs = args.logs or Path(scratch)
        logs.mkdir(parents=True, exist_ok=True)
        launcher = Launcher(logs, peer, args.peer_policy)
        try:
            report = {"machine": machine, **uvloop.run(measure(args, launcher))}
        except BenchError as error:
            sys.exit(f"error: {error}")
        except KeyboardInterrupt:
            sys.exit(130)
    if Router.PEER in args.routers:
        report["basis"] += f" vllm-router's policy is {args.peer_policy}."
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(f"Machine: {machine}", report["basis"], *render(report), sep="\n")
    sys.exit(0 if report["passed"] else 1)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """The first row has the titles. The first column is set to the left, and the others right."""
    titles, *cells = ([_cell(value) for value in row] for row in rows)
    return columns.table(titles, cells, text_columns=1)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else str(value)


def percentile(values: Sequence[float], share: float) -> float:
    if not values:
        raise BenchError("nothing was timed. Give the run more time or load.")
    return percentiles.percentile(sorted(values), share)
