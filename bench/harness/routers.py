"""The routers under test, and the flags that choose them."""

import argparse
import json
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import httpx

from bench.harness.processes import Child
from pdrouter.net import LOOPBACK, free_port

ROOT = Path(__file__).parents[2]
PEER_DEFAULT_POLICY = "cache_aware"
# Its default sends each prompt to every worker to be tokenized, so this is the harder one to beat.
PEER_CHEAPEST_POLICY = "round_robin"
PEER_CHEAPEST_FLAGS = ("--log-level", "error", "--disable-retries", "--disable-circuit-breaker")


class Router(StrEnum):
    NONE = "none"
    PEER = "vllm-router"
    PEER_DEFAULT = "vllm-router-default"  # With its default policy, whatever `--peer-policy` is.
    SMG = "smg"
    PDROUTER = "pdrouter"
    COMPILED = "compiled"  # pdrouter's compiled wheel, unpacked beside the logs.
    BASELINE = "baseline"  # Another checkout of pdrouter.

    @property
    def is_peer(self) -> bool:
        return self in (Router.PEER, Router.PEER_DEFAULT, Router.SMG)


@dataclass(frozen=True)
class Launcher:
    logs: Path
    peer: str | None = None
    peer_policy: str = PEER_DEFAULT_POLICY
    core: int | None = None
    baseline: Path | None = None
    peer_flags: Sequence[str] = ()

    @asynccontextmanager
    async def start(
        self, router: Router, prefill: Sequence[int], decode: Sequence[int], *flags: str
    ) -> AsyncIterator[tuple[Child, int]]:
        """Run a router in front of the workers on these ports. Gives its process and port."""
        port = free_port()
        command = [*self._command(router), "--host", LOOPBACK, "--port", str(port), *flags]
        workers = [
            (role, url_of(worker))
            for role, ports in (("prefill", prefill), ("decode", decode))
            for worker in ports
        ]
        if router is not Router.SMG:
            command += [word for role, url in workers for word in (f"--{role}", url)]
        child = Child(command, self.logs / f"{router}.log", self.core)
        try:
            await child.wait_ready(url_of(port, "/health" if router.is_peer else "/ready"))
            if router is Router.SMG:
                await _join_smg(child, port, workers)
            yield child, port
        finally:
            child.kill()

    def limit_flags(self, pools: Sequence[object] = (), **limits: int) -> list[str]:
        """The flags that change these limits of pdrouter's, and add these pools."""
        return self.config_flags("fleet", limits=limits, pools=pools)

    def config_flags(self, name: str, **settings: object) -> list[str]:
        """Writes a fleet file, in place of any with that name."""
        config = self.logs / f"{name}.yaml"
        config.write_text(json.dumps({"version": 1, **settings}))
        return ["--config", str(config)]

    def _command(self, router: Router) -> list[str]:
        if not router.is_peer:
            checkout = self.baseline if router is Router.BASELINE else ROOT
            if router is Router.COMPILED:
                checkout = self.logs / "compiled"
            python = ["env", f"PYTHONPATH={checkout}", sys.executable, "-P"]
            return [*python, "-m", "pdrouter", "serve"]
        program = [str(self.peer), "--vllm-pd-disaggregation"]
        if router is Router.SMG:
            program = [str(smg_beside(str(self.peer))), "launch", "--pd-disaggregation"]
            program += ["--disable-load-monitoring", "--disable-tokenizer-autoload"]
        policy = PEER_DEFAULT_POLICY if router is Router.PEER_DEFAULT else self.peer_policy
        return [
            *program,
            *("--prometheus-host", LOOPBACK, "--prometheus-port", str(free_port())),
            *("--policy", policy),
            *(() if router is Router.PEER_DEFAULT else self.peer_flags),
        ]


def smg_beside(peer: str) -> Path:
    return Path(peer).with_name("smg")


async def _join_smg(child: Child, port: int, workers: Sequence[tuple[str, str]]) -> None:
    """It hands KV over only between workers whose connector it knows, which no flag tells it."""
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:  # Plain HTTP only.
        for role, url in workers:
            worker = {"url": url, "worker_type": role, "runtime_type": "vllm"}
            worker |= {"kv_connector": "NixlConnector"}
            (await http.post(url_of(port, "/workers"), json=worker)).raise_for_status()
    await child.wait_ready(url_of(port, "/readiness"))


def url_of(port: int, path: str = "") -> str:
    return f"http://{LOOPBACK}:{port}{path}"


def add_arguments(parser: argparse.ArgumentParser, default: Sequence[Router], policy: str) -> None:
    add = parser.add_argument
    names = ",".join(default)
    add("--routers", type=_routers, default=list(default), metavar="A,B", help=f"default: {names}")
    add("--peer", default="vllm-router", metavar="PATH", help="vllm-router, if it is not on PATH")
    add("--peer-policy", default=policy, metavar="P", help=f"vllm-router's; default: {policy}")
    _add_output(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    """For a benchmark of pdrouter alone."""
    parser.set_defaults(routers=[Router.PDROUTER], peer="", peer_policy=PEER_DEFAULT_POLICY)
    _add_output(parser)


def _add_output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--logs", type=Path, metavar="DIR", help="keep the processes' logs here")
    add("--json", action="store_true", help="print the result as JSON")


def _routers(text: str) -> list[Router]:
    try:
        return list(dict.fromkeys(Router(name.strip().lower()) for name in text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(Router)}") from None
