"""`pdrouter drain`: no replica gives a worker new requests, and those that it has go on."""

import argparse
import contextlib
import time
from urllib.parse import quote

import msgspec

from pdrouter.cli.admin_client import AdminClient, Unavailable, add_address_arguments
from pdrouter.cli.arguments import bounded
from pdrouter.config.settings import MAX_SECONDS, Limits
from pdrouter.config.workers import normal_url
from pdrouter.errors import UsageError
from pdrouter.output.columns import printable

KEY_VARIABLE = "PDROUTER_ADMIN_KEY"
WORKERS = "/admin/workers"
POLL_SECONDS = 0.5
HANDOVER_SECONDS = 5.0  # How long a change is tried again while no replica leads.
NAMES_SHOWN = 8
REFUSALS = {"admin_disabled": f"has no admin key. Start it with {KEY_VARIABLE} set."}


class Rank(msgspec.Struct):
    name: str
    url: str
    state: str
    problem: str | None
    inflight: int
    other_requests: int
    kv_handles: int = 0

    @property
    def server(self) -> str:
        return self.name.partition("/")[0]

    @property
    def requests(self) -> int:
        """Those that reach it some other way too, unless it has stopped reporting them."""
        return self.inflight + (0 if self.problem else self.other_requests)


class _Fleet(msgspec.Struct):
    workers: list[Rank]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "worker", metavar="WORKER", help="its name in `pdrouter status`, or its URL"
    )
    add_address_arguments(parser)
    parser.add_argument("--admin-key", metavar="KEY", help=f"or {KEY_VARIABLE}")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--wait", action="store_true", help="until it has no request and no unread KV")
    add("--undo", action="store_true", help="give it requests again")
    parser.add_argument(
        "--timeout",
        type=bounded(float, 0, MAX_SECONDS),
        default=Limits().unstreamed_seconds,
        metavar="S",
        help="after which --wait exits with 1 (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> int:
    gateway = AdminClient(args, args.admin_key, "--admin-key", KEY_VARIABLE)
    server = _find(_fleet(gateway), args.worker.strip())
    _set_draining(gateway, server.server, not args.undo)
    _say(f"{server.server} is {'no longer ' if args.undo else ''}draining.")
    return _wait(gateway, server, args.timeout) if args.wait else 0


def _fleet(gateway: AdminClient) -> list[Rank]:
    return gateway.decode(WORKERS, _call(gateway, "GET", WORKERS), _Fleet).workers


def _set_draining(gateway: AdminClient, name: str, draining: bool) -> None:
    path = f"{WORKERS}/{quote(name, safe='').replace('.', '%2E')}"  # A name may be `..`.
    _call(gateway, "PATCH", path, {"draining": draining})


def _call(gateway: AdminClient, method: str, path: str, body: object = None) -> bytes:
    deadline = time.monotonic() + HANDOVER_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(Unavailable):
            return gateway.call(method, path, body, REFUSALS)
        time.sleep(POLL_SECONDS)
    return gateway.call(method, path, body, REFUSALS)


def _find(fleet: list[Rank], wanted: str) -> Rank:
    for rank in fleet:
        if rank.server == wanted:
            return rank
        if rank.name == wanted:
            raise UsageError(f"a server's ranks drain together. Name it as {rank.server}.")
    with contextlib.suppress(ValueError, StopIteration):
        return next(rank for rank in fleet if rank.url == normal_url(wanted))
    names = list(dict.fromkeys(rank.server for rank in fleet))
    known = ", ".join(names[:NAMES_SHOWN]) + (" and more" if names[NAMES_SHOWN:] else "")
    # What was given is not repeated, because a URL may hold a password.
    raise UsageError(f"no worker has that name or URL. The fleet has {known or 'none'}.")


def _wait(gateway: AdminClient, server: Rank, seconds: float) -> int:
    deadline, told = time.monotonic() + seconds, ""
    while True:
        try:
            ranks = [rank for rank in _fleet(gateway) if rank.url == server.url]
        except Unavailable as error:
            news = f"Waiting: {error}"
        else:
            if any(rank.state != "draining" for rank in ranks):
                _say(f"{server.server} takes requests again: its drain was undone.")
                return 1
            requests, handles = sum(r.requests for r in ranks), sum(r.kv_handles for r in ranks)
            if not (requests or handles):
                _say(f"{server.server} is idle, and can be stopped.")
                return 0
            news = f"Waiting for its requests ({requests}) and unread KV ({handles})."
        if news != told:
            _say(told := news)
        if time.monotonic() >= deadline:
            _say(f"{server.server} was not seen idle in {seconds:g} s. It goes on draining.")
            return 1
        time.sleep(POLL_SECONDS)


def _say(text: str) -> None:
    print(printable(text), flush=True)
