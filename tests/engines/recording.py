"""Exchanges with real vLLM servers: their files, and the loopback server that records or replays.

`tests/real_vllm/run.sh --record` writes the files. `recorded/servers/ROLE.json` holds a server's
GET routes, and `recorded/GATEWAY/CALL.json` holds one call: the answer that vLLM gave directly, and
what the gateway sent and received when it served the same call.
"""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

RECORDED = Path(__file__).parent / "recorded"
GET_ROUTES = ("/health", "/metrics", "/v1/models")


class Reply(NamedTuple):
    status: int
    content_type: str
    body: str


class Cut(NamedTuple):
    """A stream that gets no end. Its connection is closed once `until` is set."""

    reply: Reply
    until: threading.Event


def save(name, content):
    path = RECORDED / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def load(name):
    return json.loads((RECORDED / f"{name}.json").read_text(encoding="utf-8"))


def comparable(body):
    """A request without its one random part, the model name that asks for a release."""
    return json.loads(re.sub(rb"pdrouter-release-[0-9a-f]+", b"pdrouter-release", body))


@contextlib.contextmanager
def stand_in(answer):
    """The URL of a server that replies with `answer(method, path, headers, body) -> Reply`."""
    server = _Server(("127.0.0.1", 0), _Handler)
    server.answer = answer
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        reply = self.server.answer(self.command, self.path, self.headers, body)
        reply, until = reply if isinstance(reply, Cut) else (reply, None)
        data = reply.body.encode()
        self.send_response(reply.status)
        self.send_header("content-type", reply.content_type)
        if not reply.content_type.startswith("text/event-stream"):
            self.send_header("content-length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)
            return
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in filter(None, re.split(rb"(?<=\n\n)", data)):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
        if until is not None:
            until.wait()
            raise ConnectionError
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST  # noqa: N815

    def handle(self):
        with contextlib.suppress(ConnectionError):  # The gateway may hang up at any time.
            super().handle()

    def log_message(self, *_):
        pass
