"""The `pdrouter` command. Each subcommand's module has `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import io
import os
import select
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn, TextIO

from pdrouter import logs
from pdrouter.errors import ERROR_PREFIX, UsageError
from pdrouter.output.columns import printable

COMMANDS = {
    "up": "Start a gateway and built-in workers on this machine",
    "serve": "Start the gateway in front of running workers",
    "worker": "Start one built-in worker",
    "doctor": "Check a fleet before it takes traffic",
    "status": "Show a running gateway's fleet",
    "drain": "Stop giving a worker requests, on every replica",
    "batch": "Run a file in OpenAI's batch format as background work",
    "simulate": "Run a workload on a simulated fleet",
    "bench": "Measure an OpenAI endpoint, or pools together against their sum",
    "plan": "Search for the best arrangement of some accelerators",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def build_parser(chosen: str | None) -> Parser:
    parser = Parser(prog="pdrouter", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"pdrouter {version('pdrouter')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Only the chosen command is imported, so none pays for another's dependencies.
        if name == chosen:
            module = importlib.import_module(f"pdrouter.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> NoReturn:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A user's names, in an ASCII locale.
    logs.configure()
    try:
        try:
            sys.exit(_run(words))
        finally:
            sys.stdout.flush()  # Here, where a closed pipe can still be caught.
    except BrokenPipeError:
        closed = [stream for stream in (sys.stdout, sys.stderr) if _has_no_reader(stream)]
        if not closed:
            raise
        for stream in closed:  # Or Python complains as it flushes them at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(128 + signal.SIGPIPE)


def _run(words: list[str]) -> int:
    try:
        args = build_parser(words[0] if words else None).parse_args(words)
        status: int = args.run(args)
    except UsageError as error:
        logs.flush()
        # It may quote a file, a flag or a server's reply.
        print(f"{ERROR_PREFIX}{printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _has_no_reader(stream: TextIO) -> bool:
    poller = select.poll()
    poller.register(stream, 0)  # Errors and hang-ups are always reported.
    return bool(poller.poll(0))
