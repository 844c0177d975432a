"""Where the other processes are, and the connections to and from them.

Replicas meet over mutual TLS. The processes of one replica meet over Unix sockets, in a folder
that only its user can enter.
"""

import asyncio
import logging
import os
import secrets
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from pathlib import Path

from pdrouter import net
from pdrouter.config.replicas import address_of
from pdrouter.config.settings import Replicas, Settings, Tls
from pdrouter.config.tls import peer_context
from pdrouter.errors import UsageError
from pdrouter.gateway.replicas import patience
from pdrouter.gateway.replicas.link import Link
from pdrouter.gateway.replicas.wire import PROTOCOL, UNLISTED, Standing

HANDSHAKE_SECONDS = 10.0

Address = tuple[str, int] | Path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    """A process's place in its replica."""

    process: int = 0
    processes: int = 1
    folder: Path = Path()  # Only if there are several.
    replica: str = field(default_factory=partial(secrets.token_hex, 8))

    @property
    def siblings(self) -> list[Path]:
        return [self.socket_of(other) for other in range(self.processes) if other != self.process]

    def socket_of(self, process: int) -> Path:
        return self.folder / str(process)


class Absence(StrEnum):
    STOPPED = "stopped"  # Nothing listens there.
    SILENT = "silent"  # It may well be serving.


def bind_link(settings: Settings, replicas: Replicas) -> socket.socket:
    try:
        return net.bind(replicas.host or settings.host, replicas.port)
    except UsageError as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        raise UsageError(f"{cause}. Check `host` and `port` under `replicas`.") from None


class Peers:
    def __init__(self, settings: Settings, place: Place) -> None:
        self.place = place
        self.listed: list[tuple[str, int]] = []  # The replicas, in order.
        self.seen: dict[Address, Standing | Absence] = {}  # What the last dial found.
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._servers: list[asyncio.Server] = []
        self._problems: dict[Address, str] = {}
        self._certificates = _Certificates(settings.replicas.tls if settings.replicas else Tls())
        self.set_listed(settings.replicas.addresses if settings.replicas else [])

    @property
    def others(self) -> list[Address]:
        remote = [address for address in self.listed if not self.is_own(address)]
        return [*self.place.siblings, *remote]

    @property
    def position(self) -> int:
        return next((at for at, it in enumerate(self.listed) if self.is_own(it)), UNLISTED)

    def is_own(self, address: Address) -> bool:
        seen = self.seen.get(address)
        own = isinstance(seen, Standing) and seen.replica == self.place.replica
        return own and not isinstance(address, Path)

    def node_at(self, address: Address) -> str | None:
        seen = self.seen.get(address)
        return seen.node if isinstance(seen, Standing) else None

    def nodes(self) -> set[str]:
        return set(filter(None, map(self.node_at, self.seen)))

    def note(self, standing: Standing) -> None:
        """Of a follower that has gone. Until the next dial, it may be at any unknown address."""
        if standing.node not in self.nodes() and not (standing.process or standing.stopping):
            self.seen.update({it: Absence.SILENT for it in self.listed if not self.node_at(it)})
        self.seen.update({it: standing for it in self.seen if self.node_at(it) == standing.node})

    def note_silent(self, address: Address) -> None:
        self.seen[address] = Absence.SILENT

    def set_listed(self, addresses: list[str]) -> None:
        if (replicas := self._settings.replicas) is not None:
            self.listed = list(dict.fromkeys(address_of(it, replicas.port) for it in addresses))
        for address in self.seen.keys() - {*self.listed, *self.place.siblings}:
            del self.seen[address]
            self._problems.pop(address, None)

    async def listen(self, on_open: Callable[[Link], None]) -> None:
        place, accept = self.place, partial(Link, on_open)
        if place.processes > 1:
            path = place.socket_of(place.process)
            try:
                self._servers.append(await self._loop.create_unix_server(accept, path))
            except OSError as error:
                raise UsageError(f"cannot listen on {path}: {error}. Set TMPDIR.") from None
        if (replicas := self._settings.replicas) is not None and place.process == 0:
            server = await self._loop.create_server(
                accept,
                sock=bind_link(self._settings, replicas),
                ssl=self._certificates.for_accepting(),
                ssl_handshake_timeout=HANDSHAKE_SECONDS,
            )
            self._servers.append(server)

    def close(self) -> None:
        for server in self._servers:
            server.close()

    async def dial(self, address: Address, seconds: float) -> Link | None:
        """A link to another process that speaks this protocol, with its standing."""
        link, answered = Link(lambda link: None), asyncio.Event()
        link.on_frame, link.on_close = lambda frame: answered.set(), answered.set
        problem, usable = "", False
        try:
            async with patience.timeout(seconds):
                await self._connect(address, link)
                await answered.wait()
            if not link.standing.node:
                raise ConnectionResetError("it hung up. Does it trust this certificate?")
            self.seen[address] = standing = link.standing
            if standing.protocol != PROTOCOL:
                problem = f"it speaks protocol {standing.protocol}, and this release {PROTOCOL}"
            usable = not problem and not self.is_own(address)
        except (ConnectionRefusedError, FileNotFoundError, socket.gaierror):
            self.seen[address] = Absence.STOPPED
        except OSError as error:
            self.seen[address], problem = Absence.SILENT, str(error) or "it does not answer"
        finally:
            if not usable:
                link.close()
        if problem and problem != self._problems.get(address):
            log.warning("cannot join %s: %s", describe(address), problem)
        self._problems[address] = problem
        return link if usable else None

    async def _connect(self, address: Address, link: Link) -> None:
        if isinstance(address, Path):
            await self._loop.create_unix_connection(lambda: link, str(address))
        else:
            tls = self._certificates.current(accepts=False)
            await self._loop.create_connection(lambda: link, *address, ssl=tls)


def describe(address: Address) -> str:
    if isinstance(address, Path):
        return f"process {address.name}"
    return f"the replica at {net.authority(*address)}"


class _Certificates:
    """Read again when their files change, so that renewing them takes no restart."""

    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self._loaded: dict[bool, tuple[list[int], ssl.SSLContext]] = {}

    def for_accepting(self) -> ssl.SSLContext:
        def renew(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = self.current(accepts=True)

        context = peer_context(self._tls, accepts=True)
        context.sni_callback = renew
        self.current(accepts=True)
        self.current(accepts=False)
        return context

    def current(self, accepts: bool) -> ssl.SSLContext:
        tls = self._tls
        try:
            files = filter(None, (tls.cert_file, tls.key_file, tls.ca_file))
            stamps = [os.stat(file).st_mtime_ns for file in files]
            if accepts not in self._loaded or self._loaded[accepts][0] != stamps:
                self._loaded[accepts] = stamps, peer_context(tls, accepts)
        except (OSError, ValueError) as error:
            if accepts not in self._loaded:
                raise OSError(error) from None
            log.warning("the link's last certificates stay: %s", error)
        return self._loaded[accepts][1]
