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
from pathlib import Path
from typing import NamedTuple

import msgspec
import uvloop

from pdrouter.cli.arguments import positive_float, positive_int
from pdrouter.cli.workload_flags import Workload
from pdrouter.errors import UsageError
from pdrouter.measure.scenarios.journal import Journal

MAX_SECONDS = 1e6
MAX_CONNECTIONS = 60_000  # One address has about as many ports.
# A command can be resumed with other values of these.
INCIDENTAL = frozenset(
    {"run", "run_bench", "out", "json", "restart", "api_key", "command_timeout", "timeout"}
)

log = logging.getLogger(__name__)


class Session(NamedTuple):
    runner: asyncio.Runner
    journal: Journal
    logs: Path  # For LoadGen's.


def seconds(text: str) -> float:
    if (value := positive_float(text)) > MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"{text} is over the limit of {MAX_SECONDS:,.0f} s")
    return value


def connections(text: str) -> int:
    if (value := positive_int(text)) > MAX_CONNECTIONS:
        raise argparse.ArgumentTypeError(f"{text} is over the limit of {MAX_CONNECTIONS:,}")
    return value


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 10_000):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 10,000")
    return int(text)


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
            journal = _journal(args, workload, inputs)
        stack.enter_context(_signals_as_interrupts())
        runner = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        gc.freeze()  # A collection that walked the workload would delay every timestamp.
        stack.callback(gc.unfreeze)
        try:
            yield Session(runner, journal, folder / "loadgen")
        except KeyboardInterrupt:
            if args.out is not None:
                log.warning("interrupted; the same command carries on from the last finished run")
            raise
        journal.discard()


def _journal(args: argparse.Namespace, workload: Workload, inputs: object) -> Journal:
    flags = {name: value for name, value in sorted(vars(args).items()) if name not in INCIDENTAL}
    digest = hashlib.sha256(repr((flags, inputs)).encode())
    digest.update(msgspec.json.encode((workload.requests, workload.texts)))
    path = args.out / f"progress-{digest.hexdigest()[:12]}.jsonl"
    try:
        # Now, and not after an hour of load.
        args.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.out).close()
        if args.restart:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write in the folder {args.out}: {error.strerror}.") from None
    return Journal(path)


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
