"""Workers, and the two legs of a request done by hand."""

import json
import socket
import socketserver
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress

import httpx
from xxhash import xxh3_128_digest

from kvtransfer import messages
from tests.support.processes import Server, wait_until

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HOLD = {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}
IDLE_GAUGES = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "kvtransfer_leases",
)


class Worker(Server):
    def __init__(self, *flags, **options):
        super().__init__("worker", *flags, **options)
        self.http = httpx.Client(base_url=self.url, timeout=240, verify=False)

    def __exit__(self, *_):
        self.http.close()
        super().__exit__()

    def post(self, body, **options):
        return self.http.post(route(body), json=body, **options)

    def answer(self, body):
        reply = self.post(body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def events(self, body):
        reply = self.post(body | {"stream": True})
        assert reply.status_code == 200, reply.text
        *events, done = reply.text.removesuffix("\n\n").split("\n\n")
        assert done == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def prefill(self, body):
        """The body for the decode leg."""
        reply = self.answer(body | HOLD | {"max_tokens": 1, "min_tokens": 0})
        return body | {"kv_transfer_params": reply["kv_transfer_params"]}

    def send(self, body):
        """Starts a request on a socket, which the caller may close at any point."""
        data = json.dumps(body).encode()
        sock = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        head = f"POST {route(body)} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n\r\n"
        sock.sendall(head.encode() + data)
        return sock

    def prompt_tokens(self, source):
        return self.metric("vllm:prompt_tokens_by_source_total", source=source)

    def wait_for(self, name, value):
        wait_until(lambda: self.metric(name) == value, what=f"{name} == {value}")

    def wait_idle(self):
        for name in IDLE_GAUGES:
            self.wait_for(name, 0)


@contextmanager
def workers(*flag_lists, **options):
    """Starts them all at once."""
    with ExitStack() as stack:
        started = [stack.push(Worker(*flags, **options)) for flags in flag_lists]
        yield [worker.wait_ready() for worker in started]


def route(body):
    return CHAT if "messages" in body else COMPLETIONS


def text_of(reply):
    choice = reply["choices"][0]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def uncached(body):
    return body | {"cache_salt": uuid.uuid4().hex}


def with_params(body, **changes):
    return body | {"kv_transfer_params": body["kv_transfer_params"] | changes}


def read_frame(stream):
    header = stream.read(messages.HEADER.size)
    if not header:
        raise ConnectionError
    body = stream.read(messages.body_length(header))
    return header + body, messages.decode(body)


@contextmanager
def through_proxy(body, tamper, hidden=False):
    """`body` with its KV routed over a TCP proxy, where `tamper` maps the blocks' bytes.

    With `hidden` the checksum is made to match, as if the sender had held those bytes.
    """
    params = body["kv_transfer_params"]

    class Relay(socketserver.StreamRequestHandler):
        def handle(self):
            address = params["remote_host"], params["remote_port"]
            with socket.create_connection(address) as sender, suppress(ConnectionError):
                self.relay(sender, sender.makefile("rb"))

        def relay(self, sender, replies):
            blocks = b""
            while True:
                frame, request = read_frame(self.rfile)
                sender.sendall(frame)
                frame, reply = read_frame(replies)
                if hidden and isinstance(reply, messages.Digest):
                    frame = messages.encode(messages.Digest(xxh3_128_digest(blocks)))
                self.wfile.write(frame)
                if isinstance(request, messages.Fetch):
                    size = sum(stripe.count * stripe.length for stripe in request.stripes)
                    blocks = tamper(replies.read(size))
                    self.wfile.write(blocks)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        try:
            yield with_params(body, remote_port=proxy.server_address[1])
        finally:
            proxy.shutdown()


def one_bit_flipped(blocks):
    return bytes([blocks[0] ^ 0x80]) + blocks[1:]


def zeroed(blocks):
    return bytes(len(blocks))
