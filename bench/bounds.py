"""What a gateway's other streams feel while a worker or a client sends it too much.

    python -m bench.bounds [--only CASE] [--seconds N]

Each case starts a fresh gateway with default limits and 1 GiB of memory, on one core. A sound
worker streams a token every 5 ms through it, and the figure is the longest gap that its client
sees. Everything else runs in this process, on loopback and another core. The exit status is 1 if
the gateway died, or a gap reached 100 ms.
"""

import argparse
import asyncio
import contextlib
import http.client
import json
import re
import resource
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import msgpack
import zmq

from bench.harness import command
from bench.harness.pacer import chunk
from bench.harness.processes import MIB, Child, describe_machine, split_cores
from bench.harness.routers import url_of
from pdrouter.net import LOOPBACK, free_port

MEMORY_BYTES = 1024 * MIB
LONGEST_GAP_MS = 100
TOKEN_SECONDS = 0.005
EVENTS_BYTES_PER_S = 200 * MIB
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n"
JSON, STREAM = HEAD % b"application/json", HEAD % b"text/event-stream"
TOKEN = chunk(b'data: {"choices":[{"text":" a","finish_reason":null}]}\n\n')
POST = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"


def post(body: bytes) -> bytes:
    return b"%bcontent-length: %d\r\n\r\n%b" % (POST, len(body), body)


ASK_BAD = post(b'{"model":"bad","prompt":"a","stream":true}')


@dataclass(frozen=True)
class Case:
    request: Callable[[], bytes] | None = None  # Each client sends it again and again.
    clients: int = 1
    reply: tuple[bytes, bytes] = (b"", b"")  # The bad worker's: a start, and a piece without end.
    metrics: Callable[[], bytes] = bytes
    kv_events: Callable[[], bytes] | None = None
    fleet_file: Callable[[], str] | None = None  # It is reloaded again and again.


def _endless(start: bytes, piece: bytes) -> Case:
    return Case(lambda: ASK_BAD, 16, (start, piece))


def _stored_blocks() -> bytes:
    event = {"type": "BlockStored", "parent_block_hash": None, "block_size": 16}
    event |= {"block_hashes": list(range(1, 4097)), "token_ids": list(range(65536))}
    return msgpack.packb([0.0, [event] * 8])


