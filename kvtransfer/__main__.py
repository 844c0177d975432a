"""`python -m kvtransfer bench`: how fast KV crosses between two processes here, and converts."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence

from kvtransfer import TRANSPORTS, KvTransferError
from kvtransfer.memory import as_memory, missing_for_conversion


def _between(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"give a whole number from {low} to {high}")
        return int(text)

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m kvtransfer")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("bench", help="measure link and conversion speed")
    add = bench.add_argument
    add("--transport", choices=TRANSPORTS, default="auto", help="measured beside tcp")
    add("--mib", type=_between(8, 2048), default=128, help="size of a handoff (default: 128)")
    add("--block-kib", type=_between(1, 8192), default=180, help="size of a block (default: 180)")
    add("--repeats", type=_between(1, 1000), default=21, help="timed rounds (default: 21)")
    add("--json", action="store_true", help="print the figures as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if missing := missing_for_conversion(as_memory(bytearray(1))):
        print(f"kvtransfer: the benchmark needs {' and '.join(missing)}", file=sys.stderr)
        return 2
    from kvtransfer.bench.report import as_text, measure

    try:
        report = measure(options.transport, options.mib, options.block_kib, options.repeats)
    except KvTransferError as error:
        print(f"kvtransfer: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    print(json.dumps(report, indent=2) if options.json else as_text(report))
    return 0


if __name__ == "__main__":
    sys.exit(main())
