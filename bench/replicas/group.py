"""Gateway replicas whose links can be cut, and the shipped nginx configuration in front of them."""

import argparse
import asyncio
import json
import re
import shutil
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import trustme

from bench.harness import gauges
from bench.harness.link import Link
from bench.harness.processes import BenchError, Child
from bench.harness.routers import ROOT, url_of
from pdrouter.net import LOOPBACK, free_port

JOIN_SECONDS = 60


class Replica:
    def __init__(self, name: str, logs: Path, flags: Sequence[str]) -> None:
        self.port, self.link_port = free_port(), free_port()
        self.config, self._log = logs / f"{name}.yaml", logs / f"{name}.log"
        self._command = [sys.executable, "-m", "pdrouter", "serve", f"--port={self.port}"]
        self._command += [f"--config={self.config}", *flags]

    async def start(self) -> None:
        self.child = Child(self._command, self._log)
        await self.child.wait_ready(url_of(self.port, "/ready"))

    async def gauge(self, name: str) -> float:
        return (await gauges.scrape(self.port))[f"pdrouter_{name}"]

    def close(self) -> None:
        if hasattr(self, "child"):
            self.child.kill()


class Group:
    def __init__(self, replicas: list[Replica], links: dict[tuple[Replica, Replica], Link]) -> None:
        self.replicas = replicas
        self._links = links

    def links_of(self, replica: Replica) -> list[Link]:
        """Those between it and the others, whoever dials."""
        return [link for ends, link in self._links.items() if ends.count(replica) == 1]

    async def leader(self, without: Replica | None = None) -> Replica:
        """Once these replicas route as one."""
        members = [replica for replica in self.replicas if replica is not without]
        deadline = asyncio.get_running_loop().time() + JOIN_SECONDS
        while asyncio.get_running_loop().time() < deadline:
            seen = {replica: await gauges.scrape(replica.port) for replica in members}
            leaders = [replica for replica in members if seen[replica]["pdrouter_leader"]]
            joined = {sums["pdrouter_replicas_joined"] for sums in seen.values()}
            if len(leaders) == 1 and joined == {len(members)}:
                return leaders[0]
            await asyncio.sleep(0.5)
        raise BenchError(f"{len(members)} replicas did not join in {JOIN_SECONDS} s. See --logs.")


@asynccontextmanager
async def group_of(
    count: int,
    logs: Path,
    flags: Sequence[str],
    joined: bool = True,
    cuttable: bool = False,
    settings: Mapping[str, object] = {},
) -> AsyncIterator[Group]:
    """With the defaults but for `settings`. If `cuttable`, they dial each other through proxies."""
    replicas = [Replica(f"gateway-{number}", logs, flags) for number in range(count)]
    authority, tls = trustme.CA(), {"cert_file": f"{logs}/link.pem", "ca_file": f"{logs}/ca.pem"}
    authority.cert_pem.write_to_path(tls["ca_file"])
    authority.issue_cert("pdrouter").private_key_and_cert_chain_pem.write_to_path(tls["cert_file"])
    links = {(a, b): Link(b.link_port) for a in replicas for b in replicas if cuttable}
    with ExitStack() as stack:
        for link in links.values():
            stack.callback(link.close)
            await link.mend()
        for replica in replicas:
            ports = [links[replica, to].port if cuttable else to.link_port for to in replicas]
            addresses = [f"{LOOPBACK}:{port}" for port in ports]
            section = {"replicas": {"addresses": addresses, "port": replica.link_port, "tls": tls}}
            replica.config.write_text(
                json.dumps({"version": 1, **settings, **(section if joined else {})})
            )
            stack.callback(replica.close)
            await replica.start()
        group = Group(replicas, links)
        if joined:
            await group.leader()
        yield group


@asynccontextmanager
async def nginx_for(group: Group, logs: Path) -> AsyncIterator[str]:
    """Its URL. It gives each request to the next replica."""
    if (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")) is None:
        raise BenchError("install nginx.")
    port = free_port()
    servers = "".join(f"server {LOOPBACK}:{replica.port};\n" for replica in group.replicas)
    shipped = re.sub(r"(server \S+:8000;\s+)+", servers, (ROOT / "deploy/nginx.conf").read_text())
    folders = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (config := logs / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events { worker_connections 4096; }\n"
        f"http {{ access_log off; {''.join(f'{name}_temp_path {name}; ' for name in folders)}\n"
        f"{shipped.replace('listen 8000', f'listen {LOOPBACK}:{port}')}}}\n"
    )
    command = [program, "-p", str(logs), "-c", config.name, "-e", "stderr"]
    child = Child(command, logs / "nginx.log")
    try:
        await child.wait_ready(url_of(port, "/ready"))
        yield url_of(port)
    finally:
        child.kill()


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the processes' logs here")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(routers=(), peer="", peer_policy="")  # No other router takes part.
    return parser
