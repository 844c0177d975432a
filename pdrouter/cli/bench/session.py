"""What `run`, `sweep` and `vs-sum` share: an event loop, a journal, and an orderly end."""

import argparse
import asyncio
import contextlib
import gc
import hashlib
import logging
import signal
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec
import uvloop

from pdrouter.cli.arguments import bounded
from pdrouter.cli.bench import report
from pdrouter.cli.workload_flags import Workload
from pdrouter.measure.reports.folder import ResultFolder
from pdrouter.measure.scenarios.journal import OLD_COUNTING, Journal, is_old

seconds = bounded(float, 0, 1e6, above=True)
connections = bounded(int, 1, 60_000)  # One address has about as many ports.
count = bounded(int, 0, 10_000)

# A command can be resumed with other values of these.
INCIDENTAL = frozenset(
    {
        "run",
        "run_bench",
        "out",
        "overwrite",
        "json",
        "restart",
        "api_key",
        "command_timeout",
        "timeout",
    }
)

log = logging.getLogger(__name__)


class Session(NamedTuple):
    runner: asyncio.Runner
    journal: Journal
    logs: Path  # For LoadGen's.
    out: ResultFolder | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--warm-up", type=count, default=0, metavar="N", help="untimed requests to send first")
    add("--restart", action="store_true", help="discard what an interrupted command left in --out")


@contextlib.contextmanager
def opened(args: argparse.Namespace, workload: Workload, *inputs: object) -> Iterator[Session]:
    """`inputs` are whatever else must be the same for a command to be resumed."""
    with contextlib.ExitStack() as stack:
        folder, journal = args.out, Journal()
        if folder is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        else:
            journal = Journal(folder / _journal_name(args, workload, inputs), args.restart)
            journal.check_same("pdrouter", {"version": version("pdrouter")})
            for old in filter(is_old, sorted(folder.glob("progress-*.jsonl"))):
                journal.notes.append(f"{old.name} was not resumed: {OLD_COUNTING}.")
                log.warning("%s", journal.notes[-1])
        out = report.folder_from(args, journal)
        stack.enter_context(_signals_as_interrupts())
        runner = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        gc.freeze()  # A collection that walked the workload would delay every timestamp.
        stack.callback(gc.unfreeze)
        try:
            yield Session(runner, journal, folder / "loadgen", out)
        except KeyboardInterrupt:
            if args.out is not None:
                log.warning("interrupted; the same command carries on from the last finished run")
            raise
        journal.discard()


def _journal_name(args: argparse.Namespace, workload: Workload, inputs: object) -> str:
    flags = {name: value for name, value in sorted(vars(args).items()) if name not in INCIDENTAL}
    digest = hashlib.sha256(repr((flags, inputs)).encode())
    digest.update(msgspec.json.encode((workload.requests, workload.texts)))
    return f"progress-{digest.hexdigest()[:12]}.jsonl"


@contextlib.contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """So that a take-down runs after `kill` or a closed terminal, as after Ctrl-C."""
    before = {signal.SIGINT: signal.signal(signal.SIGINT, signal.default_int_handler)}
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            before[number] = signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
