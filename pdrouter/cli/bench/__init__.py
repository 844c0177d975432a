"""`pdrouter bench`. Each subcommand's module has `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib

# A module named `run` would take the place of this package's function.
MODULES = {"run": "scenario", "vs-sum": "vs_sum"}
COMMANDS = {
    "run": "Run an MLPerf scenario, or replay a trace, against an OpenAI endpoint",
    "sweep": "Measure an OpenAI endpoint at several concurrencies",
    "vs-sum": "Measure each pool alone, then all together",
    "fit": "Fit a hardware profile to a live worker",
    "report": "Write a saved result again as a report",
    "compare": "Set two saved results side by side",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module = importlib.import_module(f"{__name__}.{MODULES.get(name, name)}")
        module.add_arguments(command)
        command.set_defaults(run_bench=module.run)


def run(args: argparse.Namespace) -> int:
    status: int = args.run_bench(args)
    return status
