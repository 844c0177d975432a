"""Emulated workers, each behind a link of its own, and the faults that befall them."""

import asyncio
import math
import random
import signal
import sys
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from bench.harness.link import Link
from bench.harness.processes import Child, wait_until
from bench.harness.routers import url_of
from pdrouter.net import LOOPBACK, bind
from pdrouter.routing.types import Role

MODEL = "emulated"
STEP_MS = 20
GRACE_SECONDS = 0.5  # Between a restart's SIGTERM and its SIGKILL.
SETTLED_SECONDS = 2.0  # A worker counts as the survivor only once it has been back this long.
IDLE_VICTIM_SECONDS = 5.0  # How long a fault waits for a worker with a live request.


class Kind(StrEnum):
    KILL = "kill"  # SIGKILL, and a new process after a while.
    RESTART = "restart"  # SIGTERM, SIGKILL soon after, and a new process at once.
    FREEZE = "freeze"  # SIGSTOP, and SIGCONT after a while.
    RESET = "reset"  # Its connections are reset, and new ones refused for a while.
    BLACK_HOLE = "black_hole"  # Its connections go silent for good, and new ones for a while.


LONGEST_SECONDS = {
    Kind.KILL: 5,
    Kind.RESTART: 0,
    Kind.FREEZE: 14,
    Kind.RESET: 5,
    Kind.BLACK_HOLE: 14,
}


@dataclass(frozen=True)
class Fault:
    at: float
    kind: Kind
    role: Role
    seconds: float
    pick: float  # Chooses among the workers that can be struck.


def schedule(seed: int, count: int, span: float) -> list[Fault]:
    """Every kind in turn, in shuffled order. One fault in four strikes a prefill worker."""
    chance, kinds = random.Random(seed), list(Kind)
    roles = (Role.DECODE, Role.DECODE, Role.DECODE, Role.PREFILL)
    targets = [(kinds[n % len(kinds)], roles[n % len(roles)]) for n in range(count)]
    chance.shuffle(targets)
    return [
        Fault(
            at=0.9 * span * (n + chance.uniform(0.5, 1)) / count,
            kind=kind,
            role=role,
            seconds=min(span / 2, LONGEST_SECONDS[kind]) * chance.uniform(0.15, 1),
            pick=chance.random(),
        )
        for n, (kind, role) in enumerate(targets)
    ]


class Member:
    def __init__(self, role: Role, number: int, logs: Path, profile: Path) -> None:
        self.role = role
        self.name = f"{role}-{number}"
        self.well_since = math.inf
        self._claim = bind(LOOPBACK, 0)  # Keeps the port between its processes.
        self.port: int = self._claim.getsockname()[1]
        self.link = Link(self.port)
        self._log = logs / f"{self.name}.log"
        self._command = [
            *(sys.executable, "-m", "pdrouter", "worker", "--role", role, "--port", str(self.port)),
            *("--emulate", str(profile), "--served-model-name", MODEL, "--transport", "tcp"),
        ]
        self._child = Child(self._command, self._log)

    async def come_up(self) -> None:
        await self._child.wait_ready(url_of(self.port, "/health"))
        await self.link.mend()
        self.well_since = time.monotonic()

    async def suffer(self, fault: Fault) -> None:
        self.well_since = math.inf
        process = self._child.process
        match fault.kind:
            case Kind.KILL | Kind.RESTART:
                self.link.refuse()
                if fault.kind is Kind.RESTART:
                    process.terminate()
                    await asyncio.sleep(GRACE_SECONDS)
                self._child.kill()
                await asyncio.sleep(fault.seconds)
                self._child = Child(self._command, self._log)
            case Kind.FREEZE:
                process.send_signal(signal.SIGSTOP)
                await asyncio.sleep(fault.seconds)
                process.send_signal(signal.SIGCONT)
            case Kind.RESET:
                self.link.reset()
                await asyncio.sleep(fault.seconds)
            case Kind.BLACK_HOLE:
                self.link.swallow()
                await asyncio.sleep(fault.seconds)
        await self.come_up()

    def close(self) -> None:
        self._child.kill()
        self.link.close()
        self._claim.close()


@dataclass(frozen=True)
class Strike:
    at: float
    kind: Kind
    worker: str
    seconds: float
    live_requests: int


class Fleet:
    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.strikes: list[Strike] = []

    def ports(self, role: Role) -> list[int]:
        return [member.link.port for member in self.members if member.role is role]

    async def inflict(self, fault: Fault, start: float, end: float) -> None:
        """It waits while it would leave a role with no worker, and is dropped at `end`."""
        await asyncio.sleep(start + fault.at - time.monotonic())
        await wait_until(lambda: self._victims(fault.role), end - time.monotonic())
        patience = min(IDLE_VICTIM_SECONDS, end - time.monotonic())
        await wait_until(lambda: self._busy_victims(fault.role), patience)
        await wait_until(lambda: self._victims(fault.role), end - time.monotonic())
        victims = self._busy_victims(fault.role) or self._victims(fault.role)
        if victims and (now := time.monotonic()) < end:
            victim = victims[int(fault.pick * len(victims))]
            live = victim.link.live_requests
            self.strikes.append(Strike(now - start, fault.kind, victim.name, fault.seconds, live))
            await victim.suffer(fault)

    def _victims(self, role: Role) -> list[Member]:
        well = [m for m in self.members if m.role is role and m.well_since < math.inf]
        settled = {m for m in well if m.well_since + SETTLED_SECONDS <= time.monotonic()}
        return [member for member in well if settled - {member}]

    def _busy_victims(self, role: Role) -> list[Member]:
        return [member for member in self._victims(role) if member.link.live_requests]


@asynccontextmanager
async def emulated_fleet(logs: Path, prefill: int, decode: int) -> AsyncIterator[Fleet]:
    profile = write_profile(logs)
    with ExitStack() as stack:
        members = []
        for role, count in ((Role.PREFILL, prefill), (Role.DECODE, decode)):
            for number in range(count):
                members.append(member := Member(role, number, logs, profile))
                stack.callback(member.close)
        for member in members:
            await member.come_up()
            member.well_since = -math.inf
        yield Fleet(members)


def write_profile(logs: Path) -> Path:
    logs.mkdir(exist_ok=True)
    (profile := logs / "profile.yaml").write_text(f"version: 1\nstep_ms: {STEP_MS}\n")
    return profile
