"""Whether there are file descriptors for one more request, so that none is begun in vain."""

import contextlib
import resource
from collections.abc import Sized

from pdrouter.gateway.fleet.registry import Registry

MAX_OPEN_FILES = 1 << 20
SPARE = 64  # For the process's own files, and for clients that are to be refused.
PER_SERVER = 2  # For its probes.


class Descriptors:
    def __init__(self, registry: Registry, exchanges: Sized) -> None:
        self.clients: Sized = ()
        self.limit = _raise_limit()
        self._registry = registry
        self._exchanges = exchanges

    def admit_a_request(self) -> bool:
        registry, legs_at_once = self._registry, 1
        for dialect in registry.dialects.values():
            if dialect.abilities.legs_together:
                legs_at_once = 2
        legs = legs_at_once * (len(self._exchanges) + 1)
        return len(self.clients) + legs + PER_SERVER * len(registry.servers) + SPARE <= self.limit

    def nearly_out(self) -> bool:
        """If so, idle connections are worth less than their descriptors."""
        upstream = sum(len(server.pool.connections) for server in self._registry.servers.values())
        return len(self.clients) + upstream + SPARE > self.limit or not self.admit_a_request()


def _raise_limit() -> int:
    """A stream takes two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
