"""A pool's `kv_events`: where its workers publish what their caches hold."""

import os
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from pdrouter.net import LOOPBACK, authority

LAST_PORT = 65535
IPC = "ipc://"
MAX_SOCKET_PATH_BYTES = 107

Port = Annotated[int, Meta(ge=1, le=LAST_PORT)]
IpcEndpoint = Annotated[str, Meta(pattern=rf"^{IPC}[^\x00]+$")]


class EventPorts(Struct, frozen=True, forbid_unknown_fields=True):
    """Those of the workers whose URL has `http_port`. Workers on one host need their own."""

    http_port: Port
    port: Port
    replay_port: Port | None = None


class KvEvents(Struct, frozen=True, forbid_unknown_fields=True):
    port: Port = 5557
    replay_port: Port | None = None
    ports: list[EventPorts] = []
    tokenizer: Annotated[str, Meta(min_length=1, max_length=4096)] | None = None
    tokenizer_processes: Annotated[int, Meta(ge=1, le=64)] = 1
    tokenize_seconds: Annotated[float, Meta(gt=0, le=60)] = 0.5
    max_blocks: Annotated[int, Meta(ge=1, le=1 << 24)] = 1 << 18  # For each worker.
    # Unix sockets in place of the ports. `{port}` stands for a worker's HTTP port.
    endpoint: IpcEndpoint | None = None
    replay_endpoint: IpcEndpoint | None = None

    def addresses(self, url: str, rank: int) -> tuple[str, str | None]:
        """Where a server publishes, and replays. Engines add the data-parallel rank to a port."""
        server = urlsplit(url)
        http_port = server.port or (443 if server.scheme == "https" else 80)
        own = next((entry for entry in self.ports if entry.http_port == http_port), self)

        def address(endpoint: str | None, port: int | None) -> str:
            if endpoint:
                return endpoint.replace("{port}", str(http_port))
            return f"tcp://{authority(server.hostname or '', port + rank)}" if port else ""

        replay = address(self.replay_endpoint, own.replay_port)
        return address(self.endpoint, own.port), replay or None

    def claim(self, url: str, ranks: int) -> set[str]:
        """Every address that a server's events take. Raises ValueError."""
        taken = [each for rank in range(ranks) for each in self.addresses(url, rank) if each]
        paths = [each.removeprefix(IPC) for each in taken if each.startswith(IPC)]
        ports = [int(each.rpartition(":")[2]) for each in taken if not each.startswith(IPC)]
        if len(set(ports)) < len(ports) or max(ports, default=0) > LAST_PORT:
            raise ValueError(
                f"the `kv_events` ports of {url} overlap or pass {LAST_PORT}. "
                "Each data-parallel rank adds its number to `port` and to `replay_port`"
            )
        if len(set(paths)) < len(paths):
            raise ValueError(
                f"two `kv_events` streams of {url} would share a socket. Give `endpoint` and "
                "`replay_endpoint` different paths, and use ports for data-parallel ranks"
            )
        if paths and urlsplit(url).hostname not in (LOOPBACK, "::1", "localhost"):
            # A server elsewhere would be credited with the cache of the one here on its port.
            raise ValueError(
                f"{url} is not on loopback, so its `kv_events` need ports, not an {IPC} endpoint"
            )
        if any(len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES for path in paths):
            raise ValueError(
                f"a `kv_events` socket of {url} has a path of over {MAX_SOCKET_PATH_BYTES} bytes. "
                "Use a shorter one"
            )
        return set(taken)
