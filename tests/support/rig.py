"""Gateways and mock engines on real sockets, all on one background event loop."""

import asyncio
import json
import socket
import threading

import httpx
import uvloop

from pdrouter import net
from pdrouter.config.settings import Limits, PoolSettings, Settings
from pdrouter.gateway.server import Gateway
from pdrouter.routing.types import Role
from pdrouter.worker.emulated.language import expected_answer
from tests.support.mock_engine import Link, MockEngine
from tests.support.processes import metric, wait_until

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Tell me about herons."}]


def chat(**fields):
    return {"model": "m", "messages": MESSAGES, "max_tokens": 8, **fields}


def answer(tokens=8, prompt=MESSAGES):
    return expected_answer(prompt, tokens)


def events_in(text):
    """A stream's payloads, with "[DONE]" as it is."""
    data = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def text_in(events, index=0):
    choices = (c for event in events if event != "[DONE]" for c in event.get("choices", ()))
    return "".join(
        c.get("text") or c.get("delta", {}).get("content") or ""
        for c in choices
        if c["index"] == index
    )


def pool(role, *engines, name=None, **settings):
    if engines and engines[0].sglang_role:
        settings["engine"] = "sglang"
    return PoolSettings(name or role, [engine.url for engine in engines], Role(role), **settings)


class Front:
    """A running gateway, as a client sees it."""

    def __init__(self, gateway, port, link):
        self.gateway, self.port, self.link = gateway, port, link
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, verify=False)

    def post(self, body=None, path=CHAT, **options):
        return self.http.post(path, json=chat() if body is None else body, **options)

    def events(self, body, path=CHAT):
        response = self.post(body | {"stream": True}, path)
        assert response.status_code == 200, response.text
        return events_in(response.text)

    def open(self, body, path=CHAT, receive_buffer=None, key=None, headers=()):
        """Send a request on a bare socket, and read nothing."""
        sock = socket.socket()
        if receive_buffer:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        sock.settimeout(60)
        sock.connect(("127.0.0.1", self.port))
        raw = json.dumps(body).encode()
        lines = {"host": "localhost", "content-length": len(raw), "x-api-key": key, **dict(headers)}
        head = "".join(f"{name}: {value}\r\n" for name, value in lines.items() if value)
        sock.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + raw)
        return sock

    def metric(self, name, **labels):
        return metric(self.url, f"pdrouter_{name}", **labels)

    def workers(self, headers=None):
        headers = headers or {"x-api-key": "root"}  # The admin key, in the tests that set one.
        listed = self.http.get("/admin/workers", headers=headers).json()["workers"]
        return {worker["name"]: worker for worker in listed}

    def records(self):
        """Of the ended requests, once the gateway has finished what it was doing."""

        async def recent():
            return list(self.gateway._telemetry.recent)

        return asyncio.run_coroutine_threadsafe(recent(), self.gateway._listener.loop).result(60)

    def usage(self, key="root"):
        reply = self.http.get("/admin/usage", headers={"x-api-key": key}).raise_for_status()
        return {tenant["name"]: tenant for tenant in reply.json()["tenants"]}

    def wait_state(self, name, state):
        wait_until(lambda: self.workers()[name]["state"] == state, what=f"{name} to be {state}")

    def wait_probed(self):
        def verdicts():
            return [row["verdict"] for row in self.gateway._pairs.verdicts()]

        async def settled():
            return not self.gateway._dispatch.pairs.pending and "pending" not in verdicts()

        loop = self.gateway._listener.loop
        wait_until(lambda: asyncio.run_coroutine_threadsafe(settled(), loop).result(60), 60)

    def assert_idle(self):
        wait_until(lambda: self.metric("requests_active") == 0, what="requests to end")
        assert self.metric("worker_inflight") == self.metric("kv_handles") == 0
        wait_until(lambda: not self.link.leases, what="leases to be released")
        wait_until(lambda: not self.gateway._proxy.exchanges, what="exchanges to be forgotten")
        assert self.link.stale_reads == 0


def read_until(sock, marker, count=1):
    received = b""
    while received.count(marker) < count:
        piece = sock.recv(65536)
        assert piece, f"closed after {received[-300:]!r}"
        received += piece
    return received


class Rig:
    def __init__(self):
        self.link = Link()
        self.loop = uvloop.new_event_loop()
        self.crashes = []
        self.loop.set_exception_handler(lambda _, context: self.crashes.append(context))
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self._engines, self._fronts = [], []

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(60)

    def engine(self, **options):
        engine = MockEngine(self.link, **options)
        self.run(engine.start())
        self._engines.append(engine)
        return engine

    def gateway(self, *pools, limits=(), **settings):
        """With the shipped defaults, but for health checks that come sooner. It returns once the
        pairs have been probed, and the engines keep those probes out of the test's way."""
        limits = Limits(**{"probe_interval_seconds": 0.05, **dict(limits)})
        for engine in self._engines:
            engine.hides_pair_probes = True
        front = self.run(self._start(Settings(pools=list(pools), limits=limits, **settings)))
        front.wait_probed()
        for engine in self._engines:
            engine.calls[:] = engine.served  # Without the releases of the probes' handles.
        return front

    async def _start(self, settings):
        gateway, listening = Gateway(settings), asyncio.Event()
        listener = net.bind(net.LOOPBACK, 0)
        front = Front(gateway, listener.getsockname()[1], self.link)
        self._fronts.append((front, asyncio.create_task(gateway.serve(listener, listening.set))))
        await listening.wait()
        return front

    def pair(self, sglang=False, **options):
        """A prefill worker, a decode worker, and a gateway in front of them."""
        prefill = self.engine(sglang_role="prefill" if sglang else None)
        decode = self.engine(sglang_role="decode" if sglang else None)
        front = self.gateway(pool("prefill", prefill), pool("decode", decode), **options)
        return prefill, decode, front

    async def _stop(self):
        for front, serving in self._fronts:
            front.http.close()
            front.gateway.stop()
            await serving
        for engine in self._engines:
            await engine.kill()
        await asyncio.sleep(0.01)

    def close(self):
        self.run(self._stop())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        assert not self.crashes
