"""Emulated workers of two speeds behind a real router, and the same fleet for the simulator."""

import json
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from bench.harness.processes import Child
from bench.harness.routers import Launcher, Router, url_of
from pdrouter.hardware.profile import Profile
from pdrouter.net import free_port
from pdrouter.routing.types import Role
from pdrouter.simulate.setup import Machine

# Slow enough that two cores keep time for a dozen of them.
SPEEDS = {
    "fast": {"step_ms": 30, "prefill_token_ms": 0.15, "decode_token_ms": 0.5},
    "slow": {"step_ms": 45, "prefill_token_ms": 0.45, "decode_token_ms": 1.5},
}


def machines(speeds: Sequence[str], prefill: int = 0) -> list[Machine]:
    """The first `prefill` of them prefill, and the rest decode. With none, they have no roles."""
    other = Role.DECODE if prefill else Role.BOTH
    return [
        Machine(
            f"{speed}-{place}",
            Profile(1, name=speed, **SPEEDS[speed]),
            Role.PREFILL if place < prefill else other,
            samples_with_prefill=False,
        )
        for place, speed in enumerate(speeds)
    ]


@asynccontextmanager
async def fleet(
    name: str, workers: Sequence[Machine], launcher: Launcher, router: Router, *flags: str
) -> AsyncIterator[str]:
    """Gives the router's URL. Workers with no role are listed with `--worker`."""
    logs = launcher.logs / name
    logs.mkdir(exist_ok=True)
    ports: dict[Role, list[int]] = {role: [] for role in Role}
    async with AsyncExitStack() as stack:
        for machine in workers:
            ports[machine.role].append(port := free_port())
            profile = logs / f"{machine.name}.yaml"
            profile.write_text(json.dumps({"version": 1, **SPEEDS[machine.profile.name]}))
            own = f"--role={machine.role}", f"--port={port}", f"--emulate={profile}"
            worker = [sys.executable, "-m", "pdrouter", "worker", "--transport=tcp", *own]
            child = Child(worker, logs / f"{machine.name}.log")
            stack.callback(child.kill)
            await child.wait_ready(url_of(port, "/health"))
        listed = [word for port in ports[Role.BOTH] for word in ("--worker", url_of(port))]
        started = replace(launcher, logs=logs).start(
            router, ports[Role.PREFILL], ports[Role.DECODE], *flags, *listed
        )
        _, port = await stack.enter_async_context(started)
        yield url_of(port)
