"""`pdrouter bench compare`."""

import argparse
from pathlib import Path

from pdrouter.cli.bench import report
from pdrouter.files.write import check_target, write_whole
from pdrouter.measure.reports import comparison, page, text
from pdrouter.measure.results.file import FILE_NAME, read_result
from pdrouter.output.document import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help=f"a {FILE_NAME}, or its folder")
    parser.add_argument("b", type=Path, metavar="B", help="another; changes are from A to B")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write it as a page")
    parser.add_argument("--overwrite", action="store_true", help=report.OVERWRITE_HELP)
    parser.add_argument("--json", action="store_true", help="print the comparison as JSON")


def run(args: argparse.Namespace) -> int:
    if args.html:
        check_target(args.html, args.overwrite)
    a, b = read_result(args.a), read_result(args.b)
    document = comparison.describe(a, b, (str(args.a), str(args.b)))
    print(to_json(comparison.compare(a, b)) if args.json else text.render(document))
    if args.html:
        write_whole(args.html, page.render(document), args.overwrite)
    return 0