def _alias_bomb() -> str:
    levels = "".join(f"  - &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
    return f"version: 1\ncors_origins:\n  - &a0 [x]\n{levels}? *a12\n: 1\n"


CASES = {
    "nothing": Case(),
    "endless-replies": _endless(JSON, chunk(b" " * 65536)),
    "no-blank-line": _endless(STREAM, chunk(b"data: a\n" * 8192)),
    "endless-trailer": _endless(STREAM + b"0\r\n", b"a: b\r\n" * 8192),
    "tiny-events": _endless(STREAM, chunk(b"data: {}\n\n" * 8192)),
    "20-mb-metrics": Case(metrics=lambda: b'vllm:num_requests_running{engine="0"} 1\n' * 500_000),
    "1e308-running": Case(metrics=lambda: b'vllm:num_requests_running{engine="0"} 1e308\n'),
    "kv-event-flood": Case(kv_events=_stored_blocks),
    "kv-empty-arrays": Case(kv_events=lambda: msgpack.packb([0.0, [[]] * 15_000_000])),
    "empty-messages": Case(lambda: post(b'{"messages":[%b{}]}' % (b"{}," * (4 * MIB // 3)))),
    "top-level-keys": Case(
        lambda: post(b"{%b}" % b",".join(b'"%d":0' % n for n in range(2_600_000)))
    ),
    "long-model-names": Case(lambda: post(b'{"model":"%b"}' % (b"m" * 16 * MIB))),
    "request-trailers": Case(
        lambda: POST + b"transfer-encoding: chunked\r\n\r\n0\r\n" + b"a:b\r\n" * 6_000_000
    ),
    "alias-bomb": Case(fleet_file=_alias_bomb),
}


@contextlib.contextmanager
def worker(model: str, case: Case, over: threading.Event) -> Iterator[str]:
    metrics = case.metrics()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            models = json.dumps({"data": [{"id": model}]}).encode()
            body = {"/v1/models": models, "/metrics": metrics}.get(self.path, b"")
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(body))
            self.wfile.write(body)

        def do_POST(self) -> None:
            self.close_connection = True
            if b"stream" not in self.rfile.read(int(self.headers["content-length"])):
                self.wfile.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                return
            self.wfile.write(case.reply[0])
            while not over.wait(TOKEN_SECONDS if model == "sound" else 0):
                self.wfile.write(case.reply[1])

    with ThreadingHTTPServer((LOOPBACK, 0), Handler, bind_and_activate=False) as server:
        server.handle_error, server.request_queue_size = lambda *_: None, 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield url_of(server.server_port)
        server.shutdown()


def longest_gap(port: int, over: threading.Event, flowing: threading.Event) -> float:
    with socket.create_connection((LOOPBACK, port), timeout=60) as sock:
        sock.sendall(post(b'{"model":"sound","prompt":"a","stream":true}'))
        if not sock.recv(65536).startswith(b"HTTP/1.1 200"):
            return float("inf")
        flowing.set()
        longest, last = 0.0, time.monotonic()
        while not over.is_set():
            if b"error" in (read := sock.recv(65536)) or not read:
                return longest if over.is_set() else float("inf")
            longest, last = max(longest, time.monotonic() - last), time.monotonic()
        return longest


def keep_asking(port: int, request: bytes, over: threading.Event) -> Counter[int]:
    statuses: Counter[int] = Counter()
    while not over.is_set():
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            socket.create_connection((LOOPBACK, port), timeout=30) as sock,
        ):
            sock.sendall(request)
            response = http.client.HTTPResponse(sock)
            response.begin()
            statuses[response.status] += not over.is_set()
            while not over.is_set() and response.read(65536):
                pass
    return +statuses


def publish(publisher: zmq.Socket, batch: bytes, until: float) -> None:
    number = 0
    while time.monotonic() < until:
        publisher.send_multipart([b"", number.to_bytes(8, "big"), batch], copy=False)
        number += 1
        time.sleep(len(batch) / EVENTS_BYTES_PER_S)


def run_case(case: Case, seconds: float, folder: Path, core: int) -> list[object]:
    over, flowing, port = threading.Event(), threading.Event(), free_port()
    request, batch = (make() if make else b"" for make in (case.request, case.kv_events))
    with (
        worker("sound", Case(reply=(STREAM, TOKEN)), over) as sound,
        worker("bad", case, over) as bad,
        zmq.Context() as context,
        context.socket(zmq.PUB) as publisher,
        ThreadPoolExecutor(case.clients + 1) as threads,
    ):
        publisher.linger, publisher.sndhwm = 0, 8
        events = {"port": publisher.bind_to_random_port(f"tcp://{LOOPBACK}")}
        pools = [{"name": "sound", "workers": [sound]}, {"name": "bad", "workers": [bad]}]
        pools[1] |= {"kv_events": events} if batch else {}
        fleet = folder / "fleet.yaml"
        fleet.write_text(json.dumps({"version": 1, "port": port, "pools": pools}))
        serve = [sys.executable, "-m", "pdrouter", "serve", "--config", str(fleet)]
        gateway = Child(serve, folder / f"{port}.log", core)
        try:
            resource.prlimit(gateway.process.pid, resource.RLIMIT_DATA, (MEMORY_BYTES,) * 2)
            asyncio.run(gateway.wait_ready(url_of(port, "/ready")))
            gap = threads.submit(longest_gap, port, over, flowing)
            flowing.wait(30)
            until = time.monotonic() + seconds
            asking = [
                threads.submit(keep_asking, port, request, over)
                for _ in range(case.clients if request else 0)
            ]
            if batch:
                publish(publisher, batch, until)
            while time.monotonic() < until:
                if case.fleet_file:
                    fleet.write_text(case.fleet_file())
                    gateway.process.send_signal(signal.SIGHUP)
                time.sleep(0.5)
            gateway.check_alive()
            status = Path(f"/proc/{gateway.process.pid}/status").read_text()
        finally:
            over.set()
            gateway.kill()
        statuses = sum((each.result() for each in asking), Counter())
        peak_mib = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) // 1024
        answers = ", ".join(f"{count} x {code}" for code, count in sorted(statuses.items()))
        return [1000 * gap.result(), peak_mib, gateway.log.read_text().count("Traceback"), answers]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", action="append", choices=CASES, metavar="CASE")
    parser.add_argument("--seconds", type=float, default=8.0, help="for each case; default: 8")
    args = parser.parse_args()
    print(f"Machine: {describe_machine()}")
    core, rows = split_cores(), []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.only or CASES:
            command.progress(name)
            rows.append([name, *run_case(CASES[name], args.seconds, Path(folder), core)])
    titles = ["case", "longest gap, ms", "peak MiB", "tracebacks", "answers"]
    print(*command.table([titles, *rows]), sep="\n")
    sys.exit(0 if all(row[1] < LONGEST_GAP_MS and not row[3] for row in rows) else 1)


if __name__ == "__main__":
    main()
