"""Listening sockets and the URLs that name them."""

import contextlib
import errno
import ipaddress
import resource
import socket
from typing import Any

from pdrouter.errors import UsageError

LOOPBACK = "127.0.0.1"
MAX_OPEN_FILES = 1 << 20


def bind(host: str, port: int, shared: bool = False) -> socket.socket:
    """Claim a port without listening, so a busy one is found before a slow start-up.

    The kernel spreads a port's connections over its `shared` sockets.
    """
    family, address = _resolve(host, port)
    sock = socket.socket(family, socket.SOCK_STREAM)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    try:
        sock.bind(address)
    except OSError as error:
        sock.close()
        raise _cannot_listen(host, port, error) from None
    return sock


def is_loopback(host: str) -> bool:
    """Whether only this machine could reach what `bind` makes of the host."""
    return ipaddress.ip_address(_resolve(host, 0)[1][0]).is_loopback


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot listen on {host!r}: {error}. Check --host.") from None
    return family, address


def listen(sock: socket.socket) -> None:
    """Two processes can both claim a port; the second to listen on it fails."""
    try:
        sock.listen()
    except OSError as error:
        host, port = sock.getsockname()[:2]
        raise _cannot_listen(host, port, error) from None


def free_port() -> int:
    """For a server that has yet to start. The port is left in TIME_WAIT, so that for a minute
    the kernel gives it to nobody who does not ask for it by number."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        address: tuple[str, int] = listener.getsockname()
        with socket.create_connection(address):
            listener.accept()[0].close()
    return address[1]


def free_ports(count: int) -> list[int]:
    return [free_port() for _ in range(count)]


def _cannot_listen(host: str, port: int, error: OSError) -> UsageError:
    if error.errno == errno.EADDRINUSE:
        return UsageError(
            f"port {port} on {host} is already in use. Stop what holds it, or pass --port."
        )
    return UsageError(f"cannot listen on {authority(host, port)}: {error.strerror}.")


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def raise_open_files() -> int:
    """Returns the new limit. Each connection takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
