"""`pdrouter bench report`, and the flags of every command that gives a result."""

import argparse
import sys
from pathlib import Path

from pdrouter import logs
from pdrouter.cli.arguments import positive_float
from pdrouter.errors import UsageError
from pdrouter.measure.reports import content, folder, sheet, text
from pdrouter.measure.reports.folder import ResultFolder
from pdrouter.measure.results.file import FILE_NAME, read_result
from pdrouter.measure.results.schema import Cost, Result
from pdrouter.measure.results.stats import restated
from pdrouter.measure.scenarios.journal import Journal
from pdrouter.output.columns import printable
from pdrouter.output.document import to_json

OVERWRITE_HELP = "replace files that exist"
MAX_FACTS = 100
MAX_FACT_CHARACTERS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("result", type=Path, metavar="RESULT", help=f"a {FILE_NAME}, or its folder")
    add_result_arguments(parser)
    parser.add_argument("--csv", action="store_true", help="print CSV")


def run(args: argparse.Namespace) -> int:
    if args.csv and args.json:
        raise UsageError("give --csv or --json, not both.")
    out = folder_from(args)
    result = restated(read_result(args.result), cost_from(args), facts_from(args))
    if args.csv:
        sys.stdout.write(sheet.render(result))
        _save(result, out)
    else:
        deliver(result, args, out)
    return 0


def add_result_arguments(parser: argparse.ArgumentParser, *, cost: bool = True) -> None:
    add = parser.add_argument_group("the result").add_argument
    files = f"{FILE_NAME}, {folder.CSV_NAME} and {folder.PAGE_NAME}"
    add("--out", type=Path, metavar="DIR", help=f"write {files} there")
    add("--overwrite", action="store_true", help=OVERWRITE_HELP)
    add("--json", action="store_true", help="print the result as JSON")
    add(
        "--fleet-fact",
        type=_fact,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="record a fact of the fleet, such as its engine or NUMA placement; repeatable",
    )
    if cost:
        add("--watts", type=positive_float, metavar="W", help="the whole fleet's power")
        add("--dollars-per-hour", type=positive_float, metavar="D", help="the whole fleet's price")


def cost_from(args: argparse.Namespace) -> Cost:
    return Cost(args.watts, args.dollars_per_hour)


def facts_from(args: argparse.Namespace) -> dict[str, str]:
    if len(args.fleet_fact) > MAX_FACTS:
        raise UsageError(f"give --fleet-fact at most {MAX_FACTS} times.")
    facts = dict(args.fleet_fact)
    if watts := getattr(args, "watts", None):
        facts["power"] = f"{watts:,g} W, as stated"
    if price := getattr(args, "dollars_per_hour", None):
        facts["price"] = f"${price:,g} an hour, as stated"
    return facts


def folder_from(args: argparse.Namespace, journal: Journal | None = None) -> ResultFolder | None:
    return ResultFolder(args.out, args.overwrite, journal) if args.out else None


def deliver(result: Result, args: argparse.Namespace, out: ResultFolder | None) -> None:
    """Prints first, so that a full disk does not lose a long run."""
    logs.flush()
    try:
        print(to_json(result) if args.json else text.render(content.describe(result)), flush=True)
    finally:
        _save(result, out)


def _save(result: Result, out: ResultFolder | None) -> None:
    if out is not None and out.write(result):
        print(printable(f"The report is {out.page}"), file=sys.stderr)


def _fact(spelling: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in printable(spelling).partition("="))
    if not (name and value) or len(spelling) > MAX_FACT_CHARACTERS:
        raise argparse.ArgumentTypeError(
            f"write NAME=VALUE, in at most {MAX_FACT_CHARACTERS:,} characters"
        )
    return name, value
