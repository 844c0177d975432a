"""Replicas on one loop, with a wire between each two that a test can stall or listen in on."""

import asyncio
import contextlib

import trustme

from pdrouter import net
from pdrouter.config.settings import Replicas, Tls
from pdrouter.config.tls import peer_context
from tests.support.processes import wait_until
from tests.support.rig import chat, read_until

ADMIN = {"x-api-key": "root"}


def certificates(folder, authority=None):
    authority = authority or trustme.CA()
    folder.mkdir(exist_ok=True)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    leaf = authority.issue_cert("pdrouter-replica")
    leaf.private_key_and_cert_chain_pem.write_to_path(folder / "cert.pem")
    return Tls(str(folder / "cert.pem"), None, str(folder / "ca.pem"))


class Wire:
    """Carries connections to a port. Given the certificate, it sees what they hold."""

    def __init__(self, port, tls=None):
        self.target, self.tls, self.port = port, tls, net.free_port()
        self.flowing, self.carried, self.delay = asyncio.Event(), bytearray(), 0
        self.flowing.set()
        self._server, self._tasks = None, set()

    async def open(self):
        tls = self.tls and peer_context(self.tls, accepts=True)
        self._server = await asyncio.start_server(self._carry, net.LOOPBACK, self.port, ssl=tls)

    async def close(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _carry(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        tls = self.tls and peer_context(self.tls, accepts=False)
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            await self.flowing.wait()
            back, onward = await asyncio.open_connection(net.LOOPBACK, self.target, ssl=tls)
            await asyncio.gather(self._pump(reader, onward), self._pump(back, writer))

    async def _pump(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, RuntimeError):
            while data := await reader.read(65536):
                await self.flowing.wait()
                await asyncio.sleep(self.delay)
                self.carried += data
                writer.write(data)
            await self.flowing.wait()


class Cluster:
    def __init__(self, rig, folder):
        self.rig, self.tls = rig, certificates(folder)
        self.fronts, self._wires = {}, {}

    def start(self, count, *pools, **settings):
        """In turn, so the first leads."""
        self.plan(count, *pools, **settings)
        fronts = [self.add(number) for number in range(count)]
        self.wait_joined(*range(count))
        return fronts

    def plan(self, count, *pools, limits=(), **settings):
        self._ports = net.free_ports(count)
        pairs = ((one, other) for one in range(count) for other in range(count))
        self._wires = {pair: Wire(self._ports[pair[1]]) for pair in pairs}
        self._pools, self._limits = pools, limits
        self._settings = {"admin_key": "root", **settings}

    def add(self, number, *pools, tls=None, **changes):
        """A replica's wires take connections only while it runs, as its own port would."""
        for (_, to), wire in self._wires.items():
            if to == number:
                self.rig.run(wire.open())
        own = [wire for (source, _), wire in self._wires.items() if source == number]
        addresses = [f"{net.LOOPBACK}:{wire.port}" for wire in own]
        replicas = Replicas(tls or self.tls, addresses, port=self._ports[number])
        settings = self._settings | changes | {"replicas": replicas}
        front = self.rig.gateway(*(pools or self._pools), limits=self._limits, **settings)
        self.fronts[number] = front
        return front

    def kill(self, number):
        for (_, to), wire in self._wires.items():
            if to == number:
                self.rig.run(wire.close())
        front = self.fronts.pop(number)
        self._on_loop(front.gateway.stop)
        wait_until(dict(self.rig._fronts)[front].done, 60)

    def wires(self, number):
        return [wire for pair, wire in self._wires.items() if pair.count(number) == 1]

    def cut(self, number):
        """Nothing passes, and no connection is closed. To the others it might be frozen."""
        self._on_loop(lambda: [wire.flowing.clear() for wire in self.wires(number)])

    def mend(self, number):
        self._on_loop(lambda: [wire.flowing.set() for wire in self.wires(number)])

    def wait_joined(self, *numbers):
        """Until these are one group. It gives the leader's number."""

        def leader():
            fronts = {number: self.fronts[number] for number in numbers}
            joined = {front.metric("replicas_joined") for front in fronts.values()}
            leaders = [number for number, front in fronts.items() if front.metric("leader")]
            return joined == {len(numbers)} and len(leaders) == 1 and leaders

        return wait_until(leader, 60, f"replicas {numbers} to be one group")[0]

    def assert_idle(self):
        for front in self.fronts.values():
            wait_until(lambda front=front: front.metric("requests_active") == 0)
        for front in self.fronts.values():
            front.assert_idle()
            wait_until(lambda front=front: not any(w["inflight"] for w in front.workers().values()))
            assert not any(worker["kv_handles"] for worker in front.workers().values())

    def close(self):
        for number in list(self.fronts):
            self.kill(number)

    def _on_loop(self, step):
        async def run():
            step()

        self.rig.run(run())


class Gate:
    """Holds an engine's calls, before their first byte or halfway through a stream."""

    def __init__(self, rig, engine, midway=False):
        self._rig, self._open = rig, asyncio.Event()
        self.running = self.most = 0  # Streams that have not sent their end.

        async def behave(call):
            async def send(data, plainly=call.send):
                self.running -= b"[DONE]" in data
                await plainly(data)
                if b'"content"' in data:
                    await self._open.wait()

            call.send = send
            self.running += 1
            self.most = max(self.most, self.running)
            if not midway:
                await self._open.wait()
            await call.serve()

        engine.behaviour = behave

    def open(self):
        self._rig.loop.call_soon_threadsafe(self._open.set)


def begin_stream(front, **fields):
    sock = front.open(chat(stream=True, **fields))
    read_until(sock, b'"content"')
    return sock


def finish(sock):
    with sock:
        assert b'"error"' not in read_until(sock, b"[DONE]")
