"""The routers under test, and the flags that choose them."""

import argparse
import json
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from bench.harness.processes import Child
from pdrouter.net import LOOPBACK, free_port

ROOT = Path(__file__).parents[2]
PEER_DEFAULT_POLICY = "cache_aware"
# Its default sends each prompt to every worker to be tokenized, so this is the harder one to beat.
PEER_CHEAPEST_POLICY = "round_robin"


class Router(StrEnum):
    NONE = "none"
    PEER = "vllm-router"
    PEER_DEFAULT = "vllm-router-default"  # With its default policy, whatever `--peer-policy` is.
    PDROUTER = "pdrouter"
    BASELINE = "baseline"  # Another checkout of pdrouter.

    @property
    def is_peer(self) -> bool:
        return self in (Router.PEER, Router.PEER_DEFAULT)


@dataclass(frozen=True)
class Launcher:
    logs: Path
    peer: str | None = None
    peer_policy: str = PEER_DEFAULT_POLICY
    core: int | None = None
    baseline: Path | None = None

    @asynccontextmanager
    async def start(
        self, router: Router, prefill: Sequence[int], decode: Sequence[int], *flags: str
    ) -> AsyncIterator[tuple[Child, int]]:
        """Run a router in front of the workers on these ports. Gives its process and port."""
        port = free_port()
        command = [*self._command(router), "--host", LOOPBACK, "--port", str(port), *flags]
        for flag, ports in (("--prefill", prefill), ("--decode", decode)):
            for worker in ports:
                command += [flag, url_of(worker)]
        child = Child(command, self.logs / f"{router}.log", self.core)
        try:
            await child.wait_ready(url_of(port, "/health" if router.is_peer else "/ready"))
            yield child, port
        finally:
            child.kill()

    def limit_flags(self, pools: Sequence[object] = (), **limits: int) -> list[str]:
        """The flags that change these limits of pdrouter's, and add these pools."""
        config = self.logs / "fleet.yaml"
        config.write_text(json.dumps({"version": 1, "limits": limits, "pools": pools}))
        return ["--config", str(config)]

    def _command(self, router: Router) -> list[str]:
        if not router.is_peer:
            checkout = self.baseline if router is Router.BASELINE else ROOT
            python = ["env", f"PYTHONPATH={checkout}", sys.executable, "-P"]
            return [*python, "-m", "pdrouter", "serve"]
        return [
            str(self.peer),
            "--vllm-pd-disaggregation",
            *("--prometheus-host", LOOPBACK, "--prometheus-port", str(free_port())),
            *("--policy", self.peer_policy if router is Router.PEER else PEER_DEFAULT_POLICY),
        ]


def url_of(port: int, path: str = "") -> str:
    return f"http://{LOOPBACK}:{port}{path}"


def add_arguments(parser: argparse.ArgumentParser, default: Sequence[Router], policy: str) -> None:
    add = parser.add_argument
    names = ",".join(default)
    add("--routers", type=_routers, default=list(default), metavar="A,B", help=f"default: {names}")
    add("--peer", default="vllm-router", metavar="PATH", help="vllm-router, if it is not on PATH")
    add("--peer-policy", default=policy, metavar="P", help=f"vllm-router's; default: {policy}")
    add("--logs", type=Path, metavar="DIR", help="keep the processes' logs here")
    add("--json", action="store_true", help="print the result as JSON")


def _routers(text: str) -> list[Router]:
    try:
        return list(dict.fromkeys(Router(name.strip().lower()) for name in text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(Router)}") from None
