"""Gateways that are handed to the test as soon as they listen, with their probes still to come."""

import asyncio
from contextlib import contextmanager

from pdrouter import net
from pdrouter.config.settings import Limits, Settings
from pdrouter.gateway.server import Gateway
from tests.support.processes import wait_until
from tests.support.rig import Front


@contextmanager
def probing(rig, *pools, **settings):
    limits = Limits(probe_interval_seconds=0.05, drain_delay_seconds=0)

    async def start():
        gateway = Gateway(Settings(pools=list(pools), limits=limits, **settings))
        listener, listening = net.bind(net.LOOPBACK, 0), asyncio.Event()
        serving = asyncio.create_task(gateway.serve(listener, listening.set))
        await listening.wait()
        return Front(gateway, listener.getsockname()[1], rig.link), serving

    async def stop():
        front.gateway.stop()
        await serving

    front, serving = rig.run(start())
    try:
        yield front
    finally:
        front.http.close()
        rig.run(stop())


def pairs_of(front):
    return front.http.get("/admin/status").json()["pairs"]


def wait_for(front, **verdicts):
    wait_until(lambda: pairs_of(front)["verdicts"] == verdicts, 60, verdicts)
    assert front.metric("pairs_barred") == verdicts.get("wrong", 0)
