"""`pdrouter batch`: runs a file in OpenAI's batch format as background work."""

import argparse
import asyncio
import shutil
import sys
from pathlib import Path

import uvloop

from pdrouter import net
from pdrouter.batch import input_file, output_file
from pdrouter.batch.progress import Progress
from pdrouter.batch.runner import KeyRefused, Runner, Unreachable
from pdrouter.cli.admin_client import AdminClient, add_address_arguments
from pdrouter.cli.arguments import bounded, text
from pdrouter.errors import UsageError
from pdrouter.http.client import Pool
from pdrouter.output.columns import printable

KEY_VARIABLE = "PDROUTER_API_KEY"
MAX_CONCURRENCY = 16_384  # At most half of them wait, which is a quarter of a default queue.
SPARE_FILES = 32
CONNECT_SECONDS = 30.0
TERMINAL_SECONDS, LOG_SECONDS = 0.5, 10.0  # Between two reports of progress.
CLEAR_LINE = "\r\x1b[K"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=text, metavar="FILE", help="JSON lines of custom_id, method, url and body")
    add("--out", type=text, required=True, metavar="FILE", help="if it exists, the batch goes on")
    add_address_arguments(parser)
    add("--api-key", metavar="KEY", help=f"or {KEY_VARIABLE}")
    add(
        "--concurrency",
        type=bounded(int, 1, MAX_CONCURRENCY),
        default=MAX_CONCURRENCY,
        metavar="N",
        help="the most requests in flight (default: as many as fill the fleet)",
    )
    add("--overwrite", action="store_true", help="discard what --out holds, and start afresh")


def run(args: argparse.Namespace) -> int:
    gateway = AdminClient(args, args.api_key, "--api-key", KEY_VARIABLE)
    source, out = Path(args.file), Path(args.out)
    requests = input_file.read(source)
    if out.exists() and out.samefile(source):
        raise UsageError("--out names the input. Write somewhere else.")
    most = max(1, min(args.concurrency, net.raise_open_files() - SPARE_FILES))
    with output_file.opened(out, requests, args.overwrite) as output:
        due = [request for name, request in requests.items() if name not in output.answered]
        if output.answered:
            _say(f"{out} has {len(output.answered):,} answers already, and {len(due):,} are left.")
        progress = uvloop.run(_send(gateway, due, output, most))
    if failed := progress.first_failed:
        _say(
            f"{progress.counts}, such as line {failed.line} ({failed.custom_id!r:.100}). "
            f"{out} has each cause, and the same command tries them again."
        )
        return 1
    _say(f"{progress.counts}, in {out}.")
    return 0


async def _send(
    gateway: AdminClient, due: list[input_file.Request], output: output_file.Output, most: int
) -> Progress:
    pool = Pool(gateway.url, gateway.trust, CONNECT_SECONDS)
    progress = Progress(len(due) + len(output.answered), len(output.answered), pool.loop.time())

    def on_result(request: input_file.Request, result: output_file.Result) -> None:
        output.append(request, result)
        progress.note(request, result)

    headers = "".join(f"{name}: {value}\r\n" for name, value in gateway.headers.items())
    runner = Runner(pool, headers.encode(), most, on_result)
    showing = asyncio.create_task(_show(progress, runner))
    try:
        await runner.run(due)
    except KeyRefused:
        raise gateway.key_refused() from None
    except Unreachable as error:
        remedy = "Check --url, and --ca-file" if "TLS" in str(error) else "Check --url"
        raise UsageError(f"{gateway.url} {error}. {remedy}.") from None
    except asyncio.CancelledError:
        _say(f"Stopped with {progress.counts}. The same command goes on from here.")
        raise
    finally:
        showing.cancel()
        _draw("")
    return progress


async def _show(progress: Progress, runner: Runner) -> None:
    while True:
        await asyncio.sleep(TERMINAL_SECONDS if sys.stderr.isatty() else LOG_SECONDS)
        line = progress.line(runner.in_flight, asyncio.get_running_loop().time())
        if runner.trouble:
            line = f"{progress.counts}. Waiting: the gateway {runner.trouble}."
        (_draw if sys.stderr.isatty() else _say)(line)


def _draw(line: str) -> None:
    """In place of the last one, on a terminal."""
    if sys.stderr.isatty():
        fitted = printable(line)[: shutil.get_terminal_size().columns - 1]
        print(CLEAR_LINE + fitted, end="", file=sys.stderr, flush=True)


def _say(line: str) -> None:
    _draw("")
    print(printable(line), file=sys.stderr, flush=True)
